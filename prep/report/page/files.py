"""Each source file's share of a split's tokens."""

import os
from collections import Counter
from dataclasses import dataclass

import numpy as np

from prep.dataset import Split

_MOST_SHARES = 10


@dataclass(frozen=True)
class FileShare:
    name: str
    tokens: int


def shares_by_file(split: Split) -> list[FileShare]:
    """Largest first: files, or the top folders where files are too many, and then the rest."""
    tokens = _tokens_by_file(split)
    if len(tokens) > _MOST_SHARES:
        tokens = _by_folder(tokens)
    shares = [FileShare(*item) for item in tokens.most_common()]
    if len(shares) <= _MOST_SHARES:
        return shares
    shown, rest = shares[: _MOST_SHARES - 1], shares[_MOST_SHARES - 1 :]
    return [*shown, FileShare(f"{len(rest):,} others", sum(share.tokens for share in rest))]


def _tokens_by_file(split: Split) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for number, shard in enumerate(split.shards):
        paths = [path for path, _, _ in split.shard_origins(number)]
        totals = [shard.tokens]
        if len(paths) > 1:
            files = np.repeat(split.shard_docs(number)["file"], split.per_document)
            sums = np.bincount(files, split.shard_index(number)[0], len(paths))
            totals = sums.astype(np.int64).tolist()
        for path, total in zip(paths, totals, strict=True):
            tokens[path] += total
    return +tokens


def _by_folder(files: Counter[str]) -> Counter[str]:
    depth = os.path.commonprefix(list(files)).rfind("/") + 1  # noqa: RUF071
    folders: Counter[str] = Counter()
    for path, tokens in files.items():
        folders[path[: path.find("/", depth) + 1] or path] += tokens
    return folders
