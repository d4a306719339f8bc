"""How a dataclass is written into a cache key or a manifest, so that upgrades change neither."""

from dataclasses import fields
from functools import cache
from typing import Any


def to_table(value: Any) -> dict[str, Any]:
    """The fields that its class lists in `FROZEN_FIELDS`, then any others that are set.

    That list holds the fields of the class's first release, in their order, and never changes. So
    a field that is added later, with a default, shows only in the recipes that use it.
    """
    frozen, added = _fields_of(value.__class__)
    table = {name: getattr(value, name) for name in frozen}
    return table | {
        name: now for name, default in added if (now := getattr(value, name)) != default
    }


@cache
def _fields_of(kind: Any) -> tuple[list[str], list[tuple[str, object]]]:
    """The names of the frozen fields, and the names and defaults of the others."""
    frozen = kind.FROZEN_FIELDS.split()
    return frozen, [(f.name, f.default) for f in fields(kind) if f.name not in frozen]
