"""`jaxllm.evaluate` against transformers, its statistics, and tasks from users' files."""

import json

import numpy as np
import pyarrow
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import parquet

from jaxllm import evaluate
from jaxllm.errors import UserError
from jaxllm.evaluation import scoring, tasks
from jaxllm.evaluation.catalogue import HUB, Wanted
from jaxllm.evaluation.questions import OWN, Entry
from tests.support import EVALUATION, column, edit_json, edit_weights, sequence, site_of

TASKS = EVALUATION["tasks"]


@pytest.fixture
def run(work, capsys):
    """Gives the scores, and each task's details."""

    def call(*flags):
        details = work.path / "details.jsonl"
        details.unlink(missing_ok=True)
        common = f"--model={work.model('deep')}", f"--cache_dir={work.path / 'cache'}"
        evaluate.main([*common, f"--data_dir={work.tasks()}", f"--details={details}", *flags])
        lines = list(map(json.loads, details.read_text().splitlines()))
        printed = capsys.readouterr().out
        scores = json.loads(printed) if "--json" in flags else printed
        return scores, {x["task"]: [y for y in lines if y["task"] == x["task"]] for x in lines}

    return call


def assert_same(details, expected):
    for name, questions in expected.items():
        for key in ("pick", "label"):
            assert column(details[name], key) == column(questions, key), name
        ours, theirs = (np.concatenate(column(x, "log_probs")) for x in (details[name], questions))
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("mesh", [{}, {"fsdp": 2, "pipeline": 2}, {"tensor": 4, "context": 2}])
def test_every_task_scores_as_transformers_does_on_any_mesh(work, run, mesh):
    text = work.data([{"text": text} for text in EVALUATION["texts"]], "stories.jsonl")
    axes = (f"--mesh.{axis}={size}" for axis, size in mesh.items())
    scores, details = run(f"--tasks={text},{','.join(TASKS)}", "--json", *axes)
    assert list(scores) == ["stories", *TASKS]
    assert_same(details, EVALUATION["scores"])
    assert scores["stories"]["score"] == pytest.approx(EVALUATION["perplexity"], rel=1e-5)
    assert scores["stories"]["count"] > 1
    for name in TASKS.keys() - {"mrpc"}:
        right = [x["pick"] == x["label"] for x in EVALUATION["scores"][name]]
        assert scores[name]["score"] == np.mean(right)
        assert scores[name]["stderr"] == pytest.approx(np.std(right, ddof=1) / 2)


def test_an_early_exit_is_the_model_cut_short(work, run):
    edit_json(work.model("deep") / "tokenizer_config.json", bos_token="<|im_start|>")
    table, details = run("--tasks=piqa,sciq", "--layers=3", "--bos")
    assert_same(details, EVALUATION["three layers, after id 1"])
    assert [line.split()[:2] for line in table.splitlines()[1:]] == [
        ["piqa", "accuracy"],
        ["sciq", "accuracy"],
    ]


def test_a_context_is_computed_once_and_rows_are_full():
    rng, site = np.random.default_rng(0), site_of()._replace(row_tokens=1024)
    contexts = [rng.integers(500, size=rng.integers(20, 90)) for _ in range(1500)]
    groups = [[sequence([*x, n, n], len(x)) for n in range(4)] for x in contexts]
    scorer = scoring.Scorer(site, groups)
    needed = sum(len(x) + 4 for x in contexts)
    assert len(scorer.deals) * scorer.deals[0].shape.tokens < 1.03 * needed

    # cuDNN lays every path out whole, so a long common prompt must not fill a row with them.
    groups = [[sequence([*range(900), n, x, x], 901) for x in range(4)] for n in range(99)]
    cudnn = site.how._replace(attention=site.how.attention._replace(backend="cudnn"))
    assert scoring.Scorer(site._replace(how=cudnn), groups).deals[0].shape.gathered <= 4096


def test_f1_and_its_error(work):
    records = [TASKS["mrpc"][0] | {"label": label} for label in (1, 1, 1, 0, 0)]
    task = Wanted("").load("mrpc", str(work.data(records)), work.prompter(), work.path)
    yes, no = np.array([0.0, -1]), np.array([-1.0, 0])
    figures = task.grade([yes, yes, no, yes, no]).figures
    assert (figures["score"], figures["accuracy_sum"]) == (2 / 3, 0.6)

    picks, labels = np.random.default_rng(0).random((2, 2000, 400)) < [[[0.6]], [[0.7]]]
    trials = [tasks.ratio(2 * (p & x), 1 * p + x) for p, x in zip(picks, labels, strict=True)]
    spread = np.std(column(trials, "score"))
    assert np.mean(column(trials, "stderr")) == pytest.approx(spread, rel=0.05)


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        ("3 + 4 = 7, so she has $1,200.", "1200", True),
        ("It is 18.00 dollars", "18", True),
        ("It falls to -5.", "-5", True),
        ("Pages 10-15", "15", True),
        ("First 7, then 8", "7", False),
        ("2.5", "5", False),
        ("So it is .5", "0.5", True),
        ("1,2,3", "3", True),
        ("No idea", "0", False),
        (" paris.\n", "Paris", True),
        ("Not Paris", "Paris", False),
    ],
)
def test_exact_match(answer, expected, right):
    assert tasks.matches(answer, expected) is right


