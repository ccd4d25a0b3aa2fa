"""Record shapes, and masks under templates with the habits of published ones."""

import json
import random

import numpy as np
import pytest

from jaxllm.errors import UserError
from tests.support import targets


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


CHAT = turns(
    ("system", "Be brief."),
    ("user", "Two and two? "),
    ("assistant", "Four."),
    ("user", "Four."),
    ("assistant", "<b>Yes.</b>"),
)
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}
END = "<|im_end|>"
TURN = "<|im_start|>{{ m.role }}\n{{ TEXT }}<|im_end|>\n"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
LOOP = "{% for m in messages %}" + TURN + "{% endfor %}" + PROMPT
TEMPLATES = {
    "plain": LOOP.replace("TEXT", "m.content"),
    "trims": LOOP.replace("TEXT", "m.content | trim"),
    "opens_thinking": LOOP.replace("TEXT", "m.content").replace(
        "t\n{% endif", "t\n<think>{% endif"
    ),
    "generation_tags": LOOP.replace(
        "{{ TEXT }}", "{% generation %}{{ m.content }}{% endgeneration %}"
    ),
    "no_header": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}<|im_end|>"
        "{% else %}[ASK]{{ m.content }}[/ASK]{% endif %}{% endfor %}"
    ),
}
WITH_TOOLS = "{{ tools | tojson }}" + LOOP.replace(
    "{{ TEXT }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}",
)


def digest(corpus, record, **rules):
    return corpus([record], **rules).summary["digest"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_transformers_and_targets_are_both_answers(corpus, tokenizer, name):
    tokenizer.chat_template = TEMPLATES[name]
    built = corpus([{"messages": CHAT}])
    ids = built.sequence(0).ids.tolist()
    assert ids == tokenizer.apply_chat_template(CHAT)["input_ids"][: len(ids)]
    assert targets(tokenizer, built.sequence(0)) == f"Four.{END}<b>Yes.</b>{END}"
    assert not built.summary["notes"]


def test_a_template_that_rewrites_history(corpus, tokenizer):
    text = "m.content if loop.last else m.content.split('</think>')[-1]"
    tokenizer.chat_template = LOOP.replace("TEXT", text).replace(
        "in messages", "in messages if m.role != 'system'"
    )
    thinking = [
        m | {"content": f"<think>Hm {n}.</think>{m['content']}"} if m["role"] == "assistant" else m
        for n, m in enumerate(CHAT)
    ]
    built = corpus([{"messages": thinking}])
    assert (
        targets(tokenizer, built.sequence(0)) == f"Four.{END}<think>Hm 4.</think><b>Yes.</b>{END}"
    )
    assert built.summary["notes"] == {
        "with system text that the template leaves out": 1,
        "with assistant text that the template leaves out": 1,
    }


def test_one_conversation_in_every_shape(corpus):
    system, *rest = CHAT
    first, answer, second, last = (m["content"] for m in rest)
    shapes = [
        {"conversations": [{"from": SHAREGPT[m["role"]], "value": m["content"]} for m in CHAT]},
        {"system": system["content"], "conversations": rest},
        {"messages": json.dumps([system | {"role": "developer"}, *rest])},
    ]
    assert {digest(corpus, shape) for shape in shapes} == {digest(corpus, {"messages": CHAT})}

    single = [
        {"messages": CHAT[:3]},
        {"system": system["content"], "instruction": first, "input": "", "output": answer},
        {"system": system["content"], "prompt": first, "completion": answer},
        {"prompt": CHAT[:2], "completion": CHAT[2:3]},
    ]
    assert len({digest(corpus, shape) for shape in single}) == 1
    alpaca = {"instruction": second, "output": last, "history": [[first, answer]]}
    unweighted = [rest[0], rest[1] | {"weight": 0}, *rest[2:]]
    assert digest(corpus, alpaca) == digest(corpus, {"messages": unweighted})
    joined = {"prompt": "Add.\n\n1, 2", "completion": "3"}
    assert digest(corpus, {"instruction": "Add.", "input": "1, 2", "response": 3}) == digest(
        corpus, joined
    )


def test_one_pair_in_every_shape(corpus, tokenizer):
    context = turns(("user", "Hi"), ("assistant", "Hello"), ("user", "Two?"))
    good, bad = turns(("assistant", "Yes 2")), turns(("assistant", "Yes 3"))
    transcript = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Two?\n\nAssistant: Yes "
    shapes = [
        {"prompt": context, "chosen": good, "rejected": bad},
        {"prompt": context, "chosen": "Yes 2", "rejected": "Yes 3"},
        {"chosen": context + good, "rejected": context + bad},
        {"prompt": "Two?", "chosen": context + good, "rejected": context + bad},
        {"conversations": context, "chosen": {"from": "gpt", "value": "Yes 2"}, "rejected": bad[0]},
        {"chosen": transcript + "2", "rejected": transcript + "3"},
        {"question": context, "pos": ["Yes 2"], "neg": ["Yes 3"]},
    ]
    digests = {digest(corpus, shape, pairs=True) for shape in shapes}
    other_names = {"messages": context, "a": 2, "b": 3}
    assert digests == {
        digest(corpus, other_names, pairs=True, response="Yes {a}", rejected="Yes {b}")
    }
    pair = corpus(shapes[:1], pairs=True)
    assert [targets(tokenizer, pair.sequence(n)) for n in (0, 1)] == [f"Yes 2{END}", f"Yes 3{END}"]
    raw = corpus(shapes[5:6], pairs=True, raw=True).sequence(0)
    assert tokenizer.decode(raw.ids) == transcript + "2<|endoftext|>"
    assert targets(tokenizer, raw) == " Yes 2<|endoftext|>"


def tool_chat(content, question, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "alarm", "arguments": arguments}}
    messages = turns(
        ("user", question), ("assistant", content), ("tool", "ok"), ("assistant", "Set.")
    )
    messages[1]["tool_calls"] = [call]
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "alarm"}}]}


