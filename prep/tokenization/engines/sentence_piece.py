"""The `sentencepiece` library: the reference for .model files."""

import threading

from prep.core.ragged import Ragged, TextList
from prep.tokenization.engines.interface import failing_as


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
