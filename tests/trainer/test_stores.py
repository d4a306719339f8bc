import contextlib
import json
import os
import re
import shutil
import signal

import pytest

from prep import UsageError
from prep.store import cache
from tests.support.by_hand import write_mix
from tests.support.corpus import build_small, sentences, write_jsonl
from tests.support.faults import small_disk
from tests.support.served import bins, downloads, files_of, serve, write_shards
from tests.support.training import (
    SMALL,
    attempt,
    call,
    losses,
    metrics,
    on_ranks,
    torchrun,
    train,
    wait_for_step,
    weights,
)
from trainer import show
from trainer.loop import Step
from trainer.run.checkpoint import saved_steps
from trainer.run.datasets import newest_dataset

pytestmark = pytest.mark.slow

# One epoch: 24 shards of 15 rows, in 60 steps.
FLAGS = [*SMALL, "--pack", "document", "--steps", 60, "--shuffle-window", 3, "--eval-every", 10]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("stored") / "counting", documents=15)


@pytest.fixture(scope="module")
def on_disk(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "on-disk"
    train(*FLAGS, "--shards", folder, "--out", out)
    return out


@pytest.fixture
def url(hub, folder):
    return serve(hub, folder)


@pytest.fixture
def command(url, tmp_path):
    """Its cache holds about two thirds of the data."""
    small = ["--cache-dir", tmp_path / "cache", "--cache-gb", 0.000018]
    return [*FLAGS, "--shards", url, "--out", tmp_path / "run", *small]


def shards_of_steps(out, steps):
    lines = "".join(call(show.main, out, "--step", step, "--json").stdout for step in steps)
    return [json.loads(line)["document"] // 15 for line in lines.splitlines()]


def test_a_url_trains_the_model_of_a_disk_and_evaluation_flushes_nothing(
    hub, command, folder, on_disk, tmp_path
):
    log = train(*command).stderr
    assert "in a window of 3 shards" in log
    assert "`prep gc` may remove version" in log
    assert weights(tmp_path / "run") == weights(on_disk)
    assert metrics(tmp_path / "run")[-1]["val_loss"] == metrics(on_disk)[-1]["val_loss"]
    assert downloads(hub, folder) == dict.fromkeys(range(24), 1)
    assert shards_of_steps(tmp_path / "run", [7]) == shards_of_steps(on_disk, [7])


def test_a_run_resumes_on_new_machines_and_fetches_nothing_behind_it(
    hub, command, folder, on_disk, tmp_path
):
    train(*command, "--stop-at", 40)
    hub.requests.clear()
    for rank in on_ranks(2, *command, "--cache-dir", tmp_path / "empty"):
        assert rank.returncode == 0, rank.stderr
    assert losses(tmp_path / "run") == pytest.approx(losses(on_disk), abs=1e-3)
    assert downloads(hub, folder) == dict.fromkeys(shards_of_steps(on_disk, range(41, 61)), 1)


def test_a_run_keeps_the_default_window_of_a_url_when_its_data_moves_to_a_disk(hub, tmp_path):
    folder = write_shards(tmp_path / "many", train=40, documents=5)
    flags = [*SMALL, "--steps", 10, "--out"]
    train(*flags, tmp_path / "moved", "--shards", serve(hub, folder), "--stop-at", 4)
    train(*flags, tmp_path / "moved", "--shards", folder)
    train(*flags, tmp_path / "local", "--shards", folder, "--shuffle-window", 32)
    train(*flags, tmp_path / "global", "--shards", folder)
    assert losses(tmp_path / "moved") == losses(tmp_path / "local") != losses(tmp_path / "global")
    changed = attempt(*flags, tmp_path / "global", "--shards", folder, "--shuffle-window", 4)
    assert (changed.returncode, "--shuffle-window" in changed.stderr) == (2, True)


def test_a_mix_at_a_url_trains_in_stages_as_on_a_disk(hub, tmp_path):
    for seed, name in enumerate(("web", "code")):
        write_shards(tmp_path / "mix" / name, train=6, documents=15, seed=seed)
    mix = write_mix(tmp_path / "mix", web=3, code=1)
    flags = [*FLAGS, "--steps", 20, "--stage", "10:web=1,code=4"]
    train(*flags, "--shards", mix, "--out", tmp_path / "here")
    train(*flags, "--shards", serve(hub, mix), "--out", tmp_path / "there")
    assert weights(tmp_path / "there") == weights(tmp_path / "here")


def test_evaluation_says_how_large_a_cache_would_keep_its_shards(hub, tmp_path):
    folder = write_shards(tmp_path / "much", val=3, documents=15)
    flags = [*FLAGS, "--steps", 30, "--shards", serve(hub, folder), "--cache-gb"]
    log = train(*flags, 0.000018, "--out", tmp_path / "a", "--stop-at", 10).stderr
    advised = re.search(r"--cache-gb (\S+) would keep them", log)[1]
    hub.requests.clear()
    train(*flags, advised, "--out", tmp_path / "b", "--cache-dir", tmp_path / "empty")
    assert downloads(hub, folder, "val") == dict.fromkeys(range(3), 1)


def test_a_cache_too_small_is_refused_and_leaves_no_run(hub, command, tmp_path):
    refused = attempt(*command, "--cache-gb", 0.000005)
    assert refused.returncode == 2
    assert "A window of 3 shards" in refused.stderr
    assert "Pass --cache-gb" in refused.stderr
    assert not hub.bytes_sent("shards/")
    train(*command, "--shuffle-window", 2, "--stop-at", 1)


@pytest.mark.parametrize(
    ("status", "code", "message"), [(503, 75, "Cannot reach"), (404, 1, "`prep gc` may have")]
)
def test_a_store_that_fails_ends_in_a_checkpoint_and_the_run_resumes(
    hub, command, folder, on_disk, tmp_path, status, code, message
):
    shards, out = shards_of_steps(on_disk, range(1, 41)), tmp_path / "run"
    last_good = shards.index(shards[-1]) // 6
    hub.fail(bins(folder)[shards[-1]], status, times=10_000)
    stopped = attempt(*command)
    assert (stopped.returncode, message in stopped.stderr) == (code, True), stopped.stderr
    assert f"saved after step {last_good}," in stopped.stderr
    assert saved_steps(out) == [last_good]
    hub.faults.clear()
    train(*command)
    assert (losses(out), weights(out)) == (losses(on_disk), weights(on_disk))


def test_a_failure_on_one_rank_stops_them_all_with_a_checkpoint(
    hub, command, folder, on_disk, tmp_path
):
    shards = shards_of_steps(on_disk, range(1, 61))
    # A shard that rank 1 is first to read, in a step where rank 0 does not.
    shard = next(s for s in reversed(shards) if shards.index(s) % 6 >= 3)
    hub.fail(bins(folder)[shard], 404, times=10_000)
    ranks = on_ranks(2, *command)
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert "".join(rank.stderr for rank in ranks).count("error: ") == 1
    assert saved_steps(tmp_path / "run")[-1] == shards.index(shard) // 6


def test_a_failure_in_evaluation_keeps_the_steps_before_it(hub, command, folder, tmp_path):
    hub.fail(bins(folder, "val")[1], 404, times=10_000)
    assert "is gone" in attempt(*command).stderr
    assert saved_steps(tmp_path / "run") == [10]


def test_a_last_evaluation_that_failed_is_made_on_resuming(hub, command, folder, on_disk, tmp_path):
    hub.fail(bins(folder, "val")[1], 503, times=10_000)
    assert attempt(*command, "--eval-every", 100).returncode == 75
    assert saved_steps(tmp_path / "run")[-1] == 60
    hub.faults.clear()
    assert "val loss" in train(*command).stdout
    last = metrics(tmp_path / "run")[-1]
    assert (last.keys(), last["val_loss"]) == (
        (expected := metrics(on_disk)[-1]).keys(),
        expected["val_loss"],
    )


def test_a_checkpoint_has_its_tokenizer_though_the_cache_was_deleted(hub, tmp_path, monkeypatch):
    build_small(write_jsonl(tmp_path / "in.jsonl", sentences(300)), built := tmp_path / "built")

    def step(number, *rest):
        if number == 2:
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        return Step(number, *rest)

    monkeypatch.setattr("trainer.loop.Step", step)
    train(*SMALL, "--steps", 3, "--shards", serve(hub, built), "--out", tmp_path / "run")
    [original] = built.glob("tokenizers/*/tokenizer.json")
    assert (tmp_path / "run/model/tokenizer.json").read_bytes() == original.read_bytes()


def test_a_run_switches_away_from_a_store_that_is_down(hub, command, folder, tmp_path):
    train(*command, "--stop-at", 5)
    hub.fail("", 503, times=10_000)
    other = write_shards(tmp_path / "other", train=2, seed=1)
    train(*command, "--switch-data", "--shards", f"{folder}=1", f"{other}=1", "--stop-at", 7)


def test_a_run_with_no_window_is_told_how_to_move_to_a_large_store(url, tmp_path):
    flags = [*SMALL, "--steps", 4, "--cache-gb", 0.000021, "--out"]
    train(*flags, tmp_path / "a", "--shards", write_shards(tmp_path / "few", 2), "--stop-at", 2)
    refused = attempt(*flags, tmp_path / "a", "--shards", url, "--switch-data")
    assert "start a new run with --init-from" in refused.stderr
    start = ["--init-from", tmp_path / "a", "--shuffle-window", 2, "--seq-len", 32]
    train(*start, *flags[len(SMALL) :], tmp_path / "b", "--shards", url, "--global-batch", 6)


def test_a_window_that_holds_every_shard_goes_on_from_a_run_with_none(url, folder, tmp_path):
    train(*SMALL, "--steps", 2, "--shards", folder, "--out", tmp_path / "a")
    child = ["--init-from", tmp_path / "a", "--seq-len", 32, "--global-batch", 6, "--steps", 2]
    assert "goes on from where" in train(*child, "--shards", url, "--out", tmp_path / "b").stderr


def test_a_signal_saves_a_checkpoint_without_waiting_for_a_stalled_download(
    hub, command, folder, on_disk, tmp_path
):
    shards, out = shards_of_steps(on_disk, range(1, 21)), tmp_path / "run"
    last_good = shards.index(shards[-1]) // 6
    hub.fail(stalled := bins(folder)[shards[-1]], "hang", times=10_000)
    with torchrun(["--nproc_per_node", 1], *command, "--eval-every", 1) as job:
        wait_for_step(out, last_good, job)
        job.send_signal(signal.SIGTERM)
        job.wait()
    assert saved_steps(out) == [last_good]
    assert sum(stalled in request.path for request in hub.requests) == 1


def test_a_cache_disk_that_fills_up_ends_in_a_checkpoint(command, on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr("prep.dataset.fetcher.WAIT_FOR_ROOM_S", 0.2)
    out = tmp_path / "run"
    with small_disk(tmp_path / "disk") as (disk, remount):
        remount("size=1m")

        def evict(path, plain=cache._evict):
            """Another program takes all the free space, and then all that is freed."""
            evicted = plain(path)
            with contextlib.suppress(OSError), (disk / "theirs").open("ab") as file:
                file.write(bytes(2**20 * evicted))
            return evicted

        with monkeypatch.context() as patch:
            patch.setattr(cache, "_evict", evict)
            stopped = attempt(*command, "--cache-dir", disk)
    assert "is full. Free some space" in stopped.stderr
    assert saved_steps(out)[-1] == len(losses(out))
    assert 10 < len(losses(out)) < 60
    train(*command)
    assert weights(out) == weights(on_disk)


def test_credentials_reach_neither_the_run_nor_the_log(hub, url, tmp_path):
    secret = f"{url.replace('://', '://me:SECRET@')}?sig=SECRET"
    flags = [*FLAGS, "--steps", 4, "--shards", f"{secret}=2", "--out", tmp_path / "run"]
    done = [train(*flags, "--stop-at", 2), train(*flags), attempt(*flags, "--seed", 5)]
    assert all(r.path.endswith("?sig=SECRET") for r in hub.requests)
    assert url in done[0].stderr
    done.append(call(show.main, tmp_path / "run", "--step", 1, "--shards", secret))
    assert (done[-1].returncode, hub.requests[-1].path[-11:]) == (0, "?sig=SECRET")
    assert "SECRET" not in "".join(each.stdout + each.stderr for each in done)
    assert [name for name, data in files_of(tmp_path / "run").items() if b"SECRET" in data] == []


def test_a_bare_shards_passes_over_trials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "demo", "news-first-100":
        write_shards(tmp_path / "data" / name, train=1)
    with pytest.raises(UsageError, match="--shards data/news-first-100"):
        newest_dataset()
    write_shards(tmp_path / "data/news", train=1)
    os.utime(tmp_path / "data/news/manifest.json", (0, 0))
    assert newest_dataset().name == "news"
