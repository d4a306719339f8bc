"""Reading from a real S3 server on loopback, with a delay added to each request.

    python -m benchmarks.stores [--peers PYTHON]

It needs SeaweedFS's `weed` on the PATH, and scratch space for four times the data. Each measurement
has new processes and an empty cache, which may hold a tenth of the data.
"""

import argparse
import contextlib
import multiprocessing
import os
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import prep
from benchmarks.loader import random_dataset
from tests.support.s3 import s3_server
from tests.support.served import cached_bytes
from trainer.data import prefetch

ROWS, SEQ_LEN = 256, 1024  # A step of the 124m model.
RANKS, TOKENS_PER_SECOND = 8, 4e6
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


def read(job: Job, rank: int, env: dict[str, str], cache_gb: float, barrier: Any, out: Any) -> None:
    """Puts out the seconds to the first batch, the seconds after it, and those spent waiting."""
    os.environ.update(env)
    barrier.wait()
    began = time.perf_counter()
    rows = prep.open_dataset(job.url, cache_gb=cache_gb)["train"].rows(seq_len=SEQ_LEN)
    batches = prep.Batches(rows, ROWS, positions=False, rank=rank, world_size=job.ranks)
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
        "waited": sum(map(max, zip(*waits, strict=True))),  # A step waits for its slowest rank.
        "bytes": sum(sent),
        "peak": peak,
    }


def upload(client: Any, folder: Path) -> str:
    for path in filter(Path.is_file, folder.rglob("*")):
        key = str(path.relative_to(folder.parent))
        client.put_object(Bucket="bucket", Key=key, Body=path.read_bytes())
    return f"s3://bucket/{folder.name}"


def litdata(python: str, *arguments: object, env: dict[str, str] | None = None) -> str:
    command = [python, Path(__file__).parent / "peers/litdata_tokens.py", *arguments]
    return subprocess.check_output(list(map(str, command)), env=os.environ | (env or {}), text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=800)
    parser.add_argument("--shard-mb", type=float, default=4)
    parser.add_argument("--delay-ms", type=float, default=30)
    parser.add_argument("--paced-seconds", type=float, default=60)
    parser.add_argument("--peers", metavar="PYTHON", help="an environment with litdata")
    args = parser.parse_args()
    CONTEXT.set_forkserver_preload(["trainer.data", "prep.sources.stores", "s3fs"])

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "s3").mkdir()
        env, client = stack.enter_context(s3_server(scratch / "s3"))
        proxy, sent = stack.enter_context(delayed(env["AWS_ENDPOINT_URL"], args.delay_ms / 1000))
        env |= {"AWS_ENDPOINT_URL": proxy, "AWS_EC2_METADATA_DISABLED": "true"}
        urls, shard_tokens = {}, int(args.shard_mb * 1e6 / 2)
        for shards in args.shards // 8, args.shards:
            folder = random_dataset(scratch / f"shards-{shards}", shards * shard_tokens, shards)
            urls[shards] = upload(client, folder)
        size = sum(
            path.stat().st_size for kind in ("bin", "idx") for path in folder.rglob(f"*.{kind}")
        )
        url, cache = urls[args.shards], size // 10
        print(f"{size / 1e6:,.0f} MB in {args.shards} shards; a cache of {cache / 1e6:,.0f} MB")
        os.sync()

        for shards, each in urls.items():
            got = measure(Job(each, steps=1), env, cache, sent)
            windows = got["bytes"] / (32 * size / args.shards)
            print(f"First batch of {shards} shards: {got['first']:.2f} s, {windows:.2f} windows")

        step_seconds = ROWS * SEQ_LEN / TOKENS_PER_SECOND
        job = Job(url, RANKS, round(args.paced_seconds / step_seconds), step_seconds)
        got = measure(job, env, cache, sent)
        print(f"{RANKS} ranks at 4M tokens a second wait {got['waited'] / got['seconds']:.2%}")

        for ranks in 1, RANKS:
            got = measure(Job(url, ranks), env, cache, sent)
            speed = got["tokens"] / (got["first"] + got["seconds"])
            print(
                f"An epoch on {ranks} ranks: {speed / 1e6:.1f}M tokens a second, "
                f"{got['bytes'] / size:.3f} of the bytes, a peak of {got['peak'] / 1e6:.0f} MB"
            )

        for chunk_mb in (args.shard_mb, 64) if args.peers else ():
            copy = scratch / f"litdata-{chunk_mb:g}"
            litdata(args.peers, "write", folder, copy, int(chunk_mb * 1e6))
            url = upload(client, copy)
            os.sync()
            for workers in 0, 2:
                sent.clear()
                speed = float(litdata(args.peers, "read", url, cache, workers, env=env).split()[-1])
                print(
                    f"litdata, {chunk_mb:g} MB chunks, {workers} workers: {speed / 1e6:.1f}M "
                    f"tokens a second, {sum(sent) / size:.3f} of the bytes"
                )


if __name__ == "__main__":
    main()
