"""The [pack] table of a recipe."""

import difflib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, get_args

from prep.core.errors import UsageError

Mode = Literal["concat", "best_fit", "document", "pairs"]
Overflow = Literal["truncate", "split", "window"]

_LONGEST = 2**31 - 1

# The keys that only some layouts read, and how a user asks for those layouts.
_NEEDS = {
    "overflow": 'mode = "document"',
    "stride": 'mode = "concat", or mode = "document" with overflow = "window"',
    "input_len": 'mode = "pairs"',
    "target_len": 'mode = "pairs"',
    "causal": 'mode = "pairs"',
}


@dataclass(frozen=True)
class PackSettings:
    FROZEN_FIELDS = "mode seq_len stride overflow input_len target_len causal ignore"

    mode: Mode = "concat"
    seq_len: int = 1024
    stride: int | None = None  # Unset: seq_len in `concat`, and half of it for windows.
    overflow: Overflow | None = None  # Unset: "truncate".
    input_len: int | None = None  # Unset: seq_len.
    target_len: int | None = None  # Unset: seq_len.
    causal: bool | None = None  # Unset: pairs make encoder-decoder rows.
    ignore: int = -100
    # The share of conversations' learned tokens that may be too far in to fit. It decides no row.
    max_lost: float = field(default=0.1, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check_choice("mode", self.mode, get_args(Mode))
        if self.overflow is not None:
            _check_choice("overflow", self.overflow, get_args(Overflow))
        if self.causal is not None:
            _check_choice("causal", self.causal, (True, False))
        for key in inapplicable_keys(self.mode, self.overflow):
            if getattr(self, key) is not None:
                raise UsageError(f"pack.{key} needs {_NEEDS[key]}. Remove it, or change the mode.")
        _check_range("seq_len", self.seq_len, 2 if self.causal else 1, _LONGEST)
        for key, most in (
            ("stride", self.seq_len),
            ("input_len", _LONGEST),
            ("target_len", _LONGEST),
        ):
            if getattr(self, key) is not None:
                _check_range(key, getattr(self, key), 1, most)
        if not (isinstance(self.max_lost, Real) and 0 <= float(self.max_lost) <= 1):
            raise UsageError(f"pack.max_lost is {self.max_lost!r}; it must be a share from 0 to 1.")
        if not (isinstance(self.ignore, Integral) and -_LONGEST <= self.ignore < 0):
            raise UsageError(
                f"pack.ignore is {self.ignore!r}; it must be a negative whole number, such as -1 "
                "or -100, so that it is no token's id."
            )

    @classmethod
    def recorded(cls, table: Mapping[str, Any]) -> "PackSettings":
        """The settings in a manifest, to which later releases may have added keys."""
        return cls(**{key.name: table[key.name] for key in fields(cls) if key.name in table})

    def changed(self, **keys: Any) -> "PackSettings":
        """A copy with `keys` changed, and any key that then does not apply reset."""
        table = asdict(self)
        for unknown in keys.keys() - table.keys():
            nearest = difflib.get_close_matches(unknown, table, 1, 0)[0]
            raise UsageError(f'There is no packing key "{unknown}". Did you mean "{nearest}"?')
        new = table | keys
        stale = inapplicable_keys(new["mode"], new["overflow"])
        if (new["mode"], new["seq_len"]) != (self.mode, self.seq_len):
            stale.append("stride")
        table.update(dict.fromkeys(stale), **keys)
        return PackSettings(**table)

    @property
    def step(self) -> int:
        """Tokens from the start of one row to the start of the next, within the same text."""
        return self.stride or (-(-self.seq_len // 2) if self.overflow == "window" else self.seq_len)


def inapplicable_keys(mode: str, overflow: str | None) -> list[str]:
    own = {
        "concat": ["stride"],
        "document": ["overflow", "stride"] if overflow == "window" else ["overflow"],
        "pairs": ["input_len", "target_len", "causal"],
    }.get(mode, [])
    return [key for key in _NEEDS if key not in own]


def _check_choice(key: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise UsageError(f"pack.{key} is {value!r}; choose from {', '.join(map(str, choices))}.")


def _check_range(key: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not (isinstance(value, Integral) and least <= int(value) <= most):
        raise UsageError(
            f"pack.{key} is {value!r}; it must be a whole number from {least:,} to {most:,}."
        )
