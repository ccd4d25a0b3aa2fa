"""The interface between an objective and the training loop."""

from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxllm.batch import Row, Totals
from jaxllm.model.decoder import Decoder, Execution
from jaxllm.ops.head import Sums

type Observed = dict[str, Array]  # each has an entry for each target


class Observation(NamedTuple):
    """What an objective takes from its frozen model at each target."""

    record: np.dtype  # the names, types and shapes
    settings: tuple = ()  # all that decides the values, besides the model and the sequence
    sufficient: bool = True  # the loss needs nothing else of the frozen model, so it can be cached


class Objective:
    """The methods that take a row are pure, and see one replica's inside `shard_map`."""

    metrics: ClassVar[tuple[str, ...]] = ("loss",)  # the keys of `loss`'s result

    def observation(self, frozen_width: int, dtype: np.dtype) -> Observation:
        """Called only if the run has a frozen model, as is `observe`."""
        raise NotImplementedError

    def observe(self, frozen: Decoder, row: Row, how: Execution) -> Observed:
        raise NotImplementedError

    def loss(
        self,
        model: Decoder,
        frozen: Decoder | None,
        row: Row,
        observed: Observed,
        totals: Totals,
        how: Execution,
    ) -> Sums:
        """This row's share of each metric: the shares of an update's rows add up to its value."""
        raise NotImplementedError
