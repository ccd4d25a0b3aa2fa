"""The fastest PyTorch that we can write from stock parts, which TRL's settings do not reach.

An update is one row without padding. Attention runs by document (FlashAttention on a GPU), and
logits exist for the targets alone.
"""

import itertools
from typing import Any

import torch
from torch.nn import functional
from transformers import AttentionInterface, Trainer
from trl.trainer.distillation_trainer import _chunked_divergence_loss

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


def attend_by_document(
    module: Any, q: Any, k: Any, v: Any, mask: Any, *, starts: Any, longest: int, **_: Any
) -> tuple[torch.Tensor, None]:
    if GPU:
        q, k, v = (x[0].transpose(0, 1).bfloat16() for x in (q, k, v))
        flash = torch.ops.aten._flash_attention_forward
        return flash(q, k, v, starts, starts, longest, longest, 0.0, True, False)[0][None], None
    documents = zip(*(x.split(starts.diff().tolist(), dim=2) for x in (q, k, v)), strict=True)
    attend = functional.scaled_dot_product_attention
    parts = [attend(*qkv, is_causal=True, enable_gqa=True) for qkv in documents]
    return torch.cat(parts, dim=2).transpose(1, 2), None


AttentionInterface.register("by_document", attend_by_document)


def one_row(examples: list[list[dict[str, list[int]]]]) -> dict[str, torch.Tensor]:
    sequences = [sequence for example in examples for sequence in example]
    lengths = [len(sequence["input_ids"]) for sequence in sequences]
    ids, is_target = (
        torch.tensor([x for sequence in sequences for x in sequence[key]])
        for key in ("input_ids", "completion_mask")
    )
    used = is_target.nonzero()[:, 0]
    return {
        "input_ids": ids[None],
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "starts": torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
        "sources": used - 1,
        "targets": ids[used],
        "groups": torch.repeat_interleave(torch.tensor(lengths))[used],
    }


def log_probs(states: Any, head: Any, targets: Any) -> torch.Tensor:
    return -functional.cross_entropy((states @ head.T).float(), targets, reduction="none")


def forward_kl(student: Any, teacher: Any, student_head: Any, teacher_head: Any) -> torch.Tensor:
    q, p = (
        (x @ head.T).float().log_softmax(-1)
        for x, head in ((student, student_head), (teacher, teacher_head))
    )
    return functional.kl_div(q, p, reduction="batchmean", log_target=True)


def liger_log_probs(states: Any, head: Any, targets: Any) -> torch.Tensor:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return -liger_cross_entropy(states @ head.T, targets, reduction="none").float()


def fused_kl(student: Any, teacher: Any, *heads: Any) -> torch.Tensor:
    mask = student.new_ones(1, len(student))
    return _chunked_divergence_loss(student[None], teacher[None], *heads, mask, beta=0.0)[0]


class PackedTrainer(Trainer):
    def __init__(
        self, model: Any, frozen: Any, arguments: Any, examples: list, config: dict, variant: str
    ) -> None:
        super().__init__(model, arguments, one_row, examples)
        self.frozen, self.config = frozen, config
        self.longest = max(len(side["input_ids"]) for example in examples for side in example)
        self.log_probs, self.kl = {
            "packed": (log_probs, forward_kl),
            "compiled": [torch.compile(fn, dynamic=True) for fn in (log_probs, forward_kl)],
            "liger": (liger_log_probs, fused_kl),
        }[variant]

    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> torch.Tensor:
        given = {key: inputs[key] for key in ("input_ids", "position_ids", "starts")}

        def states(owner: Any) -> torch.Tensor:
            out = owner.get_decoder()(**given, longest=self.longest, use_cache=False)
            return out.last_hidden_state[0, inputs["sources"]]

        def scores(owner: Any) -> torch.Tensor:
            return self.log_probs(states(owner), owner.lm_head.weight, inputs["targets"])

        with torch.no_grad():
            observe = states if "distill" in self.config else scores
            observed = observe(self.frozen) if self.frozen else None
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            if "distill" in self.config:
                return self.kl(
                    states(model), observed, model.lm_head.weight, self.frozen.lm_head.weight
                )
            values = scores(model)
        if observed is None:
            return -values.mean()
        sums = values.new_zeros(len(inputs["starts"]) - 1).index_add(
            0, inputs["groups"], values - observed
        )
        return -functional.logsigmoid(self.config["dpo"]["beta"] * (sums[::2] - sums[1::2])).mean()
