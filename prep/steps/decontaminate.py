"""Drops documents that share a run of words with a benchmark, as GPT-3 (Brown et al., 2020) did.

A string that is too short for such a run must be found whole.
"""

import logging
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Annotated

import numpy as np
from numpy.typing import NDArray

from prep.core import keys
from prep.core.documents import Documents, FunnelRow
from prep.core.errors import DataError
from prep.core.formats import ARCHIVE_SUFFIXES, suffix_of
from prep.core.ragged import Texts
from prep.core.user_cache import memoized
from prep.readers import field_names
from prep.readers.field_names import FieldPath
from prep.recipe.settings import between
from prep.steps import benchmark_files
from prep.steps.builtin import BuiltinStep, Names
from prep.steps.step_file import StepFile

if TYPE_CHECKING:
    from prep.steps.kernels.ngrams import NgramIndex

log = logging.getLogger(__name__)

_FEWEST_WORDS = 8  # A shorter string is too often met by chance.
MOST_NGRAMS = 100_000_000  # One a word. Every worker holds their index, at 16 bytes each.


@dataclass(frozen=True)
class _Benchmark:
    ngrams: dict[int, NDArray[np.uint64]]  # By their words: the runs, and whole short strings.
    short_starts: NDArray[np.uint64]  # The first _FEWEST_WORDS of each short string.
    items: int
    too_short: int  # Items with no n-gram in any string that is used.
    paths: list[FieldPath]  # Of all its strings, used or not.


@dataclass(frozen=True)
class _Index:
    runs: "NgramIndex"
    short_starts: "NgramIndex"
    short: list["NgramIndex"]  # One for each length.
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
        key = super().key() | {"against": against, "fields": sorted(set(self.fields))}
        # Every build asks for the key, so the answer is remembered.
        was_missed = memoized("benchmarks", [keys.key_of(key).encode()], bool, self._was_missed)
        return keys.corrected(key) if was_missed else key

    def _was_missed(self) -> bool:
        """Whether earlier releases missed items: short ones, or an archive's held-out splits."""
        has_archive = any(suffix_of(name) in ARCHIVE_SUFFIXES for name, _ in self._files)
        return has_archive or any(len(one.short_starts) for one in self._benchmarks())

    def apply(self, documents: Documents) -> Documents:
        # A pair's target is searched too: an answer is as much of a leak as its question.
        by_segment = self._match(documents.segments)
        verdicts = np.maximum.reduceat(by_segment, documents.first_segments)
        return documents.drop_by_rule(verdicts, [f"{self.name}.{name}" for name, _ in self._files])

    def _match(self, texts: Texts) -> NDArray[np.int64]:
        from prep.steps.kernels.ngrams import match

        found = match(texts, self._index.runs)
        if self._index.short:
            # One pass finds the few texts that need a pass for each length.
            suspect = (found == 0) & (match(texts, self._index.short_starts) != 0)
            suspects = texts.select(suspect)
            found[suspect] = np.max([match(suspects, index) for index in self._index.short], axis=0)
        return found

    @property
    def _fewest_words(self) -> int:
        return min(self.ngram, _FEWEST_WORDS)

    def _benchmarks(self) -> list[_Benchmark]:
        benchmarks, room = [], MOST_NGRAMS
        for _, file in self._files:
            benchmarks.append(self._read(file, room))
            room -= sum(map(len, benchmarks[-1].ngrams.values()))
        return benchmarks

    def empty_stage(self) -> FunnelRow:
        return super().empty_stage() | {"benchmarks": self._index.counts}

    @cached_property
    def _index(self) -> _Index:
        """Made by `prepare` and kept in the instance, so that workers need not see the files."""
        from prep.steps.kernels import ngrams

        benchmarks = self._benchmarks()
        self._check(benchmarks)
        counts = {}
        for (name, _), one in zip(self._files, benchmarks, strict=True):
            counts[name] = {"items": one.items, "too_short": one.too_short}
            log.info(
                "%s",
                f"Benchmark {name}: {one.too_short:,} of {one.items:,} items are too short to "
                f"match (under {self._fewest_words} words).",
            )
        *short, runs = (
            ngrams.new_index(n, [one.ngrams[n] for one in benchmarks]) for n in benchmarks[0].ngrams
        )
        starts = ngrams.new_index(_FEWEST_WORDS, [one.short_starts for one in benchmarks])
        return _Index(runs, starts, [index for index in short if len(index.ngrams)], counts)

    def _is_used(self, path: FieldPath) -> bool:
        """Plain text has no fields, so it always is."""
        named = any(benchmark_files.is_within(path, field) for field in self.fields)
        return named or not (self.fields and path)

    def _read(self, file: StepFile, room: int) -> _Benchmark:
        from prep.steps.kernels import ngrams

        fewest, none = self._fewest_words, np.empty(0, np.uint64)
        parts = {n: [none] for n in range(fewest, self.ngram + 1)}
        starts, items, matchable = [none], 0, 0
        paths: dict[FieldPath, None] = {}
        is_used = cache(self._is_used)
        for batch in benchmark_files.read_items(file, self.fields):
            paths |= {path: None for item in batch for path, _ in item}
            used = [[text for path, text in item if is_used(path)] for item in batch]
            texts = Texts.of(text.encode(errors="replace") for item in used for text in item)
            found = ngrams.list_ngrams(texts, fewest)
            words = np.where(found.lengths > 0, found.lengths + fewest - 1, 0)
            for n in parts:
                chosen = texts.select(words.clip(max=self.ngram) == n)
                parts[n].append(ngrams.list_ngrams(chosen, n).values)
            starts.append(found.values[found.offsets[:-1][(words > 0) & (words < self.ngram)]])
            item_numbers = np.arange(len(used)).repeat(list(map(len, used)))
            if (room := room - len(found.values)) < 0:
                raise DataError(
                    f"Step decontaminate: with {file.source.shown}, the benchmarks pass the limit "
                    f"of {MOST_NGRAMS:,} words. Name only their test splits in `against`, or "
                    "only their questions and answers in `fields`."
                )
            items += len(batch)
            matchable += len(np.unique(item_numbers[found.lengths > 0]))
        by_length = {n: np.concatenate(each) for n, each in parts.items()}
        return _Benchmark(by_length, np.concatenate(starts), items, items - matchable, list(paths))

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
            if one.too_short == one.items:
                raise DataError(
                    f"Step decontaminate: none of the {one.items:,} items in {file.source.shown} "
                    f"has {self._fewest_words} words in a row, so nothing could match. Give "
                    "that file a step of its own with a lower `ngram`, or name other `fields`."
                )
