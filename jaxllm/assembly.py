"""Puts a config's parts together on the devices: the plan, the programs, the weights, the loop."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxllm.batch import Shape
from jaxllm.data.chat import RAW
from jaxllm.data.packing import Example
from jaxllm.errors import LostHost, Unavailable, UserError
from jaxllm.evaluation import suite
from jaxllm.evaluation.catalogue import Wanted
from jaxllm.evaluation.prompts import Prompter
from jaxllm.evaluation.tasks import Task
from jaxllm.files import digest_of, source_digest
from jaxllm.identity import baseline_key
from jaxllm.inputs import Inputs
from jaxllm.model import hub, tensors
from jaxllm.parallel import hardware, hosts, runtime
from jaxllm.storage import Folder
from jaxllm.training import evaluations, sizing, startup
from jaxllm.training.checkpoints import Checkpoint
from jaxllm.training.frozen import Backlog, FrozenCache
from jaxllm.training.loop import Loop
from jaxllm.training.optimizer import Optimizer, State
from jaxllm.training.plan import Plan, make_plan
from jaxllm.training.request import Work
from jaxllm.training.step import Programs

log = logging.getLogger(__name__)


class Assembly(Inputs):
    """It writes to the caches, and not to the run folder."""

    def __init__(self, config: ConfigDict, devices: Sequence[jax.Device] = ()) -> None:
        runtime.cache_compilations(Folder(config.cache_dir).address("xla"))
        options = {key: x for key, x in config.optimizer.items() if key not in ("state", "offload")}
        self.optimizer, self._carry = Optimizer(**options), config.optimizer.state
        super().__init__(config)
        self.run_dir = Folder(config.run_dir)
        self.devices = devices or jax.devices()
        self.hardware = hardware.of(jax.local_devices()[0])
        self._wanted = Wanted(*(config.evaluation[name] for name in Wanted._fields))
        self._wanted.addresses()  # an unknown task is refused before any data is prepared
        if config.evaluation.layers > (layers := self.model.arch.layers):
            raise UserError(f"evaluation.layers is more than the model's {layers}.")
        self.tasks: dict[str, Task] = {}
        self._planned: Plan | None = None

    @functools.cached_property
    def _sample(self) -> list[list[Example]]:
        return self.sample(self.steps)

    @property
    def _largest(self) -> Shape:
        return Shape(*map(max, self.data.largest, (self.held_out or self.data).largest))

    @functools.cached_property
    def _work(self) -> Work:
        sizes = ((sum(e.length for e in x), sum(e.targets for e in x)) for x in self._sample)
        longest = max(self.data.longest, (self.held_out or self.data).longest)
        return Work(*max(sizes), self._largest.tokens, longest)

    def plan(self, inline: bool = False) -> Plan:
        """`inline` keeps the frozen model in memory, whatever the settings allow."""
        request = self.request(self.hardware, len(self.devices), self._work)
        if inline and request.models.cached:
            request = request._replace(
                models=request.models._replace(cached=False, cacheable=False)
            )
        if not (self._planned and self._planned.request == request):
            self._planned = make_plan(
                request, self.devices, self._sample, self._largest, self.steps
            )
        return self._planned

    def programs(self, plan: Plan) -> Programs:
        return Programs(plan, self.objective, self.optimizer)

    def open_weights(self) -> None:
        for source in self.models.values():
            source.open_weights()
        if self._carry == "carry" and not self.model.moments:
            raise UserError(
                f"optimizer.state=carry, but {self.config.model.path} has no optimizer state. Give "
                "model.path a run folder, or an OLMo checkpoint with optim.pt."
            )
        if self._carry == "auto" and not self.model.moments:
            log.warning(f"{self.config.model.path} has no optimizer state, so Adam starts afresh.")

    def _load_tasks(self) -> None:
        @functools.cache
        def prompter() -> Prompter:
            if not hub.has_tokenizer(self.model.folder):
                raise Unavailable(f"{self.config.model.path} has no tokenizer.")
            return Prompter(self.model, self.tokenizer, self.config.data.template == RAW)

        own = self.config.evaluation
        samples = own.prompts, own.samples, self.held_out
        self.tasks = evaluations.load_tasks(self._wanted, *samples, prompter, self.cache.local)

    def _frozen_cache(self, done: int, last: int) -> tuple[FrozenCache | None, Backlog]:
        """The cache, if the run is to use one, and what it lacks for these updates."""
        request = self.plan().request
        if not (self.frozen and request.models.cached):
            return None, []
        dtype, insist = request.wishes.dtype, self.frozen_mode == "cache"
        observation = self.objective.observation(self.frozen.arch.width, dtype)
        weights = self.frozen.digest(self.cache.local), self.frozen.arch.config_fields
        code = source_digest("model", "ops", "objectives")
        cache = FrozenCache(
            self.cache, digest_of([weights, dtype, observation, code]), observation.record
        )

        def needs(last: int) -> Iterator[Example]:
            held_out = self.held_out.evaluation_order() if self.held_out else []
            return itertools.chain.from_iterable(itertools.chain(self.order[done:last], held_out))

        if not cache.is_shared():
            if insist:
                raise UserError("train.frozen=cache needs a cache_dir that all hosts share.")
            log.info("The hosts do not share cache_dir, so the frozen model runs in every update.")
        elif (backlog := cache.backlog(lambda: needs(self.steps), not insist)) is not None:
            # A job that stops early, as a dry run does, still decides as the whole run would.
            if last < self.steps:
                backlog = cache.backlog(lambda: needs(last), must_fit=False) or []
            return cache, backlog
        else:
            log.info("cache_dir has too little room, so the frozen model runs in every update.")
        return None, []

    def _first_state(self, programs: Programs, done: int) -> State:
        place = programs.mesh, startup.FLOAT32
        if done:
            saved = Checkpoint(self.run_dir.address("checkpoints"), done)
            loader = tensors.loader(saved.tensors(), None, *place)
            return startup.load_state(programs, loader, saved.moments())
        moments = self.model.moments if self._carry != "fresh" else None
        return startup.load_state(programs, self.model.loader(*place), moments and moments())  # type: ignore[arg-type]

    def start(
        self, done: int, last: int, report: Callable[[dict[str, Any]], None]
    ) -> tuple[Loop, State]:
        """Does all that precedes the updates from the checkpoint of update `done` up to `last`."""
        config = self.config
        cache, backlog = self._frozen_cache(done, last)
        plan = self.plan(inline=cache is None)
        log.info(f"{plan}\nCompiling and loading, for updates {done + 1} to {last}")
        programs, prepass = self.programs(plan), None
        if cache and backlog:
            prepass = functools.partial(cache.fill, backlog, programs, config.train.batch_size)
        frozen = self.frozen if prepass or not cache else None
        first_state = functools.partial(self._first_state, programs, done)
        fixed, state, seconds = startup.start(
            programs, self.model, frozen, first_state, self.held_out is not None, prepass
        )
        if sizing.fits(*plan[:2], share=0.4):
            runtime.keep_scratch()  # after loading, whose buffers should go back
        if prepass:
            report({"step": done, "prepass_seconds": seconds})
        loop = Loop(
            programs,
            fixed,
            cache,
            self.data.names,
            self.order,
            config.seed,
            self.steps,
            last,
            self.held_out,
            suite.Suite(plan.site(config.evaluation.layers), self.tasks, config.evaluation.oracle),
            self.cache.local / "baselines" / baseline_key(self, self.tasks, str(plan)),
            config.train.eval_every,
            config.checkpoint.every,
            config.train.profile_step,
            self.run_dir.local / "profile",
        )
        return loop, state

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns running out of device memory into advice, and a lost host into a message."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            reason = str(error)[:200]
            if "RESOURCE_EXHAUSTED" in str(error) and self._planned:
                advice = sizing.after_running_out(*self._planned[:2])
                raise UserError(f"The device ran out of memory. ({reason})\n{advice}") from None
            if hosts.is_loss_of_host(error):
                raise LostHost(f"Lost another host. The same command resumes. ({reason})") from None
            raise
