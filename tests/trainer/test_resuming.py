import errno
import hashlib
import json
import shutil
import signal
import threading

import pytest

from tests.support.training import (
    SMALL,
    attempt,
    call,
    losses,
    metrics,
    train,
    weights,
    write_counting,
)
from trainer import sample
from trainer.learner import Learner
from trainer.run import checkpoint


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def learned(out):
    timings = ("tokens_per_s", "data_wait")
    return [{k: v for k, v in line.items() if k not in timings} for line in metrics(out)]


def version_of(shards):
    return json.loads((shards / "manifest.json").read_text())["version"]


def pinned(shards):
    return {path.name.split(".")[0] for path in shards.glob("pins/*")}


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "--optimizer muon", "--precision fp16 --micro-batch 2"])
def test_a_stopped_run_resumes_bit_for_bit(flags, tmp_path, more):
    whole, parts, flags = tmp_path / "whole", tmp_path / "parts", [*flags, *more.split()]
    train(*flags, "--out", whole)
    for stop in (3, 3, 11):
        assert f"after step {stop} of 20" in train(*flags, "--out", parts, "--stop-at", stop).stdout
        assert not (parts / "model").exists()
    assert "resuming after step 11" in train(*flags, "--out", parts).stderr
    assert learned(parts) == learned(whole) and weights(parts) == weights(whole)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_step_in_progress(flags, reference, tmp_path, monkeypatch, kind):
    def signalled(self, step, batch, plain=Learner.step):
        if step == 7:
            signal.raise_signal(kind)
        return plain(self, step, batch)

    monkeypatch.setattr(Learner, "step", signalled)
    assert attempt(*flags, "--out", tmp_path).returncode == 128 + kind
    assert checkpoint.saved_steps(tmp_path) == [5, 7]
    train(*flags, "--out", tmp_path)
    assert weights(tmp_path) == weights(reference)


@pytest.mark.slow
@pytest.mark.parametrize("failing", [1, 3, 4])
def test_a_full_disk_spoils_no_checkpoint(flags, reference, tmp_path, monkeypatch, failing):
    saves = []

    def save_file(state, path, plain=checkpoint.save_file):
        saves.append(path)
        if len(saves) == failing:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        plain(state, path)

    monkeypatch.setattr(checkpoint, "save_file", save_file)
    done = attempt(*flags, "--out", tmp_path, "--keep", 1)
    assert done.returncode == 1 and "No space left" in done.stderr
    assert checkpoint.saved_steps(tmp_path) == [[], [5], [10], [15]][failing - 1]
    train(*flags, "--out", tmp_path)
    assert learned(tmp_path) == learned(reference)


def hold_writes_until_step(monkeypatch, release_at, then=lambda: None):
    """No checkpoint is written before that step begins. `then` is called as it does."""
    released = threading.Event()

    def held(folder, plain=checkpoint.atomic_folder):
        assert released.wait(60), "Training waited for the checkpoint."
        return plain(folder)

    def releasing(self, step, batch, plain=Learner.step):
        if step == release_at:
            released.set()
            then()
        return plain(self, step, batch)

    monkeypatch.setattr(checkpoint, "atomic_folder", held)
    monkeypatch.setattr(Learner, "step", releasing)


@pytest.mark.slow
def test_training_goes_on_during_a_write_and_does_not_change_it(
    flags, reference, tmp_path, monkeypatch
):
    hold_writes_until_step(monkeypatch, 14)
    train(*flags, "--out", tmp_path, "--checkpoint-every", 10)
    for name in ("model.safetensors", "optimizer.safetensors"):
        ours, expected = (checkpoint.folder_for(out, 10) / name for out in (tmp_path, reference))
        assert ours.read_bytes() == expected.read_bytes()


def test_a_write_in_progress_is_finished_when_training_fails(flags, tmp_path, monkeypatch):
    def run_out_of_memory():
        raise MemoryError

    hold_writes_until_step(monkeypatch, 7, then=run_out_of_memory)
    assert "Out of memory" in attempt(*flags, "--out", tmp_path).stderr
    assert checkpoint.saved_steps(tmp_path) == [5]


@pytest.mark.slow
def test_what_a_crash_leaves_behind_is_ignored(flags, reference, tmp_path):
    train(*flags, "--out", tmp_path, "--stop-at", 8)
    checkpoint.folder_for(tmp_path, 8).rename(tmp_path / "checkpoints" / ".draft")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    assert "resuming after step 5" in train(*flags, "--out", tmp_path).stderr
    assert learned(tmp_path) == learned(reference)


