"""From a page's bytes to its text."""

import gzip
import sys

import pytest

from prep.core.errors import MissingExtra
from tests.support.commands import build
from tests.support.crawls import page, response
from tests.support.reading import built_texts, read_all, write

FIRST = "The harbour office opens at six, and the first ferry leaves soon after."
LAST = "Growers set out their apples in the market before dawn."


def read(tmp_path, body, content_type="text/html", **settings):
    body = body.encode() if isinstance(body, str) else body
    data = response(body, Content_Type=content_type)
    return read_all(write(tmp_path / "a.warc", data), **settings)


def article(middle):
    return f"<article><p>{FIRST}</p>{middle}<p>{LAST}</p></article>"


SENTENCES = {
    "It left on <time>Monday</time> in fog.": "It left on Monday in fog.",
    "It left on <em><time>Monday</time></em>.": "It left on Monday.",
    "Press <button>Save</button> to go on.": "Press Save to go on.",
    "The <label>Name</label> box is needed.": "The Name box is needed.",
    "We like <a rel=tag href=/t>ferries</a> a lot.": "We like ferries a lot.",
    "<ruby>東京<rt>とうきょう</rt></ruby>の<ruby>空<rp>(<rt>そら<rp>)</ruby>だ": "東京の空だ",
    "<b>北京</b>和<b>上海</b>&#12290;": "北京和上海。",
    "It holds 10<sup>6</sup> or 2<sup>n+1</sup> m<sup>3</sup>.": "It holds 10^6 or 2^(n+1) m^3.",
    "H<sub>2</sub>O is 101<sub>2</sub> on the 1<sup>st</sup>.": "H2O is 101_2 on the 1st.",
    "So <var>y</var><sub>1</sub><sup>2</sup> is 10<!-- --><sup>7</sup>.": "So y1^2 is 10^7.",
    "It left <!-- --><small><time>today</time></small><!-- --> in fog.": "It left today in fog.",
    "<time>1914</time>: War begins": "1914: War begins",
    "We met <a rel=author href=/a>Ada</a>, who rows.": "We met Ada, who rows.",
    "It sank in 1912<sup><a href=#n>3</a></sup>.": "It sank in 1912[3].",
}


@pytest.mark.parametrize(
    "extractor", ["resiliparse", pytest.param("trafilatura", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("html", SENTENCES)
def test_a_sentence_keeps_its_words(tmp_path, html, extractor):
    (text,) = read(tmp_path, article(f"<p>{html}</p>"), extractor=extractor).texts
    assert SENTENCES[html] in text.splitlines()


def test_powers_and_fractions_in_mathml_keep_their_meaning(tmp_path):
    power = "<msup><mn>10</mn><mn>6</mn></msup>"
    fraction = "<mfrac><mrow><mi>a</mi><mo>+</mo><mn>1</mn></mrow><mn>2</mn></mfrac>"
    (text,) = read(tmp_path, article(f"<p>So <math>{power}<mo>=</mo>{fraction}</math>.</p>")).texts
    assert "So 10^6=(a+1)/2." in text


@pytest.mark.parametrize(
    "html",
    [
        "<ul><li>Two eggs</li><li>Milk</li></ul>",
        "<h2>You need</h2><ul><li>Two eggs</li></ul>",
        "<ul><li>Two eggs and <a href=/m>milk</a></li></ul>",
        "<h2>You need</h2><ul><li>Two eggs and <a href=/m>milk</a></li></ul>",
        "<h2>Since <time>Two eggs</time></h2>",
        "<dl><dt>Born</dt><dd><time>Two eggs</time></dd></dl>",
        "<figure><table><tr><td>Two eggs</td></tr></table></figure>",
        "<figure><pre>Two eggs</pre></figure>",
    ],
)
def test_an_article_keeps_its_lists_tables_and_code(tmp_path, html):
    assert "Two eggs" in read(tmp_path, article(html)).texts[0]


@pytest.mark.parametrize(
    "html",
    [
        "<ul><li><a href=/>Junk</a></li><li><a href=/a>Junk</a> |</li></ul>",
        "<ul class=nav><li>Junk</li></ul>",
        "<div>By Ada <time>Junk</time></div>",
        "<p>It sank. <button>Junk</button></p>",
        "<p>It <button hidden>Junk</button> sank.</p>",
        "<form><label>Junk</label> <input></form>",
        "<figure><img src=a><figcaption>Junk</figcaption></figure>",
    ],
)
def test_menus_bylines_and_controls_stay_out(tmp_path, html):
    assert "Junk" not in read(tmp_path, article(html)).texts[0]


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("Shift_JIS", "cp932", "①髙橋さんと㈱山田"),
        ("EUC-KR", "cp949", "똠양꿍도 팝니다"),
        ("Big5", "big5hkscs", "佢哋喺碼頭"),
        ("gb2312", "gb18030", "朱镕基和陶喆"),
        ("iso-8859-1", "cp1252", "“Fähre” for 5 €"),
    ],
)
def test_a_charset_stands_for_the_wider_one_that_browsers_read(tmp_path, label, codec, text):
    assert read(tmp_path, page(text).encode(codec), f"text/html; charset={label}").texts == [text]
    assert read(tmp_path, page(text, f"<meta charset={label}>").encode(codec)).texts == [text]


def test_a_meta_tag_that_can_be_read_is_not_in_utf16(tmp_path):
    assert read(tmp_path, page(FIRST, "<meta charset=utf-16>")).texts == [FIRST]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (page("Паром ушёл в шесть.").encode("cp1251"), "garbled"),
        (page(f"{FIRST} Die Fähre fährt.").encode("cp1252"), "garbled"),
        (gzip.compress(page(FIRST).encode(), mtime=0), "not_text"),
        (b"\n%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n", "not_text"),
    ],
    ids=["Russian", "German", "gzip", "PDF"],
)
def test_what_cannot_be_decoded_is_dropped(tmp_path, body, reason):
    assert read(tmp_path, body, "text/html; charset=utf-8").dropped == {1: f"warc.{reason}"}


