"""Special tokens that a text spells: the recipe's own are tokens, and the corpus's stay text."""

import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import prep
from prep.builder import token_checks
from prep.core.ragged import Texts
from prep.tokenization import marker_table
from prep.tokenization.definition import new_definition
from tests.support.commands import build, run_prep
from tests.support.corpus import write_jsonl
from tests.support.libraries import (
    GPT2,
    SMOLLM2,
    T5,
    edited,
    hub_file,
    library_ids,
    sentencepiece_model,
    word_tokenizer,
)

END, EOS = "<|endoftext|>", 256
SEP = 257  # The id that `special=["<sep>"]` gets in `bytes`.


def flags(folder, *settings, tokenizer="bytes"):
    options = [f"--set={setting}" for setting in settings]
    return "--out", folder / "out", "--val-fraction", 0, "--tokenizer", tokenizer, *options


def stored(folder):
    return [ids.tolist() for ids in prep.open_dataset(folder / "out")["train"]]


def built(folder, records, *settings, tokenizer="bytes"):
    records = [{"text": each} if isinstance(each, str) else each for each in records]
    (folder / "in.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    build(folder / "in.jsonl", *flags(folder, *settings, tokenizer=tokenizer))
    return stored(folder)


def spelled(*parts):
    """The `bytes` ids of a document of these texts and ids."""
    return [n for part in parts for n in (part.encode() if isinstance(part, str) else [part])] + [
        EOS
    ]


def function(folder, expression):
    (folder / "step.py").write_text(f"def run(text, record):\n    return {expression}\n")
    return f"clean.function={folder}/step.py:run"


def matching(path, texts):
    """What `tokenizers` gives when it matches special tokens."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return [list(each.ids) for each in tokenizer.encode_batch(texts, add_special_tokens=False)]


@pytest.mark.parametrize("setting", ["tokenizer.fast=true", "tokenizer.markers=text"])
def test_a_templates_markers_are_tokens_and_the_texts_are_not(tmp_path, setting):
    template = "clean.template=<sep>{text}<sep>{text}<|endof"
    texts = ["a", "<sep>", "text|> <sep> b"]
    assert built(tmp_path, texts, template, 'tokenizer.special=["<sep>"]', setting) == [
        spelled(SEP, text, SEP, text, "<|endof") for text in texts
    ]


QUOTING = "Some words before <sep> and some after"


@pytest.mark.parametrize(
    ("expression", "record", "expected"),
    [
        ("'<sep>' + text", "plain", (SEP, "plain")),
        ("'<%s>' % 'sep' + text", f"a {END}", (SEP, f"a {END}")),
        ("text", QUOTING, (QUOTING,)),
        ("text.lower()", QUOTING, (QUOTING.lower(),)),
        ("' '.join(text.split()[::-1])", "one <sep> two", ("two <sep> one",)),
        ("text + '<sep>'", "ends in <sep>", ("ends in <sep>", SEP)),
        (
            "'<sep>' + text[15:] + '<sep>' + text[:15]",
            QUOTING,
            (SEP, QUOTING[15:], SEP, QUOTING[:15]),
        ),
        ("text.replace('<sep>', '') + '<sep>'", "one <sep> two", ("one  two", SEP)),
        (
            "text + '<sep>' + record['more'][0]",
            {"text": "Q", "more": [QUOTING]},
            ("Q", SEP, QUOTING),
        ),
    ],
)
def test_a_functions_markers_are_tokens_unless_the_record_gave_them(
    tmp_path, expression, record, expected
):
    settings = function(tmp_path, expression), 'tokenizer.special=["<sep>"]'
    assert built(tmp_path, [record], *settings) == [spelled(*expected)]


def test_markers_keep_their_kind_through_later_steps(tmp_path):
    write = function(tmp_path, "None if text == 'drop' else ' Ü<sep>' + text")
    later = "clean.strip=true", "clean.lowercase=true", f"clean.template={END}{{text}}"
    texts = ["drop", QUOTING, END.upper()]
    assert built(tmp_path, texts, write, *later, 'tokenizer.special=["<sep>"]') == [
        spelled(EOS, "ü", SEP, text.lower()) for text in texts[1:]
    ]


def test_a_replacement_for_an_address_is_a_token_on_both_sides_of_a_pair(tmp_path):
    step = 'clean.steps=[{step = "pii", email_replacement = "<sep>"}]'
    pair = {"text": "To ann@site.org", "answer": "From bob@site.org who once wrote <sep>"}
    assert built(
        tmp_path, [pair], step, "source.target_field=answer", 'tokenizer.special=["<sep>"]'
    ) == [spelled("To ", SEP) + spelled("From ", SEP, " who once wrote <sep>")]


def stripping(table):
    table["added_tokens"][0] |= {"lstrip": True, "rstrip": True}


def spacing_only_the_start(table):
    table["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "marker", "edit"),
    [
        (SMOLLM2, "<|im_start|>", None),
        (GPT2, END, stripping),
        (T5, "<extra_id_1>", None),
        (T5, "<extra_id_10>", spacing_only_the_start),
    ],
)
def test_markers_as_tokens_give_the_librarys_ids(tmp_path, name, marker, edit):
    path = edited(name, tmp_path / "t.json", edit) if edit else hub_file(name)
    texts = ["none", "?user\nHi?\n?", "one ? two?three", "??", "é ?\u2003 é"]
    texts = [text.replace("?", marker) for text in texts]
    settings = "tokenizer.markers=tokens", "tokenizer.eos=false"
    assert built(tmp_path, texts, *settings, tokenizer=path) == matching(path, texts)


def test_sentencepiece_encodes_the_text_between_markers(tmp_path):
    model = sentencepiece_model(tmp_path / "m.model")
    question, answer = library_ids(model, ["a name", "it is"])
    ids = built(tmp_path, ["a name"], "clean.template=<s>{text}</s>it is", tokenizer=model)
    assert ids == [[1, *question, 2, *answer, 2]]


@pytest.mark.parametrize("markers", [["<a>"], ["<a>", "<a>b", "a>b"], ["b", "<ab>"]])
@given(st.lists(st.lists(st.sampled_from(["<a>", *"<>ab"])).map("".join), max_size=4))
def test_markers_are_found_as_a_regular_expression_finds_them(markers, texts):
    table = marker_table.MarkerTable(dict.fromkeys(map(str.encode, markers), 0))
    pattern = re.compile("|".join(sorted(markers, key=len, reverse=True)))
    expected = [[(m.start(), m[0].encode()) for m in pattern.finditer(text)] for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(marker_table, "_STEP", 4)
        found = table.find(Texts.of(map(str.encode, texts)))
    assert [found.get(row, []) for row in range(len(texts))] == expected


def corpus(folder, quoting, documents):
    texts = [f"Text {n}{END * 2 * (n < quoting)}" for n in range(documents)]
    return write_jsonl(folder / "in.jsonl", texts)


@pytest.mark.parametrize(
    ("quoting", "documents", "stops"), [(19, 19, False), (20, 200, False), (20, 199, True)]
)
def test_many_markers_in_the_corpus_stop_the_build(tmp_path, quoting, documents, stops):
    done = run_prep("build", corpus(tmp_path, quoting, documents), *flags(tmp_path))
    assert (done.returncode, "tokenizer.markers=tokens" in done.stderr) == (stops, stops)
    assert (tmp_path / "out/manifest.json").exists() != stops


def test_each_answer_to_that_stop_gives_its_ids(tmp_path):
    source = corpus(tmp_path, 30, 30)
    assert f"30 of 30 documents spell a special token of bytes, such as {END}" in (
        run_prep("build", source, *flags(tmp_path)).stderr
    )
    for value, units, ending in (
        ("text", 0, [END] * 2),
        ("tokens", 1, [EOS] * 2),
        ("text", 1, [END] * 2),
    ):
        done = build(source, *flags(tmp_path, f"tokenizer.markers={value}"))
        assert (done["units"]["built"], stored(tmp_path)[0]) == (units, spelled("Text 0", *ending))
    assert run_prep("build", source, *flags(tmp_path)).returncode == 1


def test_a_new_special_token_rebuilds_only_a_recipe_that_writes_it(tmp_path):
    source, write = corpus(tmp_path, 1, 3), function(tmp_path, "'<sep>' + text[:6]")
    build(source, *flags(tmp_path, write))
    assert build(source, *flags(tmp_path, write, "tokenizer.pad=<pad>"))["units"]["built"] == 0
    build(source, *flags(tmp_path, write, 'tokenizer.special=["<sep>"]'))
    assert stored(tmp_path)[1] == spelled(SEP, "Text 1")


def forget_counts(folder):
    """Leave the cache as an earlier release wrote it."""
    for path in folder.glob("out/cache/*.cache"):
        entries = json.loads(path.read_bytes())
        for product in entries.get("products", {}).values():
            product.pop("markers", None)
        path.write_text(json.dumps(entries))


@pytest.mark.parametrize("run_tokens", [1 << 14, 50])
@pytest.mark.parametrize(("quoting", "stops"), [(10, False), (200, True)])
def test_an_earlier_releases_units_are_counted_and_not_built_again(
    tmp_path, monkeypatch, quoting, stops, run_tokens
):
    monkeypatch.setattr(token_checks, "_RUN_TOKENS", run_tokens)
    source = corpus(tmp_path, quoting, 400)
    build(source, *flags(tmp_path, "tokenizer.markers=text"))
    forget_counts(tmp_path)
    assert run_prep("build", source, *flags(tmp_path), "--dry-run").returncode == 0
    assert run_prep("build", source, *flags(tmp_path)).returncode == stops
    done = build(source, *flags(tmp_path, "tokenizer.markers=text"))
    assert (done["status"], done["units"]["built"]) == ("unchanged", 0)


@pytest.mark.parametrize("by_function", [False, True])
def test_an_earlier_releases_spelled_out_markers_are_corrected(tmp_path, monkeypatch, by_function):
    source = corpus(tmp_path, 0, 3)
    write = f"clean.template={{text}}{END}"
    write = function(tmp_path, f"text + '{END}' * ('2' in text)") if by_function else write
    with monkeypatch.context() as released:
        released.setattr("prep.steps.markers.written_by", lambda *_: ())
        build(source, *flags(tmp_path, write))
    forget_counts(tmp_path)
    assert stored(tmp_path)[2] == spelled("Text 2", END)
    build(source, *flags(tmp_path, write))
    assert stored(tmp_path)[2] == spelled("Text 2", EOS)
    assert build(source, *flags(tmp_path, write))["units"]["built"] == 0


WORDS = {"?": 0, "a": 1, "<s>": 2, "</s>": 3}


def with_template(folder, single, **config):
    """A tokenizer whose tokenizer.json puts these markers around a text."""
    config = {"eos_token": "</s>"} | config
    word_tokenizer(folder, WORDS, ["<s>", "</s>"], tokenizer_config=config)
    pieces = [
        {"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}}
        for name in single.split()
    ]
    known = {text: {"id": text, "ids": [WORDS[text]], "tokens": [text]} for text in ("<s>", "</s>")}
    step = {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": known}
    table = json.loads((folder / "tokenizer.json").read_text())
    table["post_processor"] = {"type": "Sequence", "processors": [step]}
    (folder / "tokenizer.json").write_text(json.dumps(table))
    return folder


@pytest.mark.parametrize(
    ("single", "config", "adds"),
    [
        ("A", {"bos_token": "<s>"}, False),
        ("A", {"bos_token": "<s>", "add_bos_token": True}, True),
        ("A", {"add_bos_token": True}, False),
        ("<s> A", {"bos_token": "<s>"}, True),
        ("<s> A", {"bos_token": "<s>", "add_bos_token": False}, False),
        ("<s> A", {}, True),
        ("<s> A </s>", {"bos_token_id": 2}, True),
        ("<s> A </s>", {"cls_token": "<s>"}, False),
    ],
)
def test_bos_follows_the_configuration_unless_it_is_set(tmp_path, single, config, adds):
    folder = with_template(tmp_path / "model", single, **config)
    assert built(tmp_path, ["a"], tokenizer=folder) == [[2] * adds + [1, 3]]
    carried = shutil.copytree(prep.open_dataset(tmp_path / "out").tokenizer_path, tmp_path / "own")
    assert built(tmp_path, ["a"], tokenizer=carried) == [[2] * adds + [1, 3]]
    assert built(tmp_path, ["a"], "tokenizer.bos=false", tokenizer=folder) == [[1, 3]]


def test_a_llama_folder_with_only_a_sentencepiece_model_has_bos(tmp_path):
    (folder := tmp_path / "model").mkdir()
    model = sentencepiece_model(folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    [ids] = library_ids(model, ["a"])
    assert built(tmp_path, ["a"], tokenizer=folder) == [[1, *ids, 2]]
    assert built(tmp_path, ["a"], tokenizer=model) == [[*ids, 2]]


def test_a_text_that_starts_with_bos_gets_a_second_only_on_request(tmp_path):
    folder, tokens = with_template(tmp_path / "model", "<s> A"), "tokenizer.markers=tokens"
    assert built(tmp_path, ["<s> a", "a"], tokens, tokenizer=folder) == [[2, 1, 3]] * 2
    assert built(tmp_path, ["<s> a"], tokens, "tokenizer.bos=true", tokenizer=folder) == [
        [2, 2, 1, 3]
    ]


def test_too_many_unknown_tokens_stop_the_build(tmp_path):
    folder = with_template(tmp_path / "model", "A")
    assert built(tmp_path, ["a a a b"], tokenizer=folder) == [[1, 1, 1, 0, 3]]
    source = write_jsonl(tmp_path / "more.jsonl", ["a a b"])
    done = run_prep("build", source, *flags(tmp_path, tokenizer=folder))
    assert done.returncode == 1 and "25.0%" in done.stderr and "max_unknown" in done.stderr
    assert stored(tmp_path) == [[1, 1, 1, 0, 3]]
    done = build(source, *flags(tmp_path, "tokenizer.max_unknown=0.25", tokenizer=folder))
    assert (done["units"]["built"], stored(tmp_path)) == (0, [[1, 1, 0, 3]])


def test_text_that_is_skipped_for_want_of_an_unknown_token_stops_the_build(tmp_path):
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}
    (path := tmp_path / "ab.json").write_text(json.dumps(new_definition(model)))
    eos = "tokenizer.eos=</s>"
    assert built(tmp_path, ["abba"], eos, tokenizer=path) == [[0, 1, 1, 0, 2]]
    source = write_jsonl(tmp_path / "more.jsonl", ["axyz"])
    done = run_prep("build", source, *flags(tmp_path, eos, tokenizer=path))
    assert done.returncode == 1 and "75.0%" in done.stderr and "max_unknown" in done.stderr
    allowed = flags(tmp_path, eos, "tokenizer.max_unknown=0.8", tokenizer=path)
    build(source, *allowed, "--allow-shrink")
    assert stored(tmp_path) == [[0, 2]]


def test_an_eos_that_is_the_unknown_token_too_is_not_counted(tmp_path):
    folder = with_template(tmp_path / "model", "A", eos_token="?")
    assert built(tmp_path, ["a"], tokenizer=folder) == [[1, 0]]
