"""Other ways to write the same conversation, for a template that knows only one of them."""

import json
from typing import Any

import msgspec

from prep.core.conversations import OTHER_PARTS, REASONING, Message, function_of, text_of
from prep.tokenization.chat.sandbox import Rejected

_COMMON_ROLES = {"developer": "system", "ipython": "tool"}


def with_reasoning_aliases(message: Message) -> Message:
    """As transformers does, since templates have several names for it."""
    given = [message[key] for key in REASONING if key in message]
    if not given:
        return message
    reasoning = next(filter(None, given), given[0])
    return {"thinking": reasoning, **message, "reasoning_content": reasoning}


def with_all_in_content(message: Message) -> Message:
    """For the built-in ChatML. Its own text must not change, being part of a dataset's version."""
    rest = {key: value for key, value in message.items() if key not in (*REASONING, *OTHER_PARTS)}
    if len(rest) == len(message):
        return message
    content, reasoning = text_of(message), str(message.get("reasoning_content") or "").strip()
    others = [_as_text(message[key]) for key in OTHER_PARTS if message.get(key)]
    content = "\n".join(filter(None, [content, *others]))
    if reasoning and reasoning not in content.rpartition("</think>")[0]:
        content = f"<think>\n{reasoning}\n</think>\n\n{content}"
    return rest | {"content": content}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def with_arguments_as(kind: type, call: dict[str, Any]) -> dict[str, Any]:
    """`kind` is dict, or str for JSON as OpenAI's files have it. Raises Rejected."""
    function = function_of(call)
    arguments = function.get("arguments", {})
    if kind is str:
        arguments = _as_text(arguments)
    while kind is dict and isinstance(arguments, str):  # Some files have them encoded twice.
        try:
            arguments = msgspec.json.decode(arguments.strip() or "{}")
        except (msgspec.DecodeError, RecursionError):
            raise Rejected("it needs a tool call's arguments as JSON, and they are not") from None
    changed = function | {"arguments": arguments}
    return changed if function is call else call | {"function": changed}


def in_commonest_form(
    messages: list[Message], tools: list[Any] | None
) -> tuple[list[Message], list[Any] | None]:
    """For a second try. It has OpenAI's nesting, and every key that some template counts on."""
    common, calls = [], list[dict[str, Any]]()
    for place, given in enumerate(messages):
        message = {"content": "", **given, "role": _COMMON_ROLES.get(given["role"], given["role"])}
        if message.get("tool_calls"):
            numbered = enumerate(map(_nested, message["tool_calls"]))
            message["tool_calls"] = [{"id": f"c{place:05}{n:03}", **call} for n, call in numbered]
            calls = list(message["tool_calls"])
        elif message["role"] == "tool" and calls:  # Results come in the order of their calls.
            own = [call for call in calls if call["id"] == message.get("tool_call_id")]
            calls.remove(call := (own or calls)[0])
            message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        else:
            message.pop("tool_calls", None)
        common.append(message)
    return common, list(map(_nested, tools)) if tools else None


def _nested(call_or_tool: dict[str, Any]) -> dict[str, Any]:
    if function_of(call_or_tool) is not call_or_tool:
        return {"type": "function", **call_or_tool}
    outer = {key: value for key, value in call_or_tool.items() if key == "id"}
    inner = {
        "parameters" if key == "input_schema" else key: value
        for key, value in call_or_tool.items()
        if key not in ("id", "type")
    }
    return {**outer, "type": "function", "function": inner}
