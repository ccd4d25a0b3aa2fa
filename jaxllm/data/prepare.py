"""Turns data files into a corpus, once for each combination of files, tokenizer and settings."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from jaxllm.batch import TokenSequence
from jaxllm.data import readers
from jaxllm.data.chat import Chat, Raw
from jaxllm.data.corpus import Chunk, Corpus, make_chunk, write_corpus
from jaxllm.data.formats import row_filter, to_messages
from jaxllm.data.tokens import Tokens
from jaxllm.errors import UserError
from jaxllm.files import digest_of, new_folder

log = logging.getLogger(__name__)

_CHUNK_RECORDS = 1024


class Rules(NamedTuple):
    """The settings that decide a record's tokens and targets."""

    prompt: str
    response: str
    filter: str
    max_length: int
    raw: bool  # join the turns without the chat template
    on_prompt: bool  # make every token a target


class Encoder:
    """Turns records into token sequences."""

    def __init__(self, tokenizer: Any, rules: Rules) -> None:
        self.rules = rules
        self.joiner = Raw(tokenizer) if rules.raw else Chat(tokenizer)
        self._tokens = Tokens(tokenizer)
        self._keep = row_filter(rules.filter)
        self._formats = [self._tokens.protect(part) for part in (rules.prompt, rules.response)]
        # This package's own source is part of the key, so no change to it meets a stale cache.
        source = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))]
        vocabulary = tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map
        self.key = digest_of([rules, tokenizer.chat_template, vocabulary, source])

    def _cut(self, sequence: TokenSequence, notes: Counter[str]) -> TokenSequence | None:
        """Applies the length limit, and leaves out whatever follows the last target."""
        limit = self.rules.max_length
        targets = np.flatnonzero(sequence.is_target)
        if self.rules.on_prompt and len(targets):
            targets = np.arange(1, targets[-1] + 1)
        kept = targets[targets < limit]
        if not len(kept):
            reason = f"no target within data.max_length={limit}" if len(targets) else "no target"
            notes[f"dropped: {reason}"] += 1
            return None
        if len(kept) < len(targets):
            notes[f"cut to data.max_length={limit}"] += 1
        is_target = np.zeros(kept[-1] + 1, bool)
        is_target[kept] = True
        return TokenSequence(sequence.ids[: len(is_target)], is_target)

    def encode(self, records: Sequence[readers.Record]) -> Chunk:
        notes: Counter[str] = Counter()
        texts = []
        for fields, place in records:
            if not self._keep(fields):
                notes["dropped: data.filter"] += 1
                continue
            try:
                messages = to_messages(fields, *self._formats)
                texts.append(self.joiner.render(self._tokens.escape(messages)))
                texts[-1].text.encode()
            except UserError as error:
                raise UserError(f"{place}: {error}") from None
            except UnicodeEncodeError:
                raise UserError(f"{place}: the text holds half of a surrogate pair.") from None
        cut = [self._cut(sequence, notes) for sequence in self._tokens.encode(texts)]
        return make_chunk([sequence for sequence in cut if sequence], notes)


def prepare(address: str, setting: str, encoder: Encoder, cache_dir: Path) -> Corpus:
    """Opens the corpus of the files at `address`, and builds it first if need be."""
    files = readers.find_files(address, setting)
    key = digest_of([encoder.key, [readers.fingerprint(file, cache_dir) for file in files]])
    folder = cache_dir / "tokens" / key
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            records = itertools.chain.from_iterable(map(readers.read_records, files))
            with (
                tqdm(records, f"Tokenising {setting}", unit=" rows", delay=2, leave=False) as shown,
                new_folder(folder) as draft,
            ):
                write_corpus(draft, map(encoder.encode, itertools.batched(shown, _CHUNK_RECORDS)))
    corpus = Corpus(folder)
    notes = "".join(f"; {count:,} {note}" for note, count in corpus.summary["notes"].items())
    if not len(corpus):
        raise UserError(f"{setting}: {address} has no usable row{notes}.")
    log.info(f"{setting}: {len(corpus):,} examples, {corpus.summary['tokens']:,} tokens{notes}")
    return corpus
