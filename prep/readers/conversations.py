"""From a record to a `Conversation`: its messages, or a prompt and an answer, and what goes with
them in other fields. messages.py reads each message.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from prep.core.conversations import Conversation, Conversations, Message, Slot, text_of
from prep.core.printable import one_line
from prep.core.ragged import Texts
from prep.readers.messages import (
    ANSWER_FIELDS,
    CONTENT_KEYS,
    MEDIA,
    as_list,
    looks_like_messages,
    parsed,
    read_message,
    require_no_media,
)
from prep.readers.records import BadValue, RawRecords, Record, describe

if TYPE_CHECKING:
    from prep.readers.ranges import ReadOptions

_SYSTEM_FIELDS = (
    *("system", "system_prompt", "system_message", "system_instruction"),
    *("System", "systemPrompt", "systemInstruction"),
)
_VARIABLES = "chat_template_kwargs"
VERDICT_FIELDS = ("label", "kto_tag")  # In unpaired preferences, false marks a rejected answer.
# The fields that are looked at beside those that the recipe names.
BESIDE = frozenset(["tools", "functions", "history", "input", _VARIABLES]).union(
    _SYSTEM_FIELDS, ANSWER_FIELDS, VERDICT_FIELDS, MEDIA
)

_MAX_DEPTH = 100  # Templates and our own code walk through a message by recursion.
_PLAIN_ROLES = ("user", "assistant", "system")
_INSTRUCTIONS = ("system", "developer")
_KNOWN_ROLES = {*_PLAIN_ROLES, *_INSTRUCTIONS, "tool", "ipython"}
# Strings under these keys say what something is. The others are text, which steps may rewrite.
_LABELS = ("role", "name", "type", "id", "tool_call_id")

Picked = tuple[list[Any], Mapping[str, Any]]  # The named fields' values, and those in BESIDE.
Encode = Callable[[str], bytes]


def finish(
    records: RawRecords,
    options: "ReadOptions",
    pick: Callable[[int], Picked],
    fields: Sequence[str],
    record_at: Callable[[int], Record],
) -> Conversations:
    """As `RawRecords.finish`. `pick` takes a position, and may raise BadValue."""
    conversations, segments = list[Conversation](), list[bytes]()
    names = [".".join(path) for path in options.fields]
    others = BESIDE.difference(*options.fields)
    for index in range(len(records.lines)):
        if index in records.bad or index in records.no_record:
            continue
        try:
            (values, record), encode = pick(index), partial(records.encode, index)
            beside = {name: record[name] for name in others.intersection(record) if record[name]}
            if options.prompts:
                messages = _prompt_and_answer(names, values, options.prompts, beside, encode)
            else:
                messages = _messages(as_list(values[0], "the messages") or (), encode)
                _require_no_answer_beside(messages, names[0], beside)
            _require_known_answerers(messages)
            if beside and messages:
                require_no_media(beside, "it")
                messages = _with_system(messages, beside, encode)
            if record and any(record.get(n) is False for n in VERDICT_FIELDS if n in others):
                messages = _unlearned(messages)
            conversation = _conversation(messages, _tools(record, encode) if record else None)
            if _VARIABLES in beside:
                conversation.variables = _variables(beside[_VARIABLES], encode)
        except BadValue as bad:
            records.reject(index, str(bad))
            continue
        if conversation.slots:
            conversations.append(conversation)
            segments += [records.encode(index, holder[key]) for holder, key in conversation.slots]
        else:
            records.null.add(index)
    rest = records.finish(fields, record_at)
    return Conversations(
        Texts.of(segments),
        np.array([len(each.slots) for each in conversations], np.int64),
        rest.origins,
        rest.fields,
        drops=rest.drops,
        repaired=rest.repaired,
        conversations=np.fromiter(conversations, object),
    )


def _messages(given: Sequence[Any], encode: Encode) -> list[Message]:
    messages = []
    for number, message in enumerate(given, 1):
        if _is_plain(message):
            messages.append({"role": message["role"], "content": message["content"]})
        else:
            messages += read_message(_repaired(message, encode), number)
            messages[-1] = _repaired(messages[-1], encode)  # It may have held strings of JSON.
    return messages


def _is_plain(message: Any) -> bool:
    return (
        type(message) is dict
        and len(message) == 2
        and message.get("role") in _PLAIN_ROLES
        and type(message.get("content")) is str
    )


def _require_known_answerers(messages: list[Message]) -> None:
    """Only the assistant is learned, so an answer under a name such as "tutor" would be lost."""
    roles = [message["role"] for message in messages]
    if _KNOWN_ROLES.issuperset(roles):
        return
    questions = [number for number, role in enumerate(roles) if role == "user"] or [0]
    for start, end in pairwise([*questions, len(roles)]):
        exchange = roles[start:end]
        unknown = [role for role in exchange if role not in _KNOWN_ROLES]
        if unknown and "assistant" not in exchange:
            raise BadValue(
                f'the role "{one_line(unknown[-1][:40])}" is unknown, and stands where an answer '
                'would. If it is one, rename it to "assistant"'
            )


def _require_no_answer_beside(messages: list[Message], name: str, beside: Record) -> None:
    if beside and messages and messages[-1]["role"] != "assistant":
        for answer in filter(beside.__contains__, ANSWER_FIELDS):
            raise BadValue(
                f'the messages end without an answer, and "{answer}" holds one. Read both with '
                f"--prompt-field {name} --answer-field {answer}"
            )


def _prompt_and_answer(
    names: list[str], values: list[Any], prompts: int, beside: Record, encode: Encode
) -> list[Message]:
    if all(value is None for value in values):
        return []
    fields = list(zip(names, values, strict=True))
    prompt = _turns(fields[:prompts], "user", encode)
    answer = _turns(fields[prompts:], "assistant", encode)
    if not answer and all(value is None for value in values[prompts:]):
        raise BadValue(f'it has no answer: "{names[-1]}" is null')
    if len(answer) > 1 and (repeated := _repeated_prompt(prompt, answer)):
        prompt, answer = answer[:repeated], answer[repeated:]
    elif prompt and answer and prompt[-1]["role"] == "user" and answer[0]["role"] != "assistant":
        raise BadValue(f'"{names[prompts]}" neither answers the prompt nor starts with it')
    if answer and not prompt and answer[0]["role"] == "assistant":
        raise BadValue(f'it has an answer and no question: "{names[0]}" is empty')
    given = beside.get("input") if "instruction" in names[:prompts] else None
    if isinstance(given, str) and not any(given.strip() in text_of(m) for m in prompt):
        flag = f"--prompt-field {','.join(names[:prompts])},input"
        raise BadValue(f'its "input" is not in the prompt. Read both with {flag}')
    if "history" in beside:
        start = sum(message["role"] in _INSTRUCTIONS for message in prompt[:1])
        prompt[start:start] = _history(beside["history"], encode)
    return _unlearned(prompt) + answer


def _unlearned(messages: list[Message]) -> list[Message]:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]


def _turns(fields: list[tuple[str, Any]], role: str, encode: Encode) -> list[Message]:
    """The texts of neighbouring fields make one message."""
    messages, after_text = list[Message](), False
    for name, value in fields:
        if isinstance(value, str) and looks_like_messages(listed := parsed(value, "[{")):
            value = listed
        if isinstance(value, list | dict):
            listed = as_list([value] if isinstance(value, dict) else value, "") or []
            if not all(isinstance(each, dict) for each in listed):
                raise BadValue(f'field "{name}" is a list, but not of messages')
            messages, after_text = messages + _messages(listed, encode), False
        elif not isinstance(value, str | int | float | None) or isinstance(value, bool):
            raise BadValue(f'field "{name}" is {describe(value)}, not text or messages')
        elif value is None or not (text := str(value)).strip():
            continue
        elif name in _SYSTEM_FIELDS and role == "user":
            messages.insert(0, {"role": "system", "content": text})
        elif after_text:
            messages[-1]["content"] += f"\n\n{text}"
        else:
            messages, after_text = [*messages, {"role": role, "content": text}], True
    return messages


def _repeated_prompt(prompt: list[Message], answer: list[Message]) -> int:
    """How many of the answer's messages restate the prompt, as in many files of preferences.

    They may hold more than the prompt does, such as a system message, but never less.
    """
    rest, count = iter(enumerate(answer[:-1], 1)), 0
    for message in prompt:
        said = message["role"], text_of(message).strip()
        count = next((n for n, m in rest if (m["role"], text_of(m).strip()) == said), 0)
    return count


def _history(value: Any, encode: Encode) -> list[Message]:
    """Earlier turns, which Alpaca's form has as pairs of a question and an answer."""
    turns = []
    for each in as_list(value, 'the turns in "history"') or ():
        if isinstance(each, list) and len(each) == 2:
            turns += [{"role": r, "content": c} for r, c in zip(_PLAIN_ROLES, each, strict=False)]
        else:
            turns.append(each)
    return _messages(turns, encode)


