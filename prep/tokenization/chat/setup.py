"""Joins a chat template to a tokenizer, and refuses a pair that would not give the right ids."""

import json
from typing import Any

from prep.core.errors import UsageError
from prep.tokenization import definition as definitions
from prep.tokenization.added_tokens import token_text
from prep.tokenization.chat.rendering import renderer
from prep.tokenization.chat.sources import Templates
from prep.tokenization.definition import Definition
from prep.tokenization.markers import Markers
from prep.tokenization.tokenizer import ChatFormat


def chat_format(
    templates: Templates, definition: Definition, config: dict[str, Any], markers: Markers
) -> ChatFormat:
    """Edits `definition`, so that it lists every token that transformers takes for special."""
    named = {key: token_text(value) for key, value in config.items() if key.endswith("_token")}
    extra = config.get("extra_special_tokens")
    named |= {key: token_text(extra[key]) for key in extra} if isinstance(extra, dict) else {}
    named |= {f"{role}_token": token for role, token in markers.tokens.items()}
    source = "".join(templates.sources.values())
    variables = {
        key: token
        for key, token in sorted(named.items())
        if isinstance(token, str) and token in markers.vocabulary and key in source
    }
    listed = {token["content"] for token in definition["added_tokens"]}
    for token in dict.fromkeys([*markers.tokens.values(), *markers.extra, *variables.values()]):
        if token not in listed:
            definition["added_tokens"].append(
                definitions.added_token(token, markers.vocabulary[token])
            )
    special = [token for token in definition["added_tokens"] if token["special"]]
    printed = (t for t in special if t["content"] in source or t["content"] in variables.values())
    for token in printed:
        _check_marker(token, definition, templates.name)
    return ChatFormat(
        name=templates.name,
        templates=dict(templates.sources),
        variables=variables,
        markers={token["content"]: markers.vocabulary[token["content"]] for token in special},
        strips_left=tuple(token["content"] for token in special if token.get("lstrip")),
        strips_right=tuple(token["content"] for token in special if token.get("rstrip")),
        spaces_only_the_start=any(
            step.get("prepend_scheme") == "first"
            for step in definitions.steps(definition["pre_tokenizer"])
        ),
    )


def generation_config(format: ChatFormat, markers: Markers) -> bytes:
    """What makes transformers stop at the end of a turn. Raises UsageError for a bad template."""
    stops = [*(format.markers[stop] for stop in renderer(format).stops), markers.id_of("eos")]
    config = {"eos_token_id": [stop for stop in dict.fromkeys(stops) if stop is not None]}
    return json.dumps(config, indent=2).encode() + b"\n"


def _check_marker(token: dict[str, Any], definition: Definition, template: str) -> None:
    """The text is cut at each marker before it is tokenized, which these flags would not match."""
    rewrites = any(step["type"] != "NFC" for step in definitions.steps(definition["normalizer"]))
    for flag in ["single_word"] + ["normalized"] * rewrites:
        if token.get(flag):
            raise UsageError(
                f"The chat template {template} cannot be used: whether {token['content']} is one "
                f'token depends on the text around it. Set "{flag}" to false for that token, in a '
                "copy of tokenizer.json."
            )
