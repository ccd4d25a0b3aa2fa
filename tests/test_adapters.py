"""LoRA: what learns, its dropout, PEFT's folders, and the export command."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import export
from jaxllm.errors import UserError
from jaxllm.model import probe
from jaxllm.model.weights import named_values
from jaxllm.ops import noise
from jaxllm.training.checkpoints import Checkpoint, Saver
from jaxllm.training.earlier_run import open_model
from jaxllm.training.startup import load_fixed
from tests.support import REFERENCE, TRAINING, column, edit_json, edit_weights, logits, on_mesh

IDS = list(range(3, 27))
RUN = {"lora.rank": 4, "optimizer.learning_rate": 1e-2}


@pytest.fixture
def qlora(work):
    work.recipe = "qlora"
    work.train(RUN)
    return work.run_dir


def exported(capsys, *flags):
    """The folder, and the largest logit difference."""
    export.main(list(map(str, flags)))
    report, folder = capsys.readouterr().out.splitlines()[-2:]
    return folder, float(report.split()[3].rstrip(","))


@pytest.mark.parametrize(("name", "mesh"), [("qwen2", (2, 2, 2)), ("llama3", (1, 1, 1))])
def test_an_adapter_of_peft_gives_its_logits(name, mesh):
    expected = load_file(REFERENCE / f"{name}_adapter.outputs")
    ours = logits(REFERENCE / name, expected["ids"], mesh, adapter=REFERENCE / f"{name}_adapter")
    np.testing.assert_allclose(ours[expected["at"]], expected["logits"], atol=1e-4, rtol=0)


def test_an_exported_adapter_has_the_form_of_pefts(work):
    work.recipe, run = "sft", TRAINING["sft"]["lora"]
    theirs, ours = REFERENCE / run["adapter"], work.run_dir / "export"
    work.train(run["settings"] | {"model.adapter": theirs, "optimizer.learning_rate": 0.0})
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (theirs, ours))
    jax.tree.map(np.testing.assert_array_equal, before, after)
    before, after = (json.loads((f / "adapter_config.json").read_text()) for f in (theirs, ours))
    before["target_modules"].sort()
    assert after.pop("base_model_name_or_path") == str(work.model("llama3"))
    assert after.items() <= before.items()
    assert not (ours / "config.json").exists()


def test_only_adapters_learn_and_are_stored(work):
    work.recipe = "qlora"
    job = work.job(RUN | {"optimizer.weight_decay": 0.5, "lora.targets": "q_proj,mlp.up_proj"})
    job.open_weights()
    loop, state = job.start(0, 2, print)
    before = jax.device_get(loop.fixed.base)
    (_, first), (state, _) = loop.updates(state, 0, 2)
    jax.tree.map(np.testing.assert_array_equal, before, jax.device_get(loop.fixed.base))
    for part in (*state[:3], loop.programs.partial.gradient):
        assert sorted(w.name.split(".", 4)[-1] for w in named_values(part)) == [
            f"{name}_proj.lora_{factor}.weight" for name in ("q", "up") for factor in "AB"
        ]
    assert all(np.abs(x).min() > 0 for x in jax.tree.leaves(state.model))
    checkpoints = Saver(str(work.path / "checkpoints"))
    checkpoints.save(2, state)
    checkpoints.wait()
    assert all(
        ".lora_" in name for name in Checkpoint(str(work.path / "checkpoints"), 2).moments()[0]
    )
    assert first["grad_norm"] > 0


def test_the_frozen_weights_cost_no_gradient_product(work):
    def operations(changes):
        job = work.job(changes | {"model.path": work.model("llama2")})
        plan = job.plan()
        programs = job.programs(plan)
        programs.compile(plan.shapes[-1:], observe=False, evaluate=False)
        lines = programs.compiled["accumulate", plan.shapes[-1]].as_text().splitlines()
        results = [line.split("=")[1].split()[0] for line in lines if " dot(" in line]
        shapes = ("[512,32]", "[32,512]", "[48,32]", "[32,48]", "[32,32]")
        return sum(any(shape in result for shape in shapes) for result in results)

    work.recipe = "sft"
    assert (operations({}), operations(RUN)) == (8, 0)


def test_new_adapters_start_as_pefts_do(work):
    work.recipe = "sft"
    job = work.job({"lora.rank": 32})
    job.open_weights()
    a, b = (job.model.tensors[f"model.layers.1.mlp.down_proj.lora_{x}.weight"][:] for x in "AB")
    assert not b.any()
    assert np.abs(a).max() == pytest.approx(48**-0.5, rel=0.01)
    assert a.std() == pytest.approx((3 * 48) ** -0.5, rel=0.05)


def test_dropout_has_its_rate_and_scale_and_differs_by_projection(work):
    source = open_model(str(REFERENCE / "qwen2"), "", {}, str(REFERENCE / "qwen2_adapter"))
    source.adapt(source.adapter.lora._replace(dropout=0.25), 0)

    def gates(model):
        """Each input's effect with dropout, over that without."""
        layer, keys = jax.tree.map(lambda x: x[0], model.layers), noise.fold(1, jnp.arange(2000))

        def effect(adapter, keys):
            return jax.grad(lambda x: adapter(x, keys)[:, 0].sum())(jnp.ones((2000, 48)))

        return [effect(x.adapter, keys) / effect(x.adapter, None) for x in (layer.gate, layer.up)]

    gate, up = on_mesh(gates, source)
    np.testing.assert_allclose(gate[gate != 0], 1 / 0.75, rtol=1e-3)
    dropped = gate == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.005)
    for other in (up == 0, np.roll(dropped, 1, 0), np.roll(dropped, 1, 1)):
        assert (dropped & other).mean() == pytest.approx(0.25**2, abs=0.003)


