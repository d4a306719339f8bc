"""Drops documents that share a run of words with a benchmark, as GPT-3 (Brown et al., 2020) did."""

import logging
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Annotated

import numpy as np
from numpy.typing import NDArray

from prep.core.documents import Documents, FunnelRow
from prep.core.errors import DataError
from prep.core.ragged import Texts
from prep.readers import field_names
from prep.readers.field_names import FieldPath
from prep.recipe.settings import between
from prep.steps import benchmark_files
from prep.steps.builtin import BuiltinStep, Names
from prep.steps.step_file import StepFile

if TYPE_CHECKING:
    from prep.steps.kernels.ngrams import NgramIndex

log = logging.getLogger(__name__)

MOST_NGRAMS = 100_000_000  # One a word. Every worker holds their index, at 16 bytes each.


@dataclass(frozen=True)
class _Benchmark:
    ngrams: NDArray[np.uint64]
    items: int
    too_short: int  # Items with no n-gram in any string that is used.
    paths: list[FieldPath]  # Of all its strings, used or not.


@dataclass(frozen=True)
class _Index:
    ngrams: "NgramIndex"
    counts: dict[str, dict[str, int]]  # As in `FunnelRow`.


@dataclass(frozen=True)
class Decontaminate(BuiltinStep):
    against: Names
    ngram: Annotated[int, between(1, 100)] = 13
    fields: tuple[str, ...] = ()  # Unset: all of them.

    name = "decontaminate"
    training_only = True  # The validation split is often the very thing to keep out of training.
    library = "numba"

    @cached_property
    def _files(self) -> list[tuple[str, StepFile]]:
        return benchmark_files.find(self.against)

    def key(self) -> dict[str, object]:
        against = [(name, file.sha256) for name, file in self._files]
        return super().key() | {"against": against, "fields": sorted(set(self.fields))}

    def apply(self, documents: Documents) -> Documents:
        from prep.steps.kernels import ngrams

        # A pair's target is searched too: an answer is as much of a leak as its question.
        by_segment = ngrams.match(documents.segments, self._index.ngrams)
        verdicts = np.maximum.reduceat(by_segment, documents.first_segments)
        return documents.drop_by_rule(verdicts, [f"{self.name}.{name}" for name, _ in self._files])

    def empty_stage(self) -> FunnelRow:
        return super().empty_stage() | {"benchmarks": self._index.counts}

    @cached_property
    def _index(self) -> _Index:
        """Made by `prepare` and kept in the instance, so that workers need not see the files."""
        from prep.steps.kernels import ngrams

        benchmarks, room = [], MOST_NGRAMS
        for _, file in self._files:
            benchmarks.append(self._read(file, room))
            room -= len(benchmarks[-1].ngrams)
        self._check(benchmarks)
        counts = {}
        for (name, _), one in zip(self._files, benchmarks, strict=True):
            counts[name] = {"items": one.items, "too_short": one.too_short}
            log.info(
                "%s",
                f"Benchmark {name}: {one.too_short:,} of {one.items:,} items are too short to "
                f"match (under {self.ngram} words).",
            )
        return _Index(ngrams.new_index(self.ngram, [one.ngrams for one in benchmarks]), counts)

    def _is_used(self, path: FieldPath) -> bool:
        """Plain text has no fields, so it always is."""
        named = any(benchmark_files.is_within(path, field) for field in self.fields)
        return named or not (self.fields and path)

    def _read(self, file: StepFile, room: int) -> _Benchmark:
        from prep.steps.kernels import ngrams

        parts, items, matchable = [np.empty(0, np.uint64)], 0, 0
        paths: dict[FieldPath, None] = {}
        is_used = cache(self._is_used)
        for batch in benchmark_files.read_items(file, self.fields):
            paths |= {path: None for item in batch for path, _ in item}
            used = [[text for path, text in item if is_used(path)] for item in batch]
            texts = Texts.of(text.encode(errors="replace") for item in used for text in item)
            found = ngrams.list_ngrams(texts, self.ngram)
            item_numbers = np.arange(len(used)).repeat(list(map(len, used)))
            if (room := room - len(found.values)) < 0:
                raise DataError(
                    f"Step decontaminate: with {file.source.shown}, the benchmarks pass the limit "
                    f"of {MOST_NGRAMS:,} words. Name only their test splits in `against`, or "
                    "only their questions and answers in `fields`."
                )
            parts.append(found.values)
            items += len(batch)
            matchable += len(np.unique(item_numbers[found.lengths > 0]))
        return _Benchmark(np.concatenate(parts), items, items - matchable, list(paths))

    def _check(self, benchmarks: list[_Benchmark]) -> None:
        """A mistake here would otherwise look like a clean corpus."""
        for (_, file), one in zip(self._files, benchmarks, strict=True):
            if not one.paths:
                raise DataError(
                    f"Step decontaminate: {file.source.shown} holds no text. Replace the file, or "
                    "leave it out of `against`."
                )
            if not any(map(self._is_used, one.paths)):
                raise DataError(
                    f"Step decontaminate: {file.source.shown} has no text in any of `fields` "
                    f"(found: {field_names.listed(one.paths)}). Add the right one, or remove "
                    "`fields` to use them all."
                )
        paths = {path: None for one in benchmarks for path in one.paths if path}
        for field in self.fields if paths else ():
            if not any(benchmark_files.is_within(path, field) for path in paths):
                raise DataError(
                    f"Step decontaminate: no benchmark has text in the field {field!r} (found: "
                    f"{field_names.listed(paths)}). Correct `fields`."
                )
        for (_, file), one in zip(self._files, benchmarks, strict=True):
            if not len(one.ngrams):
                raise DataError(
                    f"Step decontaminate: none of the {one.items:,} items in {file.source.shown} "
                    f"has {self.ngram} words in a row, so nothing could match. Give that file a "
                    "step of its own with a lower `ngram`, or name other `fields`."
                )
