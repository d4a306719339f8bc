"""Drops pages by their address, on lists that the user brings."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from prep import readers
from prep.core.documents import Documents
from prep.core.errors import DataError, UsageError
from prep.core.ragged import Mask
from prep.readers.detect import examine
from prep.recipe.settings import SourceSettings
from prep.sources import find_model, local, open_file
from prep.steps.builtin import BuiltinStep, Name
from prep.steps.step_file import StepFile

_HOST = re.compile(r"\s*(?:[a-z][a-z0-9+.-]*://|//)?(?:[^/?#]*@)?([^/?#:\s]*)", re.I)
# A domain, which may be written with a wildcard, or for an ad blocker.
_ENTRY = re.compile(r"(?:\*?\.|\|\|)?([^\s/:*^|,]++)\^?")
# A line of a hosts file: an IP address, and then its names.
_HOSTS_LINE = re.compile(r"(?:[\d.]++|[\da-fA-F]*+:[\w:.%]++)\s++(.+)")
_WORD = re.compile(r"[^\W_]+")


@dataclass(frozen=True)
class Url(BuiltinStep):
    domains: Name | None = None
    words: Name | None = None
    field: Name = "url"

    name = "url"
    thread_safe = True

    def __post_init__(self) -> None:
        if not (self.domains or self.words):
            raise UsageError("Step url needs `domains` or `words`: a file with one on each line.")

    def record_fields(self) -> tuple[str, ...]:
        return (self.field,)

    @cached_property
    def _files(self) -> dict[str, StepFile]:
        named = {"domains": self.domains, "words": self.words}
        return {
            key: StepFile.of("list", find_model(location, "list"))
            for key, location in named.items()
            if location
        }

    def key(self) -> dict[str, object]:
        return super().key() | {key: file.sha256 for key, file in self._files.items()}

    def apply(self, documents: Documents) -> Documents:
        urls: Any = documents.fields.get(self.field, ())
        urls = [url.decode(errors="replace") if isinstance(url, bytes) else url for url in urls]
        urls = [url if isinstance(url, str) else "" for url in urls]
        broken = {"domain": self._has_listed_domain(urls), "word": self._has_listed_word(urls)}
        return self.drop_broken(documents, broken)

    def _has_listed_domain(self, urls: list[str]) -> Mask:
        listed, found = self._domain_hashes, np.zeros(len(urls), bool)
        pairs = [(row, _hash(name)) for row, url in enumerate(urls) for name in _domains_of(url)]
        if len(listed) and pairs:
            rows, hashes = np.array(pairs, np.uint64).T
            found[rows[listed.take(listed.searchsorted(hashes), mode="clip") == hashes]] = True
        return found

    def _has_listed_word(self, urls: list[str]) -> Mask:
        listed = self._phrases

        def has_one(words: list[str]) -> bool:
            return any(
                tuple(words[start : start + size]) in phrases
                for size, phrases in listed.items()
                for start in range(len(words))
            )

        return np.array([bool(listed) and has_one(_words_of(unquote(url))) for url in urls], bool)

    # `prepare` makes these two and the instance keeps them, so workers need not see the files.

    @cached_property
    def _domain_hashes(self) -> NDArray[np.uint64]:
        """Sorted. A set of millions of names would take ten times the memory in each worker."""

        def hash_of(entry: str) -> int:
            if not (found := _ENTRY.fullmatch(entry)):
                raise DataError(
                    f"Step url: {self._files['domains'].source.shown} holds {entry[:80]!r}, which "
                    "is not a domain. Write one on each line, as example.com."
                )
            return _hash(_normalized(found[1]))

        names = (name for line in self._entries("domains") for name in _names_on(line))
        return np.sort(np.fromiter(map(hash_of, names), np.uint64))

    @cached_property
    def _phrases(self) -> dict[int, set[tuple[str, ...]]]:
        """By their number of words."""
        phrases: dict[int, set[tuple[str, ...]]] = {}
        for words in filter(None, map(_words_of, self._entries("words"))):
            phrases.setdefault(len(words), set()).add(tuple(words))
        return phrases

    def _entries(self, key: str) -> Iterator[str]:
        if not (file := self._files.get(key)):
            return
        lines = (line.partition("#")[0].strip() for line in _lines(file))
        entries = (line for line in lines if line and not line.startswith("!"))
        if (first := next(entries, None)) is None:
            raise DataError(f"Step url: {file.source.shown} is empty. Fill it, or remove `{key}`.")
        yield first
        yield from entries


def _lines(file: StepFile) -> Iterator[str]:
    """In any compression, and in any encoding that a byte order mark names."""
    with file.on_disk() as path:
        copy = local.describe(str(path))
        with open_file(copy) as stream:
            options = examine(copy, stream, SourceSettings(format="text")).options
        with readers.open_range(copy, options, 0, copy.size) as reader:
            for block in reader.blocks():
                yield from block.decode(errors="replace").splitlines()


def _names_on(line: str) -> list[str]:
    return found[1].split() if (found := _HOSTS_LINE.fullmatch(line)) else [line]


def host_of(url: str) -> str:
    """In lower case and in ASCII. The address need not have a scheme."""
    found = _HOST.match(url)
    return _normalized(found[1]) if found else ""


def _domains_of(url: str) -> list[str]:
    """Its host, and each domain that the host is in."""
    labels = host.split(".") if (host := host_of(url)) else []
    return [".".join(labels[start:]) for start in range(len(labels))]


def _normalized(host: str) -> str:
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    return host.lower().rstrip(".")


def _hash(domain: str) -> int:
    return xxh3_64_intdigest(domain.encode(errors="replace"))


def _words_of(text: str) -> list[str]:
    return _WORD.findall(text.lower())