def test_a_page_whose_header_wrongly_claims_utf16_is_dropped(tmp_path):
    claim = "text/html; charset=utf-16"
    assert read(tmp_path, page(FIRST), claim).dropped == {1: "warc.garbled"}
    assert read(tmp_path, page(FIRST).encode("utf-16-le"), claim).texts == [FIRST]


def test_a_page_that_was_cut_in_its_last_character_is_kept(tmp_path):
    found = read(tmp_path, "<p>Паром ушёл".encode()[:-1], "text/html; charset=utf-8")
    assert found.texts == ["Паром ушё\ufffd"]


COSTLY = {
    "fonts": lambda: "".join(f"<p><font color={n}>a" for n in range(10_000)),
    "fonts closed too early": lambda: "".join(f"</b><p><i id={n}></p>" for n in range(10_000)),
    "fonts after a script": lambda: "<script><!--</script>" + COSTLY["fonts"](),
    "fonts with a > in a value": lambda: COSTLY["fonts"]().replace("color", "alt='>' color"),
    "options": lambda: "<select>" + "<option selected>a" * 20_000,
    "attributes": lambda: "<p " + " ".join(f"a{n}" for n in range(20_000)) + ">",
    "stray end tags": lambda: "<span>" * 40_000 + "</x>" * 40_000,
    "tags": lambda: "<br>" * 600_000,
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_page_that_would_cost_too_much_is_dropped(tmp_path, name):
    assert read(tmp_path, COSTLY[name]()).dropped == {1: "warc.too_costly"}


@pytest.mark.parametrize(
    "html",
    [
        "<table>" + "".join(f"<tr><td><font color={n}><b>a" for n in range(3000)) + "</table>",
        ("<select>" + "<option>a" * 250 + "</select>") * 50,
        "<img src='data:" + "a b " * 20_000 + "'>",
    ],
    ids=["old table", "countries", "long attribute"],
)
def test_a_large_or_untidy_page_is_still_read(tmp_path, html):
    assert LAST in read(tmp_path, article(html)).texts[0]


@pytest.mark.slow
def test_changing_the_extractor_builds_again(tmp_path):
    comment = "<div class=comments><p>First!</p></div>"
    source = write(tmp_path / "a.warc", response((article(f"<p>{LAST * 5}") + comment).encode()))
    flags = source, "--out", tmp_path / "out", "--tokenizer", "bytes", "--val-fraction", 0
    build(*flags)
    assert "First!" in built_texts(tmp_path / "out")[0]
    build(*flags, "--set", "source.extractor=trafilatura")
    assert "First!" not in built_texts(tmp_path / "out")[0]


def test_trafilatura_is_an_extra_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "trafilatura", None)
    with pytest.raises(MissingExtra, match="`trafilatura`"):
        read(tmp_path, page(FIRST), extractor="trafilatura")
