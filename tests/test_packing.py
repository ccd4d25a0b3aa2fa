"""Seeded properties of packing and of the order of examples."""

import itertools
from collections import Counter
from operator import itemgetter

import jax
import numpy as np
import pytest

from jaxllm.batch import Seats, Shape
from jaxllm.data.corpus import Corpus, Item, make_chunk, write_corpus
from jaxllm.data.loader import build_update
from jaxllm.data.mixture import Mixture, Part
from jaxllm.data.packing import MAX_SHAPES, choose_shapes, pack
from jaxllm.data.rows import lay_out
from tests.support import sequence


def training_order(corpus, *args):
    return Mixture([Part(corpus)]).training_order(*args)


def corpus_of(folder, sequences):
    chunks = (
        make_chunk([Item([s]) for s in sequences[i : i + 100]], Counter())
        for i in range(0, len(sequences), 100)
    )
    write_corpus(folder, chunks)
    return Corpus(folder)


def random_sequences(rng, count, stems, longest, vocabulary):
    stems = [rng.integers(vocabulary, size=length) for length in stems]
    sequences = []
    for _ in range(count):
        tail = rng.integers(vocabulary, size=rng.integers(2, longest))
        ids = [*stems[rng.integers(len(stems))], *tail]
        sequences.append(sequence(ids, rng.integers(1, len(ids))))
    return sequences


def shapes_for(corpus, updates, replicas, row_tokens, multiple=8):
    sizes = {"replicas": replicas, "row_tokens": row_tokens, "multiple": multiple}
    return choose_shapes(updates, corpus.largest, steps=1000, head_chunk=8, **sizes)


def predictions(row):
    """Each target with the tokens that its source sees, read back from the mask alone."""
    forest, index = row.forest, np.arange(len(row.tokens))
    for source, token, weight, *_ in zip(*row.targets, strict=True):
        if weight:
            seen = (index <= source) & (source < forest.ends)
            assert forest.positions[seen].tolist() == list(range(seen.sum()))
            yield (*row.tokens[seen].tolist(), int(token))


def test_the_layout_of_a_small_forest():
    sequences = [sequence([5, 1, 3, 9], 2), sequence([5, 2, 9], 2), sequence([5, 1, 4, 8], 2)]
    row = lay_out(sequences, Shape(tokens=6, gathered=9, paths=4, targets=6))
    assert row.tokens.tolist() == [5, 1, 3, 4, 2, 0]
    assert row.forest.positions.tolist() == [0, 1, 2, 2, 1, 0]
    assert row.forest.ends.tolist() == [5, 4, 3, 4, 5, 6]
    assert row.targets.sources.tolist() == [1, 2, 1, 3, 4, 0]  # the branch predicts twice
    assert row.targets.tokens.tolist() == [3, 9, 4, 8, 9, 0]
    assert row.targets.weights.tolist() == [1, 1, 1, 1, 1, 0]
    assert row.targets.groups.tolist() == [0, 0, 2, 2, 1, 0]


@pytest.mark.parametrize("seed", range(24))
def test_every_target_appears_once_after_exactly_its_own_prefix(tmp_path, seed):
    rng = np.random.default_rng(seed)
    stems, vocabulary = ([0], 1000) if seed % 3 == 0 else ([0, 5, 17], 2)
    sequences = random_sequences(rng, 150, stems, 30, vocabulary)
    corpus, replicas = corpus_of(tmp_path, sequences), int(rng.integers(1, 5))
    order = training_order(corpus, int(rng.integers(1, 40)), seed, True)
    shapes = shapes_for(corpus, [order[0], order[1]], replicas, int(rng.integers(8, 200)))
    assert len(shapes) <= MAX_SHAPES
    for step in range(8):  # mostly outside the sample
        update = build_update(order[step], shapes, Seats(replicas, 1, range(replicas)))
        found = Counter()
        for _, rows, *_ in update.micro_batches:
            for r in range(replicas):
                found.update(predictions(jax.tree.map(itemgetter(r), rows)))
        chosen = [sequences[number] for example in order[step] for number in example.sequences]
        assert found == Counter(
            tuple(ids[: i + 1].tolist()) for ids, mask in chosen for i in np.flatnonzero(mask)
        )
        assert update.totals.targets == found.total()


