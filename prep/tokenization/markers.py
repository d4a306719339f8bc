"""Which tokens are EOS, BOS, pad and unknown, and the tokens that are added to a vocabulary.

Added tokens come from the recipe, or from the tokenizer's configuration: transformers adds those as
it loads the tokenizer, so a model already uses their ids.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from prep.core.errors import UsageError
from prep.recipe.settings import TokenizerSettings
from prep.tokenization.definition import (
    BYTE_ALPHABET,
    Definition,
    add_token,
    added_token,
    is_byte_level,
    vocabulary,
)

log = logging.getLogger(__name__)

ROLES = ("bos", "eos", "pad", "unk")  # Also the order in which new tokens get their ids.
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
# Without a tokenizer.json, these add BOS unless their configuration says not to.
_CLASSES_WITH_BOS = ("Llama", "CodeLlama", "Gemma")


class NeedsConversion(Exception):
    """Only transformers can say which ids this tokenizer gives. The message says why."""


@dataclass(frozen=True)
class Markers:
    vocabulary: dict[str, int]
    tokens: dict[str, str]  # By role, for the roles that are filled.
    extra: list[str]  # The other special tokens that the recipe asks for.

    def id_of(self, role: str) -> int | None:
        return self.vocabulary[self.tokens[role]] if role in self.tokens else None


def assign_markers(
    definition: Definition,
    config: dict[str, Any],
    settings: TokenizerSettings,
    name: str,
    is_sentencepiece: bool,
    for_chats: Sequence[str] = (),
) -> Markers:
    """Edits `definition`, so that it holds every special token."""
    known = vocabulary(definition)
    listed = config.get("added_tokens_decoder", {})
    named = [
        token_text(config.get(f"{role}_token") or listed.get(str(config.get(f"{role}_token_id"))))
        for role in ROLES
    ]
    named += [*(getattr(settings, role) for role in ROLES), *settings.special, *for_chats]
    _add_configured_tokens(definition, known, config, named, is_sentencepiece)
    tokens = {role: token for role in ROLES if (token := _token_from_config(role, config, known))}
    for role in ROLES:
        if isinstance(text := getattr(settings, role), str):
            tokens[role] = _find_or_add(definition, known, text, f"tokenizer.{role}")
    extra = [_find_or_add(definition, known, t, "tokenizer.special") for t in settings.special]
    extra += [_find_or_add(definition, known, t, "The chat template") for t in for_chats]
    if settings.pad is False:
        tokens.pop("pad", None)
    for token in definition["added_tokens"]:
        token["special"] |= token["content"] in (*tokens.values(), *extra)
    for role in ("eos", "bos"):
        if getattr(settings, role) is True and role not in tokens:
            raise UsageError(_missing_marker_message(role, definition, name))
    return Markers(known, tokens, extra)


def configured_bos(config: dict[str, Any], template: Sequence[tuple[str, int] | None]) -> object:
    """The token that the tokenizer's own files put before every text: its text, its id or None.

    `template` is that of its tokenizer.json, and is empty if it has no such file.
    """
    named = token_text(config.get("bos_token")) or config.get("bos_token_id")
    first = template[0] if template else None
    if named is None and first and len(template) == 2:  # BERT's [CLS] is no BOS: it has a [SEP].
        named = first[0]
    by_class = not template and str(config.get("tokenizer_class")).startswith(_CLASSES_WITH_BOS)
    return named if config.get("add_bos_token", by_class or named in (first or ())) else None


def _token_from_config(role: str, config: dict[str, Any], known: dict[str, int]) -> str | None:
    token = token_text(config.get(f"{role}_token"))
    if isinstance(token, str):
        return token if token in known else None
    # A list of several ids does not say which one ends a document, so none is used.
    token_id = config.get(f"{role}_token_id")
    if isinstance(token_id, list) and len(token_id) == 1:
        [token_id] = token_id
    if not isinstance(token_id, int):
        return None
    ids = list(known.values())
    return list(known)[ids.index(token_id)] if token_id in ids else None


def _find_or_add(definition: Definition, known: dict[str, int], text: str, key: str) -> str:
    if not text:
        raise UsageError(f"{key} holds an empty string. Give the token's text.")
    if text in known:
        return text
    spelled = "".join(BYTE_ALPHABET[byte] for byte in text.encode())
    if is_byte_level(definition) and spelled in known:
        return spelled
    add_token(definition, known, text, max(known.values()) + 1)
    log.info("%s adds the token %r, with id %d.", key, text, known[text])
    return text


def _missing_marker_message(role: str, definition: Definition, name: str) -> str:
    special = [token["content"] for token in definition["added_tokens"] if token["special"]]
    listed = f" Its special tokens include {', '.join(special[:8])}." if special else ""
    return (
        f"Tokenizer {name} does not say which token is its {role.upper()}.{listed} Name one, or a "
        f"new one, by --set 'tokenizer.{role}=TOKEN', or go without: --set tokenizer.{role}=false."
    )


def decoder_from_file(ids: dict[str, int], config: dict[str, Any]) -> dict[str, Any]:
    """An added_tokens.json, as the `added_tokens_decoder` that replaced it in the config."""
    named = [value for key, value in config.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = config.get(key, [])
        named += more.values() if isinstance(more, dict) else more
    special = [token_text(token) for token in named]
    return {str(ids[text]): {"content": text, "special": text in special} for text in ids}


def token_text(token: object) -> object:
    """A configuration names a token by its text, or by a table that holds it."""
    return token.get("content") if isinstance(token, dict) else token


def _add_configured_tokens(
    definition: Definition,
    known: dict[str, int],
    config: dict[str, Any],
    markers: Collection[object],
    is_sentencepiece: bool,
) -> None:
    """Edits `definition` and `known`. The `markers` are special, whatever their entries say."""
    listed = config.get("added_tokens_decoder", {})
    in_definition = {token["content"] for token in definition["added_tokens"]}
    next_id = max(known.values()) + 1
    for key in sorted(listed, key=int):
        entry, token_id = listed[key], int(key)
        text = entry["content"]
        ordinary = not entry.get("special") and text not in markers
        if text in in_definition or (text in known and (is_sentencepiece or not ordinary)):
            continue
        if ordinary and is_sentencepiece:
            raise NeedsConversion(f"adds the token {text!r}, which sentencepiece cannot match")
        if text in known:
            definition["added_tokens"].append(added_token(text, known[text]))
        elif token_id == next_id:
            add_token(definition, known, text, token_id)
            next_id += 1
        elif ordinary or text in markers:
            raise NeedsConversion(f"gives {text!r} the id {token_id}, but {next_id} comes next")
        if ordinary:
            flags = {flag: bool(entry.get(flag, flag == "normalized")) for flag in _FLAGS}
            definition["added_tokens"][-1] |= flags | {"special": False}
