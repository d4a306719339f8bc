"""From a record's list of messages to a `Conversation`, in the form that chat templates take."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from prep.core.conversations import Conversation, Conversations, Message, Slot
from prep.core.ragged import Texts
from prep.readers.records import BadValue, RawRecords, Record, describe

TOOLS = "tools"  # The field of a record that lists the tools.

_MAX_DEPTH = 100  # Templates and our own code walk through a message by recursion.
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "function_call")},
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"], "assistant"),
    "human": "user",
    "observation": "tool",
}
_PLAIN_ROLES = ("user", "assistant", "system")
_INSTRUCTIONS = ("system", "developer")
_TEXT_PARTS = ("text", "input_text", "output_text")
# Strings under these keys say what something is. The others are text, which steps may rewrite.
_LABELS = ("role", "name", "type", "id", "tool_call_id")


def looks_like_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or first.keys() >= _SHAREGPT_KEYS.keys())


def finish(
    records: RawRecords,
    messages_and_tools: Callable[[int], tuple[Any, Any]],
    fields: Sequence[str],
    record_at: Callable[[int], Record],
) -> Conversations:
    """As `RawRecords.finish`. `messages_and_tools` takes a position, and may raise BadValue."""
    conversations, segments = list[Conversation](), list[bytes]()
    for index in range(len(records.lines)):
        if index in records.bad or index in records.no_record:
            continue
        try:
            conversation = _conversation(*messages_and_tools(index), partial(records.encode, index))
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


def _conversation(given: Any, tools: Any, encode: Callable[[str], bytes]) -> Conversation:
    messages, instructions, said = list[Message](), list[Slot](), list[Slot]()
    for number, message in enumerate(_as_list(given, "the messages") or (), 1):
        if _is_plain(message):
            message = {"role": message["role"], "content": message["content"]}
            slots: list[Slot] = [(message, "content")]
        else:
            message = _repaired(_message(message, number), encode)
            slots = _slots(message)
        messages.append(message)
        (instructions if message["role"] in _INSTRUCTIONS else said).extend(slots)
    if tools is not None:
        tools = _repaired(_as_list(tools, f'the "{TOOLS}"'), encode)
        if not all(isinstance(tool, dict) for tool in tools or ()):
            raise BadValue(f'the "{TOOLS}" are not all objects')
    return Conversation(messages, tools, instructions + said, len(instructions))


def _is_plain(message: Any) -> bool:
    return (
        type(message) is dict
        and len(message) == 2
        and message.get("role") in _PLAIN_ROLES
        and type(message.get("content")) is str
    )


def _as_list(value: Any, what: str) -> list[Any] | None:
    """Tables often hold a list as a string of JSON, since its items differ in shape."""
    if isinstance(value, str):
        try:
            value = json.loads(value.strip() or "null")
        except (ValueError, RecursionError):
            raise BadValue(f"{what} are a string that is not JSON, not a list") from None
    if value is None or isinstance(value, list):
        return value
    raise BadValue(f"{what} are {describe(value)}, not a list")


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict):
        raise BadValue(f"message {number} is {describe(given)}, not an object")
    # transformers leaves out nulls too, because templates ask whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    role, content = message.get("role"), message.get("content")
    if not (isinstance(role, str) and role.strip()):
        raise BadValue(f'message {number} has no "role" or "from"')
    if not (given.keys() & {"content", "value"} or message.get("tool_calls")):
        raise BadValue(f'message {number} has no "content" or "value"')
    message["role"] = _ROLES.get(role.strip().lower(), role)
    if isinstance(content, list):
        message["content"] = [_text_part(part, number) for part in content]
    elif isinstance(content, dict) and message["role"] == "tool":
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif not isinstance(content, str | None):
        raise BadValue(f"the content of message {number} is {describe(content)}, not text")
    if message["role"] == "function_call":  # ShareGPT's form of a tool call.
        calls = f"[{message.pop('content', '')}]" if str(content)[:1] == "{" else content
        listed = _as_list(calls, f"the calls in message {number}") or ()
        message["tool_calls"] = [{"type": "function", "function": call} for call in listed]
        message |= {"role": "assistant", "content": ""}
    elif "tool_calls" in message:
        message["tool_calls"] = _as_list(message["tool_calls"], f"the calls in message {number}")
    return {key: value for key, value in message.items() if value is not None}


def _text_part(part: Any, number: int) -> dict[str, str]:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str) or (
        text is not part and part.get("type", "text") not in _TEXT_PARTS
    ):
        raise BadValue(f"message {number} has a part that is not text, such as an image")
    return {"type": "text", "text": text}


def _slots(holder: dict[str, Any] | list[Any], is_data: bool = False) -> list[Slot]:
    """Where the texts are. Within a call's arguments every string is one, even a "name"."""
    slots: list[Slot] = []
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, dict | list):
            slots += _slots(value, is_data or key == "arguments")
        elif isinstance(value, str) and (is_data or key not in _LABELS):
            slots.append((holder, key))
    return slots


def _repaired(value: Any, encode: Callable[[str], bytes], depth: int = 0) -> Any:
    """A copy with no lone surrogate, even in a key."""
    if depth > _MAX_DEPTH:
        raise BadValue(f"a message or tool is nested deeper than the limit of {_MAX_DEPTH} levels")
    inner = partial(_repaired, encode=encode, depth=depth + 1)
    if isinstance(value, dict):
        return {inner(key): inner(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(inner, value))
    return encode(value).decode() if isinstance(value, str) and not value.isascii() else value
