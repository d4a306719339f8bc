"""Keeps only the first copy of each text, going by the hashes in the `.docs` files."""

import numpy as np

from prep.core.ragged import Mask
from prep.dataset.checksums import checksum_of
from prep.dataset.index import DOCS
from prep.select import Corpus
from prep.select.same_hash import StoredHashes, link_same_hashes
from prep.select.shuffle import Entries, Part
from prep.tasks.executor import Executor


class ExactDuplicates:
    def key(self) -> tuple[object, ...]:
        return ()

    def select(self, corpus: Corpus, executor: Executor) -> dict[int, list[Part]]:
        files = corpus.files(lambda _, shard: checksum_of(shard, shard.docs))
        return link_same_hashes(corpus, StoredHashes(files, 1, 2, _hashes), executor)

    def reasons(self, in_validation: Mask) -> dict[str, Mask]:
        leaked = ~in_validation[:, 0] & in_validation[:, 1]
        return {"duplicate": ~leaked, "in_validation": leaked}


def _hashes(block: bytes) -> Entries:
    # The first word decides the split, so only the second is spread evenly.
    return np.frombuffer(block, DOCS, len(block) // DOCS.itemsize)["hash"][:, ::-1]
