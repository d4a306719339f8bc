"""The datasets that a run trains on: naming them with `--shards`, and reading their rows."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from prep.core.errors import DataError, ShardmillError, UsageError
from prep.dataset import Dataset, Mix, Rows, open_dataset
from prep.dataset.barred import why_barred
from prep.dataset.manifest import MANIFEST, MIX, version_path
from prep.dataset.versions import current_version, has_version
from prep.store import Disk, Location, is_url
from trainer.cli import display_path
from trainer.model.base import IGNORE
from trainer.run import stores
from trainer.timeline import as_weight

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetRef:
    """One `DIR[@VERSION][=WEIGHT]` of `--shards`, or one source of a mix that it names."""

    path: str  # A folder, or a URL without its credentials.
    version: str = ""  # Until `resolve_shards`, a prefix, or empty for the current version.
    weight: float | None = None
    name: str = field(default="", compare=False)  # The folder's, as typed: it may be a link.
    mix: "DatasetRef | None" = None  # The mix that this is a source of.

    def open(self) -> Dataset:
        if isinstance(opened := self.open_dataset_or_mix(), Mix):
            raise DataError(f"{self} was a dataset, and is now a mix.")
        return opened

    def open_dataset_or_mix(self) -> Dataset | Mix:
        if is_url(self.path):
            return stores.current().open(self.path, self.version)
        return open_dataset(f"{self.path}@{self.version}" if self.version else self.path)

    def exists(self) -> bool:
        if is_url(self.path):
            return has_version(stores.current().store(self.path), self.version)
        return Path(self.path, version_path(self.version)).exists() or (
            self.current_version() == self.version
        )

    def current_version(self) -> str | None:
        """The version that the folder serves now. None if it holds no readable dataset."""
        try:
            if is_url(self.path):
                return current_version(stores.current().store(self.path))
            return open_dataset(self.path).version
        except ShardmillError:
            return None

    def __str__(self) -> str:
        weight = "" if self.weight is None else f"={self.weight:g}"
        return f"{display_path(self.path)}@{self.version}{weight}"


def parse_shards(arguments: Sequence[str]) -> list[DatasetRef]:
    datasets = [_parse_ref(text) for text in arguments]
    if len({ref.weight is None for ref in datasets}) > 1:
        raise UsageError("Give every dataset in --shards a weight, or none of them.")
    if datasets and all(ref.weight == 0 for ref in datasets):
        raise UsageError("At least one weight in --shards must be above 0.")
    return datasets


def _parse_ref(text: str) -> DatasetRef:
    text = text.removeprefix("file://")
    if is_url(text):
        url, weight = _parse_url(text)
        return DatasetRef(url.address, url.version or "", weight, url.name)
    location, weight = text, None
    if "=" in text and not Path(Location.parse(text).address).is_dir():
        location, _, number = text.rpartition("=")
        weight = _parse_weight(number, text)
    folder = Location.parse(location)
    path, name = str(Path(folder.address).resolve()), Path(os.path.abspath(folder.address)).name
    return DatasetRef(path, folder.version or "", weight, name)


def _parse_url(text: str) -> tuple[Location, float | None]:
    """A query's last key has an `=` of its own, and so may a folder such as `lang=en`."""
    found = re.fullmatch(r"([^?]*|.*[?&][^&=]*=[^&]*)=([-+]?[\d.,]+(?:e[-+]?\d+)?%?)", text)
    url = Location.parse(found[1] if found else text)
    return url, _parse_weight(found[2], url.address) if found else None


def _parse_weight(number: str, shown: str) -> float:
    if (weight := as_weight(number)) is None:
        raise UsageError(
            f"--shards {shown}: the weight after = must be a number above 0, "
            "or 0 for a dataset that only a --stage reads."
        )
    return weight


def typed_urls(arguments: Sequence[str]) -> list[Location]:
    return [_parse_url(text)[0] for text in arguments if is_url(text)]