def test_gsm8k_grades_the_number_after_the_mark(work):
    records = [{"question": "Sum?", "answer": f"2 and 3\n#### {n}"} for n in ("1,005", "3")]
    task = Wanted("").load("gsm8k", str(work.data(records)), work.prompter(), work.path)
    assert task.prompter.spelled(task.prompts[0]).endswith(
        "Sum?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert column(task.grade(["1005", "3 and 2"]).details, "right") == [True, False]


@pytest.mark.parametrize("label", [{"answer": 1}, {"label": "1"}, {"gold": "B"}, {"answer": "no"}])
def test_a_users_question_may_name_its_answer_in_several_ways(label):
    question = OWN.read(Entry({"question": "So? ", "choices": ["yes", " no"]} | label))
    assert question == (["So?", "So?"], ["yes", "no"], 1)
    with pytest.raises(UserError, match="names 2 of the options"):
        OWN.read(Entry({"question": "0 + 1?", "choices": ["1", "2"], "answer": "1"}))


def test_options_may_be_columns_and_a_number_among_numbers_is_ambiguous():
    assert OWN.read(Entry({"question": "?", "A": "x", "B": "y", "C": "", "answer": "B"})).label == 1
    with pytest.raises(UserError, match="names 2 of the options"):
        OWN.read(Entry({"question": "1 + 1?", "choices": [1, 2, 3], "answer": 2}))


def test_a_users_file_scores_like_the_task_that_it_spells_out(work, run):
    records = [
        {"query": f"Question: {x['goal']}\nAnswer:", "choices": [x["sol1"], x["sol2"]]}
        | {"gold": x["label"]}
        for x in TASKS["piqa"]
    ]
    file = work.data(records, work.tasks() / "mine.jsonl")
    _, details = run(f"--tasks=mine,other={file}")
    assert_same(details, dict.fromkeys(("mine", "other"), EVALUATION["scores"]["piqa"]))


@pytest.mark.parametrize("name", ["arc_easy", "piqa"])
def test_the_hubs_parquet_gives_the_same_task(work, monkeypatch, name):
    files, (data_set, folder) = MemoryFileSystem(), HUB[name]
    root = f"/{work.path.name}/{data_set}@refs%2Fconvert%2Fparquet"
    for split, rows in (
        (folder.replace("*", "default"), TASKS[name]),
        ("default/train", [{"a": 1}]),
    ):
        with files.open(f"{root}/{split}/0000.parquet", "wb") as file:
            parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    monkeypatch.setattr(
        "fsspec.url_to_fs", lambda x: (files, x.replace("hf://datasets", f"/{work.path.name}"))
    )
    hub = Wanted(name).load(name, "", work.prompter(), work.path)
    monkeypatch.undo()
    local = Wanted(name).load(name, str(work.data(TASKS[name])), work.prompter(), work.path)
    assert [s.digest for x in hub.groups for s in x] == [s.digest for x in local.groups for s in x]


@pytest.mark.parametrize(
    ("records", "flags", "message"),
    [
        ([], ["--tasks=pika"], "'pika' is unknown. Name a file, or any of piqa, hellaswag"),
        ([], ["--tasks=gsm8k"], "gsm8k: there is no data file at"),
        ([], ["--tasks=humaneval"], "Allow that with --run_code"),
        ([], ["--tasks=piqa", "--layers=6"], "more than the model's 5 layers"),
        ([], ["--tasks=piqa,a/piqa.jsonl"], "Two tasks are called 'piqa'"),
        ([], ["--tasks={}"], "is empty"),
        ([TASKS["piqa"][0], {"goal": "x"}], ["--tasks=piqa={}"], "data.jsonl:2: the field 'sol1'"),
        ([TASKS["rte"][0] | {"label": -1}], ["--tasks=rte={}"], ":1: the field 'label' is '-1'"),
        (
            [{"prompt": "", "choices": ["a", "b"], "answer": 0}],
            ["--tasks={}"],
            ":1: the question is",
        ),
        ([{"prompt": "a", "choices": ["a"], "answer": 0}], ["--tasks={}"], "two options or more"),
        ([{"prompt": "a", "entry_point": "f", "test": ""}], ["--tasks={}"], "--run_code"),
        ([{"question": "a", "Option A": "x", "answer": "A"}], ["--tasks={}"], "like an option"),
        ([{"Question": "a", "Answer": " "}], ["--tasks={}"], "the field 'answer' is empty"),
        ([{"input": "a"}], ["--tasks={}"], "data.jsonl:1: a task needs"),
    ],
)
def test_a_mistake_is_named_before_the_weights_load(work, run, records, flags, message):
    (work.model("deep") / "model.safetensors").unlink()
    with pytest.raises(SystemExit) as stop:
        run(*(flag.format(work.data(records)) for flag in flags))
    assert message in stop.value.code


def test_weights_that_give_nan_get_no_score(work, run):
    edit_weights(work.model("deep"), lambda x: x["model.norm.weight"].fill(np.nan))
    with pytest.raises(SystemExit, match="not finite"):
        run("--tasks=piqa")
