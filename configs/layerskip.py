"""LayerSkip: layer dropout and an early-exit loss, so that early layers can predict.

python -m jaxllm.train --config=configs/layerskip.py
    SmolLM2 135M on a bundled sample: 12 updates, a few minutes on two cores.

python -m jaxllm.train --config=configs/layerskip.py:llama3.2-1b --config.data.train=MIXTURE
    Continued pre-training of Llama 3.2 1B on 210 billion tokens, on 128 GPUs. MIXTURE is a copy of
    layerskip_mixture.yaml with your paths. The original also measures perplexity on The Stack,
    Wikipedia and Gutenberg: add your files to evaluation.tasks. HumanEval runs only with
    evaluation.run_code=true.
"""

import json
import logging
from pathlib import Path

from ml_collections import ConfigDict

from jaxllm import settings
from jaxllm.errors import choose


def small(config: ConfigDict) -> None:
    config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.data.train = str(settings.SAMPLES / "math_train.jsonl")
    config.data.eval = str(settings.SAMPLES / "math_eval.jsonl")
    config.optimizer.learning_rate = 1e-4


def llama(config: ConfigDict) -> None:
    config.run_dir = "runs/layerskip-llama3.2-1b"
    config.seed = 0
    config.model.path = "meta-llama/Llama-3.2-1B"
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 32.0}
    config.model.overrides = json.dumps({"rope_scaling": scaling})
    logging.getLogger("jaxllm").warning(
        "This preset trains and exports with RoPE factors 8 and 32, where the released Llama 3.2 "
        "1B has 32 and 4. Set model.overrides='' to keep the model's own."
    )
    config.data.update(
        train=str(Path(__file__).with_name("layerskip_mixture.yaml")), max_length=8192
    )
    config.train.update(batch_size=256, steps=100_000, eval_every=5000)
    config.optimizer.update(learning_rate=2e-5, b2=0.95, weight_decay=0.1)
    config.optimizer.update(schedule="cosine", warmup=2000, floor=0.1)
    config.evaluation.update(tasks="piqa,siqa,hellaswag,humaneval", bos=True, oracle=True)
    config.checkpoint.every = 250


def get_config(preset: str = "small") -> ConfigDict:
    config = settings.defaults("layerskip", objective="layerskip")
    config.data.join = True
    choose("The preset", preset, {"small": small, "llama3.2-1b": llama})(config)
    return config
