"""The four kinds of task: what each gives the model, and how it grades what comes back."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxllm.batch import TokenSequence
from jaxllm.data.encoder import Encoder, Rules
from jaxllm.data.readers import Record
from jaxllm.data.windows import Documents, Windows, write_stream
from jaxllm.errors import UserError
from jaxllm.evaluation.generation import Decoding, Ids
from jaxllm.evaluation.prompts import Prompter
from jaxllm.evaluation.questions import Entry, Quiz
from jaxllm.evaluation.sandbox import Sandbox
from jaxllm.evaluation.scoring import Group
from jaxllm.parallel import hosts

LENGTH = 2048  # of a question's inputs, at most, and of a window of text
WINDOWS = 400
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
)
_CODE_ENDINGS = ("\nclass", "\ndef", "\n#", "\nif", "\nprint")


class Result(NamedTuple):
    figures: dict[str, float]  # `score`, `stderr`, `count` and any others
    details: list[dict[str, Any]]  # for each question


class Scored(NamedTuple):
    """A task that is graded by log-probabilities."""

    metric: str
    groups: list[Group]
    grade: Callable[[list[Float[np.ndarray, " sequences"]]], Result]
    origin: str = ""  # a digest of its files


class Written(NamedTuple):
    """A task that is graded by greedy answers."""

    metric: str
    prompter: Prompter
    prompts: list[Ids]
    decoding: Decoding
    grade: Callable[[list[str]], Result]
    continues: bool = False  # the prompts are plain text, and no turns of a chat
    origin: str = ""


type Task = Scored | Written


def ratio(above: ArrayLike, below: ArrayLike = 1) -> dict[str, float]:
    """sum(above) / sum(below) over independent questions, with the delta method's standard error.

    For a mean, that is the usual one.
    """
    tops, bottoms = np.broadcast_arrays(np.asarray(above, float), np.asarray(below, float))
    count, total = len(tops), bottoms.sum() or 1
    score = tops.sum() / total
    spread = np.sum((tops - score * bottoms) ** 2) * count / max(count - 1, 1)
    return {"score": float(score), "stderr": float(np.sqrt(spread) / total), "count": count}


def _each[T](records: Iterable[Record], read: Callable[[Entry], T]) -> list[T]:
    results = []
    for record in records:
        with record.blamed():
            results.append(read(Entry(record.fields)))
    return results


def choice(records: Iterable[Record], quiz: Quiz, prompter: Prompter, bos: bool) -> Scored:
    tokenizer = prompter.tokenizer
    start = [tokenizer.bos_token_id] * (bos and tokenizer.bos_token_id is not None)

    def read(entry: Entry) -> tuple[Group, Any]:
        question = quiz.read(entry)
        texts = [*question.contexts, *(f" {option}" for option in question.options)]
        distinct = list(dict.fromkeys(texts))
        ids, group = dict(zip(distinct, prompter.plain(distinct), strict=True)), []
        for context, option in zip(question.contexts, question.options, strict=True):
            own = ids[f" {option}"]
            whole = np.append(ids[context], own)[len(start) - LENGTH - 1 :]
            whole = np.append(start, whole).astype(np.uint32)
            if len(own) >= len(whole):
                long = len(own) > LENGTH
                raise UserError(
                    f"an option has over {LENGTH} tokens." if long else "the question is empty."
                )
            group.append(TokenSequence(whole, np.arange(len(whole)) >= len(whole) - len(own)))
        return group, question

    read_all = _each(records, read)
    questions = [question for _, question in read_all]
    labels = np.array([question.label for question in questions])

    def grade(sums: list[np.ndarray]) -> Result:
        sizes = ([max(len(option), 1) for option in question.options] for question in questions)
        by_sum = np.array([x.argmax() for x in sums])
        by_character = np.array([(x / n).argmax() for x, n in zip(sums, sizes, strict=True)])
        picks = by_character if quiz.per_character else by_sum
        figures = ratio(picks == labels)
        if quiz.f1:
            figures = ratio(2 * ((picks == 0) & (labels == 0)), 1 * (picks == 0) + (labels == 0))
        figures["accuracy_sum"] = float(np.mean(by_sum == labels))
        figures["accuracy_char"] = float(np.mean(by_character == labels))
        details = [
            {"log_probs": x.tolist(), "pick": pick, "label": label}
            for x, pick, label in zip(sums, picks.tolist(), labels.tolist(), strict=True)
        ]
        return Result(figures, details)

    return Scored("f1" if quiz.f1 else "accuracy", [group for group, _ in read_all], grade)


def perplexity(records: Iterable[Record], prompter: Prompter, limit: int) -> Scored:
    """On the first windows of the joined text. It reads no further than those."""
    encoder, count = Encoder(prompter.tokenizer, Rules(LENGTH, join=True)), limit or WINDOWS

    def documents(_: int) -> Iterator[Documents]:
        tokens = 0
        for record in records:
            yield (batch := encoder.documents([record]))
            if (tokens := tokens + len(prompter.checked(batch.ids))) > count * LENGTH:
                return

    with tempfile.TemporaryDirectory() as scratch:
        write_stream(Path(scratch), documents)
        windows = Windows([Path(scratch)], LENGTH, "")
        groups: list[Group] = [windows.example(n).read() for n in range(min(count, len(windows)))]
    targets = [sum(len(sequence.ids) - 1 for sequence in group) for group in groups]

    def grade(sums: list[np.ndarray]) -> Result:
        losses = [-float(x.sum()) for x in sums]
        mean = ratio(losses, targets)
        score = float(np.exp(mean["score"]))
        figures = mean | {"score": score, "stderr": score * mean["stderr"], "tokens": sum(targets)}
        details = [{"loss": x / n, "tokens": n} for x, n in zip(losses, targets, strict=True)]
        return Result(figures, details)

    return Scored("perplexity", groups, grade)


def matches(answer: str, expected: str) -> bool:
    """A number must be the answer's last one. Text must be all of it, in any letter case."""
    expected = expected.strip()
    if _NUMBER.fullmatch(expected):
        found = _NUMBER.findall(answer)[-1:]
        return [Decimal(x.replace(",", "")) for x in found] == [Decimal(expected.replace(",", ""))]
    return len({text.strip().removesuffix(".").casefold() for text in (answer, expected)}) == 1


