"""Process-wide JAX settings, and what we assume of each kind of device."""

import ctypes
import math
import os
from contextlib import AbstractContextManager
from platform import libc_ver
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.errors import choose
from jaxllm.parallel.hardware import MEMORY_SHARE
from jaxllm.parallel.mesh import CONTEXT, TENSOR, Sizes


class Platform(NamedTuple):
    dtype: str  # default compute type
    row_tokens: int  # longer rows run no faster
    row_multiple: int
    head_chunk: int  # targets whose logits exist at once
    attention_block: int  # for the XLA and splash back ends
    cache_block: int  # decoding reads at most this many cached tokens at a time
    slots: int  # more sequences on a replica decode no faster
    compiler_options: dict[str, str | bool | int]


_COMBINE_BYTES = 256 * 2**20  # about one layer's weights, so that a layer makes one collective
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
PLATFORMS = {
    "cpu": Platform("float32", 2048, 32, 256, 96, 64, 32, _CPU_OPTIONS),
    "tpu": Platform("bfloat16", 8192, 512, 1024, 512, 512, 128, {}),
    "gpu": Platform(
        "bfloat16",
        16384,
        128,
        1024,
        512,
        1024,
        256,
        {
            "xla_gpu_enable_triton_gemm": False,
            # It overrates our memory, and then repeats products and gathers to no purpose.
            "xla_disable_hlo_passes": "rematerialization",
            # Hosts that split the tuning wait for ever for one that has the program in its cache.
            "xla_gpu_shard_autotuning": False,
            "xla_gpu_enable_latency_hiding_scheduler": True,
            "xla_gpu_all_gather_combine_threshold_bytes": _COMBINE_BYTES,
            "xla_gpu_reduce_scatter_combine_threshold_bytes": _COMBINE_BYTES,
            "xla_gpu_all_reduce_combine_threshold_bytes": _COMBINE_BYTES,
        },
    ),
}


def row_multiple(platform: str, mesh: Sizes) -> int:
    return math.lcm(PLATFORMS[platform].row_multiple, mesh[TENSOR] * mesh[CONTEXT])


def compute_type(setting: str, name: str, platform: str) -> np.dtype:
    types = {"auto": PLATFORMS[platform].dtype, "float32": "float32", "bfloat16": "bfloat16"}
    return jnp.dtype(choose(setting, name, types))


def reserve_memory() -> None:
    """Call before JAX first touches a device. The user's own JAX settings win."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(MEMORY_SHARE))
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # see `keep_scratch`


def keep_scratch() -> None:
    """XLA takes a program's scratch from malloc on every call, and each new page is a fault.

    This has glibc reuse the pages, which it can do for the main thread alone. Each shape's
    scratch may then stay, so it needs memory to spare.
    """
    if jax.default_backend() == "cpu" and libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)
        mallopt(mmap_max, 0)


def cache_compilations(compilation_cache: str) -> None:
    """Call before the first compilation. The user's own JAX settings win."""
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", compilation_cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def compiler_options(device: jax.Device, decoding: bool = False) -> dict[str, str | bool | int]:
    """Our XLA options for this device, less those that XLA_FLAGS sets."""
    flags = os.environ.get("XLA_FLAGS", "")
    options = PLATFORMS[device.platform].compiler_options
    if decoding and device.platform == "gpu":  # to merge products, it would copy their matrices
        options = options | {"xla_gpu_dot_merger_threshold_mb": 0}
    return {name: value for name, value in options.items() if name not in flags}


def full_precision(dtype: np.dtype) -> AbstractContextManager:
    """While tracing, makes float32 mean float32: accelerators otherwise multiply in fewer bits."""
    return jax.default_matmul_precision("highest" if dtype == np.float32 else None)
