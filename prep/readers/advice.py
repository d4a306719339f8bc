"""What to suggest when a file lacks the field that was asked for.

People follow a suggestion without checking it, so one is made only where the file bears it out.
"""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from prep.readers import conversations, field_names
from prep.recipe.settings import SourceSettings

_USUAL_NAMES = ("text", "content", "raw_content", "body", "article", "story", "code")
_AS_LINES = "Save it with one record a line"
_MOST_ITEMS = 1000

_Place = tuple[str | None, ...]  # The keys that lead to a text. None stands for a list's items.


def flag(name: str, value: str) -> str:
    """As it would be typed into a shell."""
    value = value.encode(errors="replace").decode()
    return name + ("=" if value.startswith("-") else " ") + shlex.quote(value)


def is_usual_name(name: str) -> bool:
    return field_names.fold(name) in _USUAL_NAMES


def for_field(option: str, records: Sequence[Any], settings: SourceSettings) -> str:
    """`option` is the flag that names the field, and `records` are the file's first."""
    if advice := _for_messages(option, records):
        return advice
    place, _ = _likeliest(option, records, settings)
    if not place:
        return f"Name the right one with {option}."
    if option == "--messages-field":
        instead = flag("--text-field", _dotted(place))
        return f"No field holds a list of messages. For plain text, use {instead}."
    if None in place:
        return f'Its text is in lists, under "{_dotted(place)}". Join each into one string first.'
    return f"Try {flag(option, _dotted(place))}."


def for_json(option: str, records: Sequence[Any], settings: SourceSettings, array: bool) -> str:
    """In JSON, what looks like a record may be a wrapper around all of them."""
    if advice := _for_messages(option, records):
        return advice
    if len(records) == 1 and not array:
        for path, items in field_names.flatten(records[0]).items():
            if isinstance(items, list) and (name := _messages_field(items[:_MOST_ITEMS])):
                key = flag("--records", _dotted((*settings.records_path, *path)))
                return f"It holds conversations. Try {key} {flag('--messages-field', name)}."
    place, share = _likeliest(option, records, settings)
    alone = len(records) == 1 and not array
    if alone and _is_data_frame(records[0]):
        return (
            "It holds a table by column and index, as pandas writes by default. "
            f'{_AS_LINES}: to_json(path, orient="records", lines=True).'
        )
    if None in place and not array:
        cut = len(place) - place[::-1].index(None)
        key, field = _dotted((*settings.records_path, *place[:cut])), _dotted(place[cut:])
        if place[cut - 2] is None:
            return f'The items of "{key}" are lists, not objects. {_AS_LINES}.'
        flags = [flag("--records", key)]
        flags += [flag(option, field)] if field and field != settings.text_field else []
        return f'Its text is in the list "{key}". To read its items, try {" ".join(flags)}.'
    if alone and share < 0.75 and not (place and _is_usual(place) and len(place) == 1):
        return (
            f"The file is one object. If that is one record, name its field with {option}. "
            f"If each entry is a record: {_AS_LINES.lower()}."
        )
    return for_field(option, records, settings)


def _for_messages(option: str, records: Sequence[Any]) -> str | None:
    if option != "--target-field" and (name := _messages_field(records)):
        return (
            f'"{name}" holds conversations. Try {flag("--messages-field", name)}, '
            "which is source.messages_field in a recipe."
        )
    if option == "--messages-field" and conversations.looks_like_messages(list(records)):
        return 'Each record is one message. Save each conversation as {"messages": [...]}.'
    return None


def _messages_field(records: Sequence[Any]) -> str | None:
    flat = (field_names.flatten(record) for record in records if isinstance(record, dict))
    paths = (p for each in flat for p in each if conversations.looks_like_messages(each[p]))
    return _dotted(next(paths, ())) or None


def _likeliest(
    option: str, records: Sequence[Any], settings: SourceSettings
) -> tuple[_Place, float]:
    """The place that holds the text, and its share of all text. Ids and links do not count."""
    taken = settings.target_field if option == "--text-field" else settings.text_field
    sizes, prose = Counter[_Place](), set[_Place]()
    for place, text in (found for record in records for found in _texts(record, ())):
        if _dotted(place) != taken:
            sizes[place] += len(text)
            if " " in text or not text.isascii() or _is_usual(place) or option != "--text-field":
                prose.add(place)
    candidates = (place for place in sizes if place in prose)
    best = max(candidates, key=lambda p: sizes[p] * (4 if _is_usual(p) else 1), default=())
    return best, sizes[best] / max(1, sizes.total())


def _texts(value: Any, place: _Place) -> Iterator[tuple[_Place, str]]:
    if isinstance(value, str | bytes):
        yield place, value if isinstance(value, str) else value.decode(errors="ignore")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _texts(inner, (*place, key))
    elif isinstance(value, list):
        for item in value[:_MOST_ITEMS]:
            yield from _texts(item, (*place, None))


def _is_data_frame(record: Any) -> bool:
    """Whether this is an object of objects that all have the same keys, or pandas' `split`."""
    if record.keys() >= {"columns", "data"} and record.keys() <= {"columns", "data", "index"}:
        return True
    first, *others = record.values()
    if not all(isinstance(one, dict) and one.keys() == first.keys() for one in record.values()):
        return False
    return bool(others) or all(map(str.isdigit, first)) or all(map(str.isdigit, record))


def _is_usual(place: _Place) -> bool:
    return is_usual_name(_dotted(place).rpartition(".")[2])


def _dotted(place: _Place) -> str:
    return ".".join(key for key in place if key is not None)
