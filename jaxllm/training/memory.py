"""Chooses the row length and the recomputation policy from an estimate of device memory."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import psutil

from jaxllm.errors import UserError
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


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns running out of device memory into advice."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            "The device ran out of memory. Lower train.row_tokens, set model.recompute=all, or "
            f"raise mesh.fsdp; the same run_dir resumes. ({str(error)[:200]})"
        ) from None


class Models(NamedTuple):
    trained: Architecture
    frozen: Architecture | None
    cached: bool  # the frozen model runs beforehand, so the two are never in memory together

    @property
    def all(self) -> list[Architecture]:
        return [self.trained, self.frozen] if self.frozen else [self.trained]


class Footprint(NamedTuple):
    """What a job keeps in memory."""

    models: Models
    itemsize: int  # of the compute type
    head_chunk: int

    @property
    def weight_bytes(self) -> int:
        """Over all shards: float32 weights, two moments and the gradient, and the frozen model."""
        trained, frozen, cached = self.models
        sizes = 16 * trained.parameters, self.itemsize * frozen.parameters if frozen else 0
        return max(sizes) if cached else sum(sizes)

    def wanted_fsdp(self, tensor: int, memory: int) -> int:
        """Replicas meet once an update and FSDP at every layer, so shard only to make room."""
        return math.ceil(self.weight_bytes / tensor / (0.6 * memory))

    def fixed_bytes(self, mesh: Mapping[str, int]) -> float:
        """Per device, whatever the row's length."""
        arch, size = self.models.trained, self.itemsize
        table = arch.vocabulary * arch.width * (8 + 2 * size)  # the head, and its gradient
        logits = self.head_chunk * arch.vocabulary * 16
        layer = 4 * size * max(a.layer_parameters for a in self.models.all)
        return (self.weight_bytes / mesh[FSDP] + table + logits + layer) / mesh[TENSOR]

    def token_bytes(self, mesh: Mapping[str, int], recompute: str) -> float:
        """Per device, for each token of its row."""
        arch = self.models.trained
        queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
        sizes = {
            ATTENTION_RESULTS: 2.5 * queries,  # gathered paths, and cuDNN's statistics for each
            "projections": queries + 2 * keys + arch.width,
            "mlp": 2 * arch.mlp_width,
        }
        kept = arch.layers * (arch.width + sum(sizes[name] for name in RECOMPUTE[recompute]))
        working = max(6 * a.mlp_width + 12 * a.width for a in self.models.all)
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
