"""Divergences between a teacher's distribution p and a student's q, from their logits."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

type LogProbs = Float[Array, "C K"]

_LOG_EPSILON = math.log(1e-9)


def _kl(log_a: LogProbs, log_b: LogProbs) -> LogProbs:
    return jnp.exp(log_a) * (log_a - log_b)


def _mix(log_a: LogProbs, log_b: LogProbs, share: float) -> LogProbs:
    """log(share * a + (1 - share) * b)"""
    return jnp.logaddexp(log_a + jnp.log(share), log_b + jnp.log1p(-share))


def _js(p: LogProbs, q: LogProbs, **_: float) -> LogProbs:
    """(KL(p||m) + KL(q||m)) / 2 for m = (p + q) / 2, with 1e-9 added inside each logarithm."""
    log_p, log_q, log_m = (jnp.logaddexp(x, _LOG_EPSILON) for x in (p, q, _mix(p, q, 0.5)))
    return (jnp.exp(p) * (log_p - log_m) + jnp.exp(q) * (log_q - log_m)) / 2


def _adaptive(p: LogProbs, q: LogProbs, tail_mass: float, **_: float) -> LogProbs:
    """Forward and reverse KL, weighted by how much of |p - q| lies in p's head and in its tail."""
    gaps = jax.lax.stop_gradient(jnp.abs(jnp.exp(p) - jnp.exp(q)))
    rising, gaps = jax.lax.sort((jnp.exp(p), gaps), num_keys=1)
    in_tail = jnp.cumsum(rising, axis=-1) <= tail_mass
    tail, total = (x.sum(axis=-1, keepdims=True) for x in (gaps * in_tail, gaps))
    reverse_share = tail / jnp.where(total > 0, total, 1)  # p = q would give 0/0
    return (1 - reverse_share) * _kl(p, q) + reverse_share * _kl(q, p)


# Each takes log p and log q, and returns the terms of its sum.
DIVERGENCES: dict[str, Callable[..., LogProbs]] = {
    "forward_kl": lambda p, q, **_: _kl(p, q),
    "reverse_kl": lambda p, q, **_: _kl(q, p),
    "skewed_forward_kl": lambda p, q, skew, **_: _kl(p, _mix(p, q, skew)),
    "skewed_reverse_kl": lambda p, q, skew, **_: _kl(q, _mix(q, p, skew)),
    "js_divergence": _js,
    "adaptive_kl": _adaptive,
}


def divergence(
    name: str,
    teacher: Float[Array, "C K"],
    student: Float[Array, "C K"],
    skew: float,
    tail_mass: float,
) -> Float[Array, " C"]:
    """Normalises both sets of logits over K. Entries with an infinite logit contribute 0."""
    p, q = (jax.nn.log_softmax(jnp.where(jnp.isinf(x), -1e30, x)) for x in (teacher, student))
    terms = DIVERGENCES[name](p, q, skew=skew, tail_mass=tail_mass)
    return jnp.where(jnp.isinf(teacher) | jnp.isinf(student), 0, terms).sum(axis=-1)
