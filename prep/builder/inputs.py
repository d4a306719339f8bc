"""What a build reads, whatever its kind: files, a built dataset, or data in memory."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from prep.core.errors import UsageError
from prep.dataset.columns import lacks_copies
from prep.recipe.loading import InMemory, Recipe
from prep.recipe.mix import MixRecipe, naming_source
from prep.sources import BuiltDataset, Listing, list_built, list_sources
from prep.steps import Curator
from prep.store import Disk, Store
from prep.tokenization.tokenizer import GENERATION
from prep.versions.takedowns import Takedowns
from prep.versions.version import Version


class Input(ExitStack):
    """Files are listed at once, so that a wrong path stops the build before it makes a folder.

    A dataset that is the source stays locked against gc until this is closed.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self._listing = recipe, Listing({})
        if not isinstance(recipe, InMemory):
            self._listing = list_sources(recipe.source, exclude=recipe.top_folder)
            self.recipe = recipe.with_source(self._listing.card_settings)
        if dataset := self._listing.dataset:
            self.callback(dataset.close)
            self.recipe = _with_tokenizer_of([dataset], self.recipe)

    @property
    def columns(self) -> Mapping[str, str]:
        """Those that a built dataset gives, with their types."""
        return self._listing.columns

    @property
    def lacks_copies(self) -> bool:
        """Whether it is a built dataset that has lost duplicates without counting them."""
        dataset = self._listing.dataset
        return bool(dataset and lacks_copies(dataset.manifest.records, self.columns))

    def pass_on_takedowns(self, takedowns: Takedowns) -> bool:
        """True if the source has any that are new to this folder. The caller saves them."""
        return _pass_on([dataset] if (dataset := self._listing.dataset) else [], takedowns)

    @contextmanager
    def listing(self, curator: Curator, locked: Store | None) -> Iterator[Listing]:
        """`locked` is the output, once its lock is held. A dry run has none."""
        if not isinstance(self.recipe, InMemory):
            yield self._listing
            return
        from prep.builder.spool import spooled  # Late, so that no other build waits for it.

        store = locked or Disk(self.enter_context(tempfile.TemporaryDirectory(prefix="shardmill-")))
        with spooled(self.recipe, curator, store) as listing:
            yield listing


class MixInputs(ExitStack):
    """The built datasets among a mix's sources, whose tokenizer and takedowns apply to all."""

    def __init__(self, mix: MixRecipe) -> None:
        super().__init__()
        self._datasets: list[BuiltDataset] = []
        for name, recipe in mix.sources.items():
            with naming_source(name):
                listing = list_built(recipe.source, mix.out)
            if listing and listing.dataset:
                self._datasets.append(listing.dataset)
                self.callback(listing.dataset.close)
        sources = {n: _with_tokenizer_of(self._datasets, each) for n, each in mix.sources.items()}
        self.recipe = replace(mix, sources=sources)

    def pass_on_takedowns(self, takedowns: Takedowns) -> bool:
        return _pass_on(self._datasets, takedowns)


def _pass_on(datasets: Sequence[BuiltDataset], takedowns: Takedowns) -> bool:
    before = takedowns.record
    for each in datasets:
        takedowns.inherit(Version(each.store, each.manifest, each.manifest.to_bytes()))
    return takedowns.record != before


def _with_tokenizer_of(datasets: Sequence[BuiltDataset], recipe: Recipe) -> Recipe:
    """Unless the recipe chooses one."""
    settings = recipe.tokenizer
    if not datasets or settings.name or settings.train or settings.revision:
        return recipe
    from prep.sources import built

    first, info = datasets[0], datasets[0].manifest.tokenizer
    for other in datasets:
        if replace(other.manifest.tokenizer, name=info.name) != info:
            raise UsageError(
                f"{first.store.url} and {other.store.url} have different tokenizers or markers, "
                "and a mix has one. Choose it with tokenizer.name (--tokenizer)."
            )
    with built.explaining_failures(first.store, first.manifest.version):
        files = {name: built.tokenizer_file(first.store, info, name) for name in info.files}
    settings = replace(
        settings,
        name=info.name,
        eos=settings.eos if recipe.sets_eos else info.appends_eos,
        bos=info.bos_id is not None if settings.bos is None else settings.bos,
        chat_template=settings.chat_template or GENERATION in files,
    )
    return replace(recipe, tokenizer=settings, carried_tokenizer=files)
