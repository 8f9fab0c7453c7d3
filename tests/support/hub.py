"""A loopback server that speaks enough of the Hugging Face Hub's protocol for its real clients."""

import base64
import hashlib
import json
import re
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

TOKEN = "hf_a_token_for_the_tests_own_server"
LFS = " filter=lfs diff=lfs merge=lfs -text\n"
ATTRIBUTES = f"*.parquet{LFS}*.safetensors{LFS}".encode()
LICENSES = ("apache-2.0", "mit", "cc-by-4.0", "other")
WINDOW, HOUR = 300, 3600
FULL = "Private repository storage limit reached, please upgrade your plan to increase your private storage limit"


@dataclass
class Repo:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {".gitattributes": ATTRIBUTES}})

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]


def is_lfs(path):
    return not path.endswith((".json", ".md", ".gitattributes"))


def git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def card_errors(card):
    front = re.match(r"\s*---\r?\n(.*?)\n---", card, re.DOTALL)
    try:
        licenses = (yaml.safe_load(front[1]) if front else {}).get("license", [])
    except (yaml.YAMLError, AttributeError):
        return ["Invalid YAML in README.md"]
    unknown = set(licenses if isinstance(licenses, list) else [licenses]) - set(LICENSES)
    return [f'"license" must be one of [{", ".join(LICENSES)}]'] if unknown else []


def track(files, added):
    """Give each added LFS file that no pattern matches its own line. Here `*` also matches a slash."""
    text = files.get(".gitattributes", b"").decode()
    patterns = [line.split()[0] for line in text.splitlines() if "filter=lfs" in line]
    new = [path for path in added if not any(fnmatchcase(path, each) for each in patterns)]
    files[".gitattributes"] = (text + "".join(path + LFS for path in new)).encode()


