"""Turns a config into the parts of a run. Nothing below this file sees the whole config."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from jaxllm import settings
from jaxllm.batch import Shape
from jaxllm.data.chat import RAW
from jaxllm.data.corpus import Corpus
from jaxllm.data.loader import training_order
from jaxllm.data.prepare import Encoder, Rules, prepare
from jaxllm.errors import UserError, choose
from jaxllm.files import digest_of
from jaxllm.model import export, hub
from jaxllm.model.pretrained import Pretrained
from jaxllm.objectives.distill import Distill
from jaxllm.parallel import runtime
from jaxllm.training import memory, run_dir
from jaxllm.training.checkpoints import Checkpoints
from jaxllm.training.loop import Loop
from jaxllm.training.metrics import Metrics, start_wandb
from jaxllm.training.optimizer import Optimizer, State
from jaxllm.training.plan import Plan, Wishes, check_attention, make_plan
from jaxllm.training.step import Programs

log = logging.getLogger(__name__)

_SAMPLED_UPDATES, _SAMPLED_EXAMPLES = 256, 16384  # at most, for choosing micro-batch shapes
# Settings that decide the result. The data and the models count by their contents.
_DECISIVE = ("objective", "seed", "distill.", "optimizer.", "train.batch_size", "data.shuffle")


def _overrides(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(overrides := json.loads(text or "{}"), dict):
            return overrides
    raise UserError("""model.overrides must be a JSON object, such as '{"rope_theta": 1e6}'.""")


class Job:
    """Creating one checks the settings and the models' configs. The rest happens on demand."""

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.run_dir = Path(config.run_dir).expanduser()
        self.cache_dir = Path(config.cache_dir).expanduser()
        runtime.configure(self.cache_dir)
        self.optimizer = Optimizer(**config.optimizer)
        self.export_dtype = choose("export.dtype", config.export.dtype, export.DTYPES)
        self.model = Pretrained(config.model.path, "model.path", _overrides(config.model.overrides))
        self.frozen = Pretrained(config.teacher.path, "teacher.path")
        self.vocabulary = min(self.model.arch.vocabulary, self.frozen.arch.vocabulary)
        options = {key: value for key, value in config.distill.items() if key != "on_prompt"}
        self.objective = Distill(self.vocabulary, **options)

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = hub.load_tokenizer(self.model.folder)
        hub.require_same_tokens(tokenizer, hub.load_tokenizer(self.frozen.folder))
        template = self.config.data.template
        if template and template != RAW:
            tokenizer.chat_template = hub.read_template(template)
        if not (template or tokenizer.chat_template):
            raise UserError(
                f"{self.config.model.path} has no chat template. Set data.template to a Jinja file "
                f"or a model that has one, or to {RAW} to join prompts and answers as they are."
            )
        return tokenizer

    @functools.cached_property
    def encoder(self) -> Encoder:
        data = self.config.data
        rules = Rules(
            data.prompt,
            data.response,
            data.filter,
            data.max_length,
            raw=data.template == RAW,
            on_prompt=self.config.distill.on_prompt,
        )
        return Encoder(self.tokenizer, rules)

    def _corpus(self, part: str) -> Corpus:
        corpus = prepare(self.config.data[part], f"data.{part}", self.encoder, self.cache_dir)
        if corpus.summary["highest_id"] >= self.vocabulary:
            raise UserError(
                f"data.{part} has the token id {corpus.summary['highest_id']}, but the embedding "
                f"has {self.vocabulary} rows. The tokenizer does not belong to these weights."
            )
        return corpus

    @functools.cached_property
    def corpus(self) -> Corpus:
        return self._corpus("train")

    @functools.cached_property
    def held_out(self) -> Corpus | None:
        return self._corpus("eval") if self.config.data.eval else None

    @property
    def steps(self) -> int:
        train = self.config.train
        steps = train.steps or train.epochs * (len(self.corpus) // train.batch_size)
        if not steps:
            raise UserError(
                f"data.train has {len(self.corpus)} usable examples, fewer than train.batch_size="
                f"{train.batch_size}. Lower the batch size, or set train.steps to repeat the data."
            )
        return steps

    @property
    def order(self) -> Any:
        seed = self.config.seed if self.config.data.shuffle else None
        return training_order(self.corpus, self.config.train.batch_size, seed)

    def plan(self, devices: Sequence[jax.Device], device_bytes: int) -> Plan:
        model, train = self.config.model, self.config.train
        wishes = Wishes(
            self.config.mesh, model.dtype, model.attention, model.recompute, train.row_tokens
        )
        count = min(self.steps, _SAMPLED_UPDATES, 1 + _SAMPLED_EXAMPLES // train.batch_size)
        order = self.order
        sample = [order[n * self.steps // count] for n in range(count)]
        largest = Shape(*map(max, self.corpus.largest, (self.held_out or self.corpus).largest))
        archs = self.model.arch, self.frozen.arch
        return make_plan(*archs, wishes, devices, device_bytes, sample, largest, self.steps)

    def programs(self, plan: Plan) -> Programs:
        archs = self.model.arch, self.frozen.arch
        return Programs(plan.mesh, *archs, self.objective, self.optimizer, plan.how)

    def open_weights(self) -> None:
        self.model.open_weights()
        self.frozen.open_weights()

    def _identity(self) -> dict[str, Any]:
        identity = {k: v for k, v in settings.flatten(self.config) if k.startswith(_DECISIVE)}
        identity["the tokens of data.train"] = self.corpus.summary["digest"]
        for name, source in (("model", self.model), ("teacher", self.frozen)):
            identity[f"the weights at {name}.path"] = source.digest(self.cache_dir)
            identity[f"the {name}'s config"] = digest_of(dataclasses.asdict(source.arch))
        return identity

    def _check_length(self, done: int, earlier_steps: int) -> None:
        """A run may be lengthened or shortened if the updates so far would have been the same."""
        if self.steps == earlier_steps:
            return
        rate = self.optimizer.rate
        if self.steps < done or (done and rate(done, self.steps) != rate(done, earlier_steps)):
            raise UserError(
                f"{self.run_dir} holds {done} updates of a run of {earlier_steps}, and a run of "
                f"{self.steps} would have made them otherwise. Restore train.steps and "
                "train.epochs, or choose another run_dir."
            )
        log.info(f"The run's length changes from {earlier_steps} to {self.steps} updates.")

    def start(self, plan: Plan, checkpoints: Checkpoints | None = None) -> tuple[Loop, State]:
        """Loads the weights, or the newest checkpoint, while the programs compile."""
        programs = self.programs(plan)

        def load() -> tuple[Any, Any]:
            frozen = self.frozen.load(plan.mesh, plan.how.dtype)
            if checkpoints and checkpoints.latest:
                return frozen, checkpoints.restore(programs.state)
            return frozen, programs.start(self.model.load(plan.mesh, np.dtype("float32")))

        # Alone: cuDNN records a CUDA graph on first use, which another thread's work would break.
        check_attention(plan, (self.model.arch, self.frozen.arch))
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(load)
            programs.compile(plan.shapes, evaluate=self.held_out is not None)
            frozen, state = loading.result()
        loop = Loop(
            programs,
            plan.shapes,
            frozen,
            self.corpus,
            self.order,
            self.steps,
            self.held_out,
            self.config.train.eval_every,
            self.config.checkpoint.every,
            self.config.train.profile_step,
            self.run_dir / "profile",
        )
        return loop, state

    def train(self, devices: Sequence[jax.Device] = ()) -> Path:
        """Returns the folder of the exported model."""
        config, devices = self.config, devices or jax.devices()
        plan = self.plan(devices, memory.device_bytes(devices[0]))
        self.open_weights()
        identity = self._identity()
        with run_dir.locked(self.run_dir):
            earlier = run_dir.earlier_record(self.run_dir, identity)
            checkpoints = Checkpoints(self.run_dir / "checkpoints", config.checkpoint.keep)
            done = checkpoints.latest
            if earlier:
                self._check_length(done, earlier["steps"])
            run_id = run_dir.write_record(
                self.run_dir, (earlier or {}).get("id"), identity, self.steps, config.to_dict()
            )
            if done == self.steps:
                log.info(f"All {done} updates are done already; exporting again.")
                state = checkpoints.restore(self.programs(plan).state)
            else:
                log.info(f"{settings.describe(config)}\n{plan}")
                log.info(f"Compiling and loading, for updates {done + 1} to {self.steps}")
                wandb = start_wandb(config.wandb, run_id, self.run_dir, config.to_dict())
                loop, state = self.start(plan, checkpoints)
                metrics = Metrics(self.run_dir / "metrics.jsonl", done, self.steps, wandb)
                with contextlib.closing(metrics):
                    state = loop.run(state, checkpoints, metrics)
            folder, stop = self.run_dir / "export", self.encoder.joiner.end_of_turn
            export.export(folder, state.model, self.model, self.tokenizer, stop, self.export_dtype)
        return folder
