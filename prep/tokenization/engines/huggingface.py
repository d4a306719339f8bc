"""The `tokenizers` library, in both its generations: the reference for tokenizer.json."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np

from prep.core.ragged import Ragged, TextList, lengths_of
from prep.tokenization import definition as definitions
from prep.tokenization.definition import Definition
from prep.tokenization.engines.interface import Reference, failing_as

_UNREACHABLE = "\U0010ffff \U0010ffff"  # Noncharacters, round a space that no word holds.
_THREAD_SETTING = threading.Lock()  # The library has one for the whole process.


def load(data: bytes) -> Reference:
    outline = definitions.outline(data)
    if outline["model"]["type"] != "BPE":
        data = definitions.dump(_without_special_words(definitions.parse(data)))
    return (_Current if is_current() else _Legacy)(compiled(data), _is_local(outline))


def is_current() -> bool:
    import tokenizers

    return hasattr(tokenizers.Tokenizer, "compile")


@lru_cache(maxsize=2)
def compiled(data: bytes) -> Any:
    import tokenizers

    with failing_as(ValueError):
        tokenizer: Any = tokenizers.Tokenizer.from_str(data.decode())
        if is_current():
            return tokenizer.compile()
    tokenizer.encode_special_tokens = True
    return tokenizer


class _Engine:
    def __init__(self, tokenizer: Any, local: bool) -> None:
        import tokenizers

        self._tokenizer = tokenizer
        self.name = f"tokenizers {tokenizers.__version__}"
        self.local = local


class _Current(_Engine):
    quick = True

    def encode(self, texts: TextList, threads: int) -> Ragged:
        strings = list(map(bytes.decode, texts))
        with _THREAD_SETTING, _max_threads(threads):
            encodings = self._tokenizer.encode_batch(
                strings, add_special_tokens=False, encode_special_tokens=True
            )
        rows: list[Any] = list(map(np.from_dlpack, map(attrgetter("ids_dlpack"), encodings)))
        return Ragged.from_rows(rows)


class _Legacy(_Engine):
    quick = False

    def encode(self, texts: TextList, threads: int) -> Ragged:
        strings = list(map(bytes.decode, texts))
        with _THREAD_SETTING, _parallelism(threads > 1):
            encodings = self._tokenizer.encode_batch_fast(strings, add_special_tokens=False)
        ids = chain.from_iterable(map(attrgetter("ids"), encodings))
        return Ragged.from_lengths(np.fromiter(ids, np.int32), lengths_of(encodings))


@contextmanager
def _max_threads(count: int) -> Iterator[None]:
    import tokenizers

    before = tokenizers.get_max_threads()  # The process may be the user's own.
    tokenizers.set_max_threads(count)
    try:
        yield
    finally:
        tokenizers.set_max_threads(before)


@contextmanager
def _parallelism(enabled: bool) -> Iterator[None]:
    """Before 1.0, this variable is the only switch."""
    before = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = str(enabled).lower()
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("TOKENIZERS_PARALLELISM", None)
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = before


def _without_special_words(definition: Definition) -> Definition:
    """Rename special tokens in the model's own vocabulary.

    Models other than BPE look whole words up there, so T5 would turn the text "</s>" into EOS
    even when told to leave special tokens alone.
    """
    model = definition["model"]
    hidden = definitions.special_words(definition)

    def renamed(token: str) -> str:
        return _UNREACHABLE + token if token in hidden else token

    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed(token): index for token, index in model["vocab"].items()}
    else:
        model["vocab"] = [(renamed(token), score) for token, score in model["vocab"]]
    added = [token for token in definition["added_tokens"] if token["content"] not in hidden]
    return definition | {"added_tokens": added}


def _is_local(definition: Definition) -> bool:
    """Unigram's rounding carries through a whole text, unless that is split into words first."""
    steps = list(definitions.steps(definition["pre_tokenizer"]))
    if any(step["type"] == "FixedLength" for step in steps):
        return False
    return definition["model"]["type"] != "Unigram" or any(
        step["type"] in ("Whitespace", "WhitespaceSplit", "Metaspace") and step.get("split", True)
        for step in steps
    )
