"""A server on loopback that speaks the Hub's upload and download API, Git LFS included. It keeps all in memory.

python tests/hub_server.py 8765
HF_ENDPOINT=http://127.0.0.1:8765 HF_TOKEN=hf_local HF_HUB_DISABLE_XET=1 grpoctl push --hub
"""

import base64
import hashlib
import json
import re
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

USER, TOKEN, READ_TOKEN = "tester", "hf_local", "hf_local_read"
LFS_SUFFIXES = (".safetensors", ".bin", ".png")
REPO = r"(?P<name>[^/]+/[^/]+)"
API = rf"/api/(?P<kind>model|space|dataset)s/{REPO}"
WEB = rf"/(?:(?P<kind>space|dataset)s/)?{REPO}"
ROUTES = [
    ("GET", r"/api/whoami-v2", "whoami"),
    ("POST", r"/api/repos/create", "create"),
    ("POST", r"/api/validate-yaml", "validate"),
    ("GET", rf"{API}(?:/revision/(?P<revision>[^/]+))?", "info"),
    ("GET", rf"{API}/tree/(?P<revision>[^/]+)(?:/(?P<path>.*))?", "tree"),
    ("POST", rf"{API}/preupload/main", "preupload"),
    ("POST", rf"{API}/commit/main", "commit"),
    ("POST", rf"{WEB}\.git/info/lfs/objects/batch", "batch"),
    ("PUT", r"/lfs/(?P<oid>\w+)", "upload"),
    ("GET", rf"{WEB}/resolve/(?P<revision>[^/]+)/(?P<path>.+)", "download"),
]


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.status, self.message, self.code = status, message, code


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=dict)

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[hashlib.sha1(repr((list(self.commits), sorted(files.items()))).encode()).hexdigest()] = files


