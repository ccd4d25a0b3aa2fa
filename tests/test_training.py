"""The optimizer, the guard, checkpoints and resuming."""

import json
import os
import random
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm import settings, train
from jaxllm.errors import UserError
from jaxllm.storage import Folder
from jaxllm.training import run_dir
from jaxllm.training.metrics import Metrics
from jaxllm.training.optimizer import Optimizer, State
from jaxllm.training.step import Programs
from tests.support import ROOT, ROWS, column, edit_weights

LONG = {
    "data.shuffle": True,
    "train.epochs": 3,
    "train.row_tokens": 384,
    "optimizer.learning_rate": 1e-2,
    "optimizer.schedule": "cosine",
    "optimizer.warmup": 2,
    "checkpoint.every": 2,
}


def optimizer(**changes):
    options = settings.defaults("").optimizer.to_dict() | changes
    del options["state"], options["offload"]
    return Optimizer(**options)


def exported(folder):
    return {k: v.tobytes() for k, v in load_file(folder / "export/model.safetensors").items()}


def crash_after(monkeypatch, step):
    write = Metrics.write

    def crashing(self, line):
        write(self, line)
        if line["step"] == step and "loss" in line:
            raise KeyboardInterrupt

    monkeypatch.setattr(Metrics, "write", crashing)


def test_tiny_steps_add_up_and_nothing_decays_unasked():
    state = State(jnp.float32(0.02), jnp.zeros(()), jnp.zeros(()), jnp.zeros((), int))
    apply = jax.jit(optimizer().apply)
    assert apply(state, jnp.zeros(()), 1.0, 0.5)[0].model == state.model
    for _ in range(100):
        state, _ = apply(state, jnp.float32(0.3), 1.0, 1e-7)
    assert 0.02 - state.model == pytest.approx(1e-5, rel=0.02)


def test_state_and_accumulators_are_float32_under_bfloat16(work):
    job = work.job({"model.dtype": "bfloat16"})
    programs = job.programs(job.plan())
    kept = jax.tree.leaves((programs.state[:3], programs.partial))
    assert {x.dtype.name for x in kept} == {"float32"}
    assert {x.dtype.name for x in jax.tree.leaves(programs.frozen) if x.ndim == 3} == {"bfloat16"}


def test_the_rate_peaks_after_warm_up_and_ends_at_the_floor(work):
    work.recipe = "sft"
    chosen = {"learning_rate": 1e-3, "schedule": "linear", "warmup": 10, "floor": 0.1}
    run = {"train.steps": 100, "train.row_tokens": 256, "train.batch_size": 3}
    lines = work.train({f"optimizer.{k}": v for k, v in chosen.items()} | run)
    assert len(lines) == 100 and min(column(lines, "computed_tokens")) > 256
    cosine = optimizer(**chosen | {"schedule": "cosine"})
    for rates, at_40 in (
        (column(lines, "learning_rate"), 0.7),
        ([cosine.rate(step, 100) for step in range(1, 101)], 0.775),
    ):
        assert np.array(rates)[[0, 9, 39, 99]] == pytest.approx([1e-4, 1e-3, at_40 * 1e-3, 1e-4])


def test_warm_up_may_start_above_zero_and_outlast_the_run():
    schedule = optimizer(learning_rate=1.0, schedule="linear", warmup=200, warmup_start=0.1)
    assert schedule.rate(3, 3) == pytest.approx(0.1 + 0.9 * 3 / 200)


@pytest.mark.parametrize(("gradient", "loss"), [(np.nan, 1.0), (np.inf, 1.0), (1.0, np.nan)])
def test_a_non_finite_update_touches_nothing(gradient, loss):
    state = State(jnp.float32(0.02), jnp.float32(0.1), jnp.float32(0.2), jnp.int32(7))
    assert optimizer(weight_decay=0.1).apply(state, jnp.float32(gradient), loss, 0.1)[0] == state


def test_skips_are_logged_and_repeats_stop_the_run(work):
    def poison(weights):
        weights["model.embed_tokens.weight"][ord("~") - 30] = np.nan

    edit_weights(work.model("qwen2"), poison)
    bad = {"question": "~", "answer": "1"}
    rows = [ROWS[0], bad, ROWS[1], bad, bad, bad, ROWS[2]]
    run = {"train.batch_size": 1, "checkpoint.every": 1, "checkpoint.keep": 1}
    with pytest.raises(UserError, match="3 non-finite updates in a row"):
        work.train(run | {"data.train": work.data(rows)})
    assert column(work.updates(), "skipped") == [False, True, False, True, True, True]
    assert [path.name for path in (work.run_dir / "checkpoints").iterdir()] == ["3"]
    clean = {"data.train": work.data(ROWS[:2]), "run_dir": work.path / "clean"}
    assert work.train(run | clean)[1]["loss"] == pytest.approx(work.updates()[2]["loss"], rel=1e-6)


