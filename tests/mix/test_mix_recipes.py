import pytest

import prep
from prep.recipe.mix import load_any_recipe
from tests.support.commands import run_prep

RECIPE = """
out = "out"
source.val_fraction = 0.2
clean = { min_chars = 5, strip = true }

[sources.web]
train = ["crawl"]
val = ["held"]
weight = 0.7
clean.min_chars = 200

[sources.code]
hub = "owner/code"
weight = 3
"""


def load(folder, text=RECIPE, **overrides):
    (folder / "r.toml").write_text(text)
    return load_any_recipe([str(folder / "r.toml")], overrides)


def test_a_source_has_its_own_keys_over_the_recipes(tmp_path):
    mix = load(tmp_path)
    web, code = mix.sources.values()
    assert (mix.weights, web.out) == ({"web": 0.7, "code": 3}, f"{tmp_path}/out/web")
    assert (web.clean.min_chars, code.clean.min_chars, web.clean.strip) == (200, 5, True)
    assert (web.source.val, web.source.val_fraction) == ((f"{tmp_path}/held",), None)
    assert (code.source.hub, code.source.val_fraction) == ("owner/code", 0.2)


def test_a_flag_is_for_every_source_unless_it_names_one(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    flags = {"clean.min_chars": 1, "sources.code.clean.min_chars": 2, "sources.web.train": "new"}
    mix = load(tmp_path, **flags, **{"source.limit": 9})
    web, code = mix.sources.values()
    assert (web.clean.min_chars, code.clean.min_chars) == (1, 2)
    assert web.source.train == (f"{tmp_path}/here/new",)
    assert (mix.out, code.source.limit) == (f"{tmp_path}/out-first-9", 9)


def test_minhash_settings_reach_only_the_sources_that_use_them(tmp_path):
    keys = {"clean.minhash.bands": 7, "sources.web.clean.dedup": "near"}
    assert [r.clean.minhash.bands for r in load(tmp_path, **keys).sources.values()] == [7, 14]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("weight = 3", ""), "sources.code.weight is not set"),
        (("weight = 3", "weight = -1"), "sources.code.weight is -1"),
        (("weight = 3", "weight = nan"), "sources.code.weight is nan"),
        (("weight = 3", 'weight = "30%"'), "Source code: .*weight cannot be '30%'"),
        (("weight = 3", "wieght = 3"), "sources.code.wieght. Did you mean weight?"),
        (("weight = 3", "weight = 3\ndedup = true"), "Did you mean clean.dedup?"),
        (("weight = 3", "weight = 3\n[sources.more]"), "sources.more.weight is not set"),
        (("weight = 3", 'weight = 3\ntokenizer.name = "x"'), "All sources share"),
        (("weight = 3", 'weight = 3\nclean.exclude = "x"'), "Set clean.exclude for the whole"),
        (('hub = "owner/code"', ""), "Source code: There is nothing to read"),
        (("sources.code", 'sources."a/b"'), "cannot be called 'a/b'"),
        (("sources.code", 'sources.".."'), "unknown key"),
        (("sources.code", "sources.versions"), "cannot be called 'versions'"),
        (("sources.code", "sources.Web"), "only in case"),
        (("[sources.code]", "[[sources.code]]"), r"A \[sources.NAME\] table holds"),
        (("source.val_fraction = 0.2", 'source.train = "x"'), "as in sources.web.train"),
    ],
)
def test_a_bad_recipe_is_refused(tmp_path, change, message):
    with pytest.raises(prep.UsageError, match=message):
        load(tmp_path, RECIPE.replace(*change))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set sources.wbe.weight=1", "no [sources.wbe]. Did you mean web?"),
        ("--set sources.web.weight=0 --set sources.code.weight=0", "Every source has a weight"),
        ("--source copy", "as in sources.web.copy"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_written(project, flags, message):
    done = project.try_build(*flags.split())
    assert (done.returncode, message in done.stderr, project.out.exists()) == (2, True, False)


def test_a_source_cannot_be_named_for_a_single_dataset():
    done = run_prep("build", "demo", "--set", "sources.web.weight=1")
    assert (done.returncode, "no [sources.web]" in done.stderr) == (2, True)


def test_a_source_of_pairs_gets_causal_rows_beside_one_of_text(tmp_path):
    (tmp_path / "mix.toml").write_text(
        '[sources.a]\ntrain = "a.jsonl"\nweight = 1\ntarget_field = "answer"\n'
        '[sources.b]\ntrain = "b.jsonl"\nweight = 1\n'
    )
    sources = load_any_recipe([str(tmp_path / "mix.toml")], {}).sources.values()
    assert [(s.pack.mode, s.pack.causal) for s in sources] == [("pairs", True), ("concat", None)]