def test_dropout_ignores_the_mesh_the_packing_and_a_resume(work):
    work.recipe = "qlora"
    run = RUN | {"lora.dropout": 0.3, "data.eval": work.data(work.rows[20:24])}
    whole = work.train(run | {"run_dir": work.path / "whole"})
    without = work.train(run | {"run_dir": work.path / "without", "lora.dropout": 0.0})
    assert whole[0]["grad_norm"] != pytest.approx(without[0]["grad_norm"], 1e-2)
    assert len({work.lines(work.path / x)[0]["eval_loss"] for x in ("whole", "without")}) == 1
    work.train(run | {"train.steps": 1})
    mesh = {"mesh.fsdp": 2, "mesh.tensor": 2, "train.row_tokens": 256, "model.recompute": "all"}
    resumed = work.train(run | mesh, devices=4)
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(column(resumed, key), column(whole, key), rtol=1e-4)


def test_dpo_continues_an_adapter_against_the_starting_policy(work, qlora):
    work.recipe = "dpo"
    run = RUN | {"model.path": qlora / "export", "run_dir": work.path / "dpo", "lora.dropout": 0.5}
    first, *_, last = work.train(run | {"train.frozen": "inline"})
    assert [first["loss"], first["chosen_reward"]] == pytest.approx([np.log(2), 0], abs=1e-5)
    assert abs(last["chosen_reward"]) > 1e-3

    job = work.job(run | {"train.frozen": "inline"})
    job.open_weights()
    base, reference = map(named_values, load_fixed(job.programs(job.plan()), job.model, job.frozen))
    assert all(reference[weight] is x for weight, x in base.items())


