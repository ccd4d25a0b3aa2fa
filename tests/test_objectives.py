import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.objectives.divergences import DIVERGENCES, divergence
from jaxllm.ops.head import top_k
from tests.support import column


def distance(name, teacher, student):
    return divergence(name, jnp.array([teacher]), jnp.array([student]), 0.1, 0.5)[0]


def test_kl_by_hand():
    teacher, student = np.log([3.0, 1.0]), np.log([5.0, 5.0])  # 3/4, 1/4 against 1/2, 1/2
    forward = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert distance("forward_kl", teacher, student) == pytest.approx(forward, rel=1e-5)
    reverse = 0.5 * math.log(2 / 3) + 0.5 * math.log(2)
    assert distance("reverse_kl", teacher, student) == pytest.approx(reverse, rel=1e-5)


@pytest.mark.parametrize("name", DIVERGENCES)
def test_equal_distributions_give_zero_and_no_gradient(name):
    logits = jnp.array([1.0, -2.0, 0.5, 90.0, 89.0])
    value, gradient = jax.value_and_grad(lambda x: distance(name, logits, x))(logits)
    np.testing.assert_allclose([value, *gradient], 0, atol=1e-6)


@pytest.mark.parametrize("name", DIVERGENCES)
def test_infinite_logits_add_nothing(name):
    student = jnp.array([0.3, -1.0, -jnp.inf])
    value, gradient = jax.value_and_grad(distance, 2)(name, [1.0, 2.0, -jnp.inf], student)
    assert value == pytest.approx(float(distance(name, [1.0, 2.0], student[:2])), rel=1e-5)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize(("size", "k"), [(49152, 64), (152_063, 3), (700, 5)])
def test_top_k_is_exact(size, k):
    x = np.random.default_rng(size).standard_normal((4, size), np.float32)
    x[0].sort()  # all of the largest in one group
    values, ids = top_k(jnp.asarray(x), k)
    np.testing.assert_array_equal(values, -np.sort(-x)[:, :k])
    np.testing.assert_array_equal(np.take_along_axis(x, np.asarray(ids), 1), values)


def test_a_model_is_at_no_distance_from_itself(work):
    (line,) = work.train({"teacher.path": work.model("llama3"), "train.steps": 1})
    assert abs(line["divergence"]) < 1e-6
    assert line["loss"] == pytest.approx(0.15 * line["cross_entropy"], abs=1e-5)


def test_the_loss_is_a_mean_over_the_update_and_not_over_its_rows(work):
    rows = [{"prompt": "Q" * 60, "response": ""}, {"prompt": "W" * 60, "response": "Z" * 8}]
    common = {"data.train": work.data(rows), "optimizer.learning_rate": 0.0, "train.row_tokens": 32}
    alone = work.train(common | {"train.batch_size": 1, "run_dir": work.path / "alone"})
    assert column(alone, "targets") == [1, 9]
    for devices in (1, 2):  # two micro-batches, then two replicas
        run = {"train.batch_size": 2, "run_dir": work.path / f"on{devices}"}
        (both,) = work.train(common | run, devices)
        assert both["loss"] == pytest.approx(0.1 * alone[0]["loss"] + 0.9 * alone[1]["loss"], 1e-5)
        assert both["loss"] != pytest.approx(np.mean(column(alone, "loss")), 1e-3)
