"""Stops a build in which rules that are meant for English took most of a corpus that is not.

The funnel says how much the filters took. Only if that is most of the text is a sample read again,
to find its language.
"""

from collections import Counter
from collections.abc import Sequence

from prep.builder.unit_reader import UnitReader
from prep.builder.units import Unit
from prep.core.documents import FunnelRow
from prep.core.errors import DataError
from prep.steps import Curator
from prep.steps.step import Funnel
from prep.tasks.cache import Job

_WORD_FILTERS = ("gopher_repetition", "gopher_quality", "c4", "fineweb")
_SAMPLED_UNITS = 8
_SAMPLE_BYTES = 32_000_000
_BATCH_BYTES = 1_000_000
_LEAST_ENGLISH = 0.25  # A raw crawl has more, and no other language has as much there.


def check_language(curator: Curator, units: Sequence[Job[Unit]]) -> None:
    names = [step.name for step in curator.listed]
    before_language = names[: names.index("language")] if "language" in names else names
    filters = [position for position, name in enumerate(before_language) if name in _WORD_FILTERS]
    if not (filters and units) or any(
        getattr(step, "keep", None) == ("en",) for step in curator.listed
    ):
        return
    funnel = Funnel(units[0].result().funnel)
    for job in units[1:]:
        funnel.merge(job.result().funnel)
    if not _took_most(funnel.stages, filters):
        return
    sizes = _sampled_languages(Curator(curator.listed[: filters[0]]), units)
    if not sizes:
        return
    ((commonest, _),) = sizes.most_common(1)
    if commonest == "en" and sizes["en"] >= _LEAST_ENGLISH * sizes.total():
        return
    shares = ", ".join(f"{n / sizes.total():.0%} {code}" for code, n in sizes.most_common(5))
    keep = ", ".join(f'"{code}"' for code, n in sizes.most_common() if n >= sizes.total() / 100)
    raise DataError(
        f"The rules for English took most of a corpus that is not English (a sample is {shares}), "
        f'so nothing was published. Put {{ step = "language", keep = [{keep}] }} before '
        f"{names[filters[0]]} in clean.steps, with the languages that you want. The filters then "
        "follow each document's language."
    )


def _took_most(stages: Sequence[FunnelRow], filters: Sequence[int]) -> bool:
    """Step `n` gets what is left in row `n`, since the first row is what was read."""
    taken = sum(stages[n]["bytes"] - stages[n + 1]["bytes"] for n in filters)
    return taken > stages[filters[0]]["bytes"] / 2


def _sampled_languages(earlier_steps: Curator, units: Sequence[Job[Unit]]) -> Counter[str]:
    from prep.steps.language import Language

    sampled, sizes = units[:: -(-len(units) // _SAMPLED_UNITS)], Counter[str]()
    for job in sampled:
        seen = 0
        for documents in UnitReader(job.input, earlier_steps).curated(_BATCH_BYTES):
            sizes += Language().load().bytes_by_language(documents.texts)
            if (seen := seen + len(documents.segments.values)) > _SAMPLE_BYTES / len(sampled):
                break
    return sizes
