"""Turns a config into a run. Nothing below this file and `inputs` sees the whole config."""

import contextlib
import functools
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from jaxllm import settings
from jaxllm.batch import Shape
from jaxllm.data.packing import Example
from jaxllm.errors import UserError, choose
from jaxllm.files import digest_of, new_folder, source_digest
from jaxllm.inputs import Inputs
from jaxllm.model import export, hub, tensors
from jaxllm.model.decoder import Decoder, base, trained
from jaxllm.model.pretrained import Pretrained
from jaxllm.model.weights import named_values
from jaxllm.parallel import runtime
from jaxllm.training import memory, run_dir
from jaxllm.training.checkpoints import Checkpoints
from jaxllm.training.frozen import Backlog, FrozenCache
from jaxllm.training.loop import Loop
from jaxllm.training.metrics import Metrics, start_wandb
from jaxllm.training.optimizer import Optimizer, State
from jaxllm.training.plan import Plan, Wishes, check_attention, compute_type, make_plan
from jaxllm.training.step import Fixed, Programs

log = logging.getLogger(__name__)

# Settings that decide the result. The data and the models count by their contents.
_DECISIVE = (
    "seed",
    "distill.",
    "dpo.",
    "layerskip.",
    "optimizer.",
    "train.batch_size",
    "data.shuffle",
)


