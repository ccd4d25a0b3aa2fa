"""Chooses the row length and the recomputation policy from an estimate of device memory."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import psutil

from jaxllm.model.architecture import Architecture
from jaxllm.model.decoder import RECOMPUTE
from jaxllm.ops.visibility import ATTENTION_RESULTS
from jaxllm.parallel.mesh import FSDP, TENSOR

_USABLE = 0.9  # of the memory; the rest covers fragmentation and the kernels' workspaces
_EFFICIENT_TOKENS = 2048  # below this, a shorter row costs more than recomputation does


def device_bytes(device: jax.Device) -> int:
    if device.platform == "cpu":
        return psutil.virtual_memory().total // jax.local_device_count()
    return device.memory_stats()["bytes_limit"]


class Footprint(NamedTuple):
    """What a job keeps in memory."""

    trained: Architecture
    frozen: Architecture
    itemsize: int  # of the compute type
    head_chunk: int

    @property
    def weight_bytes(self) -> int:
        """Over all shards: float32 weights, two moments and the gradient, and the frozen model."""
        return 16 * self.trained.parameters + self.itemsize * self.frozen.parameters

    def wanted_fsdp(self, tensor: int, memory: int) -> int:
        """Replicas meet once an update and FSDP at every layer, so shard only to make room."""
        return math.ceil(self.weight_bytes / tensor / (0.6 * memory))

    def fixed_bytes(self, mesh: Mapping[str, int]) -> float:
        """Per device, whatever the row's length."""
        arch, size = self.trained, self.itemsize
        table = arch.vocabulary * arch.width * (8 + 2 * size)  # the head, and its gradient
        logits = self.head_chunk * arch.vocabulary * 16
        layer = 2 * size * max(arch.layer_parameters * 2, self.frozen.layer_parameters)
        return (self.weight_bytes / mesh[FSDP] + table + logits + layer) / mesh[TENSOR]

    def token_bytes(self, mesh: Mapping[str, int], recompute: str) -> float:
        """Per device, for each token of its row."""
        arch = self.trained
        queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
        sizes = {
            ATTENTION_RESULTS: 2.5 * queries,  # gathered paths, and cuDNN's statistics for each
            "projections": queries + 2 * keys + arch.width,
            "mlp": 2 * arch.mlp_width,
        }
        kept = arch.layers * (arch.width + sum(sizes[name] for name in RECOMPUTE[recompute]))
        working = max(6 * a.mlp_width + 12 * a.width for a in (arch, self.frozen))
        return self.itemsize * (kept + working) / mesh[TENSOR]

    def plan(
        self, mesh: Mapping[str, int], memory: int, recompute: str, least: int, most: int
    ) -> tuple[str, int]:
        """The policy that recomputes the least, and a row length between `least` and `most`."""
        free = _USABLE * memory - self.fixed_bytes(mesh)
        for policy in RECOMPUTE if recompute == "auto" else (recompute,):
            tokens = int(free / self.token_bytes(mesh, policy))
            if tokens >= max(least, min(most, _EFFICIENT_TOKENS)):
                break
        return policy, max(least, min(most, tokens))
