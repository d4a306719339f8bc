"""Finding the fields that the user named among those that a file has."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from prep.core.errors import DataError
from prep.readers.options import FieldPath
from prep.recipe.settings import SourceSettings

_LISTED = 20

NO_TEXT = "\0"  # As the text field, for reading records that need not have one.


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def matches(name: str, paths: Iterable[FieldPath]) -> list[FieldPath]:
    """The paths spelled exactly like `name`, or else those that differ only in case and spaces."""
    close = [path for path in paths if fold(".".join(map(str.strip, path))) == fold(name)]
    exact = [path for path in close if ".".join(path) == name]
    return [path for path in exact if len(path) == 1] or exact or close


def as_given(settings: SourceSettings) -> tuple[FieldPath, ...]:
    """For a file with no records to check them against."""
    return tuple((name,) for name in settings.fields.values())


def resolve(
    settings: SourceSettings, found: Sequence[FieldPath], shown: str, advise: Callable[[str], str]
) -> tuple[FieldPath, ...]:
    """`advise` is given the flag of a field that is missing, and says what to do."""
    if settings.text_field == NO_TEXT:
        return ()
    resolved = []
    for flag, name in settings.fields.items():
        paths = matches(name, found)
        if len(paths) > 1:
            raise DataError(
                f'{shown}: more than one field could be "{name}" ({listed(paths)}). '
                f"Give the exact name with {flag}, or rename one."
            )
        if not paths:
            raise DataError(f'{shown}: no field "{name}" (found: {listed(found)}). {advise(flag)}')
        resolved.append(paths[0])
    return tuple(resolved)


def flatten(record: Mapping[str, Any], above: FieldPath = ()) -> dict[FieldPath, Any]:
    """Every value that is not an object, by its path."""
    flat: dict[FieldPath, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, (*above, key))
        else:
            flat[(*above, key)] = value
    return flat


def listed(paths: Iterable[FieldPath]) -> str:
    names = [".".join(path).encode(errors="replace").decode()[:60] for path in paths]
    return ", ".join(names[:_LISTED] + ["..."] * (len(names) > _LISTED)) or "none"
