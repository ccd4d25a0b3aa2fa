"""Direct preference optimisation.

python -m jaxllm.train --config=configs/dpo.py
    SmolLM2 135M on a bundled sample: 12 updates, a few minutes on two cores.

python -m jaxllm.train --config=configs/dpo.py:mathstral-7b --config.data.train=PAIRS
    Mathstral 7B on maths problems with lists of right (pos) and wrong (neg) solutions.
"""

from ml_collections import ConfigDict

from jaxllm import settings
from jaxllm.errors import choose


def small(config: ConfigDict) -> None:
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.data.train = str(settings.SAMPLES / "math_pairs_train.jsonl")
    config.data.eval = str(settings.SAMPLES / "math_pairs_eval.jsonl")
    config.optimizer.learning_rate = 5e-6


def mathstral(config: ConfigDict) -> None:
    config.run_dir = "runs/dpo-mathstral-7b"
    config.model.path = "mistralai/Mathstral-7B-v0.1"
    config.data.train = "prefer_pair.json"
    config.data.prompt = "{question}\n\nPlease put your final answer within \\boxed{{}}."
    config.data.template = "none"
    config.dpo.update(beta=0.5, sft_weight=0.2)
    config.train.update(batch_size=512, epochs=3)
    config.optimizer.update(learning_rate=1e-7, b2=0.95, eps=1e-6, weight_decay=0.1)
    config.optimizer.update(schedule="cosine", warmup_share=0.03, floor=1e-4, offload=True)
    config.checkpoint.every = 200


def get_config(preset: str = "small") -> ConfigDict:
    config = settings.defaults("dpo", objective="dpo")
    choose("The preset", preset, {"small": small, "mathstral-7b": mathstral})(config)
    return config
