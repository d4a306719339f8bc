"""Lets the sources of a mix share one search for duplicates.

What is found for a document depends only on the documents before it. So the search of a late
source has already found everything for the sources before it, and each takes its own part.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from prep.recipe.settings import CleanSettings
from prep.select.selector import Corpus, Selector
from prep.select.shuffle import Part
from prep.tasks.executor import Executor
from prep.tasks.results import SourceShards

Following = Sequence[tuple[SourceShards, CleanSettings]]


class Found(NamedTuple):
    """A search's result. Its scratch files lie in the folder of the corpus's last source."""

    corpus: Corpus
    parts: dict[int, list[Part]]  # By partition. A shorter corpus numbers those in the same way.

    def delete(self) -> None:
        self.corpus.links.delete(self.parts.values())

    def covers(self, corpus: Corpus) -> bool:
        ours, theirs = self.corpus.sources, corpus.sources
        return len(theirs) <= len(ours) and all(a is b for a, b in zip(ours, theirs, strict=False))


@dataclass
class SharedSearches:
    """The searches that a later source may still have a use for."""

    _found: dict[Selector, Found] = field(default_factory=dict)

    def find(
        self, selector: Selector, corpus: Corpus, along: Sequence[SourceShards], executor: Executor
    ) -> Found:
        """`along` are the sources that follow, which a new search takes in too."""
        found = self._found.get(selector)
        if not (found and found.covers(corpus)):
            if found:
                found.delete()
            *earlier, last = *corpus.sources, *along
            whole = Corpus(last, earlier)
            found = self._found[selector] = Found(whole, selector.search(whole, executor))
        return found

    def release(self, source: SourceShards | None = None) -> None:
        """Delete the scratch files in one source's folder, or in all."""
        for selector, found in list(self._found.items()):
            if source is None or source is found.corpus.own:
                self._found.pop(selector).delete()
