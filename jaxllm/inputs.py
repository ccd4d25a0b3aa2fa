"""The models, the objective and the data that a config names. None of it touches a device."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

import grain
from ml_collections import ConfigDict

from jaxllm.data.chat import RAW
from jaxllm.data.corpus import Corpus
from jaxllm.data.encoder import Rules
from jaxllm.data.formats import Patterns
from jaxllm.data.loader import training_order
from jaxllm.data.packing import Example
from jaxllm.data.prepare import prepare
from jaxllm.errors import UserError, choose
from jaxllm.model import hub
from jaxllm.model.pretrained import Pretrained, RandomWeights
from jaxllm.objectives.base import Objective
from jaxllm.objectives.distill import Distill
from jaxllm.objectives.dpo import Dpo
from jaxllm.objectives.sft import Sft
from jaxllm.training.earlier_run import EarlierRun, find_run

_SAMPLED_UPDATES, _SAMPLED_EXAMPLES = 256, 16384  # at most


def _overrides(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(overrides := json.loads(text or "{}"), dict):
            return overrides
    raise UserError("""model.overrides must be a JSON object, such as '{"rope_theta": 1e6}'.""")


def _open(path: str, setting: str, overrides: dict[str, Any]) -> Pretrained:
    run = find_run(path)
    return (
        EarlierRun(run, path, setting, overrides) if run else Pretrained(path, setting, overrides)
    )


class Inputs:
    """Creating one reads the models' configs. The data is prepared on demand."""

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.cache_dir = Path(config.cache_dir).expanduser()
        self.model = _open(config.model.path, "model.path", _overrides(config.model.overrides))
        if choose("model.init", config.model.init, {"pretrained": False, "random": True}):
            self.model = RandomWeights(self.model, config.seed)
        self.vocabulary = self.model.arch.vocabulary

        # A recipe picks its objective by having that objective's section.
        self.objective: Objective = Sft()
        self.frozen: Pretrained | None = None
        if "distill" in config:
            self.frozen = _open(config.teacher.path, "teacher.path", {})
            self.vocabulary = min(self.vocabulary, self.frozen.arch.vocabulary)
            options = {key: value for key, value in config.distill.items() if key != "on_prompt"}
            self.objective = Distill(self.vocabulary, **options)
        elif "dpo" in config:
            options = dict(config.dpo)
            self.objective = Dpo(options.pop("loss"), **options)
            self.frozen = self.model if self.objective.needs_reference else None

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = hub.load_tokenizer(self.model.folder)
        if self.frozen and self.frozen is not self.model:
            hub.require_same_tokens(tokenizer, hub.load_tokenizer(self.frozen.folder))
        if self.config.data.template not in ("", RAW):
            tokenizer.chat_template = hub.read_template(self.config.data.template)
        return tokenizer

    def _prepare(self, part: str, mask: str) -> Corpus:
        data = self.config.data
        rules = Rules(
            data.max_length,
            Patterns(data.prompt, data.response, data.get("rejected", "")),
            data.filter,
            raw=data.template == RAW,
            on_prompt="distill" in self.config and self.config.distill.on_prompt,
            pairs="dpo" in self.config,
        )
        tokenizer = lambda: self.tokenizer  # noqa: E731 (token files need none)
        return prepare(
            data[part], mask, f"data.{part}", tokenizer, rules, self.vocabulary, self.cache_dir
        )

    @functools.cached_property
    def corpus(self) -> Corpus:
        return self._prepare("train", self.config.data.label_mask)

    @functools.cached_property
    def held_out(self) -> Corpus | None:
        return self._prepare("eval", self.config.data.eval_mask) if self.config.data.eval else None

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

    @functools.cached_property
    def order(self) -> grain.MapDataset:
        config = self.config
        return training_order(
            self.corpus, config.train.batch_size, config.seed, config.data.shuffle
        )

    def sample(self, steps: int) -> list[list[Example]]:
        """Updates spread evenly over a run of this length."""
        count = min(steps, _SAMPLED_UPDATES, 1 + _SAMPLED_EXAMPLES // self.config.train.batch_size)
        return [self.order[n * steps // count] for n in range(count)]
