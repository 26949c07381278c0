"""A local model hub that the real `hf upload` and `hf download` clients can use."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def sha(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """The base of the model hub's handler and of the dataset hub's."""

    def reply(self, body, status=200, headers=None):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (self.standard_headers(content) | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def standard_headers(self, content):
        return {"Content-Length": len(content)}

    def log_message(self, *_):
        pass


class ModelHub(Handler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        api = parts[:2] == ["api", "models"]
        owner, name, kind, revision, *_ = *parts[2 * api :], "revision", "main"
        if not (commits := self.server.repositories.get(f"{owner}/{name}")):
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        if (commit := list(commits)[-1] if revision == "main" else revision) not in commits:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        files, file = commits[commit], "/".join(parts[4:])
        if api and kind == "tree":
            listed = [
                {"type": "file", "path": path, "size": len(each), "oid": sha(each)} for path, each in files.items()
            ]
            return self.reply(listed)
        if api:
            return self.reply({"id": f"{owner}/{name}", "sha": commit, "siblings": [{"rfilename": x} for x in files]})
        if file not in files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        content, headers = files[file][start:], {"X-Repo-Commit": commit, "ETag": f'"{sha(files[file])}"'}
        if self.command == "GET":
            self.server.downloads.append((file, start))
            content = self.server.alter(file, start, content)
        self.reply(content, 206 if start else 200, headers | {"Content-Length": len(files[file]) - start})

    do_HEAD = do_GET

    def do_POST(self):
        parts, body = self.path.strip("/").split("/"), self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://{self.headers['Host']}"
        if parts[-1] == "create":
            name = "{organization}/{name}".format(**json.loads(body))
            self.server.repositories.setdefault(name, {sha(b""): {}})
            return self.reply({"url": f"{url}/{name}"})
        if parts[-1] == "validate-yaml":
            return self.reply({})
        if parts[4] == "preupload":
            files = [each | {"uploadMode": "regular", "shouldIgnore": False} for each in json.loads(body)["files"]]
            return self.reply({"files": files})
        commits = self.server.repositories[name := "/".join(parts[2:4])]
        added = [each["value"] for each in map(json.loads, body.splitlines()) if each["key"] == "file"]
        commits[sha(body)] = list(commits.values())[-1] | {x["path"]: base64.b64decode(x["content"]) for x in added}
        self.reply({"commitUrl": f"{url}/{name}/commit/{sha(body)}", "commitOid": sha(body)})


@contextmanager
def local_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def mock_hub():
    """`alter` may change or cut what a download sends. `downloads` lists each file that was sent, and from where."""
    with local_server(ModelHub) as server:
        server.repositories, server.downloads, server.alter = {}, [], lambda file, start, content: content
        yield server
