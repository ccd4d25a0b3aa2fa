"""Turns data files into a corpus, once for each combination of files, tokenizer and settings."""

import collections
import itertools
import logging
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from jaxllm.data import readers, sources, token_files
from jaxllm.data.corpus import Chunk, Corpus, write_corpus
from jaxllm.data.encoder import Encoder, Rules
from jaxllm.errors import UserError
from jaxllm.files import digest_of, file_digest, new_folder, source_digest

log = logging.getLogger(__name__)

_CHUNK_RECORDS, _CHUNK_CHARS = 1024, 2**20
_CHUNKS_ALONE = 16  # for less than this, starting workers costs more than it saves

_worker_encoder: Encoder


def _batches(records: Iterable[readers.Record]) -> Iterator[list[readers.Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += record.size
        if len(batch) == _CHUNK_RECORDS or size >= _CHUNK_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _start_worker(tokenizer: Any, rules: Rules) -> None:
    global _worker_encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _worker_encoder = Encoder(tokenizer, rules)


def _encode_in_worker(records: list[readers.Record]) -> Chunk:
    return _worker_encoder.encode(records)


def _encode(records: Iterable[readers.Record], tokenizer: Any, rules: Rules) -> Iterator[Chunk]:
    """Uses every core, since templates run in Python. Few chunks are in memory at once."""
    batches = _batches(records)
    first = list(itertools.islice(batches, _CHUNKS_ALONE))
    if len(first) < _CHUNKS_ALONE:
        yield from map(Encoder(tokenizer, rules).encode, first)
        return
    workers = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    context = multiprocessing.get_context("forkserver")  # a plain fork would copy JAX's threads
    context.set_forkserver_preload([__name__])
    pending: collections.deque[Future[Chunk]] = collections.deque()
    with ProcessPoolExecutor(workers, context, _start_worker, (tokenizer, rules)) as pool:
        for batch in itertools.chain(first, batches):
            pending.append(pool.submit(_encode_in_worker, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _counted(chunks: Iterable[Chunk], setting: str) -> Iterator[Chunk]:
    with tqdm(
        desc=f"Preparing {setting}", unit=" tokens", unit_scale=True, delay=2, leave=False
    ) as bar:
        for chunk in chunks:
            bar.update(len(chunk.ids))
            yield chunk


def prepare(
    address: str,
    mask_address: str,
    setting: str,
    get_tokenizer: Callable[[], Any],
    rules: Rules,
    vocabulary: int,
    cache_dir: Path,
) -> Corpus:
    """Opens the corpus of the files at `address`, and builds it first if need be."""
    masks = sources.find(mask_address, setting, cache_dir) if mask_address else []
    files = [file for file in sources.find(address, setting, cache_dir) if file not in masks]
    tokenised = [file.kind in token_files.SUFFIXES for file in files]
    chunks: Iterable[Chunk]
    if any(tokenised):
        if not all(tokenised) or rules.pairs or len(masks) not in (0, len(files)):
            raise UserError(
                f"{setting}: token files hold no pairs, mix with no other files, and need a mask "
                "each or none."
            )
        made_with: Any = vocabulary
        chunks = itertools.chain.from_iterable(
            token_files.read_chunks(file, mask, rules.max_length, vocabulary)
            for file, mask in itertools.zip_longest(files, masks)
        )
    elif masks:
        raise UserError(f"A label mask needs a token file (.npy or .bin), and {address} is none.")
    else:
        tokenizer = get_tokenizer()
        made_with = [
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.special_tokens_map,
            tokenizer.chat_template,
        ]
        records = itertools.chain.from_iterable(map(readers.read_records, files))
        chunks = _encode(records, tokenizer, rules)

    contents = [(file.kind, file_digest(file.path, cache_dir)) for file in files + masks]
    folder = cache_dir / "tokens" / digest_of([contents, rules, made_with, source_digest("data")])
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with new_folder(folder) as draft:
                write_corpus(draft, _counted(chunks, setting))
    corpus = Corpus(folder)
    notes = "".join(f"; {count:,} {note}" for note, count in corpus.summary["notes"].items())
    if not len(corpus):
        raise UserError(f"{setting}: {address} has no usable row{notes}.")
    if corpus.summary["highest_id"] >= vocabulary:
        raise UserError(
            f"{setting} has the token id {corpus.summary['highest_id']}, but the embedding has "
            f"{vocabulary} rows. The tokenizer does not belong to these weights."
        )
    log.info(f"{setting}: {len(corpus):,} examples, {corpus.summary['tokens']:,} tokens{notes}")
    return corpus
