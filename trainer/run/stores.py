"""What this process needs to read datasets at URLs, and a run does not save: cache, credentials.

A run names its datasets by their addresses alone. Inside `using`, those are opened with the
credentials and the cache that this command was given.
"""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from prep.dataset import Dataset, Mix
from prep.dataset.fetcher import Fetcher
from prep.dataset.opening import open_url
from prep.store import Location, Store, open_store
from prep.store.cache import Cache


@dataclass
class Stores:
    cache_dir: Path | None = None
    cache_gb: float | None = None
    typed: list[Location] = field(default_factory=list)  # The URLs in --shards, with credentials.
    stop: threading.Event = field(default_factory=threading.Event)
    _opened: dict[tuple[str, str], Dataset | Mix] = field(default_factory=dict)

    def store(self, address: str) -> Store:
        return open_store(self._with_credentials(address))

    def open(self, address: str, version: str) -> Dataset | Mix:
        """Each manifest is read once."""
        if (address, version) not in self._opened:
            opened = open_url(self._with_credentials(address).at(version or None), self._fetcher)
            self._opened[address, version] = self._opened[address, opened.version] = opened
            if isinstance(opened, Mix):
                self._opened |= {(str(d.path), d.version): d for d in opened.sources.values()}
        return self._opened[address, version]

    @cached_property
    def _fetcher(self) -> Fetcher:
        return Fetcher(Cache.open(self.cache_dir, self.cache_gb), self.stop)

    def _with_credentials(self, address: str) -> Location:
        """A mix's credentials serve for its sources too."""
        around = (url for url in self.typed if f"{address}/".startswith(f"{url.address}/"))
        closest = max(around, key=lambda url: len(url.address), default=Location(address))
        return replace(closest, address=address, version=None)


_in_use = ContextVar[Stores]("stores")


@contextlib.contextmanager
def using(stores: Stores) -> Iterator[None]:
    token = _in_use.set(stores)
    try:
        yield
    finally:
        _in_use.reset(token)


def current() -> Stores:
    return _in_use.get(None) or Stores()


def stop_waiting() -> None:
    """From now on, a read that would have to wait for a download fails instead."""
    current().stop.set()
