"""How a dataclass is written into a manifest or a cache key, so that upgrades change neither."""

from dataclasses import fields
from functools import cache
from typing import Any


def to_table(value: Any, frozen_fields: str = "") -> dict[str, Any]:
    """The frozen fields, by default its class's `FROZEN_FIELDS`, then any others that are set.

    That list holds the fields of the class's first release, in their order, and never changes. So
    a field that is added later, with a default, shows only in the recipes that use it.
    """
    frozen, added = _fields_of(value.__class__, frozen_fields or value.FROZEN_FIELDS)
    table = {name: getattr(value, name) for name in frozen}
    return table | {
        name: now for name, default in added if (now := getattr(value, name)) != default
    }


@cache
def _fields_of(kind: Any, frozen_fields: str) -> tuple[list[str], list[tuple[str, object]]]:
    """The names of the frozen fields, and the names and defaults of the others."""
    frozen = frozen_fields.split()
    return frozen, [(f.name, f.default) for f in fields(kind) if f.name not in frozen]
