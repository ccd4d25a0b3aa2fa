"""Writes a checkpoint as a model, an adapter or a merged model, and checks what it wrote."""

import argparse
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jaxllm import cli
from jaxllm.errors import UserError, choose

log = logging.getLogger("jaxllm.export")


def _export(flags: argparse.Namespace) -> None:
    from jaxllm.model import export, hub, probe
    from jaxllm.model.nf4 import Nf4
    from jaxllm.model.pretrained import Pretrained
    from jaxllm.training.earlier_run import find_run, open_model

    def opened(path: str, merge: bool = False) -> Pretrained:
        base, adapter = (flags.base, path) if flags.base else (path, "")
        model = open_model(base, "The checkpoint", adapter_path=adapter)
        if merge and not model.adapter:
            raise UserError(f"{path} has no adapter to merge.")
        model.quantise(Nf4() if flags.nf4 and model.adapter else None)
        if merge or not model.adapter:
            model.merge(original=merge and flags.original)
        model.open_weights()
        return model

    dtype = choose("--dtype", flags.dtype, export.DTYPES)
    out, run = flags.out and flags.out.expanduser(), find_run(flags.checkpoint)
    if not out:
        if not run or run.folder.remote:
            raise UserError(f"{flags.checkpoint} is no local run, so name a place with --out.")
        kinds = ["merged"] * flags.merge + ["original"] * flags.original
        kinds += [flags.dtype] * (flags.dtype != "float32")
        out = run.folder.local / "exports" / "-".join([str(run.step), *kinds])
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is in use. Remove it, or give --out another folder.")

    trained = opened(flags.checkpoint)
    source = opened(flags.checkpoint, flags.merge) if flags.merge else trained
    tokenizer = source.load_tokenizer() if hub.has_tokenizer(source.folder) else None
    if trained.adapter and not trained.adapter.base.fingerprint and not trained.arch.nf4:
        log.warning("This takes the adapter's base as unquantised. For a QLoRA adapter, add --nf4.")
    expected = probe.logits(trained)

    def check(draft: Path) -> None:
        flags.base = flags.base if source.arch.lora else ""
        exact = flags.dtype == "float32" and not flags.original
        print(probe.compare(expected, opened(str(draft)), exact))

    with tempfile.TemporaryDirectory() as scratch:
        description = Path(scratch, "files")  # the export gets its permissions
        description.mkdir()
        export.describe(description, source, tokenizer, ())
        weights = source.adapter.tensors if source.adapter and source.arch.lora else source.tensors
        export.export(out.resolve(), description, weights, dtype, check)
    print(out)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("jaxllm.export", description=__doc__)
    add = parser.add_argument
    add("checkpoint", metavar="RUN_DIR", help="or RUN_DIR/checkpoints/N, an adapter or a model")
    add("--out", type=Path, help="a new folder; by default one in RUN_DIR/exports")
    add("--dtype", default="float32", help="or bfloat16, float16")
    add("--merge", action="store_true", help="add the adapter to the base as training saw it")
    add("--original", action="store_true", help="merge into the unquantised base instead")
    add("--nf4", action="store_true", help="another trainer's adapter learned on an NF4 base")
    add("--base", default="", help="the adapter's base model, if it has moved")
    cli.add_plugin_flag(parser)
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # a GPU may be busy with the run itself
    with cli.command():
        flags = parser.parse_args(argv)
        flags.merge |= flags.original
        _export(flags)


if __name__ == "__main__":
    main()
