"""The decoder against transformers, and checkpoints in and out."""

import io
import json
import pickle
import shutil
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from transformers import AutoTokenizer, GenerationConfig

from jaxllm import torch_files
from jaxllm.batch import Shape
from jaxllm.data.rows import lay_out
from jaxllm.errors import UserError
from jaxllm.files import new_folder
from jaxllm.model import export, hub, peft
from jaxllm.model.architecture import Lora, read_architecture
from jaxllm.model.decoder import Decoder
from jaxllm.model.pretrained import Pretrained
from jaxllm.model.weights import named_values
from tests.support import (
    EXACT,
    REFERENCE,
    edit_json,
    edit_weights,
    logits,
    mesh_of,
    on_mesh,
    sequence,
)

FAMILIES = sorted(path.stem for path in REFERENCE.glob("*.logits"))


def assert_matches_transformers(folder, name, **options):
    expected = load_file(REFERENCE / f"{name}.logits")
    ours = logits(folder, expected["ids"], **options)[expected["at"]]
    np.testing.assert_allclose(ours, expected["logits"], atol=1e-4, rtol=0)


def round_trip(folder, dtype="bfloat16", overrides=None):
    source = Pretrained(str(folder), "model.path", overrides or {})
    source.open_weights()
    model = Decoder(source.arch, source.loader(mesh_of(2, 2, 2), jnp.dtype("float32")))
    out = folder.parent / "export"
    with new_folder(folder.parent / "description") as draft:
        export.describe(draft, source, hub.load_tokenizer(folder), ["<|im_end|>"])
    export.export(out, folder.parent / "description", source.tensors, jnp.dtype(dtype))
    return out, model


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(name):
    assert_matches_transformers(REFERENCE / name, name)


def test_sharded_logits_match_transformers():
    assert_matches_transformers(REFERENCE / "qwen2", "qwen2", mesh_shape=(2, 2, 2))


