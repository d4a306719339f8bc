"""One module per library, behind one interface. Each imports its library only when loaded."""

from collections.abc import Callable, Mapping

from prep.tokenization.engines import huggingface, raw_bytes, sentence_piece
from prep.tokenization.engines.interface import Reference
from prep.tokenization.tokenizer import DEFINITION, MODEL, Library

_REFERENCES: dict[Library, Callable[[Mapping[str, bytes]], Reference]] = {
    "tokenizers": lambda files: huggingface.load(files[DEFINITION]),
    "sentencepiece": lambda files: sentence_piece.SentencePiece(files[MODEL]),
    "bytes": lambda files: raw_bytes.Bytes(),
}


def load_reference(library: Library, files: Mapping[str, bytes]) -> Reference:
    """Raises ValueError if the library rejects the files."""
    return _REFERENCES[library](files)
