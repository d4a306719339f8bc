"""Everything that makes a cache key. Changing what is hashed here has users build again.

    file       its path and signature, and the reading settings       -> its survey, its damage
    unit       tokenizer and cleaning; each range's options, content  -> its shards
    selection  every shard's content, and the selectors' settings     -> what is dropped
    copy       a shard's content, and the documents to drop           -> the shard without them
    lines      a shard's texts                                        -> its long lines
    repeats    every shard's long lines                               -> those to cut
    cut        a shard's content, the lines to cut, the tokenizer     -> the shard without them
    row plan   a shard's index, and the pack settings                 -> its rows

Every name and phrase that is hashed is spelled out here, so renaming something elsewhere cannot
change a key. Steps, selectors and tokenizers pass in their values and the hashes of their files.
Values from higher layers are typed as `Any`, since those layers import this module.

Keys must outlive upgrades. So each kind of settings has a frozen list of the fields of its first
release, and a field that is added later counts only when it is set. tests/test_upgrading.py checks
all this against folders that earlier releases built.
"""

import functools
import hashlib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from datetime import date, datetime
from typing import Any

import msgspec
import xxhash

from prep.core.frozen import to_table

# Raise this when a release gives other documents or ids for the same input and settings.
_REVISION = 1
_PLAIN = (str, int, float, type(None))

StepKey = dict[str, object]


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode([_REVISION, _sorted(parts)]))


def _sorted(part: object) -> object:
    """With the entries of each dict in the order of their names."""
    if isinstance(part, (list, tuple)):
        return [item if isinstance(item, _PLAIN) else _sorted(item) for item in part]
    if isinstance(part, dict):
        return {name: _sorted(part[name]) for name in sorted(part)}
    if is_dataclass(part):
        raise TypeError(f"a {type(part).__name__} needs a frozen list of fields to go in a key")
    return part


def _unsorted(table: Mapping[str, object]) -> msgspec.Raw:
    """Released keys hold a dataclass's fields in their own order."""
    return msgspec.Raw(msgspec.json.encode({name: _sorted(table[name]) for name in table}))


# Tokenizers

# Its ids are in the fingerprint, which so changes if a library starts to encode differently.
PROBE = (
    "The quick brown fox doesn't jump; she'LL pay $1,234.56 (or 100%) on 2024-02-29!\r\n\n"
    "def f(x):\n\treturn {'a': x ** 2}  # <b>&amp;</b>\n        pass   \n"
    "Übergrößen façade naïve cafe\u0301 ﬁ ½ Ｗ\u00a0“quoted” — Привет, κόσμε! "
    "你好，世界。こんにちは 한국어 مرحبا नमस्ते ไทย 🙂👍🏽 \u200b\x07 end "
)


def tokenizer(
    rules: object, prefix: Sequence[int], suffix: Sequence[int], int32: bool, probe_ids: object
) -> str:
    """A tokenizer's fingerprint. `rules` are the parts of its files that decide how it encodes."""
    parts = [rules, prefix, suffix, int32, probe_ids]
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:32]


def tokenizer_settings(name: str, settings: Any, chat_template: object) -> str:
    """Stands for the keys of [tokenizer] that decide which files a dataset carries."""
    fields = "revision eos bos pad unk special"
    return key_of(name, [getattr(settings, field) for field in fields.split()], chat_template)


def between_markers(fingerprint: str) -> str:
    """The fingerprint of the same tokenizer, as it encodes the text inside a conversation."""
    return f"{fingerprint}-between-markers"


def _shard_format(shard_format: Any) -> object:
    return _unsorted(to_table(shard_format, "dtype per_document unk_id"))


# Steps

