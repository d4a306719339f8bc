"""Conversations as people save them."""

import gzip
import json
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.chats import (
    CHAT_FLAGS,
    USING_A_TOOL,
    build_chats,
    chat,
    marked_texts,
    write_chats,
)
from tests.support.commands import build, run_prep
from tests.support.corpus import jsonl, manifest_of

OTHER_CALL = {"type": "function", "function": {"name": "f", "arguments": {"city": "Zoë"}}}
RECORDS = [
    {"messages": chat("Q", "雨", system="S"), "tools": None},
    {"messages": USING_A_TOOL, "tools": [{"name": "add"}]},
    {"messages": [*chat("Q"), {"role": "assistant", "tool_calls": [OTHER_CALL]}], "tools": None},
]
FLAGS = ("--tokenizer", "bytes", "--val-fraction", 0)
Q_AND_A = "‹im_start›user\nQ‹im_end›\n‹im_start›assistant\n⟦A‹im_end›⟧\n"


def as_strings(record):
    return {key: value and json.dumps(value) for key, value in record.items()}


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("inner.jsonl", jsonl(RECORDS))


def write_arrow(path):
    table = pa.Table.from_pylist(RECORDS)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


WRITERS = {
    "array.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "packed.jsonl.gz": lambda path: path.write_bytes(gzip.compress(jsonl(RECORDS))),
    "windows.jsonl": lambda path: path.write_text(
        jsonl(RECORDS).decode() + "\n", "utf-16", newline="\r\n"
    ),
    "strings.jsonl": lambda path: path.write_bytes(jsonl(map(as_strings, RECORDS))),
    "structs.parquet": lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path),
    "strings.parquet": lambda path: pq.write_table(
        pa.Table.from_pylist(list(map(as_strings, RECORDS))), path
    ),
    "saved.arrow": write_arrow,
    "archive.zip": write_zip,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_what_json_lines_gives(tmp_path, name):
    build_chats(tmp_path, RECORDS)
    WRITERS[name](tmp_path / name)
    build(tmp_path / name, "--out", tmp_path / "other", *CHAT_FLAGS, *FLAGS)
    assert marked_texts(tmp_path / "other") == marked_texts(tmp_path / "data")
    assert (
        '"arguments": {"city": "Zoë"}}</tool_call>‹im_end›⟧' in marked_texts(tmp_path / "other")[2]
    )


@pytest.mark.parametrize(
    "messages",
    [
        [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
        [{"from": "Human", "value": "Q", "weight": None}, {"from": "GPT", "value": "A"}],
        [{"role": "USER", "content": ["Q"]}, {"role": "model", "content": "A", "id": 7}],
        chat([{"type": "input_text", "text": "Q"}], [{"type": "text", "text": "A", "image": None}]),
    ],
)
def test_other_spellings_of_a_conversation(tmp_path, messages):
    build_chats(tmp_path, [messages])
    assert marked_texts(tmp_path / "data") == [Q_AND_A]


def test_messages_as_a_string_are_not_taken_for_text_in_a_large_file(tmp_path):
    build_chats(tmp_path, [{"messages": json.dumps(chat("Q" * 3000, "A"))}] * 100)
    assert set(marked_texts(tmp_path / "data")) == {Q_AND_A.replace("Q", "Q" * 3000)}


def test_sharegpts_calls_and_observations(tmp_path):
    call = json.dumps({"name": "add", "arguments": {"x": 1}})
    said = {"human": "1+1?", "function_call": call, "observation": "two", "gpt": "It is 2."}
    build_chats(tmp_path, [[{"from": who, "value": said[who]} for who in said], USING_A_TOOL])
    first, second = marked_texts(tmp_path / "data")
    assert first == second


def test_the_field_may_be_nested_and_the_records_wrapped(tmp_path):
    (tmp_path / "all.json").write_text(json.dumps({"data": [{"a": {"turns": chat("Q", "A")}}]}))
    start = ["build", tmp_path / "all.json", "--out", tmp_path / "data", *FLAGS]
    advice = "--records data --messages-field a.turns"
    assert advice in run_prep(*start).stderr
    assert run_prep(*start, *advice.split()).returncode == 0
    assert marked_texts(tmp_path / "data") == [Q_AND_A]


@pytest.mark.parametrize("name", ["structs.parquet", "array.json", "packed.jsonl.gz"])
@pytest.mark.parametrize("flags", [(), ("--text-field", "messages"), ("--messages-field", "chat")])
def test_an_error_about_a_field_of_messages_suggests_the_key(tmp_path, name, flags):
    WRITERS[name](tmp_path / name)
    done = run_prep("build", tmp_path / name, "--out", tmp_path / "data", *FLAGS, *flags)
    assert done.returncode == 1 and "--messages-field messages" in done.stderr


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("hello", "a string that is not JSON"),
        ({"role": "user"}, "an object, not a list"),
        (["Q", "A"], "message 1 is a string, not an object"),
        ([{"content": "Q"}], 'message 1 has no "role" or "from"'),
        ([*chat("Q"), {"role": "assistant", "said": "A"}], 'message 2 has no "content" or "value"'),
        ([{"role": "tool", "content": "", "a": json.loads("[" * 400 + "]" * 400)}], "100 levels"),
        (chat("Q", 42), "the content of message 2 is a number"),
        (chat([{"type": "image", "url": "a.png"}], "A"), 'a part of type "image"'),
    ],
)
def test_a_bad_conversation_is_named_by_line_and_stops_the_build(tmp_path, messages, problem):
    source = write_chats(tmp_path / "chats.jsonl", [chat("Q", "A"), {"messages": messages}])
    start = ["build", source, "--out", tmp_path / "data", *CHAT_FLAGS, *FLAGS]
    done = run_prep(*start)
    assert done.returncode == 1 and "line 2" in done.stderr and problem in done.stderr
    assert run_prep(*start, "--max-bad", 1).returncode == 0
    assert marked_texts(tmp_path / "data") == [Q_AND_A]