@pytest.mark.parametrize("replicas", [1, 4])
def test_large_updates_are_nearly_all_real_tokens(tmp_path, replicas):
    sequences = random_sequences(np.random.default_rng(0), 3000, [200], 400, 1000)
    corpus = corpus_of(tmp_path, sequences)
    order = training_order(corpus, 90 * replicas, 0, True)
    shapes = shapes_for(corpus, [order[n] for n in range(30)], replicas, 8192, multiple=128)
    updates = [
        build_update(order[n], shapes, Seats(replicas, 1, range(replicas))) for n in range(30, 40)
    ]
    computed = sum(update.capacity for update in updates)
    batches = [batch for update in updates for batch in update.micro_batches]
    assert sum((batch.rows.owners >= 0).sum() for batch in batches) > 0.95 * computed
    assert computed < 0.6 * sum(
        update.tokens.total() for update in updates
    )  # the stem is half the text


def test_an_update_ends_in_two_rows_only_where_that_pays(tmp_path):
    corpus = corpus_of(tmp_path, [sequence([n] * 101) for n in range(80)])
    shapes = [Shape(tokens, 0, 80, tokens) for tokens in (1000, 4000, 5400, 8000)]
    for count, expected in ((45, [5400]), (60, [5400, 1000]), (70, [8000])):
        deals = pack(list(map(corpus.example, range(count))), shapes, 1)
        assert [deal.shape.tokens for deal in deals] == expected


@pytest.mark.parametrize("seed", range(8))
def test_any_mixture_keeps_its_shares_and_passes_through_each_source_whole(tmp_path, seed):
    rng, parts = np.random.default_rng(seed), []
    for number in range(rng.integers(2, 6)):
        (folder := tmp_path / str(number)).mkdir()
        corpus = corpus_of(folder, [sequence([n, n]) for n in range(rng.integers(20, 60))])
        parts.append(Part(corpus, str(number), float(rng.lognormal())))
    mixture, size = Mixture(parts), int(rng.integers(1, 20))
    order, drawn = mixture.training_order(size, seed, True), [[] for _ in parts]
    for step in range(30):
        for example in order[step]:
            drawn[example.source] += example.sequences
        expected = np.multiply(mixture.shares, size * (step + 1))
        assert np.abs(list(map(len, drawn)) - expected).max() < 2
        assert sum(map(len, drawn)) == size * (step + 1)
    for part, own in zip(parts, drawn, strict=True):
        assert all(len(set(x)) == len(x) for x in itertools.batched(own, len(part.corpus)))


def numbers(examples):
    return [example.sequences[0] for example in examples]


def test_epochs_drop_the_partial_batch_and_reshuffle(tmp_path):
    corpus = corpus_of(tmp_path, [sequence([n, n]) for n in range(11)])
    in_order = training_order(corpus, 4, 0, False)
    assert [numbers(in_order[n]) for n in range(3)] == [[0, 1, 2, 3], [4, 5, 6, 7], [0, 1, 2, 3]]
    shuffled = training_order(corpus, 4, 0, True)
    first, second = (numbers(shuffled[n] + shuffled[n + 1]) for n in (0, 2))
    assert len(set(first)) == len(set(second)) == 8
    assert first != second
    assert numbers(training_order(corpus, 4, 1, True)[0]) != first[:4]
    assert numbers(training_order(corpus, 13, 0, False)[0]) == [*range(11), 0, 1]
    assert [
        n for batch in Mixture([Part(corpus)]).evaluation_order(4) for n in numbers(batch)
    ] == list(range(11))


@pytest.mark.parametrize("seed", range(8))
def test_pairs_stay_side_by_side_and_are_drawn_anew_each_epoch(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def item():
        prompt = rng.integers(2, size=rng.integers(1, 40))
        answers = [sequence([*prompt, *rng.integers(2, size=rng.integers(1, 9))]) for _ in range(5)]
        return Item(answers[:2], answers[2:])

    write_corpus(
        tmp_path, [make_chunk([item() for _ in range(size)], Counter()) for size in (3, 9)]
    )
    corpus = Corpus(tmp_path)
    order = list(training_order(corpus, 12, seed, seed == 0)[:80])
    shapes = shapes_for(corpus, [order[0]], 2, 64)
    drawn = set()
    for epoch in range(80):
        drawn |= {example.sequences for example in order[epoch]}
        laid = [
            (good.digest, bad.digest)
            for batch in build_update(
                order[epoch], shapes, Seats(2, 1, [0, 1]), epoch
            ).micro_batches
            for row in batch.sequences
            for good, bad in itertools.batched(row, 2)
        ]
        assert sorted(laid) == sorted(tuple(s.digest for s in e.read()) for e in order[epoch])
    assert drawn == {
        (5 * n + good, 5 * n + bad) for n in range(12) for good in (0, 1) for bad in (2, 3, 4)
    }
