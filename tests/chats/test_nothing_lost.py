"""All that a record says reaches the tokens, or the record is bad."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.chats import (
    ADD,
    CALL,
    CHAT_FLAGS,
    USING_A_TOOL,
    build_chats,
    byte_tokenizer,
    chat,
    marked_texts,
    untagged,
    write_chats,
)
from tests.support.commands import build, run_prep
from tests.support.corpus import write_jsonl

FLAGS = ("--tokenizer", "bytes", "--val-fraction", 0)
QUESTION, ANSWER = chat("Q", "A")
CALLED = '<tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call>'


def looping(body, condition="true"):
    start = f"{{% for m in messages if {condition} %}}"
    return start + "<|head|>{{ m.role }}:" + body + "<|end|>{% endfor %}"


def with_calls(each, calls="m.tool_calls"):
    return looping(
        f"{{{{ m.content }}}}{{% for c in {calls} %}}{{{{ c.function.name }}}}{each}{{% endfor %}}"
    )


PLAIN = looping("{{ m.content }}")
AS_JSON = "{{ c.function.arguments | tojson }}"


def turns(folder):
    """Each conversation in ChatML, with its markers written briefly."""
    texts = [text.replace("‹im_start›", "") for text in marked_texts(folder / "data")]
    return [text.replace("‹im_end›", ".").replace("\n", "|") for text in texts]


def printed(folder, template, *chats, flags=()):
    build_chats(folder, chats, *flags, tokenizer=byte_tokenizer(folder / "model", template))
    return marked_texts(folder / "data")


def refusal(folder, record, *flags, template=None):
    """The build stops at the second record, and goes on without it under --max-bad."""
    source = write_chats(folder / "chats.jsonl", [chat("Q", "A"), record])
    model = byte_tokenizer(folder / "model", template)
    start = ["build", source, "--out", folder / "data", *CHAT_FLAGS, *FLAGS, "--tokenizer", model]
    done = run_prep(*start, *flags)
    assert done.returncode == 1 and "line 2: " in done.stderr
    assert build(*start[1:], *flags, "--max-bad", 1)["records"]["dropped"]["bad"] == 1
    return done.stderr


def calling(*arguments):
    calls = [CALL | {"function": {"name": "add", "arguments": each}} for each in arguments]
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ([{"role": "user", "value": "Q"}, {"role": "assistant", "value": "A"}], "user|Q.|"),
        ([{"role": "prompter", "text": "Q"}, {"role": "assistant", "text": "A"}], "user|Q.|"),
        ([{"role": "user", "content": None, "value": "Q"}, ANSWER], "user|Q.|"),
        ([{"role": "user", "parts": [{"text": "Q"}]}, ANSWER], "user|Q.|"),
        (chat([{"type": "text", "value": "Q"}], "A"), "user|Q.|"),
        ([json.dumps(QUESTION), json.dumps(ANSWER)], "user|Q.|"),
        ([QUESTION, {"role": "assistant", "content": None, "refusal": "A"}], "user|Q.|"),
        ({"system": "S", "messages": chat("Q", "A")}, "system|S.|user|Q.|"),
        ({"System": "S", "messages": chat("Q", "A")}, "system|S.|user|Q.|"),
        ({"systemInstruction": {"parts": ["S"]}, "messages": chat("Q", "A")}, "system|S.|user|Q.|"),
        ({"system": {"os": "S"}, "images": [], "messages": chat("Q", "A")}, "user|Q.|"),
        ({"system": "", "messages": chat("Q", "A")}, "user|Q.|"),
        ({"system_prompt": "S", "messages": chat("Q", "A", system="S")}, "system|S.|user|Q.|"),
        ({"system": "S", "messages": chat("Q", "A", system="T")}, "system|S||T.|user|Q.|"),
    ],
)
def test_what_has_one_plain_meaning_is_read(tmp_path, record, expected):
    build_chats(tmp_path, [record])
    assert turns(tmp_path) == [f"{expected}assistant|⟦A.⟧|"]


def test_calls_in_the_older_form_and_as_parts(tmp_path):
    function = {"name": "add", "arguments": '{"x": 1}'}
    older = [QUESTION, {"role": "assistant", "content": None, "function_call": function}]
    older += [{"role": "function", "name": "add", "content": "two"}, ANSWER]
    use = {"type": "tool_use", "id": "t", "name": "add", "input": {"x": 1}}
    parts = chat("Q", [use], [{"type": "tool_result", "tool_use_id": "t", "content": "two"}], "A")
    build_chats(tmp_path, [{"messages": older, "functions": [ADD["function"]]}, parts])
    rest = f"user|Q.|assistant|⟦{CALLED}.⟧|tool|two.|assistant|⟦A.⟧|"
    assert turns(tmp_path) == [f"system|<tools>{json.dumps([ADD])}</tools>.|{rest}", rest]


def test_chatml_prints_reasoning(tmp_path):
    parts = [{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "A"}]
    build_chats(tmp_path, [[QUESTION, ANSWER | {"reasoning_content": "T"}], chat("Q", parts)])
    assert turns(tmp_path) == ["user|Q.|assistant|⟦<think>|T|</think>||A.⟧|"] * 2


def test_arrows_json_type_and_fields_beside_the_messages(tmp_path):
    def as_json(*values):
        return pa.array(map(json.dumps, values), pa.json_())

    whole = pa.ListArray.from_arrays([0, 2], as_json(*calling({"x": 1})))
    inner = pa.StructArray.from_arrays(
        [["user", "assistant"], as_json("Q", "A")], ["role", "content"]
    )
    columns = [whole, pa.ListArray.from_arrays([0, 2], inner), as_json(chat("Q", "A"))]
    (tmp_path / "in").mkdir()
    for number, column in enumerate(columns):
        table = pa.table({"messages": column, "system": ["S"]})
        pq.write_table(table, tmp_path / f"in/{number}.parquet")
    build(tmp_path / "in", "--out", tmp_path / "data", *CHAT_FLAGS, *FLAGS)
    assert turns(tmp_path) == [f"system|S.|user|Q.|assistant|⟦{a}.⟧|" for a in (CALLED, "A", "A")]


@pytest.mark.parametrize(
    "switch",
    [
        {"weight": 0},
        {"weight": 0.0},
        {"loss": False},
        {"loss_mask": 0},
        {"train": False},
        {"masked": True},
    ],
    ids=str,
)
def test_a_turn_that_is_switched_off_is_not_learned(tmp_path, switch):
    wrong = [QUESTION, {"role": "assistant", "content": "No"} | switch]
    done = build_chats(tmp_path, [[*wrong, QUESTION, ANSWER | {"weight": 1}], wrong])
    assert turns(tmp_path) == ["user|Q.|assistant|No.|user|Q.|assistant|⟦A.⟧|"]
    assert done["records"]["dropped"]["chat.no_assistant_turn"] == 1


def test_a_rejected_answer_among_unpaired_preferences_is_not_learned(tmp_path):
    records = [{"messages": chat("Q", str(label)), "label": label} for label in (False, True, 0)]
    build_chats(tmp_path, records)
    assert turns(tmp_path) == [f"user|Q.|assistant|⟦{kept}.⟧|" for kept in (True, 0)]


def test_a_switch_holds_where_the_template_copies_the_messages(tmp_path):
    copying = (
        "{% set n = namespace(all=[]) %}{% for m in messages %}"
        "{% set n.all = n.all + [{'role': m.role, 'content': m.content}] %}{% endfor %}"
    ) + PLAIN.replace("in messages", "in n.all")
    assert printed(tmp_path, copying, [ANSWER | {"weight": 0}, QUESTION, ANSWER]) == [
        "‹head›assistant:A‹end›‹head›user:Q‹end›‹head›assistant:⟦A‹end›⟧"
    ]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (chat("Q", None), "message 2 (assistant) is null"),
        ([QUESTION, ANSWER | {"weight": 0.5}], '"weight" of message 2 is not 0 or 1'),
        ([QUESTION, ANSWER | {"value": "B"}], 'different texts in "content" and "value"'),
        (chat("Q", [{"type": "text", "text": "A", "train": False}]), "only a part"),
        ({"messages": chat("Q", "A", "R"), "completion": "B"}, "--answer-field completion"),
    ],
)
def test_what_is_unclear_is_bad(tmp_path, record, problem):
    assert problem in refusal(tmp_path, record)


@pytest.mark.parametrize(
    ("template", "record", "part"),
    [
        (
            looping("{{ m.content }}", "m.role != 'system'"),
            chat("Q", "A", system="Q"),
            "message 1 (system)",
        ),
        # The answer repeats the result, so a search for its text would find it.
        (
            with_calls(AS_JSON).replace("if true", "if m.role != 'tool'"),
            [*USING_A_TOOL[:3], *chat("?", "two")[1:]],
            "message 3 (tool)",
        ),
        (
            with_calls(AS_JSON, "(m.tool_calls or [])[:1]"),
            calling({"x": 1}, {"x": 1}),
            "tool call 2 of message 2",
        ),
        (with_calls(""), calling({"x": 1}), "tool call 1 of message 2"),
        (PLAIN, [QUESTION, ANSWER | {"thinking": "A"}], "the reasoning of message 2"),
        (PLAIN, {"messages": chat("Q", "A"), "tools": [ADD]}, "the list of tools"),
        (
            looping("{{ m.content[:20] }}"),
            chat("A question that is rather long", "A"),
            "part of message 1",
        ),
        (
            looping("{{ m.content.split('</think>')[-1] }}"),
            chat("Q", "<think>Hm.</think>A"),
            "part of message 2",
        ),
    ],
)
def test_a_part_that_the_template_leaves_out_is_named(tmp_path, template, record, part):
    message = refusal(tmp_path, record, template=template)
    assert f"{tmp_path}/model does not take it: it leaves out {part}" in message
    assert "tokenizer.chat_template=chatml" in message
    build_chats(tmp_path, [record], "--set", "tokenizer.chat_template=chatml", "--allow-shrink")


def test_reasoning_of_earlier_turns_is_no_loss(tmp_path):
    thinking = [QUESTION, ANSWER | {"reasoning_content": "T"}] * 2
    (text,) = printed(tmp_path, untagged("reasoning"), thinking)
    assert text.count("<think>T</think>") == 1


def test_a_templates_error_does_not_carry_a_message_into_the_list_of_bad_records(tmp_path):
    fussy = "{{ raise_exception('Too long: ' + m.content) if m.content | length > 20 }}"
    template = looping(fussy + "{{ m.content }}")
    message = refusal(tmp_path, chat("My secret is in this question", "A"), template=template)
    assert (
        "Too long: ..." in message and "secret" not in (tmp_path / "data/rejects.jsonl").read_text()
    )


def test_a_developer_is_the_system_where_the_template_knows_no_other(tmp_path):
    usual = looping("{{ m.content }}", "m.role in ['system', 'user', 'assistant']")
    given = [{"role": "developer", "content": "S"}, QUESTION, ANSWER]
    assert printed(tmp_path / "1", usual, given)[0].startswith("‹head›system:S‹end›")
    assert printed(tmp_path / "2", PLAIN, given)[0].startswith("‹head›developer:S‹end›")


@pytest.mark.parametrize(
    "way",
    [
        AS_JSON,
        "{{ '' + c.function.arguments }}",
        "{{ c.function.arguments }}",
        '{% for k, v in c.function.arguments.items() %}{"{{ k }}": "{{ v }}"}{% endfor %}',
    ],
)
def test_arguments_are_given_in_the_form_that_the_template_expects(tmp_path, way):
    bare = [QUESTION, {"role": "assistant", "tool_calls": [{"name": "add", "args": {"x": "é"}}]}]
    chats = calling({"x": "é"}), calling('{"x": "é"}'), bare
    expected = '‹head›user:Q‹end›‹head›assistant:⟦add{"x": "é"}‹end›⟧'
    assert printed(tmp_path, with_calls(way), *chats) == [expected] * 3


def test_arguments_that_are_not_json_are_bad_where_an_object_is_needed(tmp_path):
    assert "arguments as JSON" in refusal(tmp_path, calling("{x"), template=with_calls(AS_JSON))


def test_a_template_may_loop_by_index(tmp_path):
    template = (
        "{% for i in range(messages | length) %}{% set m = messages[i] %}"
        "<|head|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}"
    )
    assert printed(tmp_path, template, chat("Q", "A") * 2) == [
        "‹head›user:Q‹end›‹head›assistant:⟦A‹end›⟧" * 2
    ]


def with_variables(**variables):
    return {"messages": chat("Q", "A"), "chat_template_kwargs": variables}


def test_a_record_sets_a_templates_variables(tmp_path):
    template = "{{ 'fast' if think is false }}{{ rules }}" + PLAIN
    records = [
        with_variables(think=None, effort="high", xml_tools=[]),
        with_variables(think=True, rules="Ask a@example.com for <|end|>."),
    ]
    flags = ["--set=tokenizer.chat_template_kwargs.think=false", "--set=clean.steps=['pii']"]
    first, second = printed(tmp_path, template, *records, flags=flags)
    assert first == "fast‹head›user:Q‹end›‹head›assistant:⟦A‹end›⟧"
    assert second.startswith("Ask ") and " for <|end|>.‹head›" in second and "a@" not in second


@pytest.mark.parametrize(
    ("record", "named"),
    [
        (with_variables(rules="Be brief."), 'leaves out "rules"'),
        (with_variables(xml_tools=[ADD]), 'leaves out "xml_tools"'),
        ({"messages": chat("Q", "A"), "images": ["cat.jpg"]}, 'it has "images"'),
        ([QUESTION | {"images": ["Y2F0"]}, ANSWER], 'message 1 has "images"'),
    ],
)
def test_what_goes_with_the_messages_is_not_lost(tmp_path, record, named):
    assert named in refusal(tmp_path, record)


def test_fields_next_to_nested_messages(tmp_path):
    bodies = [{"system": "S", "messages": chat("Q", "A"), "image": each} for each in (None, "x")]
    write_jsonl(tmp_path / "in/0.jsonl", [{"body": body} for body in bodies])
    bodies[1]["image"] = b"\x89PNG"
    pq.write_table(pa.table({"body": bodies}), tmp_path / "in/1.parquet")
    flags = ["--messages-field", "body.messages", "--max-bad", 2, *FLAGS]
    build(tmp_path / "in/0.jsonl", tmp_path / "in/1.parquet", "--out", tmp_path / "data", *flags)
    assert turns(tmp_path) == ["system|S.|user|Q.|assistant|⟦A.⟧|"] * 2
    assert (tmp_path / "data/rejects.jsonl").read_text().count("only text") == 2


def test_an_input_and_a_verdict_in_a_table(tmp_path):
    (tmp_path / "in.csv").write_text("instruction,input,output,label\nQ,I,A,True\nQ,,B,False\n")
    start = [tmp_path / "in.csv", "--out", tmp_path / "data", *FLAGS, "--answer-field", "output"]
    done = run_prep("build", *start, "--prompt-field", "instruction")
    assert done.returncode == 1 and "--prompt-field instruction,input" in done.stderr
    build(*start, "--prompt-field", "instruction,input")
    assert turns(tmp_path) == ["user|Q||I.|assistant|⟦A.⟧|"]


def test_a_recipe_sets_a_templates_variables(tmp_path):
    template, key = "{{ 'fast' if think is false }}" + PLAIN, "tokenizer.chat_template_kwargs"
    for flags in [], [f"--set={key}.think=false"], [f"--set={key}={{think=false}}"]:
        (text,) = printed(tmp_path, template, chat("Q", "A"), flags=flags)
        assert text.startswith("fast") == bool(flags)
    with pytest.raises(AssertionError, match="no variable thinq"):
        printed(tmp_path, template, chat("Q", "A"), flags=[f"--set={key}.thinq=false"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runaway", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "time"),
        ("{{ 'x' | center(10 ** 10 + messages | length) }}", "memory"),
        ("{{ messages[0].content * 10 ** 10 if messages[0].content == 'Q' }}", "memory"),
    ],
)
def test_a_template_that_runs_away_is_refused_by_name(tmp_path, runaway, limit):
    with pytest.raises(AssertionError, match=f"model cannot be used: it takes too much {limit}"):
        printed(tmp_path, runaway + PLAIN, chat("Q", "A"))
    assert printed(tmp_path, PLAIN, chat("Q", "A"))


def test_pii_reaches_the_tools(tmp_path):
    tools = [{"name": "mail", "description": "Writes to zoe@boats.org."}]
    build_chats(
        tmp_path, [{"messages": chat("Q", "A"), "tools": tools}], '--set=clean.steps=["pii"]'
    )
    assert "Writes to email@example.com." in turns(tmp_path)[0]


SHAPES = {
    "alpaca": (
        [{"instruction": "Q", "input": "I", "output": "A"}, {"instruction": "R", "output": "B"}],
        "--prompt-field instruction,input --answer-field output",
        ["user|Q||I.|assistant|⟦A.⟧|", "user|R.|assistant|⟦B.⟧|"],
    ),
    "history": (
        [{"system": "S", "history": [["P", "O"]], "prompt": "Q", "response": 42}],
        "--prompt-field prompt --answer-field response",
        ["system|S.|user|P.|assistant|O.|user|Q.|assistant|⟦42.⟧|"],
    ),
    "completion": (
        [{"prompt": chat("P", "O", "Q"), "completion": [ANSWER]}],
        "--prompt-field prompt --answer-field completion",
        ["user|P.|assistant|O.|user|Q.|assistant|⟦A.⟧|"],
    ),
    "restated": (
        [{"prompt": "Q", "rejected": chat("Q", "No, never"), "chosen": chat("Q", "A", system="S")}],
        "--prompt-field prompt --answer-field chosen",
        ["system|S.|user|Q.|assistant|⟦A.⟧|"],
    ),
    "one_message": (
        [{"turns": [QUESTION], "rejected": ANSWER | {"content": "No"}, "chosen": ANSWER}],
        "--prompt-field turns --answer-field chosen",
        ["user|Q.|assistant|⟦A.⟧|"],
    ),
    "preferences": (
        [{"rejected": chat("Q", "No, never"), "chosen": chat("Q", "A")}],
        "--messages-field chosen",
        ["user|Q.|assistant|⟦A.⟧|"],
    ),
}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_advice_for_prompts_and_answers_learns_the_answers(tmp_path, shape, suffix):
    records, advice, expected = SHAPES[shape]
    write_jsonl(tmp_path / "in.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "in.parquet")
    start = [tmp_path / f"in.{suffix}", "--out", tmp_path / "data", *FLAGS]
    assert f"Try {advice}." in run_prep("build", *start).stderr
    build(*start, *advice.split())
    assert turns(tmp_path) == expected


def test_prompts_and_answers_in_a_table(tmp_path):
    (tmp_path / "in.csv").write_text('question,answer\nIs it so?,"Yes, it is"\n')
    start = [tmp_path / "in.csv", "--out", tmp_path / "data", *FLAGS]
    advice = "--prompt-field question --answer-field answer"
    assert advice in run_prep("build", *start).stderr
    build(*start, *advice.split())
    assert turns(tmp_path) == ["user|Is it so?.|assistant|⟦Yes, it is.⟧|"]


def test_a_text_template_that_names_another_field_stops(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "Q", "input": "I"}])
    start = [source, "--out", tmp_path / "data", *FLAGS]
    done = run_prep("build", *start, "--set", "clean.template={text} {input}")
    assert done.returncode == 1 and 'names the field "input"' in done.stderr
    build(*start, "--set", r"clean.template={text} \boxed{x}")
