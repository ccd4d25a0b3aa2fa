import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxllm.batch import Shape
from jaxllm.data.rows import lay_out
from jaxllm.errors import UserError
from jaxllm.ops import attention, attention_cudnn, attention_xla
from jaxllm.ops.attention import Attention
from jaxllm.parallel.heads import across, split, whole_heads
from tests.support import mesh_of, sequence

KERNELS = {
    "xla": Attention("xla", 48, 64),  # does not divide the row
    "cudnn": Attention("cudnn", 0, 64),
    "splash": Attention("splash", 128, 64, interpret=True),
}
FLOAT32 = jnp.dtype("float32")


@pytest.fixture(autouse=True)
def cudnn_stand_in(monkeypatch):
    """Does what cuDNN documents, and leaves NaN wherever cuDNN writes nothing.

    This tests our gathers and offsets; benchmarks/gpu_check.py tests the kernel.
    """

    def kernel(q, k, v, *, q_seqlen, q_offsets, scale, sliding_window_length, **_):
        rows, size = q.shape[:2]
        lengths = q_seqlen.ravel()
        lengths = lengths[jnp.argsort(lengths < 0)]
        starts = (q_offsets + size * jnp.arange(rows)[:, None]).ravel()
        starts = starts[jnp.argsort(q_offsets.ravel() < 0)][: len(lengths), None]
        index = jnp.arange(rows * size)
        inside = (index >= starts) & (index < starts + jnp.minimum(lengths, size)[:, None])
        distance = index[:, None] - index
        mask = (inside.T @ inside) & (distance >= 0) & (distance < (sliding_window_length or 10**6))
        written = inside.any(axis=0)[:, None, None]

        def exact(*qkv):
            flat = (jnp.where(written, x.reshape(rows * size, *x.shape[2:]), 0) for x in qkv)
            out = jax.nn.dot_product_attention(*flat, mask=mask[None], scale=scale)
            return out.reshape(qkv[0].shape)

        return exact, written.reshape(rows, size, 1, 1)

    def poisoned(q, k, v, *, mask_type, scale, sliding_window_length, **arrays):
        fixed = {"scale": scale, "sliding_window_length": sliding_window_length}

        def forward(q, k, v, arrays):
            exact, written = kernel(q, k, v, **arrays, **fixed)
            return jnp.where(written, exact(q, k, v), jnp.nan), (q, k, v, arrays)

        def backward(saved, gradient):
            exact, written = kernel(*saved[:3], **saved[3], **fixed)
            gradients = jax.vjp(exact, *saved[:3])[1](jnp.where(written, gradient, 0))
            return *(jnp.where(written, x, jnp.nan) for x in gradients), None

        attend = jax.custom_vjp(lambda *args: forward(*args)[0])
        attend.defvjp(forward, backward)
        return attend(q, k, v, arrays)

    monkeypatch.setattr(attention_cudnn.cudnn, "dot_product_attention", poisoned)


def random_row(seed, gathered):
    rng = np.random.default_rng(seed)
    stem = rng.integers(3, size=40)
    sequences = [
        sequence([*stem[: rng.integers(40)], *rng.integers(3, size=rng.integers(2, 14))])
        for _ in range(5)
    ]
    row = lay_out([*sequences, sequences[0]][-5 - bool(gathered) :], Shape(256, gathered, 8, 384))
    return row, int(row.targets.sources.max()) + 1


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize("gathered", [0, 384])
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_match_the_reference(name, gathered, window):
    row, tokens = random_row(gathered + (window or 0), gathered)
    errors = attention.errors_against_reference(
        KERNELS[name], row.forest, tokens, (4, 2, 16), FLOAT32, window
    )
    assert all(error < 1e-5 for error in errors.values()), errors


@pytest.mark.parametrize("seed", range(6))
def test_folding_for_cudnn_loses_no_document(seed):
    rng = np.random.default_rng(seed)
    lengths = [*rng.integers(2, 66, size=seed), *rng.integers(2, 5, size=24 - 3 * seed)]
    sequences = [sequence(rng.integers(9, size=length)) for length in lengths]
    row = lay_out(sequences, Shape(384, 384 * (seed % 2), 24, 384))
    tokens = int(row.targets.sources.max()) + 1
    errors = attention.errors_against_reference(
        KERNELS["cudnn"], row.forest, tokens, (2, 1, 8), FLOAT32, None
    )
    assert all(error < 1e-5 for error in errors.values()), errors


