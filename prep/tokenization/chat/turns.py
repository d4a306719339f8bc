"""Finds what the assistant wrote in a template's text: each turn's content and its end marker.

The sandbox says which stretch of text belongs to a turn, header and all. What a header looks
like, and which special tokens end a turn, is read off a few made-up conversations. The same ones
then show whether the result is right, and a template that fails is refused.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

from prep.core.conversations import Message, is_learned, text_of
from prep.tokenization.chat.completeness import Completeness, unprinted_variable
from prep.tokenization.chat.forms import with_arguments_as
from prep.tokenization.chat.sandbox import Rejected, Sandboxed, Turn, Variables

Span = tuple[int, int]  # From the content's first character to the end of its end marker.

_ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
# By the initials of their roles. The first must come out right if the template takes them at all,
# and the others only add headers.
_USUAL, _UNUSUAL = ("uaua", "suaua", "ua", "sua"), ("aua", "sa", "uaa")
_TOOL = {
    "name": "look_up",
    "description": "Looks a word up.",
    "parameters": {
        "type": "object",
        "properties": {"word": {"type": "string", "description": "The word."}},
        "required": ["word"],
    },
}
PROBE_TOOLS = [{"type": "function", "function": _TOOL}]
_ONLY_CONTENT = frozenset(["role", "content", "name"])
_NO_END = (
    "it does not end each of the assistant's turns with a special token, so a model could not "
    "learn to stop. If it has such a marker, list that in tokenizer.special"
)


class Unclear(Exception):
    """It is not certain which part of the text is the assistant's. The message says why."""


