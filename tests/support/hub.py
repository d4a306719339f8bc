"""A stand-in for the Hugging Face Hub, on loopback.

    with StandInHub() as hub:
        hub.add_tinystories(train=["One.", "Two."], validation=["Three."])
        subprocess.run(["prep", "build", "tinystories"], env=os.environ | hub.env(tmp_path))

`hub.env(folder)` also works in this process, through `monkeypatch.setenv`: datasets are looked up
with the environment of the moment. It gives private caches, so GPT-2 is found only in a process of
its own, after `hub.add_gpt2()`; otherwise pass `--tokenizer bytes`.

The `add_*` methods copy the real repositories' file names, cards and columns, with your texts.
`hub.add(name, files)` takes any others, and `hub.put(path, data)` serves a plain web file.
`hub.fail(...)` injects faults, and `hub.requests` records what was asked.
"""

import hashlib
import io
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit


@dataclass
class Repository:
    commits: dict = field(default_factory=dict)  # sha -> {path: bytes}
    refs: dict = field(default_factory=dict)
    token: str | None = None
    gated: bool = False  # With a token: anyone may list it, but not download. Otherwise private.


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    sent: int = 0


@dataclass
class Fault:
    pattern: str
    how: int | str
    times: int
    after: int
    headers: dict


class StandInHub:
    def __init__(self, page_size=50):
        # It reads the environment once, and must not keep this server's address for later tests.
        import huggingface_hub.constants  # noqa: F401

        self.page_size = page_size
        self.repositories = {}
        self.web = {}
        self.requests = []
        self.faults = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def env(self, folder):
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(Path(folder, "hf-home")),
            "HF_HUB_CACHE": str(Path(folder, "hf-home", "hub")),
            "XDG_CACHE_HOME": str(Path(folder, "cache")),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def add(self, name, files, *, ref="main", token=None, gated=False, kind="datasets"):
        """Commit `files` as the whole of a repository, and return the commit."""
        files = {path: _bytes(data) for path, data in sorted(files.items())}
        digest = hashlib.sha1(name.encode())
        for path, data in files.items():
            digest.update(path.encode() + hashlib.sha1(data).digest())
        repository = self.repositories.setdefault((kind, name), Repository())
        repository.token, repository.gated = token, gated
        repository.commits[digest.hexdigest()] = files
        repository.refs[ref] = digest.hexdigest()
        return digest.hexdigest()

    def put(self, path, data, *, ranges=True, etag=True, length=True):
        """Serve a plain file, and return its URL."""
        self.web[path] = (_bytes(data), ranges, etag, length)
        return f"{self.url}/web/{quote(path)}"

    def fail(self, pattern, how, *, times=1, after=0, headers=None):
        """Answer matching requests with a status, "drop" (half of the body), or "hang"."""
        self.faults.append(Fault(pattern, how, times, after, headers or {}))

    def clone(self, name, folder):
        repository = self.repositories["datasets", name]
        for path, data in repository.commits[repository.refs["main"]].items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(data)
        return folder

    def bytes_sent(self, pattern=""):
        return sum(one.sent for one in self.requests if re.search(pattern, one.path))

    def add_gpt2(self):
        """Serve the real tokenizer, taken from the real Hub or its cache."""
        from huggingface_hub import hf_hub_download

        name = "openai-community/gpt2"
        names = ("tokenizer.json", "tokenizer_config.json", "config.json")
        files = {one: Path(hf_hub_download(name, one)).read_bytes() for one in names}
        return self.add(name, files, kind="models")

    def add_tinystories(self, train, validation):
        files = {
            f"data/train-0000{n}-of-00004-{n:016x}.parquet": parquet(part)
            for n, part in enumerate(_parts(train, 4))
        }
        files["data/validation-00000-of-00001-869c898b519ad725.parquet"] = parquet(validation)
        for name in "TinyStories-train", "TinyStories-valid", "TinyStoriesV2-GPT4-train":
            files[f"{name}.txt"] = "Not part of any split.\n<|endoftext|>\n"
        files["TinyStories_all_data.tar.gz"] = b"\x1f\x8b"
        files["Evaluation prompts.yaml"] = "- Once upon a time\n"
        files["README.md"] = "---\nlicense: cdla-sharing-1.0\n---\n"
        return self.add("roneneldan/TinyStories", files | _ATTRIBUTES)

    def add_wikitext(self, train, validation, config="wikitext-2-raw-v1"):
        files, configs = {}, {}
        for name in "wikitext-103-raw-v1", "wikitext-103-v1", "wikitext-2-raw-v1", "wikitext-2-v1":
            splits = {"test": ["Test."], "train": train, "validation": validation}
            configs[name] = {split: f"{name}/{split}-*" for split in splits}
            for split, texts in splits.items():
                count = 2 if split == "train" and "103" in name else 1
                for n, part in enumerate(_parts(texts if name == config else ["Other."], count)):
                    files[f"{name}/{split}-0000{n}-of-0000{count}.parquet"] = parquet(part)
        return self.add("Salesforce/wikitext", files | {"README.md": card(configs)} | _ATTRIBUTES)

    def add_fineweb(self, train, name="HuggingFaceFW/fineweb"):
        def pages(texts):
            same = {"dump": "CC-MAIN-2013-20", "language": "en", "language_score": 0.9}
            ids = [f"<urn:uuid:{n}>" for n in range(len(texts))]
            return parquet(texts, id=ids, **{key: [one] * len(texts) for key, one in same.items()})

        files = {
            f"sample/10BT/{n:03}_00000.parquet": pages(part)
            for n, part in enumerate(_parts(train, 15))
        }
        for folder in "sample/100BT", "data/CC-MAIN-2013-20":
            files[f"{folder}/000_00000.parquet"] = pages(["Other."])
        configs = {
            "default": {"train": "data/*/*"},
            "sample-10BT": {"train": "sample/10BT/*"},
            "sample-100BT": {"train": "sample/100BT/*"},
            "CC-MAIN-2013-20": {"train": "data/CC-MAIN-2013-20/*"},
        }
        return self.add(name, files | {"README.md": card(configs)} | _ATTRIBUTES)

    def add_openwebtext(self, train):
        files = {
            f"plain_text/train-{n:05}-of-00080.parquet": parquet(part)
            for n, part in enumerate(_parts(train, 80))
        }
        files["README.md"] = card({"plain_text": {"train": "plain_text/train-*"}})
        return self.add("Skylion007/openwebtext", files | _ATTRIBUTES)