def test_a_run_of_adapters_is_a_model_to_go_on_from(work, qlora):
    again = {"model.path": qlora, "train.steps": 1}
    (carried,) = work.train(RUN | again | {"run_dir": work.path / "a", "optimizer.state": "carry"})
    assert carried["loss"] == pytest.approx(work.train(RUN | {"train.steps": 4})[3]["loss"], 1e-5)
    np.testing.assert_allclose(logits(work.path / "a", IDS), logits(qlora, IDS), atol=1e-4)

    work.recipe = "sft"  # without lora.rank, it is merged
    work.train(again | {"run_dir": work.path / "b", "optimizer.learning_rate": 0.0})
    np.testing.assert_allclose(logits(work.path / "b/export", IDS), logits(qlora, IDS), atol=1e-4)


def test_the_default_merge_keeps_the_logits_of_training(work, qlora, capsys):
    expected, weights = logits(qlora, IDS), "model.safetensors"
    merged, difference = exported(capsys, qlora, "--merge")
    assert merged == str(qlora / "exports/3-merged")
    assert difference < 1e-4
    np.testing.assert_allclose(logits(merged, IDS), expected, atol=1e-4)

    original, difference = exported(capsys, "--merge", "--original", qlora)
    assert difference > 0.05
    name = "model.layers.1.mlp.up_proj"
    a, b = (
        load_file(qlora / "export/adapter_model.safetensors")[
            f"base_model.model.{name}.lora_{x}.weight"
        ]
        for x in "AB"
    )
    before, after = (
        load_file(f"{f}/{weights}")[f"{name}.weight"] for f in (REFERENCE / "llama3", original)
    )
    np.testing.assert_allclose(after, before.astype(np.float32) + 16 / 4 * b @ a, atol=1e-6)


def test_any_checkpoint_is_exported_and_checked(work, capsys, monkeypatch):
    work.recipe = "sft"
    work.train({"checkpoint.every": 1, "optimizer.learning_rate": 1e-2}, devices=2)
    second = work.run_dir / "checkpoints/2"
    folder, difference = exported(capsys, second)
    assert difference == 0
    np.testing.assert_array_equal(logits(folder, IDS), logits(second, IDS))
    assert np.abs(logits(folder, IDS) - logits(work.run_dir, IDS)).max() > 0.01
    assert 0 < exported(capsys, second, "--dtype=bfloat16")[1] < 0.2

    with pytest.raises(SystemExit, match="is in use"):
        exported(capsys, second, "--out", work.run_dir)
    with pytest.raises(SystemExit, match="no adapter to merge"):
        exported(capsys, second, "--merge")
    scramble = lambda x, dtype: np.array(x[::-1], dtype)  # noqa: E731
    monkeypatch.setattr("jaxllm.model.export.np.ascontiguousarray", scramble)
    with pytest.raises(SystemExit, match="is not the checkpoint's model"):
        exported(capsys, second, "--out", work.path / "out")
    assert not list(work.path.glob("*out"))


def test_the_check_computes_the_models_logits():
    source = open_model(str(REFERENCE / "qwen2_long"), "")
    source.open_weights()
    ids = np.random.default_rng(0).integers(512, size=probe.TOKENS)
    np.testing.assert_allclose(probe.logits(source), logits(source.folder, ids), atol=1e-4)


def test_an_adapter_follows_a_moved_base_and_refuses_another(work, qlora, capsys):
    moved = work.model("llama3").rename(work.path / "moved")
    edit_weights(moved, lambda w: w.update({k: x.astype(np.float32) for k, x in w.items()}))
    folder, difference = exported(capsys, qlora, "--base", moved)
    assert difference == 0
    assert open_model(folder, "").address == str(moved)

    def tune(weights):
        weights["model.layers.0.mlp.down_proj.weight"] += 0.01

    edit_weights(moved, tune)
    with pytest.raises(SystemExit, match="trained on another base model"):
        exported(capsys, qlora, "--base", moved, "--merge")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora.rank": 33}, "no matrix in lora.targets has a rank above 32"),
        ({"lora.targets": "q_proj,lm_head"}, "lora.targets has 'lm_head'"),
        ({"lora.dropout": 1.0}, "must be below 1"),
        ({"lora.rank": 0}, "A quantised model cannot learn"),
        ({"model.quantize": "int8"}, "it must be one of '', nf4"),
        ({"model.quantize_block": 48}, "a power of two"),
        ({"model.quantize_block": 1024}, "blocks of 1024 do not fill k_proj, which is 16 x 32"),
        ({"model.adapter": REFERENCE / "qwen2_adapter"}, "is not one for .*llama3"),
        ({"model.adapter": REFERENCE / "llama2"}, "must be an adapter"),
        ({"model.adapter": REFERENCE / "llama3_adapter"}, "lora.targets=down_proj,v_proj"),
    ],
)
def test_settings_that_cannot_apply_are_refused(work, changes, message):
    work.recipe = "qlora"
    with pytest.raises(UserError, match=message):
        work.job(changes)


