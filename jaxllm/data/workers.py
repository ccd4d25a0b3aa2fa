"""Runs an encoder on every core, since templates run in Python."""

import collections
import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from jaxllm.data.encoder import Encoder, Rules
from jaxllm.data.readers import Record

_CHUNK_RECORDS, _CHUNK_CHARS = 1024, 2**20
_CHUNKS_ALONE = 16  # for less than this, starting workers costs more than it saves

_encoder: Encoder  # in a worker


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += record.size
        if len(batch) == _CHUNK_RECORDS or size >= _CHUNK_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _start(tokenizer: Any, rules: Rules) -> None:
    global _encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _encoder = Encoder(tokenizer, rules)


def _call(method: Callable, records: list[Record]) -> Any:
    return method(_encoder, records)


class Workers:
    """The processes start when first needed, and last until `close`."""

    def __init__(self, tokenizer: Any, rules: Rules) -> None:
        self._setup = tokenizer, rules
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        self._count = len(cores) or os.cpu_count() or 1

    @functools.cached_property
    def _pool(self) -> ProcessPoolExecutor:
        context = multiprocessing.get_context("forkserver")  # a plain fork would copy JAX's threads
        context.set_forkserver_preload([__name__])
        return ProcessPoolExecutor(self._count, context, _start, self._setup)

    def map[T](
        self, method: Callable[[Encoder, list[Record]], T], records: Iterable[Record]
    ) -> Iterator[T]:
        """Applies a method of the encoder to batches, in order. Few are in memory at once."""
        batches = _batches(records)
        first = list(itertools.islice(batches, _CHUNKS_ALONE))
        if len(first) < _CHUNKS_ALONE:
            yield from map(functools.partial(method, Encoder(*self._setup)), first)
            return
        pending: collections.deque[Future[T]] = collections.deque()
        for batch in itertools.chain(first, batches):
            pending.append(self._pool.submit(_call, method, batch))
            if len(pending) > 2 * self._count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)

    def close(self) -> None:
        if "_pool" in vars(self):
            self._pool.shutdown(cancel_futures=True)
