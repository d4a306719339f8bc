"""Conversations to ids and loss masks. See docs/chats.md.

This file chooses a recipe's template: the tokenizer's own, a file, or the built-in ChatML. It is
all that a build of plain text imports, so such a build never waits for jinja2.

process.py        limits a template's time and memory
sandbox.py        runs a template as transformers does, and notes which text is for which message
forms.py          rewrites a conversation into the form that a template knows
completeness.py   checks that the template left nothing out
turns.py          finds what the assistant wrote in the text
rendering.py      joins a template to a tokenizer, and cuts its text at the markers that it prints
encoding.py       tokenizes the pieces, for a dataset or for a question to a trained model
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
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
_NO_CONTEXT = 10**8  # transformers writes 1e30 for a length that it does not know.


@dataclass(frozen=True)
class Templates:
    name: str  # For messages.
    sources: Mapping[str, str]  # By DEFAULT and TOOL_USE.
    markers: tuple[str, ...] = ()  # Special tokens to add, where the vocabulary lacks them.
    model_folder: Path | None = None  # If the tokenizer is named by its folder.

    def context(self, tokenizer_config: Mapping[str, Any]) -> int | None:
        """The most tokens that the tokenizer's model takes, if its files say."""
        lengths = [tokenizer_config.get("model_max_length")]
        with suppress(OSError, ValueError, AttributeError):
            if self.model_folder:
                model = json.loads((self.model_folder / "config.json").read_bytes())
                lengths.append(model.get("text_config", model).get("max_position_embeddings"))
        return min((n for n in lengths if type(n) is int and 0 < n < _NO_CONTEXT), default=None)

    def as_config(self) -> str | list[dict[str, str]]:
        """The value of `chat_template` in a tokenizer_config.json."""
        if len(self.sources) == 1:
            return self.sources[DEFAULT]
        return [{"name": name, "template": text} for name, text in self.sources.items()]


def choose_template(
    settings: TokenizerSettings, tokenizer: str, config: Mapping[str, Any], folder: Path | None
) -> Templates:
    """`folder` holds the tokenizer's own files, if it has any beside its vocabulary."""
    found = _with_variables(_find(settings, tokenizer, config, folder), settings)
    is_folder = Path(tokenizer).is_absolute() and Path(tokenizer).is_dir()
    return replace(found, model_folder=Path(tokenizer) if is_folder else None)


def builtin_chatml() -> str:
    return _read(Path(__file__).with_name("chatml.jinja"))


def _with_variables(templates: Templates, settings: TokenizerSettings) -> Templates:
    """They become the template's own defaults, so that the saved model prompts as it learned."""
    lines, used = "", set(re.findall(r"\w+", " ".join(templates.sources.values())))
    for name, value in sorted((settings.chat_template_kwargs or {}).items()):
        if name not in used or name in ("messages", "tools", "add_generation_prompt"):
            raise UsageError(
                f"The chat template {templates.name} has no variable {one_line(name)} to set. "
                "Correct or remove it in tokenizer.chat_template_kwargs."
            )
        literal = json.dumps(value, ensure_ascii=False, default=str)
        lines += f"{{%- set {name} = {name} if {name} is defined else {literal} %}}\n"
    return replace(templates, sources={k: lines + text for k, text in templates.sources.items()})


def _find(
    settings: TokenizerSettings, tokenizer: str, config: Mapping[str, Any], folder: Path | None
) -> Templates:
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
    chatml = "{{- bos_token }}\n" * bool(settings.bos) + builtin_chatml()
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
