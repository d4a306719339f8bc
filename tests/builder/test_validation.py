"""Which documents are held out, and that no copy of one is trained on."""

import json

import pytest
import xxhash

from tests.support.commands import build, run_prep
from tests.support.corpus import (
    build_small,
    manifest_of,
    published,
    sentences,
    shrink_chunks,
    texts_of,
    write_jsonl,
)

TEXTS = [f" Day {text}." for text in sentences(200)]


def is_held_out(text, fraction):
    """As docs/format.md has it."""
    return int.from_bytes(xxhash.xxh3_128_digest(text.encode())[:8], "little") / 2**64 < fraction


def drops_of(folder):
    return list(map(json.loads, run_prep("dropped", folder, "--json").stdout.splitlines()))


@pytest.mark.parametrize(
    ("setting", "clean"),
    [
        ("strip=true", str.strip),
        ("lowercase=true", str.lower),
        ("template=> {text}", "> {}".format),
        ("min_chars=1", str),
    ],
)
def test_cleaning_moves_no_document_to_the_other_split(tmp_path, setting, clean):
    source, out = write_jsonl(tmp_path / "in.jsonl", TEXTS), tmp_path / "out"
    build_small(source, out, "--val-fraction", 0.3, "--set", f"clean.{setting}")
    assert texts_of(out, "val") == [clean(text) for text in TEXTS if is_held_out(text, 0.3)]
    assert texts_of(out) == [clean(text) for text in TEXTS if not is_held_out(text, 0.3)]
    assert run_prep("verify", out).returncode == 0


