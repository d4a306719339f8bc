from hypothesis import given
from hypothesis import strategies as st

from prep.core.ragged import Texts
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