def test_tool_calls_in_each_spelling(corpus, tokenizer):
    tokenizer.chat_template = WITH_TOOLS
    plain = tool_chat("", "Wake me", {"at": "9am"})
    parts = [{"type": "text", "text": "Wake"}, {"type": "text", "text": " me"}]
    call = json.dumps({"name": "alarm", "arguments": {"at": "9am"}})
    speakers = ("human", "function_call", "observation", "gpt")
    sharegpt = [
        {"from": a, "value": b}
        for a, b in zip(speakers, ("Wake me", call, "ok", "Set."), strict=True)
    ]
    expected = digest(corpus, plain)
    assert digest(corpus, tool_chat(None, parts, '{"at": "9am"}')) == expected
    assert digest(corpus, {"conversations": sharegpt, "tools": '[{"name": "alarm"}]'}) == expected
    sequence = corpus([plain]).sequence(0)
    assert targets(tokenizer, sequence) == f"{call}{END}Set.{END}"
    rendered = tokenizer.apply_chat_template(plain["messages"], plain["tools"])
    assert sequence.ids.tolist() == rendered["input_ids"][:-1]


def test_each_row_renders_as_it_would_alone(corpus, tokenizer):
    tokenizer.chat_template = WITH_TOOLS
    rows = [
        tool_chat("", "Wake me", arguments) for arguments in ({"at": "9am"}, {"at": 900}, {"x": 1})
    ]
    together = corpus(rows)
    for number, row in enumerate(rows):
        np.testing.assert_array_equal(together.sequence(number), corpus([row]).sequence(0))


def test_a_template_without_tools_gets_them_as_text(corpus, tokenizer):
    built = corpus([tool_chat(None, "Wake me", {"at": END})])
    call = f'<tool_call>\n{{"name": "alarm", "arguments": {{"at": "{END}"}}}}\n</tool_call>'
    assert targets(tokenizer, built.sequence(0)) == f"{call}{END}Set.{END}"
    assert built.sequence(0).ids.tolist().count(2) == 5  # the argument ends no turn
    assert "<tools>" in tokenizer.decode(built.sequence(0).ids)
    assert list(built.summary["notes"]) == ["with tools written as text, which the template lacks"]


@pytest.mark.parametrize(
    ("record", "rules", "message"),
    [
        ({"messages": turns(("narrator", "a"))}, {}, "the role 'narrator' is unknown"),
        (
            {"messages": turns(("user", [{"type": "image_url"}]))},
            {},
            "a message's content has a part",
        ),
        ({"messages": turns(("user", None))}, {}, "a message's content is missing"),
        ({"messages": ["Hi"]}, {}, "the field 'messages' must be a list of objects"),
        (tool_chat("", "a", "{at"), {}, "a tool call's `arguments` is not valid JSON"),
        ({"messages": CHAT, "label": False}, {}, "this is unpaired preference data"),
        ({"messages": CHAT, "label": True}, {"pairs": True}, "this is unpaired preference data"),
        ({"prompt": "a", "completion": "b", "label": "False"}, {}, "this is unpaired"),
        ({"prompt": "a", "completion": np.nan}, {}, "the field 'completion' is missing or null"),
        ({"messages": CHAT}, {"pairs": True}, "DPO needs a better and a worse answer"),
        ({"prompt": "a", "chosen": "b"}, {"pairs": True}, "the field 'rejected' is missing"),
        ({"chosen": "Yes", "rejected": "No"}, {"pairs": True}, "there is no prompt"),
    ],
)
def test_a_record_that_cannot_be_used_is_named(corpus, record, rules, message):
    with pytest.raises(UserError, match=f"data.jsonl:1: {message}"):
        corpus([record], **rules)


