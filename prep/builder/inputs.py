"""What a build reads, whatever its kind: files, or data in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from prep.recipe.loading import InMemory, Recipe
from prep.sources import Listing, list_sources
from prep.steps import Curator
from prep.store import Disk, Store


class Input(ExitStack):
    """Files are listed at once, so that a wrong path stops the build before it makes a folder."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self._listing = recipe, Listing({})
        if not isinstance(recipe, InMemory):
            self._listing = list_sources(recipe.source, exclude=recipe.top_folder)
            self.recipe = recipe.with_source(self._listing.card_settings)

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
