"""Rehearses every stage of a run in two updates, with its real shapes, and keeps nothing."""

import contextlib
import copy
from datetime import timedelta

from ml_collections import ConfigDict

from jaxllm.job import Job
from jaxllm.model import probe
from jaxllm.parallel import hosts
from jaxllm.storage import Folder
from jaxllm.training import metrics, run_dir
from jaxllm.training.earlier_run import open_model

_SCRATCH = ".dry-run"  # inside run_dir, so that it meets the same disk or bucket


def _summary(job: Job, step: int) -> str:
    saved, written = (
        open_model(path, "The dry run")
        for path in (job.run_dir.address(f"checkpoints/{step}"), str(job.run_dir.local / "export"))
    )
    for model in (saved, written):
        model.open_weights()
    exact = job.config.export.dtype == "float32"
    difference = probe.compare(probe.logits(saved), written, exact)
    *_, last = (line for line in metrics.read_lines(job.run_dir, metrics.FILE) if "loss" in line)
    seconds = last["step_seconds"]
    return (
        f"The dry run passed. {difference}\nAt {seconds:.3g} s each, the run's {job.steps:,} "
        f"updates would take {timedelta(seconds=round(job.steps * seconds))}, besides evaluations "
        "and any pass of a frozen model beforehand."
    )


def dry_run(config: ConfigDict) -> str:
    """Saves after one update, restores, makes another, evaluates, saves, exports and reloads."""
    parent, config = Folder(config.run_dir), copy.deepcopy(config)
    config.run_dir, config.wandb.project, config.train.eval_every = parent.address(_SCRATCH), "", 2
    with hosts.together():
        job = Job(config)
    identity = job.identity

    def claim() -> None:
        stack.enter_context(run_dir.locked(parent))
        run_dir.earlier_record(parent, identity)  # which refuses what the real run would
        job.run_dir.clear()  # what an interrupted dry run left

    with contextlib.ExitStack() as stack:
        hosts.from_leader(claim)
        for last in range(1, min(job.steps, 2) + 1):
            with job.running(last) as step:
                pass
        hosts.from_leader(lambda: job.export(step))
        summary = hosts.from_leader(lambda: _summary(job, step))
        hosts.from_leader(job.run_dir.clear)
    return summary
