"""Training a SentencePiece model that keeps every byte, newline and indent."""

import io
import re
from collections.abc import Iterable, Iterator

from prep.core.errors import DataError, UsageError
from prep.recipe.settings import TrainTokenizerSettings

RESERVED = 256 + 3  # The bytes, and <unk>, <s> and </s>.

# The trainer skips long sentences, so documents are cut up: after a line if possible, else
# before a word.
_SENTENCE = re.compile(r".{1,1000}\Z|.{1,1000}\n|.{1,1000}(?= )|.{1,1000}", re.DOTALL)


def train_sentencepiece(texts: Iterable[bytes], settings: TrainTokenizerSettings) -> bytes:
    """The bytes of a .model file. They depend only on the texts, the settings and the library."""
    import sentencepiece

    if settings.vocab_size <= RESERVED:
        raise UsageError(
            f"A vocabulary of {settings.vocab_size} is too small: bytes and markers alone take "
            f"{RESERVED} ids. Raise vocab_size."
        )
    # Read everything first: an error raised inside the trainer's iterator loses its type and text.
    sentences = list(_sentences(texts))
    if not any(sentence.strip() for sentence in sentences):
        raise DataError("There is no text to train a tokenizer on. Check the source.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type=settings.model,
            vocab_size=settings.vocab_size,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            max_sentence_length=8192,
            num_threads=4,  # Fixed, since it is saved in the model and moves unigram scores.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise _translate_error(str(error), settings.vocab_size) from error
    return model.getvalue()


def _sentences(texts: Iterable[bytes]) -> Iterator[bytes]:
    for text in texts:
        # The trainer skips any sentence that holds U+2585, its own mark for unknown text.
        for sentence in _SENTENCE.findall(text.decode(errors="replace").replace("\u2585", "")):
            yield sentence.encode()


def _translate_error(message: str, vocab_size: int) -> Exception:
    if most := re.search(r"set it to a value <= (\d+)", message):
        return UsageError(
            f"The sample is too small for a vocabulary of {vocab_size}: it supports at most "
            f"{most[1]}. Lower vocab_size, or give more text."
        )
    if least := re.search(r"smaller than required_chars\. \d+ vs (\d+)", message):
        return UsageError(
            f"A vocabulary of {vocab_size} is too small for this sample: its characters, the "
            f"bytes and the markers take {least[1]} ids. Raise vocab_size above that."
        )
    return DataError(f"SentencePiece could not train on this sample: {message}")
