"""`prep search`: the documents that hold a string.

Decoding a whole corpus would be slow. So `TokenScan` looks through the ids for the places where
they may spell the string, and only the documents with such a place are decoded, to make sure.
"""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.cpus import usable_cpus
from prep.core.documents import Origin
from prep.core.errors import UsageError
from prep.core.interrupts import thread_pool
from prep.dataset import Dataset, Mix, Split
from prep.dataset.mapping import forget_maps
from prep.dataset.versions import try_listing
from prep.report.passages import hash_of, without_markers
from prep.report.stored import stored_beside
from prep.store import Store
from prep.tokenization import load_codec
from prep.versions.folder import source_folders

log = logging.getLogger(__name__)

_PART_TOKENS = 1 << 20
_SPACING_PROBE = "zqxj,unbelievably . a-b"
_MOST_BYTES = 63  # A state has 64 bits. Of a longer string, only the start is looked for.
_MOST_STEPS = 100  # Tokens that spell nothing could keep a match open for ever.
_OPENS, _CONTINUES, _HOLDS_ALL = 1, 2, 4  # What a token can do for a match.


@dataclass(frozen=True)
class Match:
    split: str
    document: int
    origin: Origin
    hash: str


@dataclass(frozen=True)
class Unpublished:
    """A document that the folder stores, and that the current version lacks."""

    hash: str
    origin: Origin | None  # Unknown if no kept version was made from its unit.
    published: bool = False
    split: None = None
    document: None = None


def search_everything(
    opened: Dataset | Mix, text: str, whole_folder: bool, advance: Callable[[int], object]
) -> Generator[tuple[str | None, Match | Unpublished]]:
    """The version's matches, and then any others in the `whole_folder`, each with its source."""
    named = opened.sources.items() if isinstance(opened, Mix) else [(None, opened)]
    datasets = dict[str | None, Dataset](named)
    seen = set[str]()
    for source, dataset in datasets.items():
        for match in search(dataset, text, advance):
            seen.add(match.hash)
            yield source, match
    if whole_folder:
        stores = {source: dataset.store for source, dataset in datasets.items()}
        if isinstance(opened, Mix) and try_listing(opened.store, "versions"):
            stores.update(source_folders(opened.store).items())  # Some may have left the recipe.
        for source, store in stores.items():
            for other in _unpublished(datasets.get(source, dataset), store, text, seen):
                yield source, other


def search(
    dataset: Dataset, text: str, advance: Callable[[int], object] = lambda tokens: None
) -> Generator[Match]:
    """The matches in order, split by split. `advance` hears of the tokens that were searched."""
    for split, n in _holding(dataset, _Query(dataset, text), advance):
        yield Match(split.name, n, split.origin(n), hash_of(split, n))


def _unpublished(
    searched: Dataset, store: Store, text: str, seen: set[str]
) -> Generator[Unpublished]:
    """The matches in the rest of a folder, one for each hash that is not yet in `seen`."""
    queries: dict[str, _Query] = {}
    for dataset, has_origins in stored_beside(searched, store):
        if (tokenizer := repr(dataset.tokenizer)) not in queries:
            try:
                queries[tokenizer] = _Query(dataset, text)
            except UsageError:  # An earlier tokenizer kept nothing of the text.
                continue
        for split, n in _holding(dataset, queries[tokenizer], lambda tokens: None):
            if (found := hash_of(split, n)) not in seen:
                seen.add(found)
                yield Unpublished(found, split.origin(n) if has_origins else None)


def _holding(
    dataset: Dataset, query: "_Query", advance: Callable[[int], object]
) -> Iterator[tuple[Split, int]]:
    threads, running = usable_cpus(), deque[tuple[_Part, Future[list[int]]]]()

    def oldest() -> list[tuple[Split, int]]:
        part, future = running.popleft()
        documents = future.result()
        advance(part.tokens)
        return [(part.split, n) for n in documents]

    with thread_pool(threads) as pool:
        for part in _parts(dataset):
            running.append((part, pool.submit(query.documents, part)))
            if len(running) > 4 * threads:
                yield from oldest()
        while running:
            yield from oldest()


@dataclass(frozen=True)
class _Part:
    """A run of whole documents in one shard."""

    split: Split
    shard: int
    first: int  # The first document's number in the shard.
    borders: np.ndarray  # Where each sequence starts in the shard, and where the last one ends.

    @property
    def tokens(self) -> int:
        return int(self.borders[-1] - self.borders[0])


def _parts(dataset: Dataset) -> Iterator[_Part]:
    for split in map(dataset.__getitem__, dataset):
        each = split.per_document
        for shard in range(len(split.shards)):
            borders = np.concatenate([[0], np.cumsum(split.shard_index(shard)[0], dtype=np.int64)])
            cuts = borders[::each].searchsorted(np.arange(0, borders[-1], _PART_TOKENS))
            for first, stop in pairwise(sorted({*cuts.tolist(), split.shards[shard].documents})):
                yield _Part(split, shard, first, borders[first * each : stop * each + 1])
            forget_maps()  # Or the whole dataset would count as this process's memory.


