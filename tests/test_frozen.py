"""The frozen model's cache, and what DPO asks of its reference."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.model.pretrained import Pretrained
from jaxllm.objectives.dpo import Dpo
from jaxllm.training.frozen import FrozenCache
from tests.support import ROWS, column, edit_weights


@pytest.fixture
def loaded(monkeypatch):
    """The folder name of each model that gets loaded."""
    names, loader = [], Pretrained.loader

    def spy(self, *args):
        make = loader(self, *args)
        return lambda w: ("embed" in w.name and names.append(self.folder.name)) or make(w)

    monkeypatch.setattr(Pretrained, "loader", spy)
    return names


def backlog(work, changes=None):
    """How many examples a run would have to compute."""
    job = work.job(changes)
    job.open_weights()
    return len(job._frozen_cache(0, job.steps)[1])


def test_a_second_run_loads_no_teacher(work, loaded):
    first = work.train()
    assert loaded == ["qwen2", "llama3"]
    assert work.lines()[0].keys() == {"step", "prepass_seconds"}
    again = work.train({"run_dir": work.path / "again"}, devices=2)
    assert loaded == ["qwen2", "llama3", "llama3"]
    assert work.lines(work.path / "again") == again
    np.testing.assert_allclose(column(again, "loss"), column(first, "loss"), rtol=1e-5)


def test_the_cache_follows_the_weights_the_settings_and_each_sequence(work):
    assert backlog(work, {"train.steps": 1}) == 6  # only what the run will use
    work.train()
    sweep = {
        "distill.temperature": 2.0,
        "distill.divergence": "reverse_kl",
        "seed": 1,
        "data.shuffle": True,
    }
    assert backlog(work, sweep) == 0
    assert backlog(work, {"data.train": work.data(ROWS[8:20])}) == 2
    for change in ({"distill.top_k": 8}, {"distill.on_prompt": True}, {"model.dtype": "bfloat16"}):
        assert backlog(work, change) == 18
    edit_weights(work.model("qwen2"), lambda weights: weights["model.norm.weight"].fill(1))
    assert backlog(work) == 18


def test_an_interrupted_pass_resumes_on_another_mesh(work, monkeypatch):
    expected = work.train({"run_dir": work.path / "inline", "train.frozen": "inline"})
    write = FrozenCache._write

    def once(*args):
        write(*args).result()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FrozenCache, "_write", once)
        work.train()
    assert backlog(work) == 12
    resumed = work.train({"mesh.tensor": 2}, devices=4)
    np.testing.assert_allclose(column(resumed, "loss"), column(expected, "loss"), rtol=1e-5)


def test_a_full_disk_keeps_the_teacher_inside_the_update(work, monkeypatch):
    usage = shutil.disk_usage(work.path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert work.train() == work.lines()  # no pass beforehand


def test_the_reference_is_out_of_memory_while_dpo_trains(work):
    def live_bytes(recipe):
        work.recipe = recipe
        job = work.job({"train.steps": 1})
        job.open_weights()
        before = sum(x.nbytes for x in jax.live_arrays())
        started = job.start(0, 1, lambda line: None)
        assert started[0].fixed.frozen is None
        return sum(x.nbytes for x in jax.live_arrays()) - before

    assert live_bytes("dpo") <= live_bytes("sft")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_policy_equal_to_its_reference_has_no_reward(work, dtype):
    def not_16_bit(weights):
        weights.update({key: x.astype(np.float32) * 1.001 for key, x in weights.items()})

    work.recipe = "dpo"
    edit_weights(work.model("llama3"), not_16_bit)
    (line,) = work.train({"model.dtype": dtype, "train.steps": 1})
    assert line["loss"] == pytest.approx(np.log(2), abs=1e-5)
    assert [line["chosen_reward"], line["rejected_reward"]] == pytest.approx([0, 0], abs=1e-5)


def test_large_sums_keep_their_small_difference():
    simpo = Dpo("simpo", beta=1.0, sft_weight=0.0, label_smoothing=0.0, simpo_margin=0.0)
    losses, _ = simpo.compare(jnp.array([[-1000, -1001.5]]), jnp.ones((1, 2)))
    assert losses[0].item() == pytest.approx(np.log1p(np.exp(-1.5)))


def test_the_reference_stays_the_starting_policy_across_a_resume_without_its_cache(work):
    work.recipe = "dpo"
    run = {"optimizer.learning_rate": 1e-3, "train.steps": 5}
    whole = work.train(run | {"run_dir": work.path / "whole"})
    work.train(run | {"train.steps": 3})
    shutil.rmtree(work.path / "cache")
    resumed = work.train(run)
    np.testing.assert_allclose(column(resumed, "loss"), column(whole, "loss"), rtol=1e-4)
    last = resumed[-1]  # pairs seen before
    assert last["reward_accuracy"] > 0.5
    assert last["reward_margin"] == pytest.approx(
        last["chosen_reward"] - last["rejected_reward"], 1e-4
    )
