"""Adds up the units, and refuses a build whose numbers should not be published."""

import contextlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from prep.builder.units import Unit
from prep.cache import Product
from prep.dataset.manifest import SPLITS, Manifest, RecordCounts, Shard
from prep.errors import DataError
from prep.sources import Listing
from prep.storage import Storage

log = logging.getLogger(__name__)

REJECTS = "rejects.jsonl"
_EXAMPLES = 5

Finished = Sequence[tuple[Unit, Product]]


@dataclass(frozen=True)
class Reject:
    file: str
    kind: str
    number: int
    reason: str

    def __str__(self) -> str:
        return f"{self.file}, {self.kind} {self.number}: {self.reason}"


def shards_by_split(finished: Finished) -> dict[str, list[Shard]]:
    return {
        split: [
            replace(shard, unit=number)
            for number, (_, product) in enumerate(finished)
            for shard in product.shards[split]
        ]
        for split in SPLITS
    }


def origins(finished: Finished) -> list[list[tuple[str, int, str]]]:
    """For each piece of each unit: its file's path, its true first line, and what lines are."""
    units, line = [], 1
    for unit, product in finished:
        pieces: list[tuple[str, int, str]] = []
        for piece, lines in zip(unit.pieces, product.lines, strict=True):
            line = line if piece.start else 1
            pieces.append((piece.file.path, line, piece.layout.kind))
            line += lines
        units.append(pieces)
    return units


def count_records(
    finished: Finished, splits: dict[str, list[Shard]], duplicates: dict[str, int]
) -> RecordCounts:
    dropped = Counter({"empty": 0} | duplicates)
    for _, product in finished:
        dropped.update(product.dropped)
    read = sum(product.read for _, product in finished)
    kept = sum(shard.documents for shards in splits.values() for shard in shards)
    if read != kept + dropped.total():
        raise AssertionError(f"read {read} records, but kept {kept} and dropped {dict(dropped)}")
    repaired = sum(product.repaired for _, product in finished)
    return RecordCounts(read, kept, dict(sorted(dropped.items())), repaired)


def check_bad_records(finished: Finished, max_bad: int | str, storage: Storage) -> None:
    """Log every bad record, and raise if they are over the budget."""
    bad = sum(product.dropped.get("bad", 0) for _, product in finished)
    if not bad:
        storage.delete([REJECTS])
        return
    examples: list[Reject] = []
    with storage.writing(REJECTS) as file:
        for reject in _rejects(finished, storage):
            entry = {"file": reject.file, reject.kind: reject.number, "reason": reject.reason}
            file.write(json.dumps(entry).encode() + b"\n")
            examples += [reject][: _EXAMPLES - len(examples)]
    read = sum(product.read for _, product in finished)
    budget = str(max_bad)
    allowed = Fraction(budget[:-1]) / 100 * read if budget.endswith("%") else int(budget)
    found = f"{bad:,} of {read:,} records {'is' if bad == 1 else 'are'} bad"
    listed = "".join(f"\n  {reject}" for reject in examples)
    listed += f"\nThe full list is in {storage.url}/{REJECTS}."
    if bad > allowed:
        raise DataError(
            f"{found}, so nothing was published:{listed}\n"
            f"Mend the input, or drop what is bad with --max-bad {bad} (it is now {budget}). "
            "That rerun tokenizes nothing again."
        )
    log.warning("%s, within --max-bad %s:%s", found, budget, listed)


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
    raise DataError(
        f"The source gave no documents ({', '.join(counts)}). "
        "Check the paths, --text-field and [clean]."
    )


def check_shrinkage(new: Manifest, current: Manifest) -> None:
    """An unmounted disk must not pass for a smaller corpus."""

    def with_text(manifest: Manifest) -> int:
        dropped = manifest.records.dropped
        return manifest.records.read - dropped.get("empty", 0) - dropped.get("bad", 0)

    def text_bytes(manifest: Manifest) -> int:
        return sum(split.text_bytes for split in manifest.splits.values())

    # The same text cut into fewer, longer records has lost nothing.
    if with_text(new) < with_text(current) / 2 and text_bytes(new) < 0.9 * text_bytes(current):
        raise DataError(
            f"The source now has {with_text(new):,} records with text, where version "
            f"{current.version} had {with_text(current):,}, so that version stands. "
            "Check that the source is all there; if it is, pass --allow-shrink."
        )


def check_passed_over(listing: Listing, current: Manifest, storage: Storage) -> None:
    """A new kind of file in a folder must not push out the ones that are read now."""
    origins = storage.read(current.origins) if listing.passed_over else None
    gone: set[str] = set()
    with contextlib.suppress(ValueError):  # The build mends a damaged origins file.
        gone = {path for unit in json.loads(origins or b"[]") for path, _, _ in unit}
    gone -= {file.path for files in listing.splits.values() for file in files}
    for parts in (path.split("/") for path in listing.passed_over):
        for name in gone.intersection("/".join(parts[start:]) for start in range(len(parts))):
            raise DataError(
                f"Version {current.version} holds {name}, which would now be passed over, since "
                "other files have joined its folder. Match the files that you mean by suffix, "
                "or pass --allow-shrink."
            )


def _rejects(finished: Finished, storage: Storage) -> Iterator[Reject]:
    for (unit, product), pieces in zip(finished, origins(finished), strict=True):
        if product.rejects:
            with storage.open(product.rejects) as file:
                for piece, line, reason in map(json.loads, file):
                    _, first, kind = pieces[piece]
                    yield Reject(unit.pieces[piece].file.shown, kind, first + line, reason)
