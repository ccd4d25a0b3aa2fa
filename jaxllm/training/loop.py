"""The training loop."""

import contextlib
import itertools
import logging
import math
import signal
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
from jaxllm.evaluation.suite import Check, Suite
from jaxllm.evaluation.tasks import Result
from jaxllm.model.decoder import Decoder, joined, trained
from jaxllm.model.weights import named_values
from jaxllm.parallel import hardware, hosts
from jaxllm.training.best import Best
from jaxllm.training.checkpoints import Saver
from jaxllm.training.evaluations import HELD_OUT, Evaluations
from jaxllm.training.frozen import FrozenCache
from jaxllm.training.metrics import Metrics, peak_flops
from jaxllm.training.optimizer import State
from jaxllm.training.step import Fixed, Programs

log = logging.getLogger(__name__)

MAX_SKIPS = 3  # in a row


def _due(step: int, every: int, end: int) -> bool:
    return step == end or (every > 0 and step % every == 0)


@dataclass
class Loop:
    programs: Programs
    fixed: Fixed
    cache: FrozenCache | None
    sources: list[str]
    order: grain.MapDataset
    seed: int
    steps: int  # of the run, which decide the schedule
    last: int  # of this job
    held_out: Mixture | None
    suite: Suite
    baseline_file: Path
    eval_every: int
    checkpoint_every: int
    profile_step: int
    profile_dir: Path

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
        return prefetch(order, shapes, self.programs.plan.seats, finish, span)

    def _held_out_loss(self, model: Decoder, check: Check) -> dict[str, Result]:
        assert self.held_out is not None
        order = self.held_out.evaluation_order()
        batches = self._packed(order, self.programs.plan.shapes[-1:], slice(None))
        totals = totals_of(itertools.chain.from_iterable(order))
        learned = trained(model.arch, named_values(model).__getitem__)
        figures = self.programs.evaluate(learned, self.fixed, batches, totals, check)
        return {HELD_OUT: Result(figures, [])}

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
            waited = time.perf_counter() - start
            rate = programs.optimizer.rate(step, self.steps)
            profiled = step == self.profile_step and hosts.is_leader()
            with jax.profiler.trace(self.profile_dir) if profiled else contextlib.nullcontext():
                state, partial, queued = programs.update(
                    state, partial, self.fixed, update, (self.seed, step), rate
                )
                queued_at = time.perf_counter()
                following = next(placed, None)  # while the devices work
                waited += time.perf_counter() - queued_at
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
                "data_seconds": waited,
                "memory_bytes": hardware.peak_bytes(jax.local_devices()[0]),
                "tokens_per_second": update.tokens.total() / seconds,
                "mfu": self._flops(work, update, step) / seconds / peak,
            }
            yield state, line
            update = following

    def _steps(
        self, state: State, done: int, metrics: Metrics
    ) -> Iterator[tuple[int, State, bool]]:
        """Yields each update's number and state, and whether that state deserves a checkpoint."""
        skips = 0
        for state, line in self.updates(state, done, self.last):  # noqa: B020
            step = line["step"]
            metrics.write(line)
            skips = skips + 1 if line["skipped"] else 0
            if skips:
                log.warning(f"Skipped update {step}: its loss or gradient is not finite.")
            if skips >= (min(2, step) if step == self.last else MAX_SKIPS):
                raise UserError(
                    f"Stopped after {skips} non-finite updates in a row. Lower "
                    "optimizer.learning_rate, in a new run_dir; to keep the progress, give "
                    "model.path one of this run's checkpoints, and set optimizer.state=carry."
                )
            # Weights that give NaN must not push a working checkpoint out.
            yield step, state, not skips or step == self.last

    def run(
        self, state: State, done: int, evaluated: bool, saver: Saver, metrics: Metrics, best: Best
    ) -> int:
        """Trains on from the checkpoint of update `done`, which may still lack its evaluation.

        Returns the last update.
        """
        parts = {HELD_OUT: self._held_out_loss} if self.held_out else {}
        evaluate = Evaluations(parts | self.suite.parts, self.suite.tasks, self.baseline_file)
        steps = itertools.chain([(done, state, False)], self._steps(state, done, metrics))
        saved = done
        del state

        def save(step: int, state: State) -> None:
            nonlocal saved
            if step > saved:
                metrics.push()  # a checkpoint must not be ahead of the metrics
                began = time.perf_counter()
                saver.save(step, state, best.kept)
                log.info(f"Checkpoint {step}: a pause of {time.perf_counter() - began:.2f} s.")
                saved = step

        with hosts.stop_requests(self.programs.mesh) as stop, contextlib.ExitStack() as stack:
            stack.callback(saver.wait)
            for step, state, sound in steps:
                saver.check()
                if sound and _due(step, self.checkpoint_every, self.last):
                    save(step, state)
                due = (step == 0 or _due(step, self.eval_every, self.steps)) and evaluate.parts
                if due and not (evaluated and step == done):
                    saver.wait()  # so that not even an evaluation that kills the process loses it
                    if found := evaluate(joined(state.model, self.fixed.base), step, stop):
                        metrics.write_samples(step, found[1])
                        best.consider(line := {"step": step, **found[0]}, sound or step == saved)
                        metrics.write(line | best.mark)
                stopping = stop()
                if sound and (stopping or best.step == step or best.exhausted):
                    save(step, state)
                if stopping:
                    saver.wait()
                    log.info(f"Stopped by SIGTERM. The same command resumes after update {saved}.")
                    raise SystemExit(128 + signal.SIGTERM)
                if best.exhausted and step == saved:
                    log.info(
                        f"Stopping early: {best.metric} was at its best after update {best.step}."
                    )
                    break
        return saved
