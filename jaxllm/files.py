"""File operations that must survive a crash or a second process."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from jaxllm.errors import UserError

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxllm")
EXTENSIONS: set[Path] = set()  # files with users' own objectives


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def write_text(path: Path, text: str) -> None:
    """Readers see the old file or the whole new one."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        draft = Path(scratch, path.name)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that replaces `path` once it is whole. The caller holds a lock."""
    draft = path.with_name(f".partial-{path.name}")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        shutil.rmtree(path, ignore_errors=True)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def refuse_pointer(path: Path) -> None:
    """A clone without Git LFS has small text files in place of the large ones."""
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise UserError(f"{path} is only a Git LFS pointer. Run `git lfs pull` there.")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def file_digest(path: Path, cache_dir: Path) -> str:
    """A hash of the contents, which is remembered until anything touches the file."""
    status = path.stat()
    stamp = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    memo = cache_dir / "digests" / digest_of(stamp)
    if not memo.exists():
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_text(memo, hash_file(path))
    return memo.read_text()


def source_digest(*packages: str) -> str:
    """Of our own code. As part of a cache's key, it keeps an upgrade from meeting stale entries."""
    files = [file for name in packages for file in Path(__file__).parent.glob(f"{name}/*.py")]
    files += EXTENSIONS if {"*", "objectives"} & {*packages} else ()
    return digest_of(sorted(map(hash_file, files)))