def test_a_fresh_process_resumes_exactly(work, monkeypatch):
    run = LONG | {"data.eval": work.data(ROWS[20:24]), "train.eval_every": 4}
    work.train(run | {"run_dir": work.path / "whole"})
    crash_after(monkeypatch, 5)
    with pytest.raises(KeyboardInterrupt):
        work.train(run)
    # What a kill during a save, and during a write of metrics, leaves behind.
    leftover = work.run_dir / "checkpoints/6.orbax-checkpoint-tmp"
    shutil.copytree(work.run_dir / "checkpoints/4", leftover, ignore=shutil.ignore_patterns("d"))
    with (work.run_dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')

    command = [sys.executable, "-m", "jaxllm.train", *work.flags(run)]
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{work.run_dir / 'export'}\n"), done.stderr
    assert "updates 5 to 9" in done.stderr
    keys = ("step", "loss", "grad_norm", "learning_rate", "tokens", "eval_loss")
    resumed, whole = (
        [[line.get(key) for key in keys] for line in work.lines(folder) if line["step"]]
        for folder in (work.run_dir, work.path / "whole")
    )
    assert resumed == whole
    assert exported(work.run_dir) == exported(work.path / "whole")
    assert sorted(path.name for path in (work.run_dir / "checkpoints").iterdir()) == ["8", "9"]


def test_a_run_resumes_on_another_mesh(work, monkeypatch):
    whole = work.train(LONG | {"run_dir": work.path / "whole"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        crash_after(patch, 5)
        work.train(LONG | {"mesh.fsdp": 2, "mesh.tensor": 2, "optimizer.offload": True}, devices=4)
    resumed = work.train(LONG, devices=3)
    np.testing.assert_allclose(column(resumed, "loss"), column(whole, "loss"), rtol=1e-4)


def test_each_program_compiles_once_and_before_update_1(work, monkeypatch):
    run = LONG | {"data.eval": work.data(ROWS[20:24]), "train.eval_every": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        crash_after(patch, 3)
        work.train(run)
    events, update = [], Programs.update

    def listener(event, _, fun_name="", **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(fun_name)

    monkeypatch.setattr(Programs, "update", lambda *a: events.append("update") or update(*a))
    monkeypatch.setattr("jaxllm.model.export.export", lambda *args: events.append("export"))
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        work.train(run)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    shapes = work.job(run).plan().shapes
    assert events.count("jit(_accumulate)") == len(shapes)
    assert events[events.index("update") :] == ["update"] * 7 + ["export"]


def test_a_failed_save_fails_the_run_and_keeps_the_older_checkpoint(work, monkeypatch):
    from orbax.checkpoint._src.path import atomicity

    finalize = atomicity.AtomicRenameTemporaryPath.finalize

    async def full_disk(self, *args, **kwargs):
        if self.get_final().name == "3":
            raise OSError(28, "No space left on device")
        await finalize(self, *args, **kwargs)

    run = {"checkpoint.every": 2, "checkpoint.keep": 1}
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(atomicity.AtomicRenameTemporaryPath, "finalize", full_disk)
        work.train(run)
    assert (work.run_dir / "checkpoints/2").exists()
    assert not (work.run_dir / "export").exists()
    assert column(work.train(run), "step") == [1, 2, 3]


def test_a_different_run_is_neither_overwritten_nor_continued(work):
    run = {"train.steps": 2, "optimizer.schedule": "linear"}
    work.train(run)
    before = {path: path.read_bytes() for path in work.run_dir.rglob("*.json*")}
    retrained = work.model("llama3", to="retrained")
    edit_weights(retrained, lambda weights: weights["model.norm.weight"].fill(1))
    for changes, message in [
        ({"optimizer.b1": 0.5}, "optimizer.b1: was 0.9, is now 0.5"),
        ({"data.train": work.data(ROWS[1:19])}, "the tokens of data.train"),
        ({"model.path": retrained}, "the weights at model.path"),
        ({"model.overrides": '{"rope_theta": 5.0}'}, "the model's config"),
        ({"train.steps": 4}, "would have made them otherwise"),
    ]:
        with pytest.raises(UserError, match=message):
            work.train(run | changes)
    with run_dir.locked(Folder(str(work.run_dir))), pytest.raises(UserError, match="Another job"):
        work.train(run)
    assert before == {path: path.read_bytes() for path in work.run_dir.rglob("*.json*")}

    shutil.rmtree(work.run_dir / "checkpoints")
    with pytest.raises(UserError, match="a finished run without its checkpoints"):
        work.train(run)
    with pytest.raises(UserError, match=r"another program's config\.json"):
        work.train(run | {"run_dir": retrained})
    (work.run_dir / "run.json").unlink()
    with pytest.raises(UserError, match="another program's"):
        work.train(run)


def test_a_finished_run_exports_again_and_can_be_lengthened(work):
    whole = work.train({"run_dir": work.path / "whole"})
    first = work.train({"train.steps": 2})
    weights = exported(work.run_dir)
    shutil.rmtree(work.run_dir / "export")
    assert work.train({"train.steps": 2}) == first
    assert exported(work.run_dir) == weights
    (work.run_dir / "export/README.md").write_text("A model card")
    assert column(work.train(), "loss") == pytest.approx(column(whole, "loss"), rel=1e-5)
    assert (work.run_dir / "export/README.md").read_text() == "A model card"


def test_a_run_that_ends_on_skips_fails(work):
    with pytest.raises(UserError, match="2 non-finite updates"):
        work.train({"optimizer.learning_rate": 1e30})
    assert not (work.run_dir / "export").exists()


def test_a_run_starts_from_another_with_or_without_its_moments(work):
    work.recipe = "sft"
    run = {"optimizer.learning_rate": 1e-2, "checkpoint.every": 1, "checkpoint.keep": 0}
    whole = column(work.train(run | {"train.steps": 4, "data.train": work.data(ROWS)}), "loss")
    rest = run | {
        "data.train": work.data(ROWS[12:24]),
        "model.path": work.run_dir / "checkpoints/2",
    }
    carried = work.train(rest | {"run_dir": work.path / "a", "optimizer.state": "carry"}, devices=2)
    assert column(carried, "loss") == pytest.approx(whole[2:], rel=1e-5)
    fresh = column(work.train(rest | {"run_dir": work.path / "b"}), "loss")
    assert fresh[0] == pytest.approx(whole[2], rel=1e-5)
    assert fresh[1] != pytest.approx(whole[3], rel=1e-3)
    work.recipe = "dpo"  # the reference is that run's model, in the compute type
    (line,) = work.train({"model.path": work.run_dir, "run_dir": work.path / "c", "train.steps": 1})
    assert line["loss"] == pytest.approx(np.log(2), abs=1e-5)


def test_a_run_records_its_config_versions_and_a_trace(work):
    work.train({"optimizer.b2": 0.98, "train.profile_step": 2})
    assert json.loads((work.run_dir / "config.json").read_text())["optimizer"]["b2"] == 0.98
    assert json.loads((work.run_dir / "run.json").read_text())["versions"]["jax"] == jax.__version__
    assert list((work.run_dir / "profile").rglob("*.xplane.pb"))


def test_a_dry_run_goes_through_every_stage_and_leaves_the_run_as_it_was(work, capsys):
    run = LONG | {"data.eval": work.data(ROWS[20:24]), "train.eval_every": 4}
    whole = work.train(run)
    before = {path: path.is_file() and path.read_bytes() for path in work.run_dir.rglob("*")}
    seen, clear = [], Folder.clear

    def noting(folder):
        seen.append(work.lines(folder.local) if folder.local.exists() else None)
        clear(folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "clear", noting)
        patch.setattr(jax, "devices", lambda all_=jax.devices(): all_[:1])  # noqa: B008
        train.main([*work.flags(run), "--dry_run"])
    out, err = capsys.readouterr()
    assert "passed. Largest logit difference: 0," in out and "the run's 9 updates" in out
    assert "updates 1 to 1" in err and "updates 2 to 2" in err
    assert [x["step"] for x in seen[-1] if "eval_loss" in x] == [0, 2]
    assert [x["loss"] for x in seen[-1] if "loss" in x] == column(whole[:2], "loss")
    with pytest.raises(SystemExit, match="holds a different run"):
        train.main([*work.flags(run | {"seed": 1}), "--dry_run"])
    assert before == {x: x.is_file() and x.read_bytes() for x in work.run_dir.rglob("*")}


def test_any_run_resumes_from_any_update_with_the_same_curve(work, monkeypatch):
    work.recipe, rng = "sft", random.Random(0)
    work.data(ROWS[:5], "a.jsonl"), work.data(ROWS[5:18], "b.jsonl")
    (work.path / "mix.yaml").write_text("a: {path: a.jsonl}\nb: {path: b.jsonl, weight: 2.5}")
    run = LONG | {"data.train": work.path / "mix.yaml", "train.row_tokens": 256}
    run |= {"lora.rank": 2, "lora.dropout": 0.3, "train.batch_size": 5}
    whole = work.train(run | {"run_dir": work.path / "whole"})
    for step in sorted(rng.sample(range(1, 9), 3)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            crash_after(patch, step)
            work.train(run | {"checkpoint.every": rng.randint(1, 3)})
    assert column(work.train(run), "loss") == column(whole, "loss")
