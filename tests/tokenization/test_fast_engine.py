import functools
import os
import random
import sys
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from prep.recipe.settings import TokenizerSettings, TrainTokenizerSettings
from prep.tokenization import (
    Encoder,
    EnginesDisagree,
    encoder,
    prepare,
    resolve,
    train_sentencepiece,
    vetting,
)
from prep.tokenization import fast as giga
from prep.tokenization.fast import SuspectFinder
from tests.support.libraries import (
    AWKWARD,
    CODE,
    GPT2,
    PROSE,
    PYTHIA,
    SMOLLM2,
    T5,
    edited,
    encoded,
    library_ids,
    sentencepiece_model,
)
from tests.support.paths import shared

pytestmark = pytest.mark.slow

MUCH = 10**12
SENTENCEPIECE = {
    "default": {},
    "symbols": {"byte_fallback": True, "user_defined_symbols": "<sep>,<sep>2,th"},
}


def prepared(name, **options):
    return prepare(resolve(TokenizerSettings(name, eos=False, **options)), MUCH)


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    """From a short name to the tokenizer's full name, its prepared form and a fast encoder."""

    @functools.cache
    def load(name):
        path = tmp_path_factory.mktemp("model") / "m.model"
        if name in SENTENCEPIECE:
            name = sentencepiece_model(path, **SENTENCEPIECE[name])
        elif name == "trained":
            texts = [text.encode() for text in (*PROSE[:20], *CODE)]
            path.write_bytes(train_sentencepiece(texts, TrainTokenizerSettings(1500)))
            name = str(path)
        elif name not in (GPT2, PYTHIA):
            name = str(shared(f"tokenizers/{name}"))
        tokenizer = prepared(name, pad="[PAD]")
        return name, tokenizer, Encoder(tokenizer)

    return load


def assert_exact(loaded, texts, threads=1):
    name, _, ours = loaded
    pairs = zip(texts, encoded(ours, texts, threads), library_ids(name, texts), strict=True)
    assert [text[:200] for text, got, expected in pairs if got != expected] == []
    assert ours.engine == "gigatoken"


KINDS = [GPT2, PYTHIA, "dolma2.json", "mistral-v1.model", "trained", *SENTENCEPIECE]


@pytest.mark.parametrize("name", KINDS)
def test_real_text_has_the_references_ids(fast, name):
    assert_exact(fast(name), [*AWKWARD, *PROSE[:15], CODE[0], "a\u088f's", "", "\U00020000"])


@pytest.mark.parametrize(
    ("name", "stop", "threads"),
    [
        (GPT2, sys.maxunicode + 1, 1),
        (GPT2, 0x20000, 2),
        (PYTHIA, 0x20000, 1),
        ("mistral-v1.model", 0x20000, 1),
    ],
)
def test_every_code_point_has_the_references_ids(fast, name, stop, threads):
    suspect = np.zeros(sys.maxunicode + 1, bool)
    for first, end in fast(name)[1].suspects:
        suspect[first:end] = True
    codes = np.r_[:0xD800, 0xE000:stop]
    # Apart, since one suspect would send its neighbours to the reference as well.
    for group, template in ((~suspect[codes], "{0}'s {0}"), (suspect[codes], "{0}")):
        cases = [template.format(chr(code)) for code in codes[group].tolist()]
        texts = ["".join(cases[start : start + 100]) for start in range(0, len(cases), 100)]
        for start in range(0, len(texts), 2000):
            assert_exact(fast(name), texts[start : start + 2000], threads)


FRAGMENTS = st.one_of(
    st.text(max_size=4),
    st.text(st.characters(categories=["M", "Z", "N", "Cc"]), max_size=4),
    st.text("aeoAZ19.,'sdt \n\r\t\u0301\u0327▁", max_size=10),
    st.integers(1, 70).map(" ".__mul__),
    st.sampled_from(
        ["<|endoftext|>", "</s>", "<unk>", "[PAD]", "<sep>", "<0x20>", "|||IP_ADDRESS|||", " the"]
    ),
)


@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=40)
@given(texts=st.lists(st.lists(FRAGMENTS, max_size=10).map("".join), max_size=8))
def test_any_texts_have_the_references_ids(fast, name, texts):
    assert_exact(fast(name), texts)
    assert_exact(fast(name), [*texts, "Long texts are sent one by one. " * 300])


