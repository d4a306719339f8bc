import pytest

import prep
from tests.support.by_hand import write_dataset
from tests.support.commands import run_prep
from tests.support.corpus import sentences

PLANNED = ("--set", "pack.mode=best_fit")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern",
    [
        *("shards/*.bin", "shards/*.idx", "shards/*.docs", "plans/*", "origins/*"),
        *("tokenizers/*/tokenizer.json", "versions/*", "manifest.json"),
    ],
)
def test_verify_names_a_damaged_file_and_the_next_build_mends_it(nightly, pattern):
    nightly.build(0, *PLANNED)
    whole, victim = nightly.published(), min(nightly.data.glob(pattern))
    flip_a_bit(victim)

    done = run_prep("verify", nightly.out)
    assert (done.returncode, victim.name in done.stderr) == (1, True)
    assert nightly.build(0, *PLANNED)["units"]["built"] <= 1
    assert nightly.published() == whole
    assert nightly.build(0, *PLANNED)["units"]["built"] == 0
    assert run_prep("verify", nightly.out).returncode == 0


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(b"xy")])
def test_a_build_mends_a_missing_or_short_shard_unasked(nightly, harm):
    nightly.build(0)
    whole = nightly.published()
    harm(min(nightly.data.glob("shards/*.bin")))
    assert nightly.build(0)["units"] == {"built": 1, "reused": 1}
    assert nightly.published() == whole


@pytest.mark.parametrize("pattern", ["versions/*", "**/versions/*", "**/shards/*.bin"])
def test_verify_names_a_missing_file_and_the_next_build_mends_it(nightly, pattern):
    nightly.build(0)
    (victim := max(nightly.out.glob(pattern))).unlink()
    done = run_prep("verify", nightly.out)
    line = f"  {victim.relative_to(nightly.out)}: it is missing"
    assert (done.returncode, line in done.stderr) == (1, True)
    nightly.rebuild()
    assert run_prep("verify", nightly.out).returncode == 0


def test_verify_finds_an_id_that_the_tokenizer_lacks(tmp_path):
    assert run_prep("verify", write_dataset(tmp_path / "a", [[[1, 256]]])).returncode == 0
    done = run_prep("verify", write_dataset(tmp_path / "b", [[[1, 257]]]))
    assert (done.returncode, "id 257" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":3', "Upgrade shardmill"),
        ('"bin":"shards/', '"bin":"../shards/', "outside the dataset's folder"),
        ('"idx":"shards/', '"idx":"/shards/', "outside the dataset's folder"),
    ],
)
def test_a_newer_or_escaping_manifest_is_refused(nightly, tmp_path, old, new, message):
    nightly.build(0)
    for manifest in nightly.data / "manifest.json", *nightly.data.glob("versions/*"):
        manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(prep.DataError, match=message):
        prep.open_dataset(nightly.out)
    for command in (["verify"], ["gc", "--keep", 1], ["sync", tmp_path / "copy"]):
        assert message in run_prep(command[0], nightly.out, *command[1:]).stderr


def test_a_build_does_not_write_over_a_newer_format(nightly):
    nightly.build(0)
    nightly.manifest.write_text('{"format": 3}')
    assert (nightly.run().returncode, nightly.manifest.read_text()) == (1, '{"format": 3}')


def test_sync_copies_the_version_asked_for_and_then_only_what_is_missing(nightly, tmp_path):
    old, copy = nightly.build(0, *PLANNED)["version"], tmp_path / "copy"
    nightly.build(1, *PLANNED)
    assert run_prep("sync", f"{nightly.out}@{old}", copy).returncode == 0
    assert nightly.texts(copy) == sentences(100, 0)

    run_prep("sync", nightly.out, copy)
    min(copy / name for name in nightly.published(copy) if name.endswith(".bin")).unlink()
    assert run_prep("sync", nightly.out, copy).stdout.startswith("Copied 1 file")
    assert nightly.published(copy) == nightly.published()
    assert run_prep("sync", nightly.out, copy).stdout.startswith("Copied 0 files")


def test_sync_publishes_nothing_from_a_damaged_source(nightly, tmp_path):
    nightly.build(0)
    victim = min(nightly.data.glob("shards/*.bin"))
    flip_a_bit(victim)
    done = run_prep("sync", nightly.out, tmp_path / "copy")
    assert (done.returncode, victim.name in done.stderr) == (1, True)
    assert not (tmp_path / "copy" / nightly.manifest.name).exists()
    assert not (nightly.data_in(tmp_path / "copy") / "shards" / victim.name).exists()
