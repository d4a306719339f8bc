"""Encoding batches of documents."""

from prep.tokenization.engines import load_reference
from prep.tokenization.engines.interface import Encoded
from prep.tokenization.tokenizer import Tokenizer


class Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._reference = load_reference(tokenizer.library, tokenizer.files)

    @property
    def engine(self) -> str:
        return self._reference.name

    def encode(self, texts: list[bytes], threads: int = 1) -> Encoded:
        return self._reference.encode(texts, threads)


_encoders: dict[object, Encoder] = {}


def encoder(tokenizer: Tokenizer) -> Encoder:
    key = (tokenizer.fingerprint, tokenizer.suspects)
    if key not in _encoders:
        _encoders.clear()
        _encoders[key] = Encoder(tokenizer)
    return _encoders[key]
