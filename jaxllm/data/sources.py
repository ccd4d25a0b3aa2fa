"""From what the user names (a file, folder, glob, address or hub data set) to local files."""

import glob
import json
import logging
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import fsspec
from filelock import FileLock
from fsspec.utils import compressions

from jaxllm.errors import UserError, without_secrets
from jaxllm.files import digest_of, new_folder, refuse_pointer, write_text

log = logging.getLogger(__name__)

SUFFIXES = (
    *(".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".txt"),
    *(".npy", ".bin"),
)
SPREADSHEETS = (".xlsx", ".xls", ".ods")
_NOT_DATA = re.compile(
    r"(^|/)([._]|(readme|license)\.|(dataset_\w+|state)\.json$|cache-\w+\.arrow$)", re.I
)
_SPLITS = {
    "data.train": ("train", "training", "trainset"),
    "data.eval": (
        "validation",
        "valid",
        "val",
        "dev",
        "eval",
        "evaluation",
        "test",
        "testing",
        "testset",
    ),
}
_VERSIONS = ("etag", "blob_id", "generation", "mtime", "last-modified", "lastmodified")


class Source(NamedTuple):
    name: str  # for messages
    path: Path

    @property
    def kind(self) -> str:
        return kind_of(self.path.name)


def kind_of(name: str) -> str:
    """The suffix, less any that stands for compression."""
    path = PurePosixPath(name.lower())
    return path.with_suffix("").suffix if path.suffix[1:] in compressions else path.suffix


def _split(names: list[str], setting: str) -> list[str]:
    """A folder that holds a training split and a held-out one gives each setting its own."""

    def having(split: str) -> list[str]:
        return [name for name in names if split in re.split(r"[^a-z]+", name.lower())]

    found = {key: next(filter(None, map(having, _SPLITS[key])), []) for key in _SPLITS}
    if not all(found.values()) or found["data.train"] == found["data.eval"]:
        return names
    return found.get(setting, found["data.eval"])


def _list(system: Any, path: str, setting: str) -> list[str]:
    if system.isfile(path):
        return [path]
    if not system.isdir(path):
        return sorted(filter(system.isfile, system.glob(path))) if glob.has_magic(path) else []
    inside = [name.removeprefix(path).lstrip("/") for name in sorted(system.find(path))]
    data = [name for name in inside if kind_of(name) in SUFFIXES and not _NOT_DATA.search(name)]
    used = _split([name for name in data if kind_of(name) != ".arrow"] or data, setting)  # a copy
    shown = ", ".join(used[:6]) + ", ..." * (len(used) > 6)
    log.info(f"{setting}: reading {len(used)} of the folder's {len(inside)} files: {shown}")
    return [f"{path}/{name}" for name in used]


def _download(system: Any, path: str, cache_dir: Path) -> Source:
    """A copy is reused only if the server names the file's version."""
    name = system.unstrip_protocol(path)
    info = {key.lower(): value for key, value in system.info(path).items()}
    version = [info[key] for key in _VERSIONS if info.get(key)]
    folder = cache_dir / "downloads" / digest_of([name, info.get("size"), version])
    name = without_secrets(name)
    file = "data" + "".join(PurePosixPath(name).suffixes[-2:])
    with FileLock(folder.with_suffix(".lock")):
        if not (version and folder.exists()):
            with new_folder(folder) as draft:
                system.get_file(path, str(draft / file))
    return Source(name, folder / file)


def _fetched(system: Any, path: str, setting: str, cache_dir: Path) -> list[Source]:
    """Where the server is out of reach, the last copies serve, so that a run can resume."""
    memo = cache_dir / "downloads" / f"{digest_of([system.unstrip_protocol(path), setting])}.json"
    try:
        if not (paths := _list(system, path, setting)):
            system.info(path)  # the listing hides the reason
        sources = [_download(system, path, cache_dir) for path in paths]
    except FileNotFoundError:
        return []
    except Exception as error:
        if not memo.exists():
            raise
        log.warning(f"{setting}: using the earlier download. ({str(error)[:200]})")
        return [Source(name, cache_dir / file) for name, file in json.loads(memo.read_bytes())]
    if sources:
        write_text(
            memo, json.dumps([(x.name, str(x.path.relative_to(cache_dir))) for x in sources])
        )
    return sources


def find(address: str, setting: str, cache_dir: Path) -> list[Source]:
    like_a_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", address) and not glob.has_magic(address)
    on_hub = like_a_hub_name and kind_of(address) not in SUFFIXES
    on_hub = on_hub and not Path(address).parent.exists()
    try:
        system, path = fsspec.url_to_fs(f"hf://datasets/{address}" if on_hub else address)
        if "file" in system.protocol:
            sources = [Source(path, Path(path)) for path in _list(system, path, setting)]
        else:
            sources = _fetched(system, path, setting, cache_dir)
        for source in sources:
            refuse_pointer(source.path)
    except Exception as error:  # each file system has errors of its own
        raise UserError(f"{setting}: cannot read {address}: {error}") from None
    if not sources:
        raise UserError(f"{setting}: there is no data file at {address}.")
    return sources
