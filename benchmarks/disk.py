"""Times loading and export beside plain reads and writes of the same bytes, on Linux.

    python -m benchmarks.disk RUN_DIR

takes a finished run without adapters. Reads start from the disk, and writes end on it.
"""

import gc
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxllm.model import export
from jaxllm.model.decoder import Decoder
from jaxllm.parallel.mesh import make_mesh
from jaxllm.training.earlier_run import open_model

FLOAT32, BLOCK = jnp.dtype("float32"), 2**24


def evict(files: Iterable[Path]) -> None:
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(work: Callable[[], Any]) -> tuple[float, int]:
    """Its seconds, and the most memory that it added, without mapped files."""
    process, done, seen = psutil.Process(), threading.Event(), []

    def watch() -> None:
        while not done.wait(0.01):
            memory = process.memory_info()
            seen.append(memory.rss - memory.shared)

    (watcher := threading.Thread(target=watch)).start()
    time.sleep(0.05)
    began, _ = time.perf_counter(), jax.block_until_ready(work())
    seconds = time.perf_counter() - began
    done.set()
    watcher.join()
    return seconds, max(seen) - seen[0]


def main() -> None:
    run = Path(sys.argv[1])
    files, mesh = list(run.glob("export/*.safetensors")), make_mesh(jax.devices()[:1], {})
    size, buffer = sum(path.stat().st_size for path in files), bytearray(os.urandom(BLOCK))
    exported, saved = (open_model(str(path), "RUN_DIR") for path in (run / "export", run))
    for model in (exported, saved):
        model.open_weights()

    def read() -> None:
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    def copy(folder: Path) -> None:
        with (folder / "plain").open("wb") as out:
            for path in files:
                with path.open("rb", buffering=0) as file:
                    while count := file.readinto(buffer):
                        out.write(memoryview(buffer)[:count])

    cases: dict[str, Callable[[Path], Any]] = {
        "plain read": lambda _: read(),
        "plain read to a device": lambda _: [jax.device_put(np.fromfile(x, "u1")) for x in files],
        "load an export": lambda _: Decoder(exported.arch, exported.loader(mesh, FLOAT32)),
        "load a checkpoint": lambda _: Decoder(saved.arch, saved.loader(mesh, FLOAT32)),
        "plain copy": copy,
        "export a checkpoint": lambda out: export.write_weights(out, saved.tensors, FLOAT32),
    }
    print(f"{size / 1e9:.2f} GB; the best of three")
    for name, case in cases.items():
        results = []
        for _ in range(3):
            evict(run.rglob("*"))
            gc.collect()
            with tempfile.TemporaryDirectory(dir=run) as scratch:
                out = Path(scratch)
                results.append(measure(lambda: (case(out), evict(out.iterdir()))))  # noqa: B023
        seconds, added = min(x for x, _ in results), max(x for _, x in results)
        print(f"{name:24}{size / seconds / 1e9:6.2f} GB/s, adding {added / size:.2f} of the model")


if __name__ == "__main__":
    main()
