"""Flags, recipes, and what a user's mistake gives."""

import json

import pytest

from jaxllm import preview, recipes, settings, train
from tests.support import ROWS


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
        ({"data.train": "absent.jsonl"}, "data.train: there is no data file at absent.jsonl"),
        ({"data.eval": "absent.jsonl"}, "data.eval: there is no data file at absent.jsonl"),
        ({"model.path": "/no/such/model"}, "model.path: /no/such/model is not a folder"),
        ({"mesh.tensor": 3}, "does not divide the 8 device(s)"),
        (
            {"mesh.tensor": 4, "mesh.fsdp": 2, "model.overrides": '{"vocab_size": 510}'},
            "Use a divisor of 2",
        ),
        ({"mesh.pipeline": 4}, "mesh.pipeline=4 is more than the 2 layers"),
        ({"data.max_length": 8}, "no usable row; 18 dropped"),
        ({"train.batch_size": 19}, "fewer than train.batch_size=19"),
        ({"train.batch_size": 0}, "train.batch_size is 0"),
        ({"optimizer.learning_rate": "nan"}, "must be finite"),
        ({"distill.weight": 1.5}, "distill.weight is 1.5; it must be at most 1"),
        ({"distill.divergence": "kl"}, "it must be one of forward_kl, reverse_kl"),
        ({"cache_dir": "s3://bucket/cache"}, "must be a local or mounted folder"),
        ({"optimizer.state": "carry"}, "has no optimizer state"),
        ({"model.overrides": '{"rope_thetaa": 5}'}, "a llama config has no rope_thetaa"),
        ({"model.overrides": '{"rope_theta": "big"}'}, "RoPE settings"),
        ({"model.dtype": "float16"}, "model.dtype is 'float16'"),
        ({"export.dtype": "int8"}, "export.dtype is 'int8'"),
        ({"data.filter": "questoin != a"}, "data.filter names 'questoin', but the field is"),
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
    assert recipes.load("distill").data.eval.endswith("math_eval.jsonl")
    assert work.job({"data.train": work.data(ROWS)}).held_out is None


def test_the_full_preset_has_the_recipe():
    config = recipes.load("distill:qwen2.5-7b")
    settings.validate(config)
    assert (config.train.batch_size, config.data.max_length, config.seed) == (32, 2048, 42)
    assert (config.distill.top_k, config.distill.weight) == (64, 0.85)
    assert (config.optimizer.learning_rate, config.optimizer.schedule) == (2e-5, "constant")


def test_the_other_presets_have_their_recipes():
    dpo, sft = recipes.load("dpo:mathstral-7b"), recipes.load("sft:amd-olmo-1b")
    assert (
        dpo.data.prompt.format(question="Q")
        == "Q\n\nPlease put your final answer within \\boxed{}."
    )
    assert (dpo.dpo.beta, dpo.dpo.sft_weight, dpo.train.batch_size) == (0.5, 0.2, 512)
    assert (sft.optimizer.eps, sft.optimizer.warmup, sft.optimizer.warmup_start) == (1e-5, 200, 0.1)


def test_preview_needs_no_weights_and_reports_on_the_data(work, capsys):
    work.recipe = "sft"
    (work.model("llama3") / "model.safetensors").unlink()
    odd = {"question": "[bold]\x1b[2J", "answer": "4"}
    rows = [odd, ROWS[0], ROWS[0], ROWS[1], {"question": "Q" * 400, "answer": "4"}]
    held_out = work.data([ROWS[0], ROWS[1] | {"answer": "other"}, ROWS[2]], "eval.jsonl")
    preview.main(
        work.flags({"data.train": work.data(rows), "data.eval": held_out, "data.max_length": 300})
    )
    shown = capsys.readouterr().out
    for expected in (
        "[bold]\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦4<|im_end|>⟧",
        "Format: question + answer (5 rows)",
        "1 dropped: no target within data.max_length=300",
        "Duplicates: 1 ",
        "1 of the 3 held-out examples are in the training data, and 2 have a prompt",
        "Packing saves",
    ):
        assert expected in shown
