"""Rows and their order as the docs describe them, in plain Python that shares no product code."""

import hashlib
import itertools
from fractions import Fraction

from hypothesis import strategies as st

import prep
from tests.support.by_hand import write_dataset

EOS = 256


def numbered(lengths_by_shard):
    """Shards of documents with these lengths. Each ends in EOS, and no other id repeats."""
    ids = itertools.count(EOS + 1)
    return [[[*itertools.islice(ids, n - 1), EOS] for n in shard] for shard in lengths_by_shard]


def corpora(longest=30):
    lengths = st.lists(st.integers(1, longest), min_size=1, max_size=12)
    return st.lists(lengths, min_size=1, max_size=5).map(numbered)


def split_of(folder, shards, **options):
    return prep.open_dataset(write_dataset(folder, shards, **options))["train"]


def as_lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def all_rows(rows):
    """Every row as lists, read in one batch."""
    batch = as_lists(rows.batch(range(len(rows)))) if len(rows) else {}
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def row_of(pieces, seq_len, pad=EOS, ignore=-100):
    """The causal row that holds each (document, start), as far as a row can."""
    ids, targets, positions = [], [], []
    for document, start in pieces:
        piece = document[start : start + seq_len]
        ids += piece
        targets += [*document, ignore][start + 1 : start + 1 + len(piece)]
        positions += range(len(piece))
    room = seq_len - len(ids)
    return {
        "input_ids": ids + [pad] * room,
        "targets": targets + [ignore] * room,
        "attention_mask": [True] * len(ids) + [False] * room,
        "position_ids": positions + [0] * room,
    }


def truncated(document, length):
    return document if len(document) <= length else [*document[: length - 1], document[-1]]


def window_starts(document, seq_len, stride):
    starts = [0]
    while starts[-1] + seq_len < len(document):
        starts.append(starts[-1] + stride)
    return starts


def concat_rows(documents, seq_len, stride=None):
    stream = [id_ for document in documents for id_ in document]
    opens = [place == 0 for document in documents for place in range(len(document))]
    rows = []
    for start in range(0, len(stream) - seq_len, stride or seq_len):
        positions = [0]
        for opening in opens[start + 1 : start + seq_len]:
            positions.append(0 if opening else positions[-1] + 1)
        rows.append(
            {
                "input_ids": stream[start : start + seq_len],
                "targets": stream[start + 1 : start + seq_len + 1],
                "attention_mask": [True] * seq_len,
                "position_ids": positions,
            }
        )
    return rows


def best_fit_decreasing(lengths, seq_len):
    """Each row's (document, start) pieces, by trying every row for every piece."""
    pieces = [
        (min(seq_len, length - start), document, start)
        for document, length in enumerate(lengths)
        for start in range(0, length, seq_len)
    ]
    rows, rooms = [], []
    for size, *piece in sorted(pieces, key=lambda piece: -piece[0]):
        fitting = [(room, row) for row, room in enumerate(rooms) if room >= size]
        _, row = min(fitting, default=(None, len(rows)))
        if not fitting:
            rows.append([])
            rooms.append(seq_len)
        rows[row].append(tuple(piece))
        rooms[row] -= size
    return sorted(map(sorted, rows))


GOLDEN = 0x9E3779B97F4A7C15


def scramble(x):
    x %= 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def epoch_key(epoch, seed, source):
    digest = hashlib.sha256(f"{seed}/{source}".encode()).digest()
    return scramble(int.from_bytes(digest[:8], "little") + epoch)


def permuted(x, size, key):
    bits = max(6, (size - 1).bit_length())
    while True:
        for turn in range(1, 9):
            low_bits = bits // 2 if turn % 2 else bits - bits // 2
            high_bits = bits - low_bits
            high, low = divmod(x, 2**low_bits)
            noise = scramble(low + key + turn * GOLDEN) >> (64 - high_bits)
            x = low << high_bits | high ^ noise
        if x < size:
            return x


def shuffled_row(draw, size, seed, source=0):
    epoch, x = divmod(draw, size)
    return permuted(x, size, epoch_key(epoch, seed, source))


def windowed_epoch(counts, window, key):
    """An epoch's rows, in order. `counts[n]` rows start in shard n."""

    def shuffled(items, kind, number):
        own_key = scramble(key + (4 * number + kind) * GOLDEN)
        return [items[permuted(x, len(items), own_key)] for x in range(len(items))]

    shards = [shard for shard, count in enumerate(counts) if count]
    turns = shuffled(range(window), 0, 0)
    givers = [turns[place % window] for place in range(len(shards))]
    stretches = [[] for _ in range(window)]
    for shard, stretch in zip(shards, sorted(givers), strict=True):
        stretches[stretch].append(shard)
    stretches = [shuffled(stretch, 1, number) for number, stretch in enumerate(stretches)]
    line = [stretches[stretch].pop(0) for stretch in givers]

    half = (window + 1) // 2
    ticks = [half, *[1] * (len(line) - window - 1), half]
    phases = [[] for _ in ticks]
    for place, shard in enumerate(line):
        first = sum(counts[:shard])
        rows = shuffled(range(first, first + counts[shard]), 3, shard)
        own = range(max(0, place - window + 1), min(place + 1, len(ticks)))
        stay, elapsed = sum(ticks[phase] for phase in own), 0
        for phase in own:
            start, elapsed = elapsed, elapsed + ticks[phase]
            phases[phase] += rows[len(rows) * start // stay : len(rows) * elapsed // stay]
    return [row for number, rows in enumerate(phases) for row in shuffled(rows, 2, number)]


def mixed_draws(weights, samples):
    """Each sample's (source, draw), by stepping through every sample from the first."""
    weights = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(weights) for weight in weights]
    counts = [0] * len(shares)
    for sample in range(1, samples + 1):
        behind = [source for source, share in enumerate(shares) if counts[source] < sample * share]
        source = min(behind, key=lambda source: -((counts[source] + 1) // -shares[source]))
        yield source, counts[source]
        counts[source] += 1


def staged_draws(stages, samples):
    """The same for `{first sample: weights}`. Each source's count runs on through the stages."""
    taken = [0] * len(stages[0])
    for start, stop in itertools.pairwise([*stages, samples]):
        active = [source for source, weight in enumerate(stages[start]) if weight]
        for chosen, _ in mixed_draws([stages[start][source] for source in active], stop - start):
            yield active[chosen], taken[active[chosen]]
            taken[active[chosen]] += 1
