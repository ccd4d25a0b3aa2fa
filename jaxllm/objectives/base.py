"""The interface between an objective and the training loop."""

from typing import ClassVar, Protocol

from jaxtyping import PyTree

from jaxllm.batch import Row, Totals
from jaxllm.model.decoder import Decoder, Execution
from jaxllm.ops.head import Sums


class Objective(Protocol):
    """Both methods are pure, and see one row inside `shard_map`."""

    metrics: ClassVar[tuple[str, ...]]  # the keys of `loss`'s result, "loss" among them

    def observe(self, frozen: Decoder, row: Row, how: Execution) -> PyTree:
        """What the loss needs from the frozen model: arrays with an entry for each target."""
        ...

    def loss(
        self,
        model: Decoder,
        frozen: Decoder,
        row: Row,
        observed: PyTree,
        totals: Totals,
        how: Execution,
    ) -> Sums:
        """This row's share of each metric: the shares of an update's rows add up to its value."""
        ...
