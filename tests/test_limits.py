"""Input past a limit is refused quickly, and no damaged file gets past a message."""

import gzip
import json
import random
import resource

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from jaxllm import torch_files
from jaxllm.data import limits, mixture_file, readers
from jaxllm.data.encoder import Encoder, Rules
from jaxllm.data.sources import Source
from jaxllm.errors import UserError
from jaxllm.model import tensors
from tests.support import REFERENCE, ROWS
from tests.test_chat import CHAT, TEMPLATES, WITH_TOOLS, turns

HUGE = "x" * (limits.RECORD_CHARS + 1)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz", "a.parquet"])
def test_a_huge_row_is_refused(corpus, work, name):
    path = work.path / name
    if name == "a.parquet":
        parquet.write_table(pa.table({"text": ["a", HUGE]}), path)
    else:  # a gigabyte without a line break, which is never read
        start = '{"text": "a"}\n{"text": "' if "jsonl" in name else "text\n"
        path.write_bytes(gzip.compress(start.encode()) + 64 * gzip.compress(HUGE.encode(), 1))
    with pytest.raises(UserError, match=r"2: a record is over 16,777,216 characters"):
        corpus(path)


def test_nesting_and_counts_hold_up_to_their_limits(corpus, monkeypatch):
    def calling(depth, as_text=False):
        arguments = json.loads('{"a":' * depth + "1" + "}" * depth)
        call = {"name": "f", "arguments": json.dumps(arguments) if as_text else arguments}
        return {"messages": [CHAT[1], {"role": "assistant", "tool_calls": [call]}]}

    assert len(corpus([calling(90), calling(100, as_text=True)])) == 2
    for record in (calling(100), calling(101, as_text=True)):
        with pytest.raises(UserError, match=r"jsonl:1: nested too deeply: over 100 levels"):
            corpus([record])
    with pytest.raises(UserError, match="over 10,000 messages"):
        corpus([{"messages": CHAT[1:3] * 5001}])
    monkeypatch.setattr(limits, "RECORD_CHARS", 10_000)
    with pytest.raises(UserError, match="the answers, each with the prompt, have over"):
        corpus([{"prompt": "x" * 5000, "pos": list("abcd"), "neg": ["e"]}], pairs=True)


def test_a_long_conversation_is_rendered_a_few_times_and_not_once_a_turn(tokenizer, monkeypatch):
    from jaxllm.data.chat import Chat

    tokenizer.chat_template = TEMPLATES["opens_thinking"]
    chat, calls, render = Chat(tokenizer), [], Chat._render
    monkeypatch.setattr(Chat, "_render", lambda *a, **k: calls.append(1) or render(*a, **k))
    text, spans = chat.render([], CHAT[1:3] * 200, [], set())
    assert [text[a:b] for a, b in spans] == ["Four.<|im_end|>"] * 200
    assert len(calls) == 3


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLES = (
    "{% set n = namespace(x='a') %}{% for a in range(99) %}{% set n.x = n.x ~ n.x %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (LOOPS, "takes over 0.5 s"),
        ("{{ 9 ** 999999999 }}", "takes over 0.5 s"),
        (DOUBLES, "takes over"),
        ("{{ 'a'.ljust(10 ** 10) }}", "takes over .* GiB"),
        ("{{ 'a' * 10 ** 6 }}", "characters of a far shorter text"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "fails: maximum recursion"),
        ("{{ 1 // 0 }}", "fails: .*zero"),
        ("{{ messages.__class__.__base__() }}", "fails: .*unsafe"),
        ("{% include 'tokenizer.json' %}", "fails: no loader"),
    ],
    ids=range(9),
)
def test_a_template_that_runs_away_is_stopped(corpus, tokenizer, monkeypatch, template, message):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.5)
    monkeypatch.setattr(limits, "TEMPLATE_BYTES", 2**27)
    earlier = resource.getrlimit(resource.RLIMIT_DATA)
    tokenizer.chat_template = template + TEMPLATES["plain"]
    with pytest.raises(UserError, match=f"the chat template .*{message}"):
        corpus(ROWS[:1])
    assert resource.getrlimit(resource.RLIMIT_DATA) == earlier


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        choices = [
            b"",
            rng.randbytes(1),
            data[other : other + 9],
            bytes([rng.choice(b'",;:[]{}\n*&')]),
        ]
        data[at : at + rng.randint(0, 3)] = rng.choice(choices)
    return bytes(data)


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
RECORDS = [
    {
        "messages": [*CHAT[:2], CALL, *turns(("tool", "1"), ("assistant", "A"))],
        "tools": [{"name": "f"}],
    },
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["q", "a"]]},
    {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Q"}]}], "completion": "A"},
    {"chosen": CHAT[1:3], "rejected": [CHAT[1], CHAT[4]]},
    {"chosen": "Human: Q\n\nAssistant: A", "rejected": "Human: Q\n\nAssistant: B"},
    {"question": "Q", "pos": ["A", "B"], "neg": ["C"]},
    {"text": "T"},
]
MIXTURE = b"a: &x {path: a.jsonl, weight: 2, join: true}\nb:\n  <<: *x\n  filter: a == b\n"
ENTRY = mixture_file.Entry("", "", "", "", "", "", "", "", False)


def read_all(path):
    return list(readers.read_records(Source(path.name, path)))


PARSERS = {
    "a.json": (json.dumps(RECORDS[:3], indent=1).encode(), read_all),
    "a.csv": (b'Title;\r\nQuestion;Answer\r\n"a;""b""";[1]\r\n"c\r\nd";e\r\n', read_all),
    "a.yaml": (MIXTURE, lambda path: mixture_file.entries(ENTRY._replace(path=str(path)), "")),
    "a.pt": ((REFERENCE / "merit.pt").read_bytes(), torch_files.load),
    "a.safetensors": (
        (REFERENCE / "llama3.logits").read_bytes(),
        lambda path: [np.shape(x.shape) for x in tensors.in_file(path).values()],
    ),
}


@pytest.mark.parametrize("name", PARSERS)
def test_a_damaged_file_is_read_or_refused_with_a_message(tmp_path, name):
    (data, read), rng, refused = PARSERS[name], random.Random(0), 0
    for _ in range(400):
        (tmp_path / name).write_bytes(damaged(data[:2000], rng) + data[2000:])
        try:
            read(tmp_path / name)
        except UserError as error:
            refused += 1
            assert name in str(error)
    assert 0 < refused < 400


def altered(value, rng):
    """With one part, at any depth, replaced by something of another kind."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.25:
        return rng.choice([None, "", " ", 0, 1.5, True, [], {}, [[]], [None], "[{}]", *CHAT, CHAT])
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = altered(copy[key], rng)
    if rng.random() < 0.1:
        del copy[key]
    return copy


@pytest.mark.parametrize("rules", [{}, {"pairs": True}, {"raw": True}], ids=str)
def test_a_record_of_any_form_gives_targets_or_a_message(tokenizer, rules):
    tokenizer.chat_template = WITH_TOOLS
    encoder, rng, refused = Encoder(tokenizer, Rules(2048, **rules)), random.Random(0), 0
    for _ in range(1500):
        fields = altered(altered(rng.choice(RECORDS), rng), rng)
        try:
            chunk = encoder.encode([readers.Record(fields, "here")] * isinstance(fields, dict))
        except UserError as error:
            refused += 1
            assert str(error).startswith("here: ")
        else:
            assert (chunk.sequences["targets"] > 0).all()
    assert 0 < refused < 1500
