"""From a source's files to a keyed job for each unit, leaving out the files that are damaged."""

import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from prep import readers
from prep.builder.unit_task import UnitContext
from prep.builder.units import FileRange, Unit, group_files
from prep.core import keys
from prep.core.documents import WHOLE_RECORD
from prep.core.errors import DamagedFile, DataError, TryLater
from prep.core.interrupts import thread_pool
from prep.core.keys import RecipeKeys
from prep.recipe.loading import Recipe
from prep.sources import Listing, SourceFile, is_unchanged
from prep.tasks.cache import Cache, Entries
from prep.tasks.cached_task import Job
from prep.versions.exclusions import REASON

_DEFAULT_VAL_FRACTION = 0.01


def recipe_keys(recipe: Recipe, context: UnitContext) -> RecipeKeys:
    curator = context.curator
    return RecipeKeys.of(
        recipe.source,
        recipe.shard.unit_bytes,
        context.tokenizer.fingerprint,
        context.shard_format,
        curator.key(),
        WHOLE_RECORD in curator.fields or curator.fields,
    )


class SourceChanged(TryLater):
    def __init__(self, file: SourceFile) -> None:
        super().__init__(
            f"{file.shown} changed while it was being read. Build again once it is complete; "
            "writers can use a hidden name until then."
        )
        self.shown = file.shown


class Planner:
    def __init__(self, recipe: Recipe, listing: Listing, keys: RecipeKeys, cache: Cache) -> None:
        self.listing = listing
        self.skipped: dict[SourceFile, str] = {}  # Each damaged file, and what is wrong with it.
        self.notices: dict[str, dict[str, None]] = defaultdict(dict)  # What was detected, where.
        self._source, self._unit_bytes = recipe.source, recipe.shard.unit_bytes
        self._keys, self._cache = keys, cache
        self._nonce = uuid.uuid4().hex
        self._built_before = {product.settings_key for product in cache.known.products.values()}

    def rounds(self, threads: int) -> Iterator[list[Job[Unit]]]:
        """Lists of jobs that can run together. The caller finishes each before it asks again.

        That is one list of all the units, unless there is a limit: then how far a unit is read
        depends on those before it, and a split ends at one that was left without a product.
        """
        splits = sorted(self.listing.splits)
        if self._source.limit is None:
            yield self._jobs([unit for split in splits for unit in self._units(split)], threads)
            return
        for split in splits:
            left = self._source.limit
            for unit in self._units(split):
                yield (jobs := self._jobs([replace(unit, limit=left)], threads))
                if product := jobs[0].product:
                    left -= sum(shard.documents for shard in product.all_shards())
                    left -= product.dropped.get("no_tokens", 0) + product.dropped.get(REASON, 0)
                if left <= 0 or not product:
                    break

    def _jobs(self, units: list[Unit], threads: int) -> list[Job[Unit]]:
        """A unit is hashed here only if a product could match it, or it may still be changing."""
        known, encoding = self._cache.known.digests, self._keys.encoding
        to_hash = [
            unit
            for unit in units
            if not unit.is_hashed(known)
            and (unit.settings_key(encoding) in self._built_before or not unit.settled)
        ]
        with thread_pool(threads) as pool:
            for digests in pool.map(_hash, to_hash):
                known.update(digests)
        names = (each.name for unit in units for each in unit.ranges)
        self._cache.add(Entries(digests={name: known[name] for name in names if name in known}))
        return [Job(unit, unit.key(encoding, known), unit.text_bytes) for unit in units]

    def _units(self, split: str) -> Iterator[Unit]:
        """In source order. Under --limit, a file is opened only when its unit is asked for."""
        files, fraction = self.listing.splits[split], self._source.val_fraction
        if "val" in self.listing.splits:
            fraction = float(split == "val")
        elif fraction is None:
            fraction = _DEFAULT_VAL_FRACTION
        with thread_pool(16) as pool:
            parallel = not self._source.limit and any(file.remote for file in files)
            surveyed = (pool.map if parallel else map)(self._ranges, files)
            for group in group_files(files, self._unit_bytes):
                ranges = [each for _ in group for each in next(surveyed)]
                if len(group) == 1:
                    yield from (Unit((each,), fraction) for each in ranges)
                elif ranges:
                    yield Unit(tuple(ranges), fraction)

    def skip_or_raise(self, file: SourceFile, file_key: str, error: Exception) -> None:
        """Deal with a file that could not be read."""
        if not is_unchanged(file):
            raise SourceChanged(file) from error
        if not isinstance(error, DamagedFile):
            raise error
        if not self._source.skip_damaged:
            needless = "--skip-damaged" in str(error) or self.listing.splits["train"] == [file]
            advice = "" if needless else "\n--skip-damaged builds without it."
            raise DamagedFile(f"{error}{advice}") from error
        self._cache.add(Entries(damaged_sources={file_key: str(error)}))
        self.skipped[file] = str(error)

    def _ranges(self, file: SourceFile) -> list[FileRange]:
        # A file written moments ago can change again with no trace in its signature.
        nonce = None if file.settled else self._nonce
        key = keys.survey(file.path, file.signature, self._keys.detection, nonce)
        known = self._cache.known
        try:
            survey = known.surveys.get(key)
            if not (survey and readers.is_current(survey, self._source)):
                survey = readers.survey(file, self._source, self._unit_bytes)
            self._cache.needed.surveys[key] = known.surveys[key] = survey
            key = keys.surveyed_file(key, survey.options)
            if self._source.skip_damaged and key in known.damaged_sources:
                raise DamagedFile(known.damaged_sources[key])
        except (DataError, FileNotFoundError) as error:
            self.skip_or_raise(file, key, error)
            return []
        for notice in survey.notices:
            self.notices[notice][file.shown] = None
        return [FileRange(file, key, survey.options, *span) for span in pairwise(survey.borders)]


def _hash(unit: Unit) -> dict[str, str]:
    try:
        return {each.name: each.digest() for each in unit.ranges}
    finally:
        for each in unit.ranges:
            if not each.file.remote and not is_unchanged(each.file):
                raise SourceChanged(each.file)