_STEP_FIELDS = {
    "c4": """min_line_words max_word_chars citations terminal_punctuation lorem_ipsum javascript
        curly_bracket policy min_sentences""",
    "decontaminate": "against ngram fields",
    "fasttext": "model label min_score max_score excerpt_bytes",
    "fineweb": """min_punctuated_lines max_short_lines short_line_chars max_repeated_line_chars
        max_newlines_per_word""",
    "gopher_quality": """min_words max_words min_mean_word_chars max_mean_word_chars
        max_hashes_per_word max_ellipses_per_word max_bullet_lines max_ellipsis_lines
        min_alphabetic_words min_stop_words stop_words""",
    "gopher_repetition": """max_repeated_paragraphs max_repeated_paragraph_chars
        max_repeated_lines max_repeated_line_chars max_top_ngram_chars max_repeated_ngram_chars""",
    "language": "keep min_score excerpt_bytes",
    "pii": "emails ips email_replacement ip_replacement",
    "url": "domains words field",
}
_WHERE_KINDS: dict[type, str] = {
    bool: "_truth",
    int: "_number",
    float: "_number",
    date: "_moment",
    datetime: "_moment",
    str: "_text",
}
_NO_CLEANING: StepKey = {
    **dict.fromkeys(["function", "normalize", "min_chars", "max_chars", "template", "dedup"]),
    **dict.fromkeys(["lowercase", "strip"], False),
}
_FIRST_UNICODE = "14.0.0"  # Python 3.11's. A key that names no version stands for this one.


def cleaning(
    plain: Iterable[Mapping[str, object]],
    listed: Sequence[tuple[str, Mapping[str, object]]],
) -> object:
    """All of [clean] that a unit depends on.

    `listed` has the name and key of each step from `where` and `steps`, and `plain` the keys of
    the others.
    """
    table = dict(_NO_CLEANING)
    for step in plain:
        table |= step
    if listed:
        table["steps"] = [(name, dict(step)) for name, step in listed]
    code = table.pop("code", None)
    return table, code


def step_settings(name: str, step: Any) -> StepKey:
    """For a built-in step. One that reads files puts their hashes in place of their paths."""
    return to_table(step, _STEP_FIELDS[name])


def corrected(key: StepKey) -> StepKey:
    """For a step whose earlier releases may have given another result with these settings."""
    return key | {"revision": 1}


def where(groups: Sequence[Sequence[tuple[str, str, Any]]]) -> StepKey:
    def kind(value: Any) -> str:  # JSON alone would not tell a date from its spelling.
        return _WHERE_KINDS[type(value[0] if isinstance(value, list | tuple) else value)]

    return {"groups": [[(*each, kind(each[2])) for each in group] for group in groups]}


def function_step(name: str, code: object, modules: object, watched: Sequence[str]) -> StepKey:
    return {"name": name, "code": code, "modules": modules, "watch": watched}


def clean_function(name: str, code: object) -> StepKey:
    return {"function": name, "code": code}


def function_inputs(args: object, modules: object, files: object, opens_files: bool) -> StepKey:
    """What a function depends on besides, if anything."""
    inputs = [args, modules, files, opens_files]
    return {"function_inputs": inputs} if any(inputs) else {}


def tidy(normalize: str | None, lowercase: bool, strip: bool) -> StepKey:
    """Normalizing and lowercasing use Python's tables, which grow with each version of Unicode."""
    key: StepKey = {"normalize": normalize, "lowercase": lowercase, "strip": strip}
    if (normalize or lowercase) and unicodedata.unidata_version != _FIRST_UNICODE:
        key["unicode"] = unicodedata.unidata_version
    return key


def length(min_chars: int | None, max_chars: int | None) -> StepKey:
    return {"min_chars": min_chars, "max_chars": max_chars}


def template(text: str, has_other_names: bool) -> StepKey:
    """The first releases did not look whether another name in braces is a field."""
    return {"template": text} | ({"template_names": True} if has_other_names else {})


def chat(template_digest: str) -> StepKey:
    return {"chat": template_digest}


def kept_fields(fields: Mapping[str, str]) -> StepKey:
    return {"keep_fields": dict(fields)} if fields else {}


def minhash_step(settings: Any) -> StepKey:
    return {"dedup": minhash(settings)}


def minhash(settings: Any) -> object:
    """The first releases had no threshold, which is now spelled as 0."""
    table = to_table(settings, "ngram bands rows threshold")
    return _unsorted({name: value for name, value in table.items() if value})


# Recipes

_READING = "text_field target_field format text_mode separator delimiter encoding max_record_mb"
_READING_IF_SET = "quoting columns records messages_field prompt_field answer_field"
# These phrases are hashed, stored in the cache, and shown by --dry-run.
_TOKENIZER_TOPIC = "the tokenizer"
_CLEANING_TOPIC = "the cleaning"
_READING_TOPIC = "the reading settings"
_SPLIT_TOPIC = "the split"
AS_WRITTEN = "recipe-"


