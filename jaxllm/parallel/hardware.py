"""What we assume of each kind of device: the makers' figures."""

import math
import re
import resource
from typing import NamedTuple

import jax
import psutil

from jaxllm.errors import UserError

MEMORY_SHARE = 0.9  # of a GPU's memory, which we let JAX take
_GIB = 2**30


class Hardware(NamedTuple):
    name: str
    platform: str
    memory: float  # bytes that a job can use on each device
    flops: float  # dense, in bfloat16; 0 if unknown
    bandwidth: float  # of the memory. This and the next two are bytes a second, one way
    link: float  # from a device to the others of its node
    network: float  # from a device to other nodes
    node: int  # devices that `link` joins
    packs: bool = False  # cuDNN's packed attention runs on it
    host: float = math.inf  # the device's share of its machine's memory, where that is known


def _gpu(name: str, gib: float, tflops: int, gbs: tuple[int, int, int], packs: bool) -> Hardware:
    rates = (rate * 1e9 for rate in gbs)
    return Hardware(name, "gpu", MEMORY_SHARE * gib * _GIB, tflops * 1e12, *rates, 8, packs)  # type: ignore[arg-type, call-arg]


def _tpu(name: str, gib: float, tflops: int, bandwidth: int, link: int, pod: int) -> Hardware:
    return Hardware(name, "tpu", gib * _GIB, tflops * 1e12, bandwidth * 1e9, link * 1e9, 6e9, pod)


# By a pattern for JAX's name of the device; the first match counts.
KNOWN = {
    "H100 PCIe": _gpu("H100-PCIe", 79.1, 756, (2000, 50, 25), True),
    "H100 NVL": _gpu("H100-NVL", 93, 835, (3900, 50, 25), True),
    "H100": _gpu("H100", 79.1, 989, (3350, 450, 50), True),
    "H200 NVL": _gpu("H200-NVL", 139.8, 835, (4800, 50, 25), True),
    "H200": _gpu("H200", 139.8, 989, (4800, 450, 50), True),
    "B200": _gpu("B200", 178, 2250, (7700, 900, 50), True),
    "A100": _gpu("A100", 79.1, 312, (2040, 300, 25), False),
    "L40S": _gpu("L40S", 44.3, 362, (864, 25, 12), False),
    r"L4\b": _gpu("L4", 22, 121, (300, 25, 12), False),
    "RTX 4090": _gpu("RTX4090", 23.5, 165, (1008, 25, 12), False),
    "TPU v4": _tpu("v4", 30.7, 275, 1200, 135, 4096),
    "TPU v5 lite": _tpu("v5e", 15.7, 197, 819, 90, 256),
    "TPU v5": _tpu("v5p", 95, 459, 2765, 270, 8960),
    "TPU v6 lite": _tpu("v6e", 31.2, 918, 1640, 180, 256),
}
_CPU = Hardware("cpu", "cpu", 0, 0, 2e10, 1e9, 1e9, 1)


def parse(text: str) -> tuple[int, Hardware]:
    """Reads a count and a kind, such as 8xH100, 1xA100-40GB or 16xv6e."""
    kinds = {kind.name.lower(): kind for kind in KNOWN.values()}
    kinds["cpu"] = _CPU._replace(memory=psutil.virtual_memory().total)
    found = re.fullmatch(r"(?:([1-9]\d{0,5})x)?(?:tpu-?)?(.+?)(?:-([1-9]\d*)gi?b)?", text.lower())
    if not found or found[2] not in kinds:
        raise UserError(
            f"--devices is {text!r}; write a count and a kind, such as 8xH100 or 1xA100-40GB. The "
            f"kinds are {', '.join(kind.name for kind in kinds.values())}."
        )
    kind = kinds[found[2]]
    if found[3]:  # a GPU offers about 99% of what is on its label
        share = 0.989 * MEMORY_SHARE if kind.platform == "gpu" else 1
        kind = kind._replace(name=f"{kind.name}-{found[3]}GB", memory=share * int(found[3]) * _GIB)
    return int(found[1] or 1), kind


def of(device: jax.Device) -> Hardware:
    """An unknown accelerator is given the links of a modest one."""
    host = psutil.virtual_memory().total // jax.local_device_count()
    if device.platform == "cpu":
        return _CPU._replace(memory=host)
    matches = (kind for name, kind in KNOWN.items() if re.search(name, device.device_kind))
    kind = next(matches, KNOWN["L40S"]._replace(name=device.device_kind, flops=0))
    packs = "NVIDIA" in device.device_kind and float(device.compute_capability) >= 9
    memory = device.memory_stats()["bytes_limit"]
    return kind._replace(platform=device.platform, memory=memory, packs=packs, host=host)


def peak_bytes(device: jax.Device) -> int:
    """The most memory in use so far. On a CPU, that is this process's."""
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    return (device.memory_stats() or {}).get("peak_bytes_in_use", own)
