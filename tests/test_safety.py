"""Secrets, wandb, the coordinator's address, and code in files."""

import functools
import http.server
import json
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from jaxllm import cli, recipes, report, settings, train
from jaxllm.errors import UserError
from jaxllm.parallel import hosts
from jaxllm.training import wandb_log
from tests.support import ROOT, ROWS, column, edit_json
from tests.test_hosts import free_port
from tests.test_training import crash_after


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def test_no_secret_reaches_a_log_the_run_folder_or_wandb(work, monkeypatch):
    work.recipe, nowhere = "sft", f"http://127.0.0.1:{free_port()}"
    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": nowhere}
    variables |= {"X_STATS_COREWEAVE_METADATA_BASE_URL": nowhere}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("HF_TOKEN", "hf_SECRET")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    handler = functools.partial(Quiet, directory=work.path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://me:SECRET@127.0.0.1:{server.server_port}/train.jsonl?signature=SECRET"
        flags = work.flags({"data.train": address, "wandb.project": "p"})
        command = [sys.executable, "-m", "jaxllm.train", *flags]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        with pytest.raises(SystemExit, match=r"absent\.jsonl") as refusal:
            train.main(work.flags({"data.train": address.replace("train", "absent")}))
        server.shutdown()
    assert done.returncode == 0, done.stderr
    assert "/train.jsonl" in done.stderr
    assert "SECRET" not in done.stderr + done.stdout + refusal.value.code
    report.main([str(work.run_dir)])
    (sent,) = work.run_dir.glob("wandb/*-run-*/*.wandb")
    assert b"train/loss" in sent.read_bytes()
    written = [*work.run_dir.rglob("*"), *(work.path / "cache").rglob("*")]
    assert [x for x in written if x.is_file() and b"SECRET" in x.read_bytes()] == []


def test_every_address_in_a_setting_loses_its_secrets_and_nothing_else():
    config = recipes.load("sft")
    config.evaluation.tasks = (
        "https://u:p@a/x.csv?key=1,piqa,s3://u:p/q@b/y.csv,hf://datasets/a/b@v2"
    )
    config.data.train = "zip://a.csv::https://u:p@h:81/x.zip?a=1,b"
    shown = settings.public(config)
    assert shown["evaluation"]["tasks"] == "https://a/x.csv,piqa,s3://b/y.csv,hf://datasets/a/b@v2"
    assert shown["data"]["train"] == "zip://a.csv::https://h:81/x.zip"


@pytest.fixture
def wandb(work, monkeypatch):
    """A stand-in, whose `init` can be replaced."""
    work.recipe, seen = "sft", SimpleNamespace(started=[], logged=[], axes=[])
    run = SimpleNamespace(
        define_metric=lambda *names, step_metric: seen.axes.append(step_metric),
        log=seen.logged.append,
        url="",
        finish=lambda exit_code: None,
    )
    seen.init = lambda **options: seen.started.append(options) or run
    seen.login, seen.Settings, seen.Error = lambda **_: True, dict, ConnectionError
    seen.setup = lambda _: SimpleNamespace(settings=SimpleNamespace(mode="online"))
    monkeypatch.setitem(sys.modules, "wandb", seen)
    return seen


def test_wandb_starts_only_when_named_and_keeps_its_id_and_the_repeated_steps(
    work, wandb, monkeypatch
):
    work.train({"run_dir": work.path / "unnamed"})
    with monkeypatch.context() as patch, pytest.raises(UserError, match="Run `wandb login`"):
        patch.setattr(wandb, "login", lambda **_: False)
        work.train({"wandb.project": "p"})
    assert not wandb.started
    run = {"train.steps": 5, "checkpoint.every": 2, "wandb.project": "p"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        crash_after(patch, 3)
        work.train(run)
    lines = work.train(run)
    assert wandb.started[0]["id"] == wandb.started[1]["id"]
    assert (column(wandb.started, "resume"), wandb.axes) == (["allow"] * 2, ["step"] * 2)
    assert column(wandb.logged, "step") == [1, 2, 3, 3, 4, 5]
    assert column(wandb.logged[3:], "train/loss") == column(lines[2:], "loss")


def test_training_neither_waits_for_wandb_nor_ends_with_it(work, wandb, monkeypatch):
    init, tries = wandb.init, []

    def down_until_the_last_update(**options):
        tries.append(len(work.updates()) if (work.run_dir / "metrics.jsonl").exists() else 0)
        if tries[-1] < 3:
            raise ConnectionError
        return init(**options)

    monkeypatch.setattr(wandb_log, "PATIENCE_SECONDS", 0.01)
    wandb.init, close = down_until_the_last_update, wandb_log.WandbLog.close

    def close_after_a_try(self, failed):
        while not wandb.started:
            threading.Event().wait(0.01)
        close(self, failed)
        self._thread.join()

    monkeypatch.setattr(wandb_log.WandbLog, "close", close_after_a_try)
    lines = work.train({"wandb.project": "p"})
    assert len(tries) > 1
    assert column(wandb.logged, "train/loss") == column(lines, "loss")


def test_the_coordinator_listens_on_the_one_address_that_the_hosts_call(monkeypatch):
    port = free_port()
    assert hosts._listening_address("127.0.0.2", port) == f"127.0.0.2:{port}"
    assert hosts._listening_address("localhost", port) == f"127.0.0.1:{port}"

    def named(*numbers):
        found = [(socket.AF_INET, 0, 0, "", (number, port)) for number in numbers]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **options: found)
        return hosts._listening_address("node", port)

    assert named("127.0.1.1") is None  # the other machines reach it by an address that we lack
    monkeypatch.setattr(socket, "create_server", lambda *args, family: socket.socket())
    assert named("127.0.1.1", "192.0.2.7") == f"192.0.2.7:{port}"


def test_no_code_in_a_model_folder_runs(work):
    work.recipe, folder, mark = "sft", work.model("llama3"), work.path / "ran"
    (folder / "custom.py").write_text(f"open({str(mark)!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    own = {"AutoTokenizer": ["custom.Tokenizer", "custom.Tokenizer"]}
    edit_json(folder / "tokenizer_config.json", auto_map=own)
    work.train({"data.train": work.data(ROWS[:18])})
    assert not mark.exists()
    assert "auto_map" not in json.loads((work.run_dir / "export/config.json").read_text())


def test_an_untested_jax_is_refused_unless_it_is_named(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.12.2")
    with pytest.raises(SystemExit, match=r"this is 0\.12\.2\. Run `pip install jax==0\.11\.2`"):
        train.main([])
    monkeypatch.setenv("JAXLLM_TRUST_JAX", "0.12.2")
    with pytest.raises(SystemExit, match="2"), cli.command():
        sys.exit(2)
