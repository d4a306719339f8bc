"""From a recipe's [tokenizer] table to a `Tokenizer`."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Raw

from prep.core import keys
from prep.core.errors import UsageError
from prep.dataset.manifest import TokenizerInfo
from prep.recipe.settings import CHATML, TokenizerSettings
from prep.tokenization import definition as definitions
from prep.tokenization.chat import Templates, choose_template
from prep.tokenization.codec import Probed, probe
from prep.tokenization.definition import Definition, dump
from prep.tokenization.engines import BYTES_EOS, bytes_definition
from prep.tokenization.locating import check_format, conversion_command, locate, read
from prep.tokenization.marker_table import MarkerTable
from prep.tokenization.markers import Markers, NeedsConversion, assign_markers, configured_bos
from prep.tokenization.tokenizer import (
    CONFIG,
    DEFINITION,
    GENERATION,
    MODEL,
    ChatFormat,
    Library,
    Tokenizer,
)

log = logging.getLogger(__name__)

DEFAULT = "openai-community/gpt2"


@dataclass(frozen=True)
class _Loaded:
    name: str
    library: Library
    definition: Definition
    config: dict[str, Any]
    files: dict[str, bytes] = field(default_factory=dict)
    folder: Path | None = None
    template: Sequence[tuple[str, int] | None] = ()  # See `definitions.saved_template`.

    @cached_property
    def model_json(self) -> Raw:
        """The bulk of the definition, serialized once. Read it only after markers are assigned."""
        return Raw(dump(self.definition["model"]))


def resolve(
    settings: TokenizerSettings,
    chats: bool = False,
    in_mix: bool = False,
    carried: Mapping[str, bytes] | None = None,
) -> Tokenizer:
    """With `chats` it encodes conversations, to which only the chat template adds markers.

    `carried` has the files that a dataset built with these settings holds, to use in place of the
    named tokenizer's.
    """
    given, templates, chat = settings.name or DEFAULT, None, None
    wanted = settings.chat_template or chats
    try:
        if carried:
            loaded = _load_carried(given, carried)
        else:
            loaded = _load(given, settings.revision, with_template=wanted is True)
        bos = (
            configured_bos(loaded.config, loaded.template) if settings.bos in (None, True) else None
        )
        if isinstance(bos, str):
            loaded.config.setdefault("bos_token", bos)
        if bos_is_implied := settings.bos is None and bos is not None:
            settings = replace(settings, bos=True)
        if wanted:
            templates = choose_template(settings, given, loaded.config, loaded.folder)
            # A model's template prints its BOS. But a mix may hold text too, and has one tokenizer.
            if bos_is_implied and chats and templates.name != CHATML and not (in_mix or carried):
                settings = replace(settings, bos=False)
        is_sentencepiece = loaded.library == "sentencepiece"
        markers = assign_markers(
            loaded.definition,
            loaded.config,
            settings,
            given,
            is_sentencepiece,
            templates.markers if templates else (),
        )
        if templates:
            chat, files = _with_template(loaded, markers, bool(settings.bos), templates)
        else:
            files = _dataset_files(loaded, markers, bool(settings.bos), {})
        probed = probe(loaded.library, files)
    except NeedsConversion as reason:
        raise UsageError(
            f"The configuration of tokenizer {given} {reason}. Convert it once, and give the "
            f"new folder:\n{conversion_command(given)}"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(
            f"Tokenizer {given} is not a usable tokenizer.json or SentencePiece model "
            f"({type(error).__name__}: {error}). Check that the file is whole."
        ) from error

    info = _info(loaded, markers, files, settings)
    if chats:
        info = replace(info, bos_id=None, appends_eos=False)
        if wanted is True and templates and templates.name == CHATML:
            log.info(
                "Tokenizer %s has no chat template, so the conversations are in ChatML.", given
            )
    prefix = () if info.bos_id is None else (info.bos_id,)
    suffix = (info.eos_id,) if info.appends_eos and info.eos_id is not None else ()
    needs_int32 = info.vocab_size > 1 << 16
    named = {text: markers.vocabulary[text] for text in (*markers.tokens.values(), *markers.extra)}
    table = replace(
        MarkerTable.of(loaded.definition, named),
        all_tokens=settings.markers == "tokens",
        bos_is_implied=bos_is_implied,
    )
    return Tokenizer(
        info=info,
        files=files,
        fingerprint=keys.tokenizer(
            _encoding_rules(loaded), prefix, suffix, needs_int32, probed.ids
        ),
        dtype="int32" if needs_int32 else "uint16",
        prefix=prefix,
        suffix=suffix,
        warnings=tuple(_warnings(loaded.name, probed)),
        library=loaded.library,
        fast=settings.fast,
        chat=chat if chats else None,
        markers=MarkerTable() if chats else table,
    )


def _load(name: str, revision: str | None, with_template: bool) -> _Loaded:
    if name == "bytes":
        return _Loaded(name, "bytes", bytes_definition(), {"eos_token": BYTES_EOS})
    found = locate(name, revision, with_template)
    data = read(found.path)
    check_format(found.path, data, name)
    if found.path.suffix == ".json" or data.startswith(b"{"):
        return _from_json(found.name, {DEFINITION: data}, found.config, found.folder)
    if found.path.name == MODEL and (beside := found.path.with_name(DEFINITION)).exists():
        # This is a dataset's own tokenizer folder. Its tokenizer.json has the added tokens.
        files = {DEFINITION: read(beside), MODEL: data}
        return _from_json(found.name, files, found.config, found.folder)
    from prep.tokenization import conversion

    model = conversion.parse(data)
    definition, config = conversion.convert(model), conversion.config(model) | found.config
    return _Loaded(found.name, "sentencepiece", definition, config, {MODEL: data}, found.folder)


def _load_carried(name: str, files: Mapping[str, bytes]) -> _Loaded:
    return _from_json(name, files, json.loads(files[CONFIG]), None)


def _from_json(
    name: str, files: Mapping[str, bytes], config: dict[str, Any], folder: Path | None
) -> _Loaded:
    model, data = {MODEL: files[MODEL]} if MODEL in files else {}, files[DEFINITION]
    library: Library = "sentencepiece" if model else "tokenizers"
    definition, template = definitions.parse(data), definitions.saved_template(data)
    return _Loaded(name, library, definition, config, model, folder, template)


def _with_template(
    loaded: _Loaded, markers: Markers, adds_bos: bool, templates: Templates
) -> tuple[ChatFormat, dict[str, bytes]]:
    from prep.tokenization.chat.rendering import chat_format, generation_config

    chat = chat_format(templates, loaded.definition, loaded.config, markers)
    config = {"chat_template": templates.as_config(), **chat.variables}
    files = _dataset_files(loaded, markers, adds_bos, config)
    return chat, files | {GENERATION: generation_config(chat, markers)}


def _dataset_files(
    loaded: _Loaded, markers: Markers, adds_bos: bool, more_config: Mapping[str, Any]
) -> dict[str, bytes]:
    """The files of the tokenizer's folder in a dataset."""
    config = {
        # With a model-specific class, transformers would ignore parts of our tokenizer.json.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{f"{role}_token": token for role, token in markers.tokens.items()},
        **more_config,
    }
    definition = loaded.definition | {
        "post_processor": _bos_template(markers) if adds_bos else None,
        "model": loaded.model_json,
    }
    return loaded.files | {
        DEFINITION: dump(definition),
        CONFIG: json.dumps(config, indent=2, sort_keys=True).encode() + b"\n",
    }


