"""A stand-in for the part of the Hub that takes a model's files. It listens on loopback."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_may_write"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub, body = self.server, self._body()
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._reply(403, {"error": "You may not write here."})
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            hub.repos.setdefault(name, {})
            hub.private[name] = asked.get("private") or asked.get("visibility") == "private"
            return self._reply(200, {"url": f"{hub.url}/{name}"})
        if "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            files = [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
            return self._reply(200, {"files": files})
        if self.path.endswith("/info/lfs/objects/batch"):
            objects = [
                blob | {"actions": {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}}
                for blob in json.loads(body)["objects"]
            ]
            return self._reply(200, {"transfer": "basic", "objects": objects})
        if self.path.endswith("/commit/main"):
            name = self.path.removeprefix("/api/models/").removesuffix("/commit/main")
            for entry in map(json.loads, body.splitlines()):
                value = entry["value"]
                if entry["key"] == "file":
                    hub.repos[name][value["path"]] = base64.b64decode(value["content"])
                elif entry["key"] == "lfsFile":
                    hub.repos[name][value["path"]] = hub.blobs[value["oid"]]
            commit = "1" * 40
            url = f"{hub.url}/{name}/commit/{commit}"
            return self._reply(200, {"commitOid": commit, "commitUrl": url})
        return self._reply(404, {"error": self.path})

    def do_PUT(self):
        self.server.blobs[self.path.removeprefix("/blobs/")] = self._body()
        self._reply(200, {})

    def do_GET(self):
        self._reply(404, {"error": self.path})

    def log_message(self, *args):
        pass

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def _reply(self, status, table):
        body = json.dumps(table).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextlib.contextmanager
def model_hub():
    """Yields the server. `repos[name][path]` holds what was pushed."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.repos, hub.private, hub.blobs = {}, {}, {}
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
