"""Finding the fields that the user named among those that a file has, or saying what to name.

People follow a suggestion without checking it, so one is made only where the file bears it out.
"""

import shlex
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from prep.core.errors import DataError
from prep.core.printable import fold, some_of
from prep.readers.messages import ANSWER_FIELDS, looks_like_messages
from prep.recipe.settings import SourceSettings

FieldPath = tuple[str, ...]  # The keys that lead to a text, spelled as in the file.
Place = tuple[str | None, ...]  # The same through lists: None stands for a list's items.

NO_TEXT = "\0"  # As the text field, for reading records that need not have one.

_USUAL_NAMES = ("text", "content", "raw_content", "body", "article", "story", "code")
_PROMPT_NAMES = ("instruction", "prompt", "question", "query", "problem", "input")
_MOST_VALUES = 100_000  # Of one record, which may wrap a whole corpus.
_SAVE_AS_LINES = (
    "save the file with one record a line, and each text as one string "
    '(in pandas: to_json(path, orient="records", lines=True)).'
)


def matches(name: str, paths: Iterable[FieldPath]) -> list[FieldPath]:
    """The paths spelled exactly like `name`, or else those that differ only in case and spaces."""
    close = [path for path in paths if fold(".".join(map(str.strip, path))) == fold(name)]
    exact = [path for path in close if ".".join(path) == name]
    return [path for path in exact if len(path) == 1] or exact or close


def as_given(settings: SourceSettings) -> tuple[FieldPath, ...]:
    """For a file with no records to check them against."""
    return tuple((name,) for _, name in settings.fields)


def resolve(
    settings: SourceSettings, found: Sequence[FieldPath], shown: str, advise: Callable[[str], str]
) -> tuple[FieldPath, ...]:
    """`advise` is given the flag of a field that is missing, and says what to do."""
    if settings.text_field == NO_TEXT:
        return ()
    resolved = []
    for flag, name in settings.fields:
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
    return some_of([".".join(path)[:60] for path in paths], 20) or "none"


def walk(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """The value and all that it holds, at any depth."""
    yield place, value
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from walk(inner, (*place, key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from walk(item, (*place, None))


def as_typed(flag: str, value: str) -> str:
    """Ready to paste into a shell."""
    value = value.encode(errors="replace").decode()
    return flag + ("=" if value.startswith("-") else " ") + shlex.quote(value)


def suggest(
    flag: str, records: Sequence[Any], settings: SourceSettings, may_wrap: bool = False
) -> str:
    """What to do when `flag` names no field: the flags that lead to the file's likeliest text.

    `records` are the file's first. With `may_wrap`, each may be a JSON object around the real ones.
    """
    if flag == "--messages-field" and looks_like_messages(list(records)):
        return 'Each record is one message. Save each conversation as {"messages": [...]}.'
    if flag != "--target-field" and (both := _prompt_and_answer(records)):
        return f"It holds prompts and answers. Try {both}."
    if flag in ("--prompt-field", "--answer-field"):
        return f"Name the right one with {flag}."
    found = [each for record in records for each in islice(walk(record), _MOST_VALUES)]
    chats = list({place: None for place, value in found if looks_like_messages(value)})
    chats = [place for place in chats if "reject" not in _dotted(place).lower()] or chats
    if chats and flag != "--target-field":
        places, flag, note = chats, "--messages-field", "It holds conversations. "
    elif flag == "--messages-field":
        places, flag, note = _texts(found, flag, settings), "--text-field", "It holds plain text. "
    else:
        places, note = _texts(found, flag, settings), ""
    if not places:
        return f"Name the right one with {flag}."

    place = places[0]
    cut = max((depth for depth, key in enumerate(place, 1) if key is None), default=0)
    wrapper, field = place[:cut], _dotted(place[cut:])
    if wrapper and (not may_wrap or wrapper[-2] is None):
        return f'Its text is in lists, under "{_dotted(place)}", so {_SAVE_AS_LINES}'
    # One object with several texts may be a table by id or by column, and a field just one cell.
    may_be_table = len(places) > 1 or any(map(str.isdigit, field.split(".")))
    if may_wrap and len(records) == 1 and may_be_table and not (wrapper or field in _USUAL_NAMES):
        return (
            f"The file is one object. If that is one record, name its field with {flag}. If it is "
            f"a table by column or by id, {_SAVE_AS_LINES}"
        )
    flags = [as_typed("--records", _dotted((*settings.records_path, *wrapper)))] if wrapper else []
    if field and not (wrapper and field == dict(settings.fields).get(flag)):
        flags.append(as_typed(flag, field))
    return f"{note}Try {' '.join(flags)}."


def _prompt_and_answer(records: Sequence[Any]) -> str | None:
    """The flags for records that have both under usual names, and no whole conversation."""
    filled = {k: v for r in records if isinstance(r, dict) for k, v in r.items() if v}
    names = {fold(name): name for name in filled}
    answer = next((names[name] for name in ANSWER_FIELDS if name in names), None)
    prompts = [names[name] for name in _PROMPT_NAMES if name in names][:1]
    for name, value in filled.items():
        if looks_like_messages(value) and name != answer and "reject" not in name.lower():
            last = value[-1] if isinstance(value[-1], dict) else {}
            if (last.get("role") or last.get("from")) in ("user", "human"):
                prompts = [name]
            elif answer != "chosen":
                return None
    if not (answer and prompts):
        return None
    if isinstance(filled[prompts[0]], str):  # Alpaca and Dolly have the task's text beside it.
        everything = {fold(k): k for r in records if isinstance(r, dict) for k in r}
        prompts += [everything[n] for n in ("input", "context") if n in everything]
    listed = ",".join(dict.fromkeys(prompts))
    return f"{as_typed('--prompt-field', listed)} {as_typed('--answer-field', answer)}"


def _texts(found: list[tuple[Place, Any]], flag: str, settings: SourceSettings) -> list[Place]:
    """The places that hold text, the likeliest first. Ids and links do not count."""
    taken = settings.target_field if flag == "--text-field" else settings.text_field
    sizes, prose = Counter[Place](), set[Place]()
    for place, value in found:
        text = value.decode(errors="ignore") if isinstance(value, bytes) else value
        if isinstance(text, str) and _dotted(place) != taken:
            is_usual = fold(_dotted(place).rpartition(".")[2]) in _USUAL_NAMES
            sizes[place] += len(text) * (4 if is_usual else 1)
            if is_usual or " " in text or not text.isascii() or flag != "--text-field":
                prose.add(place)
    return [place for place, _ in sizes.most_common() if place in prose]


def _dotted(place: Place) -> str:
    return ".".join(key for key in place if key is not None)
