"""Refuses a version that should not be published, and warns of one that looks wrong."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import msgspec

from prep.builder.token_checks import warn_about_ids
from prep.builder.unit_stage import UnitStage
from prep.builder.units import Unit
from prep.core.errors import DataError
from prep.core.formats import ARCHIVE_SUFFIXES, suffix_of
from prep.core.keys import AS_WRITTEN, key_of
from prep.core.printable import one_line
from prep.dataset.manifest import Manifest
from prep.recipe.loading import Recipe
from prep.recipe.settings import CleanSettings
from prep.sources import Listing
from prep.store import Store
from prep.tasks.cache import Job
from prep.versions.exclusions import REASON

log = logging.getLogger(__name__)

_FOLDERS = re.compile(rb'"(\w+:/)?/[^"]*/')  # Of a path or a URL in JSON. A recipe may move.


def as_earlier_source(name: str, recipe: Recipe) -> str:
    """For a later source's `selection_key`: what this one selects decides what that one keeps."""
    return f"{name} {recipe.select} {recipe.score}" if recipe.select else name


def selection_key(
    recipe: Recipe, stage: UnitStage, earlier: Sequence[str], current_key: str | None
) -> tuple[str, bool]:
    """The key of what the recipe says about which documents to keep, and whether it is as before.

    The files that it names do not count: one that was cut short is no edit to the recipe.
    """
    dedup, last = recipe.clean.dedup, stage.cache.known
    settings = {k: v for k, v in vars(recipe.clean).items() if v != getattr(CleanSettings(), k)}
    settings |= {"exclude": None, "limit": recipe.source.limit}
    if stage.tasks.shard_format.masked:
        settings["template"] = recipe.tokenizer.name, recipe.tokenizer.chat_template
    if recipe.select:  # Without one, no score decides what is kept.
        settings |= {"select": key_of(repr(recipe.select)), "score": recipe.score}
    spelled = msgspec.json.encode(settings, enc_hook=str, order="sorted")
    written, paths = _FOLDERS.subn(b'"', spelled)
    key = stage.keys.as_written(written, dedup or recipe.clean.dedup_paragraphs, earlier)
    if recipe.select or (current_key and current_key.startswith(AS_WRITTEN)):
        return key, key == current_key
    if paths:  # An earlier release's key does not tell an edit from a changed file.
        return key, True
    if current_key:
        return key, current_key == stage.keys.selecting(dedup, recipe.source.limit, earlier)
    # An old folder may not say how its version was built. The last attempt is the best guide.
    same_text = stage.keys.text_topics.items() <= last.settings.items()
    return key, same_text and (last.selection is not None) == bool(dedup)


@dataclass(frozen=True)
class ShrinkGuard:
    """An unmounted disk, or a night of pages that all fail a filter, must not pass for a corpus."""

    current: Manifest | None  # The version not to fall short of. With none, anything passes.
    store: Store

    def check_listing(self, listing: Listing) -> None:
        """A new kind of file in a folder must not push out the ones that are read now."""
        if not (self.current and listing.passed_over):
            return
        gone = {path for path, _ in self._origins()}
        folders = {each for path in gone for each in accumulate(path.split("/"), "{}/{}".format)}
        gone |= {folder for folder in folders if suffix_of(folder) in ARCHIVE_SUFFIXES}
        gone -= {file.path for files in listing.splits.values() for file in files}
        for parts in (path.split("/") for path in listing.passed_over):
            for name in gone.intersection("/".join(parts[start:]) for start in range(len(parts))):
                raise DataError(
                    f"Version {self.current.version} holds {name}, which would now be passed over, "
                    "since other files have joined its folder. Match the files that you mean by "
                    "suffix, or pass --allow-shrink."
                )

    def check_version(self, new: Manifest, units: Sequence[Job[Unit]], same_recipe: bool) -> None:
        if self.current and not self._took_crawls_for_text(units):
            _check_shrinkage(new, self.current, same_recipe)

    def _took_crawls_for_text(self, units: Sequence[Job[Unit]]) -> bool:
        """The first release counted a crawl's headers as text, so its sizes are no guide."""
        ranges = (each for job in units for each in job.input.ranges)
        crawls = {(each.file.path, "line") for each in ranges if each.options.format == "warc"}
        return bool(crawls and crawls & self._origins())

    def _origins(self) -> set[tuple[str, str]]:
        """The current version's source files, each with what its records were counted in."""
        try:
            units = json.loads((self.current and self.store.read(self.current.origins)) or b"[]")
            return {(path, position) for unit in units for path, _, position in unit}
        except ValueError:  # The build mends a damaged origins file.
            return set()


def _check_shrinkage(new: Manifest, current: Manifest, same_recipe: bool) -> None:
    def with_text(manifest: Manifest) -> int:
        dropped = manifest.records.dropped
        return manifest.records.read - dropped.get("empty", 0) - dropped.get("bad", 0)

    if _mostly_gone(new, current, with_text):
        raise DataError(
            f"The source now has {with_text(new):,} records with text, where version "
            f"{current.version} had {with_text(current):,}, so that version stands. "
            "Check that the source is all there; if it is, pass --allow-shrink."
        )
    before, after = _text_bytes(current), _text_bytes(new)
    reason, count = max(new.records.dropped.items(), key=lambda item: item[1])
    if _mostly_gone(new, current, lambda manifest: manifest.records.kept):
        kept = (
            f"keeps {new.records.kept:,} documents, where version {current.version} has "
            f"{current.records.kept:,} ({count:,} are dropped as {reason})"
        )
    elif after < before / 2:
        kept = f"keeps {after:,} bytes of text, where version {current.version} has {before:,}"
    else:
        return
    is_takedown = reason == REASON and count > current.records.dropped.get(REASON, 0)
    if same_recipe and not is_takedown:
        raise DataError(
            f"The same recipe now {kept}, so that version stands. "
            "Check what has changed in the source, and in the files that its steps read; if all "
            "is well, pass --allow-shrink."
        )
    log.warning("The changed recipe %s.", kept)


def _mostly_gone(new: Manifest, current: Manifest, count: Callable[[Manifest], int]) -> bool:
    # The same text cut into fewer, longer records has lost nothing.
    return count(new) < count(current) / 2 and _text_bytes(new) < 0.9 * _text_bytes(current)


def _text_bytes(manifest: Manifest) -> int:
    return sum(split.text_bytes for split in manifest.splits.values())


def warn_of_surprises(
    new: Manifest,
    current: Manifest | None,
    recipe: Recipe,
) -> None:
    warn_about_ids(new)
    if current and _meaning_of_ids(new) != _meaning_of_ids(current):
        log.warning(
            "The tokenizer's ids or markers differ from those of version %s (%s, now %s), so a "
            "model trained on that version does not fit this one.",
            *(current.version, one_line(current.tokenizer.name), one_line(new.tokenizer.name)),
        )
    if not new.splits["val"].documents and (recipe.source.val_fraction != 0 or recipe.source.val):
        log.warning(
            "The validation split is empty, so training will show no validation loss. Raise "
            "--val-fraction or name files with --val; --val-fraction 0 says that you want none."
        )


def _meaning_of_ids(manifest: Manifest) -> tuple[object, ...]:
    info = manifest.tokenizer
    return info.identity, info.bos_id, info.eos_id, info.appends_eos
