"""A finished model on a mesh of its own, for the commands that evaluate and generate."""

import argparse
import dataclasses
import logging
from pathlib import Path

import jax

from jaxllm.batch import Shape
from jaxllm.data.chat import RAW
from jaxllm.errors import UserError, choose
from jaxllm.evaluation.prompts import Prompter
from jaxllm.evaluation.site import Site
from jaxllm.model import hub
from jaxllm.model.decoder import Decoder, Execution, weights_of
from jaxllm.model.nf4 import Nf4
from jaxllm.ops.attention import Attention, choose_backend
from jaxllm.parallel import hardware, hosts, runtime
from jaxllm.parallel import mesh as meshes
from jaxllm.parallel.mesh import AXES, FSDP, PIPELINE, TENSOR, Sizes
from jaxllm.storage import Folder
from jaxllm.training.earlier_run import Run, find_run, open_model
from jaxllm.training.plan import check_attention
from jaxllm.training.request import elements
from jaxllm.training.sizing import USABLE

log = logging.getLogger(__name__)

_WEIGHTS_SHARE = 0.75  # of the memory; past it, the weights are split further if they can be
_OWN_FLAGS = {"model", "base", "template", "tasks", "data_dir", "prompts", "cache_dir", "details"}
_OWN_FLAGS |= {"coordinator", "process_id", "wait", "plugin"}  # all these may differ between hosts


def _in_run(path: str) -> tuple[str, Run | None, str]:
    """The path to open, the run that it lies in, if any, and a name for that part of the run."""
    if run := find_run(path):
        part = f"checkpoints/{run.step}"  # by its number, since the run may be going on
        other = run.best not in (0, run.step)
        log.info(f"{run.folder}/{part}" + f" (the best is checkpoints/{run.best})" * other)
        return f"{run.folder}/{part}", run, part
    folder = Path(path).expanduser().resolve()
    run = find_run(str(folder.parent)) if folder.name == "export" else None
    return path, run, f"the export of {run.best or run.step}" if run else ""


class Trained:
    """Takes the flags of `cli.add_model_flags`. Creating one reads the config and the tokenizer."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.cache = Folder(flags.cache_dir)
        runtime.cache_compilations(self.cache.address("xla"))
        path, self.run, self.part = _in_run(flags.model)
        base, adapter = (flags.base, path) if flags.base else (path, "")
        self.source = open_model(base, "--model", adapter_path=adapter)
        if flags.quantize:
            self.source.quantise(choose("--quantize", flags.quantize, {"nf4": Nf4()}))
        tokenizer = self.source.load_tokenizer()
        if flags.template not in ("", RAW):
            tokenizer.chat_template = hub.read_template(flags.template, "--template")
        template = flags.template or (self.run and self.run.config["data"]["template"])
        self.prompter = Prompter(self.source, tokenizer, template == RAW)
        self._hardware = hardware.of(jax.local_devices()[0])
        self._dtype = runtime.compute_type("--dtype", flags.dtype, self._hardware.platform)
        self._asked = {axis: getattr(flags, f"mesh.{axis}") for axis in AXES}
        kernel = self._hardware, self._dtype, [self.source.arch.head_size]
        self._backend = choose_backend("--attention", flags.attention, *kernel)
        self._flags, layers = flags, self.source.arch.layers
        self.layers = flags.layers or layers
        for name, value in (("--layers", self.layers), ("--mesh.pipeline", self._asked[PIPELINE])):
            if value > layers:
                raise UserError(f"{name}={value} is more than the model's {layers} layers.")
        self._meshes = self._candidates()

    def _candidates(self) -> list[Sizes]:
        """The least split first. FSDP comes last, since decoding would gather for every token."""
        count, dimensions = jax.device_count(), self.source.arch.split_dimensions("model")
        options = meshes.candidates(count, self._asked, dimensions)
        for tensor in () if self._asked[TENSOR] else (2, 4, 8):
            try:
                options += meshes.candidates(count, self._asked | {TENSOR: tensor}, dimensions)
            except UserError:
                break
        return sorted(options, key=lambda mesh: (mesh[FSDP], mesh[TENSOR]))

    def _bytes(self, mesh: Sizes) -> float:
        weights = weights_of(dataclasses.replace(self.source.arch, stages=mesh[PIPELINE]))
        return sum(elements(w, mesh) * w.stored_as(self._dtype).itemsize for w in weights)

    def load(self) -> tuple[Site, Decoder]:
        memory = USABLE * min(hosts.exchange(self._hardware.memory))
        roomy = (mesh for mesh in self._meshes if self._bytes(mesh) <= _WEIGHTS_SHARE * memory)
        sizes = next(roomy, min(self._meshes, key=self._bytes))
        if (need := self._bytes(sizes)) > memory:
            raise UserError(
                f"The weights need {need / 2**30:.0f} GiB on each device, which has "
                f"{memory / 2**30:.0f}. Use more devices, --dtype=bfloat16 or --quantize=nf4."
            )
        with hosts.together():
            self.source.open_weights()
        if jax.process_count() > 1:
            chosen = {key: x for key, x in vars(self._flags).items() if key not in _OWN_FLAGS}
            hosts.require_same(chosen | {"the weights": self.source.digest(self.cache.local)})
        arch = dataclasses.replace(self.source.arch, stages=sizes[PIPELINE])
        platform = runtime.PLATFORMS[self._hardware.platform]
        kernel = Attention(self._backend, platform.attention_block, 0)
        how = Execution(self._dtype, kernel, "none", platform.head_chunk)
        if self._backend != "xla":
            check_attention(how, [arch], sizes, Shape(0, 1, 0, 0))
        mesh = meshes.make_mesh(jax.devices(), sizes)
        site = Site.within(memory - need, mesh, how, arch, self.layers)
        log.info(f"{meshes.described(mesh)}; {self._dtype.name}; {self.layers} layers")
        return site, Decoder(arch, self.source.loader(mesh, self._dtype))
