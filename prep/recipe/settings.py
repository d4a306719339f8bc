"""The tables of a recipe, as frozen values. `loading.py` fills them from TOML and flags.

A key's annotation says which values it takes, and `convert` holds each given value against that.
A `description` ends the error's sentence "it must be ...". `__post_init__` has only the rules that
involve two keys.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta

from prep.core.columns import RESERVED
from prep.core.errors import UsageError
from prep.core.formats import RECORD_FORMATS

MB = 1_000_000
CHATML = "chatml"  # The name of the built-in chat template.


def between(least: int, most: int) -> Meta:
    return Meta(ge=least, le=most, description=f"a whole number from {least:,} to {most:,}")


def _matching(pattern: str, description: str) -> Meta:
    return Meta(pattern=rf"\A(?:{pattern})\Z", description=description)


_Format = Annotated[str, _matching("|".join(RECORD_FORMATS), f"one of {', '.join(RECORD_FORMATS)}")]
_Fraction = Annotated[float, Meta(ge=0, lt=1, description="a number, at least 0 and below 1")]
_RecordMB = Annotated[
    float, Meta(gt=0, le=2000, description="a size in MB, above 0 and up to 2,000")
]
_Limit = Annotated[int, Meta(ge=1, description="a whole number, 1 or more")]
_UnitMB = Annotated[float, Meta(gt=0, lt=1e6, description="a size in MB, above 0 and below 1e6")]
_FieldName = Annotated[str, Meta(min_length=1, description="a field's name")]
_Function = Annotated[str, _matching(r".+\.py:\w+", 'written as "file.py:name"')]
_Template = Annotated[str, _matching(r"(?s:.*\{text}.*)", "a text with {text}")]
_TopShare = Annotated[float, Meta(gt=0, le=1, description="a share, above 0 and up to 1")]
_Budget = Annotated[float, Meta(ge=1, le=1e18, description="a number of tokens, such as 1e9")]
_CountOrShare = (
    Annotated[int, Meta(ge=0)]
    | Annotated[str, _matching(r"\d+|\d*\.?\d+%", "a count such as 10 or a share such as 0.1%")]
)


def convert(key: str, value: Any, kind: Any) -> Any:
    """A setting's value as this type. One text or path may stand for a list of one."""
    plain = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    given = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(given, str) and get_origin(plain) is tuple:
        given = [given]
    elif isinstance(given, list | tuple):
        given = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in given]
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        parts = list(_parts(kind))
        for meta in parts:
            if isinstance(meta, Meta) and meta.description:
                raise UsageError(f"{key} is {value!r}; it must be {meta.description}.") from None
        choices = [part for part in parts if isinstance(part, str)]
        choices += ["true", "false"] if choices and bool in parts else []
        problem = f"Choose from {', '.join(choices)}" if choices else error
        raise UsageError(f"{key} cannot be {value!r}. {problem}.") from None


def _parts(kind: Any) -> Iterator[Any]:
    """The types, literals and constraints in an annotation, the outer ones first."""
    yield from get_args(kind)
    for part in get_args(kind):
        yield from _parts(part)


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
    val_fraction: _Fraction | None = None  # Unset: the source's own validation split, else 0.01.
    text_field: str = "text"
    target_field: str | None = None
    format: _Format | None = None
    text_mode: Literal["line", "paragraph", "file"] | None = None
    separator: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    max_record_mb: _RecordMB = 64
    max_bad: _CountOrShare = 0
    skip_damaged: bool = False
    limit: _Limit | None = None
    quoting: Literal["double", "backslash", "none"] | None = None
    columns: tuple[str, ...] = ()  # Of a table with no header.
    records: str | None = None  # The key of the list that holds a JSON object's records.
    messages_field: _FieldName | None = None  # In place of `text_field`, for conversations.
    extractor: Literal["resiliparse", "trafilatura"] = "resiliparse"  # Finds a page's main text.
    prompt_field: tuple[_FieldName, ...] = ()  # These two also make a conversation.
    answer_field: tuple[_FieldName, ...] = ()
    keep_fields: tuple[_FieldName, ...] = ()  # Each is a field, or COLUMN=FIELD to rename it.

    @property
    def holds_chats(self) -> bool:
        return bool(self.messages_field or self.prompt_field)

    @property
    def fields(self) -> list[tuple[str, str]]:
        """The fields to read, each after the flag that names it."""
        if self.prompt_field:
            listed = {"--prompt-field": self.prompt_field, "--answer-field": self.answer_field}
            # A command line gives them as one string, with commas.
            split = {f: n[0].split(",") if len(n) == 1 else n for f, n in listed.items()}
            return [(flag, name.strip()) for flag, names in split.items() for name in names]
        if self.messages_field is not None:
            return [("--messages-field", self.messages_field)]
        target = [] if self.target_field is None else [("--target-field", self.target_field)]
        return [("--text-field", self.text_field), *target]

    @property
    def column_names(self) -> list[str]:
        """A command line gives them as one string, with commas."""
        if len(self.columns) == 1:
            return [name.strip() for name in self.columns[0].split(",")]
        return list(self.columns)

    @property
    def kept_columns(self) -> dict[str, str]:
        """The fields in `keep_fields`, by the name of the column that each becomes."""
        return dict(self._kept())

    def _kept(self) -> Iterator[tuple[str, str]]:
        given = self.keep_fields  # A command line gives them as one string, with commas.
        for entry in given[0].split(",") if len(given) == 1 else given:
            column, renames, read = entry.partition("=")
            yield column.strip(), (read if renames else column).strip()

    def _check_kept(self) -> None:
        taken = set()  # SQL ignores the case of a column's name.
        for column, read in self._kept():
            _require(
                column and read and not read.startswith("*"),
                f"source.keep_fields is {list(self.keep_fields)}; each must be a field's name.",
            )
            _require(
                column.lower() not in RESERVED,
                f'source.keep_fields: shardmill has its own column "{column}". To keep the field '
                f'under another name, write "source_{column}={read}".',
            )
            _require(column.lower() not in taken, f'source.keep_fields has "{column}" twice.')
            taken.add(column.lower())

    @property
    def records_path(self) -> tuple[str, ...]:
        return tuple(self.records.split(".")) if self.records else ()

    def __post_init__(self) -> None:
        self._check_kept()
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
        _require(
            bool(self.prompt_field) == bool(self.answer_field),
            "--prompt-field and --answer-field go together. Give both, or neither.",
        )
        _require(
            not self.prompt_field
            or (self.text_field, self.target_field, self.messages_field) == ("text", None, None),
            "source.prompt_field is set along with a text_field, target_field or messages_field. "
            "Keep one.",
        )


