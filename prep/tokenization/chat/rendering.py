"""Joins a chat template to a tokenizer, and renders conversations for it.

`chat_format` refuses a pair that would not give the right ids. A `Renderer` cuts a conversation's
text at the special tokens that the template prints, but not at those that a message quotes. It
runs only in the process that process.py limits, by way of `render_all` and `_stops`.
"""

import json
import marshal
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import msgspec
from jinja2 import TemplateSyntaxError

from prep.core.conversations import Message, map_strings
from prep.core.errors import UsageError
from prep.core.printable import one_line
from prep.tokenization import definition as definitions
from prep.tokenization.chat import DEFAULT, TOOL_USE, Templates, builtin_chatml, forms
from prep.tokenization.chat.process import restart_clock, run_limited
from prep.tokenization.chat.sandbox import Rejected, Variables
from prep.tokenization.chat.turns import PROBE_TOOLS, Span, Template, Unclear
from prep.tokenization.definition import Definition
from prep.tokenization.markers import Markers, token_text
from prep.tokenization.tokenizer import ChatFormat

_DIGITS = 7  # For a marker's id, in its stand-in.


def chat_format(
    templates: Templates, definition: Definition, config: dict[str, Any], markers: Markers
) -> ChatFormat:
    """Edits `definition`, so that it lists every token that transformers takes for special."""
    named = {key: token_text(value) for key, value in config.items() if key.endswith("_token")}
    extra = config.get("extra_special_tokens")
    named |= {key: token_text(extra[key]) for key in extra} if isinstance(extra, dict) else {}
    named |= {f"{role}_token": token for role, token in markers.tokens.items()}
    source = "".join(templates.sources.values())
    variables = {
        key: token
        for key, token in sorted(named.items())
        if isinstance(token, str) and token in markers.vocabulary and key in source
    }
    listed = {token["content"] for token in definition["added_tokens"]}
    for token in dict.fromkeys([*markers.tokens.values(), *markers.extra, *variables.values()]):
        if token not in listed:
            definition["added_tokens"].append(
                definitions.added_token(token, markers.vocabulary[token])
            )
    special = [token for token in definition["added_tokens"] if token["special"]]
    printed = (t for t in special if t["content"] in source or t["content"] in variables.values())
    for token in printed:
        _check_marker(token, definition, templates.name)
    return ChatFormat(
        name=templates.name,
        templates=dict(templates.sources),
        variables=variables,
        markers={token["content"]: markers.vocabulary[token["content"]] for token in special},
        strips_left=tuple(token["content"] for token in special if token.get("lstrip")),
        strips_right=tuple(token["content"] for token in special if token.get("rstrip")),
        spaces_only_the_start=any(
            step.get("prepend_scheme") == "first"
            for step in definitions.steps(definition["pre_tokenizer"])
        ),
        context=templates.context(config),
    )


def generation_config(format: ChatFormat, markers: Markers) -> bytes:
    """What makes transformers stop at the end of a turn. Raises UsageError for a bad template."""
    ends = run_limited(format.name, _stops, format)
    stops = [*(format.markers[stop] for stop in ends), markers.id_of("eos")]
    config = {"eos_token_id": [stop for stop in dict.fromkeys(stops) if stop is not None]}
    return json.dumps(config, indent=2).encode() + b"\n"


def _check_marker(token: dict[str, Any], definition: Definition, template: str) -> None:
    """The text is cut at each marker before it is tokenized, which these flags would not match."""
    rewrites = any(step["type"] != "NFC" for step in definitions.steps(definition["normalizer"]))
    for flag in ["single_word"] + ["normalized"] * rewrites:
        if token.get(flag):
            raise UsageError(
                f"The chat template {template} cannot be used: whether {token['content']} is one "
                f'token depends on the text around it. Set "{flag}" to false for that token, in a '
                "copy of tokenizer.json."
            )


# From within one piece, after this text at its head, to the end of a later piece.
Learned = tuple[int, str, int]


