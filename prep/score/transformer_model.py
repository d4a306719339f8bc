"""Runs a sequence classifier with transformers. No other module of `prep` may import torch.

Padding, and the way in which threads split a product of matrices, both change a score's last
digits. So a CPU takes one text at a time, on one thread, and more cores mean more workers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from prep.core.columns import Numbers
from prep.core.errors import ShardmillError, UsageError
from prep.core.printable import some_of
from prep.core.ragged import Texts
from prep.tasks.executor import worker

Inputs = dict[str, list[int]]  # What the tokenizer makes of one text.

_TOKENS_IN_A_GPU_BATCH = 16_384
_NO_LIMIT = 10**9  # A tokenizer that does not know its model's limit states a larger one.
_SPARE_TOKENS = 128  # Cutting a text changes no token that is this far from the cut.
_BYTES_PER_TOKEN, _MOST_BYTES_PER_TOKEN = 6, 1000


def count_gpus() -> int:
    return torch.cuda.device_count()


class Classifier:
    """`shown` starts each message."""

    def __init__(self, folder: Path, output: int, max_tokens: int | None, shown: str) -> None:
        self._output, self._shown = output, shown
        self._tokenizer, model = _load(folder, shown)
        self._limit = _token_limit(self._tokenizer, model, max_tokens, shown)
        self._device = "cuda" if worker.may_use_gpu and torch.cuda.is_available() else "cpu"
        with self._explaining_lack_of_memory():
            self._model = model.eval().to(self._device)
        # A decoder finds a text's last token by the padding's id in its own config.
        padding = self._tokenizer.pad_token_id
        can_pad = padding is not None and padding == getattr(model.config, "pad_token_id", None)
        self.batch_tokens = _TOKENS_IN_A_GPU_BATCH if self._device == "cuda" and can_pad else 0

    def __call__(self, texts: Texts) -> Numbers:
        inputs = [self._tokenized(text) for text in texts.buffers()]
        scores = np.full(len(texts), np.nan, np.float32)
        with _one_thread(), torch.inference_mode(), self._explaining_lack_of_memory():
            for rows in _batches([len(each["input_ids"]) for each in inputs], self.batch_tokens):
                batch = self._tokenizer.pad(
                    [inputs[row] for row in rows],
                    padding=len(rows) > 1,
                    padding_side="right",
                    return_tensors="pt",
                )
                logits = self._model(**batch.to(self._device)).logits
                scores[rows] = _activated(logits, self._model.config)[:, self._output].cpu().numpy()
        return Numbers(scores)

    def _tokenized(self, text: bytes | memoryview) -> Inputs:
        """As if the whole text were tokenized and then cut, at the cost of the part that stays."""
        tokenizer, enough = self._tokenizer, self._limit + _SPARE_TOKENS
        size = enough * _BYTES_PER_TOKEN
        while True:
            kept = text[-size:] if tokenizer.truncation_side == "left" else text[:size]
            part = str(kept, "utf-8", "ignore")
            is_last = size >= min(len(text), enough * _MOST_BYTES_PER_TOKEN)
            if is_last or len(tokenizer.tokenize(part, verbose=False)) >= enough:
                return dict(tokenizer(part, truncation=True, max_length=self._limit))
            size *= 4

    @contextmanager
    def _explaining_lack_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise ShardmillError(
                f"{self._shown} does not fit in the GPU's free memory. Lower `max_tokens` (now "
                f"{self._limit}), or choose other GPUs with CUDA_VISIBLE_DEVICES."
            ) from None


def _load(folder: Path, shown: str) -> tuple[Any, Any]:
    safely = {"local_files_only": True, "trust_remote_code": False}
    try:
        with _quiet():
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **safely)
            model, loaded = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder,
                **safely,
                dtype=torch.float32,
                attn_implementation=None,  # Its config could name a kernel to fetch from the Hub.
                weights_only=True,
                output_loading_info=True,
            )
    except Exception as error:  # transformers and the libraries under it raise many kinds.
        raise UsageError(f"{shown} cannot be loaded: {str(error).strip()}") from error
    # For what it does not find, transformers makes up random weights or an empty vocabulary.
    if missing := sorted(loaded["missing_keys"]):
        raise UsageError(
            f"{shown} has no weights for {some_of(missing, 4)}, so its scores would be random. "
            "Give a model that was fine-tuned for sequence classification."
        )
    files = tokenizer.vocab_files_names.values()
    if files and not any((folder / name).exists() for name in ["tokenizer.json", *files]):
        raise UsageError(f"{shown} has no tokenizer. Save it beside the model, in a folder.")
    return tokenizer, model


def _token_limit(tokenizer: Any, model: Any, max_tokens: int | None, shown: str) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    # RoBERTa and its kin count positions from after the padding's id.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1
    limit = int(min(tokenizer.model_max_length, positions if positions > 0 else _NO_LIMIT))
    if max_tokens and max_tokens > limit:
        raise UsageError(f"{shown} reads at most {limit} tokens. Lower `max_tokens`.")
    if not max_tokens and limit >= _NO_LIMIT:
        raise UsageError(f"{shown} does not say how many tokens it reads. Set `max_tokens`.")
    return max_tokens or limit


def _batches(lengths: list[int], batch_tokens: int) -> Iterator[list[int]]:
    """Rows of like length, so that little is padding. A text with no tokens is in none."""
    rows = sorted((row for row, length in enumerate(lengths) if length), key=lengths.__getitem__)
    while rows:
        count = max(batch_tokens // lengths[rows[-1]], 1)
        yield rows[-count:]
        del rows[-count:]


def _activated(logits: torch.Tensor, config: Any) -> torch.Tensor:
    if config.problem_type == "multi_label_classification":
        return logits.sigmoid()
    is_regression = config.problem_type == "regression" or logits.shape[1] == 1
    return logits if is_regression else logits.softmax(dim=1)


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _quiet() -> Iterator[None]:
    logging = transformers.utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
