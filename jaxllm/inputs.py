"""The models, the objective and the data that a config names. None of it touches a device."""

import contextlib
import functools
import json
import logging
from typing import Any

import grain
from ml_collections import ConfigDict

from jaxllm.data import mixture_file
from jaxllm.data.chat import RAW
from jaxllm.data.encoder import Rules
from jaxllm.data.formats import Patterns
from jaxllm.data.mixture import Mixture, Part
from jaxllm.data.mixture_file import Entry
from jaxllm.data.packing import Example
from jaxllm.data.prepare import Preparer
from jaxllm.errors import UserError
from jaxllm.model import hub, lora
from jaxllm.model.nf4 import Nf4
from jaxllm.model.pretrained import Pretrained
from jaxllm.objectives.base import Objective
from jaxllm.objectives.known import OBJECTIVES
from jaxllm.objectives.sft import Sft
from jaxllm.parallel.hardware import Hardware
from jaxllm.parallel.runtime import compute_type
from jaxllm.storage import Folder
from jaxllm.training.earlier_run import open_model
from jaxllm.training.request import Models, Request, Wishes, Work

log = logging.getLogger(__name__)

_SAMPLED_UPDATES, _SAMPLED_EXAMPLES = 256, 16384  # at most


def _overrides(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(overrides := json.loads(text or "{}"), dict):
            return overrides
    raise UserError("""model.overrides must be a JSON object, such as '{"rope_theta": 1e6}'.""")


def _nf4(config: ConfigDict, role: str) -> Nf4 | None:
    return Nf4(config.model.quantize_block) if config[role].quantize else None


def _trained_model(config: ConfigDict, pairs: bool) -> Pretrained:
    own = config.model
    seed = config.seed if own.init == "random" else None
    model = open_model(own.path, "model.path", _overrides(own.overrides), own.adapter, seed)
    model.quantise(_nf4(config, "model"))
    if wanted := lora.from_settings(model.arch, **config.lora):
        if wanted.dropout and pairs:
            log.info("DPO ignores lora.dropout: noise in the policy alone would pass for a reward.")
            wanted = wanted._replace(dropout=0.0)
        model.adapt(wanted, config.seed)
    elif model.arch != model.arch.plain:
        log.info(
            "lora.rank is 0, so the model is made plain (decoded, merged) and trained in full."
        )
        model.merge()
    return model


class Inputs:
    """Creating one reads the models' configs. The data is prepared on demand."""

    def __init__(self, config: ConfigDict) -> None:
        self.config = config
        self.cache = Folder(config.cache_dir)
        self.frozen_mode = config.train.get("frozen", "inline")
        section = next((name for name in OBJECTIVES if name in config), "")
        kind = OBJECTIVES.get(section, Sft)
        if config.model.fp8 and kind.pairs:
            raise UserError(
                "model.fp8 does not apply to DPO: its rounding would pass for a reward."
            )
        self.model = _trained_model(config, kind.pairs)
        self.frozen: Pretrained | None = None
        if "teacher" in config:
            self.frozen = open_model(config.teacher.path, "teacher.path")
            self.frozen.quantise(_nf4(config, "teacher"))
        archs = [source.arch for source in self.models.values()]
        terms = mixture_file.loss_terms(config.data.terms)
        self.objective: Objective = kind.build(archs, **config.get(section, {}), terms=terms)
        if self.objective.needs_reference:
            self.frozen = self.model
        vocabulary = min(arch.vocabulary for arch in archs)
        self._preparer = Preparer(lambda: self.tokenizer, vocabulary, self.cache)

    @property
    def models(self) -> dict[str, Pretrained]:
        """By the section that names each."""
        teacher = {"teacher": self.frozen} if self.frozen and self.frozen is not self.model else {}
        return {"model": self.model} | teacher

    @property
    def most_work(self) -> Work:
        """With every sequence at the length limit, and all of it targets. It needs no data."""
        length, sides = self.config.data.max_length, 2 if self.objective.pairs else 1
        tokens = self.config.train.batch_size * max(1, len(self.objective.terms)) * sides * length
        return Work(tokens, tokens, sides * length, length)

    def request(self, hardware: Hardware, devices: int, work: Work) -> Request:
        """It counts on the frozen model's cache wherever the settings allow one."""
        config, arch = self.config, self.model.arch
        dtype = compute_type("model.dtype", config.model.dtype, hardware.platform)
        frozen = self.frozen.start if self.frozen else None
        cacheable = bool(frozen and self.objective.observation(frozen.width, dtype).sufficient)
        if frozen and self.frozen_mode == "cache" and not cacheable:
            raise UserError("train.frozen=cache needs a distill.top_k below the vocabulary.")
        cached = cacheable and self.frozen_mode != "inline"
        wishes = Wishes(
            config.mesh.to_dict(),
            dtype,
            config.model.attention,
            config.model.recompute,
            config.train.row_tokens,
            config.model.offload,
            config.optimizer.offload,
            self.objective.shares_prefixes,
            config.model.fp8,
        )
        exits = self.objective.exits(1), self.objective.exits(None if config.data.eval else 1)
        models = Models(arch, frozen, cached, cacheable, self.frozen is self.model, *exits)
        return Request(models, wishes, work, hardware, devices)

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.model.load_tokenizer()
        if self.frozen and self.frozen is not self.model:
            hub.require_same_tokens(tokenizer, self.frozen.load_tokenizer())
        if self.config.data.template not in ("", RAW):
            tokenizer.chat_template = hub.read_template(self.config.data.template, "data.template")
        return tokenizer

    def _entries(self, split: str, mask: str) -> dict[str, Entry]:
        data = self.config.data
        patterns = data.prompt, data.response, data.get("rejected", "")
        rules = data.filter, data.transform, data.template, data.join
        entry = Entry(data[split], mask, *patterns, *rules)
        return mixture_file.entries(entry, f"data.{split}")

    def _part(self, name: str, entry: Entry, setting: str) -> Part:
        config = self.config
        rules = Rules(
            config.data.max_length,
            Patterns(entry.prompt, entry.response, entry.rejected),
            entry.filter,
            raw=entry.template == RAW,
            on_prompt=self.objective.learns_prompts,
            pairs=self.objective.pairs,
            join=entry.join and not entry.part,
            part=entry.part,
            transform=entry.transform,
        )
        corpus = self._preparer.prepare(entry.path, entry.label_mask, rules, setting, name)
        return Part(corpus, name, entry.weight)

    @functools.cached_property
    def data(self) -> Mixture:
        sources, terms = self._entries("train", self.config.data.label_mask), self.objective.terms
        mixture_file.check_terms(terms, sources)
        parts = [self._part(name, sources[name], "data.train") for name in terms or sources]
        return Mixture(parts, bool(terms))

    @functools.cached_property
    def held_out(self) -> Mixture | None:
        if not self.config.data.eval:
            return None
        entries = self._entries("eval", self.config.data.eval_mask)
        return Mixture([self._part(name, entry, "data.eval") for name, entry in entries.items()])

    @property
    def steps(self) -> int:
        train = self.config.train
        steps = train.steps or train.epochs * (len(self.data) // train.batch_size)
        if not steps:
            raise UserError(
                f"data.train has {len(self.data)} usable examples, fewer than train.batch_size="
                f"{train.batch_size}. Lower the batch size, or set train.steps to repeat the data."
            )
        return steps

    @functools.cached_property
    def order(self) -> grain.MapDataset:
        config = self.config
        return self.data.training_order(config.train.batch_size, config.seed, config.data.shuffle)

    def mixture_lines(self, steps: int) -> list[str]:
        """What a run of this length takes from each named source."""
        size = self.config.train.batch_size
        return [
            f"{part.name}: {share * size:.4g} examples an update ({share:.1%}), "
            f"{share * size * steps / len(part.corpus):.3g} passes in {steps:,} updates"
            for part, share in zip(self.data.parts, self.data.shares, strict=True)
            if part.name
        ]

    def sample(self, steps: int) -> list[list[Example]]:
        """Updates spread evenly over a run of this length."""
        count = min(steps, _SAMPLED_UPDATES, 1 + _SAMPLED_EXAMPLES // self.config.train.batch_size)
        return [self.order[n * steps // count] for n in range(count)]
