import sys

import pytest

from prep.core.ragged import Texts
from prep.steps.plain import is_blank
from tests.support.commands import run_prep
from tests.support.corpus import SMALL_UNITS, build_small, sentences, texts_of, write_jsonl
from tests.support.paths import ROOT


def cleaned(tmp_path, records, *settings):
    flags = [part for setting in settings for part in ("--set", f"clean.{setting}")]
    source = write_jsonl(tmp_path / "in.jsonl", records)
    done = build_small(source, tmp_path / "out", "--val-fraction", 0, *flags)
    return texts_of(tmp_path / "out"), done


@pytest.mark.parametrize(
    ("settings", "before", "after", "dropped"),
    [
        ([], [" Keep  it\r\n", "\u3000\xa0"], [" Keep  it\r\n"], {"empty": 1}),
        (["lowercase=true"], ["ZOË"], ["zoë"], {}),
        (["strip=true"], ["\u2003 a b\n"], ["a b"], {}),
        (["normalize=NFKC"], ["ﬁe\u0301"], ["fié"], {}),
        (['template=" {text} {x}"'], ["{text}", ""], [" {text} {x}"], {"empty": 1}),
        (
            ["min_chars=2", "max_chars=3", "strip=true", "template=<{text}>"],
            [" a ", "雨雨雨", "ab", "abcd"],
            ["<雨雨雨>", "<ab>"],
            {"too_short": 1, "too_long": 1},
        ),
    ],
)
def test_cleaning_settings(tmp_path, settings, before, after, dropped):
    texts, done = cleaned(tmp_path, before, *settings)
    assert (texts, done["records"]["dropped"]) == (after, {"empty": 0} | dropped)


@pytest.mark.slow
def test_blank_means_what_python_calls_white_space():
    characters = [chr(n) for n in range(sys.maxunicode + 1) if not 0xD800 <= n < 0xE000]
    blank = is_blank(Texts.of(character.encode() for character in characters))
    assert blank.tolist() == [character.isspace() for character in characters]


def test_a_function_sees_other_fields_and_editing_it_redoes_its_work(tmp_path):
    file = tmp_path / "mine.py"
    code = "print('this must not reach the JSON on stdout')\n"
    code += "def pick(text, record):\n    return text + '!' if record['meta']['n'] > {} else None\n"
    records = [{"text": f"t{n}", "meta": {"n": n}} for n in range(4)]
    file.write_text(code.format(1))
    texts, done = cleaned(tmp_path, records, f"function={file}:pick")
    assert (texts, done["records"]["dropped"]["filtered"]) == (["t2!", "t3!"], 2)

    moved = file.rename(tmp_path / "moved.py")
    assert cleaned(tmp_path, records, f"function={moved}:pick")[1]["units"]["built"] == 0
    moved.write_text(code.format(0))
    assert cleaned(tmp_path, records, f"function={moved}:pick")[0] == ["t1!", "t2!", "t3!"]


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        ("return 1 / 0 if '0.250 ' in text else text", 1, "line 251: clean.function failed: Zero"),
        ("return True", 1, "returned bool, not text or None"),
        ("return '\\ud800'", 1, "UnicodeEncodeError"),
        ("raise SystemExit(0)", 1, "SystemExit"),
        ("pass\nraise SystemExit(0)", 2, "cannot load"),
        ("return (", 2, "SyntaxError"),
        ("pass\ndel mine", 2, "defines no function mine"),
    ],
)
def test_a_failing_function_is_explained(tmp_path, body, code, message):
    (tmp_path / "f.py").write_text(f"def mine(text, record):\n    {body}\n")
    source = write_jsonl(tmp_path / "in.jsonl", sentences(300))
    function = f"clean.function={tmp_path}/f.py:mine"
    done = run_prep("build", source, "--out", tmp_path / "out", *SMALL_UNITS, "--set", function)
    assert done.returncode == code
    assert message in done.stderr


def test_the_example_filter_keeps_prose_and_drops_debris(tmp_path):
    prose = (
        "The kettle sang at dawn, and the boats went out with the tide.\n"
        "Zoë counted three of them from the window of her small kitchen.\n"
        "One was red, and it came home last, long after all the others."
    )
    debris = ["Click here", "Buy cheap boats now today\n" * 20, "12 34 56 | 78 90 " * 30]
    function = f"function={ROOT}/pipelines/examples/quality.py:keep_prose"
    assert cleaned(tmp_path, [*debris, prose], function)[0] == [prose]
