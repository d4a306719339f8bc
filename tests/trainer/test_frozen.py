"""`frozen/` holds runs of every format and their data. Never write them again.

`run` was stopped after step 4, and has no checksums or saved options. `run-with-checksums` is the
same run after step 6, with both. Every release must resume them, and reach the losses that the
release that wrote them did.

`run-switched` (format 1) changed its weights and the order of its list with `--switch-data` at step
5, before places were kept. `run-in-stages` (format 2) switched at step 3, and has a stage to come.
Both were stopped after step 6, as was `run-in-a-window` (format 3), which reads `counts`.
"""

import json
import shutil
from pathlib import Path

import pytest

import prep
from tests.support.plain_rows import epoch_key, shuffled_row, windowed_epoch
from tests.support.training import attempt, call, losses, metrics, train
from trainer import sample, show
from trainer.run.checkpoint import saved_steps

pytestmark = pytest.mark.slow


@pytest.fixture
def frozen(tmp_path):
    return shutil.copytree(Path(__file__).parent / "frozen", tmp_path / "frozen")


def resume(frozen, run):
    return ["--shards", frozen / "data", "--out", frozen / run, "--device", "cpu"]


@pytest.mark.parametrize(
    ("run", "step", "kept"), [("run", 4, [4, 12]), ("run-with-checksums", 6, [10, 12])]
)
def test_a_format_1_checkpoint_resumes_to_the_same_losses(frozen, run, step, kept):
    out, expected = frozen / run, json.loads((frozen / "expected.json").read_text())
    assert call(sample.main, out, "--prompt", "7 times").stdout.startswith("7 times")
    assert f"resuming after step {step}" in train(*resume(frozen, run)).stderr
    assert losses(out) == pytest.approx(expected["losses"], abs=1e-4)
    assert metrics(out)[-1]["val_loss"] == pytest.approx(expected["val_loss"], abs=1e-4)
    assert saved_steps(out) == kept


@pytest.mark.parametrize(("run", "end"), [("run", b""), ("run-with-checksums", bytes(20))])
def test_damage_to_a_frozen_checkpoint_is_found(frozen, run, end):
    """Without checksums, a file that is cut short is still noticed."""
    (path,) = frozen.glob(f"{run}/checkpoints/*/optimizer.safetensors")
    path.write_bytes(path.read_bytes()[:-20] + end)
    assert f"Cannot read {path}" in attempt(*resume(frozen, run)).stderr


def test_a_run_that_saved_no_keep_loses_no_checkpoint_until_it_is_given_one(frozen):
    command = resume(frozen, "run")
    assert "Pass --keep" in train(*command, "--checkpoint-every", 1, "--stop-at", 8).stderr
    train(*command, "--stop-at", 9)
    assert saved_steps(frozen / "run") == [4, 5, 6, 7, 8, 9]
    train(*command, "--keep", 2, "--stop-at", 10)
    assert "--keep" not in train(*command).stderr
    assert saved_steps(frozen / "run") == [11, 12]


def documents(out, step):
    lines = call(show.main, out, "--step", step, "--json").stdout.splitlines()
    entries = map(json.loads, lines)
    return " ".join(f"{Path(e['dataset']).name.split('@')[0]}:{e['document']}" for e in entries)


@pytest.mark.parametrize("run", ["run-switched", "run-in-stages"])
def test_a_run_with_several_stages_keeps_its_batches(frozen, run):
    expected = json.loads((frozen / f"expected-{run}.json").read_text())
    command = [*resume(frozen, run), "--shards", f"{frozen}/sums=1", f"{frozen}/data=1"]
    train(*command, "--stop-at", 7)  # So that the record is also read as this release writes it.
    train(*command)
    assert losses(frozen / run) == pytest.approx(expected["losses"], abs=1e-4)
    assert [documents(frozen / run, step) for step in range(1, 13)] == expected["documents"]


def test_a_run_with_a_window_keeps_its_batches(frozen):
    out = frozen / "run-in-a-window"
    expected = json.loads((frozen / "expected-run-in-a-window.json").read_text())
    train(*resume(frozen, out.name), "--shards", frozen / "counts")
    assert losses(out) == pytest.approx(expected["losses"], abs=1e-4)
    rows = [row for n in range(2) for row in windowed_epoch([6] * 4, 2, epoch_key(n, 3, 0))]
    found = " ".join(documents(out, step) for step in range(1, 13))
    assert found.split() == [f"counts:{row}" for row in rows]
    assert json.loads((out / "run.json").read_text())["format"] == 3


def test_a_run_that_switched_under_the_old_rule_repeats_nothing_after_its_next_switch(frozen):
    out = frozen / "run-switched"
    train(*resume(frozen, out.name), "--switch-data", "--stop-at", 9)
    # It has read `data` in two orders: rows 0 to 11 of the first, and 8 to 11 of the second.
    rows = prep.open_dataset(frozen / "data")["train"].rows(mode="best_fit", seq_len=48)
    expected = [shuffled_row(draw, len(rows), 3, 0) for draw in range(12, 16)]
    assert documents(out, 7).split() == [f"data:{n}" for r in expected for n in rows.documents(r)]


def test_only_a_run_that_format_1_cannot_describe_declares_format_2(frozen):
    def declared(*more):
        train(*resume(frozen, "run"), *more)
        return json.loads((frozen / "run/run.json").read_text())["format"]

    assert declared("--stop-at", 5) == 1
    assert declared("--stop-at", 6, "--shards", frozen / "sums", "--switch-data") == 2
