"""The process group: setting it up, its collectives, and reporting a failure only once."""

import contextlib
import fcntl
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from prep.core.errors import ShardmillError

T = TypeVar("T")

_TIMEOUT = timedelta(minutes=30)
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's address: see netdevice(7).


@dataclass(frozen=True)
class World:
    """This process's place among the ranks. `World()` is a single process."""

    rank: int = 0
    size: int = 1
    store: Store | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def all_reduce_max(self, value: int) -> int:
        """The largest of the ranks' values. It is reduced on the CPU, so no GPU waits for it."""
        values = torch.tensor(int(value))
        if self.size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return int(values)

    def run_on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 alone. Every rank gets its result, or its failure."""
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = function()
            except ShardmillError as error:
                outcome[0] = error
        if self.size > 1:
            dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        result: T = outcome[0]
        if isinstance(result, ShardmillError):
            raise result
        return result

    def run_on_all(self, function: Callable[[], T]) -> T:
        """Call `function` on every rank. If it fails on one, all raise that failure."""
        failure = None
        try:
            result = function()
        except ShardmillError as error:
            failure = error
        failed = self.all_reduce_max(self.size - self.rank if failure else 0)
        if not failed:
            return result
        outcome = [failure]
        if self.size > 1:
            dist.broadcast_object_list(outcome, self.size - failed, device=torch.device("cpu"))
        assert outcome[0] is not None
        raise outcome[0]

    def report_failure(self, message: str, code: int) -> int:
        """Print `message`, unless another rank on this machine failed first. Returns `code`."""
        node, first = os.environ.get("GROUP_RANK", "0"), True
        with contextlib.suppress(dist.DistError):
            first = self.store is None or self.store.add(f"failing/{node}", 1) == 1
        if first:
            print(message, file=sys.stderr, flush=True)
            _write_torchrun_error_file()
        if self.store is not None:
            with contextlib.suppress(dist.DistError):
                # torchrun ends every rank when one exits, so all wait until the message is out.
                if first:
                    self.store.set(f"reported/{node}", "")
                self.store.wait([f"reported/{node}"], timedelta(seconds=10))
                # Without torchrun the store ends with rank 0, and the others may still need it.
                self.store.add("failed", 1)
                deadline = time.monotonic() + (3 if self.rank == 0 else 0)
                while time.monotonic() < deadline and self.store.add("failed", 0) < self.size:
                    time.sleep(0.02)
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                os._exit(code)  # An orderly exit would wait on collectives that will never end.
        return code


def _write_torchrun_error_file() -> None:
    """torchrun prints a long report after any failure. Make it end by pointing to our message."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        text = "The trainer has said what went wrong, just above this report from torchrun."
        with contextlib.suppress(OSError), open(path, "w") as file:
            extra = {"py_callstack": text, "timestamp": str(int(time.time()))}
            json.dump({"message": {"message": text, "extraInfo": extra}}, file)


@contextlib.contextmanager
def init_world() -> Iterator[World]:
    """Join the process group that torchrun started. Without torchrun there is a single rank."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield World()
        return
    shared, rank, size = next(rendezvous("env://", timeout=_TIMEOUT))
    store = PrefixStore(f"attempt-{_agree_on_attempt(shared, rank, size)}", shared)
    if sys.platform == "linux" and (interface := _gloo_interface(store, rank, size)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    yield World(rank, size, store)
    dist.destroy_process_group()


def _gloo_interface(store: Store, rank: int, size: int) -> str | None:
    """The network interface that leads to rank 0's machine. None if that has no IPv4 address.

    Left alone, Gloo binds to the host name's address, which Debian and Ubuntu map to 127.0.1.1.
    For the same reason `MASTER_ADDR` may mean loopback on the master itself, so the ranks there
    use the address by which the other machines know it.
    """
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        return "lo"
    try:
        master = socket.gethostbyname(os.environ["MASTER_ADDR"])
    except socket.gaierror:
        master = ""
    store.set(f"master/{rank}", master)
    others = (store.get(f"master/{other}").decode() for other in range(size))
    outside = next((each for each in chain([master], others) if not each.startswith("127.")), None)
    if outside is None:
        return "lo"
    return _interface_toward(outside) if outside else None


def _interface_toward(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # This only picks a route: no packet is sent.
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # The interface has no IPv4 address.
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if answer[20:24] == own:
                    return name
    return None


def _agree_on_attempt(store: Store, rank: int, size: int) -> int:
    """A number that all ranks agree on, and that differs after each restart by torchrun.

    It prefixes our keys in the store. torchrun keeps the store across restarts, so without it new
    ranks would connect to the dead ones' addresses. torchrun's own restart count differs between
    machines, so rank 0 picks the number: each other rank takes a ticket, and rank 0 answers it.
    """
    if rank > 0:
        attempt = int(store.get(f"ticket/{store.add('tickets', 1)}"))
        store.add(f"joined/{attempt}", 1)
        return attempt
    attempt, answered = store.add("attempts", 1), 0
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    while store.add(f"joined/{attempt}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not all {size} ranks started within {_TIMEOUT}.")
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"ticket/{answered}", str(attempt))
        time.sleep(0.02)
    return attempt
