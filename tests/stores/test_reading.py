import itertools
import multiprocessing
import pickle
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
from torch.utils.data import DataLoader

import prep
from prep.dataset.batches import release_shards
from prep.dataset.fetcher import Fetcher
from prep.dataset.opening import open_url
from prep.store import Location
from prep.store.cache import Cache
from tests.support.by_hand import write_dataset, write_mix
from tests.support.corpus import build_small, manifest_of, sentences, write_jsonl
from tests.support.faults import wait_for
from tests.support.paths import ROOT
from tests.support.plain_rows import epoch_key, numbered, windowed_epoch
from tests.support.served import (
    assert_same,
    bins,
    cached_bytes,
    downloads,
    files_of,
    serve,
    write_shards,
)
from trainer.data import RowDataset, prefetch

pytestmark = pytest.mark.slow

ONE_DOCUMENT = {"mode": "document", "seq_len": 64}
CONCAT = {"mode": "concat", "seq_len": 32}
IN_ORDER = {"window": None, "shuffle": False}
SMALL_CACHE = 70_000  # Bytes: about a third of the dataset.


def batches_of(location, pack=ONE_DOCUMENT, cache_gb=None, window=3, batch=20, **options):
    rows = prep.open_dataset(location, cache_gb=cache_gb)["train"].rows(**pack)
    return prep.Batches(rows, batch, shuffle_window=window, **options)


def test_concat_rows_without_positions_fetch_no_index(hub, url, folder):
    pack = {"mode": "concat", "seq_len": 32}
    here, there = (batches_of(place, pack, positions=False) for place in (folder, url))
    for number in range(here.batches_per_epoch):
        assert_same(there[number], here[number])
    assert not hub.bytes_sent(r"\.idx")


def test_a_url_gives_the_same_of_a_built_dataset_with_its_plans_origins_and_tokenizer(
    hub, tmp_path
):
    out = tmp_path / "built"
    build_small(
        write_jsonl(tmp_path / "in.jsonl", sentences(600)), out, "--set", "pack.mode=best_fit"
    )
    here, there = prep.open_dataset(out), prep.open_dataset(serve(hub, out))
    one, other = (prep.Batches(d["train"].rows(), 4, shuffle_window=2) for d in (here, there))
    for number in range(one.batches_per_epoch):
        assert_same(other[number], one[number])
    assert not hub.bytes_sent(r"\.idx")  # The stored plans say all that a row needs.
    assert [d.tolist() for d in there["train"]] == [d.tolist() for d in here["train"]]
    assert there["train"].origin(321) == here["train"].origin(321)
    assert files_of(there.tokenizer_path) == files_of(here.tokenizer_path) != {}


@pytest.mark.parametrize("causal", [False, True])
def test_a_url_gives_the_same_pairs(hub, tmp_path, causal):
    shards = [list(zip(shard[::2], shard[1::2], strict=True)) for shard in numbered([[5] * 12] * 5)]
    folder = write_dataset(tmp_path / "pairs", shards, pairs=True, pack={"mode": "pairs"})
    pack = {"mode": "pairs", "causal": causal, "seq_len": 16}
    here, there = (batches_of(place, pack, batch=6) for place in (folder, serve(hub, folder)))
    for number in range(6):
        assert_same(there[number], here[number])


def test_a_mix_gives_the_same_batches_and_fetches_a_later_stages_first_window_early(hub, tmp_path):
    for seed, name in enumerate(("web", "code", "late")):
        write_shards(tmp_path / "mix" / name, train=8, seed=seed)
    folder = write_mix(tmp_path / "mix", web=3, code=1, late=1)
    options = {"weights": {"web": 3, "code": 1}, "stages": {600: {"code": 1, "late": 1}}}
    here, there = (batches_of(place, **options) for place in (folder, serve(hub, folder)))
    for number in range(5):
        assert_same(there[number], here[number])
    wait_for(lambda: len(downloads(hub, folder / "late")) >= 3)
    for number in range(5, 50):
        assert_same(there[number], here[number])


