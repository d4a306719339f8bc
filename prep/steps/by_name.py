"""The table of the steps that a recipe can name. Each lives in the module of that name."""

from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from typing import Any

import msgspec

from prep.core.errors import UsageError
from prep.core.printable import did_you_mean
from prep.recipe.settings import convert
from prep.steps.step import Step

_CLASSES = {
    "language": "Language",
    "gopher_repetition": "GopherRepetition",
    "gopher_quality": "GopherQuality",
    "c4": "C4",
    "fineweb": "FineWeb",
    "fasttext": "FastText",
    "decontaminate": "Decontaminate",
    "pii": "Pii",
    "url": "Url",
    "function": "Function",
}


def step_class(name: str) -> Any:
    return getattr(import_module(f"{__package__}.{name}"), _CLASSES[name])


def parse_step(entry: str | Mapping[str, Any]) -> Step:
    """An item of `clean.steps`: a name, or a table with the name under `step`."""
    table: dict[str, Any] = {"step": entry} if isinstance(entry, str) else dict(entry)
    name = table.pop("step", None)
    if not isinstance(name, str):
        raise UsageError(f'clean.steps: {entry} needs a name, as in {{ step = "c4", ... }}.')
    if name not in _CLASSES:
        hint = did_you_mean(name, _CLASSES) or f" Choose from {', '.join(_CLASSES)}."
        raise UsageError(f"clean.steps: there is no step {name!r}.{hint}")
    kind = step_class(name)
    types = {field.name: field.type for field in fields(kind)}
    for key, value in table.items():
        if key not in types:
            hint = did_you_mean(key, types) or f" It has {', '.join(types)}."
            raise UsageError(f"Step {name} has no setting {key!r}.{hint}")
        table[key] = convert(f"Step {name}: {key}", value, types[key])
    try:
        step: Step = msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"Step {name}: {error}.".replace("$.", "")) from None
    return step
