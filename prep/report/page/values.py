"""The top domains and languages, and the commonest values of other columns of text."""

from dataclasses import dataclass

from prep.dataset import Split
from prep.dataset.columns import column_types
from prep.report.columns import COUNTED_TYPES, Counts, count_values
from prep.steps.url import host_of

_TITLES = ("Top domains", "Languages")


@dataclass(frozen=True)
class Values:
    title: str
    column: str
    counts: Counts


def describe_values(split: Split) -> list[Values]:
    found = []
    for name, type in column_types(split.shards).items():
        last_word = name.lower().replace(".", "_").rpartition("_")[2]
        if type == "text" and last_word == "url":
            found.append(Values("Top domains", name, count_values(split, name, _domain)))
        elif type in COUNTED_TYPES:
            counts = count_values(split, name)
            title = "Languages" if last_word in ("language", "lang") else name
            # Ids and titles have no commonest values.
            if title in _TITLES or any(each.documents > 1 for each in counts.commonest):
                found.append(Values(title, name, counts))
    found.sort(key=lambda each: each.title not in _TITLES)
    return [each for each in found if each.counts.commonest]


def _domain(url: str) -> str:
    return host_of(url).removeprefix("www.")
