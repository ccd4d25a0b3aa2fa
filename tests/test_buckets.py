"""Folders in a bucket. Stand-ins serve: a local file system, and tensorstore's memory driver."""

import contextlib
import os
import threading
import time
from types import SimpleNamespace

import pytest
import tensorstore as ts
from fsspec.implementations.local import LocalFileSystem

from jaxllm import storage
from jaxllm.data.encoder import Rules
from jaxllm.data.formats import Patterns
from jaxllm.data.prepare import Preparer
from jaxllm.errors import UserError
from jaxllm.storage import Folder, kvstore_of
from jaxllm.training.checkpoints import complete_steps
from jaxllm.training.metrics import FILE, Metrics
from tests.support import ROWS, column

ADDRESS = "gs://bucket/run"


class Locks:
    """`fault`, if set, comes between each write and its answer."""

    def __init__(self):
        self.store, self.fault = ts.KvStore.open("memory://").result(), None
        self.read = self.store.read

    def write(self, *args, **options):
        def write():
            return self.store.write(*args, **options)

        return self.fault(write) if self.fault else write()


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """No client of Google's is ever made."""

    class Files(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).replace("gs://", f"{tmp_path}/store/"))

    files, locks = Files(auto_mkdir=True, skip_instance_cache=True), Locks()
    opener = SimpleNamespace(open=lambda _: SimpleNamespace(result=lambda: locks))
    monkeypatch.setattr(storage, "fsspec", SimpleNamespace(filesystem=lambda _: files))
    monkeypatch.setattr(storage, "ts", SimpleNamespace(KvStore=opener))
    monkeypatch.setattr(storage, "LEASE_SECONDS", 1.0)
    return SimpleNamespace(files=files, locks=locks, path=tmp_path / "store/bucket/run")


@pytest.fixture
def machines(bucket, tmp_path):
    return [Folder(ADDRESS, tmp_path / name) for name in ("first", "second")]


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def fail(*_, **__):
    raise ValueError("no answer")


def can_lock(folder):
    with folder.lock(".lock", wait=False) as held:
        return held


@pytest.mark.parametrize(("address", "path"), [("gs://bucket", ""), ("gs://bucket/a/b", "a/b/")])
def test_addresses(address, path):
    assert kvstore_of(address) == {"driver": "gcs", "bucket": "bucket", "path": path}


def test_a_lease_is_held_beyond_its_term_and_then_released(bucket, machines):
    first, second = machines
    with first.lock(".lock", wait=False) as held:
        assert held
        time.sleep(1.2 * storage.LEASE_SECONDS)
        assert not can_lock(second)
    assert not bucket.locks.store.list().result()
    assert can_lock(second)


def test_a_dead_holders_lease_expires(bucket, machines):
    bucket.locks.store[".lock"] = b"a job that was killed"
    start = time.monotonic()
    assert can_lock(machines[0])
    assert time.monotonic() - start >= storage.LEASE_SECONDS


def test_a_waiter_gets_the_lease_after_its_holder(machines):
    events = []

    def wait():
        with machines[1].lock(".lock") as held:
            events.append(held)

    waiter = threading.Thread(target=wait, daemon=True)
    with machines[0].lock(".lock"):
        waiter.start()
        time.sleep(storage.LEASE_SECONDS / 2)
        events.append("released")
    waiter.join(20)
    assert events == ["released", True]


def test_of_two_that_find_a_lease_free_the_slower_is_refused(bucket, machines):
    def overtaken(write):
        bucket.locks.store[".lock"] = b"a faster job"
        return write()

    bucket.locks.fault = overtaken
    assert not can_lock(machines[0])


def test_a_job_ends_if_another_took_its_lease(bucket, machines, monkeypatch, capfd):
    ended = threading.Event()
    monkeypatch.setattr(os, "_exit", lambda _: ended.set())
    with machines[0].lock(".lock"):
        bucket.locks.store[".lock"] = b"another job"
        assert ended.wait(20)
        bucket.locks.fault = fail  # the real job would be gone, and release nothing
    assert "another job has taken gs://bucket/run" in capfd.readouterr().err


