"""QLoRA: adapters on a frozen 4-bit base.

python -m jaxllm.train --config=configs/qlora.py
    SFT of SmolLM2 135M on a bundled sample: 12 updates, a few minutes on two cores.

python -m jaxllm.train --config=configs/qlora.py:llama2-70b --config.data.train=PICKLE
    Llama 2 70B on LogicLLM's pairs and raw texts, each a loss term: one epoch, on four 80 GB GPUs.
"""

from ml_collections import ConfigDict

from jaxllm import settings
from jaxllm.errors import choose


def small(config: ConfigDict) -> None:
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.data.train = str(settings.SAMPLES / "math_train.jsonl")
    config.data.eval = str(settings.SAMPLES / "math_eval.jsonl")
    config.lora.update(rank=16, alpha=16.0)
    config.optimizer.learning_rate = 1e-3


def llama(config: ConfigDict) -> None:
    config.run_dir = "runs/qlora-llama2-70b"
    config.model.path = "meta-llama/Llama-2-70b-hf"
    config.data.update(train="merit.pt", template="none", max_length=512)
    config.data.terms = "pairs=0.5,text=0.5"
    config.lora.update(rank=64, alpha=16.0, dropout=0.05)
    config.train.batch_size = 4096
    config.optimizer.update(learning_rate=2e-4, eps=1e-6, clip_norm=0.3, warmup=50)


def get_config(preset: str = "small") -> ConfigDict:
    config = settings.defaults("qlora")
    config.model.quantize = "nf4"
    choose("The preset", preset, {"small": small, "llama2-70b": llama})(config)
    return config
