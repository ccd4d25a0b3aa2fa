"""The TRL side of `compare.py`: trains on the batches that jaxllm used, and times each update.

It runs in the PyTorch environment, and imports nothing from jaxllm. The variants are:

    default    TRL's own defaults: padded micro-batches of 8, and recomputation.
    tuned      The fastest that settings give: no recomputation and the least padding. That is one
               example a micro-batch on a CPU. On a GPU it is micro-batches of like length, with
               torch.compile on every layer.
    packed     Our own loop for PyTorch, which goes beyond TRL: see packed_peer.py.
    compiled   `packed`, with torch.compile on every layer and on the loss.
    liger      `packed`, with Liger's kernels and fused losses. It patches transformers for good,
               so it goes last.

All keep what they train in float32, and use fused AdamW. On a GPU they compute in bfloat16.
Adapters are PEFT's, and NF4 is bitsandbytes'.
"""

import argparse
import gc
import itertools
import json
import math
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from packed_peer import DEVICE, GPU, PackedTrainer
from peft import PeftModel
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PrinterCallback,
    TrainerCallback,
    TrainingArguments,
)
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer, gkd_trainer

GPU_SECONDS = 300  # for one run; torch.compile alone takes 80 of them or more
PACKED = ("packed", "compiled", "liger")
# For an H100 at the sizes of gpu_check.py. Distillation runs out of memory at 16.
TUNED_MICRO_BATCH = {"distill": 8, "dpo": 16, "sft": 32, "lora": 16}

# So that all layers share one compilation, and none falls back to eager mode.
torch._dynamo.config.allow_unspec_int_on_nn_module = True
torch._dynamo.config.fail_on_recompile_limit_hit = True
torch._dynamo.config.recompile_limit = 32


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    on_train_begin = on_step_end


class TokenisedDPO(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any, **__: Any) -> Dataset:
        return dataset


def load(source: dict[str, Any], variant: str, frozen: bool, adapter: Path | None = None) -> Any:
    """`source` is the config's section for the model or the teacher."""
    dtype = torch.bfloat16 if GPU and (frozen or adapter) else torch.float32
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    model = AutoModelForCausalLM.from_pretrained(
        source["path"],
        dtype=dtype,
        attn_implementation="by_document" if variant in PACKED else "sdpa",
        device_map=DEVICE,
        quantization_config=nf4 if source["quantize"] else None,
    )
    model.config.use_cache &= variant == "default"
    if variant == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)
    layers = model.model.layers
    if adapter:
        model = PeftModel.from_pretrained(model, adapter, is_trainable=True)
    if variant == "compiled" or (variant == "tuned" and GPU):
        for layer in layers:
            layer.compile(dynamic=True)
    return model


def as_pair(example: list[dict[str, list[int]]]) -> dict[str, list[int]]:
    start = example[0]["completion_mask"].index(1)
    chosen, rejected = (side["input_ids"] for side in example)
    return {
        "prompt_ids": chosen[:start],
        "chosen_ids": chosen[start:],
        "rejected_ids": rejected[start:],
    }


def make_trainer(job: dict[str, Any], variant: str, scratch: str) -> Any:
    config, batches = job["config"], job["batches"]
    kind = next((name for name in ("distill", "dpo") if name in config), "sft")
    adapter = job["adapter"] if config["lora"]["rank"] else None
    optimizer, size = config["optimizer"], len(batches[0])
    micro = {
        "default": 8,
        "tuned": TUNED_MICRO_BATCH["lora" if adapter else kind] if GPU else 1,
    }.get(variant, size)
    micro = math.gcd(size, micro)
    if variant == "tuned":
        batches = [
            sorted(batch, key=lambda x: max(len(s["input_ids"]) for s in x)) for batch in batches
        ]
    examples = [example for batch in batches for example in batch]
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
        "bf16": GPU,
        "use_cpu": not GPU,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if variant != "default":
        options["gradient_checkpointing"] = False
    path = config["model"]["path"]
    model = load(config["model"], variant, False, adapter)
    frozen = None if kind == "sft" else load(config.get("teacher", config["model"]), variant, True)
    if variant in PACKED:
        arguments = TrainingArguments(remove_unused_columns=False, **options)
        return PackedTrainer(model, frozen, arguments, examples, config, variant)

    options["max_length"] = config["data"]["max_length"]
    rows = [as_pair(e) if kind == "dpo" else {"prompt": "", **e[0]} for e in examples]
    common = {
        "train_dataset": Dataset.from_list(rows),
        "processing_class": AutoTokenizer.from_pretrained(path),
    }
    if kind == "dpo":
        return TokenisedDPO(
            model, frozen, DPOConfig(beta=config["dpo"]["beta"], **options), **common
        )
    if kind == "sft":
        return SFTTrainer(model, SFTConfig(completion_only_loss=True, **options), **common)
    # On the data set's own answers, with forward KL.
    trainer = GKDTrainer(model, frozen, GKDConfig(lmbda=0.0, beta=0.0, **options), **common)
    if variant == "tuned" and GPU:
        trainer.generalized_jsd_loss = torch.compile(trainer.generalized_jsd_loss, dynamic=True)
        gkd_trainer.empty_cache = lambda: None  # TRL would free its GPU memory at every step
    return trainer


def train(job: dict[str, Any], variant: str) -> dict[str, Any]:
    began, clock = time.perf_counter(), Clock()
    with tempfile.TemporaryDirectory() as scratch:
        trainer = make_trainer(job, variant, scratch)
        for weight in trainer.model.parameters():  # TRL makes a 4-bit model's adapters bfloat16
            if weight.requires_grad and not GPU:
                weight.data = weight.data.float()
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        "start_up": clock.times[0] - began,
        "seconds": [b - a for a, b in itertools.pairwise(clock.times)],
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "peak_bytes": torch.cuda.max_memory_allocated() if GPU else host_bytes,
    }


def give_up(*_: Any) -> None:
    raise TimeoutError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", type=Path, nargs="+", help="JOB.VARIANT, beside ours.py's JOB.json"
    )
    signal.signal(signal.SIGALRM, give_up)
    for file in parser.parse_args().results:
        signal.alarm(GPU_SECONDS * GPU)
        try:
            job = json.loads(file.with_suffix(".json").read_text())
            result = train(job | {"adapter": file.with_suffix(".adapter")}, file.suffix[1:])
        except Exception as error:  # such as running out of memory; the others still count
            traceback.print_exc()
            result = {"failed": type(error).__name__}
        signal.alarm(0)
        file.write_text(json.dumps(result))
        print(file.name, [round(x, 3) for x in result.get("seconds", [])], file=sys.stderr)
        torch.compiler.reset()
        gc.collect()
        if GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
