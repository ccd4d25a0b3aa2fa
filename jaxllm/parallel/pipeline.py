"""The pipeline: layers are dealt to the stages in turn, and as many rows as stages go round them.

    tick       0    1    2    3    4
    stage 0    a0   b0   a2   b2            rows a and b, layers 0 to 3
    stage 1         a1   b1   a3   b3

Row m meets layer l at tick l + m, just when the stage before hands it over. So nothing waits in a
buffer, and of L + stages - 1 ticks a stage idles for stages - 1, even with this few rows.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.parallel import collectives
from jaxllm.parallel.mesh import PIPELINE


def stacking(layers: int, stages: int) -> tuple[int, ...]:
    """The layer at each place of a stack that is split by stage.

    Where the stages do not divide the layers, copies of the last fill up, and never count.
    """
    turns = range(-(-layers // stages))
    return tuple(
        min(stage + turn * stages, layers - 1) for stage in range(stages) for turn in turns
    )


def run(
    layer: Callable[[Array, Array, Array, Array], Array],
    rows: Float[Array, "M T D"],
    slots: Int[Array, " L"],
    exits: int,
) -> Float[Array, "exits M T D"]:
    """Calls layer(x, place in this stage's stack, layer's number, row's number).

    Each layer's output goes to its slot, or nowhere if that is `exits`. All stages get the result.
    """
    stages, stage, last = collectives.count(PIPELINE), collectives.rank(PIPELINE), len(slots) - 1

    def tick(carry: tuple[Array, Array], time: Array) -> tuple[tuple[Array, Array], None]:
        arrived, results = carry
        place, row = jnp.divmod(time - stage, stages)
        number = place * stages + stage
        # An idle stage computes too, but what it makes reaches only idle stages.
        slot = jnp.where((place >= 0) & (number <= last), slots[number], exits)
        x = jnp.where(number == 0, rows[row], arrived)
        x = layer(x, place.clip(0, last // stages), number.clip(0, last), row)
        results = lax.dynamic_update_slice(results, x[None, None], (slot, row, 0, 0))
        return (collectives.to_next_stage(x), results), None

    start = jnp.zeros_like(rows[0]), jnp.zeros((exits + 1, *rows.shape), rows.dtype)
    (_, results), _ = lax.scan(tick, start, jnp.arange(last + stages))
    return collectives.total(results[:exits], PIPELINE)
