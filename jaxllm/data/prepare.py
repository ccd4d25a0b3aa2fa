"""Turns data files into a corpus, once for each combination of files, tokenizer and settings."""

import contextlib
import difflib
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxllm import progress
from jaxllm.data import pickled, readers, sources, token_files, transforms, windows
from jaxllm.data.corpus import Chunk, Corpus, write_corpus
from jaxllm.data.encoder import Encoder, Rules, starts_with_text
from jaxllm.data.formats import filter_parts
from jaxllm.data.sources import Source
from jaxllm.data.windows import Documents, Windows
from jaxllm.data.workers import Workers
from jaxllm.errors import UserError
from jaxllm.files import digest_of, file_digest, new_folder, source_digest
from jaxllm.storage import Folder

log = logging.getLogger(__name__)

STREAM_BYTES = 2**28  # files are grouped into streams of this size, or more


def _counted[T: (Chunk, Documents)](chunks: Iterable[T], what: str) -> Iterator[T]:
    with progress.bar(None, f"Preparing {what}", None, " tokens", unit_scale=True) as bar:
        for chunk in chunks:
            bar.update(len(chunk.ids))
            yield chunk


def _read(file: Source, rules: Rules) -> Iterator[readers.Record]:
    if rules.part:
        records = pickled.read_records(file, rules.part)
    else:
        records = readers.as_written(file, rules.names)
    records = transforms.transformed(records, rules.transform) if rules.transform else records
    return readers.respelled(records, rules.names)


def _records(files: Sequence[Source], rules: Rules) -> Iterator[readers.Record]:
    """Records without the filter's field pass it, so a misspelt one would let all through."""
    field, found, fields = filter_parts(rules.filter)[0], False, dict[str, Any]()
    for record in (record for file in files for record in _read(file, rules)):
        fields = record.fields or fields
        found = found or field in fields
        yield record
    if field and not found and (near := difflib.get_close_matches(field, fields, 1, 0.75)):
        raise UserError(f"data.filter names {field!r}, but the field is {near[0]!r}.")


def _groups(files: Sequence[Source]) -> list[list[Source]]:
    groups: list[list[Source]] = []
    size = STREAM_BYTES
    for file in files:
        if size >= STREAM_BYTES:
            groups, size = [*groups, []], 0
        groups[-1].append(file)
        size += file.path.stat().st_size
    return groups


class Preparer:
    def __init__(self, get_tokenizer: Callable[[], Any], vocabulary: int, cache: Folder) -> None:
        self._tokenizer = get_tokenizer  # token files need none
        self._vocabulary, self._cache, self._cache_dir = vocabulary, cache, cache.local
        self._code = source_digest("data")

    @functools.cached_property
    def _tokenizer_digest(self) -> str:
        tokenizer = self._tokenizer()
        definition = tokenizer.backend_tokenizer.to_str()
        return digest_of([definition, tokenizer.special_tokens_map, tokenizer.chat_template])

    def _folder(self, files: Sequence[Source], rules: Rules, *made_with: Any) -> Path:
        contents = [(file.kind, file_digest(file.path, self._cache_dir)) for file in files]
        results = ""
        # A transform may depend on anything at all, so it counts by what it gives.
        for record in _records(files, rules) if rules.transform else ():
            results = digest_of([results, record.fields])
        key = digest_of([contents, results, rules, made_with, self._code])
        return self._cache_dir / "tokens" / key

    def _build(self, folder: Path, write: Callable[[], None], wait: bool = True) -> None:
        """Unless the cache has it, or (without `wait`) another process is at it."""
        name, finished = f"tokens/{folder.name}", (folder / windows.SUMMARY).exists
        if finished():
            return
        with self._cache.lock(f"{name}.lock", wait) as held:
            if held and not finished():
                self._cache.pull(name)
            if held and not finished():
                write()
                self._cache.push(name)

    def _corpus(self, folder: Path, chunks: Iterable[Chunk], what: str) -> Corpus:
        def write() -> None:
            with new_folder(folder) as draft:
                write_corpus(draft, _counted(chunks, what))

        self._build(folder, write)
        return Corpus(folder)

    def _windows(
        self, files: Sequence[Source], rules: Rules, workers: Workers, what: str
    ) -> Windows:
        """Any number of processes may share the work: each takes the streams that no other has."""
        groups = _groups(files)
        folders: list[Path] = []

        def build(number: int, wait: bool) -> None:
            def after(done: int) -> Iterator[Documents]:
                records = itertools.islice(_records(groups[number], rules), done, None)
                label = f"{what}, part {number + 1} of {len(groups)}"
                return _counted(workers.map(Encoder.documents, records), label)

            folder = folders[number]
            self._build(folder, lambda: windows.write_stream(folder, after), wait)

        for number, group in enumerate(groups):
            any_length = rules._replace(max_length=0)
            folders.append(self._folder(group, any_length, "stream", self._tokenizer_digest))
            build(number, wait=False)
        for number in range(len(groups)):
            build(number, wait=True)
        return Windows(folders, rules.max_length, self._tokenizer().eos_token)

    def _open(self, files: list[Source], masks: list[Source], rules: Rules, what: str) -> Any:
        tokenised = [file.kind in token_files.SUFFIXES for file in files]
        if any(tokenised):
            others = rules.pairs or rules.transform or not all(tokenised)
            if others or len(masks) not in (0, len(files)):
                raise UserError(
                    f"{what}: token files hold no pairs, take no transform, mix with no other "
                    "files, and need a mask each or none."
                )
            chunks = itertools.chain.from_iterable(
                token_files.read_chunks(file, mask, rules.max_length, self._vocabulary)
                for file, mask in itertools.zip_longest(files, masks)
            )
            return self._corpus(self._folder(files + masks, rules, self._vocabulary), chunks, what)
        if masks:
            raise UserError(f"A label mask needs a token file (.npy or .bin), and {what} is none.")
        with contextlib.closing(Workers(self._tokenizer(), rules)) as workers:
            if rules.join and starts_with_text(_records(files, rules), rules):
                return self._windows(files, rules, workers, what)
            folder = self._folder(files, rules, self._tokenizer_digest)
            return self._corpus(folder, workers.map(Encoder.encode, _records(files, rules)), what)

    def prepare(
        self, address: str, mask_address: str, rules: Rules, setting: str, name: str = ""
    ) -> Corpus | Windows:
        """Opens the corpus of the files at `address`, and builds it first if need be."""
        what = f"{setting} ({name})" if name else setting
        masks = sources.find(mask_address, setting, self._cache_dir) if mask_address else []
        files = [f for f in sources.find(address, setting, self._cache_dir) if f not in masks]
        corpus = self._open(files, masks, rules, what)
        summary = corpus.summary
        notes = "".join(f"; {count:,} {note}" for note, count in summary["notes"].items())
        if not len(corpus):
            raise UserError(f"{what}: {address} has no usable row{notes}.")
        if summary["highest_id"] >= self._vocabulary:
            raise UserError(
                f"{what} has the token id {summary['highest_id']}, but the embedding has "
                f"{self._vocabulary} rows. The tokenizer does not belong to these weights."
            )
        unit = "windows" if isinstance(corpus, Windows) else "examples"
        log.info(f"{what}: {len(corpus):,} {unit}, {summary['tokens']:,} tokens{notes}")
        return corpus
