"""Finds the datasets whose validation documents a model may already have been trained on.

That happens when a run switches data, or starts from another run, and the two versions of a corpus
were split differently: by a greater `val_fraction`, or by an earlier release, which split by the
cleaned text. It also happens when datasets that were built apart are read side by side. The run
goes on, but reports no validation loss for that data.

The new version's validation documents are looked for among each earlier version's training
documents, by their hashes. An earlier release kept no hash of the text as it was read, so where the
same records were cleaned another way, they are known by their file and line.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prep.core.columns import READ_HASH
from prep.core.errors import ShardmillError
from prep.dataset import Dataset
from prep.dataset.files import read_checked
from prep.dataset.index import DOCS
from trainer.run.datasets import DatasetRef
from trainer.run.record import GivenData, Run

# Of the validation text. Unrelated corpora share a few short texts, which barely move a loss.
_MOST_SEEN = 0.01
_SAMPLE_DOCUMENTS = 2_000_000  # Of a larger training split, some shards stand for the rest.
_RECORDS_TO_COMPARE = 10

# `hashes` has a word of the cleaned text's hash, and one of the hash of the text as it was read.
_DOCUMENT = np.dtype([("hashes", np.uint64, 2), ("place", np.uint64), ("bytes", np.int64)])
_Documents = NDArray[Any]


def with_validation_checked(run: Run, before: Run | None) -> Run:
    """`run`, whose weights were trained by `before`, with its `given` and `unvalidated` set."""
    given = _all_given(before) if before else {}
    current = {ref.version for ref in before.datasets} if before else set()
    unvalidated = set(before.unvalidated if before else ())
    for ref in run.datasets:
        # The sources of one mix were kept apart by its build.
        beside = [o for o in run.datasets if not (ref.mix and o.mix == ref.mix)]
        beside = [o for o in beside if o.version != ref.version]
        earlier = given and ref.version not in current and _was_trained_on(ref, given, unvalidated)
        if earlier or _is_trained_on_beside(ref, beside):
            unvalidated.add(ref.version)
    given |= {ref.version: _describe(ref) for ref in run.datasets}
    return replace(run, given=tuple(given.values()), unvalidated=tuple(sorted(unvalidated)))


def _all_given(run: Run) -> dict[str, GivenData]:
    """By version. The stages know where data has moved, and are all that an early run recorded."""
    given = {each.version: each for each in run.given}
    for path, version in sorted(run.versions()):
        given[version] = replace(given.get(version, GivenData(path, version)), path=path)
    return given


def _describe(ref: DatasetRef) -> GivenData:
    manifest = ref.open().manifest
    as_read = any(READ_HASH in (shard.columns or {}) for shard in manifest.shards())
    share = manifest.splits["val"].documents / manifest.records.kept
    return GivenData(ref.path, ref.version, as_read, share)


def _was_trained_on(ref: DatasetRef, given: dict[str, GivenData], unvalidated: set[str]) -> bool:
    new = ref.open()
    if not len(new["val"]):
        return False
    val, some_training = _read(new, "val"), _read(new, "train", [0])
    # If one of the folder's versions was split as read and passed, so was what came before it.
    folder = [old for old in given.values() if old.path == ref.path]
    by_same_text = any(old.split_as_read and old.version not in unvalidated for old in folder)
    by_same_text |= not _describe(ref).split_as_read
    for old in (old for old in given.values() if old.version != ref.version):
        try:
            found = _share_seen(val, some_training, DatasetRef(old.path, old.version).open())
            seen = found > _MOST_SEEN
        except (ShardmillError, OSError):  # It is gone, so only its folder's record is left.
            doubted = old.version in unvalidated or not by_same_text or _holds_out_more(new, old)
            seen = old in folder and doubted
        if seen:
            return True
    return False


def _is_trained_on_beside(ref: DatasetRef, others: Sequence[DatasetRef]) -> bool:
    if not others or not len((new := ref.open())["val"]):
        return False
    val, some_training = _read(new, "val"), _read(new, "train", [0])
    return any(_share_seen(val, some_training, other.open()) > _MOST_SEEN for other in others)


def _holds_out_more(new: Dataset, old: GivenData) -> bool:
    if old.val_share is None:
        return False
    # The same `val_fraction` holds out a little more or less by chance.
    return len(new["val"]) > 1.5 * old.val_share * new.manifest.records.kept + 20


def _share_seen(val: _Documents, some_training: _Documents, old: Dataset) -> float:
    """How much of the text in `val` is in `old`'s training split."""
    split = old["train"]
    shards = range(0, len(split.shards), len(split) // _SAMPLE_DOCUMENTS + 1)
    trained = _read(old, "train", shards)
    if not (len(trained) and len(val)):
        return 0
    seen = np.isin(val["hashes"], trained["hashes"]).any(axis=1)
    # A long document may have its start in training and its end in validation. That end was seen
    # only if it now begins earlier.
    old_val = _read(old, "val")
    if _are_rewritten(np.concatenate([val, some_training]), trained):
        seen |= np.isin(val["place"], np.setdiff1d(trained["place"], old_val["place"]))
    longer_ends, shorter_starts = _longer(val, old_val), _longer(trained, some_training)
    seen |= np.isin(val["place"], np.intersect1d(longer_ends, shorter_starts))
    return float(val["bytes"][seen].sum() / val["bytes"].sum() * len(split) / len(trained))


def _are_rewritten(new: _Documents, old: _Documents) -> bool:
    """Whether the same files and lines hold the same records, mostly with other hashes.

    Another corpus may use the same file names, but its documents' sizes would not follow these.
    """
    new, old = _side_by_side(new, old)
    if len(new) < _RECORDS_TO_COMPARE or (new["hashes"] == old["hashes"]).any(axis=1).mean() > 0.5:
        return False
    if not (np.ptp(new["bytes"]) and np.ptp(old["bytes"])):
        return not np.ptp(new["bytes"] - old["bytes"])
    return bool(np.corrcoef(np.log1p(new["bytes"]), np.log1p(old["bytes"]))[0, 1] > 0.7)


def _longer(these: _Documents, those: _Documents) -> NDArray[np.uint64]:
    """The places at which `these` have the longer document."""
    these, those = _side_by_side(these, those)
    places: NDArray[np.uint64] = these["place"][these["bytes"] > those["bytes"]]
    return places


def _side_by_side(these: _Documents, those: _Documents) -> tuple[_Documents, _Documents]:
    """The documents at the places that both have."""
    _, in_these, in_those = np.intersect1d(these["place"], those["place"], return_indices=True)
    return these[in_these], those[in_those]


def _read(dataset: Dataset, name: str, shards: Sequence[int] | None = None) -> _Documents:
    """The documents in these shards of a split, or in all of them."""
    split, parts = dataset[name], [np.empty(0, _DOCUMENT)]
    for number in range(len(split.shards)) if shards is None else shards:
        shard = split.shards[number]
        docs = np.frombuffer(read_checked(dataset.store, shard, shard.docs), DOCS)
        part = np.empty(len(docs), _DOCUMENT)
        part["hashes"], part["bytes"] = docs["hash"][:, 1:], docs["text_bytes"]
        if column := (shard.columns or {}).get(READ_HASH):
            as_read = np.frombuffer(read_checked(dataset.store, shard, column), "<u8")
            part["hashes"][:, 1] = as_read[1::2]
        starts = [_number_of(path) + line for path, line, _ in split.shard_origins(number)]
        part["place"] = np.array(starts, np.uint64)[docs["file"]] + docs["line"]
        parts.append(part[docs["hash"].any(axis=1)])  # Another writer may leave the hashes at 0.
    return np.concatenate(parts)


def _number_of(path: str) -> int:
    """A hash that leaves room to add a line number."""
    return int.from_bytes(hashlib.sha256(path.encode(errors="surrogatepass")).digest()[:7])