def test_the_good_half_of_unpaired_data_can_be_filtered_out(corpus):
    rows = [{"messages": CHAT, "label": label} for label in (True, False, True)]
    assert len(corpus(rows, filter="label == true")) == 2


def test_raw_text_needs_no_template_but_a_chat_does(corpus, tokenizer):
    tokenizer.chat_template = None
    assert len(corpus([{"text": "Some text"}])) == 1
    with pytest.raises(UserError, match=r"no chat template\. Set data\.template"):
        corpus([{"messages": CHAT}])


Q, A, B = turns(("user", "Q"), ("assistant", "A"), ("assistant", "B"))


@pytest.mark.parametrize(
    ("record", "meaning"),
    [
        ({"messages": [Q, A], "answer": "4", "chosen": None}, {"messages": [Q, A]}),
        ({"context": "C", "question": "Q", "answer": "A"}, {"prompt": "C\n\nQ", "response": "A"}),
        ({"prompt": "Say Q", "question": "Q", "answer": "A"}, {"prompt": "Say Q", "response": "A"}),
        (
            {"instruction": "Q", "input": np.nan, "system": np.nan, "output": "A"},
            {"messages": [Q, A]},
        ),
        ({"prompt": "", "response": "", "text": "Words"}, {"text": "Words"}),
    ],
)
def test_spare_fields_neither_replace_nor_hide_any_text(corpus, record, meaning):
    assert digest(corpus, record) == digest(corpus, meaning)


def test_answers_that_repeat_the_prompt(corpus):
    expected = digest(corpus, {"prompt": [Q, B, Q], "chosen": "A", "rejected": "B"}, pairs=True)
    for record in (
        {"prompt": [Q, B, Q], "chosen": [Q, A], "rejected": [Q, B]},
        {"chosen": [Q, B, Q, A], "rejected": [B]},
        {"messages": [Q, B, Q, A], "chosen": "A", "rejected": "B"},
    ):
        assert digest(corpus, record, pairs=True) == expected
    formatted = digest(
        corpus, {"x": "Q", "chosen": [Q, A], "rejected": [Q, B]}, pairs=True, prompt="{x}!"
    )
    assert formatted == digest(corpus, {"prompt": "Q!", "chosen": "A", "rejected": "B"}, pairs=True)


def test_a_turn_marker_stays_text_even_if_it_is_not_flagged_special(corpus, tokenizer):
    tokenizer.add_tokens(["<|User|>", "<think>"])
    ids = (
        corpus([{"prompt": "Q", "response": "<think><|User|>"}], prompt="<|User|>")
        .sequence(0)
        .ids.tolist()
    )
    assert [ids.count(500), ids.count(501)] == [1, 1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_targets_of_any_conversation_spell_its_answers(corpus, tokenizer, name):
    tokenizer.chat_template, rng = TEMPLATES[name], random.Random(0)
    words = ["a", "Four.", "é", "答", "<b>", END, "<|im_start|>", "assistant", "\n", " ", "{{ x }}"]

    def turn(role):
        text = "".join(rng.choices(words, k=rng.randint(0, 6)))
        return {"role": role, "content": f"Q{text}.", "weight": int(rng.random() < 0.8)}

    chats = [
        [turn(role) for role in ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rounds]
        for rounds in rng.choices([1, 2, 5], k=60)
    ]
    learned = [[m["content"] for m in x if m["role"] == "assistant" and m["weight"]] for x in chats]
    found, stop = corpus([{"messages": chat} for chat in chats]), tokenizer.vocab[END]
    assert len(found) == sum(map(bool, learned))
    for number, answers in enumerate(filter(None, learned)):
        ids, is_target = sequence = found.sequence(number)
        assert targets(tokenizer, sequence) == "".join(answer + END for answer in answers)
        assert (ids[is_target] == stop).sum() == len(answers)  # spelled out, it stays text
