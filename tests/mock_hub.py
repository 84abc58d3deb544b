"""A stand-in for the Hugging Face hub on the loopback interface.

    with serving(tmp_path, monkeypatch) as hub:
        commit = hub.publish("acme/tiny", folder)

The environment then points this process and its children at it, with an empty hub cache.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

# It reads the environment once, and must not keep the stand-in's address for later tests.
import huggingface_hub.constants

INFO = re.compile(r"/api/models/(?P<repo>.+?)/revision/(?P<revision>[^/]+)")
FILE = re.compile(r"/(?P<repo>.+?)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


def hash_of(name, data):
    """Weights are in LFS, and the other files in git."""
    if name.endswith((".safetensors", ".bin")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def described(name, data):
    digest = hash_of(name, data)
    if len(digest) == 40:
        return {"size": len(data), "blobId": digest}
    lfs = {"size": len(data), "sha256": digest, "pointerSize": 130}
    return {"size": len(data), "blobId": digest[:40], "lfs": lfs}


class Request(NamedTuple):
    method: str
    path: str
    ranged: bool


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}  # repo -> branch or commit -> (commit, files)
        self.requests = []
        self.downloads = []  # names of the files that were sent whole
        self.gated = set()  # repos
        self.cut = set()  # file names whose download breaks off halfway
        self.flaky = set()  # the same, but a request for the rest is answered
        self.honours_ranges = True
        self.down = False  # hangs up on every request
        self.faults = {}  # the end of a path -> the statuses and headers that it gives first
        self.garbled = {}  # file name -> the bytes that are sent in its place, under its own hash
        self.garbled_ranges = {}  # the same, for range requests alone
        self.held = {}  # file name -> an event that its download waits for, and then breaks off
        self.is_holding = threading.Event()
        self.lists_hashes = True  # as the hub does, and some mirrors don't

    def publish(self, repo, folder, branch="main"):
        """Commit the folder's files, and return the commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        listing = [(name, hashlib.sha256(data).hexdigest()) for name, data in files.items()]
        commit = hashlib.sha1(json.dumps(listing).encode()).hexdigest()
        self.revisions.setdefault(repo, {}).update(dict.fromkeys([branch, commit], (commit, files)))
        return commit

    def handle_error(self, request, client_address):
        """A client that hangs up is no fault of the test."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        match = INFO.fullmatch(path) or FILE.fullmatch(path)
        if not match:
            return self.answer(404)
        hub.requests.append(Request(self.command, unquote(path), "Range" in self.headers))
        if hub.down:
            return None
        for end, answers in hub.faults.items():
            if answers and path.endswith(end):
                return self.answer(*answers.pop(0))
        if match["repo"] not in hub.revisions:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if unquote(match["revision"]) not in hub.revisions[match["repo"]]:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.revisions[match["repo"]][unquote(match["revision"])]
        if match.re is INFO:
            hashes = hub.lists_hashes and "blobs=true" in self.path.lower()
            siblings = [
                {"rfilename": name} | (described(name, data) if hashes else {})
                for name, data in files.items()
            ]
            info = {"id": match["repo"], "sha": commit, "siblings": siblings}
            return self.answer(200, body=json.dumps(info).encode())
        # As on the real hub, a gated model lists its files and withholds them.
        if match["repo"] in hub.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        name = unquote(match["name"])
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        return self.send_file(name, files[name], commit)

    do_HEAD = do_GET

    def send_file(self, name, data, commit):
        hub = self.server
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hash_of(name, data)}"'}
        data = hub.garbled.get(name, data)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if span and (span[2] or name in hub.flaky) and hub.honours_ranges:
            data = hub.garbled_ranges.get(name, data)
            start, stop = int(span[1]), min(int(span[2] or len(data)) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return self.answer(206 if start < stop else 416, headers, data[start:stop])
        if name in hub.cut | hub.flaky:
            return self.answer(200, headers, data, sent=len(data) // 2)
        if self.command == "GET" and (gate := hub.held.get(name)):
            hub.is_holding.set()
            return gate.wait(60)
        if self.command == "GET" and not span:
            hub.downloads.append(name)
        return self.answer(200, headers, data)

    def answer(self, status, headers=None, body=b"", sent=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:sent])

    def log_message(self, *_):
        """Requests are in `MockHub.requests`."""


@contextmanager
def serving(tmp_path, monkeypatch):
    with MockHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf-home" / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", f"{tmp_path}/hf-home/hub")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("weightmill.sources.hub.errors.PAUSES", (0.01,) * 4)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        thread = threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.02})
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
