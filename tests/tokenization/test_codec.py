import numpy as np
import pytest

from prep.core.errors import DataError
from prep.recipe.settings import TokenizerSettings
from prep.tokenization import load_codec, resolve
from tests.support.libraries import AWKWARD, GPT2, T5, carry, library_ids, sentencepiece_model
from tests.support.paths import shared


def codec_of(folder, name, **settings):
    tokenizer = resolve(TokenizerSettings(name, **settings))
    return tokenizer, load_codec(carry(tokenizer, folder / "carried"))


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, "bytes", "mistral"])
def test_text_comes_back_whole_and_in_pieces(tmp_path, name):
    name = str(shared("tokenizers/mistral-v1.model")) if name == "mistral" else name
    tokenizer, codec = codec_of(tmp_path, name, eos="<the end>")
    for text in AWKWARD:
        ids = np.array([*codec.encode(text), *tokenizer.suffix], np.uint16)
        pieces = codec.pieces(ids)
        assert codec.decode(ids) == "".join(pieces) == text + "<the end>"
        assert len(pieces) == len(ids)


@pytest.mark.slow
def test_pieces_show_token_borders(tmp_path):
    _, t5 = codec_of(tmp_path / "t5", T5)
    assert t5.pieces([*t5.encode("The house {"), 1]) == ["The", " house", " ", "<unk>", "</s>"]
    _, own = codec_of(tmp_path, "bytes")
    assert own.pieces("aé".encode()) == ["a", "", "é"]


def test_any_ids_can_be_shown(tmp_path):
    """A young model writes broken characters, and ids from the padding of its vocabulary."""
    _, codec = codec_of(tmp_path, "bytes")
    ids = [0xE4, 97, 300, *[0xFF] * 20, 98, 0xE4]
    expected = "\ufffda" + "\ufffd" * 20 + "b\ufffd"
    assert codec.decode(ids) == "".join(codec.pieces(ids)) == expected
    assert (codec.decode([]), codec.pieces([])) == ("", [])


def test_a_carried_sentencepiece_model_decides_the_ids(tmp_path):
    model = sentencepiece_model(tmp_path / "m.model", treat_whitespace_as_suffix=True)
    _, codec = codec_of(tmp_path, model)
    assert list(map(codec.encode, AWKWARD)) == library_ids(model, AWKWARD)


def test_a_missing_or_damaged_folder_is_named(tmp_path):
    with pytest.raises(DataError, match=tmp_path.name):
        load_codec(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"model": ')
    with pytest.raises(DataError, match=tmp_path.name):
        load_codec(tmp_path)
