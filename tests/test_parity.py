"""Whole runs against PyTorch's (tests/reference/make.py), however they are packed and sharded."""

import numpy as np
import pytest

from jaxllm.job import Job
from tests.support import REFERENCE, TRAINING, column


def check(work, name, changes=None, devices=1):
    expected = TRAINING[work.recipe][name]
    chosen = expected["settings"] | {"data.eval": work.data(work.rows[18:28])}
    for role in expected.keys() & {"model", "teacher"}:
        chosen[f"{role}.path"] = work.model(expected[role])
    if "adapter" in expected:
        chosen["model.adapter"] = REFERENCE / expected["adapter"]
    updates = work.train(chosen | (changes or {}), devices)
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(updates, key), expected[key], rtol=1e-4)
    for key in expected.keys() & {"eval_loss", "eval_preference_loss"}:  # the second is TRL's
        np.testing.assert_allclose(work.lines()[-1][key], expected[key], rtol=1e-4)
    for line, exits in zip(updates, expected.get("exits", ()), strict=False):
        assert {key: x for key, x in line.items() if "exit" in key} == pytest.approx(exits, 1e-4)
    for layer, loss in enumerate(expected.get("eval_exits", ())):
        assert work.lines()[-1][f"eval_loss_exit_{layer}"] == pytest.approx(loss, 1e-4)
    return updates


@pytest.mark.parametrize(
    ("recipe", "name"),
    [(recipe, name) for recipe in ("distill", "sft", "dpo") for name in TRAINING[recipe]],
)
def test_three_updates_match_pytorch(work, recipe, name):
    work.recipe = recipe
    for line in check(work, name):
        assert line["computed_tokens"] * (1 - line["padding"]) < 0.9 * line["tokens"]  # shared


@pytest.mark.parametrize("name", TRAINING["layerskip"])
def test_layerskip_matches_pytorch_through_a_whole_rotation(work, name):
    work.recipe = "layerskip"
    check(work, name, {"train.row_tokens": 512})


def test_two_loss_terms_from_a_pickle_match_pytorch(work):
    work.recipe, expected = "sft", TRAINING["two_terms"]
    data = {"train": REFERENCE / "merit.pt", "template": "none", "max_length": 72}
    data |= {"terms": "pairs=0.7, text=0.3"}
    chosen = TRAINING["sft"]["qwen3"]["settings"] | {f"data.{key}": x for key, x in data.items()}
    updates = work.train(chosen | {"train.row_tokens": 256}, devices=2)
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(updates, key), expected[key], rtol=1e-4)
    terms = updates[0]["loss_pairs"], updates[0]["loss_text"]
    np.testing.assert_allclose(terms, expected["terms"], rtol=1e-4)


@pytest.mark.parametrize("recompute", ["mlp", "matmuls", "all"])
def test_accumulation_and_recomputation_change_nothing(work, recompute):
    updates = check(work, "forward_kl", {"train.row_tokens": 256, "model.recompute": recompute})
    assert min(column(updates, "computed_tokens")) > 2 * 256


def test_unpacked_equals_packed(work, monkeypatch):
    plan = Job.plan

    def one_example_a_row(*args, **kwargs):
        packed = plan(*args, **kwargs)
        return packed._replace(shapes=[packed.shapes[-1]._replace(tokens=256, gathered=0, paths=1)])

    monkeypatch.setattr(Job, "plan", one_example_a_row)
    assert column(check(work, "forward_kl"), "computed_tokens") == [6 * 256] * 3


@pytest.mark.parametrize(
    ("name", "data", "fsdp", "tensor"),
    [
        ("forward_kl", 2, 2, 2),
        pytest.param("adaptive_kl", 2, 2, 2, marks=pytest.mark.slow),
        pytest.param("skewed_forward_kl", 1, 1, 2, marks=pytest.mark.slow),
        ("skewed_reverse_kl", 1, 4, 1),
        ("js_divergence", 8, 1, 1),  # more replicas than examples
    ],
)
def test_any_mesh_equals_one_device(work, name, data, fsdp, tensor):
    mesh = {"mesh.data": data, "mesh.fsdp": fsdp, "mesh.tensor": tensor, "train.row_tokens": 256}
    check(work, name, mesh, devices=data * fsdp * tensor)


@pytest.mark.parametrize(
    ("recipe", "name", "frozen"),
    [
        pytest.param("dpo", "smoothed", "cache", marks=pytest.mark.slow),
        ("dpo", "sigmoid", "inline"),
        ("sft", "olmo_original", None),
        ("dpo", "qlora", "inline"),
        ("distill", "qlora", "cache"),
        pytest.param("layerskip", "exponential", None, marks=pytest.mark.slow),
    ],
)
def test_every_objective_takes_a_mesh(work, recipe, name, frozen):
    work.recipe = recipe
    mesh = {"mesh.data": 2, "mesh.fsdp": 2, "mesh.tensor": 2}
    check(work, name, mesh | ({"train.frozen": frozen} if frozen else {}), devices=8)


RUNS = {"sft": "qlora", "distill": "js_divergence", "dpo": "sigmoid", "layerskip": "linear"}


def check_on(work, recipe, name, changes=None, **mesh):
    work.recipe = recipe
    chosen = {f"mesh.{axis}": size for axis, size in mesh.items()} | (changes or {})
    check(work, name, chosen, devices=np.prod(list(mesh.values())))


@pytest.mark.parametrize(  # the models have 3, 3, 5 and 2 layers
    "recipe", ["sft", "distill", "layerskip", pytest.param("dpo", marks=pytest.mark.slow)]
)
def test_every_objective_takes_tensor_pipeline_and_context_at_once(work, recipe):
    rows = {"train.row_tokens": 512 if recipe == "dpo" else 256}
    check_on(work, recipe, RUNS[recipe], rows, tensor=2, pipeline=2, context=2)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["data", "fsdp", "tensor", "context", "pipeline"])
@pytest.mark.parametrize("recipe", RUNS)
def test_every_objective_takes_each_axis_alone(work, recipe, axis):
    check_on(work, recipe, RUNS[recipe], **{axis: 2})


@pytest.mark.parametrize(
    ("recipe", "name", "mesh"),
    [
        ("distill", "skewed_reverse_kl", {"context": 3, "pipeline": 2}),  # with sliding windows
        ("distill", "adaptive_kl", {"tensor": 4, "context": 2}),  # over 2 key heads
        pytest.param(
            "layerskip", "exponential", {"pipeline": 4, "fsdp": 2}, marks=pytest.mark.slow
        ),
    ],
)
def test_axes_need_not_divide_the_heads_or_the_layers(work, recipe, name, mesh):
    check_on(work, recipe, name, **mesh)


@pytest.mark.parametrize("mesh", [{"fsdp": 1}, {"fsdp": 2, "pipeline": 2}])
def test_offloading_changes_nothing(work, mesh):
    check_on(work, "dpo", "sigmoid", {"model.offload": True, "optimizer.offload": True}, **mesh)


def test_a_teacher_inside_the_update_gives_what_its_cache_does(work):
    check(work, "forward_kl", {"train.frozen": "inline"})
    assert not (work.path / "cache/frozen").exists()


def test_bfloat16_stays_near_float32(work):
    run = {"distill.top_k": 0}  # rounding would change which ids are among the top k
    expected = work.train(run | {"run_dir": work.path / "float32"})
    mesh = {"model.dtype": "bfloat16", "mesh.fsdp": 2, "mesh.tensor": 2}
    updates = work.train(run | mesh, devices=4)
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(updates, key), column(expected, key), rtol=2e-2)
