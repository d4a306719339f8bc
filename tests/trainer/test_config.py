import json
import os
import shutil

import numpy as np
import pytest
from torch.distributed.run import get_args_parser

import prep
from tests.support.by_hand import write_dataset
from tests.support.training import SMALL, attempt, call, counting, metrics, train, write_counting
from trainer import sample, show
from trainer.config import make_parser, parse
from trainer.run.datasets import DatasetRef
from trainer.run.defaults import complete_settings, preset_for


def saved(out):
    return json.loads((out / "run.json").read_text())


def test_torchrun_passes_every_flag_through():
    for flag in make_parser()._option_string_actions:
        assert get_args_parser().parse_args(["train.py", flag]).training_script_args == [flag]


def test_a_file_means_what_its_flags_do_and_flags_win(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text(
        'shards = ["a=1", "b=3"]\nlr = 3e-4\nglobal_batch = 8\nbetas = [0.8, 0.9]\n'
        "tied = false\ndocument-mask = true\nepochs = 2\n"
    )
    flags = "--shards a=1 b=3 --global-batch 8 --betas 0.8 0.9 --no-tied --document-mask"
    override = ["--lr", "0.1", "--tokens", "2e9"]
    assert parse(["--config", str(file), *override]) == parse([*flags.split(), *override])
    assert parse(["--config", str(file)])[0]["lr"] == 3e-4


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("global_bach = 8", "Did you mean --global-batch?"),
        ("steps = 1.5", "'1.5' is not a whole number"),
        ("[model]\nlayers = 2", "top level"),
        ("steps = ", "Invalid value"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, said):
    (tmp_path / "run.toml").write_text(text)
    done = attempt("--config", tmp_path / "run.toml")
    assert done.returncode == 2
    assert "run.toml" in done.stderr and said in done.stderr


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        ("--step 3", 2, "Did you mean --steps?"),
        ("--steps 0", 2, "above 0"),
        ("--lr nan", 2, "above 0"),
        ("--betas 0.9 1", 2, "below 1"),
        ("--steps 5 --epochs 1", 2, "only one of"),
        ("--model huge", 2, "tiny"),
        ("--width 30", 2, "--heads"),
        ("--kv-heads 3", 2, "must divide"),
        ("--min-lr 1", 2, "above --lr"),
        ("--decay 20%", 2, "--schedule wsd"),
        ("--schedule wsd --decay 0%", 2, "--schedule constant"),
        ("--schedule wsd --decay 1.5", 2, "such as 20%"),
        ("--schedule wsd --steps 10 --warmup 4 --decay 7", 2, "Lower --decay or --warmup"),
        ("--schedule wsd --steps 10 --warmup 0 --decay 100%", 2, "Lower --decay"),
        ("--extend --steps 10", 2, "no run in"),
        ("--init-from x", 2, "Leave out --layers"),
        ("--pack pairs", 2, "target_field"),
        ("--global-batch 5000", 1, "one batch needs 5,000"),
        ("--seq-len 100000", 1, "lower the batch size or the row length"),
        ("--shards nowhere", 1, "No dataset in"),
        ("--shards a=1 b", 2, "every dataset"),
        ("--shards a=-1", 2, "above 0"),
        ("--shards ftp://host/data", 2, "Cannot read a dataset at ftp://"),
        ("--config none.toml", 2, "Cannot read"),
        ("--push-to-hub a/b/c", 2, "a/b/c"),
    ],
)
def test_a_bad_command_gets_one_line_and_leaves_nothing(shards, tmp_path, flags, code, said):
    done = attempt("--shards", shards, *SMALL, "--out", tmp_path / "run", *flags.split())
    assert (done.returncode, done.stdout) == (code, "")
    assert said in done.stderr and len(done.stderr.splitlines()) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket/run", "file:///run"])
