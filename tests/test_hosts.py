"""Real processes on the loopback interface, as the hosts of one job."""

import json
import os
import random
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from jaxllm.batch import Seats
from jaxllm.data.corpus import Corpus
from jaxllm.data.loader import build_update
from jaxllm.errors import UserError
from jaxllm.parallel import hosts
from jaxllm.training.checkpoints import complete_steps
from jaxllm.training.step import Programs
from tests.support import ROOT, ROWS, column

RUN = {
    "data.shuffle": True,
    "train.steps": 60,
    "train.batch_size": 4,
    "train.row_tokens": 256,
    "checkpoint.every": 2,
    "optimizer.learning_rate": 1e-3,
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Hosts:
    """`each` gives the hosts settings of their own."""

    def __init__(self, work, count, changes, each=None, devices=1):
        self.work, address = work, f"127.0.0.1:{free_port()}"
        self.logs = [work.path / f"host{n}.log" for n in range(count)]
        commands = [
            [
                *(sys.executable, "-m", "jaxllm.train", f"--coordinator={address}"),
                *(f"--num_processes={count}", f"--process_id={n}"),
                *work.flags(changes | (each[n] if each else {})),
            ]
            for n in range(count)
        ]
        env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        self.processes = []
        for command, log in zip(commands, self.logs, strict=True):
            with log.open("w") as file:  # through a pipe, which no limit on files cuts off
                pipe = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file).stdin
            with pipe:
                options = {"cwd": ROOT, "env": env, "stdout": pipe, "stderr": pipe}
                self.processes.append(subprocess.Popen(command, **options))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def output(self, host=0):
        return self.logs[host].read_text()

    def until(self, condition):
        deadline = time.monotonic() + 240
        while not condition():
            alive = all(process.poll() is None for process in self.processes)
            assert alive and time.monotonic() < deadline, [log.read_text() for log in self.logs]
            time.sleep(0.005)

    def until_update(self, step):
        """Waits for an update that this job makes, and not one left by an earlier job."""
        self.until(lambda: "Training" in self.output())
        metrics = self.work.run_dir / "metrics.jsonl"
        self.until(lambda: re.search(f'"step": {step}, .*step_seconds', metrics.read_text()))

    def codes(self, seconds=240):
        return [process.wait(seconds) for process in self.processes]


def latest(work):
    return max(complete_steps(str(work.run_dir / "checkpoints")), default=0)


def assert_same_curve(work, whole):
    keys = ("step", "tokens", "loss", "grad_norm", "eval_loss")
    found, expected = (
        [[line.get(key, 0) for key in keys] for line in lines if "prepass_seconds" not in line]
        for lines in (work.lines(), whole)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.fixture
def unbroken(work):
    """The settings of a run on 11 rows, which the batch does not divide, and all its lines."""
    data = {"data.train": work.data(ROWS[:11]), "data.eval": work.data(ROWS[20:25], "eval.jsonl")}
    run = RUN | data | {"train.eval_every": 7}
    work.train(
        run | {"run_dir": work.path / "whole", "train.frozen": "inline", "checkpoint.every": 0}
    )
    return run, work.lines(work.path / "whole")


def test_a_job_survives_sigterm_and_a_dead_host_on_changing_meshes(work, unbroken):
    run, whole = unbroken
    with Hosts(work, 2, run | {"mesh.pipeline": 2, "checkpoint.every": 0}, devices=2) as job:
        job.until_update(5)
        job.processes[1].terminate()
        assert job.codes(30) == [128 + signal.SIGTERM] * 2
        assert latest(work) == work.updates()[-1]["step"] < 60
        assert f"resumes after update {latest(work)}" in job.output(0)
        assert "Compiling" not in job.output(1)  # one host logs

    stopped = latest(work)
    with Hosts(work, 2, run | {"mesh.fsdp": 2}) as job:
        job.until_update(stopped + 5)
        job.processes[1].kill()
        assert job.processes[0].wait(120) != 0
    assert stopped < latest(work) < 60

    work.train(run | {"checkpoint.every": 0})
    assert_same_curve(work, whole)
    assert sum("prepass_seconds" in line for line in work.lines()) == 1  # the hosts' cache served


@pytest.mark.slow
def test_twenty_kills_at_random_moments_leave_the_curve_unbroken(work):
    work.recipe, rng = "sft", random.Random(0)
    run = RUN | {"train.steps": 150}
    work.train(run | {"run_dir": work.path / "whole"})
    meshes = {1: [{}], 2: [{}, {"mesh.fsdp": 2}], 4: [{"mesh.fsdp": 2, "mesh.pipeline": 2}]}
    kills = in_saves = 0
    for count in [*[2] * 5, 1, *[2] * 5, 4, *[2] * 5, 1, *[2] * 5]:
        with Hosts(work, count, run | rng.choice(meshes[count])) as job:
            job.until_update(latest(work) + rng.randint(3, 5))
            saving = lambda: any(work.run_dir.glob("checkpoints/*tmp*"))  # noqa: E731
            if kills % 2:
                job.until(saving)
            time.sleep(rng.uniform(0, 0.2))
            if count == 2:  # the others are killed too, but do not count
                victim = rng.randrange(2)
                job.processes[victim].kill()
                kills, in_saves = kills + 1, in_saves + saving()
                if kills <= 4:  # after that, both die at once
                    assert job.processes[1 - victim].wait(120) != 0
    print(f"{kills} kills, {in_saves} during a save, up to update {latest(work)}")
    assert kills == 20 and in_saves >= 5
    with Hosts(work, 4, run) as job:
        assert job.codes() == [0] * 4
    assert_same_curve(work, work.lines(work.path / "whole"))


@pytest.mark.slow
def test_hosts_with_caches_of_their_own_finish_and_export_once(work, unbroken):
    run, whole = unbroken
    caches = [{"cache_dir": work.path / f"cache{n}"} for n in range(2)]
    with Hosts(work, 2, run | {"train.steps": 7, "mesh.fsdp": 2}, caches) as job:
        assert job.codes() == [0, 0], job.output(0) + job.output(1)
        assert "do not share cache_dir" in job.output(0)
        assert [job.output(n).count(f"{work.run_dir}/export\n") for n in range(2)] == [1, 0]
    assert_same_curve(work, [line for line in whole if line["step"] <= 7])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("seed", "seed: 42 on host 0, but 7 on host 1"),
        ("data.train", "the tokens of data.train: "),
        ("model.path", "Host 1: model.path: "),
    ],
)
def test_hosts_that_disagree_stop_at_the_start_and_say_how(work, key, message):
    empty = work.path / "empty"
    values = {"seed": 7, "data.train": work.data(ROWS[1:19]), "model.path": empty}
    with Hosts(work, 2, {}, [{}, {key: values[key]}]) as job:
        assert job.codes(120) == [1, 1]
        for output in map(job.output, range(2)):
            assert message in output and "Traceback" not in output
    assert not work.run_dir.exists()


