"""Runs a chat template as transformers does, and notes which message each part of the text is for.

A template is a loop over the messages. A call is put at the top of that loop's body, which prints
nothing and records how much has been printed so far. So the text is exactly the template's own,
however it rewrites a message or lets later ones affect it.
"""

import json
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, missing

from prep.core.conversations import Message

# What a template is told that today is. Llama 3's fall back on this date too.
TODAY = datetime(2024, 7, 26)

_PASSES = "_shardmill_passes"
_DICT_ATTRIBUTES = frozenset(dir(dict))

Variables = dict[str, Any] | None  # A record's own.


class Rejected(Exception):
    """The template does not take this conversation. The message says why, and quotes none of it."""


class Turn(NamedTuple):
    """All that was printed for one of the assistant's messages, its header included."""

    message: Message
    start: int
    end: int


class Sandboxed:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        """Raises jinja2's TemplateSyntaxError."""
        self._source, tree = source, _environment().parse(source)
        tree.body = list(_with_passes_noted(tree.body))
        tree.set_environment(_environment())
        self._template = _environment().from_string(tree)
        # Each run copies these, which is much quicker from a dict than from jinja2's ChainMap.
        self._template.globals = {**self._template.globals, **variables, "documents": None}

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        prompt: bool = False,
        variables: Variables = None,
    ) -> tuple[str, list[Turn]]:
        """With `prompt`, the text ends in the opening of the assistant's next turn."""
        passes = _Passes()
        given = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": prompt,
            _PASSES: passes,
        }
        try:
            for text in self._template.generate(variables or (), **given):
                passes.printed.append(text)
        except MemoryError:  # That says nothing about the conversation.
            raise
        except Exception as error:
            raise Rejected(self._without_quotations(error)) from error
        offsets = [0, *accumulate(map(len, passes.printed))]
        text = "".join(passes.printed)
        turns = [
            Turn(item, offsets[first], offsets[stop])
            for (item, first), (_, stop) in pairwise(passes.starts)
            if first < stop and isinstance(item, dict) and item.get("role") == "assistant"
        ]
        # A loop that only looks through the messages may still print its indentation.
        return text, [turn for turn in turns if text[turn.start : turn.end].strip()]

    def _without_quotations(self, error: Exception) -> str:
        """What a message says must not reach a list of bad records, which no takedown cleans."""
        text = str(error)
        if type(error) is TemplateError:  # From `raise_exception`: the template's own words stay.
            sizes = range(1, min(len(text), 500) + 1)
            own = text[: bisect(sizes, False, key=lambda size: text[:size] not in self._source)]
            return own + "..." * (own != text) or "it raises an error"
        quotes_values = isinstance(error, ValueError | LookupError)
        return type(error).__name__ if quotes_values or not text else text


class _Passes:
    def __init__(self) -> None:
        self.printed: list[str] = []
        self.starts: list[tuple[object, int]] = []  # A loop's item, and `len(printed)` then.


def _note_pass(item: object, passes: _Passes, indexed: object) -> None:
    if type(item) is int and isinstance(indexed, list) and -len(indexed) <= item < len(indexed):
        item = indexed[item]
    passes.starts.append((item, len(passes.printed)))


def _with_passes_noted(body: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    """Only outermost loops count: an inner one looks at other messages on this one's behalf."""
    for node in body:
        yield node
        if isinstance(node, nodes.For) and isinstance(node.target, nodes.Name):
            item = nodes.Name(node.target.name, "load")
            node.body.insert(0, _call_note_pass(item, _indexed_by(item, node), node))
            yield _call_note_pass(nodes.Const(None), nodes.Const(None), node)
        elif isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body = list(_with_passes_noted(branch.body))
            node.else_ = list(_with_passes_noted(node.else_))
        elif isinstance(node, nodes.Scope | nodes.With):
            node.body = list(_with_passes_noted(node.body))


def _indexed_by(item: nodes.Name, loop: nodes.For) -> nodes.Expr:
    """In a loop by index, the `messages` of its `messages[i]`."""
    for lookup in loop.find_all(nodes.Getitem):
        if lookup.arg == item and isinstance(lookup.node, nodes.Name):
            return nodes.Name(lookup.node.name, "load")
    return nodes.Const(None)


def _call_note_pass(item: nodes.Expr, indexed: nodes.Expr, loop: nodes.For) -> nodes.Node:
    call = nodes.Filter(item, "_note_pass", [nodes.Name(_PASSES, "load"), indexed], [], None, None)
    return nodes.ExprStmt(call).set_lineno(loop.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` prints its body. Where a template has it, it often covers too much."""

    tags = {"generation"}  # noqa: RUF012 (jinja2's own interface)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body).set_lineno(line)


class _Environment(ImmutableSandboxedEnvironment):
    """jinja2's sandbox, with shortcuts for the commonest attributes."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        # The same result as jinja2's, which first raises and catches an error for `message.role`.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        # Of `loop` and a namespace, the sandbox hides only the private attributes.
        if type(obj) in (LoopContext, _Namespace) and not attribute.startswith("_"):
            found = getattr(obj, attribute, missing)
            return self.undefined(obj=obj, name=attribute) if found is missing else found
        return super().getattr(obj, attribute)


class _Namespace(Namespace):
    """Python and jinja2 look up private names on objects, so a template must not set them."""

    def __init__(self, /, *pairs: Any, **names: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **names).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot have the attribute {name!r}")
        super().__setitem__(name, value)


class _Dict:
    """In place of the class, through which a template could reach `dict.update` and other types."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **names: Any) -> dict[Any, Any]:
        return dict(*pairs, **names)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """jinja2's own escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return TODAY.strftime(format)


@cache
def _environment() -> _Environment:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters |= {"tojson": _tojson, "_note_pass": _note_pass}
    environment.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    environment.globals |= {"namespace": _Namespace, "dict": _Dict()}
    del environment.filters["random"], environment.globals["lipsum"]  # Not reproducible.
    return environment
