"""Drops the training documents that have the same text as a validation document.

Documents are linked to the first with their hash, as in duplicates.py, but all the validation
documents go first, and only a link from training to validation counts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from prep.core import keys
from prep.select.decisions import NOT_DISPLACED, Decisions
from prep.select.duplicates import IN_VALIDATION, link_same_texts, read_links
from prep.select.selector import Corpus, Partition
from prep.select.shuffle import Part
from prep.tasks.executor import Executor
from prep.tasks.results import SourceShards

_LATER = 2**62  # The documents of later sources are outside the corpus, and numbered from here.


@dataclass(frozen=True)
class ValidationCopies:
    later: Sequence[SourceShards]  # The later sources of a mix whose validation documents count.
    after_dedup: bool

    def key(self) -> tuple[object, ...]:
        shards = [shard for source in self.later for shard in source.shards[: source.val_shards]]
        return (keys.validation_copies(shards, self.after_dedup),)

    def search(self, corpus: Corpus, executor: Executor) -> dict[int, list[Part]]:
        files, held_out = corpus.files(lambda shard: shard.docs), []
        for source in *corpus.earlier, corpus.own:
            its, files = files[: len(source.shards)], files[len(source.shards) :]
            held_out += its[: source.val_shards]
        for source in self.later:
            val = Corpus(source).files(lambda shard: shard.docs)[: source.val_shards]
            held_out += (file._replace(first_document=_LATER) for file in val)
        return link_same_texts(corpus, held_out + its[corpus.own.val_shards :], executor)

    def decide(self, partition: Partition, found: list[Part]) -> Iterator[Decisions]:
        for copies, firsts in read_links(partition, found):
            in_training = (copies < _LATER) & ~partition.in_validation(copies)
            leaked = in_training & (partition.in_validation(firsts) | (firsts >= _LATER))
            kept = np.where(firsts < _LATER, firsts, NOT_DISPLACED)
            yield Decisions(IN_VALIDATION, copies[leaked], kept[leaked])
