"""Checkpoints. Orbax writes them in the background; reading is by tensor, and so onto any mesh."""

import contextlib
import functools
import json
import math
import time
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from etils import epath

from jaxllm.errors import LostHost, UserError
from jaxllm.model import peft
from jaxllm.model.decoder import Decoder
from jaxllm.model.tensors import Index, Lazy
from jaxllm.model.weights import named_values
from jaxllm.storage import kvstore_of
from jaxllm.training.optimizer import State

FORMAT_VERSION = 2
_LAYERS = "model.layers."  # starts the names of stacked weights
_SAVE_SECONDS = 6 * 3600
_ARRAY = "/.zarray"


def complete_steps(folder: str) -> list[int]:
    """A file system's checkpoints get their names when whole, and an object store's a last file."""
    path = epath.Path(folder)
    steps = [step for step in path.iterdir() if step.name.isdigit()] if path.exists() else []
    whole = [s for s in steps if "://" not in folder or (s / "commit_success.txt").exists()]
    return sorted(int(step.name) for step in whole)


class Checkpoint:
    """One update's. It needs no device, and no other host."""

    def __init__(self, folder: str, step: int) -> None:
        self._path = f"{folder}/{step}"
        self._store = {"driver": "ocdbt", "base": kvstore_of(f"{self._path}/state")}
        with self._reading():
            about = json.loads(epath.Path(self._path, "about/metadata").read_bytes())
        if about["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has format version {about['format_version']}; upgrade jaxllm."
            )
        self._order = about.get("layers")  # of a stack; format 1 has them in their own
        with self._reading():
            store = ts.KvStore.open(self._store).result()
            keys = [key.decode() for key in store.list().result() if key.endswith(_ARRAY.encode())]
            reads = {key.removesuffix(_ARRAY): store.read(key) for key in keys}
            self._arrays = {name: json.loads(x.result().value) for name, x in reads.items()}
            self._arrays["applied"]  # a store without its manifest lists as empty

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, LookupError, ValueError) as error:  # tensorstore raises ValueError
            raise UserError(
                f"The checkpoint {self._path} does not load. If it is damaged, move it out of "
                f"checkpoints/ to resume from the one before. ({str(error)[:300]})"
            ) from error

    def _open(self, name: str, context: ts.Context | None = None) -> Any:
        spec = {"driver": "zarr", "kvstore": self._store | {"path": name}}
        return ts.open(spec | {"fill_missing_data_reads": False}, context=context).result()

    def tensors(self, field: str = "model") -> dict[str, Lazy]:
        """A field of the state, as Hugging Face's tensors."""
        prefix = f"{field}."
        arrays = {
            k.removeprefix(prefix): x for k, x in self._arrays.items() if k.startswith(prefix)
        }
        # Layers that share a chunk are read together, and wait in the cache for their turn.
        shared = [
            x["shape"] for x in arrays.values() if len(x["shape"]) == 3 and x["chunks"][0] > 1
        ]
        room = max((5 * math.prod(shape) for shape in shared), default=0)
        context = ts.Context({"cache_pool": {"total_bytes_limit": room}})
        opened = functools.cache(lambda name: self._open(prefix + name, context))

        def read(name: str, place: tuple[int, ...], index: Index) -> Any:
            with self._reading():
                return opened(name)[*place, *index].read().result()

        result = {}
        for name, array in arrays.items():
            stacked = name.startswith(_LAYERS)
            order = list(self._order or range(array["shape"][0])) if stacked else [0]
            for layer in range(max(order) + 1):
                own = functools.partial(read, name, (order.index(layer),) * stacked)
                shape = tuple(array["shape"][stacked:])
                result[name.replace(_LAYERS, f"{_LAYERS}{layer}.")] = Lazy("float32", shape, own)
        return result

    def moments(self) -> peft.Moments:
        with self._reading():
            applied = int(self._open("applied").read().result())
        return self.tensors("first_moment"), self.tensors("second_moment"), applied


def _detached(array: jax.Array) -> jax.Array:
    """Orbax copies nothing that is in host memory already, and the next update overwrites that."""
    if array.sharding.memory_kind != "pinned_host":
        return array
    # Through NumPy: on a CPU, JAX 0.12.1 cannot copy what a program left in host memory.
    copies = [jax.device_put(np.array(x.data), x.data.sharding) for x in array.addressable_shards]
    joined = jax.make_array_from_single_device_arrays(array.shape, array.sharding, copies)
    return joined.block_until_ready()


class Saver:
    """All hosts have one. A checkpoint counts once it is whole, and older ones go only then."""

    def __init__(self, folder: str, keep: int = 0) -> None:
        import orbax.checkpoint as ocp  # slow, and only training needs it

        self._failures: list[BaseException] = []
        # Weights hardly compress, and trying takes the cores that training needs.
        arrays = ocp.PyTreeCheckpointHandler(use_compression=False)
        arrays.async_save = functools.partial(self._watched, arrays.async_save)
        handlers = {"state": arrays, "about": ocp.JsonCheckpointHandler()}
        self._best: Collection[int] = ()
        latest = ocp.checkpoint_managers.LatestN(keep or None)
        best = SimpleNamespace(
            should_preserve=lambda all_, **_: [x.step in self._best for x in all_]
        )
        policy = ocp.checkpoint_managers.AnyPreservationPolicy([latest, best])
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policy,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(timeout_secs=_SAVE_SECONDS),
        )
        self._ocp, self._folder = ocp, folder
        self._manager = ocp.CheckpointManager(folder, item_handlers=handlers, options=options)

    async def _watched(self, start: Callable, *args: Any, **kwargs: Any) -> list[Any]:
        """Notes a failed write at once. Orbax tells of it only after all hosts are through."""

        def result(write: Any, timeout: float | None = None) -> Any:
            try:
                return write.result(timeout)
            except Exception as error:
                self._failures.append(error)
                raise

        writes = await start(*args, **kwargs)
        return [SimpleNamespace(result=functools.partial(result, write)) for write in writes]

    def save(self, step: int, state: State, best: Collection[int] = ()) -> None:
        """Returns once the state is in host memory. The `best` stay beside the latest."""
        self.wait()
        ocp, self._best = self._ocp, best
        # Plain dictionaries under Hugging Face's names, so the format outlives our class layout.
        stored = {
            field: {w.name.replace(".*", ""): x for w, x in named_values(part).items()}
            if isinstance(part, Decoder)
            else part
            for field, part in state._asdict().items()
        }
        stored = jax.tree.map(_detached, stored)
        # Each layer of a matrix in a chunk of its own, so that it can be read alone.
        chunks = jax.tree.map(lambda x: ocp.SaveArgs(shard_axes=(0,) * (x.ndim == 3)), stored)
        about = {"format_version": FORMAT_VERSION, "layers": state.model.arch.layer_axis[1]}
        items = {"state": ocp.args.PyTreeSave(stored, chunks), "about": ocp.args.JsonSave(about)}
        with self._writing():
            self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # tensorstore reports failed writes as ValueError
            raise (LostHost if jax.process_count() > 1 else UserError)(
                f"A checkpoint could not be written to {self._folder}; earlier ones are intact. "
                f"Make room, and run the same command again. ({str(error)[:300]})"
            ) from error

    def check(self) -> None:
        """Raises if a write in the background has failed."""
        if self._failures or not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        with self._writing():
            while jax.process_count() > 1 and self._manager.is_saving_in_progress():
                if self._failures:  # the other hosts would wait for this one, and it for them
                    raise self._failures[0]
                time.sleep(0.01)
            self._manager.wait_until_finished()