class _Query:
    def __init__(self, dataset: Dataset, text: str) -> None:
        if not text:
            raise UsageError("The text to search for is empty.")
        if text.encode(errors="replace").decode() != text:
            raise UsageError("The text to search for is not UTF-8. Check the terminal's encoding.")
        self._tokenizer, self._codec = dataset.tokenizer, load_codec(dataset.tokenizer_path)
        # BERT's ids, for one, do not say whether there were spaces around a comma.
        self._ignores_spaces = self._as_stored(_SPACING_PROBE).strip() != _SPACING_PROBE
        self._forms = {self._comparable(form) for form in self._forms_of(text)} - {""}
        if not self._forms:
            raise UsageError(f"The tokenizer keeps nothing of {text!r}. Search for other text.")
        self._longest = max(len(form.encode()) for form in self._forms)
        # Decoders add and remove spaces by rules of their own, so the scan leaves spaces out.
        spellings = self._codec.spellings(dataset.tokenizer.vocab_size)
        spellings = [spelling.replace(b" ", b"") for spelling in spellings]
        unspaced = {form.replace(" ", "").encode() for form in self._forms}
        self._scans = [TokenScan(form, spellings) for form in unspaced] if all(unspaced) else []

    def documents(self, part: _Part) -> list[int]:
        split, borders = part.split, part.borders
        ids, starts = split.shard_tokens(part.shard)[borders[0] : borders[-1]], borders - borders[0]
        hits = starts[:-1]
        if self._scans:
            hits = np.sort(np.concatenate([scan.starts(ids) for scan in self._scans]))
        first_hits = hits.searchsorted(starts)
        holding = [
            n
            for n in np.flatnonzero(np.diff(first_hits)).tolist()
            if self._is_in(ids[starts[n] : starts[n + 1]], hits[first_hits[n]] - starts[n])
        ]
        first = int(split.first_documents[part.shard]) + part.first
        return sorted({first + n // split.per_document for n in holding})

    def _is_in(self, ids: np.ndarray, first_hit: int) -> bool:
        ids = without_markers(ids, self._tokenizer)
        # The first hit is nearly always a match, which saves decoding what follows it.
        start = self._codec.decode(ids[: first_hit + self._longest]).rstrip("\ufffd")
        return self._is_in_text(start) or self._is_in_text(self._codec.decode(ids))

    def _is_in_text(self, text: str) -> bool:
        text = self._comparable(text)
        return any(form in text for form in self._forms)

    def _forms_of(self, text: str) -> list[str]:
        """The text, and what the tokenizer's normalizer makes of it."""
        # Between words, because many tokenizers trim a text's ends.
        if text in self._as_stored(f"a {text} a"):
            return [text]
        stored = self._as_stored(text).strip()
        if not stored:
            return []
        log.info("The tokenizer stores this text as %r, so that matches too.", stored)
        if self._tokenizer.unk_id in self._codec.encode(text):
            log.warning("The tokenizer cannot spell all of it, so other unknown text matches too.")
        return [text, stored]

    def _as_stored(self, text: str) -> str:
        return self._codec.decode(self._codec.encode(text))

    def _comparable(self, text: str) -> str:
        return text.replace(" ", "") if self._ignores_spaces else text


class TokenScan:
    """Finds where a run of tokens may spell a string, without decoding any.

    This is the shift-and algorithm, taken a token at a time instead of a byte at a time. A state is
    a set of bits: bit k says that the text so far ends with the first k bytes of the string.
    """

    def __init__(self, wanted: bytes, spellings: Sequence[bytes]) -> None:
        """`spellings` holds the bytes of each id. `wanted` must not be empty."""
        wanted = wanted[:_MOST_BYTES]
        self._whole = np.uint64(1 << len(wanted))
        places = [sum(1 << k for k, b in enumerate(wanted) if b == byte) for byte in range(256)]
        effects = [_effect(token, places, len(wanted)) for token in spellings]
        self._effects = np.array(effects, np.uint64).T.copy()
        self._opens, self._keeps = self._effects[:2]
        self._roles = np.zeros(len(spellings), np.uint8)
        self._roles[self._opens != 0] |= _OPENS
        self._roles[self._keeps != 0] |= _CONTINUES
        self._roles[self._opens >= self._whole] |= _HOLDS_ALL

    def starts(self, ids: NDArray[Any]) -> NDArray[np.intp]:
        """The position of the first token of every match, and perhaps of a few others."""
        roles = self._roles.take(ids, mode="clip")
        # Many tokens end in the string's first letter, but few are followed by one that goes on.
        possible = (roles & _HOLDS_ALL) != 0
        possible[:-1] |= ((roles[:-1] & _OPENS) != 0) & ((roles[1:] & _CONTINUES) != 0)
        starts = np.flatnonzero(possible)
        states = self._opens.take(ids[starts], mode="clip")
        found = [starts[states >= self._whole]]
        for step in range(1, _MOST_STEPS):
            if not len(starts):
                break
            tokens = ids.take(starts + step, mode="clip")
            alive = np.flatnonzero((states & self._keeps.take(tokens, mode="clip")) != 0)
            starts, states, tokens = starts[alive], states[alive], tokens[alive]
            _, keeps, closes, lengths = self._effects.take(tokens, axis=1, mode="clip")
            found.append(starts[(states & closes) != 0])
            states = (states & keeps & ~closes) << lengths
        return np.concatenate([*found, starts])


def _effect(token: bytes, places: list[int], length: int) -> tuple[int, int, int, int]:
    """What a token does to a state: the bits it sets, lets through and completes, and its length.

    `places[byte]` has bit k set if that is the string's byte k.
    """
    whole = 1 << length
    opens, moved, closes = 0, whole - 2, 0
    for count, byte in enumerate(token, 1):
        opens = ((opens | 1) & places[byte]) << 1 | opens & whole
        moved = (moved & places[byte]) << 1
        closes |= (moved & whole) >> count
    return opens, moved >> len(token) | closes, closes, min(len(token), _MOST_BYTES)
