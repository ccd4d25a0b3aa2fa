"""Evaluation during training, the best checkpoint, early stopping, and the report."""

import base64
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

from jaxllm import evaluate, export, generate, recipes, report
from jaxllm.errors import UserError
from jaxllm.evaluation.scoring import Scorer
from jaxllm.training.best import BASIS, STEP, Best
from jaxllm.training.checkpoints import complete_steps
from jaxllm.training.step import Programs
from tests.support import EVALUATION, ROOT, ROWS, column, edit_weights


@pytest.fixture(autouse=True)
def sft(work):
    work.recipe = "sft"


def evaluations(work):
    return [line for line in work.lines() if "eval_seconds" in line]


def samples(work):
    return list(map(json.loads, (work.run_dir / "samples.jsonl").read_text().splitlines()))


def kept(work):
    return complete_steps(str(work.run_dir / "checkpoints"))


def test_training_measures_what_the_commands_do_on_its_checkpoint(work, capsys):
    questions = [{"prompt": text, "answer": "7"} for text in EVALUATION["questions"][:3]]
    text = work.data([{"text": text} for text in EVALUATION["texts"][:3]], "stories.jsonl")
    prompts = work.data(questions, "sums.jsonl")
    wanted = {"tasks": f"piqa,{text},{prompts}", "data_dir": work.tasks(), "max_new_tokens": 24}
    run = {
        f"evaluation.{key}": x for key, x in (wanted | {"samples": 3, "prompts": prompts}).items()
    }
    run |= {"model.path": work.model("deep"), "lora.rank": 2, "optimizer.learning_rate": 0.05}
    work.train(run | {"train.steps": 2, "mesh.fsdp": 2, "mesh.pipeline": 2}, devices=4)
    before, after = evaluations(work)
    assert (before["step"], after["step"]) == (0, 2) and "loss" not in before
    assert before["eval_piqa"] == np.mean(
        [x["pick"] == x["label"] for x in EVALUATION["scores"]["piqa"]]
    )
    assert after["eval_stories_perplexity"] < 0.9 * before["eval_stories_perplexity"]
    first = [work.prompter().spelled(ids) for ids in EVALUATION["answers"]["deep"][:3]]
    first = [text.removesuffix("<|im_end|>") for text in first]
    assert column(samples(work)[:3], "answer") == first

    common = [f"--model={work.run_dir}", f"--cache_dir={work.path / 'cache'}", "--json"]
    evaluate.main([*common, *(f"--{key}={x}" for key, x in wanted.items())])
    scores = json.loads(capsys.readouterr().out)
    for name, key in (("piqa", "piqa"), ("stories", "stories_perplexity"), ("sums", "sums")):
        assert scores[name]["score"] == pytest.approx(after[f"eval_{key}"], rel=1e-5)
        assert scores[name]["stderr"] == pytest.approx(after[f"eval_{key}_stderr"], rel=1e-4)
    generate.main([*common, f"--prompts={prompts}", "--max_new_tokens=24"])
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert column(lines, "answer") == column(samples(work)[3:], "answer") != first
    report.main([str(work.run_dir)])
    assert "for checkpoints/2" in (work.run_dir / "report.html").read_text()


def test_a_failed_evaluation_ends_nothing_and_its_checkpoint_is_whole(work, monkeypatch):
    seen = []

    def fail(*_):
        seen.append(kept(work))
        raise MemoryError("no room")

    monkeypatch.setattr(Scorer, "__call__", fail)
    run = {"evaluation.tasks": "piqa", "evaluation.data_dir": work.tasks(), "train.eval_every": 2}
    run |= {"data.eval": work.data(ROWS[20:24]), "checkpoint.every": 2}
    assert column(work.train(run), "step") == [1, 2, 3]
    assert seen == [[], [2], [2, 3]] and (work.run_dir / "export").exists()
    assert all(x["eval_failures"] == 1 and x["eval_loss"] > 0 for x in evaluations(work))


def test_a_baseline_is_measured_once_until_its_model_or_its_labels_change(work, monkeypatch):
    calls, score = [], Scorer.__call__
    monkeypatch.setattr(Scorer, "__call__", lambda *args: calls.append(1) or score(*args))

    def baseline(label, **changes):
        shutil.rmtree(work.run_dir, ignore_errors=True)
        calls.clear()
        task = work.data([{"prompt": "Tom has", "choices": ["4", "5"], "answer": label}], "q.jsonl")
        work.train({"evaluation.tasks": task, "train.steps": 1} | changes)
        return evaluations(work)[0]["eval_q"], len(calls) - 1

    first, measured = baseline(0)
    assert measured and baseline(0, **{"optimizer.b2": 0.9}) == (first, 0)
    assert baseline(1) == (1 - first, 1)
    edit_weights(work.model("llama3"), lambda x: x["model.norm.weight"].fill(2))
    assert baseline(1)[1] == 1


def test_a_task_that_is_out_of_reach_is_left_out_but_a_mistake_is_refused(work, monkeypatch):
    def offline(address, setting, cache):
        raise UserError(f"cannot read {address}")

    with monkeypatch.context() as patch:
        job = work.job({"evaluation.tasks": "piqa,humaneval"})
        assert job.data and job.held_out is None
        patch.setattr("jaxllm.data.sources.find", offline)
        job.train()
    assert len(work.updates()) == 3 and not evaluations(work)

    shutil.rmtree(work.run_dir)
    held_out = {"data.eval": work.data(ROWS[20:24]), "train.eval_every": 1}
    for changes, message in (
        ({"evaluation.tasks": "pika"}, "any of piqa"),
        ({"evaluation.tasks": f"loss={held_out['data.eval']}"}, "'loss' is taken"),
        (held_out | {"checkpoint.best": "eval_piqa"}, "this run measures eval_loss"),
        ({"checkpoint.best": "eval_loss"}, "Set train.eval_every"),
        ({"train.patience": 2}, "needs a metric"),
    ):
        with pytest.raises(UserError, match=message):
            work.train(changes)
    assert not work.run_dir.exists()


