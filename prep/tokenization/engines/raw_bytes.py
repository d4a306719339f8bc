"""`bytes`: each byte of the UTF-8 text is its own id, and EOS is 256."""

from prep.core.ragged import Ragged, TextList, Texts
from prep.tokenization.definition import BYTE_ALPHABET, Definition, added_token, new_definition

EOS = "<|endoftext|>"


class Bytes:
    name = "bytes"
    local = True
    quick = True

    def encode(self, texts: TextList, threads: int) -> Ragged:
        return Texts.of(texts)


def definition() -> Definition:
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
        added_tokens=[added_token(EOS, 256)],
        pre_tokenizer=step,
        decoder=step,
    )
