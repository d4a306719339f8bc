"""Which tokens are EOS, BOS, pad and unknown, adding those that the recipe brings."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prep.core.errors import UsageError
from prep.recipe.settings import TokenizerSettings
from prep.tokenization.added_tokens import add_configured_tokens, token_text
from prep.tokenization.definition import (
    BYTE_ALPHABET,
    Definition,
    add_token,
    is_byte_level,
    vocabulary,
)

log = logging.getLogger(__name__)

ROLES = ("bos", "eos", "pad", "unk")  # Also the order in which new tokens get their ids.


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
    add_configured_tokens(definition, known, config, named, is_sentencepiece)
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
