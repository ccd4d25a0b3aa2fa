"""Asynchronous Orbax checkpoints, which restore onto any mesh."""

from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from jaxllm.errors import UserError
from jaxllm.model.decoder import Decoder
from jaxllm.model.weights import named_values
from jaxllm.training.optimizer import State

FORMAT_VERSION = 1
_PARTS = ("model", "first_moment", "second_moment")


def _stored(state: State) -> dict[str, Any]:
    """Plain dictionaries under Hugging Face's names, so the format outlives our class layout."""
    return {"applied": state.applied} | {
        part: {
            weight.name.replace(".*", ""): value
            for weight, value in named_values(getattr(state, part)).items()
        }
        for part in _PARTS
    }


class Checkpoints:
    """A checkpoint counts once it is complete, and older ones go only after that."""

    def __init__(self, folder: Path, keep: int) -> None:
        handlers = {
            # Weights hardly compress, and trying takes the cores that training needs.
            "state": ocp.PyTreeCheckpointHandler(use_compression=False),
            "about": ocp.JsonCheckpointHandler(),
        }
        policy = ocp.checkpoint_managers.LatestN(keep or None)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policy, cleanup_tmp_directories=True
        )
        self._folder = folder
        self._manager = ocp.CheckpointManager(
            folder.resolve(), item_handlers=handlers, options=options
        )

    @property
    def latest(self) -> int:
        """The number of updates in the newest checkpoint, or 0."""
        return self._manager.latest_step() or 0

    def save(self, step: int, state: State) -> None:
        """Returns once the state is in host memory."""
        self.wait()
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(_stored(state)),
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

    def restore(self, like: State) -> State:
        """The newest checkpoint, with the placement of `like`."""
        about = ocp.args.Composite(about=ocp.args.JsonRestore())
        version = self._manager.restore(self.latest, args=about)["about"]["format_version"]
        if version != FORMAT_VERSION:
            raise UserError(f"{self._folder} has format version {version}; upgrade jaxllm.")
        target = _stored(like)
        restore_args = ocp.checkpoint_utils.construct_restore_args(target)
        items = ocp.args.Composite(state=ocp.args.PyTreeRestore(target, restore_args))
        stored = self._manager.restore(self.latest, args=items)["state"]

        def decoder(values: dict[str, Any]) -> Decoder:
            return Decoder(like.model.arch, lambda weight: values[weight.name.replace(".*", "")])

        model, first, second = (decoder(stored[part]) for part in _PARTS)
        return State(model, first, second, stored["applied"])