def test_a_url_has_a_window_of_32_by_default(url, folder):
    there = batches_of(url, window=None)
    assert there.samples(3)[1].tolist() == windowed_epoch([60] * 40, 32, epoch_key(0, 0, 0))[60:80]


@pytest.mark.parametrize(
    ("pack", "options"),
    [(ONE_DOCUMENT, {}), (ONE_DOCUMENT, IN_ORDER), (CONCAT, IN_ORDER)],
    ids=str,
)
def test_an_epoch_goes_through_a_small_cache_and_fetches_each_shard_once(
    hub, url, folder, tmp_path, pack, options
):
    for _ in batches_of(url, pack, SMALL_CACHE / 1e9, **options).epoch(0):
        assert cached_bytes(tmp_path / "cache") <= SMALL_CACHE
    assert downloads(hub, folder) == dict.fromkeys(range(40), 1)


@pytest.mark.parametrize(("cache_bytes", "most"), [(75_000, 2), (10**6, 1)])
def test_a_shuffled_concat_epoch_fetches_a_shard_again_only_if_the_cache_cannot_keep_it(
    hub, url, folder, tmp_path, cache_bytes, most
):
    """Once for its own rows, and once for the last row of the shard before it."""
    for _ in batches_of(url, CONCAT, cache_bytes / 1e9).epoch(0):
        assert cached_bytes(tmp_path / "cache") <= cache_bytes
    counts = downloads(hub, folder)
    assert (len(counts), max(counts.values())) == (40, most)


@pytest.mark.parametrize("rank", [0, 1])
def test_only_the_rank_that_reads_a_shards_last_row_fetches_the_next_shard_and_early(
    hub, url, folder, rank
):
    batches = batches_of(url, CONCAT, batch=2, rank=rank, world_size=2)
    ends = np.cumsum([s["tokens"] for s in manifest_of(folder)["splits"]["train"]["shards"]])
    for number in itertools.count(200):
        row = batches.samples(number)[1][0]  # Rank 0's.
        first, last = ends.searchsorted([32 * row, 32 * row + 32], side="right")
        near = [batches.samples(n)[1] for n in range(number - 5, number + 200)]
        if first != last and last not in ends.searchsorted(32 * np.ravel(near), side="right"):
            break
    batches[number - 3]
    fetcher = batches.sources[0].split.dataset.cached.fetcher
    wait_for(lambda: not fetcher._threads)
    assert (last in downloads(hub, folder)) == (rank == 0)


def read_in_step(url, rank, barrier):
    batches = batches_of(url, cache_gb=SMALL_CACHE / 1e9, rank=rank, world_size=3)
    for _ in batches.epoch(0):
        barrier.wait(120)


