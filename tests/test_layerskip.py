"""Early exits and layer dropout. test_parity.py compares whole runs with PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm.batch import Row, Shape, Turn
from jaxllm.data.rows import lay_out
from jaxllm.model.decoder import Route
from jaxllm.model.pretrained import Pretrained
from jaxllm.objectives.layerskip import LayerSkip
from jaxllm.ops import head
from tests.support import EXACT, REFERENCE, ROWS, column, logits, on_mesh, sequence


def test_exit_k_is_the_model_cut_to_k_layers():
    ids = load_file(REFERENCE / "deep.logits")["ids"][:32]
    row = jax.tree.map(jnp.asarray, lay_out([sequence([*ids, 0])], Shape(32, 0, 1, 32)))

    def exits(model):
        states = model.states(row, EXACT, Route(None, jnp.arange(5), 5))
        return states @ model.head_matrix(EXACT.dtype).T

    found = on_mesh(exits, Pretrained(str(REFERENCE / "deep"), ""))
    for layers in (1, 3, 5):
        cut = logits(REFERENCE / "deep", ids, overrides={"num_hidden_layers": layers})
        np.testing.assert_allclose(found[layers - 1], cut, atol=1e-5)


def test_the_weights_and_the_rotation_are_the_papers():
    objective = LayerSkip(16, 0.1, "linear", 0.1, 8)
    for step, layers, weights in (
        (1, [0, 8, 15], [0, 0.1237, 0.8763]),
        (8, [7, 15], [0.0989, 0.9011]),
    ):
        active = objective.active(step)
        assert np.flatnonzero(active).tolist() == layers
        found = objective.exit_weights[active]
        np.testing.assert_allclose(found / found.sum(), weights, atol=1e-4)
    assert objective.exit_weights[-1] == 25.5


@pytest.mark.parametrize(
    ("curve", "shares"), [("linear", [0, 0.5, 1]), ("exponential", [0, 2**0.5 - 1, 1])]
)
def test_skip_rates_follow_the_formula_and_draws_are_independent(curve, shares):
    def skipped(step):
        row = Row(None, None, None, jnp.arange(256), Turn(jnp.uint32(7), step))
        return LayerSkip(3, 0.2, curve, 0.1, 8).skipped(row)

    draws = np.asarray(
        jax.vmap(skipped)(jnp.arange(1, 1001, dtype=jnp.uint32))
    )  # step, layer, example
    np.testing.assert_allclose(draws.mean(axis=(0, 2)), 0.2 * np.array(shares), atol=0.003)
    last = draws[:, 2]
    for other in (np.roll(last, 1, 0), np.roll(last, 1, 1), draws[:, 1]):
        assert (last & other).mean() == pytest.approx(0.2 * other.mean(), abs=0.002)


def test_evaluation_skips_nothing_and_its_loss_is_the_plain_one(work):
    run = {"model.path": work.model("deep"), "data.eval": work.data(ROWS[20:28]), "train.steps": 1}
    work.recipe = "sft"
    (plain,) = work.train(run | {"run_dir": work.path / "sft"})
    work.recipe = "layerskip"
    (skipping,) = work.train(run | {"layerskip.dropout": 0.9})
    before = work.lines()[0]
    assert before["eval_loss"] == pytest.approx(work.lines(work.path / "sft")[0]["eval_loss"], 1e-5)
    assert before["eval_loss"] == pytest.approx(before["eval_loss_exit_4"], 1e-6)
    assert skipping["loss_exit_4"] != pytest.approx(plain["loss"], 1e-3)


def test_the_head_runs_for_active_exits_alone(work, monkeypatch):
    chunks, project = [], head.project

    def counted(*args):
        jax.debug.callback(lambda: chunks.append(1))
        return project(*args)

    monkeypatch.setattr(head, "project", counted)
    work.recipe = "layerskip"
    job = work.job({"model.path": work.model("deep"), "layerskip.rotation": 3})
    job.open_weights()
    loop, state = job.start(0, 3, print)
    assert sum(name == "accumulate" for name, _ in loop.programs.compiled) == len(
        loop.programs.plan.shapes
    )
    for (_, line), exits in zip(loop.updates(state, 0, 3), (3, 2, 2), strict=True):
        jax.effects_barrier()
        assert len(chunks) == -(-exits * line["targets"] // loop.programs.plan.how.head_chunk)
        chunks.clear()


def test_raw_text_trains_with_adapters_and_resumes_its_rotation(work):
    work.recipe = "layerskip"
    text = work.data([{"text": row["answer"]} for row in ROWS])
    run = {"model.path": work.model("deep"), "data.train": text, "data.max_length": 96}
    run |= {"lora.rank": 2, "model.quantize": "nf4", "layerskip.dropout": 0.5, "train.steps": 3}
    whole = work.train(run | {"run_dir": work.path / "whole"})
    assert column(whole, "targets") == column(whole, "tokens") == [6 * 96] * 3
    work.train(run | {"train.steps": 1})
    resumed = work.train(run)
    assert column(resumed, "loss") == column(whole, "loss")
    assert "loss_exit_2" in resumed[2]
