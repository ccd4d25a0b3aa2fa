"""How each multiple-choice task turns a record into a question. The prompts are OLMo's."""

import itertools
import re
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxllm.data.formats import Fields
from jaxllm.data.messages import parsed, text_of
from jaxllm.errors import UserError

LISTS = ("choices", "options", "endings")  # of the options, in a user's own task
FIELDS = (  # that tasks have, beside those of training data
    *(*LISTS, "query", "gold", "answerKey", "test", "entry_point", "goal", "sol1", "sol2", "ctx"),
    *("ctx_a", "ctx_b", "activity_label", "sentence", "option1", "option2", "question_stem"),
    *("support", "distractor1", "distractor2", "distractor3", "correct_answer", "premise"),
    *("choice1", "choice2", "sentence1", "sentence2", "hypothesis"),
    *("answerA", "answerB", "answerC"),
)


class Question(NamedTuple):
    contexts: Sequence[str]  # one for each option
    options: Sequence[str]  # each is scored after a space
    label: int


class Entry:
    """A record whose faults are named."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields

    def value(self, name: str) -> Any:
        if self.fields.get(name) is None:
            raise UserError(
                f"the field {name!r} is missing or null; it has {', '.join(self.fields)}."
            )
        return self.fields[name]

    def __getitem__(self, name: str) -> str:
        return text_of(self.value(name), f"the field {name!r}")

    def first(self, *names: str) -> str:
        """Of these names, the one that the record has."""
        return next((name for name in names if self.fields.get(name) is not None), names[0])

    def texts(self, name: str) -> list[str]:
        values = parsed(self.value(name), f"the field {name!r}")
        if not isinstance(values, list):
            raise UserError(f"the field {name!r} must be a list.")
        return [text_of(value, f"an item of {name!r}") for value in values]

    def index(self, name: str, labels: Sequence[object]) -> int:
        known = list(map(str, labels))
        if (label := self[name].strip()) not in known:
            raise UserError(f"the field {name!r} is {label!r}, and none of {', '.join(known)}.")
        return known.index(label)

    def ask(
        self, context: str, options: Sequence[str], label: str = "label", labels: Sequence = ()
    ) -> Question:
        """`labels` name the options, if their numbers from 0 do not."""
        labels = labels or range(len(options))
        if len(options) < 2 or len(labels) != len(options):
            raise UserError("a question needs two options or more, and a label for each.")
        return Question([context] * len(options), options, self.index(label, labels))

    def ask_lettered(self, context: str) -> Question:
        if not isinstance(choices := parsed(self.value("choices"), "`choices`"), dict):
            raise UserError("the field 'choices' must hold the lists `text` and `label`.")
        texts, labels = map(Entry(choices).texts, ("text", "label"))
        return self.ask(context, texts, "answerKey", labels)


def _clean(text: str) -> str:
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _tidy(text: str) -> str:
    for spaced in (" n't", " )", "( ", '" ', ' "', " '", " .", " ,"):
        text = text.replace(spaced, spaced.strip())
    return text


def _piqa(e: Entry) -> Question:
    return e.ask(f"Question: {e['goal']}\nAnswer:", [e["sol1"], e["sol2"]])


def _hellaswag(e: Entry) -> Question:
    context = f"{e['ctx_a']} {e['ctx_b'].capitalize()}" if "ctx_a" in e.fields else e["ctx"]
    return e.ask(_clean(f"{e['activity_label']}: {context}"), list(map(_clean, e.texts("endings"))))


def _winogrande(e: Entry) -> Question:
    before, gap, after = e["sentence"].partition("_")
    if not gap:
        raise UserError("the field 'sentence' has no _ for the options to fill.")
    contexts = [before + e["option1"], before + e["option2"]]
    return Question(contexts, [after.strip()] * 2, e.index("answer", (1, 2)))


def _openbook_qa(e: Entry) -> Question:
    return e.ask_lettered(e["question_stem"])


def _sciq(e: Entry) -> Question:
    options = [e["distractor1"], e["distractor2"], e["distractor3"], e["correct_answer"]]
    return Question([f"{e['support'].strip()}\nQuestion: {e['question']}\nAnswer:"] * 4, options, 3)


def _arc(e: Entry) -> Question:
    return e.ask_lettered(f"Question: {e['question']}\nAnswer:")


def _copa(e: Entry) -> Question:
    link = ("because", "therefore")[e.index("question", ("cause", "effect"))]
    options = [text[:1].lower() + text[1:] for text in (e["choice1"], e["choice2"])]
    return e.ask(f"{e['premise'].strip()[:-1]} {link}", options)


def _rte(e: Entry) -> Question:
    context = f"{e['sentence1']}\nQuestion: {e['sentence2']} True or False?\nAnswer:"
    return e.ask(context, ["True", "False"])


def _commitment_bank(e: Entry) -> Question:
    context = f"{e['premise']}\nQuestion: {e['hypothesis']}. True, False or Neither?\nAnswer:"
    return e.ask(context, ["True", "False", "Neither"])


def _mrpc(e: Entry) -> Question:
    context = (
        f"Sentence 1: {_tidy(e['sentence1'])}\nSentence 2: {_tidy(e['sentence2'])}\n"
        "Question: Do both sentences mean the same thing?\nAnswer:"
    )
    return e.ask(context, ["yes", "no"], labels=(1, 0))


def _sst2(e: Entry) -> Question:
    context = f"{_tidy(e['sentence'])}\nQuestion: Is this sentence positive or negative?\nAnswer:"
    return e.ask(context, ["negative", "positive"])


def _siqa(e: Entry) -> Question:
    context = f"Question: {e['context']} {e['question']}\nAnswer:"
    return e.ask(context, [e["answerA"], e["answerB"], e["answerC"]], labels=(1, 2, 3))


def columns(fields: Fields) -> list[str]:
    """The fields A, B, ..., if they hold the options."""
    letters = string.ascii_uppercase if "A" in fields else string.ascii_lowercase
    found = list(itertools.takewhile(lambda x: fields.get(x) not in (None, ""), letters))
    return found if len(found) > 1 and not fields.keys() & LISTS else []


def _own(e: Entry) -> Question:
    context = e[e.first("prompt", "query", "question", "context")].rstrip(" ")
    if "answerKey" in e.fields:
        return e.ask_lettered(context)
    if lettered := columns(e.fields):
        given, options = [], [e[letter] for letter in lettered]
    else:
        given, options = e.value(listed := e.first(*LISTS)), e.texts(listed)
    options = [text.removeprefix(" ") for text in options]
    name, numbers = e.first("answer", "label", "gold"), list(map(str, range(len(options))))
    ways = [numbers, list(string.ascii_uppercase), lettered]
    # A JSON number is an index, unless the options are numbers too.
    if isinstance(e.value(name), str) or (isinstance(given, list) and e.value(name) in given):
        ways.append([text.strip() for text in options])
    label = e[name].strip()
    readings = {way.index(label) for way in ways if label in way[: len(options)]}
    if len(readings) != 1:
        raise UserError(
            f"the field {name!r} is {e.value(name)!r}, which names {len(readings)} of the options. "
            "Give the right one's letter, or its index from 0."
        )
    return e.ask(
        context, options, name, [label if n in readings else "" for n in range(len(options))]
    )


class Quiz(NamedTuple):
    read: Callable[[Entry], Question]
    per_character: bool  # an option's log-probability is divided by its length
    f1: bool = False  # of the first option, in place of accuracy


OWN = Quiz(_own, True)
QUIZZES = {
    "piqa": Quiz(_piqa, True),
    "hellaswag": Quiz(_hellaswag, True),
    "winogrande": Quiz(_winogrande, False),
    "openbook_qa": Quiz(_openbook_qa, True),
    "sciq": Quiz(_sciq, False),
    "arc_easy": Quiz(_arc, False),
    "arc_challenge": Quiz(_arc, True),
    "copa": Quiz(_copa, False),
    "rte": Quiz(_rte, True),
    "commitment_bank": Quiz(_commitment_bank, False),
    "mrpc": Quiz(_mrpc, False, f1=True),
    "sst2": Quiz(_sst2, False),
    "siqa": Quiz(_siqa, True),
}
