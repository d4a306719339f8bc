"""What this process needs to read datasets at URLs, and a run does not save: cache, credentials."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from prep.dataset import Dataset, Mix
from prep.dataset.remote.cache import Cache
from prep.dataset.remote.fetcher import stop_waiting
from prep.dataset.remote.opening import open_url
from prep.dataset.remote.urls import Url


@dataclass
class Stores:
    cache_dir: Path | None = None
    cache_gb: float | None = None
    typed: list[Url] = field(default_factory=list)  # The URLs in --shards, with their credentials.
    _cache: Cache | None = None
    _opened: dict[tuple[str, str | None], Dataset | Mix] = field(default_factory=dict)

    def url(self, address: str, version: str = "") -> Url:
        """A mix's credentials serve for its sources too."""
        around = (url for url in self.typed if f"{address}/".startswith(f"{url.address}/"))
        closest = max(around, key=lambda url: len(url.address), default=Url(address))
        return replace(closest, address=address, version=version or None)

    def open(self, address: str, version: str) -> Dataset | Mix:
        """Each manifest is read once."""
        if (address, version) not in self._opened:
            self._cache = self._cache or Cache.open(self.cache_dir, self.cache_gb)
            opened = open_url(self.url(address, version), self._cache)
            self._opened[address, version] = self._opened[address, opened.version] = opened
            if isinstance(opened, Mix):
                self._opened |= {(str(d.path), d.version): d for d in opened.sources.values()}
        return self._opened[address, version]


current = Stores()


@contextlib.contextmanager
def using(stores: Stores) -> Iterator[None]:
    global current
    current = stores
    try:
        yield
    finally:
        current = Stores()
        stop_waiting.clear()
