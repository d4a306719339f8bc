"""The table of the scorers that a recipe can name. Each lives in the module of that name."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields
from importlib import import_module
from typing import Any

from prep.core.errors import UsageError
from prep.core.printable import did_you_mean
from prep.recipe.settings import convert
from prep.score.scorer import Scorer

_CLASSES = {
    "fasttext": "FastTextScorer",
    "function": "FunctionScorer",
    "transformer": "TransformerScorer",
}
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")


def parse_scorer(column: str, table: Mapping[str, Any]) -> Scorer:
    """An entry of [score]. One of its keys is the kind of scorer, and names the model."""
    where = f"score.{column}"
    if not _NAME.fullmatch(column):
        raise UsageError(
            f"{where}: name a score with up to 64 ASCII letters, digits and _, "
            "starting with a letter."
        )
    named = [name for name in _CLASSES if name in table]
    if len(named) != 1:
        raise UsageError(
            f"{where} needs exactly one of the keys {', '.join(_CLASSES)}, "
            f'as in {column} = {{ function = "mine.py:score" }}.'
        )
    kind = getattr(import_module(f"{__package__}.{named[0]}"), _CLASSES[named[0]])
    settings = {field.name: field for field in fields(kind) if field.name != "column"}
    for key in table:
        if key not in settings:
            hint = did_you_mean(key, settings) or f" It has {', '.join(settings)}."
            raise UsageError(f"{where}: a {named[0]} scorer has no setting {key!r}.{hint}")
    for key, field in settings.items():
        if key not in table and field.default is MISSING and field.default_factory is MISSING:
            raise UsageError(f"{where}: a {named[0]} scorer needs the setting {key!r}.")
    values = {key: convert(f"{where}.{key}", table[key], settings[key].type) for key in table}
    scorer: Scorer = kind(**values, column=column)
    return scorer