@pytest.mark.parametrize("name", [PYTHIA, "trained"])
def test_several_threads_give_the_same_ids(fast, name):
    texts = ["".join([*PROSE, *CODE] * 5), *PROSE]
    ours = fast(name)[2]
    assert encoded(ours, texts, threads=2) == encoded(ours, texts)
    assert ours.engine == "gigatoken"


def test_the_search_finds_real_differences_and_spares_common_text(fast):
    _, tokenizer, _ = fast(GPT2)
    text = "a\u088f's"
    unguarded = giga.Gigatoken(tokenizer.files["tokenizer.json"])
    if encoded(unguarded, [text]) == library_ids(GPT2, [text]):
        pytest.skip("these releases agree on U+088F")
    texts = [text, "é ß — “x” я 中 한 ก क 🙂"]
    assert SuspectFinder(tokenizer.suspects).find([text.encode() for text in texts]) == [0]


def test_marks_that_unicode_added_lately_are_suspect_under_nfc(fast):
    """Alone, such a mark encodes alike everywhere; beside another, it may be reordered."""
    marks = [chr(c) for c in range(0x20000) if unicodedata.combining(chr(c))]
    assert_exact(fast(PYTHIA), [f"a\u0301{mark}\u0323" for mark in marks])


CHARACTERS = st.characters(min_codepoint=0x80, exclude_categories=["Cs"])


@given(suspect=st.lists(CHARACTERS, max_size=4), others=st.lists(st.text(), max_size=5))
@example(suspect=["\x80", "\u07ff", "\u0800", "\uffff", "\U0010ffff"], others=["\u07fe\u0801"])
def test_the_finder_finds_exactly_the_texts_with_suspects(suspect, others):
    def block(character):
        return character if character <= "\uffff" else ord(character) // 64

    texts = [*others, *suspect, *(chr(ord(c) ^ 1) for c in suspect), *(f"é{c}x" for c in suspect)]
    blocks = set(map(block, suspect))
    finder = SuspectFinder(tuple((ord(c), ord(c) + 1) for c in suspect))
    expected = [n for n, text in enumerate(texts) if blocks & set(map(block, text))]
    assert finder.find([text.encode() for text in texts]) == expected


def test_the_finder_sees_across_its_own_steps():
    texts = [b"a" * ((1 << 18) - 1) + "\u088f".encode(), "\u088e".encode() * 200_000, b"x"]
    assert SuspectFinder(((0x88F, 0x890),)).find([*texts, "\u088f".encode()]) == [0, 3]


def test_the_cross_check_catches_a_disagreement(fast):
    # A real disagreement: we withhold the finding that would have routed these texts.
    unvetted = Encoder(replace(fast(PYTHIA)[1], suspects=()))
    texts = ["a\u088f's a\u0301\u1dfa\u0323"] * 5
    assert unvetted.engine == "gigatoken"
    with pytest.raises(EnginesDisagree):
        encoded(unvetted, texts)


def test_the_reference_takes_over_when_the_fast_engine_fails(fast, caplog):
    ours = Encoder(fast(GPT2)[1])
    ours._fast._backend = None
    assert encoded(ours, AWKWARD) == library_ids(GPT2, AWKWARD)
    assert ours.engine.startswith("tokenizers")
    assert "gigatoken failed on a batch" in caplog.text


def test_a_machine_without_the_fast_engine_uses_the_reference(fast, monkeypatch):
    tokenizer = fast(GPT2)[1]
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    assert encoded(Encoder(tokenizer), AWKWARD) == library_ids(GPT2, AWKWARD)


