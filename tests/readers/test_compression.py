import gzip
import json

import pytest

from prep.errors import DamagedFile
from tests.support.paths import shared
from tests.support.reading import COMPRESS, jsonl, read_all, write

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
