"""Keys such as `clean.steps.gopher_quality.min_words`, which change one setting of one step."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from prep.core.errors import UsageError
from prep.core.printable import did_you_mean

_KEY = re.compile(r"clean\.steps\.([^.]+)\.(.+)")

Steps = Sequence[str | Mapping[str, Any]]


def split_step_key(key: str) -> tuple[str, str] | None:
    """The step and the setting that a key names. None for any other key."""
    return (match[1], match[2]) if (match := _KEY.fullmatch(key)) else None


def step_names(steps: Steps) -> list[str]:
    return [step if isinstance(step, str) else str(step.get("step")) for step in steps]


def with_setting(steps: Steps, name: str, setting: str, value: Any) -> Steps:
    """A dotted setting leads into a table, such as `args`. None gives it its default again."""
    key, names = f"clean.steps.{name}.{setting}", step_names(steps)
    if name not in names:
        hint = did_you_mean(name, names) or f' Add "{name}" to clean.steps.'
        raise UsageError(f"{key} is set, but clean.steps has no step {name}.{hint}")
    if names.count(name) > 1:
        raise UsageError(
            f"{key} is set, but clean.steps lists {name} {names.count(name)} times, so it is not "
            "clear which is meant. Edit the recipe, or set clean.steps as a whole."
        )
    position = names.index(name)
    step = steps[position]
    table = _with_value({"step": name} if isinstance(step, str) else step, setting, value)
    # A step with no settings is spelled as its name, however it came to have none.
    return [*steps[:position], name if table == {"step": name} else table, *steps[position + 1 :]]


def _with_value(table: Any, path: str, value: Any) -> dict[str, Any]:
    changed = dict(table) if isinstance(table, Mapping) else {}
    name, _, rest = path.partition(".")
    changed[name] = _with_value(changed.get(name), rest, value) if rest else value
    if changed[name] is None:
        del changed[name]
    return changed
