"""Chooses the row length and the recomputation policy from an estimate of device memory."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
import psutil

from jaxllm.errors import UserError
from jaxllm.model.architecture import Architecture
from jaxllm.model.decoder import RECOMPUTE, weights_of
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
    shares_base: bool = False  # the frozen model is the trained one's own base
    exits: int = 1  # the most layers whose states an update sends to the head

    @property
    def all(self) -> list[Architecture]:
        return [self.trained, self.frozen] if self.frozen else [self.trained]


class Footprint(NamedTuple):
    """What a job keeps in memory."""

    models: Models
    dtype: np.dtype  # the compute type
    head_chunk: int

    def _bytes(self, arch: Architecture, training: bool, mesh: Mapping[str, int]) -> float:
        """What learns is float32, and so are its two moments and its gradient."""
        return sum(
            math.prod(w.shape)
            * (16 if training and arch.learns(w) else w.stored_as(self.dtype).itemsize)
            / math.prod(mesh.get(axis, 1) for axis in w.spec)
            for w in weights_of(arch)
        )

    def weight_bytes(self, mesh: Mapping[str, int]) -> float:
        """Per device: the trained model with the optimizer's state, and the frozen model."""
        trained, frozen, cached, shares_base, _ = self.models
        own = self._bytes(trained, True, mesh)
        other = self._bytes(frozen, False, mesh) if frozen and not shares_base else 0
        return max(own, other) if cached else own + other

    def wanted_fsdp(self, tensor: int, memory: int) -> int:
        """Replicas meet once an update and FSDP at every layer, so shard only to make room."""
        return math.ceil(self.weight_bytes({TENSOR: tensor}) / (0.6 * memory))

    def fixed_bytes(self, mesh: Mapping[str, int]) -> float:
        """Per device, whatever the row's length."""
        arch, size = self.models.trained, self.dtype.itemsize
        # The head in the compute type and, if it learns, its gradient.
        table = (
            arch.vocabulary * arch.width * (size * (mesh[FSDP] > 1) if arch.lora else 8 + 2 * size)
        )
        logits = self.head_chunk * arch.vocabulary * 16
        layer = (2 if arch.lora else 4) * size * max(a.layer_parameters for a in self.models.all)
        return self.weight_bytes(mesh) + (table + logits + layer) / mesh[TENSOR]

    def token_bytes(self, mesh: Mapping[str, int], recompute: str) -> float:
        """Per device, for each token of its row."""
        arch = self.models.trained
        queries, keys = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
        ranks = arch.lora.rank * len(arch.lora.targets) if arch.lora else 0
        sizes = {
            ATTENTION_RESULTS: 2.5 * queries,  # gathered paths, and cuDNN's statistics for each
            "projections": queries + 2 * keys + arch.width + ranks,
            "mlp": 2 * arch.mlp_width,
        }
        kept = arch.layers * (arch.width + sum(sizes[name] for name in RECOMPUTE[recompute]))
        working = max(6 * a.mlp_width + 12 * a.width for a in self.models.all)
        exits = 4 * (self.models.exits - 1) * arch.width * mesh[TENSOR]
        return self.dtype.itemsize * (kept + working + exits) / mesh[TENSOR]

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