def test_a_neighbour_changes_nothing():
    def states_of_second(first):
        row = lay_out([sequence(first), sequence([9, 8, 7, 6])], Shape(16, 0, 2, 16))
        row = jax.tree.map(jnp.asarray, row)
        hidden = on_mesh(lambda m: m(row, EXACT).hidden, Pretrained(str(REFERENCE / "llama3"), ""))
        return hidden[np.asarray(row.targets.groups) == 1]

    np.testing.assert_allclose(states_of_second([1, 2, 3]), states_of_second([4] * 9), atol=1e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_import_then_export_is_bit_exact(work, name):
    out, _ = round_trip(work.model(name))
    before, after = (load_file(f / "model.safetensors") for f in (REFERENCE / name, out))
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        assert (tensor.dtype, tensor.shape) == (after[key].dtype, after[key].shape)
        assert tensor.tobytes() == after[key].tobytes(), key
    assert Pretrained(str(out), "").arch == Pretrained(str(REFERENCE / name), "").arch


def test_a_large_export_is_sharded(work, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    out, _ = round_trip(work.model("qwen2"), "float32")
    assert len(list(out.glob("model-0000?-of-0000?.safetensors"))) > 2
    assert_matches_transformers(out, "qwen2")


def test_either_spelling_of_rope_suffices_and_exports_have_both(work):
    config = json.loads((round_trip(work.model("llama3"))[0] / "config.json").read_text())
    expected = Pretrained(str(REFERENCE / "llama3"), "").arch
    for unknown in (("rope_parameters",), ("rope_theta", "rope_scaling")):
        assert read_architecture({k: v for k, v in config.items() if k not in unknown}) == expected


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_an_override_reaches_the_model_and_the_export(work, key):
    folder = work.model("llama3")
    right = json.loads((folder / "config.json").read_text())["rope_scaling"]
    edit_json(folder / "config.json", rope_scaling=right | {"factor": 8.0}, rope_theta=5.0)
    overrides = {key: {"factor": 32.0}, "rope_theta": 1000.0}
    assert_matches_transformers(folder, "llama3", overrides=overrides)
    assert_matches_transformers(round_trip(folder, overrides=overrides)[0], "llama3")


def test_angles_are_float32_far_into_a_sequence():
    rope = Pretrained(str(REFERENCE / "llama2"), "").arch.rope
    cos, _ = rope.angles(jnp.array([100_001]))
    np.testing.assert_allclose(cos[0, 0, 0, 0], np.cos(100_001), atol=1e-6)


def test_tied_weights_are_one_parameter(work):
    name = "model.embed_tokens.weight"
    edit_weights(work.model("llama3"), lambda w: w.update({"lm_head.weight": w[name].copy()}))
    out, model = round_trip(work.model("llama3"))
    assert "lm_head.weight" not in [weight.name for weight in named_values(model)]
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is True


def test_a_head_that_has_diverged_is_exported_untied(work):
    edit_json(work.model("llama2") / "config.json", tie_word_embeddings=True)
    out, _ = round_trip(work.model("llama2"))
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    assert_matches_transformers(out, "llama2")


def test_a_base_model_is_exported_with_its_new_template_and_stop_token(work):
    folder = work.model("llama3")
    template = work.path / "template.jinja"
    template.write_text(hub.load_tokenizer(folder).chat_template.replace("step by step", "well"))
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    job = work.job({"data.template": template, "train.steps": 1})
    out = job.train()
    assert GenerationConfig.from_pretrained(out).eos_token_id == [2, 0]
    first = json.loads((work.path / "train.jsonl").read_text().splitlines()[0])
    turns = zip(("user", "assistant"), first.values(), strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    ids = AutoTokenizer.from_pretrained(out).apply_chat_template(messages)["input_ids"]
    assert job.data.parts[0].corpus.sequence(0).ids.tolist() == ids[:-1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "'gemma2' is not supported"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE type is 'dynamic'"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "Quantised"),
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2\."),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"intermediate_size": 64}, r"_proj.weight is bfloat16 \(32, 48\)"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(work, changes, message):
    edit_json(work.model("llama3") / "config.json", **changes)
    with pytest.raises(UserError, match=message):
        Pretrained(str(work.model("llama3")), "model.path").open_weights()


def _pickled(folder):
    (folder / "model.safetensors").unlink()
    shutil.copytree(REFERENCE / "llama3_pickled", folder, dirs_exist_ok=True)


def _renamed(old, new):
    def edit(weights):
        weights.update({key.replace(old, new): weights.pop(key) for key in list(weights)})

    return lambda folder: edit_weights(folder, edit)


def _named_by_the_config(folder):
    shutil.copy(folder / "model.safetensors", folder / "final.safetensors")
    edit_weights(folder, lambda weights: weights["model.norm.weight"].fill(0))
    edit_json(folder / "config.json", transformers_weights="final.safetensors")


def _with_leftovers(folder):
    for name in ("pytorch_model.bin", "model.safetensors.index.json", "model-1.safetensors"):
        (folder / name).write_text("of an earlier save")


FOLDERS = {
    "pickled shards": _pickled,
    "no prefix": _renamed("model.", ""),
    "the head of a tied pair": _renamed("model.embed_tokens", "lm_head"),
    "named by the config": _named_by_the_config,
    "float64": lambda folder: edit_weights(
        folder, lambda weights: weights.update({k: x.astype(float) for k, x in weights.items()})
    ),
    "leftovers": _with_leftovers,
}


@pytest.mark.parametrize("form", FOLDERS)
def test_folders_as_people_have_them(work, form):
    FOLDERS[form](folder := work.model("llama3", to="mon modèle [v2]"))
    assert_matches_transformers(folder, "llama3")
    assert_matches_transformers(round_trip(folder)[0], "llama3")


def test_a_revision_is_fetched_and_recorded_for_peft(work, monkeypatch):
    asked, folder = [], work.model("llama3")
    fetch = lambda name, revision, **_: asked.append((name, revision)) or folder  # noqa: E731
    monkeypatch.setattr("huggingface_hub.snapshot_download", fetch)
    model = Pretrained("owner/name@v2", "model.path")
    model.open_weights()
    assert set(asked) == {("owner/name", "v2")}
    written = peft.config_files(model.base, Lora(2, 2.0, ("q_proj",)))[peft.CONFIG]
    assert (written["base_model_name_or_path"], written["revision"]) == ("owner/name", "v2")
    (work.path / peft.CONFIG).write_text(json.dumps(written))
    assert peft.read_config(work.path, {})[0].path == "owner/name@v2"


def test_a_templates_byte_order_mark_is_no_text(work, tokenizer):
    folder = work.model("llama3")
    (folder / "chat_template.jinja").write_text(tokenizer.chat_template, "utf-8-sig")
    assert hub.load_tokenizer(folder).chat_template == tokenizer.chat_template


def test_an_end_of_turn_of_several_tokens_is_exported_as_a_stop_string(work, tokenizer):
    export.describe(work.path, Pretrained(str(work.model("llama3")), ""), tokenizer, ["<eot>"])
    assert GenerationConfig.from_pretrained(work.path).stop_strings == ["<eot>"]


def test_a_cut_off_weight_file_is_named(work):
    file = work.model("llama3") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged"):
        Pretrained(str(file.parent), "model.path").open_weights()


def test_a_new_type_of_rope_replaces_the_old_in_either_spelling(work):
    overrides = {"rope_scaling": {"type": "linear", "factor": 4.0}}
    out, _ = round_trip(work.model("llama3"), overrides=overrides)
    config = json.loads((out / "config.json").read_text())
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 4.0}
    assert config["rope_theta"] == 1000.0


def test_the_exported_tokenizer_is_spelled_for_transformers_4_too(work):
    saved_by_5 = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<|im_end|>"]}
    edit_json(work.model("llama3") / "tokenizer_config.json", **saved_by_5)
    out, _ = round_trip(work.model("llama3"))
    settings = json.loads((out / "tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (settings["additional_special_tokens"], settings.get("extra_special_tokens")) == (
        ["<|im_end|>"],
        None,
    )


def test_a_torch_file_cannot_call_anything(work):
    class Calls:
        def __reduce__(self):
            return io.FileIO, (str(work.path / "created"), "w")

    with zipfile.ZipFile(work.path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"weight": Calls()}))
    with pytest.raises(UserError, match="only tensors and plain data"):
        torch_files.load(work.path / "model.pt")
    assert not (work.path / "created").exists()


def test_random_weights_need_no_checkpoint_and_ignore_the_mesh(work):
    work.recipe = "sft"
    (work.model("llama3") / "model.safetensors").unlink()
    run = {"model.init": "random", "train.steps": 1}
    (one,) = work.train(run)
    (four,) = work.train(run | {"run_dir": work.path / "four", "mesh.fsdp": 2, "mesh.tensor": 2}, 4)
    assert one["loss"] == pytest.approx(np.log(512), rel=0.01)
    assert four["grad_norm"] == pytest.approx(one["grad_norm"], rel=1e-5)