class Hub(ThreadingHTTPServer):
    """Its limits are the documented ones, which a test may lower. Its clock moves only by `sleep`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.downloaded, self.uploaded = {}, {}, [], []
        self.fault = lambda method, path: None
        """May return a status to answer with, or "drop" to close the connection."""
        self.xet = False
        """Whether large files are announced as Xet's. A test then has to stand in for Xet's own transfer."""
        self.now, self.used, self.lock = 0, Counter(), threading.Lock()
        self.limits = {"api": 1000, "resolvers": 5000, "commits": 128}
        self.private_bytes, self.attributes_bytes, self.max_operations = 100e9, 10 * 2**20, 100
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def handle_error(self, *args):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*args)

    def sleep(self, seconds):
        with self.lock:
            self.now += seconds

    def spend(self, kind, window):
        """Count a request. Return how many more its window allows, or less than 0, and its seconds left."""
        with self.lock:
            self.used[kind, self.now // window] += 1
            return self.limits[kind] - self.used[kind, self.now // window], int(window - self.now % window)


class Handler(BaseHTTPRequestHandler):
    rate = ()

    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **dict(self.rate), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def refuse(self, status, message):
        self.reply({"error": message}, status, X_Error_Message=message)

    def serve(self):
        hub, parts = self.server, urlsplit(self.path)
        path, body = unquote(parts.path), self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(body) < size:  # the client has gone
            return None
        if fault := hub.fault(self.command, path):
            return None if fault == "drop" else self.reply({"error": "planned"}, fault, Retry_After=0)
        if path.startswith("/lfs/"):
            hub.blobs[path[5:]] = body
            return self.reply({})
        kind = "resolvers" if "/resolve/" in path else "api"
        left, seconds = hub.spend(kind, WINDOW)
        self.rate = {
            "RateLimit": f'"{kind}";r={max(left, 0)};t={seconds}',
            "RateLimit-Policy": f'"fixed window";"{kind}";q={hub.limits[kind]};w={WINDOW}',
        }
        if left < 0:
            return self.refuse(429, "We had to rate limit you.")
        trusted = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.command == "POST" and not trusted and "paths-info" not in path:
            return self.reply({"error": "Invalid credentials"}, 401)
        if path == "/api/validate-yaml":
            errors = [{"message": each} for each in card_errors(json.loads(body)["content"])]
            return self.reply({"errors": errors, "warnings": []}, 400 if errors else 200)
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in hub.repos else 200
            hub.repos.setdefault(
                name, Repo(bool(asked.get("private")) or asked.get("visibility") == "private")
            )
            return self.reply({"url": f"{hub.url}/datasets/{name}"}, status)
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+?)(?:\.git)?(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        repo = match and hub.repos.get(match[1])
        if not repo or (repo.private and not trusted):
            return self.reply({}, 404 if trusted else 401, X_Error_Code="RepoNotFound")
        name, action, revision, file = match.groups()
        commit = (
            revision if revision in repo.commits else repo.head if revision in (None, "main", "lfs") else None
        )
        if commit is None:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        getattr(self, (action or "revision").replace("-", "_"))(
            name, repo, commit, file, body, parse_qs(parts.query)
        )

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def revision(self, name, repo, commit, *_):
        siblings = [{"rfilename": each} for each in repo.commits[commit]]
        self.reply({"id": name, "sha": commit, "private": repo.private, "siblings": siblings})

    def entries(self, files):
        folders = {path[: match.start()] for path in files for match in re.finditer("/", path)}
        found = [{"type": "directory", "path": folder, "oid": "0" * 40, "size": 0} for folder in folders]
        for path, data in files.items():
            lfs = {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}}
            found.append(
                {"type": "file", "path": path, "oid": git_id(data), "size": len(data)}
                | (lfs if is_lfs(path) else {})
            )
        return found

    def tree(self, name, repo, commit, folder, body, query):
        deep, prefix = query.get("recursive", [""])[0].lower() == "true", folder and f"{folder}/"
        inside = [each for each in self.entries(repo.commits[commit]) if each["path"].startswith(prefix)]
        if not inside:
            return self.reply({}, 404, X_Error_Code="EntryNotFound")
        self.reply([each for each in inside if deep or "/" not in each["path"][len(prefix) :]])

    def paths_info(self, name, repo, commit, file, body, query):
        paths = json.loads(body)["paths"] if body.startswith(b"{") else parse_qs(body.decode())["paths"]
        self.reply([each for each in self.entries(repo.commits[commit]) if each["path"] in paths])

    def resolve(self, name, repo, commit, file, *_):
        if (data := repo.commits[commit].get(file)) is None:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        headers = {"ETag": f'"{git_id(data)}"', "X_Repo_Commit": commit}
        if self.server.xet and is_lfs(file):
            headers |= {
                "X_Xet_Hash": hashlib.sha256(data).hexdigest(),
                "X_Xet_Refresh_Route": self.server.url,
            }
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            data = data[int(span[1]) : int(span[2] or len(data)) + 1]
        if self.command == "GET":
            self.server.downloaded.append((file, len(data)))
        self.reply(data, 206 if span else 200, **headers)

    def preupload(self, name, repo, commit, file, body, query):
        paths = [each["path"] for each in json.loads(body)["files"]]
        self.reply(
            {
                "files": [
                    {"path": p, "uploadMode": "lfs" if is_lfs(p) else "regular", "shouldIgnore": False}
                    for p in paths
                ]
            }
        )

    def info(self, name, repo, commit, file, body, query):
        hub, objects = self.server, json.loads(body)["objects"]
        sizes = {oid: len(data) for oid, data in hub.blobs.items()} | {o["oid"]: o["size"] for o in objects}
        if repo.private and sum(sizes.values()) > hub.private_bytes:
            return self.refuse(403, FULL)
        for each in objects:
            if each["oid"] not in hub.blobs:
                each["actions"] = {"upload": {"href": f"{hub.url}/lfs/{each['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def commit(self, name, repo, commit, file, body, query):
        hub, files = self.server, dict(repo.files)
        lines = [(line["key"], line["value"]) for line in map(json.loads, body.splitlines())]
        left, seconds = hub.spend("commits", HOUR)
        if left < 0:  # the headers tell only of the five-minute window
            when = "about 1 hour" if seconds > 2700 else f"{seconds // 60 + 1} minutes"
            return self.refuse(
                429,
                f"You have exceeded the rate limit for repository commits ({hub.limits['commits']} per hour). "
                f"You can retry this action in {when}.",
            )
        if len(lines) - 1 > hub.max_operations:  # the Hub has no fixed limit, but times out
            return self.refuse(504, "Gateway Timeout")
        for kind, value in lines:
            if kind == "header" and value.get("parentCommit", repo.head) != repo.head:
                return self.reply({"error": "A commit has happened since."}, 412)
            if kind == "deletedFile":
                if files.pop(value["path"], None) is None:
                    return self.refuse(404, "A file with this name doesn't exist")
            elif kind != "header":
                files[value["path"]] = (
                    self.server.blobs[value["oid"]]
                    if kind == "lfsFile"
                    else base64.b64decode(value["content"])
                )
        track(files, [value["path"] for kind, value in lines if kind == "lfsFile"])
        if len(files[".gitattributes"]) > hub.attributes_bytes:
            return self.refuse(
                400,
                "Your push was rejected because it contains files larger than 10 MiB. "
                "Offending files: - .gitattributes (ref: refs/heads/main)",
            )
        hub.uploaded += [value["path"] for kind, value in lines if kind in ("file", "lfsFile")]
        repo.commits[new := hashlib.sha1(commit.encode() + body).hexdigest()] = files
        self.reply({"commitOid": new, "commitUrl": f"{self.server.url}/datasets/{name}/commit/{new}"})
