import json
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from prep.core.ragged import Ragged, Texts
from prep.dataset.text import Decoder
from prep.steps.kernels.decoding import compiled_decoder
from prep.steps.kernels.lines import long_lines
from tests.support.plain_ngrams import any_text
from tests.support.plain_paragraphs import is_long, lines_of, said

TWELVE = "one two three four five six seven eight nine ten eleven twelve"
pieces = st.sampled_from([TWELVE, TWELVE.upper(), "\n", "\r\n", *" a1-+=<≠.中が"])


def hashes(*texts):
    return [tuple(line["hash"]) for line in long_lines(Texts.of(text.encode() for text in texts))]


@given(st.lists(st.lists(pieces | any_text, max_size=12).map("".join), max_size=8))
def test_finds_the_long_lines_and_hashes_what_they_say(texts):
    texts += [text.replace("+", "=") for text in texts] + [f"* {text}." for text in texts]
    expected = [
        (n, line) for n, text in enumerate(texts) for line in lines_of(text) if is_long(line)
    ]
    found = long_lines(Texts.of(text.encode() for text in texts))
    spans = found[["document", "start", "end"]].tolist()
    assert [(n, texts[n].encode()[start:end].decode()) for n, start, end in spans] == expected
    sayings = [said(line) for _, line in expected]
    for half in found["hash"].T.tolist():
        assert len(set(half)) == len(set(sayings)) == len(set(zip(half, sayings, strict=True)))


def test_a_line_is_its_words_and_operators():
    line = f"{TWELVE}: x = a + 2"
    assert len(set(hashes(line, f"> {line.upper()}!\r\n", line.replace("one", "óne,")))) == 1
    others = line.replace("+", "*"), line.replace("+ ", "+ -"), line.replace("one t", "onet ")
    assert len(set(hashes(line, *others))) == 4


def test_a_short_phrase_stays_in_any_script():
    assert (
        hashes(TWELVE, "ありがとうございました、またね", "ขอบคุณมากครับแล้วพบกันใหม่", "今天天气很好")
        == []
    )
    long = (
        "本网站所有内容未经许可不得转载",
        "このサイトの文章を無断で転載することを固く禁止しています",
    )
    assert len(hashes(f"{TWELVE} thirteen", *long)) == 3


def test_a_line_of_any_length_is_hashed_whole():
    words = [f"w{n}ﷺ" for n in range(5000)]
    others = ([*words[:n], "other", *words[n + 1 :]] for n in (0, 511, 512, 4999))
    found = hashes(", ".join(words).upper(), *map(" ".join, [words, *others]))
    assert found[0] == found[1] and len(set(found)) == 5


def test_the_compiled_decoder_spells_any_ids():
    tokens = ["a", "bc", "é" * 8, "x" * 17, "y" * 70]
    model = {"vocab": {token: n for n, token in enumerate(tokens)}}
    definition = {"model": model, "added_tokens": [], "pre_tokenizer": None, "normalizer": None}
    info = SimpleNamespace(vocab_size=len(tokens))
    decoder = compiled_decoder(Decoder(info, "uint16", json.dumps(definition).encode()))
    rows = [[], [4, 0, 3, 2, 1], [99], [0, 4]]
    spelled = decoder.spell(Ragged.from_rows([np.array(row) for row in rows]))
    assert [*spelled] == ["".join(tokens[n] for n in row if n < 5).encode() for row in rows]
