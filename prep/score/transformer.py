"""A sequence classifier from the Hub or a folder: which files it is, and whether we can run it.

transformer_model.py runs it. That module imports torch, so a build loads it only to score.
"""

import json
import logging
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Self

from msgspec import Meta

from prep.core import keys
from prep.core.errors import MissingExtra, UsageError
from prep.core.printable import some_of
from prep.score.scorer import Model, Scorer, ValueKind
from prep.steps.builtin import Name
from prep.steps.step_file import StepFile
from prep.tokenization import hub

log = logging.getLogger(__name__)

_CONFIG = "config.json"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.codes", "*.tiktoken"]  # Settings and vocabularies.
_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]  # The first that a model has.
_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class TransformerScorer(Scorer):
    transformer: Name
    label: Name | None = None
    revision: Name | None = None
    max_tokens: Annotated[int, Meta(ge=8)] | None = None

    # A CPU takes some seconds over a batch, and a GPU has enough to keep it busy.
    batch_bytes = 250_000
    batch_documents = 128
    task_bytes = 1_000_000

    @property
    def _is_folder(self) -> bool:
        return Path(self.transformer).is_absolute()

    @cached_property
    def _files(self) -> dict[str, StepFile]:
        """Of a folder. A trainer's state, which may lie beside the model, is not among them."""
        folder = Path(self.transformer)
        if not (folder / _CONFIG).is_file():
            raise UsageError(
                f"{self.where}: {folder} has no {_CONFIG}. Give a folder that a model's "
                "`save_pretrained` wrote, or a Hub id."
            )
        paths = sorted(path for each in _SMALL_FILES + _WEIGHTS for path in folder.glob(each))
        return {path.name: StepFile.model(str(path)) for path in paths}

    def pinned(self, pin: Callable[[str, Callable[[], str]], str]) -> Self:
        revision = self.revision or "main"
        if self._is_folder or _COMMIT.fullmatch(revision):
            return self

        def look_up() -> str:
            commit = self._config_folder().name
            log.info("%s: this dataset stays with commit %s of the model.", self.where, commit)
            return commit

        return replace(self, revision=pin(f"{self.transformer}@{revision}", look_up))

    def key(self) -> object:
        if not (find_spec("transformers") and find_spec("torch")):
            raise MissingExtra(self.where, "hf")
        if self._is_folder and self.revision:
            raise UsageError(f"{self.where}.revision is for Hub ids, and this model is a folder.")
        model: object = [self.transformer, self.revision]
        if self._is_folder:
            model = {name: file.sha256 for name, file in self._files.items()}
        return keys.scorer("transformer", model, label=self.label, max_tokens=self.max_tokens)

    def gives(self) -> ValueKind:
        return "number"

    def prepare(self) -> None:
        self._output(self._config_folder())

    def local_gpus(self) -> int:
        from prep.score.transformer_model import count_gpus

        return count_gpus()

    def load(self) -> Model:
        from prep.score.transformer_model import Classifier

        with ExitStack() as unchanged:
            for file in self._files.values() if self._is_folder else ():
                unchanged.enter_context(file.on_disk())
            folder = Path(self.transformer) if self._is_folder else self._download()
            shown = f"{self.where}: {self.transformer}"
            return Classifier(folder, self._output(folder), self.max_tokens, shown)

    def _config_folder(self) -> Path:
        if self._is_folder:
            return Path(self.transformer)
        return hub.snapshot(self.transformer, self.revision, [_CONFIG], [_CONFIG], noun="model")

    def _download(self) -> Path:
        for weights in _WEIGHTS:
            assert self.revision
            folder = hub.matching_files(self.transformer, self.revision, [*_SMALL_FILES, weights])
            if any(folder.glob(weights)):
                break
        return folder

    def _output(self, folder: Path) -> int:
        """Which of the model's outputs is the score. It refuses a model that gives none."""
        shown = f"{self.where}: {self.transformer}"
        try:
            config = dict(json.loads((folder / _CONFIG).read_bytes()))
        except (TypeError, ValueError) as error:
            raise UsageError(f"{shown} has a damaged {_CONFIG}: {error}") from None
        # transformers would run a class of its own instead, which may compute something else.
        if "AutoModelForSequenceClassification" in (config.get("auto_map") or {}):
            raise UsageError(
                f"{shown} brings its own code, which shardmill never runs. If you trust it, "
                "call it from a `function` scorer."
            )
        classes = config.get("architectures") or []
        if classes and not any(name.endswith("ForSequenceClassification") for name in classes):
            raise UsageError(
                f"{shown} is a {classes[0]}, with no trained head to classify a text. Give a "
                "model that was fine-tuned for sequence classification."
            )
        names = config.get("id2label") or {
            str(n): f"LABEL_{n}" for n in range(config.get("num_labels", 2))
        }
        outputs = {name: int(number) for number, name in names.items()}
        if self.label is None and len(names) == 1:
            return 0
        if self.label not in outputs:
            problem = f"no label {self.label!r}" if self.label else f"{len(names)} outputs"
            raise UsageError(
                f"{shown} has {problem}. Set `label` to one of: {some_of(list(outputs), 20)}"
            )
        return outputs[self.label]
