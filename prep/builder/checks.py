"""Refuses a version that should not be published, and warns of one that looks wrong."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prep.builder.result import BuildResult
from prep.builder.unit_stage import UnitStage
from prep.builder.units import Unit
from prep.core.alerts import alerts
from prep.core.errors import DataError
from prep.core.formats import ARCHIVE_SUFFIXES, suffix_of
from prep.core.printable import one_line
from prep.dataset.manifest import Manifest
from prep.dataset.packing.settings import PackSettings
from prep.recipe.loading import Recipe
from prep.select.drop_log import LoggedSource
from prep.sources import Listing
from prep.store import Store
from prep.tasks.cache import Job
from prep.versions.exclusions import REASON

log = logging.getLogger(__name__)

_MANY_UNKNOWN = 0.005
_TINY_DOCUMENT_BYTES = 100


def check_documents(manifest: Manifest) -> None:
    records = manifest.records
    if manifest.splits["train"].documents:
        return
    if records.kept:
        raise DataError(
            f"There are no documents to train on: all {records.kept:,} went to validation. "
            "Use --val-fraction 0, or check that --val differs from the training input."
        )
    counts = [f"{records.read:,} records read"]
    counts += [f"{count:,} {reason}" for reason, count in records.dropped.items() if count]
    if manifest.skipped_files:
        counts.append(f"{len(manifest.skipped_files):,} files skipped as damaged")
    reading = "--text-field" if manifest.format == 1 else "the messages' roles, the chat template"
    raise DataError(
        f"The source gave no documents ({', '.join(counts)}). "
        f"Check the paths, {reading} and [clean]."
    )


def selection_key(
    recipe: Recipe, stage: UnitStage, earlier: Sequence[LoggedSource], current_key: str | None
) -> tuple[str, bool]:
    """The key of all that decides which documents are kept, and whether it is `current_key`."""
    dedup, last = recipe.clean.dedup, stage.cache.known
    key = stage.keys.selecting(dedup, recipe.source.limit, [source.name for source in earlier])
    if current_key:
        return key, key == current_key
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
    if not _mostly_gone(new, current, lambda manifest: manifest.records.kept):
        return
    reason, count = max(new.records.dropped.items(), key=lambda item: item[1])
    kept = (
        f"keeps {new.records.kept:,} documents, where version {current.version} has "
        f"{current.records.kept:,} ({count:,} are dropped as {reason})"
    )
    is_takedown = reason == REASON and count > current.records.dropped.get(REASON, 0)
    if same_recipe and not is_takedown:
        raise DataError(
            f"The same recipe now {kept}, so that version stands. "
            "Check what has changed in the source; if all is well, pass --allow-shrink."
        )
    alerts.warning("The changed recipe %s.", kept)


def _mostly_gone(new: Manifest, current: Manifest, count: Callable[[Manifest], int]) -> bool:
    before, after = (sum(s.text_bytes for s in each.splits.values()) for each in (current, new))
    # The same text cut into fewer, longer records has lost nothing.
    return count(new) < count(current) / 2 and after < 0.9 * before


def warn_of_surprises(
    new: Manifest,
    current: Manifest | None,
    recipe: Recipe,
    units: Sequence[Job[Unit]],
    result: BuildResult,
) -> None:
    _warn_about_ids(new)
    if current and _meaning_of_ids(new) != _meaning_of_ids(current):
        alerts.warning(
            "The tokenizer's ids or markers differ from those of version %s (%s, now %s), so a "
            "model trained on that version does not fit this one.",
            *(current.version, one_line(current.tokenizer.name), one_line(new.tokenizer.name)),
        )
    if not new.splits["val"].documents and (recipe.source.val_fraction != 0 or recipe.source.val):
        log.warning(
            "The validation split is empty, so training will show no validation loss. Raise "
            "--val-fraction or name files with --val; --val-fraction 0 says that you want none."
        )
    if not recipe.source.text_mode:
        _warn_of_tiny_documents(units)
    _warn_of_cut_conversations(result, recipe.pack)


def _warn_of_cut_conversations(result: BuildResult, pack: PackSettings) -> None:
    if count := result.packing.get("too_long"):
        lost = result.packing["lost_tokens"]
        log.warning(
            f"Conversations longer than a row of {pack.seq_len:,} tokens: {count:,} of "
            f"{result.splits['train']['documents']:,}. "
            + ("Their ends are lost. " if lost else "Their ends are learned without their starts. ")
            + f"--set pack.seq_len={result.packing['longest']} keeps them all whole, and "
            "tokenizes nothing again."
        )


def _meaning_of_ids(manifest: Manifest) -> tuple[object, ...]:
    info = manifest.tokenizer
    return info.identity, info.bos_id, info.eos_id, info.appends_eos


def _warn_of_tiny_documents(units: Sequence[Job[Unit]]) -> None:
    """Books with wrapped lines look just like a file with a document on each line."""
    by_line = [j for j in units if all(r.options.text_mode == "line" for r in j.input.ranges)]
    shards = [shard for job in by_line for shard in job.result().all_shards()]
    lines, size = sum(s.documents for s in shards), sum(s.text_bytes for s in shards)
    total = sum(shard.documents for job in units for shard in job.result().all_shards())
    if lines > total / 2 and size < lines * _TINY_DOCUMENT_BYTES:
        log.warning(
            "Each line became a document, of %d bytes on average. If a file is one text, such as "
            "a book, pass --text-mode file (or paragraph); if not, --text-mode line.",
            size / lines,
        )


def _warn_about_ids(manifest: Manifest) -> None:
    if manifest.dtype != "uint16":
        highest = f"{manifest.tokenizer.vocab_size - 1:,}"
        log.info("Ids go up to %s, past 65,535, so the shards are int32, not uint16.", highest)
    unknown = sum(shard.unknown_tokens for shard in manifest.shards())
    share = unknown / sum(split.tokens for split in manifest.splits.values())
    if share > _MANY_UNKNOWN:
        log.warning(
            "%.1f%% of the tokens are the unknown token, so their text is lost. "
            "Choose a tokenizer that covers this corpus, or train one.",
            100 * share,
        )