def test_a_lease_survives_lost_answers_and_a_failed_release(bucket, machines, monkeypatch):
    def repeated(write):
        write().result()
        return write()

    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)
    bucket.locks.fault = repeated
    with machines[0].lock(".lock", wait=False) as held:
        assert held and not can_lock(machines[1])
        bucket.locks.fault = fail
    assert not exits


def test_a_missing_bucket_is_named(bucket, machines):
    def missing(_):
        raise ValueError("NOT_FOUND: Not Found [http_response_code='404']")

    bucket.locks.fault = missing
    with pytest.raises(UserError, match="Cannot use gs://bucket/run: there is no such bucket"):
        can_lock(machines[0])


def test_a_folder_travels_whole_and_without_stale_files(machines):
    first, second = machines
    fill(first.local / "export", {"old.bin": "old"})
    first.push("export")
    (first.local / "export/old.bin").unlink()
    fill(first.local / "export", new := {"new.bin": "new", "deep/empty": ""})
    first.push("export", stale=["*.bin"])
    assert second.holds("export") and not second.holds("exp")
    second.pull("export")
    assert contents(second.local / "export") == new


def test_clearing_a_folder_spares_its_parent(bucket, machines, tmp_path):
    for folder in (machines[0], inner := Folder(f"{ADDRESS}/inner", tmp_path / "first")):
        fill(folder.local, {"file": "text"})
        folder.push("file")
    inner.clear()
    inner.clear()
    assert contents(bucket.path) == {"file": "text"} and not inner.local.exists()


def test_an_interrupted_upload_is_not_downloaded(bucket, machines, monkeypatch):
    first, second = machines
    fill(first.local, {"tokens/ids": "1 2 3"})
    first.push("tokens")
    monkeypatch.setattr(bucket.files, "put_file", fail)
    with pytest.raises(UserError, match="Cannot use gs://bucket/run: no answer"):
        first.push("tokens")
    second.pull("tokens")
    assert not (second.local / "tokens").exists()


def test_a_file_becomes_the_buckets_or_goes(machines):
    first, second = machines
    fill(first.local, {"run.json": "new"})
    fill(second.local, {"run.json": "old", FILE: "of a run that was deleted"})
    first.push("run.json")
    second.pull("run.json")
    second.pull(FILE)
    assert contents(second.local) == {"run.json": "new"}


def test_a_failed_request_is_not_a_missing_file(bucket, machines, monkeypatch):
    """Otherwise a resumed run would replace its metrics with none."""
    fill(bucket.path, {FILE: "{}"})
    monkeypatch.setattr(bucket.files, "exists", lambda path: path.endswith(FILE))
    monkeypatch.setattr(bucket.files, "info", fail)
    monkeypatch.setattr(bucket.files, "isfile", lambda _: False)  # as gcsfs does on any error
    with pytest.raises(UserError, match="no answer"):
        machines[0].pull(FILE)


def test_metrics_resume_on_another_machine(bucket, machines, work):
    for folder, done, last in zip(machines, (0, 2), (3, 4), strict=True):
        with contextlib.closing(Metrics(folder, done, 4)) as metrics:
            for step in range(done + 1, last + 1):
                metrics.write({"step": step})
    assert column(work.lines(bucket.path), "step") == [1, 2, 3, 4]


def test_another_machine_does_not_tokenise_again(machines, work, tokenizer, monkeypatch):
    def prepare(cache):
        rules = Rules(max_length=2048, patterns=Patterns(*[""] * len(Patterns._fields)))
        return Preparer(lambda: tokenizer, 600, cache).prepare(data, "", rules, "data.train")

    data = str(work.data(ROWS[:4]))
    prepare(machines[0])
    monkeypatch.setattr("jaxllm.data.prepare.write_corpus", fail)
    prepare(machines[1])
    made, fetched = ([x.read_bytes() for x in m.local.glob("tokens/*/ids")] for m in machines)
    assert made and fetched == made


def test_a_checkpoint_in_a_bucket_needs_its_commit_file(tmp_path, monkeypatch):
    fill(tmp_path, {"2/commit_success.txt": "", "4/state/commit_success.txt": ""})
    paths = SimpleNamespace(Path=lambda _: tmp_path)
    monkeypatch.setattr("jaxllm.training.checkpoints.epath", paths)
    assert complete_steps(f"{ADDRESS}/checkpoints") == [2]
