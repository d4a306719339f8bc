"""Encoding and decoding one text at a time, and what a tokenizer makes of a few fixed texts."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import SupportsInt

import numpy as np

from prep.core.errors import DataError
from prep.core.keys import PROBE
from prep.core.user_cache import memoized
from prep.tokenization.definition import bytes_of_token, ordinary_added_tokens, outline
from prep.tokenization.engines import compiled, failing_as, load_reference
from prep.tokenization.tokenizer import DEFINITION, MODEL, Library

_LONGEST_CHARACTER = 4  # In bytes, and so in tokens.

# By its name in the warning: a text, and the part of it that must survive encoding and decoding.
_ROUND_TRIPS = {
    "newlines": ("one\ntwo", "\n"),
    "indentation": ("one\n    two", "    "),
    "tabs": ("one\ttwo", "\t"),
    "capitals": ("One Two", "T"),
    "accents": ("un café", "é"),
    "some ASCII symbols": ("a {b} c", "{"),
    "characters outside its vocabulary": ("a 𓀀 b", "𓀀"),
}


class Codec:
    def __init__(self, library: Library, files: Mapping[str, bytes]) -> None:
        self._reference = load_reference(library, files)
        self._decoder = compiled(files[DEFINITION])

    def encode(self, text: str) -> list[int]:
        """The ids that a shard would hold for `text`, without markers."""
        return list(map(int, self._reference.encode([text.encode(errors="replace")], 1).values))

    def decode(self, ids: Iterable[SupportsInt]) -> str:
        """Special tokens come out as their text."""
        tokens = ids.tolist() if isinstance(ids, np.ndarray) else [int(i) for i in ids]
        return str(self._decoder.decode(tokens, skip_special_tokens=False))

    def spellings(self, vocab_size: int) -> list[bytes]:
        """The bytes that each id adds to a text, which may be only part of a character."""
        before = self.encode("a")[-1:]  # Decoders treat a text's first token differently.
        skipped, spellings = len(self.decode(before)), []
        for token_id in range(vocab_size):
            text = self.decode([*before, token_id])[skipped:]
            if "\ufffd" in text and "\ufffd" not in (name := self._decoder.id_to_token(token_id)):
                spellings.append(bytes_of_token(name))
            else:
                spellings.append(text.encode())
        return spellings

    def pieces(self, ids: Iterable[SupportsInt]) -> list[str]:
        """The text of each token. A character that spans several belongs to the last of them."""
        tokens = [int(token_id) for token_id in ids]
        pieces = []
        # Decoders may strip a space from the start of a text, so each token is decoded together
        # with the one before it, tokens[context:done], whose text is then cut off.
        context = done = 0
        for end in range(1, len(tokens) + 1):
            text = self.decode(tokens[context:end])
            unfinished = text.endswith("\ufffd") and end - done < 2 * _LONGEST_CHARACTER
            if unfinished and end < len(tokens):
                pieces.append("")
            else:
                pieces.append(text[len(self.decode(tokens[context:done])) :])
                context, done = done, end
        return pieces


@functools.lru_cache(maxsize=2)  # The folder is named for its content.
def load_codec(folder: Path) -> Codec:
    names = [DEFINITION, MODEL] if (folder / MODEL).exists() else [DEFINITION]
    try:
        files = {name: (folder / name).read_bytes() for name in names}
        return Codec("sentencepiece" if MODEL in files else "tokenizers", files)
    except (OSError, ValueError, LookupError) as error:
        raise DataError(
            f"Cannot load the tokenizer in {folder} ({error}). "
            "Copy the folder again, or rebuild the dataset."
        ) from error


@dataclass(frozen=True)
class Probed:
    ids: list[int]
    losses: list[str]
    converts_exactly: bool  # Whether tokenizer.json gives the same ids as the .model file.


def probe(library: Library, files: Mapping[str, bytes]) -> Probed:
    """Remembered, since loading the library would double the time of an unchanged build."""
    key = [b"probe", *files.values(), code_stamp("tokenizers", "sentencepiece")]
    with failing_as(ValueError):
        return memoized("tokenizers", key, Probed, lambda: _probe(library, files))


def code_stamp(*packages: str) -> bytes:
    """Part of a cache key, which changes when this package's code or any of these libraries does.

    It describes files rather than versions, which also covers rebuilt wheels and imports nothing.
    """
    ours = Path(__file__).parent
    specs = filter(None, map(find_spec, packages))
    folders = [Path(spec.origin).parent for spec in specs if spec.origin]
    files = [*ours.rglob("*.py"), *(path for folder in folders for path in folder.glob("*.*"))]
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(files)]
    return repr(stamps).encode()


def _probe(library: Library, files: Mapping[str, bytes]) -> Probed:
    codec = Codec(library, files)
    decoded = {name: codec.decode(codec.encode(text)) for name, (text, _) in _ROUND_TRIPS.items()}
    losses = [name for name, (_, part) in _ROUND_TRIPS.items() if part not in decoded[name]]
    converts_exactly = True
    if library == "sentencepiece":
        symbols = ordinary_added_tokens(outline(files[DEFINITION]))
        text = " ".join(["A plain text", *(token["content"] + "and" for token in symbols[:10])])
        converts_exactly = Codec("tokenizers", files).encode(text) == codec.encode(text)
    return Probed(codec.encode(PROBE), losses, converts_exactly)
