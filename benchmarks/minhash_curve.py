"""How often near deduplication drops an edited copy of a real page.

    python -m benchmarks.minhash_curve PAGES [--copies N]

Each copy has some words replaced, or its end cut off. Its similarity to the page is measured
exactly, with plain Python sets.
"""

import argparse
import random
import re
import textwrap
from itertools import pairwise

import numpy as np

from benchmarks.pages import MB, every_nth, read_pages
from prep.core import sketches
from prep.core.ragged import Texts
from prep.recipe.settings import MinHashSettings
from prep.steps.minhash import sketched

SETTINGS = MinHashSettings()
BORDERS = [0.1, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1]
FEWEST_WORDS = 50

_KANA_AND_HAN = "\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fff"
_WORD = re.compile(rf"([{_KANA_AND_HAN}]|[^\W_{_KANA_AND_HAN}]+)")


def ngrams(text: str) -> set[tuple[str, ...]]:
    words = _WORD.findall(text.casefold())
    return set(zip(*(words[start:] for start in range(SETTINGS.ngram)), strict=False))


def edited(text: str, rng: random.Random) -> str:
    parts, loss = _WORD.split(text), rng.random() ** 2 * 0.8  # The odd parts are the words.
    if rng.random() < 0.5:
        return "".join(parts[: round(len(parts) * (1 - loss))])
    places = range(1, len(parts), 2)
    for place in rng.sample(places, round(len(places) * loss / 4)):
        parts[place] = parts[rng.choice(places)]
    return "".join(parts)


def reformatted(text: str) -> str:
    return textwrap.fill(text.upper(), 60, break_long_words=False)


def is_dropped(page: str, copies: list[str]) -> np.ndarray:
    """For each copy: whether it shares a band with the page, and whether it is then dropped."""
    rows = sketched(Texts.of(map(str.encode, [page, *copies])), SETTINGS)
    bands, sketch = np.hsplit(rows, [SETTINGS.bands])
    shares_band = (bands[1:] == bands[0]).any(axis=1)
    holds = sketches.similarity(sketch[:1], sketch[1:]) >= sketch[0, sketches.THRESHOLD]
    holds &= ~sketches.are_told_apart(sketch[:1], sketch[1:])
    return np.array([shares_band, shares_band & holds])


def print_curve(pages: list[str], copies: int) -> None:
    rng, similarity, found = random.Random(0), [], []
    for page in pages:
        own, edits = ngrams(page), [edited(page, rng) for _ in range(copies)]
        similarity += [len(own & other) / len(own | other) for other in map(ngrams, edits)]
        found.append([*is_dropped(page, edits), is_dropped(page, [*map(reformatted, edits)])[1]])
    similarity, (by_band, as_edited, as_reformatted) = np.array(similarity), np.hstack(found)

    print(f"{len(pages):,} pages\n")
    print("| Similarity | Pairs | Dropped | Also re-wrapped and in capitals | `threshold = 0` |")
    print("|---" + "|--:" * 4 + "|")
    for low, high in pairwise(BORDERS):
        if (which := (low <= similarity) & (similarity < high)).any():
            shares = (f"{one[which].mean():.1%}" for one in (as_edited, as_reformatted, by_band))
            print(f"| {low} to {high} | {which.sum():,} | {' | '.join(shares)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages")
    parser.add_argument("--copies", type=int, default=10, help="of each page")
    args = parser.parse_args()

    pages = [page.decode() for page in every_nth(read_pages(args.pages), 5 * MB)]
    pages = [page for page in pages if len(_WORD.findall(page)) >= FEWEST_WORDS]
    print_curve(pages, args.copies)


if __name__ == "__main__":
    main()
