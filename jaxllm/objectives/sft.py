"""Supervised fine-tuning: the mean cross-entropy of the targets."""

from jaxllm.batch import Row, Targets, Totals
from jaxllm.model.decoder import Decoder, Execution
from jaxllm.objectives.base import Objective, Observed
from jaxllm.ops.head import Logits, Sums


class Sft(Objective):
    def loss(
        self,
        model: Decoder,
        frozen: Decoder | None,
        row: Row,
        observed: Observed,
        totals: Totals,
        how: Execution,
    ) -> Sums:
        def chunk(logits: Logits, targets: Targets) -> Sums:
            return self.sums(-targets.weights * logits.log_prob(targets.tokens), targets)

        return model(row, how).sum(chunk, self.averaged(row, totals))
