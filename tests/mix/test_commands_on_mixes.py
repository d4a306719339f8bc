"""What only a mix has. tests/versions runs on mixes too, for all that they share with datasets."""

import json
import shutil

import pytest
import xxhash

import prep
from tests.builder.test_near_duplicates import page
from tests.support.commands import run_prep
from tests.support.corpus import files_holding, sentences

WEB, CODE = sentences(120, seed=1), sentences(40, seed=2)
SECRET = "The key is under the third pot."


def hash_of(text):
    return xxhash.xxh3_128_hexdigest(text.encode())


def exclude(project, *texts):
    (project.folder / "takedowns.txt").write_text("".join(f"{hash_of(t)}\n" for t in texts))
    project.shared = [*{*project.shared, 'clean.exclude = "takedowns.txt"'}]


def test_inspect_shares_out_a_budget_and_warns_of_repeats(empty):
    empty.shared.append("pack.seq_len = 10")
    empty.add("web", ["x" * 1000], weight=3)  # With its EOS, 100 rows and their last target.
    empty.add("code", ["y" * 100])
    empty.add("later", ["z" * 100], weight=0)
    empty.build()
    (report,) = empty.json_lines("inspect", "--tokens", "2e3")
    figures = {
        n: (s["share"], s["tokens_drawn"], s["epochs"]) for n, s in report["sources"].items()
    }
    assert figures == {"web": (0.75, 1500, 1.5), "code": (0.25, 500, 5), "later": (0, 0, 0)}
    shown = empty.run("inspect", "--tokens", 2000)
    assert shown.stdout.splitlines()[-2].split() == [
        "code",
        "1",
        "25.0%",
        "101",
        "10",
        "500",
        "5.00",
    ]
    assert shown.stderr.startswith("warning: code would be read 5.00 times")
    assert "web" not in shown.stderr
    assert empty.run("inspect", "--tokens", 1600).stderr == ""
    assert empty.run("inspect", "--tokens", "1.5").returncode == 2


def test_a_page_is_of_one_source(project, tmp_path):
    project.build()
    assert "one of: web, code" in project.run("inspect", "--html", tmp_path / "p.html").stderr
    assert project.run("inspect", "--html", tmp_path / "p.html", "--source", "code").returncode == 0
    assert "code.jsonl" in (tmp_path / "p.html").read_text()
    assert "Did you mean code?" in project.run("inspect", "--source", "cod").stderr


def test_reading_commands_see_the_versions_that_the_mix_names(project):
    project.build()
    project.write("code", sentences(40, seed=3))
    project.build()
    project.run("rollback")
    shown = project.json_lines("show", "--doc", 2)
    assert [(each["source"], each["text"]) for each in shown] == [
        ("web", WEB[2]),
        ("code", CODE[2]),
    ]
    assert project.json_lines("show", "--doc", 2, "--source", "code")[0]["text"] == CODE[2]
    assert [each["source"] for each in project.json_lines("show", "--doc", 100)] == ["web"]
    assert project.run("show", "--doc", 500).returncode == 2

    found = [(each["source"], each["document"]) for each in project.json_lines("search", ".39 ")]
    assert found == [("web", 39), ("code", 39), ("code", None)]  # The last is not published.
    assert len(project.json_lines("search", ".39 ", "--limit", 1)) == 1
    assert (
        f"{hash_of(CODE[39])}  # train document 39 in code: "
        in project.run("search", ".39 ").stdout
    )