class Template:
    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        marker: re.Pattern[str],
        tools: list[Any] | None = None,
    ) -> None:
        """`marker` matches any special token, and `tools` are for a template that needs some.

        Raises Unclear, or Rejected if the template takes no conversation at all.
        """
        self._sandboxed, self._marker, self._tools = Sandboxed(source, variables), marker, tools
        self._completeness = Completeness(lambda *given: self._sandboxed.render(*given)[0])
        self._arguments: type | None = None  # The form of a call's, if it prints only one rightly.
        self._needs_parts = self._takes_parts = False
        self._find_form_of_content()
        self._find_form_of_arguments()
        self._headers: list[str] = []  # Longest first.
        self.stops: list[str] = []  # The special tokens that end a turn.
        usual = list(filter(self._takes, map(_probe, _USUAL)))
        for messages in [*usual, *filter(self._takes, map(_probe, _UNUSUAL))]:
            self._learn_from(messages, tools)
        for messages in usual or [_probe("ua")]:
            self._check(messages, tools)
        self._mixes_in_tool_results = not self._learn_from_tool_use()

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        prompt: bool = False,
        variables: Variables = None,
    ) -> tuple[str, list[Span]]:
        """The text of `fitted` messages, and what of it is learned. Raises Rejected or Unclear."""
        text, turns = self._sandboxed.render(messages, tools, prompt, variables)
        if part := self._completeness.left_out(messages, tools, text):
            raise Rejected(f"it leaves out {part}")
        if variables and (part := unprinted_variable(variables, text)):
            raise Rejected(f"it leaves out {part}")
        if self._mixes_in_tool_results and any(each["role"] == "tool" for each in messages):
            raise Unclear("it does not set a tool's result apart from the assistant's turn")
        spans = [self._span(text, turn) for turn in turns]
        if any(start < end for (_, end), (start, _) in pairwise(spans)):
            raise Unclear(_NO_END)  # One turn took the start of the next for its end marker.
        return text, _learned(spans, turns, messages)

    def _render(
        self, messages: list[Message], tools: list[Any] | None, prompt: bool = False
    ) -> tuple[str, list[Turn]]:
        return self._sandboxed.render(self.fitted(messages), tools, prompt)

    def fitted(self, messages: list[Message]) -> list[Message]:
        """With each content, and each call's arguments, in the form that the template prints."""
        if not self._needs_parts and all(
            len(m) == 2 and type(m.get("content")) is str for m in messages
        ):
            return messages
        return list(map(self._fitted, messages))

    def _fitted(self, message: Message) -> Message:
        content = message.get("content")
        if self._arguments and (calls := message.get("tool_calls")):
            message = message | {
                "tool_calls": [with_arguments_as(self._arguments, c) for c in calls]
            }
        if isinstance(content, list):
            text = text_of(message)
            # Two parts could each hold half of a marker, which would then not be seen as quoted.
            if self._takes_parts and not self._marker.search(text):
                return message
            message, content = message | {"content": text}, text
        if self._needs_parts and content is not None:
            return message | {"content": [{"type": "text", "text": content}]}
        return message

    def _span(self, text: str, turn: Turn) -> Span:
        message, start, end = turn
        header = next((h for h in self._headers if text.startswith(h, start, end)), None)
        start += len(header or "")
        content = text_of(message)
        found = _is_only_text(message) and _find(content, text, start, end)
        # Without a known header, the content might also be a word of the header.
        if found and (header is not None or text.count(text[slice(*found)], start, end) == 1):
            return found[0], self._stop_ends(text, found[1], end)[0]
        # The template has rewritten the content, or printed reasoning or calls along with it.
        if header is None:
            raise Unclear("it opens one of the assistant's turns in an unusual way")
        return start, self._stop_ends(text, start, end)[-1]

    def _stop_ends(self, text: str, start: int, end: int) -> list[int]:
        """Where each end marker in a turn ends, or else the one that comes right after the turn."""
        ends = [m.end() for m in self._marker.finditer(text, start, end) if m[0] in self.stops]
        if not ends and (after := self._marker_at(text, end)) and after[0] in self.stops:
            ends = [after.end()]
        if not ends:
            raise Unclear(_NO_END)
        return ends

    def _marker_at(self, text: str, place: int) -> re.Match[str] | None:
        return self._marker.match(text, len(text) - len(text[place:].lstrip()))

    def _find_form_of_content(self) -> None:
        """Most templates print a string. Those of models that also take images may want parts."""

        def printed(roles: str, as_parts: bool) -> str:
            self._needs_parts = as_parts
            with suppress(Rejected):
                text, _ = self._render(messages := _probe(roles), self._tools)
                return text if text_of(messages[-1]) in text else ""
            return ""

        strings, parts = ([printed(roles, way) for roles in _USUAL] for way in (False, True))
        self._needs_parts = any(parts) and not any(strings)
        self._takes_parts = self._needs_parts or parts == strings

    def _find_form_of_arguments(self) -> None:
        """Most templates print an object as JSON, and would encode a string of JSON again."""
        printed: dict[type, str] = {}
        for messages in _tool_probes():
            with suppress(Rejected):
                if "tide" in (text := self._render(messages, PROBE_TOOLS)[0]):
                    kind = type(messages[1]["tool_calls"][0]["function"]["arguments"])
                    printed.setdefault(kind, text)
        if printed.get(dict) != printed.get(str):
            is_python = "{'word'" in printed.get(dict, "") and str in printed
            self._arguments = dict if dict in printed and not is_python else str

    def _takes(self, messages: list[Message], tools: list[Any] | None = None) -> bool:
        with suppress(Rejected):
            self._render(messages, tools or self._tools)
            return True
        return False

    def _learn_from(self, messages: list[Message], tools: list[Any] | None) -> None:
        text, turns = self._render(messages, tools)
        for turn in turns:
            if found := _find(text_of(turn.message), text, turn.start, turn.end):
                self._learn_header(text, turn, found[0], messages, tools)
                self._learn_stop(text, found[1], turn.end, is_last=turn is turns[-1])

    def _learn_header(
        self, text: str, turn: Turn, content: int, messages: list[Message], tools: list[Any] | None
    ) -> None:
        """A tool call or reasoning follows only the part of a header that a prompt ends with."""
        headers = {*self._headers, header := text[turn.start : content]}
        if not header.strip():
            headers.add("")
        with suppress(Rejected):
            prompt, _ = self._render(messages[:-1], tools, prompt=True)
            if content > text.rfind(text_of(messages[-2])) and prompt.startswith(
                text[: turn.start]
            ):
                prompt = prompt[turn.start :]
                if shared := os.path.commonprefix([prompt, header]):  # noqa: RUF071
                    headers |= {prompt, shared}
        self._headers = sorted(headers, key=len, reverse=True)

    def _learn_stop(self, text: str, start: int, end: int, is_last: bool) -> None:
        """Of the markers that follow the content back to back, the last ends the turn."""
        run: list[re.Match[str]] = []
        for match in self._marker.finditer(text, start, end):
            if match[0] in self.stops:
                return
            if not run or run[-1].end() == match.start():
                run.append(match)
        if not run and is_last and (after := self._marker_at(text, end)):
            run = [after]
        if run and run[-1][0] not in self.stops:
            self.stops.append(run[-1][0])

    def _learn_from_tool_use(self) -> bool:
        """False if a conversation with a tool's result comes out wrong."""
        messages = next((m for m in _tool_probes() if self._takes(m, PROBE_TOOLS)), None)
        if messages is None:
            return True
        self._learn_from(messages, PROBE_TOOLS)
        text, turns = self._render(messages, PROBE_TOOLS)
        calls = [text[t.start : t.end] for t in turns if t.message.get("tool_calls")]
        if any(text_of(messages[2]) in call for call in calls):
            return False
        for markers in map(self._marker.findall, calls):
            if markers and not set(markers) & set(self.stops):
                self.stops.append(markers[-1])
        return True

    def _check(self, messages: list[Message], tools: list[Any] | None) -> None:
        text, turns = self._render(messages, tools)
        spans = [text[slice(*self._span(text, turn))] for turn in turns]
        said = [text_of(each) for each in messages]
        answers = [text_of(each) for each in messages if each["role"] == "assistant"]
        if answers[-1] not in text:
            raise Unclear("it leaves out or changes what the assistant says")
        # One entry for each time that an answer is printed, to be matched by one span each.
        expected = [[answer] for answer in answers for _ in range(text.count(answer))]
        found = [[each for each in said if each in span] for span in spans]
        if found != expected or any(text.count(answer) > 1 for answer in answers):
            raise Unclear(
                "it does not print each of the assistant's turns once and by itself, in a loop "
                "such as {% for message in messages %}"
            )


