"""Decides which units there are, and which of them an earlier run has already built."""

import logging
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import msgspec

from prep import readers
from prep.builder.unit_task import UnitContext
from prep.builder.units import Piece, Unit, group_files
from prep.cache import Cache, Entries, Product, key_of
from prep.errors import DamagedFile, DataError, TryLater
from prep.interrupts import thread_pool
from prep.recipe import Recipe
from prep.sources import Listing, SourceFile, is_unchanged

log = logging.getLogger(__name__)

_DEFAULT_VAL_FRACTION = 0.01
_READING = (
    *("text_field", "target_field", "format", "text_mode"),
    *("separator", "delimiter", "encoding", "max_record_mb"),
)


class SourceChanged(TryLater):
    def __init__(self, file: SourceFile) -> None:
        super().__init__(
            f"{file.shown} changed while it was being read. Build again once it is complete; "
            "writers can use a hidden name until then."
        )
        self.shown = file.shown


@dataclass(slots=True)
class Entry:
    """A unit, and what is known of it so far."""

    unit: Unit
    shape: str
    digests: list[str] | None = None
    product: Product | None = None
    reused: bool = False


class Planner:
    def __init__(self, recipe: Recipe, context: UnitContext, cache: Cache) -> None:
        self._source = recipe.source
        self._unit_bytes = recipe.shard.unit_bytes
        self._cache, self._form = cache, context.form
        self._reading = key_of([getattr(self._source, key) for key in _READING], self._unit_bytes)
        self._parts = {
            "the tokenizer": key_of(context.tokenizer.fingerprint, context.form),
            "the cleaning": key_of(context.cleaner.identity()),
        }
        self._settings_key = key_of(self._parts, self._unit_bytes)
        self._parts["the reading settings"] = self._reading
        self._parts["the split"] = key_of(self._source.val_fraction, bool(self._source.val))
        # A function has every column read, and so meets damage that the text alone would not.
        self._looking = key_of(self._reading, context.cleaner.needs_fields)
        self._last = Entries(paths=set(cache.known.paths), settings=dict(cache.known.settings))
        self._shapes = {product.shape for product in cache.known.products.values()}
        self._notices: dict[str, dict[str, None]] = defaultdict(dict)
        self._built: set[str] = set()
        self._nonce = uuid.uuid4().hex
        self.skipped: dict[SourceFile, str] = {}

    def entries(self, listing: Listing, threads: int) -> list[Entry]:
        self.skipped.clear()
        units = [unit for split in sorted(listing.splits) for unit in self._units(listing, split)]
        return self._look_up(units, threads)

    def first(self, listing: Listing, limit: int) -> Iterator[Entry]:
        """The entries for each split's first `limit` documents.

        How far the next one reads depends on the last, so a split ends at one left unbuilt.
        """
        for split in sorted(listing.splits):
            left = limit
            for unit in self._units(listing, split):
                (entry,) = self._look_up([replace(unit, limit=left)], 1)
                yield entry
                if entry.product is None:
                    break
                left -= entry.product.documents + entry.product.dropped.get("no_tokens", 0)
                if left <= 0:
                    break

    def _units(self, listing: Listing, split: str) -> Iterator[Unit]:
        """A split's units, in source order. A trial looks at no more files than it must."""
        files = listing.splits[split]
        fraction = self._source.val_fraction
        if "val" in listing.splits:
            fraction = float(split == "val")
        elif fraction is None:
            fraction = _DEFAULT_VAL_FRACTION
        groups = list(group_files(files, self._unit_bytes))
        with thread_pool(16) as pool:
            parallel = not self._source.limit and any(file.remote for file in files)
            surveyed = (pool.map if parallel else map)(self._pieces, files)
            for group in groups:
                pieces = [piece for _ in group for piece in next(surveyed)]
                if len(group) == 1:
                    yield from (Unit((piece,), fraction) for piece in pieces)
                elif pieces:
                    yield Unit(tuple(pieces), fraction)

    def _look_up(self, units: Sequence[Unit], threads: int) -> list[Entry]:
        """Pair each unit with its cached product, hashing only what could have one."""
        entries = [Entry(unit, unit.shape(self._settings_key)) for unit in units]
        known, unknown = self._cache.known.digests, []
        for entry in entries:
            pieces = entry.unit.pieces
            if not entry.unit.limit and all(piece.name in known for piece in pieces):
                entry.digests = [known[piece.name] for piece in pieces]
            # A file written moments ago can change again with no trace in its signature.
            elif entry.shape in self._shapes or not all(piece.file.settled for piece in pieces):
                unknown.append(entry)
        with thread_pool(threads) as pool:
            for entry, digests in zip(unknown, pool.map(_digests, unknown), strict=True):
                entry.digests = digests
        for entry in entries:
            if entry.digests is not None:
                self._cache.note(Entries(digests=_by_name(entry.unit, entry.digests)))
                key = key_of(entry.shape, entry.digests)
                entry.product = self._cache.find(key, self._form)
                entry.reused = entry.product is not None and key not in self._built
        return entries

    def accept(self, entry: Entry, product: Product, digests: list[str]) -> None:
        """Keep a freshly built unit, unless one of its files changed under it."""
        for piece, before, after in zip(
            entry.unit.pieces, entry.digests or digests, digests, strict=True
        ):
            if before != after or not is_unchanged(piece.file):
                raise SourceChanged(piece.file)
        entry.product = msgspec.structs.replace(product, shape=entry.shape)
        self._shapes.add(entry.shape)
        key = key_of(entry.shape, digests)
        self._built.add(key)
        self._cache.commit(key, entry.product, _by_name(entry.unit, digests))

    def reject(self, file: SourceFile, stamp: str, error: Exception) -> None:
        """Deal with a file that could not be read: skip it if that is allowed, or raise."""
        if not is_unchanged(file):
            raise SourceChanged(file) from error
        if not isinstance(error, DamagedFile):
            raise error
        if not self._source.skip_damaged:
            advice = "" if "--skip-damaged" in str(error) else "\n--skip-damaged builds without it."
            raise DamagedFile(f"{error}{advice}") from error
        self._cache.note(Entries(damaged_sources={stamp: str(error)}))
        self.skipped[file] = str(error)

    def reason(self, entry: Entry) -> str:
        """Why a unit has to be built."""
        last = self._last
        changed = [name for name, key in self._parts.items() if last.settings.get(name) != key]
        if entry.digests and key_of(entry.shape, entry.digests) in self._cache.known.products:
            return "its shards are missing or damaged"
        if last.settings and changed:
            return f"{' and '.join(changed)} changed"
        if any(piece.file.path not in last.paths for piece in entry.unit.pieces):
            return "new file"
        return "content changed"

    def conclude(self, entries: Sequence[Entry]) -> None:
        """Say what was detected, and remember this plan for the next run's reasons."""
        for notice, files in self._notices.items():
            others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
            log.info("%s%s: %s", next(iter(files)), others, notice)
        self._notices.clear()
        paths = {piece.file.path for entry in entries for piece in entry.unit.pieces}
        self._cache.note(Entries(paths=paths, settings=self._parts))

    def _pieces(self, file: SourceFile) -> list[Piece]:
        doubt = None if file.settled else self._nonce
        stamp = key_of(file.path, file.signature, self._looking, doubt)
        known = self._cache.known
        try:
            if self._source.skip_damaged and stamp in known.damaged_sources:
                raise DamagedFile(known.damaged_sources[stamp])
            survey = known.surveys.get(stamp) or readers.survey(
                file, self._source, self._unit_bytes
            )
        except (DataError, FileNotFoundError) as error:
            self.reject(file, stamp, error)
            return []
        self._cache.touched.surveys[stamp] = known.surveys[stamp] = survey
        for notice in survey.notices:
            self._notices[notice][file.shown] = None
        return [Piece(file, stamp, survey.layout, *span) for span in pairwise(survey.borders)]


def _digests(entry: Entry) -> list[str]:
    try:
        return entry.unit.digests()
    finally:
        for piece in entry.unit.pieces:
            if not piece.file.remote and not is_unchanged(piece.file):
                raise SourceChanged(piece.file)


def _by_name(unit: Unit, digests: list[str]) -> dict[str, str]:
    names = [piece.name for piece in unit.pieces]
    return {} if unit.limit else dict(zip(names, digests, strict=True))
