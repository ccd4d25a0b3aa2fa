"""The weights that a run starts from: a base, perhaps in NF4, and perhaps an adapter on it."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxllm.errors import UserError
from jaxllm.files import digest_of, file_digest
from jaxllm.model import bnb, hub, lora, olmo, peft, tensors
from jaxllm.model.architecture import Architecture, Lora, read_architecture, resolve
from jaxllm.model.decoder import weights_of
from jaxllm.model.nf4 import Nf4
from jaxllm.model.overrides import overridden
from jaxllm.model.tensors import WHOLE, Coded, Index, Lazy, Tensors
from jaxllm.model.weights import Maker, Weight, random_values, random_weights

log = logging.getLogger(__name__)

_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


class Pretrained:
    """A Hugging Face checkpoint, or one of OLMo's trainer.

    The config is read at once. `attach`, `quantise`, `adapt` and `merge` then shape the model, in
    that order. Last, `open_weights` fetches and checks the weights, and sets `tensors`.
    """

    tensors: Tensors
    lasting = True  # its files will be there later, in a form that PEFT can load

    def __init__(self, path: str, setting: str, overrides: Mapping[str, Any] = {}) -> None:
        self._path, self._setting, self._overrides = path, setting, dict(overrides)
        self.folder = folder = hub.locate(path, setting)  # of the tokenizer
        self.address = str(folder.resolve()) if Path(path).expanduser().is_dir() else path
        self.generation_config = folder / "generation_config.json"
        if (folder / "config.yaml").exists() and not (folder / "config.json").exists():
            config = olmo.read_config(folder / "config.yaml")
        else:
            config = hub.read_json(folder / "config.json")
        self.config = overridden(config, overrides)
        self.arch = dataclasses.replace(read_architecture(self.config), nf4=bnb.declared(config))
        self.adapter: peft.Adapter | None = None
        self.moments: Callable[[], peft.Moments] | None = None
        if self.config["model_type"] == "olmo" and (folder / "optim.pt").exists():
            self.moments = functools.partial(olmo.read_adam, folder / "optim.pt", self.arch)
        self._seed = 0  # of new adapters
        self._asked_nf4 = self._merges = False

    def _change(self, **fields: Any) -> None:
        self.arch = dataclasses.replace(self.arch, **fields)

    def attach(self, adapter: peft.Adapter) -> None:
        """The base is quantised if it was when the adapter learned."""
        self._change(lora=adapter.lora)
        self.adapter, self.moments = adapter, adapter.moments
        owner = f"The adapter {adapter.name}"
        wanted = [weight for weight in weights_of(self.arch) if weight.in_adapter]
        try:
            others = tensors.check(adapter.tensors, wanted, "it")
        except UserError as error:
            raise UserError(f"{owner} is not one for {self._path}: {error}") from None
        if others or not wanted:
            held = others[0] if others else "nothing"
            raise UserError(f"{owner} holds {held}; only LoRA on {self._path}'s projections fits.")
        self.quantise(adapter.base.nf4)
        if hub.has_tokenizer(adapter.folder):
            self.folder = adapter.folder
        if (own := adapter.folder / self.generation_config.name).exists():
            self.generation_config = own

    def quantise(self, kind: Nf4 | None) -> None:
        """A model that is quantised already stays as it is."""
        if kind is None:
            return
        self._asked_nf4 = True
        self._change(nf4=self.arch.nf4 or kind)
        for name, shape in self.arch.matrices.items():
            if math.prod(shape) % kind.block or shape[1] % 2:
                raise UserError(
                    f"{self._setting}: NF4 blocks of {kind.block} do not fill {name}, which is "
                    f"{shape[0]} x {shape[1]}. Lower model.quantize_block, or do not quantise."
                )

    def adapt(self, wanted: Lora, seed: int) -> None:
        """Prepares for training adapters: the attached ones, or else new ones."""
        if not self.adapter:
            self.moments = None
        elif (given := self.adapter.lora)[:3] != wanted[:3]:
            raise UserError(
                f"To continue the adapter {self.adapter.name}, set lora.rank={given.rank}, "
                f"lora.alpha={given.alpha} and lora.targets={','.join(given.targets)}. To start "
                f"a new one on top of it, run `python -m jaxllm.export {self.adapter.name} --merge "
                "--out=FOLDER`, and train that with model.quantize='': NF4 would round the first "
                "adapter away."
            )
        self._seed = seed
        self._change(lora=wanted)

    def merge(self, original: bool = False) -> None:
        """Makes it a plain model, of the same function unless the `original` base is asked for."""
        if self.arch != self.arch.plain:
            self._merges, self.moments = True, None
            self._rounds_to = None if original or not self._asked_nf4 else self.arch.nf4
            self.arch = self.arch.plain

    def load_tokenizer(self) -> Any:
        own = (self.folder / "config.json").exists()
        return hub.load_tokenizer(self.folder, None if own else resolve(self.config))

    @property
    def generation(self) -> dict[str, Any]:
        """The contents of generation_config.json."""
        if self.generation_config.exists():
            return hub.read_json(self.generation_config)
        return {
            key: self.config.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")
        }

    @property
    def stops(self) -> list[int]:
        return [
            x for x in np.ravel(self.generation.get("eos_token_id", [])).tolist() if x is not None
        ]

    @property
    def context(self) -> int:
        """The most tokens that it was made for. Not every config counts RoPE's scaling in."""
        config = resolve(self.config)
        own, rope = config.max_position_embeddings, config.rope_parameters
        return max(
            own, int(rope.get("original_max_position_embeddings", own) * rope.get("factor", 1))
        )

    @property
    def start(self) -> Architecture:
        """Before any training. New adapters add nothing yet, so they are left out."""
        return self.arch if self.adapter else dataclasses.replace(self.arch, lora=None)

    def _find_tensors(self) -> Tensors:
        original = Path(self._path).expanduser() / "model.pt"
        olmos = self.config["model_type"] == "olmo" and not hub.weight_entry(original.parent)
        if olmos and original.exists():
            self._files = [original]
            return olmo.renamed(tensors.in_file(original), self.arch)
        named = self.config.get("transformers_weights")
        self._files = hub.weight_files(self._path, self._setting, named)
        stored = {name: x for file in self._files for name, x in tensors.in_file(file).items()}
        # The model without its head saves its tensors without the prefix.
        bare = re.compile(r"^(?=(embed_tokens|layers|norm)\.)")
        return bnb.gathered({bare.sub("model.", name): x for name, x in stored.items()}, self._path)

    def _open_base(self) -> Tensors:
        found = dict(self._find_tensors())
        if self.arch.tied and _OUTPUT in found:  # of two tied tensors, either may be the one saved
            found.setdefault(_EMBEDDING, found[_OUTPUT])
        embedding, output = (found.get(name) for name in (_EMBEDDING, _OUTPUT))
        both = self.arch.tied and embedding is not None and output is not None
        if both and not np.array_equal(embedding[WHOLE], output[WHOLE]):  # type: ignore[index]
            log.warning(f"{self._path} claims a tied head but has its own; it stays untied.")
            self._change(tied=False)  # as transformers does
        others = tensors.check(found, weights_of(self.arch.plain), self._path)
        if unused := [name for name in others if not name.endswith(("inv_freq", _OUTPUT))]:
            log.warning(f"{self._path}: the config has no use for {', '.join(unused[:3])}.")
        return {name: tensor for name, tensor in found.items() if name not in others}

    def open_weights(self) -> None:
        found = dict(self._open_base())
        self._fingerprint = peft.fingerprint(found)
        projections = [name for name in found if name.endswith("_proj.weight")]
        kinds = {x.kind if isinstance(x := found[name], Coded) else None for name in projections}
        if self.arch.nf4 and None in kinds and not self._asked_nf4:
            log.warning(f"{self._path} is not wholly quantised, so it is kept in 16 bits or more.")
            self._change(nf4=None)
        elif self.arch.nf4:
            self._change(nf4=min(filter(None, kinds), default=self.arch.nf4))
        if self.adapter:
            known = self.adapter.base.fingerprint
            if any(known.get(name, signs) != signs for name, signs in self._fingerprint.items()):
                raise UserError(
                    f"The adapter {self.adapter.name} was trained on another base model than the "
                    f"one at {self._path}; its own was at {self.adapter.base.path}."
                )
        if self._merges and (kind := self._rounds_to):
            kind = min(filter(None, kinds), default=kind)
            found |= {name: tensors.as_nf4(found[name], kind) for name in projections}
        found |= self.adapter.tensors if self.adapter else lora.fresh(self.arch, self._seed)
        merging = self._merges and self.adapter
        self.tensors = lora.merged(found, merging.lora.scale) if merging else found

    @property
    def base(self) -> peft.Base:
        """What an adapter on this model has to record."""
        return peft.Base(self.address, self._overrides, self.arch.nf4, self._fingerprint)

    def _base_digest(self, cache_dir: Path) -> str:
        return digest_of([file_digest(path, cache_dir) for path in self._files])

    def digest(self, cache_dir: Path) -> str:
        """Changes whenever the starting model's weights do."""
        adapter = self.adapter and [self.adapter.digest(cache_dir), self.adapter.lora[:3]]
        changes = [adapter, self._rounds_to if self._merges else self.arch.nf4]
        digest = self._base_digest(cache_dir)
        return digest_of([digest, changes]) if any(changes) else digest

    def loader(self, mesh: Mesh, dtype: jnp.dtype) -> Maker:
        return tensors.loader(self.tensors, self.arch.nf4, mesh, dtype)


class RandomWeights(Pretrained):
    """Another model's config and tokenizer, without its weights."""

    def __init__(self, path: str, setting: str, overrides: Mapping[str, Any], seed: int) -> None:
        super().__init__(path, setting, overrides)
        self._draw, self.moments = (seed, resolve(self.config).initializer_range), None

    def _open_base(self) -> Tensors:
        def draw(name: str, shape: tuple[int, ...], index: Index) -> Any:
            return random_values(name, shape, *self._draw)[index]

        return {
            name: Lazy("float32", shape, functools.partial(draw, name, shape))
            for weight in weights_of(self.arch.plain)
            for shape in [weight.shape[weight.stacked :]]
            for name in weight.tensor_names
        }

    def _base_digest(self, cache_dir: Path) -> str:
        return digest_of(["random", self._draw])

    def loader(self, mesh: Mesh, dtype: jnp.dtype) -> Maker:
        """Only NF4 goes tensor by tensor. The rest is drawn whole, on its devices."""
        given, drawn = super().loader(mesh, dtype), random_weights(mesh, dtype, *self._draw)

        def make(weight: Weight) -> Any:
            return (given if weight.part or weight.in_adapter else drawn)(weight)

        return make
