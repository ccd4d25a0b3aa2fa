"""From what the user names (a file, folder, glob, address or hub data set) to local files."""

import glob
import logging
import re
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import fsspec
from filelock import FileLock
from fsspec.utils import compressions

from jaxllm.errors import UserError
from jaxllm.files import digest_of, new_folder

log = logging.getLogger(__name__)

SUFFIXES = (
    *(".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".txt"),
    *(".npy", ".bin"),
)
SPREADSHEETS = (".xlsx", ".xls", ".ods")
_NOT_DATA = re.compile(
    r"(^|/)([._~]|(readme|license)\.|(dataset_\w+|state)\.json$|cache-\w+\.arrow$)", re.I
)
_SPLITS = {
    "data.train": ("train",),
    "data.eval": ("validation", "valid", "val", "dev", "eval", "test"),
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
    used = _split(data, setting)
    shown = ", ".join(used[:6]) + ", ..." * (len(used) > 6)
    log.info(f"{setting}: reading {len(used)} of the folder's {len(inside)} files: {shown}")
    return [f"{path}/{name}" for name in used]


def _download(system: Any, path: str, cache_dir: Path) -> Source:
    """A copy is reused only if the server names the file's version."""
    name = system.unstrip_protocol(path)
    info = {key.lower(): value for key, value in system.info(path).items()}
    version = [info[key] for key in _VERSIONS if info.get(key)]
    folder = cache_dir / "downloads" / digest_of([name, info.get("size"), version])
    name = name.partition("?")[0]  # the query may hold a signature
    file = "data" + "".join(PurePosixPath(name).suffixes[-2:])
    with FileLock(folder.with_suffix(".lock")):
        if not (version and folder.exists()):
            with new_folder(folder) as draft:
                system.get_file(path, str(draft / file))
    return Source(name, folder / file)


def find(address: str, setting: str, cache_dir: Path) -> list[Source]:
    like_a_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", address) and not glob.has_magic(address)
    on_hub = like_a_hub_name and kind_of(address) not in SUFFIXES
    on_hub = on_hub and not Path(address).parent.exists()
    try:
        system, path = fsspec.url_to_fs(f"hf://datasets/{address}" if on_hub else address)
        paths = _list(system, path, setting)
        if "file" in system.protocol:
            sources = [Source(path, Path(path)) for path in paths]
        else:
            sources = [_download(system, path, cache_dir) for path in paths]
    except Exception as error:  # each file system has errors of its own
        raise UserError(f"{setting}: cannot read {address}: {error}") from None
    if not sources:
        raise UserError(f"{setting}: there is no data file at {address}.")
    return sources
