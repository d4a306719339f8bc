"""Checks that all that a conversation says is in the text that its template printed.

It takes two looks. The conversation's own words must be in the text, which catches a template that
shortens a message. But a tool's result is often repeated in the answer, so the template also prints
a twin of the conversation, with a different number in place of each part, and each must be there.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from prep.core.conversations import OTHER_PARTS, REASONING, Message, function_of, text_of
from prep.tokenization.chat.sandbox import Rejected

_PLAIN_KEYS = frozenset(["role", "content", "weight"])
_MOST_SHAPES = 10_000
_WORD = re.compile(r"\w+")
_SWITCH = re.compile(r"[\w./-]*", re.ASCII)
_CONTROLS = re.compile(r"<[^<>\s]{1,40}>|/(?:no_think|think|system_override)\b")

Print = Callable[[list[Message], list[Any] | None], str]


class Completeness:
    def __init__(self, print_text: Print) -> None:
        self._print = print_text
        self._by_shape: dict[object, str | None] = {}  # Plain conversations share their twins.

    def left_out(self, messages: list[Message], tools: list[Any] | None, text: str) -> str | None:
        """The first part that `text` lacks, in words that quote nothing that was said."""
        if tools is not None or not all(m.keys() <= _PLAIN_KEYS for m in messages):
            return self._left_out_of_twin(messages, tools) or _shortened(messages, text)
        shape = tuple([(m["role"], bool(text_of(m).strip())) for m in messages])
        if shape not in self._by_shape:
            if len(self._by_shape) == _MOST_SHAPES:
                self._by_shape.clear()
            self._by_shape[shape] = self._left_out_of_twin(messages, None)
        return self._by_shape[shape] or _shortened(messages, text)

    def _left_out_of_twin(self, messages: list[Message], tools: list[Any] | None) -> str | None:
        parts: dict[str, str] = {}

        def number_for(part: str) -> str:
            # Digits come through `upper`, `tojson` and the like unchanged.
            parts[number := f"5820{len(parts):06}7431"] = part
            return number

        last = _last_answer(messages)
        twins = [_twin(m, n, n == last, number_for) for n, m in enumerate(messages, 1)]
        tools = tools and [
            _with(tool, name=f"{function_of(tool).get('name')}{number_for('the list of tools')}")
            for tool in tools
        ]
        try:
            text = self._print(twins, tools)
        except Rejected:  # It reads what a message says, so only the real text can tell.
            return None
        return next((part for number, part in parts.items() if number not in text), None)


def unprinted_variable(variables: dict[str, Any], text: str) -> str | None:
    """Such as instructions or tools. A single word is a switch, which a template may ignore."""
    for name, value in variables.items():
        is_switch = isinstance(value, int) or (isinstance(value, str) and _SWITCH.fullmatch(value))
        if not (is_switch or all(_has_words(text, each) for each in _strings(value))):
            return f'"{name}" of the record\'s chat_template_kwargs'
    return None


def _twin(message: Message, place: int, is_last: bool, number_for: Callable[[str], str]) -> Message:
    twin, name = dict(message), _name(message, place)
    if text_of(message).strip():
        number = number_for(name)
        in_parts = isinstance(message["content"], list)
        twin["content"] = [{"type": "text", "text": number}] if in_parts else number
    if is_last and (keys := [key for key in REASONING if str(message.get(key) or "").strip()]):
        twin |= dict.fromkeys(keys, number_for(f"the reasoning of {name}"))
    for count, call in enumerate(message.get("tool_calls", ())):
        arguments: Any = {"word": number_for(f"tool call {count + 1} of {name}")}
        if isinstance(function_of(call).get("arguments"), str):
            arguments = json.dumps(arguments)
        twin["tool_calls"] = [*twin["tool_calls"][:count], _with(call, arguments=arguments)]
    return twin


def _with(call_or_tool: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(call_or_tool)
    changed = function | changes
    return changed if function is call_or_tool else call_or_tool | {"function": changed}


def _shortened(messages: list[Message], text: str) -> str | None:
    done = 0
    for place, message in enumerate(messages, 1):
        content = text_of(message).strip()
        # Most come in order, and finding a short start is much quicker than finding the whole.
        if text.startswith(content, start := max(text.find(content[:16], done), 0)):
            done = start + len(content)
        elif content not in text:
            if message["role"] == "assistant" and place != _last_answer(messages):
                content = content.rpartition("</think>")[2]
            parts = message["content"] if isinstance(message["content"], list) else ()
            texts = [part["text"] for part in parts] if len(parts) > 1 else [content]
            if not all(_has_words(text, each) for each in texts):
                return f"part of {_name(message, place)}"
        if len(message) > 2 or "content" not in message:
            for part, value in _other_parts(message, place == _last_answer(messages)):
                if not all(_has_words(text, each) for each in _strings(value)):
                    return f"part of {part} of {_name(message, place)}"
    return None


def _other_parts(message: Message, is_last: bool) -> Iterator[tuple[str, Any]]:
    for count, function in enumerate(map(function_of, message.get("tool_calls", ())), 1):
        yield f"tool call {count}", [function["name"], function.get("arguments")]
    if is_last:
        yield "the reasoning", message.get("reasoning_content")
    yield from ((f'the "{key}"', message[key]) for key in OTHER_PARTS if key in message)


def _last_answer(messages: list[Message]) -> int | None:
    """Its place, from 1, unless a question follows. Templates may drop earlier reasoning."""
    for place in range(len(messages), 0, -1):
        if (role := messages[place - 1]["role"]) in ("user", "assistant"):
            return place if role == "assistant" else None
    return None


def _has_words(text: str, said: str) -> bool:
    """A template may change spacing and case, escape a text, or act on a tag in it."""
    if said in text or any(json.dumps(said, ensure_ascii=a)[1:-1] in text for a in (False, True)):
        return True
    text = text.casefold()
    unseen = set(_WORD.findall(_CONTROLS.sub(" ", said).casefold())) - set(_WORD.findall(text))
    return all(word in text for word in unseen)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif type(value) in (str, int):
        yield str(value)


def _name(message: Message, place: int) -> str:
    role = message["role"]
    return f"message {place}" + f" ({role})" * (len(role) <= 20 and role.isidentifier())
