"""`open_dataset`, for a folder or a URL."""

import os
from pathlib import Path

from prep.dataset.mix import Mix, is_mix
from prep.dataset.reader import Dataset
from prep.dataset.remote.cache import Cache
from prep.dataset.remote.opening import open_url
from prep.dataset.remote.urls import Url, is_url
from prep.dataset.versions import split_version


def open_dataset(
    location: str | os.PathLike[str],
    *,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_gb: float | None = None,
) -> Dataset | Mix:
    """Open one version of a dataset or a mix: a folder or a URL, with or without `@VERSION`.

    Builds do not disturb it, and on a disk nor does gc. A URL's files are fetched as they are
    needed, into a cache of at most `cache_gb` gigabytes under `cache_dir`.
    """
    if is_url(location):
        return open_url(Url.parse(os.fspath(location)), Cache.open(cache_dir, cache_gb))
    folder, version = split_version(os.fspath(location))
    return (Mix if is_mix(location) else Dataset)(Path(folder), version)