def _with_system(messages: list[Message], beside: Record, encode: Encode) -> list[Message]:
    for name in filter(beside.__contains__, _SYSTEM_FIELDS):
        given = {"content": beside[name]} if isinstance(beside[name], str | list) else beside[name]
        if not isinstance(given, dict) or given.keys().isdisjoint(CONTENT_KEYS):
            continue  # Such as the number of the system that answered.
        (system,) = _messages([given | {"role": "system"}], encode)
        text, (first, *rest) = text_of(system), messages
        if first["role"] not in _INSTRUCTIONS:
            messages = [system, *messages] if text.strip() else messages
        elif text.strip() not in text_of(first):  # Many templates take only one system message.
            messages = [first | {"content": f"{text}\n\n{text_of(first)}".strip()}, *rest]
    return messages


def _tools(record: Mapping[str, Any], encode: Encode) -> list[Any] | None:
    tools = as_list(record.get("tools"), 'the "tools"')
    if functions := as_list(record.get("functions"), 'the "functions"'):  # OpenAI's older form.
        wrapped = [{"type": "function", "function": each} for each in functions]
        tools = [*(tools or ()), *(each for each in wrapped if each not in (tools or ()))]
    if tools and not all(isinstance(tool, dict) for tool in [*tools, *(functions or ())]):
        raise BadValue('the "tools" are not all objects')
    return tools and _repaired(tools, encode)