class Pieces(NamedTuple):
    pieces: list[str]  # Text, a marker, text, and so on. The first and the last are text.
    learned: list[Learned]


Chat = tuple[list[Message], list[Any] | None, Variables]  # The second is the tools.


def render_all(format: ChatFormat, chats: list[Chat], prompt: bool = False) -> list[Pieces | str]:
    """For each, its pieces, or why the template cannot print it."""
    # marshal copies plain values several times as fast as pickle does.
    answer = run_limited(format.name, _render_all, format, marshal.dumps(chats, 2), prompt)
    return [each if isinstance(each, str) else Pieces(*each) for each in marshal.loads(answer)]


def _render_all(format: ChatFormat, chats: bytes, prompt: bool) -> bytes:
    renderer, rendered = _renderer(format), list[Any]()
    for messages, tools, variables in marshal.loads(chats):
        try:
            rendered.append(tuple(renderer.render(messages, tools, variables, prompt)))
        except (Rejected, Unclear) as error:
            rendered.append(str(error))
    return marshal.dumps(rendered, 2)


def _stops(format: ChatFormat) -> list[str]:
    return _renderer(format).stops


@dataclass(frozen=True)
class Renderer:
    format: ChatFormat

    def render(
        self, messages: list[Message], tools: list[Any] | None, variables: Variables, prompt: bool
    ) -> Pieces:
        """Raises Rejected or Unclear."""
        has_own = tools is not None and TOOL_USE in self.format.templates
        template = self._for_tools if has_own else self.template
        if isinstance(template, str):
            raise Unclear(template)
        if any(len(message) > 2 or "content" not in message for message in messages):
            messages = list(map(forms.with_reasoning_aliases, messages))
            if self._is_builtin:
                messages = list(map(forms.with_all_in_content, messages))
        try:
            return self._render(template, messages, tools, variables, prompt)
        except Rejected:
            if (common := forms.in_commonest_form(messages, tools)) == (messages, tools):
                raise
        return self._render(template, *common, variables, prompt)

    def _render(
        self,
        template: Template,
        messages: list[Message],
        tools: list[Any] | None,
        variables: Variables,
        prompt: bool,
    ) -> Pieces:
        messages = template.fitted(messages)
        as_json = msgspec.json.encode([messages, tools, variables]).decode()
        restart_clock(len(as_json), len(messages))
        text, spans = template.render(messages, tools, prompt, variables)
        if self._in_json.search(as_json):
            return self._render_quoting(template, [messages, tools, prompt, variables], text)
        return self._cut(text, spans)

    @cached_property
    def _is_builtin(self) -> bool:
        """Not by its name, since a model that was trained with it carries it as its own."""
        return self.format.templates[DEFAULT].endswith(builtin_chatml())

    @cached_property
    def template(self) -> Template:
        """Raises UsageError."""
        try:
            return self._load(DEFAULT, None)
        except TemplateSyntaxError as error:
            raise UsageError(
                f"The chat template {self.format.name} is not valid Jinja: line {error.lineno}: "
                f"{one_line(error.message or '').rstrip('.')}."
            ) from None
        except (Rejected, Unclear, RecursionError, SyntaxError) as error:
            fails = "it fails on a question and its answer: " * isinstance(error, Rejected)
            raise UsageError(
                f"The chat template {self.format.name} cannot be used: {fails}"
                f"{one_line(str(error)).rstrip('.')}. Set tokenizer.chat_template to a corrected "
                'copy, or to "chatml".'
            ) from None

    @cached_property
    def stops(self) -> list[str]:
        """The special tokens that end a turn."""
        others = self._for_tools if TOOL_USE in self.format.templates else ""
        return list(dict.fromkeys(self.template.stops + getattr(others, "stops", [])))

    @cached_property
    def _for_tools(self) -> Template | str:
        """Or why it cannot be used, which matters only to conversations that have tools."""
        try:
            return self._load(TOOL_USE, PROBE_TOOLS)
        except (TemplateSyntaxError, Rejected, Unclear) as error:
            return f"its variant for tools cannot be used: {error}"

    def _load(self, kind: str, tools: list[Any] | None) -> Template:
        return Template(self.format.templates[kind], self.format.variables, self.marker, tools)

    @cached_property
    def marker(self) -> re.Pattern[str]:
        return _any_of(self.format.markers)

    @cached_property
    def _in_json(self) -> re.Pattern[str]:
        return _any_of(json.dumps(each, ensure_ascii=False)[1:-1] for each in self.format.markers)

    def _render_quoting(self, template: Template, arguments: list[Any], text: str) -> Pieces:
        """Render with a number in place of each quoted marker, cut, and put the markers back."""
        prefix = "9137024586"  # Only its first digit is a 9, so two of it cannot overlap.
        while prefix in text:
            prefix += "1"
        stand_in, ids = re.compile(rf"{prefix}(\d{{{_DIGITS}}})"), self.format.markers
        quoted: dict[int, str] = {}

        def restore(piece: str) -> str:
            return stand_in.sub(lambda match: quoted.get(int(match[1]), match[0]), piece)

        def hiding_all_but(kept: Collection[str]) -> tuple[str, list[Span]] | None:
            def hide(match: re.Match[str]) -> str:
                quoted[ids[match[0]]] = match[0]
                return match[0] if match[0] in kept else f"{prefix}{ids[match[0]]:0{_DIGITS}}"

            hidden = map_strings(arguments, lambda string: self.marker.sub(hide, string))
            rendered = template.render(*hidden)
            return rendered if restore(rendered[0]) == text else None

        if not (rendered := hiding_all_but(())):
            # The template looks for a marker in messages, as some do for the end of reasoning.
            # That one is not merely quoted.
            seen = set(quoted.values())
            rendered = hiding_all_but({each for each in seen if not hiding_all_but(seen - {each})})
        if not rendered:
            raise Unclear("it does not print a special token that a message quotes as it is")
        return self._cut(*rendered, restore)

    def _cut(
        self, text: str, spans: list[Span], restore: Callable[[str], str] | None = None
    ) -> Pieces:
        pieces, learned = self.marker.split(text), []
        ends = list(accumulate(map(len, pieces)))
        for start, end in spans:
            first = bisect_right(ends, start)
            head = "" if first % 2 else text[ends[first] - len(pieces[first]) : start]
            if first and pieces[first - 1] in self.format.strips_right:
                head = head.lstrip(definitions.SPACES)
            learned.append((first, restore(head) if restore else head, bisect_left(ends, end)))
        if self.format.strips_left or self.format.strips_right:
            for place in range(1, len(pieces), 2):
                if pieces[place] in self.format.strips_left:
                    pieces[place - 1] = pieces[place - 1].rstrip(definitions.SPACES)
                if pieces[place] in self.format.strips_right:
                    pieces[place + 1] = pieces[place + 1].lstrip(definitions.SPACES)
        if restore:
            pieces[::2] = map(restore, pieces[::2])
        return Pieces(pieces, learned)


_renderers: dict[str, Renderer] = {}


def _renderer(format: ChatFormat) -> Renderer:
    """The last one is kept, since the template would otherwise be compiled for every batch."""
    if (found := _renderers.get(format.name + format.digest)) is None:
        _renderers.clear()
        found = _renderers[format.name + format.digest] = Renderer(format)
    return found


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest. It is a trie, since `re` would try thousands of words one by one."""

    def branches(rests: list[str]) -> str:
        groups = groupby(filter(None, rests), key=lambda rest: rest[0])
        options = [re.escape(first) + branches([r[1:] for r in group]) for first, group in groups]
        if "" in rests and options:
            options.append("")
        return f"(?:{'|'.join(options)})" if len(options) > 1 else "".join(options)

    return re.compile(f"({branches(sorted(words)) or '(?!)'})")
