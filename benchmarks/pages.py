"""Web pages for the benchmarks of curating: read from the user's files, and written as crawls."""

import random
import re
import uuid
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from isal import igzip

from prep import readers, sources
from prep.core.ragged import Texts
from prep.recipe.settings import SourceSettings

MB = 1_000_000

_WORD = re.compile(r"[^\W\d_]{5,}")
_CHANGED_LETTERS = 3
_ALPHABETS = ["abcdefghijklmnopqrstuvwxyz", "абвгдежзийклмноп", "рстуфхцчшщъыьэюя"]


def read_pages(location: str, size: float = 300 * MB) -> list[bytes]:
    """The first `size` bytes of text, or all there is, from any source that shardmill reads."""
    settings, pages = SourceSettings(train=(location,)), []
    for file in sources.list_sources(settings, "").splits["train"]:
        options = readers.survey(file, settings, file.size).options
        with readers.open_range(file, options, 0, file.size) as reader:
            for documents in readers.read(reader):
                pages += (text for text in documents.texts if text.decode().strip())
                if (size := size - len(documents.texts.values)) <= 0:
                    return pages
    return pages


def every_nth(pages: list[bytes], size: float) -> list[bytes]:
    """An even slice of about this many bytes."""
    return pages[:: max(1, round(sum(map(len, pages)) / size))]


def enlarged(pages: list[bytes], size: float) -> list[bytes]:
    """The pages, and as many altered copies as it takes to reach this size.

    A tokenizer remembers words, so plain copies would be too easy. In each copy, the words that
    only one page has get other last letters. New words then arrive as often as they do at the end
    of the real pages, and a page's word lengths and repetitions stay as they were.
    """
    total = sum(map(len, pages))
    if total >= size:
        return pages
    texts, rng = Texts.of(pages), random.Random(0)
    places, result = _ends_of_rare_words(pages), list(pages)
    for _ in range(int(size // total)):
        swapped, values = np.arange(256, dtype=np.uint8), texts.values.copy()
        for alphabet in _ALPHABETS:  # The letters of each differ only in their last byte.
            last_bytes = [letter.encode()[-1] for letter in alphabet]
            swapped[last_bytes] = rng.sample(last_bytes, len(last_bytes))
        values[places] = swapped[values[places]]
        result += rng.sample(list(Texts(values, texts.offsets)), len(pages))
    return result


def _ends_of_rare_words(pages: list[bytes]) -> list[int]:
    """The last byte of each letter to change, counted through all of the pages."""
    texts, letters = list(map(bytes.decode, pages)), set("".join(_ALPHABETS))
    in_pages = Counter(word for text in texts for word in set(_WORD.findall(text)))
    chosen, start = [], 0
    for text in texts:
        for word in _WORD.finditer(text):
            if in_pages[word[0]] == 1:
                last = range(word.end() - _CHANGED_LETTERS, word.end())
                chosen += (start + place for place in last if text[place] in letters)
        start += len(text)
    values = np.frombuffer(b"".join(pages), np.uint8)
    last_bytes = np.flatnonzero(np.append(values[1:] & 0xC0 != 0x80, True))
    return last_bytes[chosen].tolist()


def write_wet(pages: Sequence[bytes], folder: Path, files: int) -> Path:
    return _write_crawl(pages, folder, files, ".warc.wet.gz", "conversion", "text/plain")


def write_warc(html: Sequence[bytes], folder: Path, files: int) -> Path:
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n"
    kind = "application/http; msgtype=response"
    return _write_crawl(html, folder, files, ".warc.gz", "response", kind, head)


def _write_crawl(
    pages: Sequence[bytes],
    folder: Path,
    files: int,
    suffix: str,
    warc_type: str,
    content_type: str,
    head: bytes = b"",
) -> Path:
    """As Common Crawl writes them, with a gzip member for each record."""

    def record(number: int) -> bytes:
        body = head + pages[number]
        lines = [
            "WARC/1.0",
            f"WARC-Type: {warc_type}",
            f"WARC-Target-URI: https://example.org/{number}",
            "WARC-Date: 2019-01-01T00:00:00Z",
            f"WARC-Record-ID: <{uuid.uuid4().urn}>",
            f"WARC-Refers-To: <{uuid.uuid4().urn}>",
            f"WARC-Identified-Payload-Type: {'text/html' if head else content_type}",
            f"Content-Type: {content_type}",
            f"Content-Length: {len(body)}",
        ]
        return igzip.compress("\r\n".join([*lines, "", ""]).encode() + body + b"\r\n\r\n")

    folder.mkdir()
    for first in range(files):
        with (folder / f"{first}{suffix}").open("wb") as file:
            file.writelines(map(record, range(first, len(pages), files)))
    return folder