def _learned(spans: list[Span], turns: list[Turn], messages: list[Message]) -> list[Span]:
    answers = [message for message in messages if message["role"] == "assistant"]
    if all(map(is_learned, answers)):
        return spans
    # A template may loop over copies of the messages, which have lost their switches.
    if {id(turn.message) for turn in turns} <= set(map(id, answers)):
        answers = [turn.message for turn in turns]
    if len(answers) != len(spans):
        raise Unclear("it joins a turn that is not to be learned with another")
    return [span for span, answer in zip(spans, answers, strict=True) if is_learned(answer)]


def _is_only_text(message: Message) -> bool:
    """A template may have built this message itself, and put reasoning among its parts."""
    parts = message.get("content")
    return message.keys() <= _ONLY_CONTENT and (
        not isinstance(parts, list) or all(isinstance(p, dict) and "text" in p for p in parts)
    )


def _find(content: str, text: str, start: int, end: int) -> Span | None:
    """Where the content is, with as much of the white space around it as the template kept."""
    if not (core := content.strip()):
        return None
    if text.startswith(content, start, end):
        return start, start + len(content)
    for form in dict.fromkeys([content, content.rstrip(), core]):
        if (place := text.find(form, start, end)) >= 0:
            return place, place + len(form)
    return None


def _probe(roles: str) -> list[Message]:
    # Digits come through `upper`, `tojson` and the like unchanged.
    return [{"role": _ROLES[role], "content": f"8402{n}7159"} for n, role in enumerate(roles)]


def _tool_probes() -> Iterator[list[Message]]:
    """Templates differ in the forms that they take a call in."""
    question, _, result, answer = _probe("uata")
    name, call_id = _TOOL["name"], "call00001"
    for arguments in ({"word": "tide"}, '{"word": "tide"}'):
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        for content in ({}, {"content": ""}):
            calling = {"role": "assistant", "tool_calls": [call], **content}
            yield [question, calling, result | {"name": name, "tool_call_id": call_id}, answer]