def test_dropped_counts_its_limit_and_knows_its_reasons_across_sources(empty):
    empty.add("web", ["a", "long enough"], "clean.min_chars = 3")
    empty.add("code", ["far too long", "b", "longer still"], "clean.max_chars = 3")
    empty.build()
    listed = empty.json_lines("dropped", "--limit", 2)
    assert [(e["source"], e["text"]) for e in listed] == [("web", "a"), ("code", "far too long")]
    assert len(empty.json_lines("dropped", "--reason", "too_long")) == 2
    assert "too_short, too_long" in empty.run("dropped", "--reason", "nonsense").stderr


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nanogpt", "datatrove", "parquet"])
def test_an_export_holds_each_sources_own_export(project, tmp_path, format):
    project.build()
    for _ in range(2):  # The second replaces the first.
        done = project.run("export", "--format", format, "--to", tmp_path / "all")
        assert done.returncode == 0, done.stderr
    run_prep("export", project.out / "web", "--format", format, "--to", tmp_path / "web")

    def files(folder):
        paths = (path for path in folder.rglob("[!.]*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in paths}

    assert files(tmp_path / "all/web") == files(tmp_path / "web") != {}
    assert json.loads((tmp_path / "all/weights.json").read_text()) == {"web": 3, "code": 1}


def test_verify_notices_an_edited_weight(project):
    project.build()
    file = project.out / "mix.json"
    file.write_text(file.read_text().replace('"weight":3.0', '"weight":4.0'))
    assert "mix.json: its content does not hash" in project.run("verify").stderr
    project.build()
    assert prep.open_dataset(project.out).weights["web"] == 3


def test_a_source_is_not_rolled_back_alone(project):
    project.build()
    project.write("web", WEB[1:])
    project.build()
    assert "Roll back the mix's folder" in run_prep("rollback", project.out / "web").stderr


def test_a_rollback_to_a_mix_that_has_lost_a_file_is_refused(project):
    project.build()
    project.sources.pop("code")
    project.build()
    next(project.out.glob("code/shards/*.bin")).unlink()
    assert "is not whole: code/shards/" in project.run("rollback").stderr
    shutil.rmtree(project.out / "code")
    assert project.run("rollback").returncode == 1
    assert "damaged" in project.run("versions").stdout
    assert list(project.texts()) == ["web"]


def test_sync_copies_what_is_missing_and_pins_it(project, tmp_path):
    first, copy = project.build()["version"], tmp_path / "copy"
    assert project.run("sync", copy).returncode == 0
    assert "Copied 0 files" in project.run("sync", copy).stdout
    project.write("web", WEB[1:])
    project.write("code", CODE[1:])
    project.build()
    for file in project.out.glob("code/shards/*.bin"):
        file.write_bytes(bytes(file.stat().st_size))
    assert project.run("sync", copy).returncode == 1
    run_prep("gc", copy / "web", "--keep", 1)
    assert prep.open_dataset(copy).version == first
    assert project.texts(location=copy) == {"web": WEB, "code": CODE}


@pytest.mark.slow
def test_one_list_excludes_from_every_source_and_a_purge_erases_it(project):
    project.shared.append("clean.dedup = true")
    project.write("web", [*WEB, SECRET])
    project.write("code", [SECRET, *CODE])
    project.build()
    exclude(project, SECRET, WEB[0], "in no source")
    warnings = project.try_build("--quiet").stderr
    assert warnings.count("warning") == 1
    assert f"1 hash in clean.exclude matches no document: {hash_of('in no source')}." in warnings
    assert project.try_build("--quiet").stderr == ""
    assert project.texts() == {"web": WEB[1:], "code": CODE}
    assert "holds the excluded document" in project.run("rollback").stderr

    alone = run_prep("gc", project.out / "web", "--purge")
    assert (alone.returncode, "purge the mix's folder" in alone.stderr) == (1, True)
    assert project.run("gc", "--purge").returncode == 0
    assert files_holding(project.out, SECRET) == []
    assert project.run("verify").returncode == 0


def test_a_takedown_reaches_a_source_that_has_left_the_recipe(project):
    project.write("code", [SECRET, *CODE])
    project.build()
    project.sources.pop("code")
    exclude(project, SECRET)
    project.build()
    assert "holds the excluded document" in project.run("rollback").stderr
    done = project.run("gc", "--purge")
    assert (done.returncode, f"delete {project.out}/code." in done.stderr) == (1, True)
    shutil.rmtree(project.out / "code")
    assert project.run("gc", "--purge").returncode == 0
    assert files_holding(project.out, SECRET) == []


def test_a_copy_bars_a_version_whose_excluded_source_has_left_the_recipe(project, tmp_path):
    project.build()
    project.run("sync", tmp_path / "copy")
    project.sources.pop("code")
    exclude(project, CODE[0])
    project.build()
    project.run("sync", tmp_path / "copy")
    assert "holds the excluded document" in run_prep("rollback", tmp_path / "copy").stderr


@pytest.mark.slow
@pytest.mark.parametrize(("listed_in", "built_before"), [("web", True), ("code", False)])
def test_a_takedown_takes_the_near_duplicates_in_other_sources(empty, listed_in, built_before):
    copy = page(0) + " Share this."
    empty.shared.append('clean.dedup = "near"')
    empty.add("web", [page(1), page(0), page(2)])
    empty.add("books", [page(3)])
    empty.add("code", [page(1) + " Share this.", page(4), copy])
    if built_before:
        empty.build()
    exclude(empty, page(0) if listed_in == "web" else copy)
    empty.build()
    assert empty.texts() == {"web": [page(1), page(2)], "books": [page(3)], "code": [page(4)]}
    assert empty.run("gc", "--purge").returncode == 0
    assert files_holding(empty.out, page(0)) == []


def test_a_purge_reaches_a_mix_whose_first_build_never_finished(project):
    project.write("web", [*WEB, SECRET])
    project.write("code", [{"body": "no text"}])
    assert project.try_build().returncode == 1
    exclude(project, SECRET)
    assert project.try_build().returncode == 1
    assert project.run("gc", "--purge").returncode == 0
    assert files_holding(project.out, SECRET) == []