class Hub(ThreadingHTTPServer):
    """`faults` maps a route's name to an iterator over what its next requests meet: a status, or "drop".

    `requests` holds every request as (route, body).
    """

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.objects, self.faults, self.requests = {}, {}, {}, []

    def start(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def add(self, name, files, kind="model", private=True):
        repo = self.repos.setdefault((kind, name), Repo(private))
        repo.commit({".gitattributes": b"*.safetensors filter=lfs\n", **files})
        return repo


def git_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def object_id(path, content):
    return hashlib.sha256(content).hexdigest() if path.endswith(LFS_SUFFIXES) else git_id(content)


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        method, path = self.command.replace("HEAD", "GET"), unquote(urlsplit(self.path).path)
        found = ((name, re.fullmatch(pattern, path)) for verb, pattern, name in ROUTES if verb == method)
        route, match = next(((name, match) for name, match in found if match), (None, None))
        fault, size = next(self.server.faults.get(route, iter(())), None), int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size // 2 if fault == "drop" else size)
        self.server.requests.append((route, self.body))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            if fault and fault != "drop":
                raise Refusal(fault, "A fault that the test asked for")
            if not route:
                raise Refusal(404, "No such route")
            if method == "POST" and route != "validate" and self.token != TOKEN:
                raise Refusal(403 if self.token == READ_TOKEN else 401, "This token cannot write")
            if not fault:
                getattr(self, route)(**match.groupdict())
        except Refusal as refusal:
            code = {"X-Error-Code": refusal.code} if refusal.code else {}
            self.reply({"error": refusal.message}, refusal.status, code)
        except (ValueError, LookupError, TypeError) as error:
            self.reply({"error": f"A malformed body: {error!r}"}, 400)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def log_message(self, *_):
        pass

    def reply(self, value, status=200, headers=None):
        raw = isinstance(value, bytes)
        content = value if raw else json.dumps(value).encode()
        self.send_response(status)
        kind = "application/octet-stream" if raw else "application/json"
        for name, text in {"Content-Type": kind, "Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(text))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def find(self, kind, name, revision=None):
        repo = self.server.repos.get((kind or "model", name))
        if repo is None or (repo.private and self.token not in (TOKEN, READ_TOKEN)):
            raise Refusal(404 if self.token else 401, "Repository not found", "RepoNotFound")
        commit = repo.head if revision in (None, "main") else revision
        if commit not in repo.commits:
            raise Refusal(404, "Revision not found", "RevisionNotFound")
        return repo, commit

    def address(self, kind, name):
        return f"{self.server.url}/{'' if kind == 'model' else f'{kind}s/'}{name}"

    def whoami(self):
        if not (role := {TOKEN: "write", READ_TOKEN: "read"}.get(self.token)):
            raise Refusal(401, "Invalid credentials in Authorization header")
        self.reply({"type": "user", "name": USER, "orgs": [], "auth": {"accessToken": {"role": role}}})

    def create(self):
        asked = json.loads(self.body)
        kind, name = asked.get("type", "model"), f"{asked.get('organization') or USER}/{asked['name']}"
        if kind not in ("model", "space", "dataset") or not re.fullmatch(r"[\w.-]+/[\w.-]{1,96}", name):
            raise Refusal(400, "No such type of repo, or not a valid name")
        if (kind, name) in self.server.repos:
            raise Refusal(409, "You already created this repo")
        self.server.add(name, {}, kind, asked.get("private", False) or asked.get("visibility") == "private")
        self.reply({"url": self.address(kind, name)})

    def validate(self):
        import yaml

        front = yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", front.get("base_model", "unset")):
            return self.reply({"errors": [{"message": '"base_model" must be a model id'}]}, 400)
        return self.reply({"errors": [], "warnings": []})

    def info(self, kind, name, revision):
        repo, commit = self.find(kind, name, revision)
        siblings = [{"rfilename": path} for path in repo.commits[commit]]
        self.reply({"id": name, "sha": commit, "private": repo.private, "siblings": siblings})

    def tree(self, kind, name, revision, path):
        repo, commit = self.find(kind, name, revision)
        files = {key: content for key, content in repo.commits[commit].items() if key.startswith(path or "")}
        if not files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        entries = [{"type": "file", "path": key, "size": len(data), "oid": git_id(data)} for key, data in files.items()]
        for entry in (entry for entry in entries if entry["path"].endswith(LFS_SUFFIXES)):
            oid = object_id(entry["path"], files[entry["path"]])
            entry["lfs"] = {"oid": oid, "size": entry["size"], "pointerSize": 132}
        self.reply(entries)

    def download(self, kind, name, revision, path):
        repo, commit = self.find(kind, name, revision)
        if (content := repo.commits[commit].get(path)) is None:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        self.reply(content, headers={"X-Repo-Commit": commit, "ETag": f'"{object_id(path, content)}"'})

    def preupload(self, kind, name):
        present = self.find(kind, name)[0].files
        files = [
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith(LFS_SUFFIXES) else "regular",
                "shouldIgnore": False,
                "oid": object_id(path, present[path]) if path in present else None,
            }
            for path in (file["path"] for file in json.loads(self.body)["files"])
        ]
        self.reply({"files": files})

    def batch(self, kind, name):
        self.find(kind, name)
        objects = json.loads(self.body)["objects"]
        for item in (item for item in objects if item["oid"] not in self.server.objects):
            item["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{item['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def upload(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "The content does not match its hash")
        self.server.objects[oid] = self.body
        self.reply({})

    def commit(self, kind, name):
        repo, head = self.find(kind, name)
        files = dict(repo.files)
        for key, value in ((line["key"], line["value"]) for line in map(json.loads, self.body.splitlines())):
            if key == "header" and value.get("parentCommit", head) != head:
                raise Refusal(412, "A commit has happened since")
            if key == "lfsFile" and value["oid"] not in self.server.objects:
                raise Refusal(400, "An LFS pointer points to a file that does not exist")
            if key == "deletedFile" and value["path"] not in files:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
            if key == "deletedFile":
                del files[value["path"]]
            elif key != "header":
                lfs = key == "lfsFile"
                files[value["path"]] = self.server.objects[value["oid"]] if lfs else base64.b64decode(value["content"])
        repo.commit(files)
        self.reply({"commitOid": repo.head, "commitUrl": f"{self.address(kind, name)}/commit/{repo.head}"})


if __name__ == "__main__":
    hub = Hub(int(sys.argv[1]))
    print(f"export HF_ENDPOINT={hub.url} HF_TOKEN={TOKEN} HF_HUB_DISABLE_XET=1", flush=True)
    hub.serve_forever()
