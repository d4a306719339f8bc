"""A build's tokenizer, which the recipe may ask to train on a bounded, seeded sample first."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from prep import readers, tokenization
from prep.builder.token_checks import check_skipped_text
from prep.builder.tokenizer_pin import pinned
from prep.builder.unit_reader import UnitReader
from prep.builder.units import FileRange, Unit
from prep.core.errors import DamagedFile, DataError
from prep.core.files import write_atomically
from prep.recipe.loading import Recipe
from prep.recipe.mix import MixRecipe, naming_source
from prep.recipe.settings import MB, TokenizerSettings, TrainTokenizerSettings
from prep.sources import Listing, SourceFile, list_sources
from prep.steps import Curator
from prep.store import open_output, translate_os_errors
from prep.versions.exclusions import ExclusionRecord
from prep.versions.marks import Hashes, find_in_batch

log = logging.getLogger(__name__)

_PLACES = 256  # The sample is drawn from about this many places in the corpus, or more.


def model_path(recipe: Recipe) -> Path | None:
    """Where the recipe's trained tokenizer is kept, if it asks for one."""
    train = recipe.tokenizer.train
    return Path(train.save or f"{recipe.out}/tokenizer.model") if train else None


def load_tokenizer(recipe: Recipe, listing: Listing) -> tokenization.Tokenizer:
    if (path := model_path(recipe)) and not path.exists():
        train_tokenizer(recipe, listing, path)
    tokenizer = _resolve(recipe)
    # Only when the dataset first gets it, so that a scheduled build does not say so every night.
    if tokenizer.warnings and not open_output(recipe.out).sizes(tokenizer.info.path):
        for warning in tokenizer.warnings:
            log.warning("%s", warning)
    # One that gives every text back skips nothing, and a source's own has passed this check.
    if tokenizer.warnings and not recipe.carried_tokenizer:
        sampling = TrainTokenizerSettings(tokenizer.info.vocab_size, sample_mb=4)
        sample = _sample(recipe, sampling, listing.splits["train"])
        check_skipped_text(tokenizer, sample, recipe.tokenizer)
    return tokenizer


def tokenizer_for_dry_run(recipe: Recipe) -> tokenization.Tokenizer:
    if (path := model_path(recipe)) and not path.exists():
        # A tokenizer that is yet to be trained has no cached units, and nor has this stand-in.
        recipe = replace(recipe, tokenizer=TokenizerSettings("bytes", bos="<untrained>"))
    return _resolve(recipe)


def _resolve(recipe: Recipe) -> tokenization.Tokenizer:
    """Once it is trained, a tokenizer is a file like any other."""
    path = model_path(recipe)
    settings = replace(recipe.tokenizer, name=str(path), train=None) if path else recipe.tokenizer
    chats = recipe.source.holds_chats
    return pinned(recipe, partial(tokenization.resolve, settings, chats, recipe.in_mix))


def train_tokenizer(recipe: Recipe, listing: Listing, path: Path) -> None:
    settings = recipe.tokenizer.train
    assert settings
    _train(_sample(recipe, settings, listing.splits["train"]), settings, path)


def train_on_mix(mix: MixRecipe, path: Path) -> None:
    """Each source gives its weight's share of the sample."""
    settings = mix.first.tokenizer.train
    assert settings

    def sample() -> Iterator[bytes]:
        for name, recipe in mix.sources.items():
            share = mix.weights[name] / sum(mix.weights.values())
            with naming_source(name):
                listing = list_sources(recipe.source, exclude=mix.out)
                own = replace(settings, sample_mb=settings.sample_mb * share)
                recipe = recipe.with_source(listing.card_settings)
                yield from _sample(recipe, own, listing.splits["train"])

    _train(sample(), settings, path)


def _train(sample: Iterator[bytes], settings: TrainTokenizerSettings, path: Path) -> None:
    log.info("Training a tokenizer of %s ids, to keep at %s", f"{settings.vocab_size:,}", path)
    if not (texts := list(sample)):
        raise DataError("The source gave no documents to train a tokenizer on.")
    model = tokenization.train_sentencepiece(texts, settings)
    with translate_os_errors(str(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, model)


def _sample(
    recipe: Recipe, settings: TrainTokenizerSettings, files: Sequence[SourceFile]
) -> Iterator[bytes]:
    draw = random.Random(settings.seed)
    budget = settings.sample_mb * MB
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
                texts = list(_start_of(file_range, curator, excluded, share))
                for text in draw.sample(texts, len(texts)):
                    if share > 0:
                        part = text[: int(budget)].decode(errors="ignore").encode()
                        share, budget = share - len(part), budget - len(part)
                        yield part
        except DamagedFile:
            if not recipe.source.skip_damaged:
                raise


def _start_of(
    file_range: FileRange, curator: Curator, excluded: Hashes, size: float
) -> Iterator[bytes]:
    for documents in UnitReader(Unit((file_range,), 0), curator).curated(0) if size > 0 else ():
        if excluded:
            listed, _ = find_in_batch(excluded, curator.annotate(documents), documents.hashes())
            documents = documents.select(~listed)
        segments = list(documents.segments)  # The inputs of pairs go before their targets.
        yield from segments if len(segments) == len(documents) else segments[::2] + segments[1::2]
        if (size := size - len(documents.segments.values)) <= 0:
            break
