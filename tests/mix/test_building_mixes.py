import json
import shutil
import threading

import pytest

import prep
from prep.store import Disk
from prep.tasks.executor import connect
from tests.support.commands import build, run_prep
from tests.support.corpus import build_small, published, sentences, texts_of, write_jsonl
from tests.support.paths import ROOT

WEB, CODE = sentences(120, seed=1), sentences(40, seed=2)


def built(result):
    return {name: each["units"]["built"] for name, each in result["sources"].items()}


def test_each_source_is_the_dataset_that_its_own_recipe_gives(project, tmp_path):
    project.sources["code"].append("clean.lowercase = true")
    done = project.build()
    assert project.texts() == {"web": WEB, "code": [text.lower() for text in CODE]}
    assert (done["status"], done["records"]["kept"]) == ("built", 160)
    alone = build_small(tmp_path / "web.jsonl", tmp_path / "alone", "--val-fraction", 0)
    assert published(project.out / "web") == published(tmp_path / "alone")
    mix = json.loads((project.out / "mix.json").read_bytes())
    assert mix["sources"][0] == {"name": "web", "version": alone["version"], "weight": 3}


def test_the_frozen_recipe_gives_the_frozen_mix_less_a_copy_of_a_validation_text(tmp_path):
    prep.build(ROOT / "tests/format_1/source/mixed.toml", tmp_path)
    frozen = ROOT / "tests/format_1/mixed"
    assert published(tmp_path / "notes") == published(frozen / "notes")
    first, copy, last = texts_of(frozen / "code")
    assert copy in texts_of(frozen / "notes", "val")
    assert texts_of(tmp_path / "code") == [first, last]


def test_a_change_rebuilds_only_its_source_and_weights_rebuild_nothing(project):
    first = project.build()
    assert project.build()["status"] == "unchanged"
    reweighted = project.build("--set", "sources.web.weight=0.5")
    assert (reweighted["status"], built(reweighted)) == ("built", {"web": 0, "code": 0})
    assert prep.open_dataset(project.out).weights == {"web": 0.5, "code": 1}
    assert prep.open_dataset(f"{project.out}@{first['version'][:6]}").weights["web"] == 3
    project.write("code", [*CODE, "more"])
    plan = project.build("--dry-run")
    assert [(u["source"], u["reason"]) for u in plan["pending"]] == [("code", "content changed")]
    assert built(project.build()) == {"web": 0, "code": 1}


def test_a_dry_run_writes_nothing_and_a_trial_goes_elsewhere(project, tmp_path):
    assert "out/code: would build 1 of 1 units" in project.try_build("--dry-run").stdout
    project.build("--limit", 5)
    assert not project.out.exists()
    assert project.texts(location=tmp_path / "out-first-5") == {"web": WEB[:5], "code": CODE[:5]}


def test_a_failure_in_one_source_leaves_the_previous_mix(project, tmp_path):
    metrics = tmp_path / "mix.prom"
    project.build("--metrics", metrics)
    project.write("web", sentences(130, seed=3))
    project.write("code", [{"body": text} for text in CODE])
    failed = project.try_build("--keep", 1, "--metrics", metrics)
    assert (failed.returncode, "error: Source code: " in failed.stderr) == (1, True)
    assert "goes under [sources.code]" in failed.stderr
    for folder in project.out / "web", project.out:
        assert run_prep("gc", folder, "--keep", 1).returncode == 0
        assert project.texts() == {"web": WEB, "code": CODE}
    assert f'shardmill_last_run_success{{dataset="{project.out}"}} 0' in metrics.read_text()
    assert f'shardmill_documents{{dataset="{project.out}"}} 160' in metrics.read_text()

    project.sources["code"].append('text_field = "body"')
    assert built(project.build("--keep", 1))["web"] == 0
    assert len(list(project.out.glob("web/versions/*"))) == 1


@pytest.mark.slow
def test_a_kill_at_any_write_leaves_a_whole_mix(project, tmp_path, monkeypatch):
    """A copy of the folder before each write is what a kill there would leave."""
    project.write("web", WEB[:3])
    project.shared.append("clean.dedup = true")
    project.build()
    project.write("web", [*WEB[3:6], CODE[0]])
    states = {"web": WEB[:3], "code": CODE}, {"web": [*WEB[3:6], CODE[0]], "code": CODE[1:]}
    copies, one_at_a_time = [], threading.Lock()

    def copying(write):
        def first_copy(self, *args):
            ignore = shutil.ignore_patterns("tmp")  # Other threads are writing there.
            with one_at_a_time:
                copies.append(tmp_path / f"kill-{len(copies)}")
                shutil.copytree(project.out, copies[-1], ignore=ignore)
                write(self, *args)

        return first_copy

    with monkeypatch.context() as patch:
        for name in "put_file", "delete":
            patch.setattr(Disk, name, copying(getattr(Disk, name)))
        final = project.build("--keep", 1)["version"]
    seen = set()
    for copy in copies:
        for folder in copy / "web", copy / "code", copy:
            assert run_prep("gc", folder, "--keep", 1).returncode == 0
        seen.add(states.index(project.texts(location=copy)))
        assert run_prep("verify", copy).returncode == 0
        assert project.build("--out", copy)["version"] == final
    assert seen == {0, 1}


