import hashlib
import json
import pickle
import shutil

import pytest

from prep.core.errors import UsageError
from prep.recipe.settings import TokenizerSettings
from prep.tokenization import encoder, resolve
from tests.support.libraries import (
    AWKWARD,
    CODE,
    GPT2,
    MINILM,
    PROSE,
    PYTHIA,
    SMOLLM2,
    T5,
    carry,
    edited,
    encoded,
    hub_file,
    library_ids,
    sentencepiece_model,
    word_tokenizer,
)
from tests.support.paths import shared

TEXTS = [*AWKWARD, PROSE[0], CODE[0][:5000]]
WORDS = {"?": 0, "a": 1, "b": 2, "<end>": 3, "<stop>": 4}


def load(name=None, **settings):
    return resolve(TokenizerSettings(name=name and str(name), **settings))


def test_default_is_gpt2_with_eos_after_each_document():
    tokenizer = load()
    info = tokenizer.info
    assert (info.name, info.vocab_size, info.eos_id, info.bos_id) == (GPT2, 50257, 50256, None)
    assert (tokenizer.prefix, tokenizer.suffix, tokenizer.dtype) == ((), (50256,), "uint16")
    assert (info.pad_id, info.unk_id, tokenizer.warnings) == (None, None, ())
    assert info.files == {k: hashlib.sha256(v).hexdigest() for k, v in tokenizer.files.items()}
    assert pickle.loads(pickle.dumps(tokenizer)) == tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOLLM2, PYTHIA, T5, MINILM])
def test_ids_are_the_librarys(name):
    assert encoded(encoder(load(name, eos=False)), TEXTS) == library_ids(name, TEXTS)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
def test_ids_are_sentencepieces(tmp_path, kind):
    model = sentencepiece_model(tmp_path / "m.model", model_type=kind)
    tokenizer = load(model, bos=True)
    assert encoded(encoder(tokenizer), TEXTS) == library_ids(model, TEXTS)
    assert (tokenizer.prefix, tokenizer.suffix, tokenizer.info.name) == ((1,), (2,), "m.model")


def test_bytes_are_their_own_ids():
    tokenizer = load("bytes")
    assert encoded(encoder(tokenizer), TEXTS) == [list(text.encode()) for text in TEXTS]
    assert (tokenizer.suffix, tokenizer.info.vocab_size, tokenizer.warnings) == ((256,), 257, ())


def test_saved_truncation_padding_and_template_are_ignored():
    saved = json.loads(hub_file(MINILM).read_bytes())
    assert saved["truncation"] and saved["padding"] and saved["post_processor"]
    hello = saved["model"]["vocab"]["hello"]
    ids = encoded(encoder(load(MINILM, eos="[SEP]")), ["hello", "hello " * 300])
    assert ids == [[hello], [hello] * 300]


@pytest.mark.slow
def test_saved_dropout_is_ignored(tmp_path):
    path = edited(GPT2, tmp_path / "t.json", lambda table: table["model"].update(dropout=0.5))
    assert encoded(encoder(load(path, eos=False)), TEXTS) == library_ids(GPT2, TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "spelled"), [(GPT2, "<|endoftext|>"), (T5, "</s>"), ("bytes", "<|endoftext|>")]
)
def test_text_that_spells_a_special_token_stays_text(name, spelled):
    tokenizer = load(name, pad="[PAD]")
    [ids] = encoded(encoder(tokenizer), [f"one {spelled} two{spelled} [PAD]"])
    assert not {tokenizer.info.eos_id, tokenizer.info.pad_id} & set(ids)


def test_a_word_that_spells_a_special_token_is_unknown(tmp_path):
    tokenizer = load(word_tokenizer(tmp_path, WORDS, ["<end>"]), eos="<end>")
    assert encoded(encoder(tokenizer), ["a <end> <stop>"]) == [[1, 0, 4]]
    ordinary = load(word_tokenizer(tmp_path, WORDS), eos="<end>")
    assert encoded(encoder(ordinary), ["a <end> <stop>"]) == [[1, 3, 4]]


@pytest.mark.parametrize("name", [SMOLLM2, PYTHIA])
def test_eos_may_be_id_zero(name):
    tokenizer = load(name)
    assert (tokenizer.suffix, tokenizer.info.eos_id, tokenizer.info.unk_id) == ((0,), 0, None)


@pytest.mark.parametrize(
    ("files", "eos"),
    [
        ({"config": {"eos_token_id": 3}}, 3),
        ({"config": {"eos_token_id": [4]}}, 4),
        ({"special_tokens_map": {"eos_token": {"content": "<stop>"}}}, 4),
        ({"tokenizer_config": {"eos_token": "<stop>"}, "config": {"eos_token_id": 3}}, 4),
        ({"tokenizer_config": {"eos_token": None}, "config": {"eos_token_id": 3}}, 3),
    ],
)
def test_eos_comes_from_the_configuration(tmp_path, files, eos):
    folder = word_tokenizer(tmp_path, WORDS, **files)
    assert load(folder).suffix == load(f"{folder}/tokenizer.json").suffix == (eos,)


