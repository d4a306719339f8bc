"""Conversations to ids and loss masks. See docs/chats.md.

This file chooses a recipe's template: the tokenizer's own, a file, or the built-in ChatML. It is
all that a build of plain text imports, so such a build never waits for jinja2.

sandbox.py     runs a template as transformers does, and notes which text is for which message
turns.py       finds what the assistant wrote in that text
rendering.py   joins a template to a tokenizer, and cuts its text at the special tokens it prints
encoding.py    tokenizes the pieces, for a dataset or for a question to a trained model
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prep.core.errors import UsageError
from prep.core.printable import one_line
from prep.recipe.settings import CHATML, TokenizerSettings

# transformers takes a template by the name "tool_use" for a conversation that has tools.
DEFAULT, TOOL_USE = "default", "tool_use"
TEMPLATE_FILES = {
    DEFAULT: "chat_template.jinja",
    TOOL_USE: "additional_chat_templates/tool_use.jinja",
}


@dataclass(frozen=True)
class Templates:
    name: str  # For messages.
    sources: Mapping[str, str]  # By DEFAULT and TOOL_USE.
    markers: tuple[str, ...] = ()  # Special tokens to add, where the vocabulary lacks them.

    def as_config(self) -> str | list[dict[str, str]]:
        """The value of `chat_template` in a tokenizer_config.json."""
        if len(self.sources) == 1:
            return self.sources[DEFAULT]
        return [{"name": name, "template": text} for name, text in self.sources.items()]


def choose_template(
    settings: TokenizerSettings, tokenizer: str, config: Mapping[str, Any], folder: Path | None
) -> Templates:
    """`folder` holds the tokenizer's own files, if it has any beside its vocabulary."""
    named = settings.chat_template
    if isinstance(named, str) and named != CHATML:
        text = _read(Path(named))
        with suppress(ValueError, RecursionError):  # People name another model's configuration.
            return _in_config(json.loads(text), one_line(named))
        return Templates(one_line(named), {DEFAULT: text})
    name = f"of tokenizer {one_line(tokenizer)}"
    if named != CHATML and folder and (folder / TEMPLATE_FILES[DEFAULT]).is_file():
        paths = {kind: folder / file for kind, file in TEMPLATE_FILES.items()}
        return Templates(name, {k: _read(path) for k, path in paths.items() if path.is_file()})
    if named != CHATML and config.get("chat_template"):
        return _in_config(config, name)
    chatml = "{{- bos_token }}\n" * bool(settings.bos) + _read(
        Path(__file__).with_name("chatml.jinja")
    )
    return Templates(CHATML, {DEFAULT: chatml}, ("<|im_start|>", "<|im_end|>"))


def _in_config(config: Any, name: str) -> Templates:
    found = config.get("chat_template") if isinstance(config, dict) else config
    if isinstance(found, list):
        found = {e.get("name"): e.get("template") for e in found if isinstance(e, dict)}
    found = found if isinstance(found, dict) else {DEFAULT: found}
    sources = {kind: found[kind] for kind in TEMPLATE_FILES if isinstance(found.get(kind), str)}
    if DEFAULT not in sources:
        raise UsageError(
            f'The chat template {name} is JSON with no "chat_template", or none called "default". '
            "Save the template as a .jinja file, and name that in tokenizer.chat_template."
        )
    return Templates(name, sources)


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        # jinja2 reads every line end as "\n", so a file saved on Windows is the same template.
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise UsageError(
            f"Cannot read the chat template {one_line(str(path))}: {error.strerror}. "
            f'tokenizer.chat_template takes a .jinja file, or "{CHATML}".'
        ) from None
    except UnicodeDecodeError:
        raise UsageError(
            f"The chat template {one_line(str(path))} is not UTF-8. Save it as UTF-8."
        ) from None
