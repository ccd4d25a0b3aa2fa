"""Joined raw text, mixtures of sources, and loss terms."""

import itertools
import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxllm import preview
from jaxllm.batch import Seats, Shape
from jaxllm.data import prepare, readers, windows, workers
from jaxllm.data.encoder import Encoder
from jaxllm.data.loader import build_update, deal
from jaxllm.data.mixture import Mixture, Part
from jaxllm.data.mixture_file import Entry, entries
from jaxllm.data.packing import Example
from jaxllm.errors import UserError
from tests.support import PAIRS, REFERENCE, ROWS, column

TEXTS = [{"text": row["answer"]} for row in ROWS]


def stream(corpus):
    """Each window's sequences."""
    return [[s.ids.tolist() for s in corpus.example(n).read()] for n in range(len(corpus))]


def mixture(work, text):
    work.data(TEXTS, "web.jsonl")
    work.data(ROWS[:30], "maths.jsonl")
    (work.path / "mix.yaml").write_text(text)
    return {"data.train": work.path / "mix.yaml", "data.join": True, "data.max_length": 256}


@pytest.mark.parametrize("length", [7, 64, 10**5])
def test_windows_hold_every_token_once_and_part_at_documents(corpus, tokenizer, length):
    documents = [[*tokenizer(row["text"])["input_ids"], 0] for row in TEXTS[:20]]
    every = list(itertools.chain(*documents))
    found = stream(corpus(TEXTS[:20], join=True, max_length=length))
    assert all(sum(len(ids) - 1 for ids in window) == length for window in found[:-1])
    sequences = list(itertools.chain(*found))
    assert [id_ for ids in sequences for id_ in ids[:-1]] == every[:-1]  # the inputs
    assert [id_ for ids in sequences for id_ in ids[1:]] == every[1:]  # the targets
    assert not any(0 in ids[:-2] for ids in sequences)  # no input follows an end in its sequence
    assert all(ids[-2] == 0 for window in found for ids in window[:-1])


def test_a_text_file_stays_one_document(work, corpus, monkeypatch):
    monkeypatch.setattr(readers, "_BLOCK", 100)
    (work.path / "book.txt").write_text("\n".join(row["text"] for row in TEXTS))
    assert {len(window) for window in stream(corpus(work.path / "book.txt", join=True))} == {1}


def test_a_window_with_more_documents_than_paths_is_split(corpus):
    example = corpus([{"text": "a"}] * 100, join=True, max_length=64).example(0)
    update = build_update([example._replace(number=5)], [Shape(64, 0, 8, 64)], Seats(1, 1, [0]))
    assert [len(batch.sequences[0]) for batch in update.micro_batches] == [8] * 4
    assert {batch.rows.owners[0, 0] for batch in update.micro_batches} == {5}
    assert update.totals.targets == 64


@pytest.fixture
def encoded(monkeypatch):
    """Small batches, and a list of their sizes as they are encoded."""
    sizes, documents = [], Encoder.documents
    monkeypatch.setattr(workers, "_CHUNK_RECORDS", 8)
    monkeypatch.setattr(Encoder, "documents", lambda e, x: sizes.append(len(x)) or documents(e, x))
    return sizes


def test_preparation_resumes_and_serves_any_length(work, corpus, encoded, monkeypatch):
    path, counted = work.data(TEXTS), prepare._counted
    expected = stream(corpus(work.data([*TEXTS, {"text": " "}], "copy.jsonl"), join=True))

    def interrupted(chunks, what):
        yield from itertools.islice(counted(chunks, what), 5)
        raise KeyboardInterrupt

    monkeypatch.setattr(windows, "SAVE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(prepare, "_counted", interrupted)
        corpus(path, join=True)
    for file in (work.path / "cache/tokens").glob("*/ids"):
        if not file.with_name(windows.SUMMARY).exists():
            file.write_bytes(file.read_bytes() + b"half of a write")
    encoded.clear()
    assert stream(corpus(path, join=True)) == expected
    assert len(corpus(path, join=True, max_length=50)) > len(expected)
    assert sum(encoded) == len(TEXTS) - 5 * 8


def test_two_jobs_split_the_preparation(work, corpus, encoded, monkeypatch):
    (work.path / "web").mkdir()
    for number, rows in enumerate(itertools.batched(TEXTS, 24)):
        work.data(rows, f"web/{number}.jsonl")
    monkeypatch.setattr(prepare, "STREAM_BYTES", 1)
    both, write = threading.Barrier(2, timeout=60), windows.write_stream
    monkeypatch.setattr(windows, "write_stream", lambda *args: (both.wait(), write(*args)))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: corpus(work.path / "web", join=True), range(2))
    assert sum(encoded) == len(TEXTS)
    assert stream(first) == stream(second)
    assert sum(map(len, stream(first))) == len(TEXTS)


