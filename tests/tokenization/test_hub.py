"""Fetching a tokenizer, from a stand-in Hub on loopback into an empty cache."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import prep
from prep.core.errors import TryLater, UsageError
from prep.recipe.settings import TokenizerSettings
from prep.tokenization import hub, resolve
from tests.support.commands import build, run_prep
from tests.support.corpus import write_jsonl
from tests.support.libraries import sentencepiece_model, word_tokenizer


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        server.requests.append(self.path)
        server.awake.wait()
        _, _, _, _, revision, name = self.path.split("/")
        path = server.folder / name
        found = path.exists() and revision in ("main", server.commit)
        body = path.read_bytes() if found else b""
        # Like a mirror, it does not say which part of a missing address is missing.
        self.send_response(server.failure or (200 if found else 404))
        self.send_header("X-Repo-Commit", server.commit)
        self.send_header("X-Error-Message", server.message)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.commit = tmp_path / "repo", "1" * 40
        server.requests, server.failure, server.awake = [], None, threading.Event()
        server.message = ""
        server.awake.set()
        word_tokenizer(server.folder, {"?": 0, "a": 1}, tokenizer_config={"eos_token": "a"})
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.awake.set()
        server.shutdown()


def load(revision=None):
    return resolve(TokenizerSettings("owner/model", revision))


def test_a_cached_tokenizer_needs_no_network_and_does_not_move(server):
    first = load()
    assert (first.info.name, first.suffix) == ("owner/model", (1,))
    word_tokenizer(server.folder, {"?": 0, "b": 1, "a": 2})
    server.commit, server.requests = "2" * 40, []
    assert (load(), load("1" * 40), server.requests) == (first, first, [])
    assert load("2" * 40).suffix == (2,)


def test_a_partly_cached_tokenizer_is_completed(server, tmp_path):
    from huggingface_hub import hf_hub_download

    hf_hub_download("owner/model", "tokenizer.json")
    assert load().suffix == (1,)


def test_a_cache_filled_by_another_tool_serves_when_the_hub_is_down(server):
    from huggingface_hub import hf_hub_download

    for name in ("tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("owner/model", name)
    server.failure = 503
    assert load().suffix == (1,)


def test_a_repository_with_only_a_sentencepiece_model(server):
    for path in server.folder.iterdir():
        path.unlink()
    sentencepiece_model(server.folder / "spiece.model")
    assert (load().library, load().suffix) == ("sentencepiece", (2,))


def test_added_tokens_are_fetched_too(server):
    (server.folder / "added_tokens.json").write_text('{"<fin>": 2}')
    (server.folder / "tokenizer_config.json").write_text('{"eos_token": "<fin>"}')
    assert load().suffix == (2,)


def test_a_cache_that_never_asked_for_added_tokens_serves_when_the_hub_is_down(server, tmp_path):
    for path in server.folder.iterdir():
        path.unlink()
    sentencepiece_model(server.folder / "spiece.model")
    first = load()
    [note] = tmp_path.glob("cache/*/.no_exist/*/added_tokens.json")
    note.unlink()
    server.failure = 503
    assert load() == first


@pytest.mark.parametrize(
    ("status", "error", "advice"),
    [
        (401, UsageError, "HF_TOKEN"),
        (404, UsageError, "Check the spelling"),
        (429, TryLater, "Try again later"),
        (503, TryLater, "Try again later"),
    ],
)
def test_refusals_are_told_from_outages(server, status, error, advice):
    server.failure = status
    with pytest.raises(error, match=f"owner/model.*{advice}"):
        load()


def test_a_silent_hub_is_given_up_on_whatever_the_librarys_timeouts(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**6)
    monkeypatch.setattr(hub, "ANSWER_SECONDS", 0.2)
    server.awake.clear()
    with pytest.raises(TryLater, match="no answer"):
        load()


def test_a_revoked_token_is_named(server):
    server.failure, server.message = 401, "Invalid credentials in Authorization header"
    with pytest.raises(UsageError, match="refuses your token"):
        load()


def to_another_machine(server, tmp_path):
    """Its cache is empty, and the repository has moved on."""
    shutil.rmtree(tmp_path / "cache")
    word_tokenizer(server.folder, {"?": 0, "b": 1, "a": 2}, tokenizer_config={"eos_token": "b"})
    server.commit, server.requests = "2" * 40, []


def command(tmp_path, *settings):
    source = write_jsonl(tmp_path / "in.jsonl", ["a a"])
    flags = "--tokenizer", "owner/model", "--val-fraction", 0, "--out", tmp_path / "out"
    return source, *flags, *(f"--set=tokenizer.{setting}" for setting in settings)


def first_document(folder):
    return prep.open_dataset(folder)["train"][0].tolist()


@pytest.mark.parametrize("settings", [(), ("bos=<s>", "pad=<pad>", "unk=?", 'special=["<x>"]')])
def test_a_dataset_keeps_its_tokenizer_until_the_recipe_changes(server, tmp_path, settings):
    build(*command(tmp_path, *settings))
    to_another_machine(server, tmp_path)
    assert not build(*command(tmp_path, *settings), "--dry-run")["pending"]
    done = build(*command(tmp_path, *settings, "fast=false", "max_unknown=0.5", "markers=text"))
    assert (done["status"], done["units"]["built"], server.requests) == ("unchanged", 0, [])
    build(*command(tmp_path, f"revision={server.commit}"))
    assert first_document(tmp_path / "out") == [2, 2, 1]


def test_a_setting_that_is_removed_does_not_live_on_in_the_pin(server, tmp_path):
    build(*command(tmp_path, "eos=<end>"))
    build(*command(tmp_path))
    assert first_document(tmp_path / "out") == [1, 1, 1]


def test_a_dataset_of_an_earlier_release_keeps_its_tokenizer_too(server, tmp_path):
    build(*command(tmp_path))
    (tmp_path / "out/history.json").unlink()
    to_another_machine(server, tmp_path)
    assert build(*command(tmp_path))["status"] == "unchanged"


def test_a_damaged_pin_is_mended_only_from_its_own_commit(server, tmp_path):
    build(*command(tmp_path))
    [path] = tmp_path.glob("out/tokenizers/*/tokenizer.json")
    path.unlink()
    assert build(*command(tmp_path))["status"] == "unchanged"
    path.unlink()
    to_another_machine(server, tmp_path)
    done = run_prep("build", *command(tmp_path))
    assert done.returncode == 1 and "tokenizer.revision" in done.stderr


def test_a_new_source_of_a_mix_gets_the_tokenizer_of_the_others(server, tmp_path):
    def build_mix(*names):
        tables = [f"[sources.{n}]\ntrain = {json.dumps(str(source))}\nweight = 1\n" for n in names]
        (tmp_path / "mix.toml").write_text("".join(tables))
        build(tmp_path / "mix.toml", *flags)

    source, *flags = command(tmp_path)
    build_mix("old")
    to_another_machine(server, tmp_path)
    build_mix("new", "old")
    assert first_document(tmp_path / "out/new") == [1, 1, 1]


@pytest.mark.slow
def test_the_key_of_the_default_settings_never_changes(tmp_path):
    """Histories hold it, and another would unpin their tokenizers."""
    build(write_jsonl(tmp_path / "in.jsonl", ["a"]), "--val-fraction", 0, "--out", tmp_path / "out")
    [entry] = json.loads((tmp_path / "out/history.json").read_text())["versions"]
    assert entry["tokenizer"] == "43881786c6d9530a70311304ad1335f8"