def exact_match(records: Iterable[Record], prompter: Prompter, max_new_tokens: int) -> Written:
    def read(entry: Entry) -> tuple[Ids, list[str]]:
        several = isinstance(entry.value("answer"), list)
        answers: Sequence[str] = entry.texts("answer") if several else [entry["answer"]]
        if not (answers and all(map(str.strip, answers))):
            raise UserError("the field 'answer' is empty.")
        return prompter.chat(entry.fields), [text.rpartition("####")[2].strip() for text in answers]

    questions = _each(records, read)

    def grade(answers: list[str]) -> Result:
        details = [
            {"answer": answer, "expected": known, "right": any(matches(answer, x) for x in known)}
            for answer, (_, known) in zip(answers, questions, strict=True)
        ]
        return Result(ratio([detail["right"] is True for detail in details]), details)

    prompts = [ids for ids, _ in questions]
    return Written(
        "exact_match", prompter, prompts, prompter.decoding(max_new_tokens or 512), grade
    )


def code(records: Iterable[Record], prompter: Prompter, max_new_tokens: int) -> Written:
    def read(e: Entry) -> tuple[Ids, str, str]:
        test = f"\n{e['test']}\ncheck({e['entry_point']})\n"
        return prompter.document(e["prompt"]), e["prompt"], test

    problems, sandbox = _each(records, read), Sandbox()

    def grade(answers: list[str]) -> Result:
        programs = [start + x + test for x, (_, start, test) in zip(answers, problems, strict=True)]
        passed = hosts.from_leader(lambda: sandbox.run_all(programs))
        details = [{"answer": x, "right": right} for x, right in zip(answers, passed, strict=True)]
        return Result(ratio(passed), details)

    decoding = prompter.decoding(max_new_tokens or 1024, _CODE_ENDINGS)
    return Written(
        "pass@1", prompter, [ids for ids, *_ in problems], decoding, grade, continues=True
    )


def samples(prompts: list[Ids], prompter: Prompter, max_new_tokens: int) -> Written:
    """Nothing is graded: the answers are for reading."""

    def grade(answers: list[str]) -> Result:
        pairs = zip(map(prompter.spelled, prompts), answers, strict=True)
        return Result({}, [{"prompt": prompt, "answer": answer} for prompt, answer in pairs])

    return Written("", prompter, prompts, prompter.decoding(max_new_tokens), grade)
