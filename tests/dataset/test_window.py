"""The order with a window, on a disk: it belongs to the order, and not to the store."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import prep
from prep.dataset.shuffle import Window
from tests.support.plain_rows import (
    epoch_key,
    numbered,
    split_of,
    staged_draws,
    windowed_epoch,
)
from trainer.data import RowDataset

uneven_counts = st.lists(st.integers(0, 25), min_size=2, max_size=14)


def window_of(counts, size):
    return Window(np.cumsum([0, *counts]), size)


def shard_of(counts, rows):
    return np.repeat(np.arange(len(counts)), counts)[rows]


def rows_in(batches, count):
    return np.hstack([batches.samples(number) for number in range(count)])


def one_row_each(folder, counts):
    return split_of(folder, numbered([[4] * count for count in counts])).rows(mode="document")


@pytest.mark.slow
@given(uneven_counts, st.integers(1, 8), st.integers(-2, 2**65), st.integers(0, 2**40), st.data())
@settings(max_examples=60)
def test_any_run_of_draws_is_the_documented_one(counts, size, seed, epoch, data):
    assume(size < np.count_nonzero(counts))
    total = sum(counts)
    epochs = [windowed_epoch(counts, size, epoch_key(epoch + n, seed, 3)) for n in range(2)]
    assert sorted(epochs[0]) == list(range(total))
    first = data.draw(st.integers(0, total))
    stop = data.draw(st.integers(first + 1, 2 * total))
    found = window_of(counts, size).rows(epoch * total + first, epoch * total + stop, seed, 3)
    assert found.tolist() == [*epochs[0], *epochs[1]][first:stop]


def test_the_order_is_pinned():
    first = [5, 4, 6, 3, 8, 7, 1, 9, 11, 2, 12, 10, 13, 0]
    second = [10, 13, 3, 12, 5, 11, 9, 4, 7, 6, 1, 2, 0, 8]
    assert window_of([3, 0, 4, 2, 5], 2).rows(0, 28, 0, 0).tolist() == [*first, *second]
    large = window_of([50_000 + shard for shard in range(1000)], 32)
    assert large.rows(0, 4, 1337, 0).tolist() == [36007880, 31368569, 23785667, 38657862]
    assert large.rows(10**12, 10**12 + 3, 1337, 2).tolist() == [8102493, 37674041, 20681071]


@pytest.mark.slow
@given(uneven_counts, st.integers(1, 8), st.integers(0, 99))
@settings(max_examples=40)
def test_no_more_shards_are_open_than_the_window_holds_and_they_are_foretold(counts, size, seed):
    assume(size < np.count_nonzero(counts))
    window, total = window_of(counts, size), sum(counts)
    shards = shard_of(counts, window.rows(0, total, seed, 0)).tolist()
    for draw in range(total):
        assert len(set(shards[: draw + 1]) & set(shards[draw:])) <= size
        foretold = list(window.shards(draw, total, seed, 0))
        assert set(shards[draw:]) <= set(foretold)
        phase = window.draws_in_phase(draw, seed, 0)
        assert draw in phase
        assert set(shards[phase.start : phase.stop]) <= set(foretold[:size])


def test_every_batch_holds_each_topic_of_a_sorted_corpus_in_about_its_share():
    """Eight topics, each 40 neighbouring shards. With no stretches, a window would miss some."""
    counts = [200] * 320
    topics = shard_of(counts, window_of(counts, 32).rows(0, 64_000, 0, 0)) // 40
    for batch in topics.reshape(-1, 1000):
        # 125 are expected. Chance alone has a deviation of 10.
        assert 70 < np.bincount(batch, minlength=8).min() < np.bincount(batch).max() < 190


@pytest.mark.parametrize(
    "pack",
    [
        {"mode": "concat", "seq_len": 5},
        {"mode": "concat", "seq_len": 40},  # Some shards start no row.
        {"mode": "concat", "seq_len": 6, "stride": 2},
        {"mode": "best_fit", "seq_len": 12},
        {"mode": "document", "seq_len": 8},
        {"mode": "document", "seq_len": 4, "overflow": "window"},
    ],
    ids=str,
)
def test_an_epoch_holds_every_row_of_every_layout_once(tmp_path, pack):
    lengths = np.random.default_rng(0).integers(2, 12, (20, 4)).tolist()
    rows = split_of(tmp_path, numbered(lengths)).rows(**pack)
    _, order = rows_in(prep.Batches(rows, 1, shuffle_window=3), 2 * len(rows))
    first, second = order.reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(len(rows)))
    assert first != second
    assert first != rows_in(prep.Batches(rows, 1), len(rows))[1].tolist()


def test_in_a_mix_with_stages_each_dataset_goes_through_its_own_windows(tmp_path):
    counts = [[5, 3, 6, 2, 4], [4, 4, 7, 1]]
    sources = [one_row_each(tmp_path / str(n), own) for n, own in enumerate(counts)]
    stages = {0: [2, 1], 25: [0, 1], 40: [3, 1]}
    orders = [
        [*itertools.chain(*(windowed_epoch(own, 2, epoch_key(e, 7, n)) for e in range(4)))]
        for n, own in enumerate(counts)
    ]
    expected = [[source, orders[source][draw]] for source, draw in staged_draws(stages, 80)]
    weights = stages.pop(0)
    batches = prep.Batches(sources, 8, weights=weights, stages=stages, seed=7, shuffle_window=2)
    assert rows_in(batches, 10).T.tolist() == expected


def test_the_order_does_not_depend_on_the_batch_size_the_world_or_the_start(tmp_path):
    rows = one_row_each(tmp_path, [7, 9, 4, 8, 6, 9])

    def ids(size, world, start, count):
        ranks = [
            prep.Batches(rows, size, shuffle_window=2, rank=rank, world_size=world).at(start)
            for rank in range(world)
        ]
        return np.vstack([rank[n]["input_ids"] for n in range(count) for rank in ranks]).tolist()

    whole = ids(6, 1, 0, 15)
    assert ids(7, 3, 20, 10) == whole[20:]
    items = RowDataset(rows, shuffle_window=2, length=90)
    assert [items[n]["input_ids"].tolist() for n in range(90)] == whole


@pytest.mark.parametrize("size", [None, 0, 3, 32])
def test_by_default_or_with_room_for_every_shard_the_shuffle_is_global(tmp_path, size):
    rows = one_row_each(tmp_path, [3, 3, 4])
    order = prep.Batches(rows, 10, shuffle_window=size).samples(0)[1]
    assert order.tolist() == [5, 4, 6, 1, 3, 8, 0, 2, 9, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle_window": -1}, "a number of shards"),
        ({"shuffle_window": 0.5}, "a number of shards"),
        ({"shuffle_window": True}, "a number of shards"),
        ({"shuffle_window": 2, "shuffle": False}, "Leave out shuffle_window"),
    ],
)
def test_a_window_that_makes_no_sense_is_refused(tmp_path, options, message):
    with pytest.raises(prep.UsageError, match=message):
        prep.Batches(one_row_each(tmp_path, [3, 3, 4]), 2, **options)
