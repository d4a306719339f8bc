"""Keeps only the first document of each cluster of similar ones, going by their MinHash bands.

Documents that share a band are linked, and a cluster is all that links connect. Each partition
replaces its documents' links with one link each, to the earliest document it can reach. Where that
joins documents of earlier partitions, it sends those a link, and they run again. Links only travel
backwards, so this ends: on real text, after a few rounds.
"""

from dataclasses import dataclass

import numpy as np

from prep.core.ragged import Mask
from prep.dataset.checksums import Checksum
from prep.dataset.manifest import Shard
from prep.recipe.settings import MinHashSettings
from prep.select import Corpus, SourceShards, shuffle
from prep.select.same_hash import StoredHashes, link_same_hashes
from prep.select.shuffle import Entries, Part, Shuffle
from prep.tasks.executor import Executor


@dataclass(frozen=True)
class NearDuplicates:
    settings: MinHashSettings

    def key(self) -> tuple[object, ...]:
        return (self.settings,)

    def select(self, corpus: Corpus, executor: Executor) -> dict[int, list[Part]]:
        stored = StoredHashes(corpus.files(_signatures), self.settings.bands, 1, _band_hashes)
        arrived, settled = link_same_hashes(corpus, stored, executor), dict[int, list[Part]]()
        while arrived:
            jobs = {n: settled.get(n, []) + parts for n, parts in arrived.items()}
            results = executor.results(_contract, corpus.links, list(jobs.values()))
            corpus.links.delete(jobs.values())
            settled |= {n: own for n, (own, _) in zip(jobs, results, strict=True)}
            arrived = corpus.links.by_partition([p for _, sent in results for p in sent], executor)
        return settled

    def reasons(self, in_validation: Mask) -> dict[str, Mask]:
        return {"near_duplicate": np.ones(len(in_validation), bool)}


def _signatures(source: SourceShards, shard: Shard) -> Checksum | None:
    """An earlier source of a mix has none unless it looks for near duplicates too."""
    return Checksum.by_name(source.signatures[shard.docs]) if source.signatures else None


def _band_hashes(block: bytes) -> Entries:
    return np.frombuffer(block, "<u8", len(block) // 8)[:, None]


def _contract(router: Shuffle, parts: list[Part]) -> tuple[list[Part], list[Part]]:
    """One partition's own links, and those for earlier partitions."""
    partition = parts[0].partitions
    own, sent = np.empty((0, 2), np.uint64), []
    for chunk in router.read(parts, shuffle.CHUNK_ENTRIES // 2):
        links = _links_to_earliest(np.concatenate([own, chunk]))
        border = links[:, 0].searchsorted(router.first_keys[partition.start])
        sent += router.write(links[:border])
        own = links[border:]
    return router.write(own, partition), sent


def _links_to_earliest(links: Entries) -> Entries:
    """For each document in order, a link to the earliest that it is connected with, if any."""
    documents, ends = np.unique(links, return_inverse=True)
    later, earlier = ends.reshape(-1, 2).T
    roots = np.arange(len(documents))
    while len(later):  # Union-find, on all the links at once.
        np.minimum.at(roots, later, earlier)
        while (roots != (jumped := roots[roots])).any():
            roots = jumped
        one, other = roots[later], roots[earlier]
        apart = one != other
        later, earlier = np.maximum(one, other)[apart], np.minimum(one, other)[apart]
    moved = roots != np.arange(len(documents))
    return np.column_stack([documents[moved], documents[roots[moved]]])
