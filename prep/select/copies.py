"""The column `copies`: how many documents each kept one stands for, itself included.

It is counted from the tables of decisions. In a mix, a source counts only its own documents, so
that nothing in it depends on the sources after it.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from prep.core.columns import COPIES
from prep.dataset.files import Kind, read_checked
from prep.dataset.manifest import Shard
from prep.select.decisions import read_shard_table
from prep.tasks.cache import Cache

_TYPE = np.dtype("<i4")


def count_copies(shards: Sequence[Shard], tables: Mapping[int, str], cache: Cache) -> list[str]:
    """The column's file for what remains of each shard. `tables` are by the shard's position."""
    firsts = np.cumsum([0, *(shard.documents for shard in shards)]).tolist()
    counts, files = np.ones(firsts[-1], _TYPE), []
    # A copy always points back, so a shard's counts are final once the later shards are done.
    for position, shard in reversed(list(enumerate(shards))):
        own = counts[firsts[position] : firsts[position + 1]]
        if counted := (shard.columns or {}).get(COPIES):  # The source is a deduplicated dataset.
            own += np.frombuffer(read_checked(cache.store, shard, counted), _TYPE, len(own)) - 1
        rows = read_shard_table(cache.store, tables.get(position)).rows
        moves = rows[rows["displaced_by"] >= 0]
        # It can take two steps: an exact copy may point at a near duplicate of a kept document.
        while (moving := own[moves["document"]]).any():
            own[moves["document"]] = 0
            np.add.at(counts, moves["displaced_by"], moving)
        data = np.delete(own, rows["document"]).tobytes()
        name = Kind.COLUMN.named(hashlib.sha256(data).hexdigest(), type=_TYPE.name)
        files.append(cache.ensure(name, data) if data else "")
    return files[::-1]
