"""Stops a build whose tokens do not stand for its text: spelled-out markers, or unknown tokens.

A unit counts its markers as it is built. One from an earlier release has no count, and one that
was built with other special tokens has a stale one, so theirs is taken from their shards.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise

import msgspec
import numpy as np

from prep.builder.unit_task import UnitContext
from prep.core.errors import DataError
from prep.core.printable import one_line
from prep.core.ragged import Texts, gather
from prep.dataset.files import read_checked
from prep.dataset.index import DTYPES, decode_index
from prep.dataset.manifest import Manifest, Shard
from prep.recipe.settings import TokenizerSettings
from prep.steps.markers import written_by
from prep.tasks.cache import Cache, Entries
from prep.tasks.results import MarkerCount, TaskResult
from prep.tokenization import Codec, Tokenizer
from prep.tokenization import definition as definitions
from prep.tokenization.marker_table import MarkerTable, between
from prep.tokenization.tokenizer import DEFINITION

log = logging.getLogger(__name__)

# With this many documents that quote a marker, and more than this share, it is no stray.
_MANY_QUOTING, _QUOTING_SHARE = 20, 0.1
_MANY_UNKNOWN = 0.005
# A larger shard's count is estimated from this many runs of documents, of this many tokens.
_SAMPLE_RUNS, _RUN_TOKENS = 16, 1 << 14
_SAMPLE_BYTES = 250_000


def check_tokens(new: Manifest, units: Sequence[TaskResult], settings: TokenizerSettings) -> None:
    if settings.markers is None:
        _check_quoted_markers(units, new.tokenizer.name)
    if (share := _unknown_share(new)) > settings.max_unknown:
        raise DataError(
            f"{share:.1%} of the tokens are the unknown token of {one_line(new.tokenizer.name)}, "
            "so their text is lost. Choose a tokenizer that covers this corpus, or train one. To "
            f"accept the loss, raise tokenizer.max_unknown, which is {settings.max_unknown:g}."
        )


def check_skipped_text(
    tokenizer: Tokenizer, sample: Iterable[bytes], settings: TokenizerSettings
) -> None:
    """What a tokenizer skips leaves no trace in the shards, so it is counted in a sample."""
    definition = definitions.parse(tokenizer.files[DEFINITION])
    if (unknown := definitions.lend_unknown(definition)) is None:
        return
    codec = Codec("tokenizers", {DEFINITION: definitions.dump(definition)})
    texts = next(gather(sample, _SAMPLE_BYTES, len), [])
    pieces = (piece for text in texts for piece in between(text, tokenizer.markers.find_in(text)))
    ids = [each for piece in pieces for each in codec.encode(piece.decode())]
    if (share := ids.count(unknown) / max(1, len(ids))) > settings.max_unknown:
        raise DataError(
            f"{one_line(tokenizer.info.name)} has no unknown token, and skips what it cannot "
            f"spell: {share:.1%} of the tokens of a sample. Choose a tokenizer that covers this "
            "corpus, or train one. To accept the loss, raise tokenizer.max_unknown, which is "
            f"{settings.max_unknown:g}."
        )


def _check_quoted_markers(units: Sequence[TaskResult], tokenizer: str) -> None:
    documents = sum(shard.documents for unit in units for shard in unit.all_shards())
    counts = [unit.markers for unit in units if unit.markers and unit.markers.as_text]
    quoting = sum(count.as_text for count in counts)
    if quoting >= _MANY_QUOTING and quoting > _QUOTING_SHARE * documents:
        raise DataError(
            f"{quoting:,} of {documents:,} documents spell a special token of "
            f"{one_line(tokenizer)}, such as {one_line(counts[0].example)}. Say what those are:\n"
            "  --set tokenizer.markers=tokens  if they give the text its structure, as in ChatML\n"
            "  --set tokenizer.markers=text    if the documents only quote them"
        )


def warn_about_ids(manifest: Manifest) -> None:
    if manifest.dtype != "uint16":
        highest = f"{manifest.tokenizer.vocab_size - 1:,}"
        log.info("Ids go up to %s, past 65,535, so the shards are int32, not uint16.", highest)
    if (share := _unknown_share(manifest)) > _MANY_UNKNOWN:
        log.warning(
            f"{share:.1%} of the tokens are the unknown token, so their text is lost. "
            "Choose a tokenizer that covers this corpus, or train one."
        )


def _unknown_share(manifest: Manifest) -> float:
    info, shards = manifest.tokenizer, list(manifest.shards())
    # In some vocabularies, one token is both a marker and the unknown one.
    markers = [info.bos_id, info.eos_id if info.appends_eos else None]
    each = 0 if info.unk_id is None else markers.count(info.unk_id) * (1 + manifest.pairs)
    unknown = sum(shard.unknown_tokens - each * shard.documents for shard in shards)
    return unknown / max(1, sum(shard.tokens for shard in shards))


def outdated_by_markers(
    cache: Cache, context: UnitContext, cached: Mapping[str, TaskResult]
) -> Iterator[str]:
    """The keys of the units whose markers may now get other ids. The others get their count."""
    table, decoder = context.tokenizer.markers, _Decoder(context)
    for key, unit in cached.items() if table.ids else ():
        if unit.markers and unit.markers.table == table.digest:
            continue
        if table.all_tokens or (unit.markers and unit.markers.as_tokens):
            yield key
        elif cache.find(key, context.shard_format):
            if (count := decoder.count(unit)) is None:
                yield key
            else:
                cache.add(Entries(products={key: msgspec.structs.replace(unit, markers=count)}))


class _Decoder:
    """Finds the markers that stored shards spell out."""

    def __init__(self, context: UnitContext) -> None:
        self._context, self._tokenizer = context, context.tokenizer

    def count(self, unit: TaskResult) -> MarkerCount | None:
        """None if the recipe may have written one of them, or if a shard is damaged."""
        quoting, example = 0.0, b""
        try:
            for shard in unit.all_shards():
                for texts, weight in self._runs(shard):
                    found = self._spelled.find(texts)
                    markers = [self._markers[text] for each in found.values() for _, text in each]
                    if self._written.intersection(markers):
                        return None
                    each = self._context.shard_format.per_document
                    quoting += weight * len({row // each for row in found})
                    example = example or next(iter(markers), b"")
        except DataError:
            return None
        return MarkerCount(self._tokenizer.markers.digest, 0, round(quoting), example.decode())

    def _runs(self, shard: Shard) -> Iterator[tuple[Texts, float]]:
        """Runs of its sequences as text, each with the documents that one of its own stands for."""
        store, tokenizer, format = self._context.store, self._tokenizer, self._context.shard_format
        lengths, offsets = decode_index(read_checked(store, shard, shard.idx), shard.idx)
        count = min(shard.documents, -(-shard.tokens // _RUN_TOKENS))
        runs = list(pairwise(np.arange(count + 1) * shard.documents // count))
        if not self._written:  # Only a large share of quotes matters, which a sample shows.
            runs = runs[:: -(-count // _SAMPLE_RUNS)]
        weight, dtype = shard.documents / sum(b - a for a, b in runs), DTYPES[format.dtype]
        with store.open(shard.bin) as file:
            for first, stop in np.array(runs) * format.per_document:
                file.seek(int(offsets[first]))
                ends = lengths[first:stop].cumsum()
                ids = np.frombuffer(file.read(int(ends[-1]) * dtype.itemsize), dtype)
                rows = (row[len(tokenizer.prefix) :] for row in np.split(ids, ends[:-1]))
                rows = (row[: len(row) - len(tokenizer.suffix)] for row in rows)
                yield Texts.of(self._codec.decode(row).encode() for row in rows), float(weight)

    @cached_property
    def _written(self) -> set[bytes]:
        steps, table = self._context.curator.steps, self._tokenizer.markers
        return {marker for step in steps for marker in written_by(step, table)}

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self._tokenizer.library, self._tokenizer.files)

    @cached_property
    def _markers(self) -> dict[bytes, bytes]:
        """Each marker, by the text that it comes back as when it was encoded as text."""
        markers = {}
        for marker in self._tokenizer.markers.ids:
            ids = self._codec.encode(marker.decode())
            # One that is lost altogether cannot be told from any other unknown word.
            if set(ids) - {self._tokenizer.info.unk_id} or marker in self._written:
                markers[self._codec.decode(ids).strip().encode() or marker] = marker
        return markers

    @cached_property
    def _spelled(self) -> MarkerTable:
        return MarkerTable(dict.fromkeys(self._markers, 0))
