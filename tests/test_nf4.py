"""NF4 against bitsandbytes (tests/reference/make_recipes.py)."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm.errors import UserError
from jaxllm.model import nf4
from jaxllm.model.nf4 import Nf4
from jaxllm.model.tensors import WHOLE
from jaxllm.training.earlier_run import open_model
from tests.support import REFERENCE, TRAINING, column, edit_json, edit_weights, logits

STORED = load_file(REFERENCE / "nf4.codes")
IDS = list(range(3, 27))


def opened(folder, kind=None):
    model = open_model(str(folder), "model.path")
    model.quantise(kind)
    model.open_weights()
    return model


@pytest.mark.parametrize("block", [64, 128])
def test_codes_and_scales_equal_bitsandbytes(block):
    expected = {key.split(".")[1]: x for key, x in STORED.items() if key.startswith(f"{block}.")}
    single, double = (nf4.quantise(STORED["matrix"], Nf4(block, d)) for d in (False, True))
    for packed in (single, double):
        np.testing.assert_array_equal(packed.codes.ravel(), expected["codes"].ravel())
    np.testing.assert_array_equal(single.scales, expected["scales"])
    np.testing.assert_allclose(double.group_scales, expected["group_scales"], rtol=1e-6)
    np.testing.assert_allclose(double.scale_codes, expected["scale_codes"], rtol=1e-6)
    # On a CPU, bitsandbytes sometimes misses the nearest code for a scale. We never do.
    scaled = (single.scales - double.offset) / np.repeat(double.group_scales, 256)[
        : single.scales.size
    ]
    nearest = np.abs(scaled[:, None] - expected["scale_codes"]).argmin(axis=1)
    np.testing.assert_array_equal(double.scales, nearest)
    assert np.mean(double.scales == expected["scale_indices"]) > 0.98


@pytest.mark.parametrize("name", ["qwen2", "llama3"])  # with double quantisation, and without
def test_a_checkpoint_of_bitsandbytes_decodes_to_its_values(name):
    model = opened(REFERENCE / f"{name}_nf4")
    assert model.arch.nf4 == Nf4(64, double=name == "qwen2")
    for key, expected in load_file(REFERENCE / f"{name}_nf4.decoded").items():
        np.testing.assert_array_equal(model.tensors[key][WHOLE], expected)


@pytest.mark.parametrize("shape", [(24, 448), (48, 224), (48, 56), (12, 14)])
def test_any_shard_decodes_to_its_part_of_the_matrix(shape):
    packed, full = nf4.quantise(STORED["matrix"], Nf4()), STORED["matrix"].shape
    row, column = (a - b for a, b in zip(full, shape, strict=True))
    shard = packed._replace(codes=packed.codes[row:, column // 2 :])
    np.testing.assert_array_equal(
        nf4.dequantise(shard, full, jnp.float32, (row, column)),
        nf4.dequantise(packed, full, jnp.float32)[row:, column:],
    )


def test_quantising_while_loading_matches_bitsandbytes_with_peft(work):
    work.recipe, expected = "qlora", TRAINING["sft"]["qlora"]
    paths = {"model.path": work.model("qwen2"), "model.adapter": REFERENCE / expected["adapter"]}
    updates = work.train(expected["settings"] | paths)
    np.testing.assert_allclose(column(updates, "loss"), expected["loss"], rtol=1e-3)


def test_a_teacher_is_quantised_on_request(work):
    expected = TRAINING["distill"]["qlora"]
    paths = {"model.path": work.model("llama3_nf4"), "model.adapter": REFERENCE / "llama3_adapter"}
    run = expected["settings"] | paths | {"train.steps": 1}
    (whole,) = work.train(run | {"run_dir": work.path / "whole"})
    (quantised,) = work.train(run | {"teacher.quantize": "nf4"})  # the same cache_dir
    assert quantised["loss"] == pytest.approx(expected["loss"][0], 1e-3)
    assert whole["loss"] != pytest.approx(expected["loss"][0], 1e-2)


def test_no_more_than_a_layer_is_ever_decoded(work):
    work.recipe = "qlora"
    job = work.job({"model.path": work.model("deep"), "lora.rank": 4})
    plan = job.plan()
    programs = job.programs(plan)
    stacks = {x.dtype.name for x in jax.tree.leaves(programs.fixed) if x.ndim == 3}
    assert stacks == {"uint8"}
    programs.compile(plan.shapes[-1:], observe=False, evaluate=False)
    text = programs.compiled["accumulate", plan.shapes[-1]].as_text()
    assert "f32[48,32]" in text
    assert not any(f"f32[5,{shape}]" in text for shape in ("48,32", "32,48", "32,32"))


def test_a_partly_quantised_checkpoint_keeps_its_values(work):
    name = "model.layers.0.mlp.up_proj.weight"
    dense = load_file(REFERENCE / "llama3/model.safetensors")[name]

    def restore(weights):
        for key in [key for key in weights if key.startswith(name)]:
            del weights[key]
        weights[name] = dense

    edit_weights(work.model("llama3_nf4"), restore)
    model = opened(work.model("llama3_nf4"))
    assert model.arch.nf4 is None
    np.testing.assert_array_equal(model.tensors[name][WHOLE], dense)


def test_without_adapters_a_quantised_checkpoint_is_decoded_and_trained(work):
    work.recipe = "sft"
    folder = work.model("qwen2_nf4")
    work.train({"model.path": folder, "train.steps": 1, "optimizer.learning_rate": 0.0})
    assert "quantization_config" not in json.loads(
        (work.run_dir / "export/config.json").read_text()
    )
    np.testing.assert_allclose(logits(work.run_dir / "export", IDS), logits(folder, IDS), atol=1e-5)


def test_other_or_damaged_quantised_checkpoints_are_refused(work):
    folder = work.model("qwen2_nf4")
    edit_weights(folder, lambda weights: weights.pop("model.layers.2.mlp.up_proj.weight.absmax"))
    with pytest.raises(UserError, match=r"quantised model.layers.2.mlp.up_proj.weight does not"):
        opened(folder)
    fp4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}
    edit_json(folder / "config.json", quantization_config=fp4)
    with pytest.raises(UserError, match="must be bitsandbytes' NF4"):
        opened(folder)


def test_a_config_that_wrongly_claims_nf4_quantises_nothing(work):
    (work.model("qwen2") / "config.json").write_bytes(
        (REFERENCE / "qwen2_nf4/config.json").read_bytes()
    )
    assert opened(work.model("qwen2")).arch.nf4 is None
