"""The training loop."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grain
import jax

from jaxllm.batch import Shape
from jaxllm.data.loader import Update, prefetch, totals_of
from jaxllm.data.mixture import Mixture
from jaxllm.errors import UserError
from jaxllm.model.decoder import Decoder
from jaxllm.parallel.mesh import replicas
from jaxllm.training.checkpoints import Checkpoints
from jaxllm.training.frozen import FrozenCache
from jaxllm.training.metrics import Metrics, peak_flops
from jaxllm.training.optimizer import State
from jaxllm.training.plan import Plan
from jaxllm.training.step import Fixed, Programs

log = logging.getLogger(__name__)

MAX_SKIPS = 3  # in a row


@dataclass
class Loop:
    programs: Programs
    plan: Plan
    fixed: Fixed
    cache: FrozenCache | None
    sources: list[str]
    order: grain.MapDataset
    seed: int
    steps: int
    held_out: Mixture | None = None
    eval_every: int = 0
    checkpoint_every: int = 0
    profile_step: int = 0
    profile_dir: Path = Path()

    def _flops(self, update: Update, step: int) -> int:
        """Recomputation and padding count for nothing, and a shared prefix counts once."""
        work, targets = (update.row_tokens, update.attended), int(update.totals.targets)
        frozen = self.fixed.frozen.arch.flops(*work, targets, False) if self.fixed.frozen else 0
        targets *= self.programs.objective.exits(step)
        return self.plan.models.trained.flops(*work, targets, True) + frozen

    def _shares(self, update: Update) -> dict[str, float]:
        return {
            f"{kind}_{name}": counts[source] / counts.total()
            for kind, counts in (("share", update.examples), ("token_share", update.tokens))
            for source, name in enumerate(self.sources)
            if name
        }

    def _packed(
        self, order: grain.MapDataset, shapes: list[Shape], span: slice
    ) -> Iterator[Update]:
        finish = self.cache.attach if self.cache else None
        return prefetch(order, shapes, replicas(self.plan.mesh), finish, span)

    def evaluate(self, model: Decoder) -> dict[str, float]:
        assert self.held_out is not None
        order = self.held_out.evaluation_order()
        batches = self._packed(order, self.plan.shapes[-1:], slice(None))
        totals = totals_of(itertools.chain.from_iterable(order))
        results = self.programs.evaluate(model, self.fixed, batches, totals)
        return {f"eval_{name}": value for name, value in results.items()}

    def updates(self, state: State, done: int, last: int) -> Iterator[tuple[State, dict[str, Any]]]:
        """Yields the state and the metrics after each update. The next one donates that state."""
        programs, mesh = self.programs, self.programs.mesh
        peak = mesh.size * peak_flops(mesh.devices.flat[0], programs.how.dtype)
        partial = programs.zeros(programs.partial)
        packed = self._packed(self.order, self.plan.shapes, slice(done, last))
        placed = map(programs.place, packed)
        update = None
        for step in range(done + 1, last + 1):
            start = time.perf_counter()
            update = update or next(placed)
            rate = programs.optimizer.rate(step, self.steps)
            profiled = step == self.profile_step
            with jax.profiler.trace(self.profile_dir) if profiled else contextlib.nullcontext():
                state, partial, queued = programs.update(
                    state, partial, self.fixed, update, (self.seed, step), rate
                )
                following = next(placed, None)  # while the devices work
                results = {name: float(x) for name, x in jax.device_get(queued).items()}
            seconds = time.perf_counter() - start
            line = {
                "step": step,
                **results,
                "learning_rate": rate,
                "skipped": not math.isfinite(results["loss"] + results["grad_norm"]),
                **self._shares(update),
                "tokens": update.tokens.total(),
                "targets": update.totals.targets,
                "computed_tokens": update.capacity,
                "padding": 1 - update.row_tokens / update.capacity,
                "step_seconds": seconds,
                "tokens_per_second": update.tokens.total() / seconds,
                "mfu": self._flops(update, step) / seconds / peak,
            }
            yield state, line
            update = following

    def run(self, state: State, checkpoints: Checkpoints, metrics: Metrics) -> None:
        """Trains on from the newest checkpoint, whose state is given."""

        def due(step: int, every: int) -> bool:
            return step == self.steps or (every > 0 and step % every == 0)

        def evaluate(step: int, model: Decoder) -> None:
            if self.held_out:
                results = self.evaluate(model)
                metrics.write({"step": step, **results})
                log.info(f"Held-out loss after {step} updates: {results['eval_loss']:.4f}")

        if not checkpoints.latest:
            evaluate(0, state.model)
        skips = 0
        try:
            for state, line in self.updates(state, checkpoints.latest, self.steps):  # noqa: B020
                step = line["step"]
                metrics.write(line)
                skips = skips + 1 if line["skipped"] else 0
                if skips:
                    log.warning(f"Skipped update {step}: its loss or gradient is not finite.")
                if skips >= (min(2, step) if step == self.steps else MAX_SKIPS):
                    raise UserError(
                        f"Stopped after {skips} non-finite updates in a row. Lower "
                        "optimizer.learning_rate, in a new run_dir; to keep the progress, give "
                        "model.path one of this run's checkpoints, and set optimizer.state=carry."
                    )
                if due(step, self.eval_every):
                    evaluate(step, state.model)
                # Weights that give NaN must not push a working checkpoint out.
                if due(step, self.checkpoint_every) and (not skips or step == self.steps):
                    checkpoints.save(step, state)
        finally:
            checkpoints.wait()
