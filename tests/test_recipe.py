import pytest

from prep.core.errors import UsageError
from prep.recipe.loading import parse_setting, shipped_recipes
from prep.recipe.mix import load_any_recipe
from tests.support.commands import run_prep


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe_file(tmp_path, text, encoding="utf-8"):
    (tmp_path / "recipes").mkdir(exist_ok=True)
    (tmp_path / "recipes/news.toml").write_text(text, encoding=encoding)
    return "recipes/news.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_start_at_the_recipe_and_overrides_at_the_current_folder(tmp_path, encoding):
    text = '[source]\ntrain = "../raw/*.gz"\nval = ["v.txt"]\n[tokenizer]\nname = "sp.model"\n'
    recipe = load_any_recipe([recipe_file(tmp_path, text, encoding)], {"source.val": "mine.txt"})
    assert recipe.source.train == (f"{tmp_path}/raw/*.gz",)
    assert recipe.source.val == (f"{tmp_path}/mine.txt",)
    assert recipe.tokenizer.name == f"{tmp_path}/recipes/sp.model"
    assert recipe.out == f"{tmp_path}/data/news"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[pack]\nseqlen = 8", "unknown key pack.seqlen. Did you mean pack.seq_len?"),
        ("[shard]\nseq_len = 8", "Did you mean pack.seq_len?"),
        ('[clean]\ndedup = "exact"', "Choose from near, true, false"),
        ('[pack]\nmode = "bestfit"', "Choose from concat, best_fit, document, pairs"),
        ('[pack]\nseq_len = "long"', "pack.seq_len cannot be 'long'"),
        ("[source]\nval_fraction = 10", "below 1"),
        ("[tokenizer.train]\nseed = 1", "vocab_size"),
        ("[source", "line 1"),
        ("", "nothing to read"),
    ],
)
def test_a_wrong_recipe_says_what_to_change(tmp_path, text, message):
    done = run_prep("build", recipe_file(tmp_path, text + "\n"))
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("pack.seq_len=8", 8),
        ("source.revision=2024", "2024"),
        ("source.text_field=true", "true"),
        ("tokenizer.eos=false", False),
        ("tokenizer.eos=</s>", "</s>"),
        ('source.train=["a", "b"]', ("a", "b")),
        ("clean.template=", None),
    ],
)
def test_set_reads_a_value_as_its_key_needs(text, value):
    assert parse_setting(text) == (text.partition("=")[0], value)


@pytest.mark.parametrize(
    ("key", "values", "allowed"),
    [
        ("source.format", ["'tar'", "'jsonlx'"], "one of jsonl, json, parquet"),
        ("source.val_fraction", [-0.1, 1, "nan"], "a number, at least 0 and below 1"),
        ("source.max_record_mb", [0, 2001], "a size in MB, above 0 and up to 2,000"),
        ("source.max_bad", [-1, "'1%%'"], "a count such as 10 or a share such as 0.1%"),
        ("source.limit", [0, 1.5, "'all'"], "a whole number, 1 or more"),
        ("clean.minhash.ngram", [0, 101], "a whole number from 1 to 100"),
        ("clean.minhash.bands", [0, 501], "a whole number from 1 to 500"),
        ("clean.minhash.rows", [0, 10**6], "a whole number from 1 to 100"),
        ("clean.function", ["'mine.py'"], 'written as "file.py:name"'),
        ("clean.template", ["'{txt}'"], "a text with {text}"),
        ("shard.source_mb", [0, "inf"], "a size in MB, above 0"),
    ],
)
def test_a_value_out_of_range_is_refused_with_what_is_allowed(key, values, allowed):
    for value in values:
        done = run_prep("build", "demo", "--set", f"{key}={value}")
        assert done.returncode == 2
        assert f"{key} is {value}; it must be {allowed}" in done.stderr


def test_an_empty_name_for_the_messages_is_refused():
    with pytest.raises(UsageError, match="messages_field is ''; it must be a field's name"):
        load_any_recipe(["demo"], {"source.messages_field": ""})


def test_a_flag_displaces_the_recipe_key_that_it_contradicts():
    assert load_any_recipe(["tinystories"], {"source.val_fraction": 0.1}).source.val == ()
    assert load_any_recipe(["demo"], {"tokenizer.name": "bytes"}).tokenizer.train is None


def test_another_mode_drops_the_keys_of_the_recipes_own(tmp_path):
    file = recipe_file(tmp_path, 'source.train = "x"\npack = {seq_len = 8, stride = 4}')
    pack = load_any_recipe([file], {"pack.mode": "best_fit"}).pack
    assert (pack.mode, pack.seq_len, pack.stride) == ("best_fit", 8, None)


@pytest.mark.parametrize(
    ("target", "hub", "out"),
    [
        ("owner/Name", "owner/Name", "Name"),
        ("corpus/missing", None, "missing"),
        ("owner/part.jsonl.gz", None, "part"),
        ("owner/wiki.pl", "owner/wiki.pl", "wiki.pl"),
        ("dumps/a.tar", None, "a.tar"),
        ("corpus/*.txt", None, "corpus"),
        ("data/news", None, "news-shards"),
        ("https://me:secret@localhost/news.csv?token=secret", None, "news"),
    ],
)
def test_a_target_is_a_hub_id_only_if_it_cannot_be_a_path(tmp_path, target, hub, out):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "data/news").mkdir(parents=True)
    recipe = load_any_recipe([target], {})
    assert (recipe.source.hub, recipe.out) == (hub, f"{tmp_path}/data/{out}")


@pytest.mark.parametrize("suffix", ["tar", "tgz", "tar.lz4", "ZIP", "warc", "pq", "jsonl.zstd"])
def test_a_missing_file_of_any_format_is_reported_as_missing(suffix):
    assert load_any_recipe([f"dumps/a.{suffix}"], {}).source.hub is None
    done = run_prep("build", f"dumps/a.{suffix}", "--tokenizer", "bytes")
    assert f"dumps/a.{suffix} does not exist" in done.stderr


def test_a_misspelt_recipe_suggests_the_nearest():
    with pytest.raises(UsageError, match="Did you mean tinystories"):
        load_any_recipe(["tinystorys"], {})


def test_every_shipped_recipe_loads_and_is_listed():
    listed = [line.split()[0] for line in run_prep("recipes").stdout.splitlines()]
    assert listed == list(shipped_recipes())
    assert {"demo", "tinystories", "fineweb", "wikitext-103"} <= set(listed)
    for name in listed:
        assert load_any_recipe([name], {}).out.endswith(name.rpartition("/")[2])


@pytest.mark.parametrize(
    "text",
    ["out = " + "[" * 5000 + "]" * 5000, "out = " + "{a=" * 5000, "a." * 200 + "a = 1"],
    ids=["lists", "inline tables", "keys"],
)
def test_a_deeply_nested_recipe_is_refused(tmp_path, text):
    done = run_prep("build", recipe_file(tmp_path, text))
    assert (done.returncode, "news.toml is nested too deeply" in done.stderr) == (2, True)


@pytest.mark.parametrize("value", ["[" * 5000, "{" + "a." * 2000 + "a=1}"], ids=["lists", "keys"])
def test_a_deeply_nested_setting_is_refused_unless_it_is_quoted(value):
    done = run_prep("build", "demo", "--set", f"source.separator={value}")
    assert (done.returncode, "source.separator is nested too deeply" in done.stderr) == (2, True)
    assert parse_setting(f"source.separator='{value}'") == ("source.separator", value)