def test_a_version_lists_the_hashes_as_read_only_if_they_decide_its_split(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    for name, fraction in ("none", 0), ("some", 0.3):
        build_small(
            source, tmp_path / name, "--val-fraction", fraction, "--set", "clean.strip=true"
        )
    assert "columns" not in json.dumps(manifest_of(tmp_path / "none"))
    shards = manifest_of(tmp_path / "some")["splits"]["val"]["shards"]
    stored = b"".join((tmp_path / "some" / s["columns"]["read_hash"]).read_bytes() for s in shards)
    held_out = [text.encode() for text in TEXTS if is_held_out(text, 0.3)]
    assert stored == b"".join(map(xxhash.xxh3_128_digest, held_out))


def test_a_step_that_changes_no_text_changes_no_byte(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [text.lower() for text in TEXTS])
    build_small(source, tmp_path / "plain", "--val-fraction", 0.3)
    build_small(source, tmp_path / "lower", "--val-fraction", 0.3, "--set", "clean.lowercase=true")
    assert published(tmp_path / "lower") == published(tmp_path / "plain")
    assert not list(tmp_path.glob("lower/columns/*"))


def test_of_two_texts_that_are_equal_once_cleaned_the_training_one_goes(tmp_path):
    texts = [variant for text in TEXTS for variant in (text, text.strip())]
    source, out = write_jsonl(tmp_path / "in.jsonl", texts), tmp_path / "out"
    done = build_small(source, out, "--val-fraction", 0.3, "--set", "clean.strip=true")
    val = [text.strip() for text in texts if is_held_out(text, 0.3)]
    assert texts_of(out, "val") == val
    assert texts_of(out) == [text.strip() for text in texts if text.strip() not in val]
    assert done["records"]["dropped"]["in_validation"] == 2 * len(set(val)) - len(val) > 0


@pytest.mark.parametrize("chunk", [2_000_000, 40])
def test_copies_of_the_validation_file_leave_training_and_other_copies_stay(
    tmp_path, monkeypatch, chunk
):
    shrink_chunks(monkeypatch, chunk)
    val = [TEXTS[150], TEXTS[3], "Only here.", TEXTS[3]]
    train, out = write_jsonl(tmp_path / "a.jsonl", TEXTS + TEXTS[:5]), tmp_path / "out"
    flags = "--val", write_jsonl(tmp_path / "b.jsonl", val)
    build_small(train, out, *flags)
    assert texts_of(out, "val") == val
    assert texts_of(out) == [text for text in TEXTS + TEXTS[:5] if text not in val]
    drops = [(d["reason"], d["origin"]["number"], d["kept"]["document"]) for d in drops_of(out)]
    assert drops == [("in_validation", 4, 1), ("in_validation", 151, 0), ("in_validation", 204, 1)]
    assert build_small(train, out, *flags)["status"] == "unchanged"
    assert not list(out.glob("tmp/*"))


def test_the_funnel_has_a_row_for_copies_only_if_there_are_any(tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", TEXTS[:9])
    for val, steps in (["New."], ["read", "pii"]), (TEXTS[:1], ["read", "pii", "validation"]):
        flags = "--val", write_jsonl(tmp_path / "b.jsonl", val), "--set", 'clean.steps=["pii"]'
        records = build_small(train, tmp_path / "out", *flags)["records"]
        assert [row["step"] for row in records["funnel"]] == steps
        assert records["funnel"][-1]["documents"] == records["kept"]


def write_mix(tmp_path, first, second):
    recipe = tmp_path / "mix.toml"
    recipe.write_text(
        f'[tokenizer]\nname = "bytes"\n[sources.first]\nweight = 1\ntrain = ["a.jsonl"]\n{first}\n'
        f'[sources.second]\nweight = 1\ntrain = ["b.jsonl"]\n{second}\n'
    )
    return recipe


@pytest.mark.parametrize("first", ["", "clean.dedup = true"])
def test_no_source_of_a_mix_trains_on_the_validation_file_of_another(tmp_path, first):
    files = {"a": TEXTS[:6], "a-val": TEXTS[8:10], "b": TEXTS[4:12], "b-val": TEXTS[:2]}
    for name, texts in files.items():
        write_jsonl(tmp_path / f"{name}.jsonl", texts)
    recipe = write_mix(tmp_path, f'val = ["a-val.jsonl"]\n{first}', 'val = ["b-val.jsonl"]')
    out = tmp_path / "out"
    build(recipe, "--out", out)
    assert (texts_of(out / "first"), texts_of(out / "first", "val")) == (TEXTS[2:6], TEXTS[8:10])
    assert texts_of(out / "second") == TEXTS[4:8] + TEXTS[10:12]
    assert texts_of(out / "second", "val") == TEXTS[:2]
    assert [drop["reason"] for drop in drops_of(out)] == ["in_validation"] * 4
    assert build(recipe, "--out", out)["status"] == "unchanged"
    assert len(list(out.glob("first/versions/*.json"))) == 1

    write_jsonl(tmp_path / "b-val.jsonl", TEXTS[1:3])
    assert build(recipe, "--out", out)["units"]["built"] == 1
    assert texts_of(out / "first") == [TEXTS[0], *TEXTS[3:6]]


@pytest.mark.parametrize("fractions", [(0.1, 0.4), (0.4, 0.1), (0, 0.4)])
def test_sources_that_hold_out_different_shares_train_on_neither(tmp_path, fractions):
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    write_jsonl(tmp_path / "b.jsonl", TEXTS)
    out = tmp_path / "out"
    build(write_mix(tmp_path, *(f"val_fraction = {each}" for each in fractions)), "--out", out)
    for name, fraction in zip(["first", "second"], fractions, strict=True):
        assert texts_of(out / name) == [text for text in TEXTS if not is_held_out(text, 0.4)]
        assert texts_of(out / name, "val") == [t for t in TEXTS if is_held_out(t, fraction)]


@pytest.mark.slow
@pytest.mark.parametrize("own_file", [True, False])
def test_decontaminate_leaves_the_validation_split_alone(tmp_path, own_file):
    texts = [f"Ferry {n} left pier {n} at {n} sharp." for n in range(60)]
    benchmark = write_jsonl(tmp_path / "b.jsonl", texts[:30])
    train = [f"We heard: {text}" for text in texts]
    source, out = write_jsonl(tmp_path / "a.jsonl", train), tmp_path / "out"
    step = f'clean.steps=[{{step="decontaminate", ngram=8, against=["{benchmark}"]}}]'
    flags = ("--val", benchmark) if own_file else ("--val-fraction", 0.3)
    build_small(source, out, *flags, "--set", step)
    val = texts[:30] if own_file else [text for text in train if is_held_out(text, 0.3)]
    assert texts_of(out, "val") == val
    assert texts_of(out) == [text for text in train[30:] if text not in val]
