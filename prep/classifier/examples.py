"""A bounded sample of good and bad documents, from sources or from a scored dataset."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import xxhash

from prep.builder.sampling import sample_texts
from prep.core.columns import Column
from prep.core.documents import Documents, held_out
from prep.core.errors import DataError, UsageError
from prep.core.printable import did_you_mean
from prep.core.ragged import Mask, Texts
from prep.dataset import Dataset, Mix
from prep.dataset.columns import column_types
from prep.dataset.mapping import forget_maps
from prep.recipe.loading import Recipe
from prep.recipe.mix import MixRecipe
from prep.recipe.settings import MB
from prep.score.task import whole_texts
from prep.sources import BuiltDataset, list_sources
from prep.steps.builtin import excerpts
from prep.versions.takedowns import in_force, refuse_if_held
from prep.versions.version import Version

log = logging.getLogger(__name__)

_LONGEST = 100_000  # Bytes of one document, so that a few books cannot fill the sample.
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Examples:
    """Each text once, in the order of their hashes."""

    texts: Texts
    is_good: Mask

    @classmethod
    def of(cls, good: Iterable[bytes], bad: Iterable[bytes]) -> "Examples":
        goods, bads = set(good), set(bad)
        if both := goods & bads:
            log.info("Left out %s texts that are both good and bad.", f"{len(both):,}")
        texts = sorted(goods ^ bads, key=xxhash.xxh3_128_digest)
        return cls(Texts.of(texts), np.array([text in goods for text in texts], bool))


def from_sources(good: Recipe | MixRecipe, bad: Recipe | MixRecipe, sample_mb: float) -> Examples:
    """Each gives up to half of the sample."""
    return Examples.of(_sample(good, "--good", sample_mb / 2), _sample(bad, "--bad", sample_mb / 2))


def _sample(recipe: Recipe | MixRecipe, flag: str, sample_mb: float) -> list[bytes]:
    if isinstance(recipe, MixRecipe) or recipe.select:
        raise UsageError(
            f"{flag}: which documents a mix or a [select] keeps is known only once it is built. "
            f"Build it, and give the folder of a dataset."
        )
    counts, problems = Counter[str](), list[str]()

    def pick(documents: Documents) -> Iterator[bytes]:
        counts["read"] += documents.records
        for drops in documents.drops:
            counts["bad"] += len(drops.problems)
            problems.extend(drops.problems[: not problems])
        return excerpts(whole_texts(documents), _LONGEST)

    listing = list_sources(recipe.source, exclude=recipe.out)
    with ExitStack() as reading:
        if dataset := listing.dataset:
            reading.callback(dataset.close)
            _refuse_if_taken_down(dataset)
        recipe = recipe.with_source(listing.card_settings)
        texts = list(sample_texts(recipe, listing.splits["train"], sample_mb, 0, pick))
    budget = str(recipe.source.max_bad)
    allowed = Fraction(budget[:-1]) / 100 * counts["read"] if "%" in budget else int(budget)
    if counts["bad"] > allowed:
        raise DataError(
            f"{flag}: {counts['bad']:,} of the {counts['read']:,} records read are bad. The first: "
            f"{problems[0]}. Mend the input, or allow them with --max-bad."
        )
    return texts


def from_column(whole: Dataset | Mix, column: str, at: float, sample_mb: float) -> Examples:
    """Training documents whose value is `at` or more are good. Those with none are left out."""
    _refuse_if_taken_down(whole)
    datasets = list(whole.sources.values()) if isinstance(whole, Mix) else [whole]
    for dataset in datasets:
        types = column_types(dataset.manifest.shards())
        if column not in types:
            hint = did_you_mean(column, types) or f" It has: {', '.join(types)}."
            raise UsageError(f"{dataset.path} has no column {column!r}.{hint}")
        if not types[column].startswith(("int", "float", "bool")):
            raise UsageError(f"--column needs numbers, and {column} holds {types[column]}.")
    shards = [(d["train"], n) for d in datasets for n in range(len(d["train"].shards))]
    size = 0
    for split, shard in shards:
        sizes = split.shard_docs(shard)["text_bytes"].clip(max=_LONGEST)
        size += int(sizes[_is_set(split.shard_column(shard, column))].sum(dtype=np.int64))
    good, bad = list[bytes](), list[bytes]()
    for split, shard in shards:
        values, hashes = split.shard_column(shard, column), split.shard_docs(shard)["hash"]
        # By the hash's second word, since the first chose the split.
        sampled = held_out(hashes[:, 1:], min(sample_mb * MB / max(size, 1), 1))
        is_good = values.values >= at
        for texts, wanted in (good, is_good), (bad, ~is_good):
            rows = np.flatnonzero(sampled & wanted & _is_set(values))
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                documents = split.shard_text(shard, rows[first : first + _ROWS_AT_ONCE])
                texts += excerpts(whole_texts(documents), _LONGEST)
        forget_maps()  # Or all the shards would stay in memory.
    if not (good and bad):
        raise DataError(
            f"{len(good):,} of {len(good) + len(bad):,} documents have {column} >= {at:g}, and "
            f"training needs both kinds. `prep inspect {whole.path}` helps to choose --at."
        )
    return Examples.of(good, bad)


def _refuse_if_taken_down(whole: Dataset | Mix | BuiltDataset) -> None:
    version = Version(whole.store, whole.manifest, whole.manifest.to_bytes())
    refuse_if_held(version, in_force(version), "trained on")


def _is_set(column: Column) -> Mask:
    return np.ones(len(column.values), bool) if column.nulls is None else ~column.nulls
