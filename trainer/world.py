"""The ranks of one job: joining them, agreeing on things, and failing with one voice."""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from prep.errors import ShardmillError, UsageError

T = TypeVar("T")

_PATIENCE = timedelta(minutes=30)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    store: Store | None = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def device(self, kind: str | None) -> torch.device:
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if kind == "cpu" or (kind is None and not gpus):
            return torch.device("cpu")
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if gpus < ranks:
            raise UsageError(
                f"Each rank needs a GPU, and torch sees {gpus} for the {ranks} on this machine. "
                "Lower --nproc_per_node, or pass --device cpu."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        return device

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def most(self, value: int) -> int:
        """The largest of the ranks' values. It travels between CPUs, so no GPU waits."""
        values = torch.tensor(int(value))
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)

    def wait(self) -> None:
        """Until every rank is here."""
        self.most(0)

    def decide(self, choose: Callable[[], T]) -> T:
        """Call `choose` on rank 0 alone. Every rank gets its result, or its failure."""
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome[0] = choose()
            except ShardmillError as error:
                outcome[0] = error
        if self.size > 1:
            dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        result: T = outcome[0]
        if isinstance(result, ShardmillError):
            raise result
        return result

    def fail(self, message: str, code: int) -> int:
        """Of the ranks on this machine that fail, only the first says why."""
        node, first = os.environ.get("GROUP_RANK", "0"), True
        with contextlib.suppress(dist.DistError):
            first = self.store is None or self.store.add(f"failing/{node}", 1) == 1
        if first:
            print(message, file=sys.stderr, flush=True)
            _point_to_message()
        if self.store is not None:
            with contextlib.suppress(dist.DistError):
                # torchrun ends every rank when one exits, so none leaves until it has been said.
                if first:
                    self.store.set(f"said/{node}", "")
                self.store.wait([f"said/{node}"], timedelta(seconds=10))
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                os._exit(code)  # An orderly exit would wait on collectives that will never end.
        return code


def _point_to_message() -> None:
    """torchrun follows any failure with a long report of its own, which ends with this text."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        text = "The trainer has said what went wrong, just above this report from torchrun."
        with contextlib.suppress(OSError), open(path, "w") as file:
            extra = {"py_callstack": text, "timestamp": str(int(time.time()))}
            json.dump({"message": {"message": text, "extraInfo": extra}}, file)


@contextlib.contextmanager
def join() -> Iterator[World]:
    """The job that torchrun started, or a world of one without it."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World()
        return
    shared, rank, size = next(rendezvous("env://", timeout=_PATIENCE))
    store = PrefixStore(f"attempt-{_attempt(shared, rank, size)}", shared)
    if sys.platform == "linux" and os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # One machine needs no outside address.
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    yield World(rank, size, store)
    dist.destroy_process_group()


def _attempt(store: Store, rank: int, size: int) -> int:
    """A number that this start of the ranks shares, and no earlier start had.

    torchrun keeps its store across restarts, so new ranks would dial the dead ones' addresses.
    Its own restart count will not do, because it differs between machines.
    """
    if rank > 0:
        attempt = int(store.get(f"ticket/{store.add('tickets', 1)}"))
        store.add(f"joined/{attempt}", 1)
        return attempt
    attempt, answered = store.add("attempts", 1), 0
    deadline = time.monotonic() + _PATIENCE.total_seconds()
    while store.add(f"joined/{attempt}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not all {size} ranks started within {_PATIENCE}.")
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"ticket/{answered}", str(attempt))
        time.sleep(0.02)
    return attempt


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and SIGINT in a list, so that the step in progress can end."""
    caught: list[int] = []
    before = {
        kind: signal.signal(kind, lambda number, _: caught.append(number))
        for kind in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        yield caught
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
