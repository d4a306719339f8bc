"""Each format against its byte layout, read here with NumPy and `struct` alone."""

import gzip
import itertools
import struct
import tracemalloc

import numpy as np
import pytest

from prep.export import job, token_files
from tests.support.by_hand import write_dataset
from tests.support.commands import run_prep

EOS, BOS = 256, 255
NARROW = {"dtype": "uint16"}
WIDE = {"dtype": "int32", "vocab_size": 200_000}
FLAT_FORMATS = ["nanogpt", "llmc", "datatrove", "olmo"]


def make_shards(counts, first=1000):
    """Documents that each start with an id of their own."""
    random, ids = np.random.default_rng(first), itertools.count(first)
    return [
        [[next(ids), *random.integers(0, 250, random.integers(30)).tolist(), EOS] for _ in range(n)]
        for n in counts
    ]


def flat(lists):
    return [item for items in lists for item in items]


TRAIN, VAL = make_shards([40, 1, 25, 60]), make_shards([3, 4], first=5000)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a hundred documents cross every border that a billion would."""
    monkeypatch.setattr(job, "BLOCK_DOCUMENTS", 37)
    monkeypatch.setattr(job, "CHUNK_TOKENS", 25)
    monkeypatch.setattr(token_files, "BLOCK_SEQUENCES", 14)
    monkeypatch.setattr("prep.dataset.index._PART_ENTRIES", 14)


@pytest.fixture
def export(tmp_path):
    def run(format, *flags, train=TRAIN, val=VAL, code=0, **dataset):
        write_dataset(tmp_path / "tales", train, val, **dataset)
        done = run_prep(
            "export", tmp_path / "tales", "--format", format, "--to", tmp_path / "out", *flags
        )
        assert done.returncode == code, done.stderr
        assert (tmp_path / "out").exists() == (code == 0)
        run.stderr = done.stderr
        return tmp_path / "out"

    return run


def cut(ids, ends):
    assert ends[-1] == len(ids)
    return [ids[start:end] for start, end in itertools.pairwise([0, *ends])]


def read_llmc(path):
    data = path.read_bytes()
    magic, version, count, *rest = struct.unpack_from("<256i", data)
    ids = np.frombuffer(
        data, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version], -1, 1024
    )
    assert count == len(ids) and not any(rest)
    return ids.tolist()


def read_megatron(path):
    """A list of sequences for each document."""
    index = path.with_suffix(".idx").read_bytes()
    magic, version, code, count, borders = struct.unpack_from("<9sQBQQ", index)
    assert (magic, version) == (b"MMIDIDX\0\0", 1)
    tables = struct.unpack(f"<{count}i{count}q{borders}q", index[34:])
    lengths, offsets, firsts = tables[:count], tables[count : 2 * count], tables[2 * count :]
    data, dtype = path.read_bytes(), {8: "<u2", 4: "<i4"}[code]
    places = zip(lengths, offsets, strict=True)
    return cut([np.frombuffer(data, dtype, n, at).tolist() for n, at in places], firsts[1:])


def read_datatrove(path, dtype="<u2"):
    return cut(np.fromfile(path, dtype).tolist(), np.fromfile(f"{path}.index", "<u8").tolist())


def read_olmo(path, dtype="<u2"):
    ids = np.fromfile(path, dtype).tolist()
    with gzip.open(path.with_suffix(".csv.gz"), "rt") as table:
        return [ids[slice(*map(int, line.split(",")))] for line in table]


DOCUMENT_READERS = {
    "megatron": ("{}*.bin", lambda path: [flat(parts) for parts in read_megatron(path)]),
    "datatrove": ("{}/*.ds", read_datatrove),
    "olmo": ("{}/*.npy", read_olmo),
}


def documents_by_file(folder, format, split="train"):
    pattern, read = DOCUMENT_READERS[format]
    return [read(path) for path in sorted(folder.glob(pattern.format(split)))]


def test_nanogpt_gets_each_split_as_one_bare_array(export):
    out = export("nanogpt")
    assert sorted(path.name for path in out.glob("[!.]*")) == ["train.bin", "val.bin"]
    assert np.fromfile(out / "train.bin", "<u2").tolist() == flat(flat(TRAIN))
    assert np.fromfile(out / "val.bin", "<u2").tolist() == flat(flat(VAL))


def test_nanogpt_refuses_wide_ids(export):
    export("nanogpt", code=2, **WIDE)
    assert "16-bit" in export.stderr and "199,999" in export.stderr


def test_nanogpt_refuses_several_files(export):
    export("nanogpt", "--shard-tokens", 100, code=2)
    assert "one file" in export.stderr


@pytest.mark.parametrize(("vocab_size", "warns"), [(50_304, False), (50_305, True)])
def test_nanogpt_warns_of_more_ids_than_its_model_has(export, vocab_size, warns):
    export("nanogpt", vocab_size=vocab_size)
    assert ("vocab_size" in export.stderr) == warns


@pytest.mark.parametrize("width", [NARROW, WIDE])
def test_llmc_puts_the_marker_before_each_document_in_two_training_files(export, width):
    out = export("llmc", **width)
    names = ["tales_train_000000.bin", "tales_train_000001.bin", "tales_val_000000.bin"]
    assert sorted(path.name for path in out.glob("*.bin")) == names
    first, second, val = (read_llmc(out / name) for name in names)
    assert first + second == flat([EOS, *ids[:-1]] for ids in flat(TRAIN))
    assert val == flat([EOS, *ids[:-1]] for ids in flat(VAL))


@pytest.mark.parametrize("most", [7, 500, len(flat(flat(TRAIN))) - 1, 10**6])
def test_llmc_files_are_equal_so_that_none_is_a_stub(export, most):
    parts = [read_llmc(p) for p in sorted(export("llmc", "--shard-tokens", most).glob("*train*"))]
    sizes = [len(part) for part in parts]
    assert max(sizes) <= most and max(sizes) - min(sizes) <= 1
    assert (len(sizes) - 1) * most < sum(sizes)
    assert flat(parts) == flat([EOS, *ids[:-1]] for ids in flat(TRAIN))


@pytest.mark.parametrize(
    ("documents", "markers", "warns"),
    [
        ([[BOS, 1, 2, EOS], [BOS, 3, EOS]], {"bos_id": BOS}, False),
        ([[BOS, 1, 2], [BOS, 3]], {"bos_id": BOS, "appends_eos": False}, False),
        ([[1, 2], [], [3]], {"appends_eos": False}, True),
    ],
)
def test_llmc_moves_nothing_when_bos_leads_or_there_is_no_marker(export, documents, markers, warns):
    out = export("llmc", train=[documents], **markers)
    assert flat(read_llmc(path) for path in sorted(out.glob("*train*"))) == flat(documents)
    assert ("neither BOS nor EOS" in export.stderr) == warns


GPT2 = {"eos_id": 50256, "vocab_size": 50257}


def sized(*lengths):
    return [[[1] * (length - 1) + [50256] for length in lengths]]


@pytest.mark.parametrize(
    ("dataset", "flags", "problem"),
    [
        # 63 documents fill 16,384 tokens exactly, so the next starts just outside them.
        ({"train": sized(*[260] * 62, 264, 300), **GPT2}, [], None),
        ({"train": sized(*[260] * 62, 263, 300), **GPT2}, [], "63 documents"),
        ({"train": sized(20_000, *[9] * 200), **GPT2}, [], "63 documents"),
        ({"train": sized(300, 300), **GPT2}, ["--shard-tokens", 600], "two training files"),
        ({"train": sized(300, 300), **GPT2, **WIDE}, [], "16-bit"),
        ({}, [], f"these have {EOS}"),
    ],
)
def test_llmc_warns_of_what_modded_nanogpt_cannot_read(export, dataset, flags, problem):
    export("llmc", *flags, **dataset)
    warnings = [line for line in export.stderr.splitlines() if "modded-nanogpt cannot" in line]
    assert [problem in warning for warning in warnings] == [True] * bool(problem)


def test_llmc_refuses_files_of_two_gibibytes(export):
    export("llmc", "--shard-tokens", 2**29, code=2, **WIDE)
    assert "2 GiB" in export.stderr
    export("llmc", "--shard-tokens", 2**29)


@pytest.mark.parametrize("format", DOCUMENT_READERS)
def test_every_document_comes_back_in_source_order(export, format):
    out = export(format)
    assert documents_by_file(out, format) == [flat(TRAIN)]
    assert documents_by_file(out, format, "val") == [flat(VAL)]


def test_wide_ids_take_four_bytes(export):
    documents = [[199_999, 65_536, EOS], [7, EOS]]
    wide = {"train": [documents], **WIDE}
    assert flat(read_megatron(export("megatron", **wide) / "train.bin")) == documents
    assert read_olmo(export("olmo", **wide) / "train/part-000000.npy", "<u4") == documents
    out = export("datatrove", **wide)
    assert read_datatrove(out / "train/000000.ds", "<u4") == documents
    assert (out / "train/000000.ds.metadata").read_text().endswith("|4\n5\n5.00 T")


def test_datatrove_metadata_names_a_tokenizer_that_nanotron_can_load(export, tmp_path):
    def metadata(name):
        out = export("datatrove", train=[[np.ones(12_345)]], name=name)
        return (out / "train/000000.ds.metadata").read_text()

    assert metadata("owner/model") == "owner/model|2\n12345\n12.3 kT"
    assert metadata("my.model").startswith(f"{tmp_path}/tales/tokenizers/none|2\n")


@pytest.mark.slow
@pytest.mark.parametrize("format", DOCUMENT_READERS)
@pytest.mark.parametrize("most", [20, 333])
def test_files_are_filled_with_whole_documents_up_to_the_limit(export, format, most):
    files = documents_by_file(export(format, "--shard-tokens", most), format)
    assert flat(files) == flat(TRAIN)
    assert all(len(flat(file)) <= most or len(file) == 1 for file in files)
    assert all(len(flat(a)) + len(b[0]) > most for a, b in itertools.pairwise(files))


@pytest.mark.parametrize("format", DOCUMENT_READERS)
def test_shuffling_keeps_each_document_whole_and_mixes_the_whole_split(export, format):
    files = documents_by_file(export(format, "--shuffle", 3, "--shard-tokens", 400), format)
    assert sorted(flat(files)) == flat(TRAIN)
    assert all(any(ids in TRAIN[shard] for ids in files[0]) for shard in (0, 2, 3))


def test_the_shuffle_depends_on_the_seed_alone(export):
    def ids(seed, **dataset):
        return np.fromfile(export("nanogpt", "--shuffle", seed, **dataset) / "train.bin", "<u2")

    first = ids(0).tolist()
    assert first != flat(flat(TRAIN))
    assert first != ids(1).tolist()
    assert first == ids(0, train=[flat(TRAIN)]).tolist()
    assert first == flat(flat(documents_by_file(export("olmo", "--shuffle", 0), "olmo")))


def test_llmc_moves_markers_in_shuffled_documents_too(export):
    ids = flat(read_llmc(path) for path in sorted(export("llmc", "--shuffle", 1).glob("*train*")))
    documents = cut(ids, [*np.flatnonzero(np.array(ids) == EOS)[1:], len(ids)])
    assert sorted(documents) == [[EOS, *ids[:-1]] for ids in flat(TRAIN)] != documents


@pytest.mark.parametrize("format", [*FLAT_FORMATS, "megatron"])
def test_formats_without_rows_refuse_pairs(export, format):
    export(format, train=[[[[1, EOS], [2, EOS]]]], val=[], pairs=True, code=2)
    assert "pairs" in export.stderr and "--format parquet" in export.stderr


@pytest.mark.parametrize("format", [*FLAT_FORMATS, "megatron", "parquet"])
def test_an_empty_validation_split_gets_a_warning_and_no_file(export, format):
    out = export(format, val=[])
    assert list(out.rglob("*train*")) and not list(out.rglob("*val*"))
    assert "val split is empty" in export.stderr


@pytest.mark.parametrize(("format", "train"), [("olmo", []), ("parquet", [[[1, EOS]]])])
def test_an_export_with_nothing_to_train_on_is_refused(export, format, train):
    export(format, train=train, code=2)
    assert "nothing to export" in export.stderr


def test_row_flags_are_refused_by_formats_without_rows(export):
    export("megatron", "--seq-len", 64, code=2)
    assert "--format parquet" in export.stderr


@pytest.mark.slow
@pytest.mark.parametrize("format", [*FLAT_FORMATS, "megatron"])
def test_memory_stays_far_below_the_size_of_the_split(tmp_path, monkeypatch, format):
    monkeypatch.setattr(job, "CHUNK_TOKENS", 50_000)
    data = write_dataset(tmp_path / "data", [[np.full(10_000, n) for n in range(1000)]])
    command = ("export", data, "--format", format, "--to", tmp_path / "out", "--shuffle", 1)
    run_prep(*command)  # Imports what it needs.
    tracemalloc.start()
    try:
        assert run_prep(*command).returncode == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000  # The split has 20 MB.
