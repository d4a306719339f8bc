"""The tables of a recipe, as frozen values. `loading.py` fills them from TOML and flags."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from prep.core.errors import UsageError
from prep.core.formats import RECORD_FORMATS

MB = 1_000_000
CHATML = "chatml"  # The name of the built-in chat template.


def _require(holds: object, message: str) -> None:
    if not holds:
        raise UsageError(message)


@dataclass(frozen=True)
class SourceSettings:
    hub: str | None = None
    config: str | None = None
    revision: str | None = None
    copy: str | None = None  # A local file or clone to read in place of `hub`.
    builtin: Literal["python"] | None = None  # The running Python's own docs and library.
    train: tuple[str, ...] = ()  # Hub splits; without `hub`, paths, globs or URLs.
    val: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()  # Patterns of files to leave out.
    val_fraction: float | None = None  # Unset: the source's own validation split, else 0.01.
    text_field: str = "text"
    target_field: str | None = None
    format: str | None = None
    text_mode: Literal["line", "paragraph", "file"] | None = None
    separator: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    max_record_mb: float = 64
    max_bad: int | str = 0
    skip_damaged: bool = False
    limit: int | None = None
    quoting: Literal["double", "backslash", "none"] | None = None
    columns: tuple[str, ...] = ()  # Of a table with no header.
    records: str | None = None  # The key of the list that holds a JSON object's records.
    messages_field: str | None = None  # In place of `text_field`, for conversations.

    @property
    def fields(self) -> dict[str, str]:
        """The fields to read, by the flag that names each."""
        if self.messages_field is not None:
            return {"--messages-field": self.messages_field}
        target = {} if self.target_field is None else {"--target-field": self.target_field}
        return {"--text-field": self.text_field, **target}

    @property
    def column_names(self) -> list[str]:
        """A command line gives them as one string, with commas."""
        if len(self.columns) == 1:
            return [name.strip() for name in self.columns[0].split(",")]
        return list(self.columns)

    @property
    def records_path(self) -> tuple[str, ...]:
        return tuple(self.records.split(".")) if self.records else ()

    def __post_init__(self) -> None:
        _require(
            self.format in (None, *RECORD_FORMATS),
            f"source.format cannot be {self.format!r}. Choose from {', '.join(RECORD_FORMATS)}.",
        )
        _require(
            self.val_fraction is None or 0 <= self.val_fraction < 1,
            f"source.val_fraction is {self.val_fraction}; it must be at least 0 and below 1.",
        )
        _require(
            not (self.val and self.val_fraction),
            "source.val and source.val_fraction are both set. Keep one.",
        )
        _require(
            not (self.text_mode and self.separator),
            "source.text_mode and source.separator are both set. Keep one.",
        )
        _require(
            self.messages_field is None or (self.text_field, self.target_field) == ("text", None),
            "source.messages_field is set along with a text_field or target_field. Keep one.",
        )
        _require(self.messages_field != "", "source.messages_field is empty. Name the field.")
        _require(
            re.fullmatch(r"\d+|\d*\.?\d+%", str(self.max_bad)),
            f"source.max_bad is {self.max_bad!r}; give a count such as 10 or a share such as 0.1%.",
        )
        _require(0 < self.max_record_mb <= 2000, "source.max_record_mb must be from 0 to 2000.")
        _require(self.limit is None or self.limit > 0, "source.limit must be 1 or more.")


@dataclass(frozen=True)
class MinHashSettings:
    ngram: int = 5  # Words.
    bands: int = 14
    rows: int = 8  # Hash functions in each band.

    FROZEN_FIELDS = "ngram bands rows"

    def __post_init__(self) -> None:
        for key, most in ("ngram", 100), ("bands", 500), ("rows", 100):
            value = getattr(self, key)
            _require(
                1 <= value <= most, f"clean.minhash.{key} is {value}; it must be from 1 to {most}."
            )


@dataclass(frozen=True)
class CleanSettings:
    function: str | None = None  # "file.py:name"
    normalize: Literal["NFC", "NFKC", "NFD", "NFKD"] | None = None
    lowercase: bool = False
    strip: bool = False
    min_chars: int | None = None
    max_chars: int | None = None
    template: str | None = None
    dedup: bool | Literal["near"] = False
    minhash: MinHashSettings = MinHashSettings()  # For dedup = "near".
    exclude: str | None = None  # A file of document hashes.
    where: tuple[Any, ...] = ()  # `prep.steps` checks these two.
    steps: tuple[str | dict[str, Any], ...] = ()

    def __post_init__(self) -> None:
        _require(
            self.dedup == "near" or self.minhash == MinHashSettings(),
            'clean.minhash is set, but it applies only with clean.dedup = "near".',
        )
        _require(
            self.template is None or "{text}" in self.template,
            f"clean.template is {self.template!r}; it must hold {{text}}.",
        )
        _require(
            self.function is None or re.fullmatch(r".+\.py:\w+", self.function),
            f'clean.function is {self.function!r}; write it as "file.py:name".',
        )
        _require(
            self.max_chars is None or self.max_chars >= (self.min_chars or 1),
            "clean.max_chars is below clean.min_chars, so no document could be kept.",
        )


@dataclass(frozen=True)
class TrainTokenizerSettings:
    vocab_size: int
    model: Literal["bpe", "unigram"] = "bpe"
    sample_mb: float = 100
    seed: int = 0
    save: str | None = None  # Unset: `tokenizer.model` in the dataset's folder.


@dataclass(frozen=True)
class TokenizerSettings:
    name: str | None = None  # Unset: GPT-2, unless `train` is given.
    revision: str | None = None
    train: TrainTokenizerSettings | None = None
    eos: bool | str = True
    bos: bool | str = False
    pad: bool | str = True  # True: the tokenizer's own, if it has one.
    unk: str | None = None
    special: tuple[str, ...] = ()
    fast: bool = True  # False: only the reference library encodes.
    chat_template: bool | str = False  # A file, or CHATML. True: the tokenizer's own, else CHATML.

    def __post_init__(self) -> None:
        _require(
            not (self.name and self.train),
            "tokenizer.name and [tokenizer.train] are both set. Keep one.",
        )


@dataclass(frozen=True)
class ShardSettings:
    source_mb: float = 128

    def __post_init__(self) -> None:
        _require(0 < self.source_mb < 1e6, "shard.source_mb must be a size in MB, above 0.")

    @property
    def unit_bytes(self) -> int:
        return max(1, int(self.source_mb * MB))
