"""Asynchronous Orbax checkpoints, which restore onto any mesh."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore as ts

from jaxllm.errors import UserError
from jaxllm.model.decoder import Decoder, trained
from jaxllm.model.tensors import Index, Lazy
from jaxllm.model.weights import Weight, named_values
from jaxllm.training.optimizer import State

FORMAT_VERSION = 1
_LAYERS = "model.layers."  # starts the names of stacked weights


def _name(weight: Weight) -> str:
    return weight.name.replace(".*", "")


def _stored(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Plain dictionaries under Hugging Face's names, so the format outlives our class layout."""
    return {
        key: {_name(w): x for w, x in named_values(part).items()}
        if isinstance(part, Decoder)
        else part
        for key, part in parts.items()
    }


class Checkpoints:
    """A checkpoint counts once it is complete, and older ones go only after that."""

    def __init__(self, folder: Path, keep: int = 0, read_only: bool = False) -> None:
        handlers = {
            # Weights hardly compress, and trying takes the cores that training needs.
            "state": ocp.PyTreeCheckpointHandler(use_compression=False),
            "about": ocp.JsonCheckpointHandler(),
        }
        policy = ocp.checkpoint_managers.LatestN(keep or None)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policy,
            cleanup_tmp_directories=not read_only,
            create=not read_only,
            read_only=read_only,
        )
        self._folder = folder
        self._manager = ocp.CheckpointManager(
            folder.resolve(), item_handlers=handlers, options=options
        )

    @property
    def steps(self) -> Sequence[int]:
        return self._manager.all_steps()

    @property
    def latest(self) -> int:
        """The number of updates in the newest checkpoint, or 0."""
        return self._manager.latest_step() or 0

    def save(self, step: int, state: State) -> None:
        """Returns once the state is in host memory."""
        self.wait()
        stored = _stored(state._asdict())
        # Each layer of a matrix in a chunk of its own, so that it can be read alone.
        chunks = jax.tree.map(lambda x: ocp.SaveArgs(shard_axes=(0,) * (x.ndim == 3)), stored)
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(stored, chunks),
            about=ocp.args.JsonSave({"format_version": FORMAT_VERSION}),
        )
        self._manager.save(step, args=items, force=True)

    def wait(self) -> None:
        try:
            self._manager.wait_until_finished()
        except (OSError, ValueError) as error:  # tensorstore reports failed writes as ValueError
            raise UserError(
                f"A checkpoint could not be written to {self._folder}; earlier ones are intact. "
                f"Make room, and run the same command again. ({str(error)[:300]})"
            ) from error

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax raises plain Exception for a failed read
            raise UserError(
                f"The checkpoint {self._folder / str(step)} does not load. If it is damaged, move "
                f"it away to resume from the one before. ({str(error)[:300]})"
            ) from error

    def _item(self, step: int, name: str, wanted: Any) -> Any:
        with self._reading(step):
            return self._manager.restore(step, args=ocp.args.Composite(**{name: wanted}))[name]

    def _check_version(self, step: int) -> None:
        version = self._item(step, "about", ocp.args.JsonRestore())["format_version"]
        if version != FORMAT_VERSION:
            raise UserError(f"{self._folder} has format version {version}; upgrade jaxllm.")

    def tensors(self, step: int, field: str) -> dict[str, Lazy]:
        """A field of the state, as Hugging Face's tensors. Reading one needs no device."""
        self._check_version(step)
        with self._reading(step):
            arrays = self._manager.item_metadata(step)["state"][field]
        # Layers that share a chunk are read together, and wait in the cache for their turn.
        shared = [x for x in arrays.values() if len(x.shape) == 3 and x.storage.chunk_shape[0] > 1]
        room = max((5 * math.prod(x.shape) for x in shared), default=0)
        context = ts.Context({"cache_pool": {"total_bytes_limit": room}})
        files = {"driver": "file", "path": f"{self._folder.resolve()}/{step}/state/"}

        def read(name: str, layer: tuple[int, ...], index: Index) -> Any:
            store = {"driver": "ocdbt", "base": files, "path": f"{field}.{name}"}
            spec = {"driver": "zarr", "kvstore": store, "fill_missing_data_reads": False}
            with self._reading(step):
                array: Any = ts.open(spec, context=context).result()
                return array[*layer, *index].read().result()

        return {
            name.replace(_LAYERS, f"{_LAYERS}{layer}."): Lazy(
                "float32",
                tuple(array.shape[stacked:]),
                functools.partial(read, name, (layer,) * stacked),
            )
            for name, array in arrays.items()
            for stacked in [name.startswith(_LAYERS)]
            for layer in range(array.shape[0] if stacked else 1)
        }

    def read(self, step: int, like: Mapping[str, Any]) -> dict[str, Any]:
        """Some of a state's fields, with the types and placements of `like`."""
        self._check_version(step)
        target = _stored(like)
        restore_args = ocp.checkpoint_utils.construct_restore_args(target)
        wanted = ocp.args.PyTreeRestore(target, restore_args, partial_restore=True)
        stored = self._item(step, "state", wanted)

        def rebuilt(key: str) -> Any:
            if not isinstance(like[key], Decoder):
                return stored[key]
            return trained(like[key].arch, lambda weight: stored[key][_name(weight)])

        return {key: rebuilt(key) for key in like}

    def restore(self, like: State) -> State:
        return State(**self.read(self.latest, like._asdict()))
