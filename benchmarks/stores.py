"""Reading from a real S3 server on loopback, with a delay added to each request.

    python -m benchmarks.stores [--peers PYTHON]

It needs SeaweedFS's `weed` on the PATH, and scratch space for eight times the data. Each
measurement has new processes and an empty cache, which may hold a tenth of the data.
"""

import argparse
import contextlib
import multiprocessing
import os
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import prep
from benchmarks.loader import random_dataset
from tests.support.s3 import s3_server
from tests.support.served import cached_bytes
from trainer.data import prefetch

ROWS, SEQ_LEN = 256, 1024  # A step of the 124m model.
RANKS, TOKENS_PER_SECOND, WINDOW = 8, 4e6, 32
CONTEXT = multiprocessing.get_context("forkserver")


@contextlib.contextmanager
def delayed(endpoint: str, seconds: float) -> Iterator[tuple[str, list[int]]]:
    """A proxy's URL, and a list that gains the size of each piece that the server sends."""
    sent: list[int] = []

    def copy(source: socket.socket, sink: socket.socket, is_request: bool) -> None:
        out, into = os.pipe()
        with contextlib.suppress(OSError):
            while size := os.splice(source.fileno(), into, 1 << 20):
                # A download's request arrives in one piece.
                time.sleep(seconds) if is_request else sent.append(size)
                while size:
                    size -= os.splice(out, sink.fileno(), size)
            sink.shutdown(socket.SHUT_WR)
        os.close(out), os.close(into)

    def accept() -> None:
        with contextlib.suppress(OSError):
            while True:
                client = listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2])))
                for ends in (client, server, True), (server, client, False):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", sent


@dataclass(frozen=True)
class Job:
    url: str
    ranks: int = 1
    steps: int | None = None  # By default an epoch.
    step_seconds: float = 0  # How long a GPU would work on each batch.
    window: int = WINDOW


def read(job: Job, rank: int, env: dict[str, str], cache_gb: float, barrier: Any, out: Any) -> None:
    """Puts out the seconds to the first batch, the seconds after it, and those spent waiting."""
    os.environ.update(env)
    barrier.wait()
    began = time.perf_counter()
    rows = prep.open_dataset(job.url, cache_gb=cache_gb)["train"].rows(seq_len=SEQ_LEN)
    batches = prep.Batches(
        rows, ROWS, shuffle_window=job.window, positions=False, rank=rank, world_size=job.ranks
    )
    steps = job.steps or batches.batches_per_epoch
    feed = prefetch(batches, 0, steps)
    next(feed)
    barrier.wait()
    first, waits = time.perf_counter(), []
    for _ in range(1, steps):
        time.sleep(job.step_seconds)
        asked = time.perf_counter()
        next(feed)
        waits.append(time.perf_counter() - asked)
        barrier.wait()  # As the all-reduce of the gradients does.
    out.put((first - began, time.perf_counter() - first, waits))


def measure(job: Job, env: dict[str, str], cache: int, sent: list[int]) -> dict[str, float]:
    sent.clear()
    barrier, out, peak = CONTEXT.Barrier(job.ranks), CONTEXT.Queue(), 0
    with tempfile.TemporaryDirectory() as home:
        env = env | {"XDG_CACHE_HOME": home}
        ranks = [
            CONTEXT.Process(target=read, args=(job, rank, env, cache / 1e9, barrier, out))
            for rank in range(job.ranks)
        ]
        for rank in ranks:
            rank.start()
        while out.empty():
            if any(rank.exitcode for rank in ranks):
                barrier.abort()
                raise SystemExit("A rank failed.")
            peak = max(peak, cached_bytes(Path(home)))
            time.sleep(0.25)
        firsts, seconds, waits = zip(*(out.get() for _ in ranks), strict=True)
        for rank in ranks:
            rank.join()
    return {
        "first": max(firsts),
        "seconds": max(seconds),
        "tokens": (len(waits[0]) + 1) * ROWS * SEQ_LEN,
        "rank_waited": max(map(sum, waits)),  # As the trainer's `data_wait` counts it.
        "step_waited": sum(map(max, zip(*waits, strict=True))),  # For each step's slowest rank.
        "bytes": sum(sent),
        "peak": peak,
    }


def upload(client: Any, folder: Path) -> str:
    for path in filter(Path.is_file, folder.rglob("*")):
        key = str(path.relative_to(folder.parent))
        client.put_object(Bucket="bucket", Key=key, Body=path.read_bytes())
    os.sync()  # No measurement pays for these writes.
    return f"s3://bucket/{folder.name}"


