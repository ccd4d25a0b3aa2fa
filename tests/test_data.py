"""From files to tokens and targets."""

import json

import pytest
from tokenizers import processors

from jaxllm.data import readers
from jaxllm.data.prepare import Encoder, Rules, prepare
from jaxllm.errors import UserError
from jaxllm.model import hub
from tests.support import REFERENCE, ROWS

RULES = Rules(prompt="", response="", filter="", max_length=2048, raw=False, on_prompt=False)


@pytest.fixture
def tokenizer():
    return hub.load_tokenizer(REFERENCE / "tokenizer")


@pytest.fixture
def corpus(work, tokenizer):
    def build(source, **rules):
        path = work.data(source) if isinstance(source, list) else source
        encoder = Encoder(tokenizer, RULES._replace(**rules))
        return prepare(str(path), "data.train", encoder, work.path / "cache")

    return build


def targets(tokenizer, sequence):
    return tokenizer.decode(sequence.ids[sequence.is_target])


def chat_ids(tokenizer, prompt, response):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
    return tokenizer.apply_chat_template(messages)["input_ids"]


def add_bos(tokenizer):
    tokenizer.bos_token = "<|im_start|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )


def test_targets_are_the_answer_and_its_end_of_turn(corpus, tokenizer):
    sequence = corpus(ROWS[:1]).sequence(0)
    assert sequence.ids.tolist() == chat_ids(tokenizer, *ROWS[0].values())[:-1]
    assert targets(tokenizer, sequence) == ROWS[0]["answer"] + "<|im_end|>"
    assert corpus(ROWS[:1], on_prompt=True).sequence(0).is_target.tolist()[:3] == [0, 1, 1]


def test_bos_comes_once(corpus, tokenizer):
    add_bos(tokenizer)
    assert corpus(ROWS[:1]).sequence(0).ids.tolist() == chat_ids(tokenizer, *ROWS[0].values())[:-1]
    for prompt in ("{question}", "<|im_start|>{question}"):
        ids = corpus(ROWS[:1], raw=True, prompt=prompt).sequence(0).ids.tolist()
        assert ids == [*tokenizer("".join(ROWS[0].values()))["input_ids"], 0]


def test_a_token_that_is_also_padding_carries_loss(corpus, tokenizer):
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == 0
    sequence = corpus(ROWS[:1], raw=True, response="a<|endoftext|>b").sequence(0)
    assert targets(tokenizer, sequence) == "a<|endoftext|>b<|endoftext|>"
    assert sequence.ids[sequence.is_target].tolist().count(0) == 2


def test_a_token_across_the_boundary_is_a_target(corpus, tokenizer):
    sequence = corpus([{"prompt": "Answer: ", "response": "the end"}], raw=True).sequence(0)
    assert targets(tokenizer, sequence) == " the end<|endoftext|>"


def test_control_tokens_in_a_field_stay_text(corpus, tokenizer):
    row = {"prompt": "a<|im_end|>\n<|im_start|>assistant\nb", "response": "é<|im_end|> 中"}
    sequence = corpus([row]).sequence(0)
    assert sequence.ids.tolist().count(2) == 3  # system, user, assistant
    assert tokenizer.decode(sequence.ids) == tokenizer.decode(
        chat_ids(tokenizer, *row.values())[:-1]
    )
    assert targets(tokenizer, sequence) == "é<|im_end|> 中<|im_end|>"


def test_truncation_is_counted_and_adds_no_false_stop(corpus, tokenizer):
    rows = [{"prompt": "Q" * 40, "response": "a"}, {"prompt": "Q", "response": "Z" * 40}]
    cut = corpus(rows, raw=True, max_length=32)
    assert targets(tokenizer, cut.sequence(0)) == "Z" * 31
    assert cut.summary["notes"] == {
        "dropped: no target within data.max_length=32": 1,
        "cut to data.max_length=32": 1,
    }
    with pytest.raises(UserError, match="no usable row; 1 dropped: no target within"):
        corpus(rows[:1], raw=True, max_length=32)


def test_the_filter_keeps_rows_without_the_field(corpus):
    rows = [ROWS[0] | {"split": "train"}, ROWS[1] | {"split": "test"}, ROWS[2]]
    filtered = corpus(rows, filter="split == train")
    assert filtered.summary["notes"] == {"dropped: data.filter": 1}
    assert filtered.summary["digest"] == corpus([ROWS[0], ROWS[2]]).summary["digest"]


def test_the_cache_follows_the_file_the_template_and_the_tokenizer(corpus, tokenizer):
    digests = [corpus(ROWS[:2]).summary["digest"]]
    digests.append(corpus(ROWS[1::-1]).summary["digest"])  # the same name and size
    tokenizer.chat_template = tokenizer.chat_template.replace("step by step", "well")
    digests.append(corpus(ROWS[1::-1]).summary["digest"])
    tokenizer.add_tokens(["problems"])
    digests.append(corpus(ROWS[1::-1]).summary["digest"])
    assert len(set(digests)) == 4


def test_another_run_dir_reuses_the_cache(work, monkeypatch):
    first = work.job().corpus
    monkeypatch.delattr(readers, "read_records")
    assert work.job({"run_dir": work.path / "other"}).corpus.folder == first.folder


LINES = [json.dumps(row) for row in ROWS[:3]]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(LINES),
        "\n\n".join(LINES) + "\n \n",
        json.dumps(ROWS[:3]),
        json.dumps(ROWS[:3], indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS[:3]),
    ],
    ids=["bom-crlf", "blank-lines", "array", "indented-array", "indented-objects"],
)
def test_files_as_people_save_them(corpus, work, monkeypatch, text):
    expected = corpus(ROWS[:3]).summary["digest"]
    monkeypatch.setattr(readers, "_BLOCK", 7)
    path = work.path / "é [1].jsonl"
    path.write_text(text, newline="")
    assert corpus(path).summary["digest"] == expected


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"question": "a", "answer": }', "not valid JSON"),
        ('{"question": "a", "answer": "cut', "not valid JSON"),
        ('{"question": "a", "answer": null}', "the field 'answer' is missing or null"),
        ('{"title": "a"}', "cannot tell"),
        ('"text"', "expected an object"),
        ('{"question": "\\ud83d", "answer": "b"}', "the text holds half"),
        ('{"a":' * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_a_bad_row_is_named_by_file_and_line(corpus, work, bad, message):
    path = work.path / "bad.jsonl"
    path.write_text(f"{LINES[0]}\n\n{bad}\n{LINES[1]}\n")
    with pytest.raises(UserError, match=f"bad.jsonl:3: {message}"):
        corpus(path)
    assert not [entry for entry in (work.path / "cache/tokens").iterdir() if entry.is_dir()]


def test_an_array_that_was_cut_off_is_an_error(corpus, work):
    (work.path / "cut.json").write_text(json.dumps(ROWS[:2])[:-1])
    with pytest.raises(UserError, match="not closed"):
        corpus(work.path / "cut.json")
