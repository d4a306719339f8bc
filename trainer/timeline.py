"""The values of `--stage` and `--decay`, which count in steps or in shares of the run.

A run saves them as text, in one standard spelling, so that `--extend` can apply a share anew.
"""

import argparse
import math
import re
from dataclasses import dataclass
from decimal import Decimal

STAGE_EXAMPLE = "80%:web=0.3,code=0.7"


def steps_or_share(text: str) -> str:
    """An argparse type: `2000`, `2e3`, `20%` or `0.2`. Gives `2000` or `20%`."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?(?:e\d)?) ?(%?)", text.strip())
    if match:
        value = Decimal(match[1])
        percent = value if match[2] else 100 * value if 0 < value < 1 else None
        if percent is not None and percent <= 100:
            return f"{percent.normalize():f}%"
        if percent is None and value >= 1 and value == int(value):
            return str(int(value))
    raise argparse.ArgumentTypeError(
        f"{text!r} is neither steps, which count from 1, nor a share of the run, such as 20%"
    )


def steps_before_decay(decay: str, steps: int) -> int:
    """`--decay 20%` starts at the same step as a stage from 80%, and lasts at least one step."""
    if decay.endswith("%"):
        return min(_share_of(100 - Decimal(decay[:-1]), steps), steps - 1)
    return steps - int(decay)


@dataclass(frozen=True)
class StageFlag:
    """One `--stage FROM:NAME=WEIGHT,...`."""

    start: str
    weights: dict[str, float]

    @classmethod
    def parse(cls, text: str) -> "StageFlag":
        start, colon, mix = text.partition(":")
        parts = [part.rpartition("=") for part in mix.split(",")]
        if not colon or not all(name.strip() for name, _, _ in parts):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not FROM:NAME=WEIGHT,... as in {STAGE_EXAMPLE}"
            )
        weights = {name.strip(): _weight(number, text) for name, _, number in parts}
        if len(weights) < len(parts):
            raise argparse.ArgumentTypeError(f"{text!r} names a source twice")
        if not any(weights.values()):
            raise argparse.ArgumentTypeError(f"{text!r} needs a weight above 0")
        return cls(steps_or_share(start), weights)

    def first_step(self, steps: int) -> int:
        if self.start.endswith("%"):
            return _share_of(Decimal(self.start[:-1]), steps) + 1
        return int(self.start)

    def __str__(self) -> str:
        weights = sorted(self.weights.items())
        return f"{self.start}:" + ",".join(f"{n}={str(w).removesuffix('.0')}" for n, w in weights)


def stage_flag(text: str) -> str:
    """An argparse type that gives the standard spelling."""
    return str(StageFlag.parse(text))


def as_weight(number: str) -> float | None:
    """None unless it is a finite number, 0 or more."""
    try:
        weight = float(number)
    except ValueError:
        return None
    return weight if 0 <= weight < math.inf else None


def _weight(number: str, flag: str) -> float:
    if (weight := as_weight(number)) is None:
        raise argparse.ArgumentTypeError(f"{number!r} in {flag!r} is not a number, 0 or more")
    return weight


def _share_of(percent: Decimal, steps: int) -> int:
    return round(percent * steps / 100)