@dataclass(frozen=True)
class Bench:
    scratch: Path
    env: dict[str, str]
    client: Any
    sent: list[int]
    cache: int  # Bytes.

    def dataset(self, shards: int, shard_mb: float) -> tuple[Path, str, int]:
        """Its folder, its URL, and the bytes of its ids."""
        size = shards * int(shard_mb * 1e6)
        folder = random_dataset(self.scratch / f"{shards}-of-{shard_mb:g}", size // 2, shards)
        return folder, upload(self.client, folder), size

    def measure(self, job: Job) -> dict[str, float]:
        return measure(job, self.env, self.cache, self.sent)

    def epoch(self, job: Job, size: int) -> "Epoch":
        got = self.measure(job)
        speed = got["tokens"] / (got["first"] + got["seconds"])
        return Epoch(speed, got["bytes"] / size)

    def race(self, python: str, folder: Path, job: Job, size: int, repeats: int) -> None:
        """Whole epochs in turn, from the same ids in files of the same size."""
        script = [python, Path(__file__).parent / "peers/litdata_tokens.py"]
        chunk_bytes = next(folder.rglob("*.bin")).stat().st_size
        copy = self.scratch / f"litdata-{chunk_bytes}"
        subprocess.run([*script, "write", folder, copy, str(chunk_bytes)], check=True)
        url = upload(self.client, copy)
        print(f"Files of {chunk_bytes / 1e6:g} MB; shardmill's window is {job.window}")
        epochs: dict[str, list[Epoch]] = defaultdict(list)
        for _ in range(repeats):
            for ranks in 1, 2:
                epochs[f"shardmill, {ranks} ranks"] += [self.epoch(replace(job, ranks=ranks), size)]
            for workers in "0", "2", "4":
                # Its eviction can race with its reader. It then gets a cache that needs none.
                for cache in self.cache, 2 * size:
                    self.sent.clear()
                    command = [*script, "read", url, str(cache), workers]
                    done = subprocess.run(command, env=os.environ | self.env, capture_output=True)
                    name = f"litdata, {workers} workers and {cache / 1e6:.0f} MB"
                    if not done.returncode:
                        epochs[name] += [
                            Epoch(float(done.stdout.split()[-1]), sum(self.sent) / size)
                        ]
                        break
                    print(f"  {name}: {done.stderr.decode().strip().splitlines()[-1]}")
        for name, rounds in epochs.items():
            print(f"  {name}: {figures(rounds)}")


class Epoch(NamedTuple):
    tokens_per_second: float
    downloaded: float  # As a share of the data's bytes.


def figures(rounds: list[Epoch]) -> str:
    speeds = [epoch.tokens_per_second / 1e6 for epoch in rounds]
    return (
        f"{statistics.median(speeds):.0f}M tokens a second ({min(speeds):.0f} to {max(speeds):.0f} "
        f"in {len(rounds)}), at most {max(epoch.downloaded for epoch in rounds):.3f} of the bytes"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=800)
    parser.add_argument("--shard-mb", type=float, default=4)
    parser.add_argument("--delay-ms", type=float, default=30)
    parser.add_argument("--paced-seconds", type=float, default=60)
    parser.add_argument("--peers", metavar="PYTHON", help="an environment with litdata")
    parser.add_argument("--repeats", type=int, default=3, help="of the race with litdata")
    args = parser.parse_args()
    CONTEXT.set_forkserver_preload(["trainer.data", "prep.store.s3", "s3fs"])

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "s3").mkdir()
        env, client = stack.enter_context(s3_server(scratch / "s3"))
        proxy, sent = stack.enter_context(delayed(env["AWS_ENDPOINT_URL"], args.delay_ms / 1000))
        env |= {"AWS_ENDPOINT_URL": proxy, "AWS_EC2_METADATA_DISABLED": "true"}
        bench = Bench(scratch, env, client, sent, int(args.shards * args.shard_mb * 1e6) // 10)

        for shards in args.shards // 8, args.shards:
            folder, url, size = bench.dataset(shards, args.shard_mb)
            got = bench.measure(Job(url, steps=1))
            windows = got["bytes"] / (WINDOW * args.shard_mb * 1e6)
            print(f"First batch of {shards} shards: {got['first']:.2f} s, {windows:.2f} windows")

        step_seconds = ROWS * SEQ_LEN / TOKENS_PER_SECOND * 0.95  # The barrier takes the rest.
        for name, place in ("the store", url), ("a disk", str(folder)):
            steps = round(args.paced_seconds / step_seconds)
            got = bench.measure(Job(place, RANKS, steps, step_seconds))
            print(
                f"{RANKS} ranks at {got['tokens'] / got['seconds'] / 1e6:.1f}M tokens a second "
                f"from {name}: the worst rank waits {got['rank_waited'] / got['seconds']:.2%} of "
                f"the time, and each step's slowest {got['step_waited'] / got['seconds']:.2%}"
            )
        got = bench.measure(Job(url, RANKS))
        print(
            f"An epoch on {RANKS} ranks: {got['bytes'] / size:.3f} of the bytes, through a cache "
            f"of {got['peak'] / 1e6:.0f} MB"
        )

        if args.peers:
            bench.race(args.peers, folder, Job(url), size, args.repeats)
            # Both tools' default files are about this large. litdata shuffles within one of them.
            folder, url, size = bench.dataset(args.shards // 16, args.shard_mb * 16)
            # Even a window of one needs room for seven files, which may be more than a tenth.
            bench = replace(bench, cache=max(bench.cache, int(7.5 * args.shard_mb * 16e6)))
            bench.race(args.peers, folder, Job(url, window=1), size, args.repeats)


if __name__ == "__main__":
    main()
