"""Sends a run's metrics to wandb from a thread of its own, so that an outage delays nothing."""

import collections
import logging
import os
import queue
import threading
from pathlib import Path
from typing import Any

from jaxllm.errors import UserError

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 15  # for each try to connect, and for the last upload


def _panel(key: str) -> str:
    """wandb groups its charts by what precedes a slash."""
    if key.startswith("eval_"):
        return key.replace("_", "/", 1)
    return key if key == "step" else f"train/{key}"


class WandbLog:
    """Lines wait in memory until the server answers. A resumed run keeps its id."""

    def __init__(self, names: dict[str, str], run_id: str, folder: Path, config: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        try:
            # Unless it is silent, logging in waits for the server, to greet the user by name.
            online = wandb.setup(wandb.Settings(silent=True)).settings.mode == "online"
            if online and not wandb.login(verify=False, prompt=False):
                raise wandb.Error("there is no API key. Run `wandb login`.")
        except wandb.Error as error:
            raise UserError(f"wandb: {error} Unset wandb.project to go without.") from None
        # The command line, the console and the git remote may each hold a secret.
        private = {"x_disable_meta": True, "console": "off", "disable_git": True}
        waits = dict.fromkeys(("init_timeout", "finish_timeout"), PATIENCE_SECONDS)
        options = {"id": run_id, "resume": "allow", "dir": folder, "config": config}
        options |= {
            "settings": wandb.Settings(
                **private, **waits, save_code=False, x_save_requirements=False
            )
        }
        self._wandb: Any = wandb
        self._options = options | {key: x for key, x in names.items() if x}
        self._lines: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._closed, self._failed = threading.Event(), False
        self._thread = threading.Thread(target=self._send, daemon=True)
        self._thread.start()

    def _connect(self) -> Any:
        warned = False
        while not (warned and self._closed.wait(PATIENCE_SECONDS)):
            try:
                return self._wandb.init(**self._options)
            except Exception as error:  # its service has errors of its own
                if not warned:
                    log.warning(f"wandb did not start. Training goes on, and tries again. {error}")
                warned = True
        return None

    def _send(self) -> None:
        if (run := self._connect()) is None:
            log.warning("wandb got none of this job's metrics. metrics.jsonl has them all.")
            return
        log.info(f"wandb: {run.url or 'offline'}")
        lines = iter(self._lines.get, None)
        try:
            # wandb drops values at steps that it has seen, so our axis is a plain metric.
            run.define_metric("*", step_metric="step")
            for line in lines:
                run.log(line)
            run.finish(exit_code=int(self._failed))
        except Exception as error:
            log.warning(f"wandb has stopped, and metrics.jsonl goes on alone. {error}")
            collections.deque(lines, maxlen=0)

    def write(self, line: dict[str, Any]) -> None:
        self._lines.put({_panel(key): value for key, value in line.items()})

    def write_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        rows = [[step, sample["prompt"], sample["answer"]] for sample in samples]
        table = self._wandb.Table(["step", "prompt", "answer"], rows)
        self._lines.put({"step": step, "eval/samples": table})

    def close(self, failed: bool) -> None:
        self._failed = failed
        self._lines.put(None)
        self._closed.set()
        self._thread.join(2 * PATIENCE_SECONDS)  # less than other hosts wait for this one