def resolve_shards(requested: Sequence[DatasetRef]) -> tuple[DatasetRef, ...]:
    """The datasets, with each version in full, so that a rebuild cannot change their meaning."""
    datasets = []
    for ref in requested:
        if not isinstance(opened := ref.open_dataset_or_mix(), Mix):
            datasets.append(replace(ref, version=opened.version))
        elif ref.weight is None and len(requested) > 1:
            raise UsageError(
                f"{display_path(ref.path)} is a mix, with weights of its own. To read other data "
                "beside it, give everything in --shards a weight: DIR=WEIGHT."
            )
        else:
            datasets += _sources_of_mix(ref, opened)
    return tuple(datasets)


def _sources_of_mix(ref: DatasetRef, mix: Mix) -> list[DatasetRef]:
    named = replace(ref, version=mix.version)
    scale = 1 if ref.weight is None else ref.weight / sum(mix.weights.values())
    return [
        DatasetRef(str(source.path), source.version, mix.weights[name] * scale, name, named)
        for name, source in mix.sources.items()
    ]


def check_takedowns(datasets: Sequence[DatasetRef]) -> None:
    """Stop before training on a version that holds a document which was taken down."""
    for ref in datasets:
        store = stores.current().store(ref.path) if is_url(ref.path) else Disk(ref.path)
        if finding := why_barred(store, ref.version):
            named = ref.mix or ref
            first = "Build it again. Then" if named.version == named.current_version() else "So"
            raise DataError(
                f"Version {ref.version} of {display_path(ref.path)} {finding}. {first} use the "
                "current version: leave @VERSION out of --shards, and if the run has begun, add "
                "--switch-data."
            )


def as_named(datasets: Sequence[DatasetRef]) -> list[DatasetRef]:
    """What `--shards` named: a mix in place of its sources."""
    mixes = dict.fromkeys(ref.mix for ref in datasets if ref.mix)
    return [*mixes, *(ref for ref in datasets if not ref.mix)]


def describe(datasets: Sequence[DatasetRef]) -> str:
    return " ".join(map(str, as_named(datasets)))


def source_names(datasets: Sequence[DatasetRef]) -> list[str]:
    """What `--stage` and the metrics call each. Folders of one name take their parent's too."""
    short = [ref.name for ref in datasets]
    names = [
        f"{Path(ref.path).parent.name}/{ref.name}" if short.count(ref.name) > 1 else ref.name
        for ref in datasets
    ]
    return [
        f"{name}#{names[: number + 1].count(name)}" if names.count(name) > 1 else name
        for number, name in enumerate(names)
    ]


def newest_dataset() -> DatasetRef:
    """The dataset or mix under data/ that was built last. The demo is the last resort.

    A trial, built with --limit, is only ever trained on by name.
    """
    manifests = [path for name in (MANIFEST, MIX) for path in Path("data").glob(f"*/{name}")]
    if not manifests:
        raise UsageError(
            "There is no dataset under data/. Build one with `make shards DATASET=tinystories`, "
            "or name its folder: --shards DIR."
        )
    trials = [path for path in manifests if re.fullmatch(r".+-first-\d+", path.parent.name)]
    manifests = [path for path in manifests if path not in trials]
    if trials and all(path.parent.name == "demo" for path in manifests):
        trial = max(trials, key=lambda path: path.stat().st_mtime_ns).parent
        raise UsageError(
            f"{trial} is a trial, built with --limit, and data/ has no full dataset. Build that, "
            f"or train on the trial: --shards {trial}."
        )
    newest = max(manifests, key=lambda m: (m.parent.name != "demo", m.stat().st_mtime_ns)).parent
    log.info(f"Using {newest}, the newest dataset under data/.")
    return DatasetRef(str(newest.resolve()), name=newest.name)


def causal_rows(
    datasets: Sequence[DatasetRef], split: str, layout: str | None, seq_len: int
) -> list[Rows]:
    """Each dataset's rows as a causal model reads them, in `layout` or else in its recipe's."""
    rows = []
    for dataset in map(DatasetRef.open, datasets):
        mode = layout or dataset.manifest.pack["mode"]
        causal = True if mode == "pairs" else None
        rows.append(dataset[split].rows(mode=mode, seq_len=seq_len, causal=causal, ignore=IGNORE))
    return rows


def mix_weights(datasets: Sequence[DatasetRef]) -> list[float] | None:
    return [ref.weight for ref in datasets if ref.weight is not None] or None