@pytest.mark.parametrize("config", [{}, {"eos_token_id": [3, 4]}, {"eos_token_id": 99}])
def test_eos_is_never_guessed(tmp_path, config):
    folder = word_tokenizer(tmp_path, WORDS, ["<end>"], config=config)
    with pytest.raises(UsageError, match=r"its EOS.*<end>.*tokenizer\.eos=false"):
        load(folder)
    without = load(folder, eos=False)
    assert (without.suffix, without.info.eos_id, without.info.appends_eos) == ((), None, False)


def test_a_marker_that_sentencepiece_lacks_is_an_error(tmp_path):
    model = sentencepiece_model(tmp_path / "m.model", bos_id=-1)
    with pytest.raises(UsageError, match="its BOS"):
        load(model, bos=True)
    assert load(model, bos="<s>").prefix == (600,)


def test_new_special_tokens_follow_the_vocabulary():
    tokenizer = load(bos="<b>", eos="<e>", pad="<p>", unk="<u>", special=("<x>", "<p>"))
    info = tokenizer.info
    assert (info.bos_id, info.eos_id, info.pad_id, info.unk_id) == (50257, 50258, 50259, 50260)
    assert (info.vocab_size, tokenizer.prefix, tokenizer.suffix) == (50262, (50257,), (50258,))


@pytest.mark.slow
def test_an_ordinary_token_can_be_the_eos():
    tokenizer = load(eos="\n")
    assert (tokenizer.suffix, tokenizer.info.vocab_size) == ((198,), 50257)
    assert encoded(encoder(tokenizer), TEXTS) == library_ids(GPT2, TEXTS)


def test_pad_is_the_tokenizers_own_unless_turned_off():
    assert (load(T5).info.pad_id, load(T5, pad=False).info.pad_id) == (0, None)


def test_tokens_listed_only_in_the_configuration_keep_their_ids(tmp_path):
    config = {"added_tokens_decoder": {"5": {"content": "<fin>"}}, "eos_token": "<fin>"}
    tokenizer = load(word_tokenizer(tmp_path, WORDS, tokenizer_config=config), pad="<p>")
    assert (tokenizer.suffix, tokenizer.info.pad_id) == ((5,), 6)


def test_added_tokens_json_gives_the_ids_of_eos_and_pad(tmp_path):
    sentencepiece_model(tmp_path / "tokenizer.model")
    (tmp_path / "added_tokens.json").write_text('{"<fin>": 601, "<fill>": 600}')
    config = {"eos_token": "<fin>", "pad_token": {"content": "<fill>"}}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(config))
    info = load(tmp_path).info
    assert (info.eos_id, info.pad_id, info.vocab_size) == (601, 600, 602)


@pytest.mark.parametrize(("special", "ids"), [(False, [1, 5, 2]), (True, [0])])
def test_a_token_in_the_configuration_is_matched_unless_it_is_special(tmp_path, special, ids):
    config = {"added_tokens_decoder": {"5": {"content": "<t>", "special": special}}}
    tokenizer = load(word_tokenizer(tmp_path, WORDS, tokenizer_config=config), eos=False)
    assert encoded(encoder(tokenizer), ["a<t>b"]) == [ids]


def test_special_tokens_in_the_configuration_give_the_first_releases_files(tmp_path):
    """Pinned from that release, which was right about these."""
    listed = {
        "3": {"content": "<end>", "special": True},
        "5": {"content": "<fin>", "special": False, "normalized": True},
        "6": {"content": "<mask>", "special": True, "lstrip": True},
        "7": {"content": "<fill>", "special": False},
        "99": {"content": "<unused>", "special": True},
    }
    config = {"added_tokens_decoder": listed, "eos_token": "<fin>"}
    tokenizer = load(word_tokenizer(tmp_path, WORDS, tokenizer_config=config), pad="<fill>")
    assert (tokenizer.info.path, tokenizer.fingerprint) == (
        "tokenizers/379373950094c8bdd974c9c240617ddc",
        "5718c750082ce6e84048cab45c8648f2",
    )


def test_the_highest_id_decides_the_dtype(tmp_path):
    folder = word_tokenizer(tmp_path, {"?": 0, "a": 65535})
    narrow, wide = load(folder, eos=False), load(folder, eos=False, pad="<p>")
    assert (narrow.dtype, wide.dtype, wide.info.pad_id) == ("uint16", "int32", 65536)
    assert narrow.fingerprint != wide.fingerprint
    assert encoded(encoder(wide), ["a <p>"]) == [[65535, 0]]


