"""A resolved tokenizer: everything a worker needs, as one value."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Literal

from prep.dataset.manifest import TokenizerInfo
from prep.dataset.text import Decoder
from prep.tokenization.marker_table import MarkerTable

# The files that a dataset carries.
DEFINITION = "tokenizer.json"
CONFIG = "tokenizer_config.json"
MODEL = "reference.model"  # When present it decides the ids, and the definition is its conversion.
GENERATION = "generation_config.json"  # With a chat template: the ids that end a turn.

Library = Literal["tokenizers", "sentencepiece", "bytes"]
Ranges = tuple[tuple[int, int], ...]  # Code points, as (first, one past the last).


@dataclass(frozen=True)
class ChatFormat:
    """A chat template, and what it needs to know of the tokenizer."""

    name: str  # For messages.
    templates: Mapping[str, str]
    variables: Mapping[str, str]  # Such as `eos_token`.
    markers: Mapping[str, int]  # Every special token, and its id.
    strips_left: tuple[str, ...]  # The markers that swallow the white space before them.
    strips_right: tuple[str, ...]
    spaces_only_the_start: bool  # The tokenizer puts a space before a text, but not after a marker.
    context: int | None = None  # The most tokens that the tokenizer's model takes.

    @cached_property
    def digest(self) -> str:
        """Part of a cache key, so a new field must be left out of it unless it is set."""
        table = asdict(self) | {"name": ""}
        del table["context"]  # It decides rows, and no id.
        return hashlib.sha256(json.dumps(table).encode()).hexdigest()[:32]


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
    chat: ChatFormat | None = field(default=None, repr=False)  # Only to encode conversations.
    # Empty for conversations, in which only the template's markers are tokens.
    markers: MarkerTable = field(default_factory=MarkerTable, repr=False)

    @property
    def decoder(self) -> Decoder:
        return Decoder(self.info, self.dtype, self.files[DEFINITION])
