"""Folders that may be in a Google Cloud Storage bucket. Work happens in a local copy."""

import contextlib
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import fsspec
import tensorstore as ts

from jaxllm.errors import UserError
from jaxllm.files import CACHE, digest_of, new_folder

LEASE_SECONDS = 30.0  # a lock in a bucket that was not renewed for this long is free
_WHOLE = ".whole"  # a folder in a bucket gets this file last

logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs what it goes on to raise


def kvstore_of(address: str) -> dict[str, Any]:
    """A folder's address as tensorstore takes it."""
    if not address.startswith("gs://"):
        return {"driver": "file", "path": f"{Path(address).resolve()}/"}
    bucket, _, path = f"{address}/".removeprefix("gs://").partition("/")
    return {"driver": "gcs", "bucket": bucket, "path": path}


@contextlib.contextmanager
def _lease(folder: str, name: str, wait: bool) -> Iterator[bool]:
    """A bucket has no locks, but it can write an object on condition that it has not changed."""
    store, owner = ts.KvStore.open(kvstore_of(folder)).result(), uuid.uuid4().hex.encode()

    def write(expected: bytes) -> bytes:
        """The object's new generation, or nothing if another job wrote first."""
        if new := store.write(name, owner + os.urandom(8), if_equal=expected).result().generation:
            return new
        now = store.read(name).result()  # a write whose answer was lost fails when it is repeated
        return now.stamp.generation if now.value.startswith(owner) else b""

    def take() -> bytes:
        """Watches a holder for signs of life, so that the machines' clocks need not agree."""
        first = now = store.read(name).result()
        deadline = time.monotonic() + LEASE_SECONDS
        while now.value and time.monotonic() < deadline:
            if now.value != first.value:
                return b""
            time.sleep(LEASE_SECONDS / 30)
            now = store.read(name).result()
        return write(now.stamp.generation) if now.value in (b"", first.value) else b""

    while not (held := take()) and wait:
        pass
    if not held:
        yield False
        return
    generations, done = [held], threading.Event()

    def renew() -> None:
        while not done.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(ValueError):  # the next try may get through
                if not (renewed := write(generations[0])):
                    os.write(2, f"error: another job has taken {folder}.\n".encode())
                    os._exit(1)
                generations[0] = renewed

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield True
    finally:
        done.set()
        renewer.join()
        with contextlib.suppress(ValueError):  # then it expires
            store.write(name, None, if_equal=generations[0]).result()


class Folder:
    """Unless the address is a bucket's, `local` is the folder itself and nothing is copied."""

    def __init__(self, address: str, copies: Path | None = None) -> None:
        self.remote = "://" in address
        copy = (copies or CACHE.expanduser() / "buckets") / digest_of(address.rstrip("/"))
        self.local = copy if self.remote else Path(address).expanduser()
        self._address = address.rstrip("/") if self.remote else str(self.local.resolve())

    def __str__(self) -> str:
        return self._address if self.remote else str(self.local)

    def address(self, name: str) -> str:
        return f"{self._address}/{name}"

    @contextlib.contextmanager
    def _bucket(self) -> Iterator[Any]:
        try:
            system = fsspec.filesystem("gs")
            system.invalidate_cache()  # other hosts write too
            yield system
        except Exception as error:  # the clients have errors of their own
            raise UserError(f"Cannot use {self}: {str(error)[:300]}") from None

    @property
    def free_bytes(self) -> int | None:
        """On the disk where it is, or would be. None for a bucket."""
        path = self.local.resolve()
        nearest = next(filter(Path.exists, (path, *path.parents)))
        return None if self.remote else shutil.disk_usage(nearest).free

    def holds(self, name: str) -> bool:
        """Whether a file or folder is there, and not empty."""
        if self.remote:
            with self._bucket() as system:
                return any(x["size"] for x in system.find(self.address(name), detail=True).values())
        path = self.local / name
        return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0

    def push(self, name: str, stale: Sequence[str] = ()) -> None:
        """Uploads a file or a folder. Files in it that match a `stale` pattern go first."""
        path, target = self.local / name, self.address(name)
        if not (self.remote and path.exists()):
            return
        with self._bucket() as system:
            if path.is_file():
                return system.put_file(str(path), target)
            for old in (
                old for pattern in (_WHOLE, *stale) for old in system.glob(f"{target}/{pattern}")
            ):
                system.rm_file(old)
            for file in filter(Path.is_file, path.rglob("*")):
                system.put_file(str(file), f"{target}/{file.relative_to(path).as_posix()}")
            system.pipe_file(f"{target}/{_WHOLE}", b"")

    def pull(self, name: str) -> None:
        """Downloads a folder if the bucket has all of it. A file becomes the bucket's, or goes."""
        path, source = self.local / name, self.address(name)
        if not self.remote:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._bucket() as system:
            if system.exists(f"{source}/{_WHOLE}"):
                with new_folder(path) as draft:
                    system.get(f"{source}/", f"{draft}/", recursive=True)
                    (draft / _WHOLE).unlink()
            # Not `isfile`, which takes a failed request for a missing file.
            elif system.exists(source) and system.info(source)["type"] == "file":
                system.get_file(source, str(path))
            elif path.is_file():
                path.unlink()

    def clear(self) -> None:
        """Removes the folder, with all that it holds."""
        shutil.rmtree(self.local, ignore_errors=True)
        if self.remote:
            with self._bucket() as system:
                if system.exists(self._address):
                    system.rm(self._address, recursive=True)

    @contextlib.contextmanager
    def lock(self, name: str, wait: bool = True) -> Iterator[bool]:
        """Yields whether this process has the lock. A crash frees it."""
        if self.remote:
            with self._bucket() as system:  # tensorstore would retry for many minutes
                system.exists(self.address(name))
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self.local / name, blocking=wait))
                held = not self.remote or stack.enter_context(_lease(self._address, name, wait))
            except filelock.Timeout:
                held = False
            except ValueError as error:  # tensorstore's
                reason = "there is no such bucket." if "NOT_FOUND" in str(error) else str(error)
                raise UserError(f"Cannot use {self}: {reason[:300]}") from None
            yield held
