"""From files to tokens and targets."""

import pytest
from tokenizers import processors

from jaxllm.data import readers
from jaxllm.errors import UserError
from tests.support import ROWS, targets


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
    assert filtered.summary["notes"] == {
        "dropped: data.filter": 1,
        "kept, since they lack data.filter's field 'split'": 1,
    }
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
    first = work.job().data.parts[0].corpus
    monkeypatch.setattr(readers, "read_records", None)
    assert work.job({"run_dir": work.path / "other"}).data.parts[0].corpus.folder == first.folder


def test_long_text_is_split_and_nothing_is_lost(corpus, tokenizer):
    text = " The first line.\n\n<|im_end|>" + "more words " * 40
    windows = corpus([{"text": text}], max_length=32)
    sequences = [windows.sequence(n) for n in range(len(windows))]
    ids = [sequences[0].ids[0], *(i for s in sequences for i in s.ids[s.is_target])]
    assert ids == [*tokenizer(text)["input_ids"], 0]  # in raw text, <|im_end|> is the token
    assert windows.summary["notes"] == {"split into windows of data.max_length=32": 1}


def test_a_pair_that_differs_only_past_the_limit_is_dropped(corpus, tokenizer):
    late = {"prompt": "Q", "chosen": "Z" * 40 + "a", "rejected": "Z" * 40 + "b"}
    early = {"prompt": "Q", "chosen": "X" + "Z" * 40, "rejected": "W" + "Z" * 40}
    pairs = corpus([late, early], raw=True, pairs=True, max_length=32)
    assert (
        pairs.summary["notes"]["dropped: the answers do not differ within data.max_length=32"] == 1
    )
    assert [targets(tokenizer, pairs.sequence(n)) for n in range(2)] == [
        "X" + "Z" * 30,
        "W" + "Z" * 30,
    ]


def test_both_answers_have_one_prompt_when_only_one_merges_with_it(corpus, tokenizer):
    pairs = corpus([{"prompt": "Answer: ", "chosen": "the", "rejected": "~"}], raw=True, pairs=True)
    chosen, rejected = (pairs.sequence(n) for n in range(2))
    assert chosen.ids[~chosen.is_target].tolist() == rejected.ids[~rejected.is_target].tolist()
    assert [targets(tokenizer, x) for x in (chosen, rejected)] == [
        " the<|endoftext|>",
        " ~<|endoftext|>",
    ]