def _variables(given: Any, encode: Encode) -> dict[str, Any]:
    given = parsed(given, "") if isinstance(given, str) else given
    if not isinstance(given, dict | None):
        raise BadValue(f'its "{_VARIABLES}" are {describe(given)}, not an object')
    return {k: v for k, v in _repaired(given or {}, encode).items() if v is not None}


def _conversation(messages: list[Message], tools: list[Any] | None) -> Conversation:
    instructions, said = list[Slot](), list[Slot]()
    for message in messages:
        is_plain = len(message) == 2 and type(message.get("content")) is str
        slots: list[Slot] = [(message, "content")] if is_plain else _slots(message)
        (instructions if message["role"] in _INSTRUCTIONS else said).extend(slots)
    return Conversation(messages, tools, instructions + said, len(instructions))


def _slots(holder: dict[str, Any] | list[Any], is_data: bool = False) -> list[Slot]:
    """Where the texts are. Within a call's arguments every string is one, even a "name"."""
    slots: list[Slot] = []
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, dict | list):
            slots += _slots(value, is_data or key == "arguments")
        elif isinstance(value, str) and (is_data or key not in _LABELS):
            slots.append((holder, key))
    return slots


def _repaired(value: Any, encode: Encode, depth: int = 0) -> Any:
    """A copy with no lone surrogate, even in a key."""
    if depth > _MAX_DEPTH:
        raise BadValue(f"a message or tool is nested deeper than the limit of {_MAX_DEPTH} levels")
    inner = partial(_repaired, encode=encode, depth=depth + 1)
    if isinstance(value, dict):
        return {inner(key): inner(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(inner, value))
    return encode(value).decode() if isinstance(value, str) and not value.isascii() else value