class Endless:
    """Stands for a source of windows, far too many to list."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return 10**9

    def example(self, number, *_):
        return Example(self, (number,), *[self.length] * 4, {})


@pytest.mark.parametrize(
    ("weights", "lengths", "batch", "hosts"),
    [
        ([4.4, 7.2, 2.8, 23.2, 8.4, 30, 36, 4.3, 2.2], [64] * 9, 256, 16),
        ([1, 1], [64, 64], 2, 2),  # sources that alternate, as the hosts do
        ([1, 15], [64, 20], 8, 4),  # packing deals the long ones first
    ],
)
def test_every_host_gets_the_shares_of_the_weights(weights, lengths, batch, hosts):
    parts = [Part(Endless(length), "", x) for x, length in zip(weights, lengths, strict=True)]
    order = Mixture(parts).training_order(batch, 3, False)
    counts, drawn = np.zeros((hosts, len(parts))), set()
    for step in range(10**6, 10**6 + 100_000 // batch):
        for _, rows, _ in deal(order[step], [Shape(128, 0, 8, 128)], hosts, step):
            for host, example in ((host, e) for host, row in enumerate(rows) for e in row):
                counts[host, example.source] += 1
                drawn.add((example.source, example.sequences))
    assert len(drawn) == counts.sum() == 100_000 // batch * batch
    shares = np.divide(weights, sum(weights))
    np.testing.assert_allclose(counts.sum(axis=0) / counts.sum(), shares, rtol=1e-3)
    each = counts / counts.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(each, np.broadcast_to(shares, each.shape), atol=0.002)


def test_each_source_is_shuffled_and_passed_through_whole(corpus):
    small, large = corpus(ROWS[:5]), corpus(ROWS[5:45])
    order = Mixture([Part(small, "a", 1), Part(large, "b", 2)]).training_order(3, 0, True)
    drawn = [e for step in range(20) for e in order[step]]
    first, second = ([e.sequences[0] for e in drawn if e.source == n] for n in (0, 1))
    assert [sorted(numbers) for numbers in itertools.batched(first, 5)] == [list(range(5))] * 4
    assert sorted(second) == list(range(40)) != second


def test_a_mixture_trains_logs_its_shares_and_resumes(work, capsys):
    run = mixture(
        work,
        "web: {path: web.jsonl, weight: 2}\n"
        "maths: {path: maths.jsonl, prompt: '{answer}', response: '{question}', template: none}",
    )
    run |= {"data.shuffle": True, "train.steps": 3}  # distillation, with the teacher's cache
    whole = work.train(run | {"run_dir": work.path / "whole", "train.frozen": "inline"})
    assert column(whole, "share_web") == [4 / 6] * 3
    assert all(2 / 3 < line["token_share_web"] == 1 - line["token_share_maths"] for line in whole)
    work.train(run | {"train.steps": 2})
    np.testing.assert_allclose(column(work.train(run, 2), "loss"), column(whole, "loss"), rtol=1e-5)

    preview.main(work.flags(run))
    shown = capsys.readouterr().out
    assert "Example 0, document 2" in shown
    assert f"⟦{ROWS[0]['question']}<|endoftext|>⟧" in shown
    assert "maths: 2 examples an update (33.3%), 0.2 passes in 3 updates" in shown
    mixture(work, (work.path / "mix.yaml").read_text().replace("weight: 2", "weight: 3"))
    with pytest.raises(UserError, match=r"the tokens of data\.train"):
        work.train(run)


def test_terms_keep_their_own_means_and_evaluation_has_one(work):
    work.recipe = "sft"
    run = mixture(work, "web: {path: web.jsonl}\nmaths: {path: maths.jsonl}")
    run |= {"train.steps": 1, "data.eval": work.path / "maths.jsonl"}
    (both,) = work.train(run | {"data.terms": "maths=2,web=0.5"})
    for name in ("maths", "web"):
        own = {"data.train": work.path / f"{name}.jsonl", "run_dir": work.path / name}
        assert both[f"loss_{name}"] == pytest.approx(work.train(run | own)[0]["loss"], 1e-5)
    assert both["loss"] == pytest.approx(2 * both["loss_maths"] + 0.5 * both["loss_web"], 1e-5)
    ours, plain = (work.lines(folder)[0] for folder in (work.run_dir, work.path / "web"))
    assert ours.keys() == plain.keys()
    assert ours["eval_loss"] == pytest.approx(plain["eval_loss"], 1e-5)


def test_dpo_takes_a_mixture_but_no_terms(work):
    work.recipe = "dpo"
    work.data(PAIRS[:9], "a.jsonl")
    work.data(PAIRS[9:20], "b.jsonl")
    run = mixture(work, "a: {path: a.jsonl}\nb: {path: b.jsonl}")
    job = work.job(run)
    assert Counter((e.source, len(e.sequences)) for e in job.order[0]) == {(0, 2): 3, (1, 2): 3}
    with pytest.raises(UserError, match="does not apply to DPO"):
        work.job(run | {"data.terms": "a=1,b=1"})


@pytest.mark.parametrize(
    ("text", "terms", "message"),
    [
        ("web: {path: web.jsonl, weight: 0}", "", "the source web: the weight is '0'"),
        ("web: {path: web.jsonl, weight: -1}", "", "a number above 0"),
        ("web: {path: web.jsonl, wieght: 1}", "", "has 'wieght'"),
        ("web: {weight: 1}", "", "has no path"),
        ("web: {path: web.jsonl}\nweb: {path: maths.jsonl}", "", "has web twice"),
        ("web: {path: web.jsonl, response: {text}}", "", "put the value of response in quotes"),
        ("- web.jsonl", "", "must be a mapping"),
        ("", "", "must be a mapping"),
        ("web: {path: gone.jsonl}", "", "there is no data file"),
        ("web: {path: web.jsonl}\nnone: {path: empty.jsonl}", "", r"\(none\): .* no usable row"),
        ("web: {path: mixed.jsonl}", "", "mixed.jsonl:2: a chat among raw text"),
        ("web: {path: web.jsonl}", "pairs=1", "has the sources web"),
        ("web: {path: web.jsonl}", "web=0", "a number above 0"),
        (
            "a: {path: web.jsonl}\nb: {path: web.jsonl, weight: 2}",
            "a=1,b=1",
            "remove their weights",
        ),
    ],
)
def test_a_faulty_mixture_is_named(work, text, terms, message):
    work.data([], "empty.jsonl")
    work.data([TEXTS[0], ROWS[0]], "mixed.jsonl")
    with pytest.raises(UserError, match=message):
        work.job(mixture(work, text) | {"data.terms": terms}).plan()


def test_a_pickle_builds_plain_containers_only(work):
    class Calls:
        def __reduce__(self):
            return open, (str(work.path / "created"), "w")

    run = {"data.train": work.path / "train.0.pkl_llama_filtered", "data.template": "none"}
    for contents, message in (
        (([Calls()], []), "only tensors and plain data"),
        ({"examples": []}, "not of two lists"),
        (([{"context": "a"}], ["b"]), "pairs 1: a field is missing"),
    ):
        run["data.train"].write_bytes(pickle.dumps(contents))
        with pytest.raises(UserError, match=message):
            work.job(run).plan()
    assert not (work.path / "created").exists()


def test_the_qlora_preset_has_two_terms(work):
    work.recipe = "qlora"
    flags = work.flags({"data.train": REFERENCE / "merit.pt", "lora.rank": 4})
    job = work.job_from([f"{flags[0]}:llama2-70b", *flags[1:]])
    assert (job.objective.terms, job.steps) == ({"pairs": 0.5, "text": 0.5}, 3)
    assert [example.term for example in job.order[0]] == [0] * 6 + [1] * 6


def test_a_path_is_beside_the_mixture_if_it_exists_there(work):
    (work.path / "mixes/data").mkdir(parents=True)
    work.data(TEXTS, "mixes/data/a.jsonl")
    work.data(TEXTS, "up.jsonl")
    paths = ["./data/a.jsonl", "../up.jsonl", "data/*.jsonl", "data/gsm8k"]
    lines = [f"s{n}: {{<<: *first, path: '{path}'}}" for n, path in enumerate(paths)]
    file = work.path / "mixes/data_mix.yaml"
    file.write_text("\n".join(["first: &first {path: data, weight: 3}", *lines]))
    _, *found = entries(Entry(str(file), *[""] * 7, False), "data.train").values()
    assert [x.path for x in found] == [*(str(file.parent / x) for x in paths[:3]), "data/gsm8k"]
    assert {x.weight for x in found} == {3}