def test_the_ranks_of_a_machine_fetch_each_shard_once_between_them(hub, url, folder):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3)
    ranks = [context.Process(target=read_in_step, args=(url, rank, barrier)) for rank in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 3
    assert downloads(hub, folder) == dict.fromkeys(range(40), 1)


def test_loader_workers_fetch_each_shard_once_between_them(hub, url, folder):
    here, there = batches_of(folder), batches_of(url, cache_gb=SMALL_CACHE / 1e9)
    there[0]  # So that the workers are forked with threads at work, and shards held.
    for number, batch in enumerate(prefetch(there, 0, 120, workers=2)):
        assert_same(batch, here[number])
    assert downloads(hub, folder) == dict.fromkeys(range(40), 1)


def test_a_row_dataset_that_is_read_in_order_fetches_each_shard_once(hub, url, folder):
    here, there = (
        RowDataset(
            prep.open_dataset(place, cache_gb=1e-4)["train"].rows(**ONE_DOCUMENT), shuffle_window=3
        )
        for place in (folder, url)
    )
    for first in range(0, 2400, 20):
        numbers = list(range(first, first + 20))
        assert_same(there.__getitems__(numbers)[-1], here[numbers[-1]])
    assert downloads(hub, folder) == dict.fromkeys(range(40), 1)


def windowed_items(url, cache_gb):
    rows = prep.open_dataset(url, cache_gb=cache_gb)["train"].rows(**ONE_DOCUMENT)
    return RowDataset(rows, shuffle_window=3)


def test_items_that_are_read_at_random_fetch_only_their_own_shards(hub, url, folder):
    items = windowed_items(url, 1)
    for number in 2000, 100, 1200, 700:
        items[number]
    assert len(downloads(hub, folder)) <= 4


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_parent_that_looked_at_some_items_holds_no_shard_while_its_workers_read(url, start):
    items = windowed_items(url, 1)
    items.__getitems__([0, 1, 2])
    wait_for(lambda: len(items._ahead._followers[0].hold.maps) == 12)
    for _ in DataLoader(items, 800, num_workers=1, multiprocessing_context=start):
        pass
    (cache := items.rows.split.dataset.cached.fetcher.cache).clear()
    assert not list(cache.folder.glob("*.shard"))


def test_an_idle_forked_process_does_not_keep_its_parents_window(url, tmp_path):
    batches = batches_of(url)
    batches[0]
    wait_for(lambda: len(list(tmp_path.glob("cache/*/*.shard"))) == 12)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    child = context.Process(target=lambda: (barrier.wait(), barrier.wait()), daemon=True)
    child.start()
    barrier.wait()
    release_shards(batches)
    batches.sources[0].split.dataset.cached.fetcher.cache.clear()
    left = list(tmp_path.glob("cache/*/*.shard"))
    barrier.wait()
    assert len(left) <= 2  # A thread that is gone in the child may have had one in hand.


def test_the_shards_to_come_are_fetched_unasked_and_none_behind(hub, url, folder):
    shards = [row // 60 for row in windowed_epoch([60] * 40, 3, epoch_key(0, 0, 0))]
    batches = batches_of(url, rank=1, world_size=2).at(1200)
    batches[0]
    wait_for(lambda: len(downloads(hub, folder)) == 6)
    to_come = list(dict.fromkeys(shards[1200:]))
    assert set(to_come[:5]) < set(downloads(hub, folder)) < set(to_come[:8])


def test_the_first_batch_waits_for_its_own_window_only(hub, url, folder):
    first = {row // 60 for row in windowed_epoch([60] * 40, 3, epoch_key(0, 0, 0))[:20]}
    for number, name in enumerate(bins(folder)):
        if number not in first:
            hub.fail(name, "hang")
    assert_same(batches_of(url)[0], batches_of(folder)[0])


def test_a_cache_too_small_is_refused_before_any_download_with_a_size_that_works(hub, url, folder):
    with pytest.raises(prep.UsageError, match="window of 3 shards") as refusal:
        batches_of(url, cache_gb=2e-5)
    assert not hub.bytes_sent("shards/")
    advised = float(re.search(r"--cache-gb ([\d.]+)", str(refusal.value))[1])
    assert advised * 1e9 < SMALL_CACHE
    assert sum(1 for _ in batches_of(url, cache_gb=advised).epoch(0)) == 120
    with pytest.raises(prep.UsageError, match=r"Shuffling all of .* needs a cache"):
        batches_of(url, cache_gb=advised, window=0)


def test_rows_may_be_read_in_any_order_through_a_cache_of_a_few_shards(url, folder, tmp_path):
    here, there = (
        prep.open_dataset(place, cache_gb=2.5e-5)["train"].rows(seq_len=32)
        for place in (folder, url)
    )
    scattered = np.random.default_rng(0).permutation(len(here))[:100]
    assert_same(there.batch(scattered), here.batch(scattered))
    assert cached_bytes(tmp_path / "cache") <= 25_000


def test_an_open_dataset_keeps_its_version_when_another_is_published(hub, tmp_path):
    old = write_shards(tmp_path / "old", train=3)
    url = serve(hub, old, "news")
    rows = prep.open_dataset(url)["train"].rows(seq_len=8)
    serve(hub, new := write_shards(tmp_path / "new", train=3, seed=1), "news")
    assert prep.open_dataset(url).version == manifest_of(new)["version"]
    expected = prep.open_dataset(old)["train"].rows(seq_len=8)[5]
    assert_same(pickle.loads(pickle.dumps(rows))[5], expected)
    pinned = prep.open_dataset(f"{url}@{manifest_of(old)['version']}")
    assert_same(pinned["train"].rows(seq_len=8)[5], expected)
    with pytest.raises(prep.UsageError, match="Give all 16 digits"):
        prep.open_dataset(f"{url}@{manifest_of(old)['version'][:6]}")


def test_a_new_version_reuses_the_cached_shards_that_it_kept(hub, tmp_path):
    for count in 4, 5:
        url = serve(hub, folder := write_shards(tmp_path / str(count), train=count), "news")
        assert len(list(prep.open_dataset(url)["train"])) == 60 * count
    assert downloads(hub, folder) == dict.fromkeys(range(5), 1)


@pytest.mark.parametrize(
    "options", [{"ranges": False}, {"ranges": False, "length": False}], ids=str
)
def test_any_web_server_will_do(hub, folder, options):
    pack = {"mode": "concat", "seq_len": 32}
    here, there = batches_of(folder, pack), batches_of(serve(hub, folder, **options), pack)
    for number in range(20):
        assert_same(there[number], here[number])


def test_the_hub_serves_a_private_dataset_by_branch_and_version(hub, folder, monkeypatch):
    files = {f"tokens/{name}": data for name, data in files_of(folder).items()}
    commit = hub.add("me/corpus", files, ref="v1", token="hf_secret")
    with pytest.raises(prep.UsageError, match="set HF_TOKEN"):
        prep.open_dataset("hf://datasets/me/corpus@v1/tokens")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with pytest.raises(prep.UsageError, match='no revision "main"'):
        prep.open_dataset("hf://datasets/me/corpus/tokens")
    for revision in "v1", commit:
        url = f"hf://datasets/me/corpus@{revision}/tokens@{manifest_of(folder)['version']}"
        assert_same(batches_of(url)[4], batches_of(folder)[4])


def test_stopping_one_reader_leaves_another_alone(url, folder, tmp_path):
    stop = threading.Event()
    stopped = open_url(Location.parse(url), Fetcher(Cache.open(tmp_path / "its", 1), stop))
    stop.set()
    with pytest.raises(prep.TryLater, match="Stopped while waiting"):
        stopped["train"][0]
    assert_same(batches_of(url)[0], batches_of(folder)[0])


def test_datasets_that_were_opened_apart_need_room_in_their_cache_together(hub, url, folder):
    places = url, serve(hub, folder, "again")
    rows = [
        prep.open_dataset(p, cache_gb=SMALL_CACHE / 1e9)["train"].rows(**ONE_DOCUMENT)
        for p in places
    ]
    prep.Batches(rows[0], 20, shuffle_window=3)
    with pytest.raises(prep.UsageError, match="each of 2 datasets"):
        prep.Batches(rows, 20, shuffle_window=3)


def test_a_local_dataset_needs_only_numpy_and_makes_no_cache(folder, tmp_path):
    script = f"""
import sys
before = set(sys.modules)
import prep
prep.Batches(prep.open_dataset({str(folder)!r})["train"].rows(), 4, shuffle_window=3)[0]
packages = {{name.partition(".")[0] for name in set(sys.modules) - before}}
print(*sorted(packages - sys.stdlib_module_names))
"""
    env = {"HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["numpy", "prep"], done.stderr
    assert not list(tmp_path.iterdir())
