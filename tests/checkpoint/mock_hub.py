"""As much of the Hub as its client needs, on loopback. It serves a folder and records requests."""

import hashlib
import json
import math
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "acme/tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.listed_as = {}
        """From a ref to the commit that its listing names, which a mirror may not have."""
        self.requests = []
        self.credentials = set()
        self.refusals = {}
        """From a part of a path to the status and error code that it gets."""
        self.claimed_size = None
        self.seconds_per_piece = 0
        self.hash = hashlib.sha1
        self.limited = {}
        """From a part of a path to the time until which it gets 429."""
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, folder, ref="main"):
        commit = self.hash(str(len(self.commits)).encode()).hexdigest()
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.refs[ref] = commit
        return commit

    def downloads(self):
        """The files fetched since this was last called."""
        requests, self.requests = self.requests, []
        return sorted(
            path.split("/", 5)[5] for verb, path in requests if verb == "GET" and "resolve" in path
        )

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, unquote(path)))
        hub.credentials.add(self.headers["Authorization"])
        for part, refusal in hub.refusals.items():
            if part in path:
                return self.refuse(*refusal)
        for part, end in hub.limited.items():
            if part in path and (left := math.ceil(end - time.monotonic())) > 0:
                return self.answer(429, {"RateLimit": f'"resolvers";r=0;t={left}'}, b"")
        if path.startswith((f"/api/models/{NAME}/revision/", f"/api/models/{NAME}/tree/")):
            revision, name = path.rsplit("/", 1)[1], None
        elif path.startswith(f"/{NAME}/resolve/"):
            revision, name = map(unquote, path.split("/", 5)[4:])
        elif NAME in path or path.startswith("/api/models/"):
            return self.refuse(401, "RepoNotFound")
        else:
            return self.refuse(404, "")
        commit = hub.refs.get(unquote(revision), revision)
        if (files := hub.commits.get(commit)) is None:
            return self.refuse(404, "RevisionNotFound")
        if name is None and "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": self.oid(data)}
                for name, data in files.items()
            ]
            return self.answer(200, {}, json.dumps(tree).encode())
        if name is None:
            siblings = [self.describe(*file) for file in files.items()]
            listing = {"id": NAME, "sha": hub.listed_as.get(revision, commit), "siblings": siblings}
            return self.answer(200, {}, json.dumps(listing).encode())
        if name not in files:
            return self.refuse(404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}
        return self.answer(200, headers, files[name])

    do_HEAD = do_GET

    def oid(self, data):
        return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()

    def describe(self, name, data):
        size = self.server.claimed_size or len(data)
        lfs = {"size": size, "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
        return {"rfilename": name, "size": size, "lfs": lfs if "safetensors" in name else None}

    def refuse(self, status, code):
        self.answer(status, {"X-Error-Code": code}, b"")

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        for start in range(0, len(body) if self.command == "GET" else 0, 1 << 15):
            time.sleep(self.server.seconds_per_piece if start else 0)
            self.wfile.write(body[start : start + (1 << 15)])

    def log_message(self, *arguments):
        pass
