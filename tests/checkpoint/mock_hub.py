"""Enough of the Hugging Face hub, on the loopback interface, for its real client."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

LISTING = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
COMMITS = re.compile(r"/api/models/([^/]+/[^/]+)/commits/(main)")
RANGE = re.compile(r"bytes=(\d+)-(\d+)")


def commit_of(revision):
    return revision if len(revision) == 40 else hashlib.sha1(revision.encode()).hexdigest()


def point_client_at(monkeypatch, address):
    endpoint = f"http://127.0.0.1:{address[1]}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@contextmanager
def serving(monkeypatch, cache):
    """A mock hub, which is all that the client can reach."""
    server, resolve = MockHub(), socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1"
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    point_client_at(monkeypatch, server.server_address)
    huggingface_hub.close_session()  # a client that exists has already read the proxy settings
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        huggingface_hub.close_session()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos = {}  # repo -> revision -> file -> bytes
        self.failures = {}  # file -> status and error code
        self.requests = 0
        self.downloads = []
        self.ranges = []  # file, first byte, end
        self.serves_ranges = True

    def publish(self, repo, files, revision="main"):
        """`files` is a folder, or a dict from names to bytes."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        self.repos.setdefault(repo, {})[revision] = files
        return files


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        path = unquote(urlsplit(self.path).path)
        match = LISTING.fullmatch(path) or COMMITS.fullmatch(path) or FILE.fullmatch(path)
        if not match or match[1] not in self.server.repos:
            return self.fail(401, "RepoNotFound")
        revisions = self.server.repos[match[1]]
        commits = {commit_of(name): name for name in revisions}
        if match.re is COMMITS:
            entry = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "title": "", "message": ""}
            return self.send(200, {}, json.dumps([entry | {"id": id} for id in commits]).encode())
        revision = commits.get(match[2], match[2] or "main")
        if revision not in revisions:
            return self.fail(404, "RevisionNotFound")
        files, commit = revisions[revision], commit_of(revision)
        if match.re is LISTING:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            listing = {"id": match[1], "sha": commit, "siblings": siblings}
            return self.send(200, {}, json.dumps(listing).encode())
        name = match[3]
        if name in self.server.failures or name not in files:
            return self.fail(*self.server.failures.get(name, (404, "EntryNotFound")))
        if self.server.serves_ranges and (span := RANGE.fullmatch(self.headers.get("Range", ""))):
            first, end = int(span[1]), int(span[2]) + 1
            self.server.ranges.append((name, first, end))
            extent = f"bytes {first}-{end - 1}/{len(files[name])}"
            return self.send(206, {"Content-Range": extent}, files[name][first:end])
        if self.command == "GET":
            self.server.downloads.append(name)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self.send(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])

    do_HEAD = do_GET

    def fail(self, status, code):
        self.send(status, {"X-Error-Code": code}, b"")

    def send(self, status, headers, body):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client may hang up on a body it does not want
                self.wfile.write(body)

    def log_message(self, *args):
        pass
