"""Distillation from a frozen teacher's 64 largest logits.

python -m jaxllm.train --config=configs/distill.py
    SmolLM2 360M teaches 135M on a bundled sample: 12 updates, a few minutes on two cores.

python -m jaxllm.train --config=configs/distill.py:qwen2.5-7b
    Qwen2.5 14B teaches 7B on GSM8K in Chinese: one epoch, on eight 80 GB GPUs.
"""

from ml_collections import ConfigDict

from jaxllm import settings
from jaxllm.errors import choose


def small(config: ConfigDict) -> None:
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.teacher.path = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config.data.train = str(settings.SAMPLES / "math_train.jsonl")
    config.data.eval = str(settings.SAMPLES / "math_eval.jsonl")
    config.train.batch_size = 8
    config.optimizer.learning_rate = 5e-5


def qwen(config: ConfigDict) -> None:
    config.run_dir = "runs/distill-qwen2.5-7b"
    config.model.path = "Qwen/Qwen2.5-7B-Instruct"
    config.teacher.path = "Qwen/Qwen2.5-14B-Instruct"
    config.data.train = "hf://datasets/meta-math/GSM8K_zh/GSM8K_zh.json"
    config.data.filter = "split == train"
    config.data.prompt = "\n{question_zh}"  # the original recipe has this second newline
    config.data.response = "{answer_zh}"
    config.train.batch_size = 32
    config.optimizer.learning_rate = 2e-5
    config.mesh.update(tensor=2, pipeline=2, context=2)


def get_config(preset: str = "small") -> ConfigDict:
    config = settings.defaults("distill", objective="distill")
    choose("The preset", preset, {"small": small, "qwen2.5-7b": qwen})(config)
    return config