def test_only_the_last_few_checkpoints_are_kept_and_none_is_pickled(reference):
    assert checkpoint.saved_steps(reference) == [10, 15, 20]
    assert {path.suffix for path in reference.glob("checkpoints/*/*")} == {".json", ".safetensors"}


@pytest.mark.slow
def test_a_finished_run_says_so_and_needs_no_data(tmp_path):
    shards, out = write_counting(tmp_path / "data"), tmp_path / "run"
    command = ["--shards", shards, *SMALL, "--steps", 2, "--out", out]
    train(*command)
    shutil.rmtree(shards)
    shutil.rmtree(out / "checkpoints")
    before = contents(out)
    assert "already finished" in train(*command).stdout
    assert contents(out) == before


@pytest.mark.slow
def test_a_crash_after_the_last_checkpoint_still_ends_in_a_model(flags, reference, tmp_path):
    out = shutil.copytree(reference, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    train(*flags, "--out", out)
    assert weights(out) == weights(reference) and metrics(out) == metrics(reference)


@pytest.mark.parametrize("change", ["--lr 0.02", "--steps 30", "--width 64", "--no-shuffle"])
def test_it_never_overwrites_a_different_run(flags, reference, tmp_path, change):
    out = shutil.copytree(reference, tmp_path / "run")
    before = contents(out)
    done = attempt(*flags, *change.split(), "--out", out)
    assert done.returncode == 2 and "different run" in done.stderr
    assert change.split()[0].replace("no-", "") in done.stderr
    assert contents(out) == before


def test_it_leaves_a_strangers_files_alone(flags, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine\n")
    assert "something other than a run" in attempt(*flags, "--out", tmp_path).stderr
    assert (tmp_path / "metrics.jsonl").read_text() == "mine\n"


@pytest.mark.slow
def test_a_run_remembers_keep_and_its_intervals_until_they_are_given_again(flags, tmp_path):
    resume = ["--out", tmp_path, "--device", "cpu"]
    options = ["--keep", 6, "--checkpoint-every", 2, "--eval-every", 3, "--eval-rows", 2]
    train(*flags, *resume, *options, "--stop-at", 4)
    train(*resume, "--stop-at", 14)
    assert checkpoint.saved_steps(tmp_path) == [4, 6, 8, 10, 12, 14]
    evaluated = [line for line in metrics(tmp_path) if "val_loss" in line]
    assert [line["step"] for line in evaluated] == [3, 6, 9, 12]
    assert len({line["val_targets"] for line in evaluated}) == 1

    train(*resume, "--keep", 9, "--stop-at", 15)
    shutil.rmtree(checkpoint.folder_for(tmp_path, 15))  # As if it had crashed before saving.
    train(*resume)
    assert checkpoint.saved_steps(tmp_path) == [4, 6, 8, 10, 12, 14, 16, 18, 20]


def test_a_checkpoint_from_a_later_release_is_refused(flags, tmp_path):
    train(*flags, "--out", tmp_path, "--stop-at", 1)
    record = checkpoint.folder_for(tmp_path, 1) / "checkpoint.json"
    record.write_text(record.read_text().replace('"format": 1', '"format": 99'))
    assert "Upgrade shardmill" in attempt(*flags, "--out", tmp_path).stderr


def truncated(data):
    return data[:-20]


def zeroed(data):
    return data[:-20] + bytes(20)


def reseeded(data):
    return data.replace(b'"seed": 0', b'"seed": 1')


def damage(path, how):
    path.write_bytes(how(path.read_bytes()))


def test_checksums_cover_every_other_file_of_a_checkpoint(reference):
    files = contents(checkpoint.folder_for(reference, 20))
    actual = {path.name: hashlib.sha256(data).hexdigest() for path, data in files.items()}
    del actual["checksums.json"]
    assert json.loads(files[checkpoint.folder_for(reference, 20) / "checksums.json"]) == actual


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("checkpoint.json", truncated),
        ("checkpoint.json", reseeded),
        ("checksums.json", zeroed),
        ("config.json", zeroed),
        ("model.safetensors", truncated),
        ("model.safetensors", zeroed),
        ("optimizer.safetensors", zeroed),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_advice_works(flags, reference, tmp_path, name, how):
    train(*flags, "--out", tmp_path, "--stop-at", 6)
    path = checkpoint.folder_for(tmp_path, 6) / name
    damage(path, how)
    done = attempt(*flags, "--out", tmp_path)
    assert done.returncode == 1
    assert str(path) in done.stderr and "Delete that checkpoint" in done.stderr
    shutil.rmtree(path.parent)
    train(*flags, "--out", tmp_path)
    assert weights(tmp_path) == weights(reference)


@pytest.mark.slow
def test_a_damaged_only_checkpoint_promises_no_earlier_one(flags, reference, tmp_path):
    train(*flags, "--out", tmp_path, "--stop-at", 2)
    damage(checkpoint.folder_for(tmp_path, 2) / "model.safetensors", zeroed)
    assert "no earlier checkpoint" in attempt(*flags, "--out", tmp_path).stderr
    shutil.rmtree(checkpoint.folder_for(tmp_path, 2))
    train(*flags, "--out", tmp_path)
    assert weights(tmp_path) == weights(reference)


@pytest.mark.slow
def test_damaged_weights_are_not_exported_sampled_or_fine_tuned(shards, reference, tmp_path):
    out = shutil.copytree(reference, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    path = checkpoint.folder_for(out, 20) / "model.safetensors"
    fine_tune = ["--shards", shards, "--init-from", out, "--seq-len", 32, "--steps", 1]
    path.with_name("optimizer.safetensors").unlink()  # None of the three needs it.
    train(*fine_tune, "--out", tmp_path / "sound")

    damage(path, zeroed)
    for done in (
        attempt("--out", out),
        attempt(*fine_tune, "--out", tmp_path / "damaged"),
        call(sample.main, out),
    ):
        assert done.returncode == 1 and f"Cannot read {path}" in done.stderr
    assert not (out / "model").exists()


@pytest.fixture
def halfway(flags, tmp_path):
    """A run stopped after step 10, on a copy of the reference's data: command, data and folder."""
    shards, out = write_counting(tmp_path / "data"), tmp_path / "run"
    command = [*flags, "--shards", shards, "--out", out]
    train(*command, "--stop-at", 10)
    return command, shards, out


@pytest.mark.slow
def test_a_run_stays_on_its_version_after_a_rebuild_and_pins_it(halfway, reference):
    command, shards, out = halfway
    assert pinned(shards) == {version_of(shards)}
    write_counting(shards, seed=50)
    assert "has been rebuilt" in train(*command).stderr
    assert learned(out) == learned(reference)
    assert pinned(shards) == set()


@pytest.mark.slow
def test_moving_to_newer_data_is_an_explicit_choice(halfway, reference):
    command, shards, out = halfway
    old, new = version_of(shards), version_of(write_counting(shards, seed=50))
    assert "--switch-data" in attempt(*command, "--shards", f"{shards}@{new}").stderr
    train(*command, "--switch-data", "--stop-at", 12)
    assert pinned(shards) == {new}
    assert new in train(*command).stderr
    assert losses(out)[:10] == losses(reference)[:10] and losses(out)[10] != losses(reference)[10]
    stages = json.loads((out / "run.json").read_text())["stages"]
    assert [(s["first_step"], s["sources"][0]["version"]) for s in stages] == [(1, old), (11, new)]


@pytest.mark.slow
def test_a_run_cannot_switch_to_another_tokenizer(halfway):
    command, shards, _ = halfway
    write_counting(shards, identity="other")
    assert "another tokenizer" in attempt(*command, "--switch-data").stderr


@pytest.mark.slow
def test_a_run_follows_its_dataset_to_another_folder(halfway, reference, tmp_path):
    command, shards, out = halfway
    moved = shards.rename(tmp_path / "moved")
    assert "which is gone" in attempt(*command).stderr
    other = write_counting(tmp_path / "other", seed=50)
    assert "different run" in attempt(*command, "--shards", other).stderr
    train(*command, "--shards", moved)
    assert weights(out) == weights(reference)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["", "model", "checkpoints/step-00000020"])
def test_init_from_starts_with_a_runs_weights(shards, reference, tmp_path, part):
    rows = ["--pack", "document", "--seq-len", 32, "--eval-rows", 1000, "--device", "cpu"]
    still = ["--steps", 1, "--lr", 1e-30, "--out", tmp_path]
    train("--shards", shards, "--init-from", reference / part, *rows, *still)
    expected = metrics(reference)[-1]["val_loss"]
    assert metrics(tmp_path)[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_init_from_refuses_a_run_with_another_tokenizer(reference, tmp_path):
    shards = write_counting(tmp_path / "data", identity="other", name="another")
    done = attempt("--shards", shards, "--init-from", reference, "--out", tmp_path / "run")
    assert done.returncode == 2 and "does not match the shards" in done.stderr
