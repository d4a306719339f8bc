import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep.core.ragged import Ragged, Texts

markers = st.lists(st.integers(0, 65535), max_size=2)
rows_and_keep = st.lists(st.tuples(st.binary(max_size=4), st.booleans()), max_size=5)


@pytest.mark.parametrize("repeats", [1, 1000], ids=["short rows", "long rows"])
@given(rows=rows_and_keep, prefix=markers, suffix=markers)
def test_rows_are_read_and_wrapped_as_lists_would_be(repeats, rows, prefix, suffix):
    rows, keep = [row * repeats for row, _ in rows], np.array([keep for _, keep in rows], bool)
    texts = Texts.of(rows)
    assert list(texts) == list(map(bytes, texts.buffers())) == rows
    ids = Ragged(texts.values.astype(np.uint32), texts.offsets)
    wrapped = ids.wrapped(prefix, suffix, "<u2", keep)
    kept = [row for row, wanted in zip(rows, keep, strict=True) if wanted]
    expected = [np.array([*prefix, *row, *suffix], "<u2").tobytes() for row in kept]
    assert [wrapped[n] for n in range(len(wrapped))] == expected


def test_a_mask_that_is_too_short_loses_no_row_in_silence():
    texts, keep = Texts.of([b"a", b"b", b"c"]), np.array([True, False])
    with pytest.raises(IndexError):
        texts.select(keep)
    with pytest.raises(IndexError):
        texts.wrapped([], [0], "<u2", keep)
