"""A build's tokenizer, which the recipe may ask to train on a bounded, seeded sample first."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from prep import tokenization
from prep.builder.sampling import sample_texts
from prep.builder.token_checks import check_skipped_text
from prep.builder.tokenizer_pin import pinned
from prep.core.documents import Documents
from prep.core.errors import DataError
from prep.core.files import write_atomically
from prep.recipe.loading import Recipe
from prep.recipe.mix import MixRecipe, naming_source
from prep.recipe.settings import TokenizerSettings, TrainTokenizerSettings
from prep.sources import Listing, SourceFile, list_sources
from prep.store import open_output, translate_os_errors

log = logging.getLogger(__name__)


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
    return sample_texts(recipe, files, settings.sample_mb, settings.seed, _segments)


def _segments(documents: Documents) -> list[bytes]:
    segments = list(documents.segments)  # The inputs of pairs go before their targets.
    return segments if len(segments) == len(documents) else segments[::2] + segments[1::2]