def test_a_url_is_never_taken_for_a_local_path(flags, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for done in (
        attempt(*flags, "--out", url),
        attempt(*flags, "--config", url),
        attempt(*flags, "--init-from", url),
        call(sample.main, url),
        call(show.main, url, "--step", 1),
    ):
        assert done.returncode == 2 and f"{url} is a URL" in done.stderr
    assert not os.listdir()


@pytest.mark.slow
def test_a_run_that_landed_in_a_folder_named_s3_can_be_found(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(reference, "s3:/bucket/run")
    assert "write s3:/bucket/run." in attempt("--out", "s3://bucket/run").stderr
    assert "already finished" in train("--out", "s3:/bucket/run").stdout


def test_a_tilde_in_a_file_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    text = 'out = "~/é"\nshards = ["~/data=2"]\ninit_from = "~/base"\n'
    (tmp_path / "run.toml").write_text(text, "utf-8-sig")
    given, options = parse(["--config", str(tmp_path / "run.toml")])
    assert (str(options.out), options.shards) == ("/home/me/é", ["/home/me/data=2"])
    assert given == {"init_from": "/home/me/base"}


def test_a_folder_name_that_is_not_utf_8_is_refused(flags, tmp_path):
    done = attempt(*flags, "--out", tmp_path / os.fsdecode(b"caf\xe9"))
    assert done.returncode == 2 and "not UTF-8" in done.stderr and not os.listdir(tmp_path)


@pytest.mark.slow
def test_bare_shards_takes_the_newest_dataset_and_the_demo_last(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "make shards" in attempt("--shards").stderr
    for age, name, chosen in [(0, "demo", "demo"), (200, "old", "old"), (100, "new", "new")]:
        manifest = write_counting(tmp_path / "data" / name) / "manifest.json"
        os.utime(manifest, (1e9 - age, 1e9 - age))
        done = train("--shards", *SMALL, "--steps", 2, "--stop-at", 1)
        assert f"Using data/{chosen}" in done.stderr
        assert saved(tmp_path / "runs" / chosen)["stages"][0]["sources"][0]["path"].endswith(chosen)

    done = train("--shards", "--out", "runs/old")
    assert "data/old@" in done.stderr and len(metrics(tmp_path / "runs/old")) == 2


@pytest.mark.slow
def test_with_no_flags_it_chooses_and_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_counting(tmp_path / "data" / "counting", pack={"mode": "concat", "seq_len": 128})
    done = train("--device", "cpu", "--stop-at", 1)
    assert "tiny, 886,016 parameters" in done.stderr and "16 rows of 128 tokens" in done.stderr


@pytest.fixture(scope="module")
def hundred_rows(tmp_path_factory):
    pack = {"mode": "document", "seq_len": 64}
    folder = write_dataset(tmp_path_factory.mktemp("rows"), [counting(100, 0)], pack=pack)
    return [DatasetRef(str(folder), prep.open_dataset(folder).version)]


@pytest.mark.parametrize(
    ("given", "steps"), [({"epochs": 2.5}, 25), ({"tokens": 6401}, 11), ({"steps": 7}, 7), ({}, 40)]
)
def test_length_in_steps_tokens_or_epochs(hundred_rows, given, steps):
    assert complete_settings(given | {"global_batch": 10}, hundred_rows, 0, 1).steps == steps


def test_a_cpu_gets_a_short_run_by_default_and_a_gpu_a_full_one(tmp_path):
    pack = {"mode": "concat", "seq_len": 1024}
    folder = write_dataset(tmp_path, [[np.zeros(1_000_000)]], pack=pack, vocab_size=50_257)
    datasets = [DatasetRef(str(folder), prep.open_dataset(folder).version)]
    on_cpu, on_gpu = (complete_settings({}, datasets, memory, 1) for memory in (0, 80e9))
    assert on_cpu.steps * on_cpu.global_batch * 1024 < 1e6
    assert on_gpu.steps * on_gpu.global_batch * 1024 == pytest.approx(4e6, rel=0.01)


def test_the_150m_preset_is_untied_at_2048_tokens(hundred_rows):
    chosen = complete_settings({"model": "150m"}, hundred_rows, 80e9, 8)
    assert (chosen.layers, chosen.heads, chosen.width, chosen.ffn) == (12, 12, 768, 1536)
    assert (chosen.tied, chosen.seq_len, chosen.global_batch) == (False, 2048, 96)


def test_the_default_model_suits_the_device_and_the_data():
    assert preset_for(gpu_memory=0, tokens=1e10) == "tiny"
    assert preset_for(gpu_memory=80e9, tokens=1e6) == "tiny"
    assert preset_for(gpu_memory=8e9, tokens=1e10) == "small"
    assert preset_for(gpu_memory=80e9, tokens=1e10) == "124m"
