"""A bounded, seeded sample of a source's cleaned texts, to train a tokenizer or classifier on."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from prep import readers
from prep.builder.unit_reader import UnitReader
from prep.builder.units import FileRange, Unit
from prep.core.documents import Documents
from prep.core.errors import DamagedFile
from prep.recipe.loading import Recipe
from prep.recipe.settings import MB
from prep.sources import SourceFile
from prep.steps import Curator
from prep.store import open_output
from prep.versions.exclusions import ExclusionRecord
from prep.versions.marks import Hashes, find_in_batch

_PLACES = 256  # The sample is drawn from about this many places in the corpus, or more.

TextsOf = Callable[[Documents], Iterable[bytes]]


def sample_texts(
    recipe: Recipe, files: Sequence[SourceFile], sample_mb: float, seed: int, texts_of: TextsOf
) -> Iterator[bytes]:
    draw = random.Random(seed)
    budget = sample_mb * MB
    chosen: list[SourceFile] = []
    size = 0
    for file in draw.sample(files, len(files)):
        if size >= budget and len(chosen) >= _PLACES:
            break
        chosen.append(file)
        size += file.size
    curator, range_bytes = Curator.of(recipe.clean), max(MB, size // _PLACES)
    record = ExclusionRecord.load(open_output(recipe.top_folder)) or ExclusionRecord()
    excluded = record.with_list(recipe.clean.exclude).marks
    for file in chosen:
        try:
            survey = readers.survey(file, recipe.source, range_bytes)
            for start, end in pairwise(survey.borders):
                # What one range leaves of its share passes to those after it.
                share = budget * (end - start) / max(size, 1)
                size -= end - start
                file_range = FileRange(file, "", survey.options, start, end)
                texts = list(_start_of(file_range, curator, excluded, share, texts_of))
                for text in draw.sample(texts, len(texts)):
                    if share > 0:
                        part = text[: int(budget)].decode(errors="ignore").encode()
                        share, budget = share - len(part), budget - len(part)
                        yield part
        except DamagedFile:
            if not recipe.source.skip_damaged:
                raise


def _start_of(
    file_range: FileRange, curator: Curator, excluded: Hashes, size: float, texts_of: TextsOf
) -> Iterator[bytes]:
    for documents in UnitReader(Unit((file_range,), 0), curator).curated(0) if size > 0 else ():
        if excluded:
            listed, _ = find_in_batch(excluded, curator.annotate(documents), documents.hashes())
            documents = documents.select(~listed)
        yield from (texts := list(texts_of(documents)))
        if (size := size - sum(map(len, texts))) <= 0:
            break
