import random
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prep
from prep.dataset.packing import PackingStats, PackSettings, measure, needs_plan, plan_shard
from tests.support.plain_rows import (
    EOS,
    all_rows,
    as_lists,
    best_fit_decreasing,
    concat_rows,
    corpora,
    numbered,
    row_of,
    split_of,
    truncated,
    window_starts,
)

quick = settings(max_examples=60)
seq_lens = st.integers(1, 20)
dtypes = st.sampled_from(["uint16", "int32"])
pair_shards = st.lists(
    st.lists(st.tuples(st.integers(1, 15), st.integers(1, 15)), min_size=1, max_size=6),
    min_size=1,
    max_size=3,
).map(lambda shards: [numbered(shard) for shard in shards])


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    return lambda shards, **options: split_of(tmp_path_factory.mktemp("data"), shards, **options)


def flat(shards):
    return [document for shard in shards for document in shard]


def measured(rows):
    lengths = (rows.split.shard_index(shard)[0] for shard in range(len(rows.split.shards)))
    return measure(lengths, rows.pack, rows.split.per_document)


def stats_of(rows, lost):
    masks = [held for row in rows for name in row if "mask" in name for held in row[name]]
    return PackingStats(len(rows), masks.count(True), masks.count(False), lost)


@pytest.mark.slow
@quick
@given(shards=corpora(), seq_len=st.integers(1, 70), dtype=dtypes, data=st.data())
def test_concat_rows_are_windows_over_all_shards(make, shards, seq_len, dtype, data):
    stride = data.draw(st.none() | st.integers(1, seq_len))
    rows = make(shards, dtype=dtype).rows(seq_len=seq_len, stride=stride)
    expected = concat_rows(flat(shards), seq_len, stride)
    assert all_rows(rows) == expected

    owners = [number for number, document in enumerate(flat(shards)) for _ in document]
    starts = range(0, len(owners) - seq_len, stride or seq_len)
    assert [rows.documents(row) for row in range(len(rows))] == [
        sorted(set(owners[start : start + seq_len])) for start in starts
    ]
    seen = {token for start in starts for token in range(start, start + seq_len + 1)}
    assert measured(rows) == stats_of(expected, len(owners) - len(seen))


@quick
@given(shards=corpora(), seq_len=seq_lens)
def test_concat_makes_each_token_after_the_first_a_target_once(make, shards, seq_len):
    stream = flat(flat(shards))
    targets = flat(row["targets"] for row in all_rows(make(shards).rows(seq_len=seq_len)))
    assert targets == stream[1 : 1 + len(targets)]
    assert len(stream) - 1 - len(targets) < seq_len


def test_positions_restart_at_documents_and_not_at_the_eos_id(make):
    rows = make([[[1, EOS, 2], [3, 4], [5, 6]]], appends_eos=False).rows(seq_len=6)
    assert rows[0]["position_ids"].tolist() == [0, 1, 2, 0, 1, 0]


@pytest.mark.parametrize("mode", ["concat", "best_fit", "document"])
@pytest.mark.parametrize("seq_len", [255, 256, 257, 65_535, 65_536, 65_537])
def test_positions_count_past_the_narrow_integer_types(make, mode, seq_len):
    rows = make([[[7] * seq_len] * 3]).rows(mode=mode, seq_len=seq_len)
    assert (rows.batch([0, 1])["position_ids"] == np.arange(seq_len)).all()


@pytest.mark.slow
@quick
@given(shards=corpora(), seq_len=seq_lens, dtype=dtypes)
def test_best_fit_matches_trying_every_row(make, shards, seq_len, dtype):
    rows = make(shards, dtype=dtype, pad_id=0).rows(mode="best_fit", seq_len=seq_len)
    expected, owners, first = [], [], 0
    for shard in shards:
        for pieces in best_fit_decreasing(map(len, shard), seq_len):
            expected.append(row_of([(shard[d], start) for d, start in pieces], seq_len, pad=0))
            owners.append([first + document for document, _ in pieces])
        first += len(shard)
    assert all_rows(rows) == expected
    assert [rows.documents(row) for row in range(len(rows))] == owners
    assert measured(rows) == stats_of(expected, 0)