@dataclass(frozen=True)
class RecipeKeys:
    """A recipe's share in the keys of its files and units."""

    detection: str  # With a file's path and signature, this decides its survey and its damage.
    encoding: str  # With a unit's documents, this decides its shards.
    by_topic: dict[str, str]  # For telling the user what changed.

    @classmethod
    def of(
        cls,
        source: Any,
        unit_bytes: int,
        fingerprint: str,
        shard_format: Any,
        cleaning: object,
        fields: Sequence[str] | bool,
    ) -> "RecipeKeys":
        """`fields` are those that the steps read from each record, or True for all of them."""
        always = [getattr(source, name) for name in _READING.split()]
        newer = [(name, now) for name in _READING_IF_SET.split() if (now := getattr(source, name))]
        newer += [("extractor", source.extractor)] * (source.extractor != "resiliparse")
        reading = key_of(always + newer, unit_bytes)
        encoding = {
            _TOKENIZER_TOPIC: key_of(fingerprint, _shard_format(shard_format)),
            _CLEANING_TOPIC: key_of(cleaning),
        }
        split = key_of(source.val_fraction, bool(source.val))
        by_topic = encoding | {_READING_TOPIC: reading, _SPLIT_TOPIC: split}
        # A step that reads more columns can hit corruption that text-only reads miss.
        return cls(key_of(reading, fields or False), key_of(encoding, unit_bytes), by_topic)

    @property
    def text_topics(self) -> dict[str, str]:
        """The part of `by_topic` that decides a document's text, and so its hash."""
        return {topic: self.by_topic[topic] for topic in (_CLEANING_TOPIC, _READING_TOPIC)}

    def as_written(self, settings: object, dedup: object, earlier: Iterable[str]) -> str:
        """For the shrink guard: changes with the recipe's own words, and not with any file's."""
        names = sorted(earlier) if dedup else []
        return AS_WRITTEN + key_of(self.by_topic[_READING_TOPIC], settings, names)

    def selecting(self, dedup: object, limit: int | None, earlier: Iterable[str]) -> str:
        """What earlier releases gave the shrink guard: equal if the same documents are kept.

        In a mix that depends on which sources come `earlier`, since they keep the duplicates.
        """
        names = sorted(earlier) if dedup else []
        return key_of(list(self.text_topics.values()), dedup, limit, *names)


# Files and units

_READ_OPTIONS = """format max_record_bytes compression encoding cr_ends_lines fields text_mode
    separator refuse_marker array delimiter quoted padded header header_line columns"""
_FIRST_FORMATS = ("jsonl", "json", "parquet", "arrow", "csv", "text")
_FIRST_COMPRESSIONS = (None, "gzip", "zstd", "bz2", "xz")


def survey(path: str, signature: str, detection: str, nonce: str | None) -> str:
    """A `nonce` keeps a file that may still be changing from matching any other run's key."""
    return key_of(path, signature, detection, nonce)


def surveyed_file(survey_key: str, options: Any) -> str:
    """Stands for a file as it is read. Its ranges' hashes and its damage are cached under this."""
    in_first = options.format in _FIRST_FORMATS and options.compression in _FIRST_COMPRESSIONS
    if in_first and not options.kept_whole:
        return survey_key
    # The first release read such a file another way, and what it found does not carry over.
    return key_of(survey_key, _read_options(options))


def file_range(file_key: str, start: int) -> str:
    return f"{file_key}:{start}"


def remote_content(signature: str, start: int) -> str:
    """Stands in for a range's hash. The server's own hash or tag saves a second download."""
    return key_of(signature, start)


def stored_shard(shard: Any, tokenizer_folder: str) -> str:
    """The signature of a shard of a dataset that is a source."""
    return key_of(*_content(shard), tokenizer_folder)


def unit_settings(
    encoding: str, val_fraction: float, limit: int | None, ranges: Iterable[tuple[Any, int, int]]
) -> str:
    """All that decides a unit's shards but its content. A range is its options, start and end."""
    shapes = [(_options_key(options), start == 0, end - start) for options, start, end in ranges]
    return key_of(encoding, float(val_fraction), limit, shapes)