def test_an_unreachable_or_occupied_coordinator_is_named():
    with pytest.raises(UserError, match="did not answer in 1 s"):
        hosts.connect(f"127.0.0.1:{free_port()}", 2, 1, 1)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(UserError, match="port"):
        hosts.connect(f"127.0.0.1:{server.getsockname()[1]}", 2, 0, 1)
    for flags, message in (
        (("127.0.0.1", 2, 0), "write HOST:PORT"),
        (("127.0.0.1:9", 2, 2), "from 0 to 1"),
        (("127.0.0.1:9", None, 0), "go together"),
    ):
        with pytest.raises(UserError, match=message):
            hosts.connect(*flags, 1)


SLURM = {"JOB_ID": 7, "STEP_NODELIST": "gpu[03-05]", "PROCID": 17, "LOCALID": 1, "NODEID": 2}
SLURM |= {"NTASKS": 20, "STEP_NUM_TASKS": 20, "STEP_TASKS_PER_NODE": "8(x2),4"}


def test_a_process_finds_its_place_and_its_gpus_under_slurm(monkeypatch):
    for name, value in SLURM.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
    place = hosts._detect(1)
    assert place == ("gpu03:61447", 20, 17, (1, 4))
    monkeypatch.setenv("SLURM_STEP_NODELIST", "r[1-2]n[07,09]-ib,x")
    assert hosts._detect(1).coordinator == "r1n07-ib:61447"
    assert hosts._own_gpus(*place.local) == [2, 3]
    assert hosts._own_gpus(0, 1) == list(range(8))  # one task for the node
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # bound to one by the scheduler
    assert hosts._own_gpus(*place.local) is None


def test_a_host_reads_its_own_rows_alone(work, monkeypatch):
    job, read, sequence = work.job({"train.batch_size": 16}), [], Corpus.sequence
    examples, shapes = job.order[0], job.plan().shapes
    monkeypatch.setattr(Corpus, "sequence", lambda *args: read.append(args[1]) or sequence(*args))
    for replica in range(4):
        update = build_update(examples, shapes, Seats(4, 1, [replica]))
        assert update.totals.examples == 16
    assert sorted(read) == list(range(16))


def test_sigterm_during_evaluation_saves_and_the_resumed_run_evaluates(work, monkeypatch):
    work.recipe, evaluate = "sft", Programs.evaluate
    run = {"data.eval": work.data(ROWS[20:24]), "train.steps": 2}
    work.train(run | {"run_dir": work.path / "whole"})

    def interrupted(*args):
        if work.updates():
            signal.raise_signal(signal.SIGTERM)
        return evaluate(*args)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Programs, "evaluate", interrupted)
        work.train(run)
    assert latest(work) == 2 and "loss" in work.lines()[-1]
    work.train(run)
    assert_same_curve(work, work.lines(work.path / "whole"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_damaged_checkpoint_is_named_and_never_read_as_zeros(work):
    work.recipe = "sft"
    work.train({"train.steps": 2, "checkpoint.every": 1})
    shutil.rmtree(work.run_dir / "checkpoints/2/state/ocdbt.process_0/d")
    with pytest.raises(UserError, match=r"checkpoints/2 does not load"):
        work.train()
    shutil.rmtree(work.run_dir / "checkpoints/2")
    assert column(work.train(), "step") == [1, 2, 3]
    assert json.loads((work.run_dir / "run.json").read_text())["format_version"] == 2


@pytest.mark.slow
def test_a_write_that_fails_on_one_host_ends_the_job_and_spares_older_checkpoints(work):
    work.recipe = "sft"
    with Hosts(work, 2, RUN | {"mesh.fsdp": 2, "checkpoint.keep": 1}) as job:
        job.until(lambda: latest(work))
        resource.prlimit(job.processes[1].pid, resource.RLIMIT_FSIZE, (4096, 4096))
        assert all(job.codes(90))
        assert "A checkpoint could not be written" in job.output(1)
    assert 0 < latest(work) < 60
    assert len(work.train(RUN | {"train.steps": latest(work) + 1})) == latest(work)