class Job(Inputs):
    def __init__(self, config: ConfigDict, devices: Sequence[jax.Device] = ()) -> None:
        runtime.configure(Path(config.cache_dir).expanduser())
        options = dict(config.optimizer)
        self._carry = options.pop("state")
        choose("optimizer.state", self._carry, dict.fromkeys(("fresh", "carry", "auto")))
        self.optimizer = Optimizer(**options)
        self.export_dtype = choose("export.dtype", config.export.dtype, export.DTYPES)
        self._frozen_mode = config.train.get("frozen", "inline")
        choose("train.frozen", self._frozen_mode, dict.fromkeys(("auto", "cache", "inline")))
        super().__init__(config)
        self.run_dir = Path(config.run_dir).expanduser()
        self.devices = devices or jax.devices()
        self.dtype = compute_type(config.model.dtype, self.devices[0])

    @property
    def _models(self) -> dict[str, Pretrained]:
        teacher = {"teacher": self.frozen} if self.frozen and self.frozen is not self.model else {}
        return {"model": self.model} | teacher

    def plan(self, cached: bool = False, device_bytes: int = 0) -> Plan:
        """`cached` says that the frozen model will not be in memory during training."""
        config = self.config
        wishes = Wishes(
            config.mesh,
            self.dtype,
            config.model.attention,
            config.model.recompute,
            config.train.row_tokens,
            self.objective.shares_prefixes,
        )
        data, held_out, arch = self.data, self.held_out or self.data, self.model.arch
        shares_base = self.frozen is self.model and arch.lora is not None
        frozen = self.frozen.start if self.frozen else None
        return make_plan(
            memory.Models(arch, frozen, cached, shares_base, self.objective.exits(1)),
            wishes,
            self.devices,
            device_bytes or memory.device_bytes(self.devices[0]),
            self._sample,
            Shape(*map(max, data.largest, held_out.largest)),
            max(data.longest, held_out.longest),
            self.steps,
        )

    @functools.cached_property
    def _sample(self) -> list[list[Example]]:
        return self.sample(self.steps)

    def programs(self, plan: Plan) -> Programs:
        return Programs(plan, self.objective, self.optimizer)

    def open_weights(self) -> None:
        for source in self._models.values():
            source.open_weights()
        if self._carry == "carry" and not self.model.moments:
            raise UserError(
                f"optimizer.state=carry, but {self.config.model.path} has no optimizer state. Give "
                "model.path a run folder, or an OLMo checkpoint with optim.pt."
            )
        if self._carry == "auto" and not self.model.moments:
            log.warning(f"{self.config.model.path} has no optimizer state, so Adam starts afresh.")

    def _identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {"objective": type(self.objective).__name__.lower()}
        identity |= {k: v for k, v in settings.flatten(self.config) if k.startswith(_DECISIVE)}
        identity["the tokens of data.train"] = self.data.digest
        if terms := self.objective.terms:
            identity["data.terms"] = list(terms.values())
        if lora := self.model.arch.lora:
            identity |= {f"lora.{key}": str(value) for key, value in lora._asdict().items()}
        for name, source in self._models.items():
            identity[f"the weights at {name}.path"] = source.digest(self.cache_dir)
            identity[f"the {name}'s config"] = digest_of(source.arch.config_fields)
            if source.arch.nf4:
                identity[f"{name}.quantize"] = str(source.arch.nf4)
        return identity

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

    def _frozen_cache(self, done: int, last: int) -> tuple[FrozenCache | None, Backlog]:
        """The cache, if the run is to use one, and what it lacks for these updates."""
        if not self.frozen or self._frozen_mode == "inline":
            return None, []
        observation = self.objective.observation(self.frozen.arch.width, self.dtype)
        if not observation.sufficient:
            if self._frozen_mode == "cache":
                raise UserError("train.frozen=cache needs a distill.top_k below the vocabulary.")
            return None, []
        code = source_digest("model", "ops", "objectives")
        weights = self.frozen.digest(self.cache_dir), self.frozen.arch.config_fields
        key = digest_of([weights, self.dtype, observation, code])
        cache = FrozenCache(self.cache_dir / "frozen" / key, observation.record)
        held_out = self.held_out.evaluation_order() if self.held_out else []
        needs = itertools.chain(self.order[done:last], held_out)
        backlog = cache.backlog(needs, must_fit=self._frozen_mode == "auto")
        if backlog is None:
            log.info("cache_dir has too little room, so the frozen model runs in every update.")
            return None, []
        return cache, backlog

    def _load_fixed(self, plan: Plan, with_frozen: bool) -> Fixed:
        """A reference that has the trained model's base uses the same arrays."""
        rest = base(self.model.arch, self.model.loader(plan.mesh, self.dtype))
        if not (self.frozen and with_frozen):
            return Fixed(rest, None)
        shared = named_values(rest) if self.frozen is self.model else {}
        load = self.frozen.loader(plan.mesh, self.dtype)
        return Fixed(
            rest, Decoder(self.frozen.start, lambda w: shared[w] if w in shared else load(w))
        )

    def _first_state(self, programs: Programs, checkpoints: Checkpoints | None) -> State:
        if checkpoints and checkpoints.latest:
            return checkpoints.restore(programs.state)
        arch, place = self.model.arch, (programs.mesh, jnp.dtype("float32"))
        model = trained(arch, self.model.loader(*place))
        if self._carry == "fresh" or not self.model.moments:
            return programs.start(model, None)
        *stored, applied = self.model.moments()
        for moment in stored:
            tensors.check(moment, named_values(model), "The optimizer's state")
        first, second = (trained(arch, tensors.loader(m, None, *place)) for m in stored)
        return programs.start(model, (first, second, applied))

    def start(
        self, checkpoints: Checkpoints | None, last: int, report: Callable[[dict[str, Any]], None]
    ) -> tuple[Loop, State]:
        """Does all that precedes the updates from the newest checkpoint up to `last`."""
        done = checkpoints.latest if checkpoints else 0
        cache, backlog = self._frozen_cache(done, last)
        plan = self.plan(cached=cache is not None)
        log.info(f"{plan}\nCompiling and loading, for updates {done + 1} to {last}")
        programs = self.programs(plan)
        # Alone: cuDNN records a CUDA graph on first use, which another thread's work would break.
        check_attention(plan)

        runs_frozen = self.frozen is not None and (cache is None or bool(backlog))
        first_state = functools.partial(self._first_state, programs, checkpoints)
        with ThreadPoolExecutor(1) as pool:  # weights load while the programs compile
            loads = [pool.submit(self._load_fixed, plan, runs_frozen)]
            early = None if backlog else pool.submit(first_state)
            programs.compile(plan.shapes, observe=runs_frozen, evaluate=self.held_out is not None)
        fixed = loads.pop().result()

        if cache and fixed.frozen and backlog:
            programs.warm_up(None, fixed)
            began = time.perf_counter()
            cache.fill(backlog, programs, fixed.frozen, plan.shapes, self.config.train.batch_size)
            report({"step": done, "prepass_seconds": time.perf_counter() - began})
            fixed = fixed._replace(frozen=None)  # frees it, before the trained model arrives
        state = early.result() if early else first_state()
        programs.warm_up(state.model, fixed)
        loop = Loop(
            programs,
            plan,
            fixed,
            cache,
            self.data.names,
            self.order,
            self.config.seed,
            self.steps,
            self.held_out,
            self.config.train.eval_every,
            self.config.checkpoint.every,
            self.config.train.profile_step,
            self.run_dir / "profile",
        )
        return loop, state

    def _describe_model(self) -> None:
        """Stores all of the export but its weights, so that a checkpoint is a whole model."""
        tokenizer = self.tokenizer if hub.has_tokenizer(self.model.folder) else None
        with new_folder(self.run_dir / run_dir.MODEL_FILES) as draft:
            export.describe(draft, self.model, tokenizer, self.data.stops)

    def train(self) -> Path:
        """Returns the folder of the exported model."""
        config = self.config
        self.plan(cached=self._frozen_mode != "inline")  # fails before any weights are fetched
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
            self._describe_model()
            log.info("\n".join([settings.describe(config), *self.mixture_lines(self.steps)]))
            wandb = start_wandb(config.wandb, run_id, self.run_dir, config.to_dict())
            metrics = Metrics(self.run_dir / "metrics.jsonl", done, self.steps, wandb)
            with contextlib.closing(metrics), memory.explained():
                if done == self.steps:
                    log.info(f"All {done} updates are done already; exporting again.")
                else:
                    loop, state = self.start(checkpoints, self.steps, metrics.write)
                    loop.run(state, checkpoints, metrics)
            weights = checkpoints.tensors(self.steps, "model")
            description = self.run_dir / run_dir.MODEL_FILES
            export.export(self.run_dir / "export", description, weights, self.export_dtype)
        return self.run_dir / "export"
