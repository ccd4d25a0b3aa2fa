"""Distillation: (1 - weight) * cross-entropy + weight * divergence from a frozen teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxllm.batch import Row, Targets, Totals
from jaxllm.model.architecture import Architecture
from jaxllm.model.decoder import Decoder, Execution
from jaxllm.objectives.base import Objective, Observation, Observed
from jaxllm.objectives.divergences import divergence
from jaxllm.ops.head import Logits, Sums, project


@dataclass(frozen=True)
class Distill(Objective):
    """Both distributions are renormalised over the teacher's top k. Both terms are token means."""

    vocabulary: int  # the narrower of the two heads; cross-entropy uses the student's own
    top_k: int  # 0 means all
    weight: float
    divergence: str
    temperature: float
    teacher_temperature: float
    skew: float
    tail_mass: float
    on_prompt: bool = False

    @classmethod
    def build(cls, models: Sequence[Architecture], **settings: Any) -> Self:
        return cls(min(arch.vocabulary for arch in models), **settings)

    @property
    def learns_prompts(self) -> bool:
        return self.on_prompt

    def metrics(self, step: int | None = 0) -> tuple[str, ...]:
        return (*super().metrics(step), "cross_entropy", "divergence")

    @property
    def _dense(self) -> bool:
        return not 0 < self.top_k < self.vocabulary

    def observation(self, frozen_width: int, dtype: np.dtype) -> Observation:
        if self._dense:  # all logits would not fit, so the loss remakes them a chunk at a time
            return Observation(np.dtype([("hidden", dtype, (frozen_width,))]), sufficient=False)
        record = np.dtype([("logits", "<f4", (self.top_k,)), ("ids", "<i4", (self.top_k,))])
        return Observation(record, settings=(self.vocabulary,))

    def observe(self, frozen: Decoder, row: Row, how: Execution) -> Observed:
        head = frozen(row, how)
        if self._dense:
            return {"hidden": head.hidden}
        logits, ids = head.map(lambda logits, _: logits.top_k(self.top_k, self.vocabulary))
        return {"logits": logits, "ids": ids}

    def loss(
        self,
        model: Decoder,
        frozen: Decoder | None,
        row: Row,
        observed: Observed,
        totals: Totals,
        how: Execution,
    ) -> Sums:
        teacher_matrix = frozen.head_matrix(how.dtype) if frozen and self._dense else None

        def chunk(logits: Logits, inputs: tuple[Targets, Observed]) -> Sums:
            targets, observed = inputs
            if teacher_matrix is not None:
                teacher = project(observed["hidden"], teacher_matrix).whole(self.vocabulary)
                student = logits.whole(self.vocabulary)
            else:
                teacher, student = observed["logits"], logits.at(observed["ids"])
            distances = divergence(
                self.divergence,
                teacher / (self.temperature * self.teacher_temperature),
                student / self.temperature,
                self.skew,
                self.tail_mass,
            )
            cross_entropy = -targets.weights * logits.log_prob(targets.tokens)
            distances *= targets.weights
            losses = (1 - self.weight) * cross_entropy + self.weight * distances
            parts = {"cross_entropy": cross_entropy.sum(), "divergence": distances.sum()}
            return self.sums(losses, targets) | parts

        return model(row, how).sum(chunk, (self.averaged(row, totals), observed))