def test_the_best_checkpoint_outlives_rotation_and_a_crash_and_patience_ends_the_run(
    work, monkeypatch
):
    losses = {0: 1.0, 1: 5.0, 2: 6.0, 3: 4.0, 4: 4.5, 5: np.nan, 6: 4.0, 7: 3.0, 8: 3.5}
    crashes = [5]

    def scripted(*_):
        if (step := len(work.updates())) in crashes:
            raise KeyboardInterrupt(crashes.pop())
        return {"loss": losses[step]}

    monkeypatch.setattr(Programs, "evaluate", scripted)
    run = {"data.eval": work.data(ROWS[20:24]), "train.eval_every": 1, "train.steps": 8}
    run |= {"checkpoint.every": 2, "checkpoint.keep": 1, "checkpoint.best": "eval_loss"}
    run |= {"train.patience": 3, "evaluation.samples": 1, "evaluation.max_new_tokens": 2}
    with pytest.raises(KeyboardInterrupt):
        work.train(run)
    assert kept(work) == [3, 4]
    for _ in range(2):  # the second time, it only exports
        assert len(work.train(run)) == 6 and kept(work) == [3, 6]
    assert column(samples(work), "step") == column(evaluations(work), "step") == list(range(7))
    assert samples(work)[0]["prompt"].endswith(
        f"{ROWS[20]['question']}<|im_end|>\n<|im_start|>assistant\n"
    )

    export.main([f"{work.run_dir}/checkpoints/best"])
    files = [work.run_dir / name / "model.safetensors" for name in ("export", "exports/3")]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert len(work.train(run | {"train.patience": 0})) == 8 and kept(work) == [7, 8]
    # On other rows, update 9 has no rival. The best on the first ones stays too.
    losses[9], other = 3.2, {"data.eval": work.data(ROWS[30:32]), "train.steps": 9}
    assert work.train(run | other) and kept(work) == [7, 9] and work.lines()[-1][STEP] == 9


@pytest.mark.parametrize(
    ("metric", "step"),
    [
        ("eval_piqa", 2),
        ("eval_reward_accuracy", 2),
        ("eval_loss_exit_3", 3),
        ("eval_a_perplexity", 3),
    ],
)
def test_a_metric_is_best_at_its_own_end(metric, step):
    lines = [
        {"step": n, metric: x, BASIS: 7, STEP: 0} for n, x in enumerate([9, 5, 6, 4, None, 0, 8])
    ]
    assert Best(metric, 7).after(lines, [1, 2, 3, 4]).step == step
    assert Best(metric, 8).after(lines, [1, 2, 3, 4]).step == 0


def test_progress_counts_against_patience_although_its_checkpoints_are_gone():
    lines = [{"step": n, "eval_loss": 1 / n, BASIS: 0} for n in range(1, 5)]
    assert not Best("eval_loss", patience=1).after(lines, []).exhausted


def test_the_presets_have_their_recipes_evaluations():
    olmo, llama = (recipes.load(x).evaluation for x in ("sft:amd-olmo-1b", "layerskip:llama3.2-1b"))
    assert set(olmo.tasks.split(",")) == EVALUATION["tasks"].keys() - {"siqa", "arc_challenge"}
    assert (llama.tasks, llama.bos, llama.run_code) == (
        "piqa,siqa,hellaswag,humaneval",
        True,
        False,
    )


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())


def test_a_report_compares_runs_and_keeps_all_text_as_text(work):
    markup = '</pre><script>alert("$x^$")</script>'
    old, new = (
        shutil.copytree(ROOT / "tests/stored/format1", work.path / x / "<b>run") for x in "ab"
    )
    config = json.loads((new / "config.json").read_text())
    config["seed"], config["data"]["train"] = 1234, "https://me:hush@example.com/a.jsonl?key=hush"
    (new / "config.json").write_text(json.dumps(config))
    (new / "samples.jsonl").write_text(
        json.dumps({"step": 2, "prompt": "<i>", "answer": markup}) + "\n"
    )
    last = work.updates(new)[-1]
    lines = [last | {"step": n, "loss": None if n == 9 else 1 / n} for n in range(3, 5000)]
    lines.append({"step": 4999, f"eval_{markup}": 0.25, f"eval_{markup}_stderr": 0.125})
    with (new / "metrics.jsonl").open("a") as file:
        file.write("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 50')

    report.main([str(old), str(new), f"--out={work.path / 'page.html'}"])
    page = Page(work.path / "page.html")
    assert not {"script", "link", "b", "a"} & {tag for tag, _ in page.tags}
    assert {markup, "<i>", "a/<b>run", "b/<b>run", "0.2500 ± 0.1250 at 4,999"} <= set(page.texts)
    differing = page.texts[
        page.texts.index("Settings that differ") + 3 : page.texts.index("Shared settings")
    ]
    assert sorted(differing[::3]) == ["data.train", "seed"]
    assert "https://example.com/a.jsonl" in differing and "hush" not in "".join(page.texts)
    images = [base64.b64decode(x["src"].partition(",")[2]) for tag, x in page.tags if tag == "img"]
    assert len(images) > 6 and all(
        re.search(b"<svg.*<path", x, re.S) and len(x) < 10**5 for x in images
    )

    for flags, message in (
        ([str(work.path)], "no run folder"),
        ([str(old), f"--out={new}/run.json"], "in use"),
    ):
        with pytest.raises(SystemExit, match=message):
            report.main(flags)
