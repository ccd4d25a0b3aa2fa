"""Every way of storing and naming data gives the same tokens."""

import csv
import functools
import gzip
import http.server
import io
import json
import threading

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from jaxllm import train
from jaxllm.data import prepare, readers, workers
from jaxllm.errors import UserError
from tests.support import ROWS

LINES = [json.dumps(row) for row in ROWS[:3]]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(LINES),
        "\n\n".join(LINES) + "\n \n",
        json.dumps(ROWS[:3]),
        json.dumps(ROWS[:3], indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS[:3]),
        "".join(f"\ufeff{line}\n" for line in LINES),
        "\n".join(LINES).replace('"question"', '"Question"').replace('"answer"', '"ANSWER "'),
    ],
    ids=[
        "bom-crlf",
        "blank-lines",
        "array",
        "indented-array",
        "indented-objects",
        "joined",
        "case",
    ],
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
        ('{"role": "user", "content": "a"}', "this is one message"),
        ('{"messages": [{"who": "user"}]}', "a message has no `role`"),
        ('{"Text": "a", "TEXT": "b"}', "two of the fields Text, TEXT differ only in letter case"),
        ('"text"', "expected an object"),
        ('{"question": "\\ud83d", "answer": "b"}', "the text holds half"),
        ('{"a":' * 100_000, "nested too deeply"),
    ],
    ids=range(10),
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


