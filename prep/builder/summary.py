"""What is worth telling the user about a version that has just been built."""

import logging
from dataclasses import asdict

from prep import packing
from prep.builder.result import BuildResult, Status
from prep.dataset.index import decode_index
from prep.dataset.manifest import Manifest
from prep.packing.settings import PackSettings
from prep.storage import Storage

log = logging.getLogger(__name__)

_MANY_UNKNOWN = 0.005
_QUICK_DOCUMENTS = 20_000_000  # Measuring more is left to `prep inspect`.


def summarize(
    manifest: Manifest, pack: PackSettings, status: Status, storage: Storage
) -> BuildResult:
    train, measured = manifest.splits["train"], {}
    if status != "unchanged":
        _remark_on_ids(manifest)
        if pack.mode != "concat" and train.documents <= _QUICK_DOCUMENTS:
            lengths = (decode_index(storage.read(s.idx) or b"", s.idx)[0] for s in train.shards)
            stats = packing.measure(lengths, pack, 1 + manifest.pairs)
            measured = {"mode": pack.mode, **asdict(stats)}
    return BuildResult(
        status=status,
        path=storage.url,
        version=manifest.version,
        units={},
        records=asdict(manifest.records),
        splits={
            name: {
                "documents": split.documents,
                "tokens": split.tokens,
                "shards": len(split.shards),
            }
            for name, split in manifest.splits.items()
        },
        skipped_files=manifest.skipped_files,
        packing=measured,
    )


def _remark_on_ids(manifest: Manifest) -> None:
    if manifest.dtype != "uint16":
        highest = f"{manifest.tokenizer.vocab_size - 1:,}"
        log.info("Ids go up to %s, past 65,535, so the shards are int32, not uint16.", highest)
    unknown = sum(shard.unknown_tokens for shard in manifest.shards())
    share = unknown / sum(split.tokens for split in manifest.splits.values())
    if share > _MANY_UNKNOWN:
        log.warning(
            "%.1f%% of the tokens are the unknown token, so their text is lost. "
            "Choose a tokenizer that covers this corpus, or train one.",
            100 * share,
        )
