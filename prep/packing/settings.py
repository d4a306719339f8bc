"""The [pack] table of a recipe."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class PackSettings:
    mode: Literal["concat", "best_fit", "document", "pairs"] = "concat"
    seq_len: int = 1024
