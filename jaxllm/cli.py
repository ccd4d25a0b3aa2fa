"""What the commands share: recipes and their flags, logging, and errors without tracebacks."""

import argparse
import contextlib
import difflib
import gc
import importlib.metadata
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxllm import recipes, settings
from jaxllm.errors import LostHost, UserError, without_secrets
from jaxllm.setting_table import MESH, SETTINGS

_TRUTH = {"true": True, "1": True, "false": False, "0": False}
# We use private parts of JAX, which any release may change. pyproject.toml allows no others.
TESTED_JAX = ("0.11.2", "0.12.1")


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return _TRUTH[text.lower()]


def parse(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> tuple[ConfigDict, argparse.Namespace]:
    """Adds --config, and a flag for each of that recipe's settings, to a command's own flags."""
    recipe = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    recipe.add_argument("--config")
    name = recipe.parse_known_args(argv)[0].config
    config = recipes.load(name) if name else ConfigDict()
    known = dict(settings.flatten(config))

    parser.allow_abbrev = False
    parser.usage = "%(prog)s --config=RECIPE [--config.KEY=VALUE ...]"
    parser.add_argument(
        "--config", required=True, metavar="RECIPE", help="such as configs/distill.py[:PRESET]"
    )
    for key, value in known.items():
        if type(value) not in (bool, int, float, str):
            raise UserError(f"{name}: {key} is {value!r}; give it text, a number or a truth value.")
        truth: dict[str, Any] = {"type": _truth, "nargs": "?", "const": True}
        kind = truth if type(value) is bool else {"type": type(value)}
        meaning = f"{SETTINGS[key].meaning} " if key in SETTINGS else ""
        shown = without_secrets(f"{meaning}[{value!r}]").replace("%", "%%")
        parser.add_argument(f"--config.{key}", default=value, metavar="", help=shown, **kind)
    flags, unknown = parser.parse_known_args(argv)
    if unknown:
        key = unknown[0].partition("=")[0].removeprefix("--config.")
        guesses = difflib.get_close_matches(key.lstrip("-"), known, n=1)
        hint = f"Did you mean --config.{guesses[0]}?" if guesses else "--help lists the settings."
        raise UserError(f"Unknown setting {key}. {hint}")

    config.update_from_flattened_dict({key: getattr(flags, f"config.{key}") for key in known})
    sample = str(settings.SAMPLES)
    if config.data.eval.startswith(sample) and not config.data.train.startswith(sample):
        config.data.eval = ""  # the sample's held-out part says nothing about other data
    settings.validate(config)
    return config, flags


def count(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**32):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 0 to 2**32 - 1")
    return int(text)


def add_host_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts, without a scheduler").add_argument
    add("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    add("--num_processes", type=int, metavar="N")
    add("--process_id", type=int, metavar="I")
    add("--wait", type=int, default=300, metavar="SECONDS", help="for all hosts to turn up")


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    def run(path: str) -> str:
        recipes.run_file(Path(path).expanduser())
        return path

    parser.add_argument(
        "--plugin", type=run, metavar="FILE", help="Python that adds a model family"
    )


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """For the commands that run a finished model."""
    add = parser.add_argument_group("the model").add_argument
    add("--model", required=True, metavar="PATH", help="a hub name, an export, an adapter or a run")
    add("--base", default="", metavar="PATH", help="the adapter's base model, if it has moved")
    add("--layers", type=count, default=0, metavar="N", help="exit after the first N layers")
    add("--template", default="", help="a Jinja file, another model, or none")
    add("--dtype", default="auto", help="by default bfloat16, or on a CPU float32")
    add("--quantize", default="", help="nf4; a QLoRA run of jaxllm's needs no flag")
    add("--attention", default="auto", help="xla turns cuDNN or splash off")
    add("--cache_dir", default=SETTINGS["cache_dir"].default, metavar="DIR")
    for key in MESH:
        add(f"--{key}", type=count, default=0, metavar="N")
    add_plugin_flag(parser)
    add_host_flags(parser)


def connect(flags: argparse.Namespace) -> None:
    """Imports JAX, which is slow, so check the flags first."""
    from jaxllm.parallel import hosts, runtime

    runtime.reserve_memory()
    hosts.connect(flags.coordinator, flags.num_processes, flags.process_id, flags.wait)


class _BesideBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(without_secrets(self.format(record)), file=sys.stderr)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Looking for garbage among the libraries' objects would add a third to the time."""
    first = "jax" not in sys.modules  # later, it would freeze a caller's garbage too
    gc.disable()
    try:
        yield
    finally:
        if first:
            gc.freeze()
        gc.enable()


def _require_tested_jax() -> None:
    found = importlib.metadata.version("jax")
    if found not in (*TESTED_JAX, os.environ.get("JAXLLM_TRUST_JAX")):
        raise UserError(
            f"jaxllm is tested with JAX {' and '.join(TESTED_JAX)}, and this is {found}. Run `pip "
            f"install jax=={TESTED_JAX[0]}`, or set JAXLLM_TRUST_JAX={found} to try this one."
        )


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Sends progress to standard error, and turns a user's mistake into a short message."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would ask for PyTorch
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs what it goes on to raise
    log = logging.getLogger("jaxllm")
    log.handlers, log.propagate = [_BesideBar()], False
    log.setLevel(logging.INFO)
    try:
        _require_tested_jax()
        yield
    except LostHost as error:
        with contextlib.suppress(OSError):  # the log may be on the disk that is full
            print(without_secrets(f"error: {error}"), file=sys.stderr, flush=True)
        os._exit(1)
    except (UserError, OSError) as error:
        sys.exit(without_secrets(f"error: {error}"))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
