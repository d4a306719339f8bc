"""No row holds an answer without its question."""

import json

import pytest

import prep
from tests.support.chats import build_chats, byte_tokenizer, chat
from tests.support.commands import build, run_prep
from tests.support.corpus import manifest_of, write_jsonl

END = 258
# In ChatML, an exchange takes 21 tokens besides its texts, the last of which is a line break.
SHORT = [chat(f"{n:02}", "A" * 9) for n in range(40)]
LONG = [chat("Q", "BBB", "R", "C" * 20), chat("Q" * 40, "D")]


def answers(rows):
    targets = (bytes(t for t in row["targets"] if 0 <= t < END) for row in rows)
    return b"".join(targets).replace(b"A" * 9, b"").decode()


@pytest.mark.parametrize(
    "pack",
    [{}, {"mode": "document"}, *({"mode": "document", "overflow": o} for o in ("split", "window"))],
    ids=str,
)
@pytest.mark.parametrize("stored", [True, False])
def test_a_long_one_is_cut_after_a_whole_answer_or_left_out(tmp_path, pack, stored):
    pack = {"seq_len": 60, **pack}
    done = build_chats(
        tmp_path, SHORT + LONG, *(f"--set=pack.{k}={pack[k]}" for k in pack if stored)
    )
    rows = prep.open_dataset(tmp_path / "data")["train"].rows(**pack)
    assert answers(rows) == "BBB"
    assert sorted(n for row in range(len(rows)) for n in rows.documents(row)) == [*range(41)]
    if stored:
        counts = {key: done["packing"][key] for key in ("cut", "left_out", "lost_tokens", "rows")}
        assert counts == {"cut": 1, "left_out": 1, "lost_tokens": 43 + 62, "rows": len(rows)}
        report = json.loads(run_prep("inspect", tmp_path / "data", "--json").stdout)
        (own,) = (each for each in report["splits"]["train"]["layouts"] if each["recipe"])
        assert (own["rows"], own["lost_tokens"]) == (len(rows), 43 + 62)


@pytest.mark.parametrize(("seq_len", "learned"), [(65, "BBBD"), (66, "BBB" + "C" * 20 + "D")])
def test_an_answer_is_whole_only_with_its_end_marker(tmp_path, seq_len, learned):
    build_chats(tmp_path, SHORT + LONG)
    rows = prep.open_dataset(tmp_path / "data")["train"].rows(mode="document", seq_len=seq_len)
    assert answers(rows) == learned


def test_losing_much_stops_and_each_advice_works(tmp_path):
    short = "--set=pack.seq_len=60"
    with pytest.raises(AssertionError, match=r"2 of 2\..*seq_len=67 .*max_lost=0\.86"):
        build_chats(tmp_path, LONG, short)
    assert build_chats(tmp_path, LONG, short, "--set=pack.max_lost=0.86")["packing"]["cut"] == 1
    done = build_chats(tmp_path, LONG, "--set=pack.seq_len=67")
    assert (done["units"]["built"], done["packing"]["too_long"]) == (0, 0)
    with pytest.raises(prep.UsageError, match="Rows of 67"):
        prep.open_dataset(tmp_path / "data")["train"].rows(seq_len=60)


def test_concat_is_refused(tmp_path):
    with pytest.raises(AssertionError, match="without their questions"):
        build_chats(tmp_path, SHORT, "--set=pack.mode=concat")
    build_chats(tmp_path, SHORT)
    with pytest.raises(prep.UsageError, match="best_fit"):
        prep.open_dataset(tmp_path / "data")["train"].rows(mode="concat")


@pytest.mark.parametrize(
    ("size", "config", "model", "seq_len"),
    [
        (900, {}, {}, 1024),
        (3000, {"model_max_length": 10**30}, {}, 3072),
        (3000, {"model_max_length": 2000}, {}, 2000),
        (3000, {"model_max_length": 9000}, {"max_position_embeddings": 1500}, 1500),
    ],
)
def test_rows_are_sized_to_the_data_up_to_the_context(tmp_path, size, config, model, seq_len):
    folder = byte_tokenizer(tmp_path / "model", **config)
    (folder / "config.json").write_text(json.dumps(model))
    build_chats(tmp_path, [*SHORT, chat("Q" * size, "B")], tokenizer=folder)
    assert manifest_of(tmp_path / "data")["pack"]["seq_len"] == seq_len


def test_a_mix_takes_the_longest_rows_of_its_sources(tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", [{"q": "Q" * 1100, "a": "A"}] * 2)
    write_jsonl(tmp_path / "text.jsonl", ["1234567890" * 90] * 9)
    (tmp_path / "mix.toml").write_text(
        'tokenizer.name = "bytes"\nsource.val_fraction = 0\n'
        'sources.text = { train = "text.jsonl", weight = 1 }\n'
        'sources.chats = { train = "chats.jsonl", weight = 1, prompt_field = "q", '
        'answer_field = ["a"] }\n'
    )
    build(tmp_path / "mix.toml", "--out", tmp_path / "mix")
    batches = prep.Batches(prep.open_dataset(tmp_path / "mix")["train"].rows(), 2)
    assert batches[0]["input_ids"].shape == (2, 1280)
