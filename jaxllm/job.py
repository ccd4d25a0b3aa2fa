"""A job's life in its run folder: claiming it, resuming, training and exporting."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Iterator
from typing import Any

from jaxllm import settings
from jaxllm.assembly import Assembly
from jaxllm.errors import UserError
from jaxllm.evaluation import suite
from jaxllm.files import digest_of, new_folder
from jaxllm.identity import identity_of
from jaxllm.model import export, hub, peft
from jaxllm.parallel import hosts
from jaxllm.training import evaluations, run_dir
from jaxllm.training.best import Best
from jaxllm.training.checkpoints import Checkpoint, Saver, complete_steps
from jaxllm.training.earlier_run import keep_base
from jaxllm.training.metrics import Metrics
from jaxllm.training.wandb_log import WandbLog

log = logging.getLogger(__name__)


class Job(Assembly):
    """All hosts create one, and call the same methods."""

    def _best(self) -> Best:
        """Before any evaluation."""
        config, held_out = self.config, [f"eval_{name}" for name in self.objective.metrics(None)]
        inputs: dict[str, Any] = (
            dict.fromkeys(held_out, self.held_out.digest) if self.held_out else {}
        )
        for key, task in evaluations.by_key(self.tasks, held_out).items():
            inputs[key] = suite.digest(task), config.evaluation.layers
        if (metric := config.checkpoint.best) and metric not in inputs:
            raise UserError(
                f"checkpoint.best is {metric!r}, but this run measures "
                f"{', '.join(inputs) or 'nothing'}. data.eval and evaluation.tasks add metrics."
            )
        return Best(
            metric, int(digest_of([metric, inputs.get(metric)])[:8], 16), config.train.patience
        )

    def _check_length(self, done: int, earlier_steps: int) -> None:
        """A run may be lengthened or shortened if the updates so far would have been the same."""
        if self.steps == earlier_steps:
            return
        rate = self.optimizer.rate
        if self.steps < done or any(
            rate(n, self.steps) != rate(n, earlier_steps) for n in range(1, done + 1)
        ):
            raise UserError(
                f"{self.run_dir} holds {done} updates of a run of {earlier_steps}, and a run of "
                f"{self.steps} would have made them otherwise. Restore train.steps and "
                "train.epochs, or choose another run_dir."
            )
        log.info(f"The run's length changes from {earlier_steps} to {self.steps} updates.")

    def _claim(self, stack: contextlib.ExitStack, identity: dict[str, Any]) -> tuple[str, int]:
        """The leader takes the run folder. Returns the run's id, and the updates that it holds."""
        folder, config = self.run_dir, settings.public(self.config)
        stack.enter_context(run_dir.locked(folder))
        earlier = run_dir.earlier_record(folder, identity)
        done = max(complete_steps(folder.address("checkpoints")), default=0)
        if earlier:
            self._check_length(done, earlier["steps"])
        run_id = run_dir.write_record(
            folder, (earlier or {}).get("id"), identity, self.steps, config
        )
        if self.model.arch.lora and not self.model.lasting:
            if folder.remote:
                raise UserError(
                    "Adapters need a base that lasts. Export model.path, and name that."
                )
            if not earlier:
                shutil.rmtree(folder.local / run_dir.BASE, ignore_errors=True)
            keep_base(self.model, folder.local / run_dir.BASE)
        # All of the export but its weights, so that a checkpoint is a whole model.
        tokenizer = self.tokenizer if hub.has_tokenizer(self.model.folder) else None
        with new_folder(folder.local / run_dir.MODEL_FILES) as draft:
            export.describe(draft, self.model, tokenizer, self.data.stops)
        folder.push(run_dir.MODEL_FILES, stale=["*.json", "*.jinja"])
        return run_id, done

    def export(self, step: int) -> None:
        """Into the local copy of the run folder."""
        folder = self.run_dir
        weights = Checkpoint(folder.address("checkpoints"), step).tensors()
        description = folder.local / run_dir.MODEL_FILES
        dtype = export.DTYPES[self.config.export.dtype]
        export.export(folder.local / "export", description, weights, dtype)

    def _publish(self, step: int) -> None:
        folder = self.run_dir
        self.export(step)
        folder.push("export", stale=[*hub.WEIGHT_FILES, peft.WEIGHTS])
        folder.push("profile")
        if folder.remote:
            shutil.rmtree(folder.local / "export")

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """Opens the data, the tasks and the weights, and has the hosts agree on them."""
        least = {
            key: min(hosts.exchange(getattr(self.hardware, key))) for key in ("memory", "host")
        }
        self.hardware = self.hardware._replace(**least)
        with hosts.together():
            self.plan()  # fails before any weights are fetched
            self._load_tasks()
            self.open_weights()
            identity = identity_of(self)
        held_out = {"the tokens of data.eval": self.held_out and self.held_out.digest}
        hosts.require_same(identity | held_out | {"the device": self.hardware.name})
        self.tasks = evaluations.on_all_hosts(self.tasks)
        return identity

    def _metrics(self, run_id: str, done: int) -> Metrics:
        folder, names, wandb = self.run_dir, self.config.wandb.to_dict(), None
        if not folder.remote and (run_dir.read_record(folder) or {}).get("id") != run_id:
            raise UserError(f"{folder} is not the leader's; run_dir must be shared by all.")
        if not hosts.is_leader():
            return Metrics(None, done, self.steps)
        if names["project"]:
            wandb = WandbLog(names, run_id, folder.local, settings.public(self.config))
        return Metrics(folder, done, self.steps, wandb)

    @contextlib.contextmanager
    def running(self, last: int = 0) -> Iterator[int]:
        """Trains to the end, or up to update `last`. Then yields the update to export."""
        config, identity, best = self.config, self.identity, self._best()
        checkpoints = self.run_dir.address("checkpoints")
        with contextlib.ExitStack() as stack:
            run_id, done = hosts.from_leader(lambda: self._claim(stack, identity))
            log.info("\n".join([settings.describe(config), *self.mixture_lines(self.steps)]))
            with hosts.together():
                metrics = stack.enter_context(contextlib.closing(self._metrics(run_id, done)))
            lines = hosts.exchange(metrics.evaluations)[0]
            best.after(lines, hosts.from_leader(lambda: complete_steps(checkpoints)))
            evaluated = any(line["step"] == done for line in lines)
            evaluated |= not (self.held_out or self.tasks)
            if best.exhausted or (done == self.steps and evaluated):
                log.info(f"The run ended with update {done} already; exporting again.")
            else:
                saver = Saver(checkpoints, config.checkpoint.keep)
                with self._explained():
                    loop, state = self.start(done, last or self.steps, metrics.write)
                    done = loop.run(state, done, evaluated, saver, metrics, best)
                del loop, state
            if best.step:
                log.info(f"Exporting update {best.step}, which has the best {best.metric}.")
            yield best.step or done

    def train(self) -> str:
        """Returns the folder of the exported model."""
        with self.running() as step:
            hosts.from_leader(lambda: self._publish(step))
        return f"{self.run_dir}/export"
