"""What `--on` names: documents or multiple-choice questions, from JSON Lines or from a dataset."""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from prep.core.errors import DataError, UsageError
from prep.store import Location, is_url
from trainer.config import COUNT
from trainer.run.datasets import parse_shards, resolve_shards

T = TypeVar("T")

_FORMAT = (
    'Each line must be a JSON object with "text", or with "question", "choices" and "answer". '
    "Text in another format can be the validation split of a dataset: `prep build --val`."
)


@dataclass(frozen=True)
class Item:
    """Texts that may follow a prompt. A document is a single choice after an empty prompt."""

    prompt: str
    choices: tuple[str, ...]
    answer: int
    place: str  # For messages, such as "line 7".

    @property
    def text(self) -> str:
        """The document, or the right answer: what bits a byte are measured on."""
        return self.choices[self.answer]


@dataclass(frozen=True)
class EvalSet:
    name: str  # As it was typed, less any credentials.
    items: Sequence[Item]
    versions: tuple[str, ...] = ()  # Of the datasets whose validation documents these are.

    @property
    def has_questions(self) -> bool:
        return len(self.items[0].choices) > 1

    @property
    def kind(self) -> str:
        return "questions" if self.has_questions else "documents"

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """The bytes in each item's `text`."""
        return np.array([len(item.text.encode()) for item in self.items], np.int64)

    @cached_property
    def digest(self) -> str:
        content = [(item.prompt, item.choices, item.answer) for item in self.items]
        return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--on",
        nargs="+",
        action="extend",
        required=True,
        type=os.path.expanduser,
        metavar="FILE",
        help="JSON Lines of text, or of question, choices and answer; or a dataset, for its "
        "validation split",
    )
    parser.add_argument(
        "--limit", type=COUNT, metavar="N", help="read only N items of each, spread evenly"
    )
    parser.add_argument("--json", action="store_true", help="one JSON object for each result")


def read_eval_set(name: str, limit: int | None = None) -> EvalSet:
    if is_url(name) or os.path.isdir(Location.parse(name).address):
        return _validation_split(name, limit)
    items = list(_read_lines(name))
    if not items:
        raise DataError(f"{name} has no text to evaluate on. {_FORMAT}")
    for item in items:
        if bool(item.prompt) != bool(items[0].prompt):
            raise DataError(
                f"{name} has both text and questions ({items[0].place} and {item.place}). "
                "Put them in two files."
            )
    return EvalSet(name, _spread(items, limit))


def _spread(items: Sequence[T], limit: int | None) -> list[T]:
    count = min(len(items), limit or len(items))
    return [items[number * len(items) // count] for number in range(count)]


def _validation_split(location: str, limit: int | None) -> EvalSet:
    """Of a mix, that of every source."""
    refs = resolve_shards(parse_shards([location]))
    name = Location.parse(location).address if is_url(location) else location
    splits = [ref.open()["val"] for ref in refs]
    if any(split.masked or split.dataset.manifest.pairs for split in splits):
        raise UsageError(
            f"{name} holds conversations or pairs, and --on takes plain text or questions. "
            "For a mix, name one of its sources: MIX/SOURCE."
        )
    documents = [(split, number) for split in splits for number in range(len(split))]
    if not documents:
        raise UsageError(
            f"{name} has no validation documents. Build it with --val or a greater "
            "--val-fraction, or give --on a file."
        )
    items = [
        Item("", (str(split.text(number)),), 0, str(split.origin(number)))
        for split, number in _spread(documents, limit)
    ]
    return EvalSet(name, items, tuple(ref.version for ref in refs))


def _read_lines(path: str) -> Iterator[Item]:
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if text := line.decode("utf-8-sig").strip():
                        yield from _parse(json.loads(text), f"line {number}")
                except (UnicodeError, json.JSONDecodeError) as error:
                    raise DataError(
                        f"{path}, line {number} is not JSON in UTF-8 ({error}). {_FORMAT}"
                    ) from None
                except ValueError as error:
                    raise DataError(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def _parse(record: Any, place: str) -> Iterator[Item]:
    """The record's item. An empty document has no bytes to count, and gives none."""
    match record:
        case {"question": question, "choices": choices, "answer": answer}:
            item = _question(question, choices, answer, place)
        case {"text": str(text)}:
            item = Item("", (text,), 0, place)
        case _:
            raise ValueError(f"this record has neither a text nor a whole question. {_FORMAT}")
    "".join([item.prompt, *item.choices]).encode()  # JSON can spell half of a surrogate pair.
    if item.text:
        yield item


def _question(question: Any, choices: Any, answer: Any, place: str) -> Item:
    def is_text(value: Any) -> bool:
        return isinstance(value, str) and bool(value.strip())

    if not is_text(question):
        raise ValueError('"question" must be a text that is not empty.')
    if not (isinstance(choices, list) and len(choices) > 1 and all(map(is_text, choices))):
        raise ValueError('"choices" must be a list of two or more texts, none of them empty.')
    if type(answer) is not int or not 0 <= answer < len(choices):
        raise ValueError(
            f'"answer" is {json.dumps(answer)}. It must be the index of the right choice: '
            f"a number from 0 to {len(choices) - 1}."
        )
    # Tokenizers join a space to the word after it, so the space is part of the choice.
    prompt = question.rstrip()
    gap = question[len(prompt) :]
    spaced = tuple((gap or ("" if each[0].isspace() else " ")) + each for each in choices)
    return Item(prompt, spaced, answer, place)
