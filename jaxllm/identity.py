"""What makes two jobs the same run: a resumed job and its folder, or the hosts of one job."""

from collections.abc import Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxllm import settings
from jaxllm.evaluation.suite import digest
from jaxllm.evaluation.tasks import Task
from jaxllm.files import digest_of, source_digest
from jaxllm.inputs import Inputs
from jaxllm.parallel import hosts
from jaxllm.training.run_dir import versions

# Settings that decide the result. The data and the models count by their contents.
_DECISIVE = ("seed", "train.batch_size", "data.shuffle", "optimizer.")
_ONLY_UPDATES = ("optimizer.", "train.", "data.shuffle", "the tokens of data.train")
# Hosts may keep these in different places.
_PLACES = (
    *(".path", ".adapter", ".template", "_mask", "data.train", "data.eval", "cache_dir"),
    *("evaluation.tasks", "evaluation.data_dir", "evaluation.prompts"),
)


def check_hosts_agree(config: ConfigDict) -> None:
    """Before any work. The data and the models follow once they are open."""
    if jax.process_count() > 1:
        chosen = {key: x for key, x in settings.flatten(config) if not key.endswith(_PLACES)}
        code = {"jaxllm's code": source_digest(".", "*"), "devices": jax.local_device_count()}
        hosts.require_same(versions() | code | chosen)


def identity_of(inputs: Inputs) -> dict[str, Any]:
    """All that decides the result. Stored runs hold it, so a feature that is off adds no key."""
    name = type(inputs.objective).__name__.lower()
    identity: dict[str, Any] = {"objective": name}
    decisive = (*_DECISIVE, f"{name}.")
    identity |= {k: v for k, v in settings.flatten(inputs.config) if k.startswith(decisive)}
    del identity["optimizer.offload"]
    identity["the tokens of data.train"] = inputs.data.digest
    if terms := inputs.objective.terms:
        identity["data.terms"] = list(terms.values())
    if lora := inputs.model.arch.lora:
        identity |= {f"lora.{key}": str(value) for key, value in lora._asdict().items()}
    for role, source in inputs.models.items():
        identity[f"the weights at {role}.path"] = source.digest(inputs.cache.local)
        identity[f"the {role}'s config"] = digest_of(source.arch.config_fields)
        if source.arch.nf4:
            identity[f"{role}.quantize"] = str(source.arch.nf4)
    return identity


def baseline_key(inputs: Inputs, tasks: Mapping[str, Task], plan: str) -> str:
    """Stands for all that decides the evaluation before update 1."""
    start = {k: x for k, x in identity_of(inputs).items() if not k.startswith(_ONLY_UPDATES)}
    data = [inputs.held_out and inputs.held_out.digest, {k: digest(x) for k, x in tasks.items()}]
    code = [versions(), source_digest(".", "*")]
    return digest_of([start, data, inputs.config.evaluation.to_dict(), plan, code])
