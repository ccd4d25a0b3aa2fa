"""From a task's name, or its file, to the task. None of it touches a device."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from jaxllm.data import sources
from jaxllm.data.readers import Record, read_records
from jaxllm.errors import Unavailable, UserError
from jaxllm.evaluation import tasks
from jaxllm.evaluation.prompts import Prompter
from jaxllm.evaluation.questions import FIELDS, LISTS, OWN, QUIZZES, columns
from jaxllm.evaluation.tasks import Task
from jaxllm.files import digest_of, file_digest

# The data set, and its configuration and split, in the hub's own Parquet copy of it.
HUB = {
    "piqa": ("baber/piqa", "*/validation"),
    "hellaswag": ("Rowan/hellaswag", "*/validation"),
    "winogrande": ("allenai/winogrande", "winogrande_xl/validation"),
    "openbook_qa": ("allenai/openbookqa", "main/validation"),
    "sciq": ("allenai/sciq", "*/validation"),
    "arc_easy": ("allenai/ai2_arc", "ARC-Easy/validation"),
    "arc_challenge": ("allenai/ai2_arc", "ARC-Challenge/validation"),
    "copa": ("aps/super_glue", "copa/validation"),
    "rte": ("nyu-mll/glue", "rte/validation"),
    "commitment_bank": ("aps/super_glue", "cb/validation"),
    "mrpc": ("nyu-mll/glue", "mrpc/validation"),
    "sst2": ("nyu-mll/glue", "sst2/validation"),
    "siqa": ("lighteval/siqa", "*/validation"),
    "gsm8k": ("openai/gsm8k", "main/test"),
    "humaneval": ("openai/openai_humaneval", "*/test"),
}
_OPTION = re.compile(r"B|(?i:(option|choice)[ _]?\w)")


def _stem(address: str) -> str:
    name = PurePosixPath(address.partition("?")[0]).name
    return name[: name.lower().rfind(kind)] if (kind := sources.kind_of(name)) else name


class Wanted(NamedTuple):
    tasks: str  # comma-separated: names, files, and NAME=FILE
    data_dir: str = ""
    limit: int = 0  # questions, or windows of text, for each
    bos: bool = False  # before a multiple-choice question
    run_code: bool = False
    max_new_tokens: int = 0

    def addresses(self) -> dict[str, str]:
        """Each task's data, by its name. An empty address stands for the hub."""
        found: dict[str, str] = {}
        folder = Path(self.data_dir).expanduser()
        if self.data_dir and not folder.is_dir():
            raise UserError(f"The tasks' data_dir {folder} is no folder.")
        for item in filter(None, map(str.strip, self.tasks.split(","))):
            name, named, address = item.partition("=")
            if not (named and name.isidentifier()) or Path(item).exists():
                name, address = item, ""
                if sources.kind_of(item) in sources.SUFFIXES or "/" in item:
                    name, address = _stem(item), item
                elif self.data_dir and (name in HUB or (folder / f"{name}.jsonl").exists()):
                    address = str(folder.resolve() / f"{name}.jsonl")
                elif name not in HUB:
                    own = sorted({file.stem for file in folder.glob("*.jsonl") if self.data_dir})
                    known = ", ".join(dict.fromkeys([*HUB, *own]))
                    raise UserError(
                        f"The task {name!r} is unknown. Name a file, or any of {known}."
                    )
            if found.setdefault(name, address) != address:
                raise UserError(f"Two tasks are called {name!r}. Write one of them as NAME=FILE.")
        return found

    def _files(self, name: str, address: str, cache: Path) -> list[sources.Source]:
        if address:
            return sources.find(address, name, cache)
        data_set, folder = HUB[name]
        try:
            address = f"hf://datasets/{data_set}@refs%2Fconvert%2Fparquet/{folder}/*.parquet"
            return sources.find(address, name, cache)
        except UserError as error:
            reason = " ".join(str(error).split())[:300]
            raise Unavailable(
                f"The hub did not serve {name}. Give a data_dir that holds {name}.jsonl. ({reason})"
            ) from None

    def _require_consent(self, name: str) -> None:
        if not self.run_code:
            raise Unavailable(
                f"{name} runs the code that the model writes, in a sandbox. Allow that with "
                "--run_code, or in training with evaluation.run_code=true."
            )

    def load(self, name: str, address: str, prompter: Prompter, cache: Path) -> Task:
        if name == "humaneval":
            self._require_consent(name)
        files = self._files(name, address, cache)
        records = (record for file in files for record in read_records(file, FIELDS))
        origin = digest_of([file_digest(file.path, cache) for file in files])
        return self._read(name, address, records, prompter)._replace(origin=origin)

    def _read(self, name: str, address: str, records: Iterator[Record], prompter: Prompter) -> Task:
        """A file that is no known task's has the kind that its first record shows."""
        if (opening := next(records, None)) is None:
            raise UserError(f"{name}: {address} is empty.")
        fields, records = opening.fields.keys(), itertools.chain([opening], records)
        some = itertools.islice(records, self.limit or None)
        if name in QUIZZES or (name not in HUB and (fields & LISTS or columns(opening.fields))):
            return tasks.choice(some, QUIZZES.get(name, OWN), prompter, self.bos)
        if name == "humaneval" or "entry_point" in fields:
            self._require_consent(name)
            return tasks.code(some, prompter, self.max_new_tokens)
        if unread := next(filter(_OPTION.fullmatch, fields), None):
            raise UserError(
                f"{opening.place}: {unread!r} looks like an option. Give each question two or "
                "more, in `choices` or in the columns A, B, ..."
            )
        if name == "gsm8k" or "answer" in fields:
            return tasks.exact_match(some, prompter, self.max_new_tokens)
        if not fields & {"text", "content"}:
            raise UserError(
                f"{opening.place}: a task needs `prompt`, `choices` and `answer`; or `prompt` and "
                f"`answer`; or, for perplexity, `text`. This has {', '.join(fields)}."
            )
        if not (task := tasks.perplexity(records, prompter, self.limit)).groups:
            raise UserError(f"{name}: {address} has no text.")
        return task
