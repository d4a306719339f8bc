"""A resolved tokenizer: everything a worker needs, as one value."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from prep.dataset.manifest import TokenizerInfo

# The files that a dataset carries.
DEFINITION = "tokenizer.json"
CONFIG = "tokenizer_config.json"
MODEL = "reference.model"  # When present it decides the ids, and the definition is its conversion.

Library = Literal["tokenizers", "sentencepiece", "bytes"]
Ranges = tuple[tuple[int, int], ...]  # Code points, as (first, one past the last).


@dataclass(frozen=True)
class Tokenizer:
    info: TokenizerInfo
    files: Mapping[str, bytes] = field(repr=False)
    fingerprint: str  # Changes exactly when the ids written to shards could change.
    dtype: Literal["uint16", "int32"]
    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    warnings: tuple[str, ...]
    library: Library  # The reference: the library that defines the right ids.
    fast: bool  # Whether the recipe allows the fast engine.
    # Where the fast engine is not shown to agree. None, until `prepare` vets it, keeps it off.
    suspects: Ranges | None = field(default=None, repr=False)