@pytest.mark.slow
@quick
@given(shards=corpora(), seq_len=seq_lens)
def test_best_fit_keeps_every_token_and_cuts_only_what_cannot_fit(make, shards, seq_len):
    rows = make(shards).rows(mode="best_fit", seq_len=seq_len)
    held = [id_ for row in rows for id_ in row["input_ids"][row["attention_mask"]].tolist()]
    assert sorted(held) == sorted(flat(flat(shards)))
    owners = flat(rows.documents(row) for row in range(len(rows)))
    for number, document in enumerate(flat(shards)):
        assert owners.count(number) == -(-len(document) // seq_len)


@pytest.mark.parametrize("longest", [5, 40, 200])
def test_best_fit_places_runs_of_equal_documents_as_it_would_one_by_one(make, longest):
    lengths = random.Random(longest).choices(range(1, longest), k=600)
    rows = make(numbered([lengths]), dtype="int32").rows(mode="best_fit", seq_len=64)
    assert [rows.documents(row) for row in range(len(rows))] == [
        [document for document, _ in pieces] for pieces in best_fit_decreasing(lengths, 64)
    ]


def test_plan_bytes_are_pinned():
    # Documents of 3, 9 and 2 tokens in rows of 4: [0, the end of 1], [1], [1], [2].
    pieces = [(0, 0, 3), (11, 1, 1), (3, 1, 9), (7, 1, 5), (12, 2, 2)]
    expected = struct.pack("<5Q", 0, 2, 3, 4, 5) + b"".join(struct.pack("<QII", *p) for p in pieces)
    lengths = np.array([3, 9, 2], np.int32)
    assert plan_shard(lengths, PackSettings("best_fit", 4), 1) == (expected, 4)

    pieces = [(0, 0, 3), (3, 1, 9), (6, 1, 6), (9, 1, 3), (12, 2, 2)]
    expected = struct.pack("<6Q", *range(6)) + b"".join(struct.pack("<QII", *p) for p in pieces)
    windows = PackSettings("document", 4, stride=3, overflow="window")
    assert plan_shard(lengths, windows, 1) == (expected, 5)


def test_plan_counts_tokens_past_32_bits():
    data, rows = plan_shard(np.full(3, 2**31 - 1, np.int32), PackSettings("best_fit", 2**30), 1)
    assert rows == 6
    assert struct.unpack("<QII", data[-16:]) == (2 * (2**31 - 1) + 2**30, 2, 2**30 - 1)


def test_only_layouts_that_cannot_count_their_rows_need_a_plan():
    assert needs_plan(PackSettings("best_fit"))
    assert needs_plan(PackSettings("document", overflow="split"))
    assert needs_plan(PackSettings("document", overflow="window"))
    assert not any(needs_plan(PackSettings(mode)) for mode in ("concat", "document", "pairs"))


@quick
@given(shards=corpora(), seq_len=seq_lens, dtype=dtypes)
def test_truncation_keeps_the_eos_and_reports_what_it_loses(make, shards, seq_len, dtype):
    rows = make(shards, dtype=dtype).rows(mode="document", seq_len=seq_len, ignore=-1)
    documents = flat(shards)
    expected = [row_of([(truncated(d, seq_len), 0)], seq_len, ignore=-1) for d in documents]
    assert all_rows(rows) == expected
    assert rows.documents(-1) == [len(documents) - 1]
    assert measured(rows) == stats_of(expected, sum(max(0, len(d) - seq_len) for d in documents))


def test_truncation_adds_no_eos_to_documents_built_without_one(make):
    rows = make([[[1, 2, 3, 4]]], appends_eos=False).rows(mode="document", seq_len=3)
    assert rows[0]["input_ids"].tolist() == [1, 2, 3]


@pytest.mark.slow
@quick
@given(shards=corpora(), seq_len=seq_lens, data=st.data())
def test_long_documents_are_split_or_covered_by_windows(make, shards, seq_len, data):
    chosen = data.draw(st.integers(1, seq_len))
    split = make(shards)
    for keys, stride in (
        ({"overflow": "split"}, seq_len),
        ({"overflow": "window"}, (seq_len + 1) // 2),
        ({"overflow": "window", "stride": chosen}, chosen),
    ):
        rows = split.rows(mode="document", seq_len=seq_len, **keys)
        expected = [
            row_of([(document, start)], seq_len)
            for document in flat(shards)
            for start in window_starts(document, seq_len, stride)
        ]
        assert all_rows(rows) == expected
        assert measured(rows) == stats_of(expected, 0)


def test_documents_with_no_tokens_disturb_no_layout(make):
    split = make([[[], [1, 2], [], [3, 4, 5], []]], appends_eos=False)
    assert all_rows(split.rows(seq_len=4)) == concat_rows([[1, 2], [3, 4, 5]], 4)
    assert all_rows(split.rows(mode="best_fit", seq_len=5)) == [
        row_of([([1, 2], 0), ([3, 4, 5], 0)], 5)
    ]
    rows = split.rows(mode="document", seq_len=3)
    assert all_rows(rows) == [row_of([(d, 0)], 3) for d in ([], [1, 2], [], [3, 4, 5], [])]
    assert as_lists(rows[0]) == row_of([], 3)


@pytest.mark.slow
@quick
@given(shards=pair_shards, input_len=seq_lens, target_len=seq_lens)
def test_pairs_are_padded_inputs_and_targets(make, shards, input_len, target_len):
    rows = make(shards, pairs=True).rows(mode="pairs", input_len=input_len, target_len=target_len)
    expected, lost = [], 0
    for pair in flat(shards):
        expected.append(row := {})
        for name, ids, width in ("inputs", pair[0], input_len), ("targets", pair[1], target_len):
            kept = truncated(ids, width)
            row[name] = kept + [EOS] * (width - len(kept))
            row[f"{name}_mask"] = [place < len(kept) for place in range(width)]
            lost += len(ids) - len(kept)
    assert all_rows(rows) == expected
    assert measured(rows) == stats_of(expected, lost)
    assert isinstance(rows, prep.EncoderDecoderRows) and not rows.causal
    assert rows[0]["inputs"].dtype == rows[0]["targets"].dtype == np.int32


@quick
@given(shards=pair_shards, seq_len=st.integers(2, 25), input_len=seq_lens, target_len=seq_lens)
def test_causal_pairs_learn_only_the_target(make, shards, seq_len, input_len, target_len):
    rows = make(shards, pairs=True).rows(
        mode="pairs", causal=True, seq_len=seq_len, input_len=input_len, target_len=target_len
    )
    expected, lost = [], 0
    for prompt, answer in flat(shards):
        lost += len(prompt + answer)
        prompt, answer = truncated(prompt, input_len), truncated(answer, target_len)
        while len(prompt + answer) > seq_len:
            if len(prompt) > len(answer):
                prompt = truncated(prompt, len(prompt) - 1)
            else:
                answer = truncated(answer, len(answer) - 1)
        lost -= len(prompt + answer)
        row = row_of([(prompt + answer, 0)], seq_len)
        row["targets"] = ([-100] * (len(prompt) - 1) + answer + [-100] * seq_len)[:seq_len]
        expected.append(row)
    assert rows.causal
    assert all_rows(rows) == expected
    assert measured(rows) == stats_of(expected, lost)


def test_other_layouts_read_a_pair_as_one_document(make):
    split = make([[([1, EOS], [2, 3, EOS]), ([4, EOS], [5, EOS])]], pairs=True)
    joined = [[1, EOS, 2, 3, EOS], [4, EOS, 5, EOS]]
    assert all_rows(split.rows(seq_len=8)) == concat_rows(joined, 8)
    for mode in "best_fit", "document":
        assert all_rows(split.rows(mode=mode, seq_len=5)) == [row_of([(d, 0)], 5) for d in joined]


def test_pairs_of_plain_documents_are_refused(make):
    with pytest.raises(prep.UsageError, match=r"source\.target_field"):
        make(numbered([[3, 3]])).rows(mode="pairs")


@pytest.mark.parametrize("mode", ["concat", "best_fit", "document", "pairs"])
def test_an_empty_split_has_no_rows(make, mode):
    rows = make([], pairs=True).rows(mode=mode)
    assert (len(rows), list(rows), measured(rows)) == (0, [], PackingStats(0, 0, 0, 0))