@dataclass(frozen=True)
class MinHashSettings:
    ngram: Annotated[int, between(1, 100)] = 5  # Words.
    bands: Annotated[int, between(1, 500)] = 14
    rows: Annotated[int, between(1, 100)] = 8  # Hash functions in each band.
    # The least similarity to a kept document. With 0, sharing a band is enough, and links chain.
    threshold: Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")] = 0.8


@dataclass(frozen=True)
class CleanSettings:
    function: _Function | None = None
    normalize: Literal["NFC", "NFKC", "NFD", "NFKD"] | None = None
    lowercase: bool = False
    strip: bool = False
    min_chars: int | None = None
    max_chars: int | None = None
    template: _Template | None = None
    dedup: bool | Literal["near"] = False
    minhash: MinHashSettings = MinHashSettings()  # For dedup = "near".
    exclude: str | None = None  # A file of document hashes.
    where: tuple[Any, ...] = ()  # `prep.steps` checks these two.
    steps: tuple[str | dict[str, Any], ...] = ()
    dedup_paragraphs: bool = False

    def __post_init__(self) -> None:
        _require(
            self.dedup == "near" or self.minhash == MinHashSettings(),
            'clean.minhash is set, but it applies only with clean.dedup = "near".',
        )
        _require(
            self.max_chars is None or self.max_chars >= (self.min_chars or 1),
            "clean.max_chars is below clean.min_chars, so no document could be kept.",
        )


@dataclass(frozen=True)
class SelectSettings:
    where: tuple[Any, ...] = ()  # As `clean.where`, over columns.
    top: dict[str, _TopShare] = field(default_factory=dict)  # By column.
    tokens: _Budget | None = None

    def __bool__(self) -> bool:
        return bool(self.where or self.top or self.tokens)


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
    bos: bool | str | None = None  # Unset: as the tokenizer's configuration says.
    pad: bool | str = True  # True: the tokenizer's own, if it has one.
    unk: str | None = None
    special: tuple[str, ...] = ()
    fast: bool = True  # False: only the reference library encodes.
    chat_template: bool | str = False  # A file, or CHATML. True: the tokenizer's own, else CHATML.
    markers: Literal["text", "tokens"] | None = None  # Those that the corpus itself spells.
    max_unknown: Annotated[float, Meta(ge=0, le=1, description="a share, from 0 to 1")] = 0.2
    chat_template_kwargs: dict[str, Any] | None = None  # Its variables, such as enable_thinking.

    def __post_init__(self) -> None:
        _require(
            not (self.name and self.train),
            "tokenizer.name and [tokenizer.train] are both set. Keep one.",
        )


@dataclass(frozen=True)
class ShardSettings:
    source_mb: _UnitMB = 128
    keep_text: bool = False  # Of the documents whose ids do not decode to it.

    @property
    def unit_bytes(self) -> int:
        return max(1, int(self.source_mb * MB))
