"""A recipe as it may be shown to anyone: what a version remembers of it, for its dataset card.

It has the keys that differ from their defaults. A path or a URL is cut to its last name, and long
lists and a function's arguments are left out, since those may be private or hold credentials.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from typing import Any
from urllib.parse import urlsplit

from prep.recipe.loading import Recipe

_TABLES = ("source", "clean", "score", "select", "tokenizer")  # Those that decide the documents.
_MOST_ITEMS = 20
_URL = re.compile(r"[A-Za-z][\w+.-]*(://|::)")
_HIDDEN = '"..."'


def public_text(recipe: Recipe) -> str:
    """As TOML."""
    tables = {name: _entries(getattr(recipe, name)) for name in _TABLES}
    return "\n".join(
        "\n".join([f"[{name}]", *entries, ""]) for name, entries in tables.items() if entries
    )


def _entries(table: Any) -> list[str]:
    if is_dataclass(table):
        values = ((each, getattr(table, each.name)) for each in fields(table))
        table = {
            each.name: value
            for each, value in values
            if value != (each.default_factory() if callable(each.default_factory) else each.default)
        }
    return [
        f"{_key(str(key))} = {_HIDDEN if key == 'args' else _value(value)}"
        for key, value in table.items()
        if value is not None
    ]


def _key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _quoted(key)


def _value(value: Any) -> str:
    if is_dataclass(value) or isinstance(value, Mapping):
        return f"{{ {', '.join(_entries(value))} }}"
    if isinstance(value, list | tuple | set | frozenset):
        if len(value) > _MOST_ITEMS:
            return f'["... {len(value):,} items"]'
        ordered = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        return f"[{', '.join(map(_value, ordered))}]"
    if isinstance(value, str | os.PathLike):
        return _quoted(public_name(os.fspath(value)))
    if isinstance(value, date):
        return value.isoformat()
    return str(value).lower() if isinstance(value, int | float) else _HIDDEN


def public_name(text: str) -> str:
    """The text as it is, unless it is an absolute path or a URL."""
    if _URL.match(text):
        try:
            text = "/" + urlsplit(text.rpartition("::")[2]).path
        except ValueError:
            return "..."
    if not text.startswith(("/", "~")):
        return text
    return f".../{text.rstrip('/').rpartition('/')[2]}"


def _quoted(text: str) -> str:
    return json.dumps(text.encode(errors="replace").decode(), ensure_ascii=False)
