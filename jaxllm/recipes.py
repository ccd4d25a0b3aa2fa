"""Finds a recipe, and runs its file. A user's own config file starts from one with `load`."""

import runpy
import traceback
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxllm.errors import UserError

_PACKAGE = Path(__file__).parent
_FOLDERS = (_PACKAGE / "configs", _PACKAGE.parent / "configs")  # installed; in a checkout


def bundled() -> dict[str, Path]:
    folder = next(filter(Path.is_dir, _FOLDERS))
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def run_file(path: Path, function: str = "", *arguments: str) -> Any:
    """Runs a Python file of the user's own, and then any function that it must define."""
    try:
        names = runpy.run_path(str(path))
        if function and function not in names:
            raise UserError(f"{path} defines no {function}().")
        return names[function](*arguments) if function else None
    except UserError:
        raise
    except Exception as error:
        lines = [
            f":{x.lineno}"
            for x in traceback.extract_tb(error.__traceback__)
            if x.filename == str(path)
        ]
        raise UserError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from None


def load(name: str) -> ConfigDict:
    """`name` is a file or a bundled recipe, with an optional `:preset`. A new key is an error."""
    source, _, preset = (name, "", "") if Path(name).is_file() else name.partition(":")
    path = Path(source).expanduser()
    if not path.is_file():
        if source not in bundled():
            raise UserError(f"--config: no file {source}. Recipes: {', '.join(bundled())}.")
        path = bundled()[source]
    if path.suffix in (".yaml", ".yml", ".json"):
        raise UserError(f"--config: {source} must be a Python file that defines get_config().")
    config = run_file(path, "get_config", *filter(None, [preset]))
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path}: get_config() must return the config.")
    return config.lock()