def table(delimiter):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(ROWS[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(ROWS[:3])
    return text.getvalue().encode("utf-8-sig")


PLAIN, SEMICOLONS = (table(delimiter).decode("utf-8-sig") for delimiter in ",;")
SPREADSHEETS = {
    "semicolons": SEMICOLONS,
    "tabs": table("\t").decode(),
    "excel's hint": "sep=;\r\n" + SEMICOLONS,
    "case and spaces": PLAIN.replace("question,answer", " Question ,ANSWER"),
    "title": "Maths problems\r\n\r\n" + PLAIN,
    "padded title": "Text;\r\nExported on 4 January, 2027;\r\n;\r\n" + SEMICOLONS,
    "blank lines": "\r\n" + PLAIN + " \r\n,\r\n",
    "line breaks in cells": PLAIN.replace("\r\n", "\n").replace("\n", "\r\n"),
    "spaces after commas": "question, answer\n"
    + "".join('"{question}", "{answer}"\n'.format(**row) for row in ROWS[:3]),
    "pandas' index": ",question,answer\n"
    + "".join('0,"{question}","{answer}"\n'.format(**x) for x in ROWS[:3]),
    "gaps": "prompt,completion,chosen,messages,question,answer\n"
    + "".join(',,,,"{question}","{answer}"\n'.format(**x) for x in ROWS[:3]),
    "joined": "".join(
        '\ufeffquestion,answer\n"{question}","{answer}"\n'.format(**x) for x in ROWS[:3]
    ),
}


@pytest.mark.parametrize("name", SPREADSHEETS)
def test_tables_as_people_save_them(corpus, work, name):
    path = work.path / "mes données.csv"
    path.write_text(SPREADSHEETS[name], newline="")
    assert corpus(path).summary["digest"] == corpus(ROWS[:3]).summary["digest"]


def test_columns_of_ones_own_are_found_under_a_title_and_in_any_case(corpus, work):
    text = "Aufgaben\n" + SEMICOLONS.replace("question;answer", "Frage;Lösung")
    (work.path / "a.csv").write_text(text, newline="")
    found = corpus(work.path / "a.csv", prompt="{frage}", response="{Lösung}", filter="frage != a")
    assert found.summary["digest"] == corpus(ROWS[:3]).summary["digest"]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        (
            "a.csv",
            f"Exported on 4 January, 2027\n{PLAIN}",
            "a second header. Remove it, or the title",
        ),
        ("a.csv", "kind,body\ntext,Hello\ntext,Bye\n", "among the fields kind, body"),
        ("a.csv", "text\nOne, two\n", "2 cells, but the header, on line 1, has 1"),
        ("a.csv", PLAIN.encode("utf-16"), "a.csv:1: not UTF-8"),
        ("a.csv", "sentence\nOne\nText\nTwo\n", "among the fields sentence"),
        ("a.csv", "Content\ntext\nHello\n", "a.csv:2: this looks like a second header"),
        ("a.csv", "question,answer\nQ,A\nAnswer,Question\n", "a.csv:3: this looks like a second"),
        ("a.csv", "prompt,chosen,rejected\nQ,['a' 'b'],c\n", "'chosen' holds a list as Python"),
        ("a.csv", "prompt,answer\nQ,[{'role': 'assistant'}]\n", "'answer' holds a list as Python"),
        ("a.txt", "Some text".encode("utf-16-le"), "a.txt:1: not UTF-8"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "only a Git LFS pointer"),
        ("a.xlsx", b"PK\x03\x04", "is a spreadsheet. Save it as CSV"),
    ],
    ids=range(12),
)
def test_an_ambiguous_table_is_refused(corpus, work, name, contents, message):
    (work.path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    with pytest.raises(UserError, match=message):
        corpus(work.path / name)


@pytest.mark.parametrize(
    ("name", "contents", "record"),
    [
        ("a.csv", 'text\n"Fields:\nquestion, answer"\n', {"text": "Fields:\nquestion, answer"}),
        ("a.tsv", "prompt\toutput\nQ\ttext, input\n", {"prompt": "Q", "output": "text, input"}),
    ],
    ids=range(2),
)
def test_a_row_that_names_fields_is_no_header(corpus, work, name, contents, record):
    (work.path / name).write_text(contents)
    assert corpus(work.path / name).summary["digest"] == corpus([record]).summary["digest"]


def test_the_filter_compares_values_and_a_rare_field_is_no_misspelling(corpus):
    rows = [{"text": "a", "test": x} for x in (True, "TRUE", "1.0", 1, 10, "01")] + [{"text": "b"}]
    kept = [len(corpus(rows, filter=f"test != {value}")) for value in ("true", "1", "10.0")]
    assert kept == [5, 5, 6]
    versions = [{"text": "a", "python": x} for x in ("3.1", "3.10")]
    assert len(corpus(versions, filter="python == 3.10")) == 1


def test_nulls_that_a_table_added_to_tools_are_dropped(corpus):
    def listing(**properties):
        tools = [{"name": "f", "parameters": {"properties": properties}}]
        return corpus([ROWS[0] | {"tools": tools}]).summary["digest"]

    assert listing(a={"type": "x", "enum": None}, b=None) == listing(a={"type": "x"})
    assert listing(a={"default": None}) != listing(a={})


def test_the_last_download_serves_while_the_server_is_out_of_reach(corpus, monkeypatch):
    system, address = fsspec.filesystem("memory"), "memory://set/a.jsonl"
    system.pipe_file(address, "\n".join(LINES).encode())
    assert len(corpus(address)) == 3
    system.rm(address)
    with pytest.raises(UserError, match="there is no data file"):
        corpus(address)

    def offline(*args, **options):
        raise ConnectionError("offline")

    monkeypatch.setattr(type(system), "info", offline)
    assert len(corpus(address)) == 3
    with pytest.raises(UserError, match=r"cannot read .*: offline"):
        corpus("memory://set/b.jsonl")


def write_arrow(path):
    rows = pa.Table.from_pylist(ROWS[:3])
    with pa.ipc.new_stream(path, rows.schema) as writer:
        writer.write_table(rows)


def write_zstd(path):
    with fsspec.open(path, "wt", compression="zstd") as file:
        file.write("\n".join(LINES))


WRITERS = {
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress("\n".join(LINES).encode())),
    "a.jsonl.zst": write_zstd,
    "a.csv": lambda path: path.write_bytes(table(",")),
    "a.TSV": lambda path: path.write_bytes(table("\t")),
    "a.arrow": write_arrow,
    "a.parquet": lambda path: parquet.write_table(pa.Table.from_pylist(ROWS[:3]), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format(corpus, work, name):
    path = work.path / name
    WRITERS[name](path)
    assert corpus(path).summary["digest"] == corpus(ROWS[:3]).summary["digest"]
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(UserError, match=name):
        corpus(path)


def test_table_cells_stay_as_written(work):
    path = work.path / "a.csv"
    path.write_text("question,answer\n NA ,007\n\na,b,c\n")
    records = readers.read_records(prepare.sources.Source("a.csv", path))
    assert next(records).fields == {"question": " NA ", "answer": "007"}
    with pytest.raises(UserError, match=r"a\.csv:4: 3 cells"):
        next(records)


def test_a_text_file_is_one_document_however_it_is_read(corpus, work, tokenizer, monkeypatch):
    monkeypatch.setattr(readers, "_BLOCK", 64)
    (work.path / "a.txt").write_text(ROWS[0]["answer"] * 3)
    blocks = corpus(work.path / "a.txt")
    assert len(blocks) > 2
    text = "".join(tokenizer.decode(blocks.sequence(n).ids) for n in range(len(blocks)))
    assert text == ROWS[0]["answer"] * 3 + "<|endoftext|>"


def test_folders_globs_and_splits(corpus, work):
    folder = work.path / "set"
    (folder / "data").mkdir(parents=True)
    (folder / "README.txt").write_text("About")
    for name, rows in (("train-1", ROWS[1:3]), ("train-0", ROWS[:1])):
        work.data(rows, f"set/data/{name}.jsonl")
    expected = corpus(ROWS[:3]).summary["digest"]
    assert corpus(folder).summary["digest"] == expected
    work.data(ROWS[3:5], "set/data/test-0.jsonl")
    assert (
        corpus(folder).summary["digest"]
        == corpus(folder / "*/train*").summary["digest"]
        == expected
    )
    assert len(corpus(folder, setting="data.eval")) == 2


def test_a_remote_file_is_fetched_again_when_it_changes(corpus, work):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=work.path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for count in (2, 3):
            work.data(ROWS[:count], "remote.jsonl")
            assert len(corpus(f"http://127.0.0.1:{server.server_port}/remote.jsonl")) == count
        server.shutdown()


def test_a_bare_name_is_a_hub_data_set(corpus, work, monkeypatch):
    asked, local = [], fsspec.url_to_fs(str(work.data(ROWS[:2])))
    monkeypatch.setattr(fsspec, "url_to_fs", lambda address: asked.append(address) or local)
    assert len(corpus("owner/name")) == 2
    assert asked == ["hf://datasets/owner/name"]


def test_workers_give_what_one_process_does(corpus, work, monkeypatch):
    expected = corpus(ROWS).summary["digest"]
    monkeypatch.setattr(workers, "_CHUNK_RECORDS", 2)
    assert corpus(ROWS, max_length=2000).summary["digest"] == expected
    with pytest.raises(UserError, match=r"data\.jsonl:97: cannot tell"):
        corpus([*ROWS, {"title": "a"}])


IDS = np.array([[5, 1, 0, 499], [7, 8, 9, 1], [3, 3, 3, 3]])
MASK = np.array([[1, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]], bool)


@pytest.mark.parametrize("header", [False, True])
def test_token_files(corpus, work, header):
    def write(name, array):
        np.save(work.path / name, array) if header else array.tofile(work.path / name)
        return work.path / name

    ids = write("ids.npy", IDS.astype(np.int64 if header else np.uint16))
    rows = corpus(ids, mask=write("mask.npy", MASK), max_length=4)
    found = [[x.tolist() for x in rows.sequence(n)] for n in range(len(rows))]
    assert found == [[[5, 1, 0], [0, 1, 1]], [[7, 8, 9, 1], [0, 0, 0, 1]]]
    assert rows.summary["notes"] == {"dropped: no target": 1}
    with pytest.raises(UserError, match="has 8 entries, but"):
        corpus(ids, mask=write("short.npy", MASK[:2]), max_length=4)
    with pytest.raises(UserError, match="named like a mask"):
        corpus(work.path / "*.npy", max_length=4)
    with pytest.raises(UserError, match="entry 3 is 499, outside 0 to 399"):
        corpus(ids, max_length=4, vocabulary=400)


def test_ids_past_16_bits_do_not_wrap(corpus, work):
    np.array([128000, 5, 128001], np.uint32).tofile(work.path / "ids.bin")
    rows = corpus(work.path / "ids.bin", max_length=3, vocabulary=128256)
    assert rows.sequence(0).ids.tolist() == [128000, 5, 128001]


def test_the_olmo_preset_runs_on_token_files_without_a_tokenizer(work):
    work.recipe = "sft"
    folder = work.model("olmo_original")
    (folder / "tokenizer.json").unlink()
    IDS.astype(np.uint16).tofile(work.path / "input_ids.npy")
    MASK.tofile(work.path / "label_mask.npy")
    files = {
        "data.train": work.path / "input_ids.npy",
        "data.label_mask": work.path / "label_mask.npy",
    }
    flags = work.flags(files | {"model.path": folder, "data.max_length": 4, "train.batch_size": 2})
    train.main([*flags, "--config=sft:amd-olmo-1b"])
    assert [line["targets"] for line in work.updates()] == [3, 3, 3]
    assert work.updates()[0]["learning_rate"] == pytest.approx(2e-5 * (0.1 + 0.9 / 200))


def test_structure_survives_tables(corpus, work):
    def calling(**arguments):
        call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [{"role": "user", "content": "Q"}, call]}

    rows = [calling(city="P"), calling(zone=1)]
    parquet.write_table(pa.Table.from_pylist(rows), work.path / "a.parquet")
    assert corpus(work.path / "a.parquet").summary["digest"] == corpus(rows).summary["digest"]
    (work.path / "a.csv").write_text('question,pos,neg\n[1],"[""a"", ""b""]","[""c""]"\n')
    expected = corpus([{"question": "[1]", "pos": ["a", "b"], "neg": ["c"]}], pairs=True)
    assert corpus(work.path / "a.csv", pairs=True).summary["digest"] == expected.summary["digest"]


def test_another_encoding_is_named_by_line(corpus, work):
    (work.path / "a.jsonl").write_bytes(f'{LINES[0]}\n{{"text": "é"}}\n'.encode("latin-1"))
    with pytest.raises(UserError, match=r"a\.jsonl:2: not UTF-8"):
        corpus(work.path / "a.jsonl")