def test_the_engine_is_renewed_when_memory_has_grown(fast, monkeypatch):
    name, tokenizer, _ = fast("trained")
    resident = [10**8]
    monkeypatch.setattr(giga, "resident_bytes", lambda: resident[0])
    ours = Encoder(tokenizer)
    backends = []
    for growth in (0, giga.CACHE_BYTES // 2, giga.CACHE_BYTES, 0):
        resident[0] += growth
        assert_exact((name, tokenizer, ours), AWKWARD)
        backends.append(ours._fast._backend)
    assert backends[0] is backends[1] and backends[1] is not backends[2] is backends[3]


def test_the_engine_is_renewed_only_once_no_other_thread_holds_the_old_one(fast, monkeypatch):
    """Or the old cache would count as memory in use, and the limit would rise for ever."""
    name, tokenizer, _ = fast("trained")
    resident, inside, waiting = [10**8], threading.Event(), threading.Event()
    monkeypatch.setattr(giga, "resident_bytes", lambda: resident[0])
    ours, convert = Encoder(tokenizer), giga._as_awkward
    engine, wait = ours._fast, ours._fast._call_ended.wait
    old = engine._backend

    def hold_the_first_call(texts):
        if not inside.is_set():
            resident[0] += 2 * giga.CACHE_BYTES
            inside.set()
            assert waiting.wait(20) and engine._backend is old
        return convert(texts)

    monkeypatch.setattr(giga, "_as_awkward", hold_the_first_call)
    monkeypatch.setattr(engine._call_ended, "wait", lambda *args: (waiting.set(), wait(*args)))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(assert_exact, (name, tokenizer, ours), AWKWARD)
        assert inside.wait(60)
        assert_exact((name, tokenizer, ours), AWKWARD)
        first.result()
    assert ours._fast is engine and engine._backend is not old


def test_threads_that_share_an_encoder_get_the_librarys_ids_and_leave_its_setting(fast):
    def setting():
        return getattr(tokenizers, "get_max_threads", lambda: None)(), dict(os.environ)

    before, parts = setting(), [[*PROSE[n::8], *AWKWARD] for n in range(8)] * 4
    expected = [library_ids(GPT2, part) for part in parts[:8]] * 4
    for ours in (fast(GPT2)[2], Encoder(replace(fast(GPT2)[1], suspects=None))):
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(encoded, [ours] * 32, parts, [1, 3] * 16)) == expected
        assert setting() == before


def test_resident_bytes_sees_an_allocation():
    before, block = giga.resident_bytes(), random.randbytes(1000) * 100_000
    assert giga.resident_bytes() >= max(
        len(block), before + len(block) * (sys.platform == "linux") // 2
    )


def test_it_stays_off_when_forbidden_or_not_worth_it():
    for tokenizer in (prepared(GPT2, fast=False), prepare(resolve(TokenizerSettings()), 1000)):
        assert encoder(tokenizer).engine.startswith("tokenizers")
    assert encoder(tokenizer) is encoder(resolve(TokenizerSettings()))


@pytest.mark.parametrize("name", [SMOLLM2, T5, "bytes"])
def test_a_tokenizer_it_cannot_load_falls_back_quietly(name, caplog):
    assert encoder(prepared(name)).engine != "gigatoken"
    assert not caplog.records


def add(content, **flags):
    token = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return lambda table: table["added_tokens"].append(
        token | {"id": 50257, "content": content} | flags
    )


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (add("<mask>", lstrip=True), "depends on the text around it"),
        (add("|>>"), "overlaps a special one"),
        (lambda table: table.update(normalizer={"type": "Lowercase"}), "normalizer"),
        (lambda table: table["pre_tokenizer"].update(use_regex=False), "differs"),
    ],
)
def test_it_is_refused_where_it_is_not_shown_to_agree(tmp_path, edit, reason):
    name = edited(GPT2, tmp_path / "t.json", edit)
    finding = vetting.vet(resolve(TokenizerSettings(name, eos=False)))
    assert finding.suspects is None and reason in finding.refusal


def test_it_is_refused_when_sentencepiece_scores_tie(tmp_path):
    path = tmp_path / "m.model"
    sentencepiece_model(path)
    model = ModelProto.FromString(path.read_bytes())
    model.pieces[10].score = model.pieces[11].score
    path.write_bytes(model.SerializeToString())
    assert "equal scores" in vetting.vet(resolve(TokenizerSettings(str(path)))).refusal


def test_the_finding_is_cached_and_the_cache_is_optional(fast, tmp_path, monkeypatch):
    expected = fast("trained")[1]
    tokenizer = replace(expected, suspects=None)
    runs, vet = [], functools.cache(lambda: real(tokenizer))
    real = vetting.vet
    monkeypatch.setattr(vetting, "vet", lambda _: runs.append(1) or vet())

    def vettings():
        runs.clear()
        assert prepare(tokenizer, MUCH) == expected
        return len(runs)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (vettings(), vettings()) == (1, 0)
    [saved] = tmp_path.rglob("*.json")
    saved.write_text('{"suspects": [[')
    assert (vettings(), vettings()) == (1, 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(saved))  # No folder can be made here.
    assert (vettings(), vettings()) == (1, 1)
