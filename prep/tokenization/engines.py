"""The libraries that define a tokenizer's ids, behind one interface.

Each is imported only when a tokenizer needs it.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from prep.core.ragged import Ragged, TextList, Texts, lengths_of
from prep.tokenization import definition as definitions
from prep.tokenization.definition import BYTE_ALPHABET, Definition, added_token, new_definition
from prep.tokenization.tokenizer import DEFINITION, MODEL, Library


class Engine(Protocol):
    name: str

    def encode(self, texts: TextList, threads: int) -> Ragged:
        """A row of ids for each text. No marker is added, or matched in the text."""
        ...


class Reference(Engine, Protocol):
    local: bool  # Whether a word's ids depend only on the text near it.
    quick: bool  # Whether it is within a small factor of the fast engine.


@contextmanager
def failing_as(kind: type[Exception]) -> Iterator[None]:
    """Rust libraries raise plain Exception, or a panic whose class cannot be imported."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            raise kind(str(error)) from error
        raise


def load_reference(library: Library, files: Mapping[str, bytes]) -> Reference:
    """Raises ValueError if the library rejects the files."""
    if library == "sentencepiece":
        return SentencePiece(files[MODEL])
    return _Bytes() if library == "bytes" else _load_tokenizers(files[DEFINITION])


# `bytes`: each byte of the UTF-8 text is its own id, and EOS is 256.

BYTES_EOS = "<|endoftext|>"


class _Bytes:
    name = "bytes"
    local = True
    quick = True

    def encode(self, texts: TextList, threads: int) -> Ragged:
        return Texts.of(texts)


def bytes_definition() -> Definition:
    """The same tokenizer, for transformers and for decoding."""
    step = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    vocab = {letter: byte for byte, letter in enumerate(BYTE_ALPHABET)}
    return new_definition(
        {"type": "BPE", "vocab": vocab, "merges": []},
        added_tokens=[added_token(BYTES_EOS, 256)],
        pre_tokenizer=step,
        decoder=step,
    )


# `sentencepiece`, for .model files.


class SentencePiece:
    quick = False

    def __init__(self, model: bytes) -> None:
        import sentencepiece

        from prep.tokenization import conversion

        with failing_as(ValueError):
            self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.name = f"sentencepiece {sentencepiece.__version__}"
        self._one_call = threading.Lock()  # A long text can take 30 times its size in memory.
        # Unigram sums scores over the whole text in float32, so its rounding has a long memory.
        self.local = conversion.is_bpe(conversion.parse(model))

    def encode(self, texts: TextList, threads: int) -> Ragged:
        encode = getattr(self._processor, "encode_as_numpy", self._processor.encode)
        listed = list(texts)
        with self._one_call:
            rows = encode(listed, num_threads=threads)
        return Ragged.from_rows(rows)

    def normalize(self, texts: TextList) -> list[bytes]:
        return list(map(self._processor.normalize, texts))


# `tokenizers`, in both its generations, for tokenizer.json.

_UNREACHABLE = "\U0010ffff \U0010ffff"  # Noncharacters, round a space that no word holds.
_THREAD_SETTING = threading.Lock()  # The library has one for the whole process.


def _load_tokenizers(data: bytes) -> Reference:
    outline = definitions.outline(data)
    if outline["model"]["type"] != "BPE":
        data = definitions.dump(_without_special_words(definitions.parse(data)))
    return (_Current if has_tokenizers_1() else _Legacy)(compiled(data), _is_local(outline))


def has_tokenizers_1() -> bool:
    import tokenizers

    return hasattr(tokenizers.Tokenizer, "compile")


@lru_cache(maxsize=2)
def compiled(data: bytes) -> Any:
    import tokenizers

    with failing_as(ValueError):
        tokenizer: Any = tokenizers.Tokenizer.from_str(data.decode())
        if has_tokenizers_1():
            return tokenizer.compile()
    tokenizer.encode_special_tokens = True
    return tokenizer


class _Tokenizers:
    def __init__(self, tokenizer: Any, local: bool) -> None:
        import tokenizers

        self._tokenizer = tokenizer
        self.name = f"tokenizers {tokenizers.__version__}"
        self.local = local


class _Current(_Tokenizers):
    quick = True

    def encode(self, texts: TextList, threads: int) -> Ragged:
        strings = list(map(bytes.decode, texts))
        with _THREAD_SETTING, _max_threads(threads):
            encodings = self._tokenizer.encode_batch(
                strings, add_special_tokens=False, encode_special_tokens=True
            )
        rows: list[Any] = list(map(np.from_dlpack, map(attrgetter("ids_dlpack"), encodings)))
        return Ragged.from_rows(rows)


class _Legacy(_Tokenizers):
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
