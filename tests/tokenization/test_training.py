import re

import pytest
import sentencepiece

from prep.core.errors import DataError, UsageError
from prep.recipe.settings import TokenizerSettings, TrainTokenizerSettings
from prep.tokenization import resolve, train_sentencepiece
from tests.support.libraries import AWKWARD, CODE, PROSE

SAMPLE = [text.encode() for text in (*PROSE[:5], CODE[0])]


def train(texts=SAMPLE, vocab_size=700, model="bpe"):
    return train_sentencepiece(iter(texts), TrainTokenizerSettings(vocab_size, model))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_trained_model_is_lossless_repeatable_and_quiet(tmp_path, capfd, kind):
    model = train(model=kind)
    assert model == train(model=kind)
    assert capfd.readouterr() == ("", "")
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert len(processor) == 700
    texts = [*AWKWARD, CODE[1]]
    assert processor.decode(processor.encode(texts)) == texts
    # Newlines and indents are tokens of their own, and not merely spelled in bytes.
    indented = processor.encode("if x:\n        return")
    assert len(indented) <= 7 and not any(map(processor.is_byte, indented))
    (tmp_path / "m.model").write_bytes(model)
    assert resolve(TokenizerSettings(str(tmp_path / "m.model"))).warnings == ()


@pytest.mark.parametrize("document", ["qzjx " * 20_000, "qzjx" * 20_000, "qzjx \u2585 " * 500])
def test_no_document_is_skipped(document):
    processor = sentencepiece.SentencePieceProcessor(
        model_proto=train([*SAMPLE, document.encode()])
    )
    assert len(processor.encode("qzjx")) <= 2


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_too_large_a_vocabulary_is_told_a_size_that_works(kind):
    texts = [PROSE[0].encode()]
    with pytest.raises(UsageError, match="too small for a vocabulary of 30000") as caught:
        train(texts, 30_000, kind)
    most = int(re.search(r"at most (\d+)", str(caught.value))[1])
    assert len(sentencepiece.SentencePieceProcessor(model_proto=train(texts, most, kind))) == most


@pytest.mark.parametrize(("size", "needed"), [(100, "259"), (270, r"3\d\d")])
def test_too_small_a_vocabulary_is_told_what_it_needs(size, needed):
    with pytest.raises(UsageError, match=f"take {needed} ids. Raise vocab_size"):
        train(vocab_size=size)


def test_a_sample_without_text_is_an_error():
    with pytest.raises(DataError, match="no text"):
        train([b"", b" \n"])
