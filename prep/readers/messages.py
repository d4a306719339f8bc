"""From a message as some tool saved it to the form that chat templates take.

What has one plain meaning is read, and anything else makes the record bad. A message that is
already in that form stays as it is, since a conversation's hash is that of its messages.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prep.core.conversations import OFF, ON, REASONING, SWITCHES, Message, function_of
from prep.readers.records import BadValue, describe

# The usual names of a record's field that holds an answer, the likeliest first.
ANSWER_FIELDS = ("chosen", "completion", "output", "response", "answer", "reply", "solution")
CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")  # Of a record or a message.

_CALL = "function_call"  # As a role, ShareGPT's form of a tool call. As a key, OpenAI's older one.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", _CALL)},
    **dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "bot", "ai", "model"], "assistant"),
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
    "tool_call": _CALL,
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("thinking", "reasoning")
_CALL_PARTS = ("tool_use", "tool_call", _CALL)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def looks_like_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        "role" in first or ("from" in first and not first.keys().isdisjoint(("value", "content")))
    )


def as_list(value: Any, what: str) -> list[Any] | None:
    """Tables often hold a list, or each item, as a string of JSON, since items differ in shape."""
    if isinstance(value, str):
        try:
            value = json.loads(value.strip() or "null")
        except (ValueError, RecursionError):
            raise BadValue(f"{what} are a string that is not JSON, not a list") from None
    if isinstance(value, list):
        return [parsed(item, "{") if type(item) is str else item for item in value]
    if value is None:
        return None
    raise BadValue(f"{what} are {describe(value)}, not a list")


def parsed(text: str, opening: str) -> Any:
    """The value of JSON that starts this way. Any other text stays text."""
    if text.lstrip().startswith(opening):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def require_no_media(holder: Mapping[str, Any], whose: str) -> None:
    """An answer about a picture that the model never sees would teach it to make things up."""
    for key in filter(holder.get, MEDIA):
        if not (isinstance(holder[key], int) or holder[key] in ("[]", "null")):  # A flag, or none.
            raise BadValue(f'{whose} has "{key}", and only text can be learned from')


def read_message(given: Any, number: int) -> list[Message]:
    """More than one if it has the results of tools among its parts."""
    if not isinstance(given, dict):
        raise BadValue(f"message {number} is {describe(given)}, not an object")
    # transformers leaves out nulls too, because templates ask whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role" if "role" in message else "from", None)
    if not (isinstance(role, str) and role.strip()):
        raise BadValue(f'message {number} has no "role" or "from"')
    message = {"role": _ROLES.get(role.strip().lower(), role), **message}
    require_no_media(message, f"message {number}")
    results = _read_content(message, number)
    _read_calls(message, number)
    if message["role"] == "assistant":
        _check_switches(message, number)
    if "content" not in message and not (results or message.get("tool_calls")):
        if given.keys().isdisjoint(CONTENT_KEYS):
            raise BadValue(f'message {number} has no "content" or "value"')
        if message["role"] in ("user", "assistant"):
            raise BadValue(f"the content of message {number} ({message['role']}) is null")
    return results if results and not message.get("content") else [*results, message]


def _read_content(message: Message, number: int) -> list[Message]:
    """Leaves a string or text parts under "content". Returns the results of tools found there."""
    filled = [
        k for k in CONTENT_KEYS if isinstance(message.get(k), str | list | dict) and message[k]
    ]
    if any(message[key] != message[filled[0]] for key in filled):
        raise BadValue(f'message {number} has different texts in "{filled[0]}" and "{filled[1]}"')
    if key := next(iter(filled or [key for key in ("content", "value") if key in message]), None):
        message["content"] = message.pop(key)
    content = message.get("content")
    if isinstance(content, str | None):
        return []
    if message["role"] in ("tool", _CALL) and not _are_parts(content):
        message["content"] = json.dumps(content, ensure_ascii=False)
        return []
    if not isinstance(content, list):
        raise BadValue(f"the content of message {number} is {describe(content)}, not text")
    return _read_parts(message, number)


def _are_parts(content: Any) -> bool:
    """As opposed to a tool's result that happens to be a list."""
    return isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and part.keys() & {"type", "text"})
        for part in content
    )


def _read_parts(message: Message, number: int) -> list[Message]:
    texts, thoughts, calls, results = list[str](), list[str](), list[Any](), list[Message]()
    for part in message["content"]:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        keys = ("text", "value", "content", str(kind))
        text = next((part[key] for key in keys if isinstance(part.get(key), str)), None)
        if any(part.get(key) not in (None, *ON) for key in SWITCHES):
            raise BadValue(f"message {number} switches off only a part of itself")
        if kind in _TEXT_PARTS and text is not None:
            (thoughts if part.get("thought") is True else texts).append(text)
        elif kind in _REASONING_PARTS and text is not None:
            thoughts.append(text)
        elif kind in _CALL_PARTS and message["role"] == "assistant":
            call = part if text is None else parsed(text, "{")
            calls.append(_call_in_part(call) if isinstance(call, dict) else call)
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content") or text or ""}
            results += read_message(result | {"tool_call_id": part.get("tool_use_id")}, number)
        else:
            named = f' of type "{kind}"' if str(kind).isidentifier() and kind != "text" else ""
            raise BadValue(f"message {number} has a part{named} that is not text or a tool call")
    message["content"] = [{"type": "text", "text": text} for text in texts]
    if thoughts:
        earlier = [message.pop(key) for key in REASONING if key in message]
        thoughts = [*map(str, filter(None, earlier)), *thoughts]
        message["reasoning_content"] = "\n\n".join(dict.fromkeys(thoughts))
    if calls:
        message["tool_calls"] = [*(as_list(message.get("tool_calls"), "the calls") or ()), *calls]
    return results


def _call_in_part(part: dict[str, Any]) -> dict[str, Any]:
    function = {k: v for k, v in function_of(part).items() if k in ("name", *_ARGUMENT_KEYS)}
    named = {"id": part["id"]} if part.get("id") else {}
    return {**named, "type": "function", "function": function}


def _read_calls(message: Message, number: int) -> None:
    what, bare = f"the calls in message {number}", []
    if message["role"] == _CALL:
        content = message.get("content", "")
        bare = as_list(f"[{content}]" if str(content).lstrip()[:1] == "{" else content, what) or []
        message |= {"role": "assistant", "content": ""}
    elif message.get(_CALL):
        bare = as_list([message.pop(_CALL)], what) or []
    calls = as_list(message.pop("tool_calls", None), what)
    if bare or calls is not None:
        bare = [{"type": "function", "function": call} for call in bare]
        message["tool_calls"] = [*(calls or ()), *bare]
    for call in message.get("tool_calls", ()):
        function = function_of(call) if isinstance(call, dict) else {}
        if not isinstance(function.get("name"), str):
            raise BadValue(f'a tool call in message {number} has no "name"')
        if key := next((key for key in _ARGUMENT_KEYS if function.get(key) is not None), None):
            function["arguments"] = function[key] if key == "arguments" else function.pop(key)


def _check_switches(message: Message, number: int) -> None:
    if message.get("train_detail"):
        raise BadValue(f'message {number} switches off only a part of itself, by "train_detail"')
    for key in (*SWITCHES, "masked"):
        if key in message and message[key] not in (*ON, *OFF):
            raise BadValue(
                f'the "{key}" of message {number} is not 0 or 1, and a turn can only be learned '
                "whole or not at all"
            )
