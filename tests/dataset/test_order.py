from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prep import UsageError
from prep.dataset.order import Interleave, Order, Place, chain_stages
from prep.dataset.shuffle import shuffled
from tests.support.plain_rows import mixed_draws, shuffled_row, staged_draws

NEAR_POWERS_OF_TWO = [2**bits + step for bits in range(7, 18) for step in (-1, 0, 1)]

weight_lists = st.lists(st.integers(1, 60) | st.floats(0.5, 60), min_size=1, max_size=8)


@pytest.mark.slow
def test_every_epoch_is_a_bijection_at_every_small_size_and_near_powers_of_two():
    for size in [*range(1, 131), *NEAR_POWERS_OF_TWO]:
        epochs = shuffled(np.arange(2 * size), size, seed=size).reshape(2, size)
        assert (np.sort(epochs) == np.arange(size)).all(), size


@given(st.integers(1, 2**48), st.integers(0, 2**62), st.integers(-5, 2**70), st.integers(0, 9))
def test_the_permutation_is_the_documented_one(size, draw, seed, source):
    assert shuffled(np.array([draw]), size, seed, source) == shuffled_row(draw, size, seed, source)


def test_the_permutation_is_pinned():
    first, second = [5, 4, 6, 1, 3, 8, 0, 2, 9, 7], [4, 3, 2, 0, 5, 8, 7, 9, 1, 6]
    assert shuffled(np.arange(20), 10, seed=0).tolist() == [*first, *second]
    assert shuffled(np.arange(4), 10**6, seed=1, dataset=2).tolist() == [
        776205,
        680058,
        715410,
        434322,
    ]
    assert shuffled(np.array([0, 2**50]), 2**40 + 1, seed=1337).tolist() == [
        1031310251092,
        1097315542199,
    ]


def test_epochs_seeds_and_sources_each_have_an_unrelated_order():
    size = 10_000
    draws = np.arange(size)
    orders = [
        draws,
        shuffled(draws, size, 0),
        shuffled(draws + size, size, 0),
        shuffled(draws, size, 1),
        shuffled(draws, size, 0, dataset=1),
        np.roll(shuffled(draws, size, 0), 1),  # Neighbours are unrelated too.
    ]
    # Chance correlations have a deviation of 0.01.
    assert np.abs(np.corrcoef(orders) - np.eye(len(orders))).max() < 0.04


def test_all_orders_of_a_tiny_dataset_are_equally_likely():
    counts = Counter(map(tuple, shuffled(np.arange(4 * 4800), 4, seed=0).reshape(-1, 4).tolist()))
    assert len(counts) == 24
    # Chi-squared with 23 degrees of freedom passes 49.7 one time in a thousand.
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 49.7


@pytest.mark.slow
@given(weight_lists, st.integers(0, 10**15))
@settings(max_examples=60)
def test_each_source_is_within_a_row_of_its_share_at_every_point(weights, start):
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    sources, draws = Interleave(weights).draws(start, start + 300)
    for sample, source, draw in zip(range(start, 10**16), sources, draws.tolist(), strict=False):
        # A source is furthest behind just before it gives a row, and furthest ahead just after.
        assert sample * shares[source] - draw < 1
        assert draw + 1 - (sample + 1) * shares[source] < 1


@pytest.mark.slow
@given(weight_lists, st.lists(st.integers(0, 590), min_size=8, max_size=8))
@settings(max_examples=40)
def test_jumping_into_a_mix_matches_stepping_from_its_start(weights, starts):
    expected = list(mixed_draws(weights, 600))
    for start in starts:
        found = zip(*Interleave(weights).draws(start, start + 10), strict=True)
        assert list(found) == expected[start : start + 10]


def test_a_mix_with_rare_sources_can_be_entered_at_every_sample():
    weights = [50, 31, 1, 1, 1.3, 0.7, 2, 1.1]
    mix = Interleave(weights)
    found = [tuple(np.ravel(mix.draws(start, start + 1))) for start in range(900)]
    assert found == list(mixed_draws(weights, 900))


@pytest.mark.parametrize("weights", [(5, 3, 2), (0.5, 0.3, 0.2), np.array([50.0, 30.0, 20.0])])
def test_the_mix_is_pinned_whatever_the_scale_of_the_weights(weights):
    for start in 0, 10**12:
        assert Interleave(weights).draws(start, start + 10)[0].tolist() == [
            0,
            1,
            0,
            2,
            0,
            1,
            0,
            1,
            0,
            2,
        ]


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), "2", 1e-9])
def test_weights_that_cannot_be_honoured_are_refused(weight):
    with pytest.raises(UsageError, match="weights are"):
        Interleave([1, weight])


def in_stages(sizes, stages, seed=0):
    places = [Place(seed, number) for number in range(len(sizes))]
    later = {start: weights for start, weights in stages.items() if start}
    return Order(sizes, chain_stages(places, stages[0], later))


stage_weights = st.lists(st.just(0) | st.integers(1, 40), min_size=3, max_size=3).filter(any)


@pytest.mark.slow
@given(
    st.lists(st.integers(1, 90), min_size=3, max_size=3),
    stage_weights,
    st.dictionaries(st.integers(1, 299), stage_weights, max_size=4),
    st.integers(0, 299),
)
@settings(max_examples=60)
def test_stages_match_stepping_through_them_and_repeat_a_row_only_in_a_new_epoch(
    sizes, first, later, start
):
    stages = {0: first} | dict(sorted(later.items()))
    order = in_stages(sizes, stages, seed=7)
    expected = [[n, shuffled_row(draw, sizes[n], 7, n)] for n, draw in staged_draws(stages, 300)]
    assert order.samples(start, 300).T.tolist() == expected[start:]

    sources, rows = order.samples(0, 300)
    for source, size in enumerate(sizes):
        own = rows[sources == source].tolist()
        epochs = [own[first : first + size] for first in range(0, len(own), size)]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)


def test_stages_are_pinned():
    order = in_stages([10, 10**6, 10], {0: [7, 3, 0], 5: [1, 0, 1], 10**12: [0, 1, 2]})
    assert order.samples(0, 9).tolist() == [
        [0, 0, 1, 0, 0, 0, 2, 0, 2],
        [5, 4, 759990, 6, 1, 3, 6, 8, 2],
    ]
    assert order.samples(10**12 - 2, 10**12 + 3).tolist() == [[2, 0, 2, 1, 2], [6, 6, 9, 307449, 4]]
