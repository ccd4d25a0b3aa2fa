"""Finds a Hugging Face model, in a folder or on the hub, and reads its config and tokenizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm
from transformers import AutoTokenizer

from jaxllm.errors import UserError
from jaxllm.files import refuse_pointer

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_base.json")
OLD_ADAPTER = "adapter_model.bin"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILES,
    *ADAPTER_FILES,
    OLD_ADAPTER,
)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
_PICKLED_FILES = ("pytorch_model*.bin", "pytorch_model.bin.index.json")
_ENTRIES = (  # in transformers' order of preference
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


class _Bar(tqdm):
    """Silent when everything is downloaded already."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2, "leave": False})
        self._instances.discard(self)  # the client closes some late, which would shift our bars

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return self.format_dict["elapsed"] >= self.delay and super().display(*args, **kwargs)


def split_revision(path: str) -> tuple[str, str | None]:
    """A hub name may end in @ and a branch, a tag or a commit."""
    name, _, revision = (path, "", "") if Path(path).expanduser().is_dir() else path.partition("@")
    return name, revision or None


def locate(path: str, setting: str, more: Sequence[str] = ()) -> Path:
    """The model's folder. From the hub come its small files, and `more`."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        return folder
    patterns = [*_SMALL_FILES, *more]
    name, revision = split_revision(path)
    try:
        options = {"revision": revision, "allow_patterns": patterns, "tqdm_class": _Bar}
        return Path(huggingface_hub.snapshot_download(name, **options))  # type: ignore[call-overload]
    except Exception as error:  # the client raises its own, its HTTP library's and built-in types
        reason = str(error).strip().partition("\n")[0]
        unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
        advice = " Check the name; a gated model needs `hf auth login`." * unknown
        raise UserError(
            f"{setting}: {path} is not a folder, and cannot be had from the hub.{advice} ({reason})"
        ) from None


def _holding(folder: Path) -> str:
    names = sorted(path.name for path in folder.glob("[!.]*"))
    return f"; it holds {', '.join(names[:12]) or 'nothing'}"


def read_json(path: Path) -> dict[str, Any]:
    try:
        refuse_pointer(path)
        contents = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}{_holding(path.parent)}.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(contents, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return contents


def weight_entry(folder: Path, named: str | None = None) -> Path | None:
    """The file of weights, or the index, that transformers would start from."""
    return next(filter(Path.is_file, (folder / x for x in ([named] if named else _ENTRIES))), None)


def weight_files(path: str, setting: str, named: str | None) -> list[Path]:
    """Pickled weights are fetched only if there are no others. config.json may have `named` one."""
    for patterns in [[named, "*.safetensors"]] if named else [WEIGHT_FILES, _PICKLED_FILES]:
        if entry := weight_entry(folder := locate(path, setting, patterns), named):
            if entry.suffix != ".json":
                return [entry]
            if not isinstance(shards := read_json(entry).get("weight_map"), dict):
                raise UserError(f"{entry} has no weight_map.")
            return sorted({entry.parent / str(name) for name in shards.values()})
    wanted = named or "model.safetensors or pytorch_model.bin, and no index of their shards"
    raise UserError(f"{path} has no {wanted}{_holding(folder)}.")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARIES)


def load_tokenizer(folder: Path, config: Any = None) -> Any:
    """The model's type can change how text is split, so an adapter's folder needs its `config`."""
    if not has_tokenizer(folder):
        raise UserError(f"{folder} has no tokenizer.json.")
    refuse_pointer(next(filter(Path.exists, (folder / name for name in _VOCABULARIES))))
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # the Rust library raises plain Exception
        raise UserError(f"The tokenizer in {folder} does not load: {error}") from None
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UserError(f"The tokenizer in {folder} has no vocabulary; its file may be empty.")
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def read_template(source: str, setting: str) -> str | dict[str, str]:
    """The chat template in a Jinja file, or that of another model."""
    file = Path(source).expanduser()
    if file.is_file():
        try:
            return file.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise UserError(f"{setting}: {source} is not UTF-8 text.") from None
    if file.suffix in (".jinja", ".j2"):
        raise UserError(f"{setting}: there is no file {source}.")
    template = load_tokenizer(locate(source, setting)).chat_template
    if not template:
        raise UserError(f"{setting}: {source} has no chat template.")
    return template


def require_same_tokens(student: Any, teacher: Any) -> None:
    ours, theirs = student.get_vocab(), teacher.get_vocab()
    if ours != theirs:
        token, _ = min(ours.items() ^ theirs.items(), key=lambda item: item[::-1])
        raise UserError(
            f"The teacher has another tokenizer: {token!r} is {ours.get(token, 'unknown')} to the "
            f"student and {theirs.get(token, 'unknown')} to the teacher. Choose a teacher from the "
            "student's family."
        )