def seen_by(kernel, row, window):
    """With equal scores and one-hot values, the output shows what each token sees."""
    size = len(row.tokens)
    zeros, values = jnp.zeros((size, 1, size)), jnp.eye(size)[:, None]
    prepare = KERNELS[kernel].over if kernel in KERNELS else attention.reference
    out = jax.jit(lambda forest: prepare(forest, window)(zeros, zeros, values))(row.forest)
    return [np.flatnonzero(weights).tolist() for weights in np.asarray(out[:, 0])]


@pytest.mark.parametrize("kernel", [*KERNELS, "reference"])
def test_a_window_of_four(kernel):
    row = lay_out([sequence(range(12))], Shape(128, 0, 8, 128))
    assert seen_by(kernel, row, 4)[9] == [6, 7, 8, 9]


@pytest.mark.parametrize("kernel", [*KERNELS, "reference"])
def test_a_token_sees_its_ancestors_alone(kernel):
    sequences = [sequence(ids) for ids in ([1, 2, 3, 4, 0], [1, 2, 5, 6, 0], [7, 8, 0])]
    row = lay_out(sequences, Shape(128, 128, 8, 128))
    assert seen_by(kernel, row, None)[3:8] == [[0, 1, 2, 3], [0, 1, 4], [0, 1, 4, 5], [6], [6, 7]]
    assert seen_by(kernel, row, 2)[4] == [1, 4]  # the window counts positions, not row indices


def test_xla_visits_only_the_tiles_that_it_needs(monkeypatch):
    visited = []
    monkeypatch.setattr(
        attention_xla, "_attend", lambda q, k, v, tiles, _: visited.append(tiles) or q
    )
    row = lay_out([sequence([n] * 65) for n in range(16)], Shape(1024, 0, 16, 1024))
    attention_xla.prepare(row.forest, None, 32)(*[jnp.zeros((1024, 1, 8))] * 3)
    assert visited[0].counts.sum() == 16 * 3  # of the 528 in the causal triangle


def test_a_wrong_kernel_stops_the_run(work, monkeypatch):
    right = attention_xla.prepare

    def leaky(forest, *args):
        return right(forest._replace(ends=jnp.full_like(forest.ends, len(forest.ends))), *args)

    monkeypatch.setattr(attention_xla, "prepare", leaky)
    with pytest.raises(UserError, match="differs from the reference"):
        work.train()
    assert work.lines() == []


@pytest.mark.parametrize(
    ("heads", "tensor", "context", "on_each"),
    [
        ((9, 3), 1, 2, 5),
        ((9, 3), 2, 2, 3),
        ((28, 4), 2, 4, 4),
        ((28, 4), 1, 8, 4),
        ((4, 4), 2, 2, 1),
    ],
)
def test_heads_are_dealt_whatever_their_number(heads, tensor, context, on_each):
    rng, size, mesh = np.random.default_rng(0), 4, mesh_of(tensor=tensor, context=context)
    forest = lay_out([sequence(range(12)), sequence([0, 1, 5, 6, 7])], Shape(16, 16, 2, 16)).forest
    attend, way = attention.reference(jax.device_put(forest), None), split(*heads, mesh.shape)
    q, k, v = (rng.standard_normal((16, n * size), np.float32) for n in (*heads, heads[1]))

    def in_heads(x):
        return x.reshape(len(x), -1, size)

    def dealt(*qkv):
        return across(attend, *(in_heads(whole_heads(x, way)) for x in qkv), way)

    spec = PartitionSpec("context", "tensor")
    mapped = jax.shard_map(dealt, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    found = jax.jit(mapped)(*jax.device_put((q, k, v), NamedSharding(mesh, spec)))
    np.testing.assert_allclose(
        in_heads(np.asarray(found)), attend(*map(in_heads, (q, k, v))), atol=1e-5
    )
    assert way.heads[0] == on_each