def parquet(texts, row_group_size=1000, **columns):
    import pyarrow as pa
    import pyarrow.parquet as pq

    out = io.BytesIO()
    table = pa.table({"text": pa.array(texts, pa.string()), **columns})
    pq.write_table(table, out, row_group_size=row_group_size)
    return out.getvalue()


def card(configs):
    """A README.md that declares {config: {split: pattern}}."""
    lines = ["---", "configs:"]
    for name, splits in configs.items():
        lines += [f"- config_name: {name}", "  data_files:"]
        for split, pattern in splits.items():
            lines += [f"  - split: {split}", f"    path: {json.dumps(pattern)}"]
    return "\n".join([*lines, "---", "# A dataset", ""])


_ATTRIBUTES = {".gitattributes": "*.parquet filter=lfs diff=lfs merge=lfs -text\n"}


def _parts(texts, count):
    return [texts[len(texts) * n // count : len(texts) * (n + 1) // count] for n in range(count)]


def _bytes(data):
    return data.encode() if isinstance(data, str) else data


def _entry(path, data):
    blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": path, "size": len(data), "oid": blob}
    if path.endswith((".parquet", ".gz", ".zst")):
        sha256 = hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 134}
    return entry


def _tree(files):
    folders = {str(parent) for path in files for parent in Path(path).parents} - {"."}
    entries = [{"type": "directory", "path": one, "size": 0, "oid": "0" * 40} for one in folders]
    entries += [_entry(path, data) for path, data in files.items()]
    return sorted(entries, key=lambda entry: entry["path"])


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients hang up in the middle of a file on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        hub = self.hub = self.server.hub
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.record = Request(self.command, self.path, dict(self.headers))
        with hub._lock:
            hub.requests.append(self.record)
            fault = self.next_fault()
        self.drop = fault is not None and fault.how == "drop"
        if fault and fault.how == "hang":
            hub._closing.wait()
            self.close_connection = True
        elif fault and not self.drop:
            self.send(fault.how, b"", fault.headers)
        else:
            self.route()

    do_HEAD = do_POST = do_GET

    def next_fault(self):
        for fault in self.hub.faults:
            if fault.times and re.search(fault.pattern, self.path):
                if fault.after:
                    fault.after -= 1
                else:
                    fault.times -= 1
                    return fault
        return None

    def route(self):
        url = urlsplit(self.path)
        # Google Cloud Storage serves the same files, from a bucket named "web".
        if plain := re.fullmatch(r"/(?:web|download/storage/v1/b/web/o)/(.*)", url.path):
            found = self.hub.web.get(unquote(plain[1]))
            return self.send_file(*found) if found else self.send(404, b"")
        api = re.fullmatch(
            r"/api/(datasets|models)/([^/]+/[^/]+)(?:/([a-z-]+)/([^/]+)(?:/(.*))?)?", url.path
        )
        file = re.fullmatch(r"(?:/(datasets))?/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)", url.path)
        if not (api or file):
            return self.send(404, b"")
        kind, name, action, revision, path = (unquote(one or "") for one in (api or file).groups())
        repository = self.hub.repositories.get((kind or "models", name))
        allowed = repository and (
            not repository.token or self.headers["Authorization"] == f"Bearer {repository.token}"
        )
        if not repository or not (allowed or repository.gated):
            return self.refuse(401, "RepoNotFound")
        if not allowed and file and path != "README.md":
            return self.refuse(403 if self.headers["Authorization"] else 401, "GatedRepo")
        sha = repository.refs.get(revision or "main", revision)
        if sha not in repository.commits:
            return self.refuse(404, "RevisionNotFound")
        files = repository.commits[sha]
        if action == "resolve":
            if path not in files:
                return self.refuse(404, "EntryNotFound", {"X-Repo-Commit": sha})
            return self.send_file(files[path], headers={"X-Repo-Commit": sha})
        if action == "tree":
            return self.send_tree(files, path, url)
        if action == "paths-info":
            asked = json.loads(self.body) if self.body[:1] == "{" else parse_qs(self.body)
            return self.send_json([one for one in _tree(files) if one["path"] in asked["paths"]])
        return self.send_json(
            {"id": name, "sha": sha, "siblings": [{"rfilename": p} for p in files]}
        )

    def send_tree(self, files, folder, url):
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        prefix = f"{folder}/" if folder else ""
        entries = [one for one in _tree(files) if one["path"].startswith(prefix)]
        if not entries:
            return self.refuse(404, "EntryNotFound")
        recursive = query.get("recursive", "false")
        if recursive.lower() not in ("true", "1"):
            entries = [one for one in entries if "/" not in one["path"][len(prefix) :]]
        start = int(query.get("cursor", 0))
        stop = start + self.hub.page_size
        link = f'<{self.hub.url}{url.path}?recursive={recursive}&cursor={stop}>; rel="next"'
        return self.send_json(entries[start:stop], {"Link": link} if stop < len(entries) else {})

    def send_file(self, data, ranges=True, etag=True, length=True, headers=None):
        headers = dict(headers or {})
        if etag:
            headers["ETag"] = f'"{hashlib.sha1(data).hexdigest() if etag is True else etag}"'
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not (asked and ranges):
            return self.send(200, data, headers, length)
        start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return self.send(416, b"", headers | {"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self.send(206, memoryview(data)[start:stop], headers)

    def send_json(self, value, headers=None):
        self.send(
            200, json.dumps(value).encode(), {"Content-Type": "application/json", **(headers or {})}
        )

    def refuse(self, status, code, headers=None):
        self.send(status, b"", {"X-Error-Code": code, **(headers or {})})

    def send(self, status, body, headers=None, length=True):
        self.send_response(status)
        for key, value in (headers or {}).items():
            self.send_header(key, value)
        if length:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.close_connection = self.drop or not length
        if self.command != "HEAD":
            body = body[: len(body) // 2] if self.drop else body
            for start in range(0, len(body), 1 << 16):
                part = body[start : start + (1 << 16)]
                self.record.sent += len(part)  # First, or a client could finish before the count.
                self.wfile.write(part)