def test_a_removed_source_stays_until_no_kept_mix_has_it(project):
    first = project.build()["version"]
    project.sources["source_code"] = project.sources.pop("code")
    project.build()
    assert "delete" not in project.run("gc", "--keep", 2).stderr
    assert list(project.texts(location=f"{project.out}@{first}")) == ["web", "code"]
    assert f"delete {project.out}/code." in project.run("gc", "--keep", 1).stderr
    shutil.rmtree(project.out / "code")
    assert project.texts() == {"web": WEB, "source_code": CODE}
    assert project.build("--keep", 1)["status"] == "unchanged"


def test_a_dataset_and_a_mix_never_replace_each_other(project, tmp_path):
    project.build()
    single = tmp_path / "single"
    build_small(tmp_path / "web.jsonl", single, "--val-fraction", 0)
    for args, message in [
        (("build", tmp_path / "web.jsonl", "--out", project.out), "holds a mix"),
        (("sync", single, project.out), "holds a mix"),
        (("build", project.recipe, "--out", single), "holds a single dataset"),
        (("sync", project.out, single), "holds a single dataset"),
    ]:
        done = run_prep(*args)
        assert (done.returncode, message in done.stderr) == (2, True)

    shutil.copytree(single, tmp_path / "new/web")  # As the message advises.
    assert built(project.build("--out", tmp_path / "new")) == {"web": 0, "code": 1}


def test_a_folder_of_other_files_is_left_alone(project):
    write_jsonl(project.out / "mix.json", ["not ours"])
    assert "is not a shardmill dataset" in project.try_build().stderr
    assert [path.name for path in project.out.iterdir()] == ["mix.json"]


def test_no_source_reads_what_another_wrote(project, tmp_path):
    project.sources["code"][0] = 'train = ["**/*.jsonl"]'
    project.build()
    assert project.build()["status"] == "unchanged"
    assert project.texts()["code"] == CODE + WEB


def test_a_trained_tokenizer_learns_from_every_source(project, tmp_path):
    project.write("code", [f"xylophone {n} xylophone" for n in range(100)])
    flags = "--set", "tokenizer.train.vocab_size=330"
    project.build(*flags)
    mix = prep.open_dataset(project.out)
    assert mix.sources["web"].tokenizer == mix.sources["code"].tokenizer
    model = (project.out / "tokenizer.model").read_bytes()
    assert (b"xylophone" in model, b"kettle" in model) == (True, True)
    assert project.build(*flags)["status"] == "unchanged"
    run_prep("tokenizer", "train", project.recipe, "--vocab-size", 330, "--out", tmp_path / "t")
    assert (tmp_path / "t").read_bytes() == model


def test_the_summary_and_alerts_name_the_sources(project):
    lines = project.try_build().stdout.splitlines()
    tokens = sum(len(text.encode()) + 1 for text in WEB)
    assert f"  web    75.0% of the rows, from {tokens:,} tokens" in lines
    assert [line for line in lines if line.startswith("Train with")] == lines[-1:]
    quiet = project.try_build("--quiet", "--set", "sources.code.clean.max_chars=45")
    assert (quiet.stdout, quiet.returncode) == ("", 0)
    assert quiet.stderr.startswith("warning: Source code: The changed recipe keeps")


@pytest.mark.slow
def test_all_sources_share_one_ray(project, tmp_path, monkeypatch):
    project.shared.append("clean.dedup = true")
    project.write("code", WEB[:5] + CODE)
    starts, start = [], connect.start_private_ray
    monkeypatch.setattr(connect, "start_private_ray", lambda *a: starts.append(a) or start(*a))
    done = project.build("--executor", "ray", "--workers", 1)
    assert ([each["executor"] for each in done["sources"].values()], len(starts)) == (
        ["ray"] * 2,
        1,
    )
    assert build(project.recipe, "--out", tmp_path / "inline")["version"] == done["version"]


def test_a_source_that_a_rollback_holds_stops_the_build_until_it_is_released(project, tmp_path):
    older = write_jsonl(tmp_path / "older.jsonl", WEB[:100])
    held = build_small(older, project.out / "web")["version"]
    run_prep("rollback", project.out / "web", held)
    assert f"prep rollback {project.out}/web --release" in project.try_build().stderr
    assert not (project.out / "mix.json").exists()
    run_prep("rollback", project.out / "web", "--release")
    project.build()
    assert project.texts()["web"] == WEB