def _bos_template(markers: Markers) -> dict[str, Any]:
    """Makes a prompt start as the documents did. EOS is left out, so that it can be continued."""
    bos = markers.tokens["bos"]
    marker = {"SpecialToken": {"id": bos, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [marker, first],
        "pair": [marker, first, marker, second],
        "special_tokens": {bos: {"id": bos, "ids": [markers.id_of("bos")], "tokens": [bos]}},
    }


def _info(
    loaded: _Loaded, markers: Markers, files: Mapping[str, bytes], settings: TokenizerSettings
) -> TokenizerInfo:
    hashes = {name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)}
    table = markers.vocabulary
    ids = sorted(table.values())
    tokens = list(table) if ids == list(table.values()) else sorted(table, key=table.__getitem__)
    unk_id = definitions.unknown_id(loaded.definition)
    return TokenizerInfo(
        name=loaded.name,
        vocab_size=ids[-1] + 1,
        eos_id=markers.id_of("eos"),
        bos_id=markers.id_of("bos") if settings.bos else None,
        pad_id=markers.id_of("pad"),
        # Not the config's: GPT-2 names its EOS there, and each would count as an unknown token.
        unk_id=markers.id_of("unk") if unk_id is None and settings.unk else unk_id,
        appends_eos=bool(settings.eos),
        identity=_digest([tokens, ids]),
        path=f"tokenizers/{_digest(hashes)}",
        files=hashes,
    )


def _encoding_rules(loaded: _Loaded) -> object:
    """The parts that decide how text is encoded."""
    if MODEL in loaded.files:
        return loaded.files[MODEL]
    parts = [loaded.definition[part] for part in ("normalizer", "pre_tokenizer")]
    matched = definitions.ordinary_added_tokens(loaded.definition)
    return [
        *parts,
        loaded.model_json,
        matched,
        *sorted(definitions.special_words(loaded.definition)),
    ]


def same_rules(one: Mapping[str, bytes], other: Mapping[str, bytes]) -> bool:
    """Whether two tokenizers, as datasets carry them, encode ordinary text alike."""
    if one[DEFINITION] == other[DEFINITION] and one.get(MODEL) == other.get(MODEL):
        return True
    first, second = (dump(_encoding_rules(_load_carried("", files))) for files in (one, other))
    return first == second


def _warnings(name: str, probed: Probed) -> Iterator[str]:
    if probed.losses:
        yield (
            f"Tokenizer {name} loses {', '.join(probed.losses)}: a model trained on these shards "
            "cannot write them. If that matters, use a byte-level tokenizer or "
            "`prep tokenizer train`."
        )
    if not probed.converts_exactly:
        yield (
            f"Tokenizer {name} has no exact form as a tokenizer.json, so transformers will give "
            f"other ids than the shards hold for some text. Encode prompts with {MODEL} instead."
        )


def _digest(value: object) -> str:
    return hashlib.sha256(dump(value)).hexdigest()[:32]