def with_tail(encoding: str, tail: float) -> str:
    """For a unit that holds the starts or the ends of its documents."""
    return key_of(encoding, "tail", tail) if tail else encoding


def unit(settings_key: str, content: Sequence[str]) -> str:
    return key_of(settings_key, content)


def _read_options(options: Any) -> object:
    return _unsorted(to_table(options, _READ_OPTIONS))


@functools.lru_cache(maxsize=1024)  # Most files share their options.
def _options_key(options: Any) -> str:
    return key_of(_read_options(options))


# Work on stored shards


def selection(
    shards: Sequence[Any],
    val_shards: int,
    shard_format: Any,
    selectors: Iterable[object],
    has_funnel: bool,
    earlier: Iterable[tuple[Sequence[Any], int, bool]],
) -> str:
    """`shards` start with those for validation, and `selectors` are the parts of their keys.

    Each earlier source of a mix gives the same two values, and whether it has signatures.
    """
    # The first release's selections lack the sizes that a funnel needs.
    funnel = ["funnel"] if has_funnel else []
    others = [([shard.docs for shard in its], val, signed) for its, val, signed in earlier]
    contents = list(map(_content, shards))
    return key_of(contents, val_shards, _shard_format(shard_format), *selectors, *funnel, *others)


def known_pairs(settings: Any) -> str:
    """Rename this when a release changes which documents are compared, or how."""
    return key_of("pairs", minhash(settings))


def validation_copies(later_val_shards: Iterable[Any], after_dedup: bool) -> object:
    return ["in_validation", [shard.docs for shard in later_val_shards], after_dedup]


def filtered_copy(shard: Any, shard_format: Any, dropped_digest: str) -> str:
    return key_of(*_content(shard), _shard_format(shard_format), dropped_digest)


def scorer(kind: str, model: object, **settings: object) -> object:
    """`model` stands for the model's content. A setting that is None is left out."""
    return [kind, model, {name: value for name, value in settings.items() if value is not None}]


def long_lines(shard: Any) -> str:
    return key_of("long lines", shard.docs)


def repeats(lines_files: Iterable[str], own_shards: int) -> str:
    """The files of any earlier sources of a mix come first."""
    return key_of("repeats", list(lines_files), own_shards)


def cut(shard: Any, cuts_file: str, tokenizer: object) -> str:
    return key_of("cut", *_content(shard), cuts_file, tokenizer)


def cutting_tokenizer(encoding: str, markers_digest: str, is_distrusted: bool) -> object:
    """A cut that the fast engine may have made is made again, once that engine has been wrong."""
    return encoding, markers_digest, is_distrusted


def free_of_takedowns(shards: Iterable[Any], marks_digest: str) -> str:
    return key_of("free of takedowns", [shard.docs for shard in shards], marks_digest)


ACROSS_SPLITS = "across splits"  # The key of a selector.


def typed_fields(shard: Any, types: Mapping[str, str]) -> str:
    return key_of("typed_fields", *_content(shard), dict(types))


def scores(scorer_key: str, *files: str) -> str:
    return key_of("scores", scorer_key, files)


def select_rules(groups: Sequence[Sequence[tuple[str, str, Any]]], rest: object) -> str:
    # JSON would spell both infinities as null.
    values = [repr(each[2]) for group in groups for each in group]
    return key_of(where(groups), values, repr(_sorted(rest)))


def select_borders(train_shards: Iterable[Any], rules: str) -> str:
    return key_of("borders", list(map(_content, train_shards)), rules)


def selected_copy(shard: Any, shard_format: Any, rules: str, first_document: object) -> str:
    return key_of("select", _content(shard), _shard_format(shard_format), rules, first_document)


def survivors(shard: Any, tables: Sequence[str]) -> str:
    return key_of("survivors", _content(shard), tables)


def row_plans(shards: Iterable[Any], pack: Any) -> list[str]:
    # Only the keys that the recipe spells out count.
    settings = _unsorted({name: now for name, now in to_table(pack).items() if name in vars(pack)})
    return [key_of(shard.idx, settings) for shard in shards]


def _content(shard: Any) -> tuple[str, ...]:
    """Its files are named for what they hold."""
    columns = [f"{name}={file}" for name, file in sorted((shard.columns or {}).items())]
    return shard.bin, shard.docs, *filter(None, [shard.mask]), *columns
