"""Exit 1 means that the previous version stands, and the metrics describe what readers get."""

import os
import subprocess

import pytest

from tests.support.commands import PREP, run_prep, spawn_prep
from tests.support.corpus import SMALL_UNITS, sentences, texts_of, write_jsonl


def build(folder, count, *args, name="out"):
    source = write_jsonl(folder / "in.jsonl", sentences(count, seed=count))
    options = "--out", folder / name, *SMALL_UNITS, "--val-fraction", 0, "--quiet"
    return run_prep("build", source, *options, *args)


def test_an_unwritable_metrics_file_is_reported_and_changes_no_exit_code(tmp_path):
    metrics = "--metrics", tmp_path / "in.jsonl/m.prom"
    done = build(tmp_path, 10, *metrics)
    assert (done.returncode, "Could not write the metrics" in done.stderr) == (0, True)
    assert texts_of(tmp_path / "out") == sentences(10, 10)
    assert build(tmp_path, 10, *metrics, "--tokenizer", "./absent.json").returncode == 2


@pytest.mark.parametrize(
    ("broken", "message"),
    [("prep.versions.runlog.record", "run log"), ("prep.versions.gc.check_pins", "old ver")],
)
def test_a_failure_in_the_run_log_or_gc_is_reported(tmp_path, monkeypatch, broken, message):
    def fail(*args, **options):
        raise PermissionError(13, "Permission denied")

    build(tmp_path, 10)
    monkeypatch.setattr(broken, fail)
    done = build(tmp_path, 11, "--keep", 1)
    assert (done.returncode, message in done.stderr) == (0, True)
    assert texts_of(tmp_path / "out") == sentences(11, 11)


@pytest.mark.slow
def test_a_result_that_cannot_be_printed_is_reported(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", sentences(10))
    command = [*PREP, "build", source, "--out", tmp_path / "out", "--tokenizer", "bytes"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "Could not print the result" in done.stderr) == (0, True)


@pytest.mark.slow
@pytest.mark.parametrize("streams", ["--quiet 2>/dev/full", ">&-", "2>&-", "| true"])
def test_a_stream_that_cannot_be_written_changes_no_exit_code(tmp_path, streams):
    source = write_jsonl(tmp_path / "in.jsonl", sentences(10))
    command = [*PREP, "build", source, "--out", tmp_path / "out", "--tokenizer", "bytes"]
    command += ["--val-fraction", "0", "--metrics", source / "unwritable.prom"]
    shell = ["bash", "-o", "pipefail", "-c", f'"$@" {streams}', "-"]
    assert subprocess.run([*shell, *command], capture_output=True).returncode == 0
    assert texts_of(tmp_path / "out") == sentences(10)


@pytest.mark.slow
def test_a_name_that_stdout_cannot_encode_is_escaped(tmp_path):
    build(tmp_path, 10, name="café")
    done = spawn_prep("inspect", tmp_path / "café", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, r"caf\xe9" in done.stdout) == (0, True)


def test_during_a_rollback_the_metrics_describe_the_version_that_is_served(tmp_path):
    file = tmp_path / "m.prom"

    def held_and_documents(count):
        build(tmp_path, count, "--metrics", file)
        lines = [line for line in file.read_text().splitlines() if line[0] != "#"]
        values = {line.partition("{")[0]: line.split()[-1] for line in lines}
        return int(values["shardmill_held"]), int(values["shardmill_documents"])

    assert [held_and_documents(10), held_and_documents(11)] == [(0, 10), (0, 11)]
    run_prep("rollback", tmp_path / "out")
    assert [held_and_documents(count) for count in (0, 12, 10)] == [(1, 10)] * 3
    run_prep("rollback", tmp_path / "out", "--release")
    assert held_and_documents(12) == (0, 12)


def test_labels_have_only_the_escapes_that_prometheus_knows(tmp_path):
    file = tmp_path / "m.prom"
    file.write_text('shardmill_tokens{dataset="a\\tb"} 1\nother_gauge 2\n')
    for _ in range(2):
        build(tmp_path, 10, "--metrics", file, name='a\t"b"\\\n\r\udce9')
    lines = file.read_bytes().decode().split("\n")
    assert "other_gauge 2" in lines
    assert [line.rpartition(" ")[0] for line in lines if line.startswith("shardmill_tokens")] == [
        f'shardmill_tokens{{dataset="{tmp_path}/a\t\\"b\\"\\\\\\n\r\\\\xe9"}}'
    ]


def test_no_command_prints_a_names_control_characters(tmp_path):
    name = "out\x1b[2J\nforged"
    out, copy = tmp_path / name, tmp_path / f"copy-{name}"
    build(tmp_path, 10, name=name)
    build(tmp_path, 11, name=name)
    for command in [
        ("build", tmp_path / "in.jsonl", "--out", out, *SMALL_UNITS),
        ("rollback", out),
        ("rollback", out, "--release"),
        ("sync", out, copy),
        ("inspect", out),
        ("export", out, "--format", "nanogpt", "--to", tmp_path / f"export-{name}"),
        ("verify", out, name),
    ]:
        done = run_prep(*command)
        output = done.stdout + done.stderr
        assert r"\x1b[2J\nforged" in output, command
        assert "\x1b" not in output and "\nforged" not in output, command


@pytest.mark.parametrize("command", ["verify", "versions", "rollback", "inspect", "build"])
def test_a_name_in_an_error_cannot_pass_for_another_message(tmp_path, command):
    lines = run_prep(command, tmp_path / "a\nerror: forged").stderr.splitlines()
    assert sum(line.startswith("error:") for line in lines) == 1
