# FORWARD: use prep.versions.publishing.publishing and prep.versions.takedowns
"""A build's part in `clean.exclude`: which units still stand, and what the user must hear.

The list is no part of a unit's key, or one more hash would have everything tokenized again. A
cached unit stands if all that it left out is still listed, and nothing that it kept is.
"""

import contextlib
import logging
import os
import shlex
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from prep.builder.units import Unit
from prep.core.alerts import alerts
from prep.core.printable import one_line, some_of
from prep.dataset.manifest import Manifest
from prep.store import Mismatch, Store
from prep.tasks.cache import Cache
from prep.tasks.cached_task import Job
from prep.versions.exclusions import ExclusionRecord, Hashes, find_listed
from prep.versions.folder import HOLD
from prep.versions.takedowns import _displaced

log = logging.getLogger(__name__)

DISPLACED = "displaced.txt"
_NAMED = 20  # In one message.


def forget_outdated(cache: Cache, listed: Hashes, keys: Iterable[str | None]) -> set[str]:
    """Drop those of these cached units that the list outdates, and give their keys."""
    products = cache.known.products
    unchecked = {
        key: products[key]
        for key in keys
        if key in products and products[key].exclusions_digest != listed.digest
    }
    files = {key: [shard.docs for shard in made.all_shards()] for key, made in unchecked.items()}
    holding = find_listed(cache.store, listed, (name for each in files.values() for name in each))
    outdated = set()
    for key, product in unchecked.items():
        if Hashes.of(product.excluded) - listed or any(name in holding for name in files[key]):
            outdated.add(key)
            del products[key]
        else:
            products[key] = replace(product, exclusions_digest=listed.digest)
    return outdated


def record_exclusions(
    store: Store, listed: Hashes, path: str | None, warn: bool = True
) -> ExclusionRecord | None:
    """A build does this first, so that a rollback is refused even if the build then fails."""
    before = ExclusionRecord.load_for_writing(store)
    if before is None and path is None:
        return None
    record = replace(before or ExclusionRecord(), path=os.fsencode(path) if path else None)
    if warn and (lifted := record.listed - listed):
        alerts.warning(
            "%s no longer excluded, so any document with one comes back: %s. "
            "If that is a mistake, check clean.exclude and its file.",
            *_described(lifted, "is", "are"),
        )
    if record.listed != listed or not record.clean_version:
        record = replace(record, listed=listed, clean_version=None)
    if record != before:
        record.save(store)
    return record


def report(
    store: Store,
    record: ExclusionRecord,
    units: Sequence[Job[Unit]],
    new: Manifest,
    current: Manifest | None,
    in_mix: bool,
) -> None:
    """Call this before publishing. After that, a crash would lose the warnings for good."""
    if in_mix:  # Which reports for all its sources.
        current = None
    unmatched = Hashes() if in_mix else warn_of_unmatched(record, units)
    if current and current.version not in (new.version, record.clean_version):
        clean = {shard.docs for job in units for shard in job.result().all_shards()}
        suspect = set(docs_files_of(current)) - clean - set(docs_files_of(new))
        if find_listed(store, record.listed, suspect):
            say_what_is_left_to_do(store, current.version)
            with contextlib.suppress(Mismatch):  # Damage in an old version must not stop a build.
                name_displaced(store, [(store, current)], record.listed, clean)
    if (updated := replace(record, unmatched=unmatched, clean_version=new.version)) != record:
        updated.save(store)


def warn_of_unmatched(record: ExclusionRecord, units: Sequence[Job[Unit]]) -> Hashes:
    if any(job.input.limit is not None for job in units):
        return record.unmatched  # The document may well lie past the limit.
    matched = Hashes.of(each for job in units for each in job.result().excluded)
    unmatched = record.listed - matched
    if unmatched:
        # Cron should mail this once, and not every night after a source has dropped the document.
        (alerts if unmatched - record.unmatched else log).warning(
            "%s no document: %s. A hash is of the cleaned text, so an edit to the source or to "
            "[clean] can change it: check with `prep search`.",
            *_described(
                unmatched - record.unmatched or unmatched,
                "in clean.exclude matches",
                "in clean.exclude match",
            ),
        )
    return unmatched


def _described(hashes: Hashes, one: str, many: str) -> tuple[str, str]:
    subject = f"1 hash {one}" if len(hashes) == 1 else f"{len(hashes):,} hashes {many}"
    return subject, some_of(list(hashes), _NAMED)


def say_what_is_left_to_do(store: Store, version: str) -> None:
    folder = one_line(shlex.quote(store.url))
    if store.read(HOLD) is None:
        log.info(
            "To erase the excluded documents from old versions, run: prep gc %s --purge", folder
        )
    else:
        alerts.warning(
            "A rollback holds version %s, so an excluded document is still published. "
            "Run `prep rollback %s --release`, and build again.",
            *(version, folder),
        )


def name_displaced(
    store: Store, sources: Sequence[tuple[Store, Manifest]], listed: Hashes, clean: set[str]
) -> None:
    """`sources` is a dataset's version, or those that a version of a mix names."""
    if lines := list(_displaced(sources, listed)):
        store.put(DISPLACED, "".join(f"{line}\n" for line in lines).encode())
        alerts.warning(
            "The excluded documents had displaced %s near duplicate%s, and one takes the place of "
            "each unless it is excluded too:\n%s\nThey are all listed in %s.",
            *(f"{len(lines):,}", "s" * (len(lines) > 1), "\n".join(lines[:_NAMED])),
            one_line(f"{store.url}/{DISPLACED}"),
        )


def docs_files_of(manifest: Manifest) -> list[str]:
    return [shard.docs for shard in manifest.shards()]