def test_variants_of_lora_are_read_right_or_refused(work):
    folder = shutil.copytree(REFERENCE / "llama3_adapter", work.path / "adapter")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(REFERENCE / "llama3"))
    edit_json(folder / "adapter_config.json", use_rslora=True, target_modules=".*(v|down)_proj")
    assert open_model(str(folder), "").arch.lora.scale == 6 / 4**0.5

    file = folder / "adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.lm_head.weight": np.ones((512, 32))}, file)
    with pytest.raises(UserError, match=r"holds lm_head\.weight"):
        open_model(str(folder), "")
    edit_json(folder / "adapter_config.json", init_lora_weights="pissa")
    with pytest.raises(UserError, match="init_lora_weights='pissa'"):
        open_model(str(folder), "")


def test_a_run_cannot_gain_or_change_adapters(work, qlora):
    with pytest.raises(UserError, match=r"lora\.alpha: was"):
        work.train(RUN | {"lora.alpha": 8.0})
    work.recipe = "sft"
    work.train({"run_dir": work.path / "full", "train.steps": 1})
    with pytest.raises(UserError, match=r"lora\.rank: was None"):
        work.train({"run_dir": work.path / "full", "lora.rank": 2})


def test_adapters_on_another_runs_checkpoint_outlive_it(work, capsys):
    work.recipe = "sft"
    work.train({"run_dir": work.path / "first", "train.steps": 1})
    work.train(RUN | {"model.path": work.path / "first", "train.steps": 1})
    expected = logits(work.run_dir, IDS)
    shutil.rmtree(work.path / "first")
    merged, _ = exported(capsys, work.run_dir / "export", "--merge", "--out", work.path / "merged")
    np.testing.assert_allclose(logits(merged, IDS), expected, atol=1e-4)


def test_another_trainers_qlora_adapter_merges_into_its_quantised_base(work, capsys):
    adapter = shutil.copytree(REFERENCE / "qwen2_adapter", work.path / "adapter")
    expected = logits(REFERENCE / "qwen2_nf4", IDS, adapter=adapter)
    flags = adapter, "--merge", "--base", REFERENCE / "qwen2", "--out"
    told, _ = exported(capsys, *flags, work.path / "told", "--nf4")
    shutil.copy(REFERENCE / "qwen2_nf4/config.json", adapter)
    found, _ = exported(capsys, *flags, work.path / "found")
    for folder in (told, found):
        np.testing.assert_allclose(logits(folder, IDS), expected, atol=1e-3)


def test_an_adapters_tokenizer_splits_text_as_its_bases_does(work):
    folder = shutil.copytree(REFERENCE / "qwen2_adapter", work.path / "adapter")
    for place in (folder, work.model("qwen2")):
        shutil.copytree(REFERENCE / "tokenizer", place, dirs_exist_ok=True)
        edit_json(place / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    base = str(work.model("qwen2"))
    plain, adapted = (open_model(base, "", {}, x).load_tokenizer() for x in ("", str(folder)))
    assert plain("It is 12 past.")["input_ids"] == adapted("It is 12 past.")["input_ids"]
