"""The TRL side of `compare.py`: trains on the batches that jaxllm used, and times each update.

It runs in the PyTorch environment, and imports nothing from jaxllm. The variants are:

    default    TRL's own defaults: padded micro-batches of 8, and recomputation.
    tuned      The fastest that settings alone give: no recomputation and the least padding. That
               is one example a micro-batch on a CPU. On a GPU it is micro-batches of 8 examples
               of like length, with torch.compile on every layer and on the loss.
    packed     Beyond what the settings offer: one row without padding, attention by document
               (FlashAttention on a GPU), and logits for the targets alone.
    compiled   `packed`, with torch.compile on every layer and on the loss.
    liger      `packed`, with Liger's kernels and TRL's own fused loss. It patches transformers
               for good, so it goes last.

All keep float32 weights and use fused AdamW. On a GPU they compute in bfloat16.
"""

import argparse
import gc
import itertools
import json
import math
import resource
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    TrainerCallback,
)
from trl.experimental.gkd import GKDConfig, GKDTrainer, gkd_trainer
from trl.trainer.distillation_trainer import _chunked_divergence_loss

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
PACKED = ("packed", "compiled", "liger")
# So that all layers share one compilation, and none falls back to eager mode.
torch._dynamo.config.allow_unspec_int_on_nn_module = True
torch._dynamo.config.fail_on_recompile_limit_hit = True
torch._dynamo.config.recompile_limit = 32


def attend_by_document(
    module: Any, q: Any, k: Any, v: Any, mask: Any, *, starts: Any, longest: int, **_: Any
) -> tuple[torch.Tensor, None]:
    if GPU:
        q, k, v = (x[0].transpose(0, 1).bfloat16() for x in (q, k, v))
        flash = torch.ops.aten._flash_attention_forward
        return flash(q, k, v, starts, starts, longest, longest, 0.0, True, False)[0][None], None
    documents = zip(*(x.split(starts.diff().tolist(), dim=2) for x in (q, k, v)), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    parts = [attend(*qkv, is_causal=True, enable_gqa=True) for qkv in documents]
    return torch.cat(parts, dim=2).transpose(1, 2), None


AttentionInterface.register("by_document", attend_by_document)


def one_row(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    lengths = [len(example["input_ids"]) for example in examples]
    ids, is_target = (
        torch.tensor([[x for example in examples for x in example[key]]])
        for key in ("input_ids", "completion_mask")
    )
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(is_target == 0, -100),
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "starts": torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
    }


def plain_loss(student: Any, teacher: Any, student_head: Any, teacher_head: Any) -> torch.Tensor:
    logits = student @ student_head.T, teacher @ teacher_head.T
    return GKDTrainer.generalized_jsd_loss(*logits, beta=0, reduction="sum") / len(student)


def fused_loss(student: Any, teacher: Any, *heads: Any) -> torch.Tensor:
    mask = student.new_ones(1, len(student))
    return _chunked_divergence_loss(student[None], teacher[None], *heads, mask, beta=0.0)[0]


LOSSES = {
    "packed": plain_loss,
    "compiled": torch.compile(plain_loss, dynamic=True),
    "liger": fused_loss,
}


class PackedDistillation(GKDTrainer):
    longest: int
    variant: str

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        used = (inputs["labels"][0, 1:] != -100).nonzero()[:, 0]
        given = {key: inputs[key] for key in ("input_ids", "position_ids", "starts")}

        def states(owner: Any) -> torch.Tensor:
            out = owner.model(**given, longest=self.longest, use_cache=False)
            return out.last_hidden_state[0, used]

        with torch.no_grad():
            taught = states(self.teacher_model)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            heads = model.lm_head.weight, self.teacher_model.lm_head.weight
            return LOSSES[self.variant](states(model), taught, *heads)


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_train_begin = on_step_end


def load(path: str, variant: str, dtype: torch.dtype) -> Any:
    kernel = "by_document" if variant in PACKED else "sdpa"
    model = AutoModelForCausalLM.from_pretrained(
        path, dtype=dtype, attn_implementation=kernel, device_map=DEVICE
    )
    model.config.use_cache &= variant == "default"
    if variant == "compiled" or (variant == "tuned" and GPU):
        for layer in model.model.layers:
            layer.compile(dynamic=True)
    if variant == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)
    return model


def train(job: dict[str, Any], variant: str, scratch: str) -> dict[str, Any]:
    began = time.perf_counter()
    config, batches = job["config"], job["batches"]
    optimizer, size = config["optimizer"], len(batches[0])
    micro = math.gcd(size, {"default": 8, "tuned": 8 if GPU else 1}.get(variant, size))
    if variant == "tuned":
        batches = [sorted(batch, key=lambda x: len(x[0]["input_ids"])) for batch in batches]
    options = {
        "output_dir": scratch,
        "max_steps": len(batches),
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": size // micro,
        "learning_rate": optimizer["learning_rate"],
        "lr_scheduler_type": "constant",
        "adam_beta1": optimizer["b1"],
        "adam_beta2": optimizer["b2"],
        "adam_epsilon": optimizer["eps"],
        "max_grad_norm": optimizer["clip_norm"],
        "max_length": config["data"]["max_length"],
        "bf16": GPU,
        "use_cpu": not GPU,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if variant != "default":
        options["gradient_checkpointing"] = False
    rows = [{"prompt": "", **example[0]} for batch in batches for example in batch]
    clock = Clock()
    trainer = (PackedDistillation if variant in PACKED else GKDTrainer)(
        model=load(config["model"]["path"], variant, torch.float32),
        teacher_model=load(
            config["teacher"]["path"], variant, torch.bfloat16 if GPU else torch.float32
        ),
        args=GKDConfig(lmbda=0.0, beta=0.0, **options),  # on the data set's answers; forward KL
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(config["model"]["path"]),
        data_collator=one_row if variant in PACKED else None,
        callbacks=[clock],
    )
    trainer.longest = max(len(row["input_ids"]) for row in rows)
    trainer.variant = variant
    if variant == "tuned" and GPU:
        trainer.generalized_jsd_loss = torch.compile(trainer.generalized_jsd_loss, dynamic=True)
        gkd_trainer.empty_cache = lambda: None  # TRL would free its GPU memory at every step
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "start_up": clock.times[0] - began,
        "seconds": [b - a for a, b in itertools.pairwise(clock.times)],
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "peak_bytes": torch.cuda.max_memory_allocated() if GPU else host_bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="what ours.py wrote; results go beside it")
    parser.add_argument("variants", nargs="+")
    flags = parser.parse_args()
    for variant in flags.variants:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                result = train(json.loads(flags.job.read_text()), variant, scratch)
            except Exception as error:  # such as running out of memory; the others still count
                traceback.print_exc()
                result = {"failed": type(error).__name__}
        flags.job.with_suffix(f".{variant}").write_text(json.dumps(result))
        torch.compiler.reset()
        gc.collect()
        if GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
