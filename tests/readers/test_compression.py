import gzip
import json

import pyarrow as pa
import pytest

from prep.core.errors import DamagedFile, DataError
from tests.support.paths import shared
from tests.support.reading import COMPRESS, RARER_COMPRESS, jsonl, read_all, write

each = pytest.mark.parametrize("suffix", COMPRESS)


@each
def test_members_and_their_padding_are_all_read(tmp_path, suffix):
    members = [COMPRESS[suffix](jsonl(texts)) for texts in (["one"], [], ["two"])]
    path = write(tmp_path / "no-suffix", (b"\0" * 4).join(members) + b"\0" * 512)
    assert read_all(path).texts == ["one", "two"]


@each
def test_a_file_cut_at_any_byte_is_damaged(tmp_path, suffix):
    first, second = (COMPRESS[suffix](jsonl([text])) for text in ("one", "two"))
    for end in set(range(len(first + second))) - {len(first)}:
        with pytest.raises(DamagedFile, match=r"a\.jsonl"):
            read_all(write(tmp_path / f"a.jsonl.{suffix}", (first + second)[:end]))


@each
def test_a_corrupt_second_member_is_not_taken_for_trailing_garbage(tmp_path, suffix):
    member = COMPRESS[suffix](jsonl(["one"]))
    with pytest.raises(DamagedFile, match="corrupt"):
        read_all(write(tmp_path / "a.jsonl", member + b"?" + member[1:]))


@each
def test_a_corrupt_magic_number_is_damage_and_not_a_bad_record(tmp_path, suffix):
    data = COMPRESS[suffix](jsonl(map(str, range(1000))))
    with pytest.raises(DamagedFile, match="corrupt"):
        read_all(write(tmp_path / f"a.jsonl.{suffix}", b"?" + data[1:]))


@pytest.mark.parametrize("suffix", RARER_COMPRESS)
def test_rarer_compressions_are_read_whole_or_not_at_all(tmp_path, suffix):
    texts = [f"Line {number} of the tale." for number in range(20)]
    path, data = tmp_path / f"a.jsonl.{suffix}", RARER_COMPRESS[suffix](jsonl(texts))
    assert read_all(write(path, data)).texts == texts
    for damaged in [*(data[:end] for end in range(len(data))), data + b"garbage"]:
        with pytest.raises(DamagedFile, match=r"a\.jsonl"):
            read_all(write(path, damaged))
    assert read_all(write(path, jsonl(texts))).texts == texts, "decompressed, but not renamed"


def test_lz4_frames_may_follow_each_other(tmp_path):
    data = b"".join(RARER_COMPRESS["lz4"](jsonl([text * 1000] * 1000)) for text in ("one", "two"))
    assert (
        read_all(write(tmp_path / "a", data)).texts == ["one" * 1000] * 1000 + ["two" * 1000] * 1000
    )


@pytest.mark.parametrize(
    ("name", "start", "codec", "named"),
    [
        ("a.jsonl.snappy", b"", "snappy", "Snappy"),
        ("part-00000.snappy", b"\0\0\0\x10\0\0\0\x12", "snappy", "Snappy"),
        ("a.jsonl", b"\xff\x06\0\0sNaPpY", "snappy", "Snappy"),
        ("part-00000.lz4", b"\0\0\0\x10\0\0\0\x12", "lz4_raw", "Hadoop"),
    ],
)
def test_a_compression_that_is_not_read_is_named_and_is_no_damage(
    tmp_path, name, start, codec, named
):
    data = start + pa.compress(jsonl(["one"]), codec, asbytes=True)
    with pytest.raises(DataError, match=f"{named}.*zstd") as caught:
        read_all(write(tmp_path / name, data))
    assert not isinstance(caught.value, DamagedFile), "--skip-damaged must not leave it out"


def test_a_gzip_checksum_is_checked(tmp_path):
    data = gzip.compress(jsonl(["The kettle sang."]), 0).replace(b"kettle", b"nettle")
    with pytest.raises(DamagedFile, match="corrupt"):
        read_all(write(tmp_path / "a.jsonl.gz", data))


def test_zstd_may_start_with_a_skippable_frame(tmp_path):
    data = b"\x50\x2a\x4d\x18\x04\0\0\0size" + COMPRESS["zst"](jsonl(["one"]))
    assert read_all(write(tmp_path / "a.zst", data)).texts == ["one"]


def test_the_c4_sample_matches_the_standard_library():
    path = shared("web/c4-sample.json.gz")
    with gzip.open(path) as lines:
        assert read_all(path).texts == [json.loads(line)["text"] for line in lines]
