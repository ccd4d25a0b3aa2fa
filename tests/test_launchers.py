"""The launchers, with stand-ins for the trainer and for the clusters' commands."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[1] / "launch"
FLAGS = [
    "--config=sft:small",
    "--config.data.prompt=Solve:  {question} 'a' \"b\" $HOME $(PROCESS_ID) $$ `id` \\ * ; #\né",
    *("--config.data.response", ":", "--config.wandb.name", ""),
]
TRAINER = """
import json, os, pathlib, signal, sys, time
if sys.argv[1] == "-c":
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
n = next((int(text[13:]) for text in sys.argv if text.startswith("--process_id=")), 0)
out = pathlib.Path(os.environ["OUT"], str(n))
def save(*_):
    time.sleep(0.2)
    out.with_suffix(".saved").touch()
    os._exit(143)
signal.signal(signal.SIGTERM, save)
out.with_suffix(".part").write_text(json.dumps({"args": sys.argv[1:], "env": dict(os.environ)}))
out.with_suffix(".part").rename(out.with_suffix(".json"))
end = os.environ["ENDS"].split()[n]
time.sleep(20) if end == "wait" else sys.exit(int(end))
"""
COMMANDS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "squeue": 'echo "$STATE"',
    "scontrol": 'echo "$@" >"$OUT/scontrol"',
    "hostname": "echo node1",
    "mpirun": """
        echo "$@" >"$OUT/mpirun"
        while [[ $1 == -* ]]; do shift 2; done
        set -m
        OMPI_COMM_WORLD_RANK=0 "$@" &
        trap 'kill -USR1 -- -$!' USR1
        trap 'kill -KILL -- -$!' TERM INT
        while kill -0 $! 2>/dev/null; do wait $!; done
        wait $!""",
    "gcloud": """
        echo "${@:1:$#-1}" >"$OUT/gcloud"
        last=${!#}
        cd "$OUT" && bash -c "${last#--command=}" """,
}
STARTS = {
    "slurm": ["slurm.sh"],
    "mpi": ["mpi.sh", "-np", "1"],
    "tpu": ["tpu.sh", "slice", "--zone=z"],
    "local": ["local.sh", "1"],
}


class Cluster:
    def __init__(self, path):
        self.path = path
        scripts = {name: f"#!/usr/bin/env bash\n{text}\n" for name, text in COMMANDS.items()}
        for name, text in (scripts | {"python": f"#!{sys.executable} -S{TRAINER}"}).items():
            self._install(name, text)
        (path / "my dir").mkdir()

    def _install(self, name, text):
        script = self.path / "bin" / name
        script.parent.mkdir(exist_ok=True)
        script.write_text(text)
        script.chmod(0o755)

    def start(self, name, *args, **env):
        """ENDS gives each process an exit code, or `wait`."""
        usual = {"PATH": f"{self.path}/bin:{os.environ['PATH']}", "OUT": str(self.path)}
        usual |= {"ENDS": "0", "SLURM_JOB_ID": "7", "STATE": "RUNNING", "CUDA_VISIBLE_DEVICES": ""}
        usual |= {"TPU_DIR": "my dir", "TPU_PYTHON": "python"}
        # Tests run in the background inherit an ignored Ctrl-C, which a shell cannot trap.
        reset = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        options = {"env": usual | env, "start_new_session": True, "preexec_fn": reset}
        return subprocess.Popen([LAUNCH / name, *args], **options)

    def run(self, *args, **env):
        return self.start(*args, **env).wait(15)

    def trainer(self, n=0):
        path, deadline = self.path / f"{n}.json", time.monotonic() + 15
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return json.loads(path.read_text())

    def call(self, name):
        path = self.path / name
        return path.read_text().strip() if path.exists() else None


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


@pytest.mark.parametrize("code", [0, 3])
@pytest.mark.parametrize("kind", STARTS)
def test_arguments_arrive_intact_and_the_exit_code_comes_back(cluster, kind, code):
    assert cluster.run(*STARTS[kind], *FLAGS, ENDS=str(code)) == code
    args = cluster.trainer()["args"]
    assert args[:2] == ["-m", "jaxllm.train"]
    assert args[5 if kind == "local" else 2 :] == FLAGS


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("kind", ["mpi", "tpu", "local"])
def test_a_signal_reaches_the_trainer_and_the_launcher_waits_for_the_save(cluster, kind, number):
    launcher = cluster.start(*STARTS[kind], *FLAGS, ENDS="wait")
    cluster.trainer()
    (os.killpg if number == signal.SIGINT else os.kill)(launcher.pid, number)  # as Ctrl-C does
    assert launcher.wait(15) == 143
    assert (cluster.path / "0.saved").exists()


@pytest.mark.parametrize(
    ("code", "env", "expected"),
    [
        (143, {}, "requeue 7"),
        (143, {"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}, "requeue 7_2"),
        (143, {"STATE": "COMPLETING"}, None),  # scancel
        (143, {"SLURM_RESTART_COUNT": "100"}, None),
        (1, {}, None),
        (0, {}, None),
    ],
)
def test_slurm_requeues_only_a_running_job_that_sigterm_stopped(cluster, code, env, expected):
    assert cluster.run("slurm.sh", *FLAGS, ENDS=str(code), **env) == code
    assert cluster.call("scontrol") == expected


def test_mpi_names_the_coordinator_and_forwards_variables_by_name(cluster):
    env = {"HF_TOKEN": "hidden", "OTHER": "1", "JAX_COORDINATOR_PORT": "99"}
    assert cluster.run(*STARTS["mpi"], *FLAGS, **env) == 0
    assert cluster.trainer()["env"]["JAX_COORDINATOR_ADDRESS"] == "node1:99"
    call = cluster.call("mpirun")
    assert call.startswith("-np 1 --bind-to none") and "hidden" not in call
    names = {"HF_TOKEN", "JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_PORT", "PATH"}
    assert set(re.findall(r"-x (\w+)", call)) == names


def test_tpu_runs_on_all_workers(cluster):
    assert cluster.run(*STARTS["tpu"], *FLAGS) == 0
    assert cluster.call("gcloud") == "compute tpus tpu-vm ssh slice --zone=z --worker=all"


def test_local_processes_share_the_gpus_and_any_failure_is_reported(cluster):
    assert cluster.run("local.sh", "2", *FLAGS, ENDS="0 3", CUDA_VISIBLE_DEVICES="4,5,6,7") == 3
    first, second = map(cluster.trainer, range(2))
    assert first["args"][2] == second["args"][2]
    assert first["args"][2].startswith("--coordinator=127.0.0.1:")
    assert second["args"][3:5] == ["--num_processes=2", "--process_id=1"]
    assert [each["env"]["JAX_LOCAL_DEVICE_IDS"] for each in (first, second)] == ["0,1", "2,3"]
    assert cluster.run("local.sh", "2", *FLAGS, ENDS="3 wait") == 3
    assert cluster.run("local.sh", "2", *FLAGS, CUDA_VISIBLE_DEVICES="0,1,2") == 2


@pytest.mark.parametrize("args", [["local.sh", "0", *FLAGS], STARTS["mpi"], ["tpu.sh", *FLAGS]])
def test_a_wrong_call_shows_the_usage(cluster, capfd, args):
    assert cluster.run(*args) == 2
    assert "usage: " in capfd.readouterr().err


def jobset(*args):
    command = [sys.executable, LAUNCH / "jobset.py", "--image=i", "--claim=c", *args]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_jobset_gives_each_pod_its_place_and_the_arguments_intact():
    manifest = json.loads(jobset("--name=run", "--nodes=4", *FLAGS).stdout)
    job = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]
    assert job["completions"] == job["parallelism"] == 4
    expand = {"$$": "$", "$(PROCESS_ID)": "3"}  # as Kubernetes does
    args = [
        re.sub(r"\$\$|\$\(PROCESS_ID\)", lambda found: expand[found[0]], text)
        for text in job["template"]["spec"]["containers"][0]["args"]
    ]
    place = ["--coordinator=run-train-0-0.run:8476", "--num_processes=4", "--process_id=3"]
    assert args == place + FLAGS


@pytest.mark.parametrize("args", [[], ["--name=My run", *FLAGS], ["--nodes=0", *FLAGS]])
def test_a_wrong_jobset_prints_no_manifest(args):
    result = jobset(*args)
    assert (result.returncode, result.stdout) == (2, "")
