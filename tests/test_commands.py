"""Flags, recipes, and what a user's mistake gives."""

import json

import pytest

from jaxllm import cli, settings, train
from tests.support import ROOT, ROWS


def refusal(work, flags):
    with pytest.raises(SystemExit) as stop:
        train.main(flags)
    assert not work.run_dir.exists()
    assert len(stop.value.code) < 500
    return stop.value.code


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.learning_rat": 1}, "Did you mean --config.optimizer.learning_rate?"),
        ({"data.train": "absent.jsonl"}, "data.train: there is no file absent.jsonl"),
        ({"data.eval": "absent.jsonl"}, "data.eval: there is no file absent.jsonl"),
        ({"model.path": "/no/such/model"}, "model.path: /no/such/model is not a folder"),
        ({"mesh.tensor": 3}, "does not divide the 8 device(s)"),
        ({"mesh.tensor": 4}, "mesh.tensor=4 does not divide the model's key/value heads (2)"),
        ({"data.max_length": 8}, "no usable row; 18 dropped"),
        ({"train.batch_size": 19}, "fewer than train.batch_size=19"),
        ({"train.batch_size": 0}, "train.batch_size is 0"),
        ({"optimizer.learning_rate": "nan"}, "must be finite"),
        ({"distill.weight": 1.5}, "distill.weight is 1.5; it must be at most 1"),
        ({"distill.divergence": "kl"}, "choose one of forward_kl, reverse_kl"),
        ({"model.dtype": "float16"}, "model.dtype is 'float16'"),
        ({"export.dtype": "int8"}, "export.dtype is 'int8'"),
        ({"data.prompt": "{query}"}, "train.jsonl:1: the field 'query' is missing"),
        ({"data.prompt": "\\boxed{}"}, "Write literal braces as {{ }}"),
    ],
)
def test_a_mistake_gets_a_short_message_before_training(work, changes, message):
    assert message in refusal(work, work.flags(changes))


def test_a_teacher_with_another_tokenizer_is_refused(work):
    file = work.model("llama2") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    assert "another tokenizer: 'a'" in refusal(work, work.flags({"teacher.path": file.parent}))


def test_resolved_settings_are_printed_and_reach_the_optimizer(work, capsys):
    changes = {"optimizer.learning_rate": "1e-7", "optimizer.b2": 0.98, "train.steps": 1}
    train.main(work.flags(changes))
    assert "b2=0.98" in capsys.readouterr().err
    assert work.job(changes).optimizer.b2 == 0.98
    assert work.updates()[0]["learning_rate"] == 1e-7


def test_other_training_data_turns_the_sample_held_out_set_off(work):
    assert cli.load_recipe("distill").data.eval.endswith("math_eval.jsonl")
    assert work.job({"data.train": work.data(ROWS)}).held_out is None


def test_the_full_preset_has_the_recipe():
    config = cli.load_recipe("distill:qwen2.5-7b")
    settings.validate(config)
    assert (config.train.batch_size, config.data.max_length, config.seed) == (32, 2048, 42)
    assert (config.distill.top_k, config.distill.weight) == (64, 0.85)
    assert (config.optimizer.learning_rate, config.optimizer.schedule) == (2e-5, "constant")


def test_every_setting_is_documented():
    manual = (ROOT / "docs/settings.md").read_text()
    for recipe in (ROOT / "configs").glob("*.py"):
        keys = dict(settings.flatten(cli.load_recipe(recipe.stem)))
        assert [key for key in keys if f"`{key}`" not in manual] == []