@pytest.mark.slow
def test_fingerprint_follows_the_ids_and_nothing_else(tmp_path):
    plain = load()
    renamed = shutil.copytree(hub_file(GPT2).parent, tmp_path / "copy")
    same = [load(renamed), load(fast=False), load(pad="[PAD]"), load(eos="<|endoftext|>")]
    assert {tokenizer.fingerprint for tokenizer in same} == {plain.fingerprint}
    assert (same[0].info.name, same[0].info.path) == ("copy", plain.info.path)

    # The probe text does not use this merge, so only the file's content can tell.
    fewer = edited(GPT2, tmp_path / "t.json", lambda table: table["model"]["merges"].pop())
    others = [load(bos=True), load(eos=False), load(eos="<e>"), load(fewer, eos="<|endoftext|>")]
    assert len({tokenizer.fingerprint for tokenizer in [plain, *others]}) == 5


@pytest.mark.slow
def test_identity_follows_what_the_ids_mean():
    assert load().info.identity == load(bos=True, eos=False).info.identity
    assert load().info.identity != load(pad="[PAD]").info.identity


def test_carried_files_are_the_same_under_every_library_version():
    """Pinned, and run in both environments. The path is a hash of the files."""
    gpt2, own = load(bos=True, pad="[PAD]"), load("bytes")
    assert (gpt2.info.path, own.info.path) == (
        "tokenizers/0a2c7744f5476f192718c56c8d194f1d",
        "tokenizers/4f1ebb1f2bca942ca50a782dd03f0447",
    )
    assert gpt2.fingerprint == "f2dae703892b1f682a57d3164a5efe2c"


def test_a_carried_folder_resolves_to_the_same_tokenizer(tmp_path):
    model = sentencepiece_model(tmp_path / "m.model", model_type="unigram")
    first = load(model, eos="<e>", pad="<p>", special=("<x>",))
    again = load(carry(first, tmp_path / "carried"))
    assert (again.files, again.fingerprint) == (first.files, first.fingerprint)


def test_lost_text_is_warned_of():
    [t5], [bert] = load(T5).warnings, load(MINILM, eos=False).warnings
    assert "newlines" in t5 and "capitals" not in t5
    assert "capitals, accents" in bert
    assert load(shared("tokenizers/mistral-v1.model")).warnings == ()


def test_an_inexact_conversion_is_warned_of(tmp_path):
    model = sentencepiece_model(tmp_path / "m.model", treat_whitespace_as_suffix=True)
    assert any("transformers will give other ids" in text for text in load(model).warnings)


def test_remote_code_is_refused_with_advice(tmp_path):
    config = {"auto_map": {"AutoTokenizer": ["custom.Custom", None]}, "eos_token": "<end>"}
    folder = word_tokenizer(tmp_path, WORDS, tokenizer_config=config)
    with pytest.raises(UsageError, match=r"(?s)needs remote code.*save_pretrained"):
        load(folder)
    assert load(f"{folder}/tokenizer.json").suffix == (3,)


def test_remote_code_for_the_model_alone_is_no_obstacle(tmp_path):
    config = {"auto_map": {"AutoModel": "custom.Model"}, "eos_token_id": 3}
    assert load(word_tokenizer(tmp_path, WORDS, config=config)).suffix == (3,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.json", b'{"model": {"vocab"', "not a usable"),
        ("t.json", b'{"a": 1}', "not a usable"),
        ("t.json", b"[]", "not a usable"),
        ("t.json", b'{"model": {"type": "New", "vocab": {"a": 0}}}', "not a usable"),
        ("t.json", b'{"model": {"vocab": {"a": 0}, "unk_token": "?"}}', "not a usable"),
        ("t.model", b"", "not a usable"),
        ("t.model", b"IQ== 0\nIg== 1\n", "tiktoken rank file.*tokenizer.json"),
        ("cl100k_base.tiktoken", b"IQ== 0\r\nIg== 1\r\n", "tiktoken.*--tokenizer Xenova/gpt-4 "),
        ("t.json", b'{"vocab": [{"rank": 0, "token_bytes": "AA=="}]}', "tekken format"),
        ("t.model", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_broken_file_or_another_format_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        load(tmp_path / name, eos=False)


def test_tiktoken_is_named_for_an_encoding_or_a_folder(tmp_path):
    with pytest.raises(UsageError, match=r"o200k_base is a tiktoken encoding.*Xenova/gpt-4o\."):
        load("o200k_base")
    (tmp_path / "own.tiktoken").write_text("IQ== 0\nIg== 1\n")
    with pytest.raises(UsageError, match="tiktoken rank file"):
        load(tmp_path)


def test_a_vocabulary_may_hold_the_key_that_marks_tekken(tmp_path):
    assert (
        load(word_tokenizer(tmp_path, {"?": 0, "token_bytes": 1}), eos=False).info.vocab_size == 2
    )


def test_wrong_paths_say_what_to_do(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        load(tmp_path / "absent.model")
    with pytest.raises(UsageError, match=r"has no tokenizer\.json"):
        load(tmp_path)
    with pytest.raises(UsageError, match="is for Hub ids"):
        load(tmp_path, revision="main")
    with pytest.raises(UsageError, match="neither an existing path nor a Hub id"):
        load("some/deep/folder")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UsageError, match=r"config\.json is not a JSON object"):
        load(tmp_path)