def test_broken_characters_are_repaired_or_refused_as_in_plain_text(tmp_path):
    line = json.dumps({"messages": chat("Q", "A#"), "note": "%"}).encode() + b"\n"
    lines = [
        line.replace(b"#", b"\\ud83d"),
        line.replace(b"%", b"\xff"),
        line.replace(b"#", b"\xff"),
    ]
    (tmp_path / "chats.jsonl").write_bytes(b"".join(lines))
    build(tmp_path / "chats.jsonl", "--out", tmp_path / "data", *CHAT_FLAGS, *FLAGS, "--max-bad", 1)
    records = manifest_of(tmp_path / "data")["records"]
    assert (records["repaired"], records["dropped"]["bad"]) == (1, 1)
    expected = [Q_AND_A.replace("A", "A\ufffd"), Q_AND_A.replace("A", "A#")]
    assert marked_texts(tmp_path / "data") == expected


@pytest.mark.parametrize("name", ["long.jsonl", "long.parquet"])
def test_a_conversation_past_the_limit_is_a_bad_record(tmp_path, name):
    records = [{"messages": chat("Q", "A")}, {"messages": chat("Q", "A" * 3000)}]
    write_chats(tmp_path / "long.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "long.parquet")
    flags = [*CHAT_FLAGS, *FLAGS, "--max-record-mb", 0.002]
    done = run_prep("build", tmp_path / name, "--out", tmp_path / "data", *flags)
    assert done.returncode == 1 and "--max-record-mb raises it" in done.stderr


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("a.csv", "messages\nhello\n", "Save the conversations as JSON Lines"),
        ("a.jsonl", '{"role": "user", "content": "Q"}\n', "Each record is one message"),
        ("a.jsonl", '{"body": "Plain words."}\n', "--text-field body"),
    ],
)
def test_a_file_with_no_conversations_says_what_to_do(tmp_path, name, text, advice):
    (tmp_path / name).write_text(text)
    done = run_prep("build", tmp_path / name, "--out", tmp_path / "data", *CHAT_FLAGS, *FLAGS)
    assert done.returncode == 1 and advice in done.stderr


@pytest.mark.parametrize(
    "setting", ["source.target_field=a", "clean.template=x{text}", 'clean.steps=["c4"]']
)
def test_a_setting_for_other_kinds_of_document_is_refused(tmp_path, setting):
    source = write_chats(tmp_path / "chats.jsonl", [chat("Q", "A")])
    done = run_prep("build", source, "--out", tmp_path / "data", *CHAT_FLAGS, "--set", setting)
    assert done.returncode == 2 and setting.partition("=")[0].partition(".")[2] in done.stderr
