"""The training loop."""

import contextlib
import itertools
import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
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
from jaxllm.parallel import hosts
from jaxllm.training.checkpoints import Saver
from jaxllm.training.frozen import FrozenCache
from jaxllm.training.metrics import Metrics, peak_flops
from jaxllm.training.optimizer import State
from jaxllm.training.step import Fixed, Programs

log = logging.getLogger(__name__)

MAX_SKIPS = 3  # in a row


@dataclass
class Loop:
    programs: Programs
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

    def _flops(self, work: tuple[int, int], update: Update, step: int) -> int:
        """Recomputation and padding count for nothing, and a shared prefix counts once."""
        targets = int(update.totals.targets)
        frozen = self.fixed.frozen.arch.flops(*work, targets, False) if self.fixed.frozen else 0
        targets *= self.programs.objective.exits(step)
        return self.programs.state.model.arch.flops(*work, targets, True) + frozen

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
        return prefetch(order, shapes, self.programs.seats, finish, span)

    def evaluate(self, model: Decoder, stop: Callable[[], bool]) -> dict[str, float] | None:
        """None if it was stopped."""
        assert self.held_out is not None
        order = self.held_out.evaluation_order()
        batches = self._packed(order, self.programs.plan.shapes[-1:], slice(None))
        totals = totals_of(itertools.chain.from_iterable(order))
        batches = itertools.takewhile(lambda _: not stop(), batches)
        results = self.programs.evaluate(model, self.fixed, batches, totals)
        return None if stop() else {f"eval_{name}": value for name, value in results.items()}

    def updates(self, state: State, done: int, last: int) -> Iterator[tuple[State, dict[str, Any]]]:
        """Yields the state and the metrics after each update. The next one donates that state."""
        programs = self.programs
        peak = programs.mesh.size * peak_flops(programs.plan.request.hardware, programs.how.dtype)
        partial = programs.zeros(programs.partial)
        packed = self._packed(self.order, self.programs.plan.shapes, slice(done, last))
        placed = map(programs.place, packed)
        update = None
        for step in range(done + 1, last + 1):
            start = time.perf_counter()
            update = update or next(placed)
            rate = programs.optimizer.rate(step, self.steps)
            profiled = step == self.profile_step and hosts.is_leader()
            with jax.profiler.trace(self.profile_dir) if profiled else contextlib.nullcontext():
                state, partial, queued = programs.update(
                    state, partial, self.fixed, update, (self.seed, step), rate
                )
                following = next(placed, None)  # while the devices work
                results = {name: float(x) for name, x in jax.device_get(queued).items()}
            seconds = time.perf_counter() - start
            work = round(results.pop("row_tokens")), round(results.pop("attended"))
            line = {
                "step": step,
                **results,
                "learning_rate": rate,
                "skipped": not math.isfinite(results["loss"] + results["grad_norm"]),
                **self._shares(update),
                "tokens": update.tokens.total(),
                "targets": update.totals.targets,
                "computed_tokens": update.capacity,
                "padding": 1 - work[0] / update.capacity,
                "step_seconds": seconds,
                "tokens_per_second": update.tokens.total() / seconds,
                "mfu": self._flops(work, update, step) / seconds / peak,
            }
            yield state, line
            update = following

    def _due(self, step: int, every: int) -> bool:
        return step == self.steps or (every > 0 and step % every == 0)

    def evaluates_after(self, step: int) -> bool:
        return self.held_out is not None and (step == 0 or self._due(step, self.eval_every))

    def _steps(
        self, state: State, done: int, metrics: Metrics
    ) -> Iterator[tuple[int, State, bool]]:
        """Yields each update's number and state, and whether that state deserves a checkpoint."""
        skips = 0
        for state, line in self.updates(state, done, self.steps):  # noqa: B020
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
            # Weights that give NaN must not push a working checkpoint out.
            yield step, state, not skips or step == self.steps

    def run(self, state: State, done: int, evaluated: bool, saver: Saver, metrics: Metrics) -> None:
        """Trains on from the checkpoint of update `done`, which may still lack its evaluation."""
        steps = itertools.chain([(done, state, False)], self._steps(state, done, metrics))
        del state
        with hosts.stop_requests(self.programs.mesh) as stop, contextlib.ExitStack() as stack:
            stack.callback(saver.wait)
            for step, state, sound in steps:
                saver.check()
                wanted = self.evaluates_after(step) and not (evaluated and step == done)
                if wanted and (results := self.evaluate(state.model, stop)):
                    metrics.write({"step": step, **results})
                    log.info(f"Held-out loss after {step} updates: {results['eval_loss']:.4f}")
                stopping = stop()
                if sound and (stopping or self._due(step, self.checkpoint_every)):
                    metrics.push()  # a checkpoint must not be ahead of the metrics
                    began = time.perf_counter()
                    saver.save(step, state)
                    log.info(f"Checkpoint {step}: a pause of {time.perf_counter() - began:.2f} s.")
                    done = step
                if stopping:
                    saver.wait()
                    log.info(f"Stopped by SIGTERM. The same command resumes after update {done}.")
                    raise SystemExit(128 + signal.SIGTERM)
