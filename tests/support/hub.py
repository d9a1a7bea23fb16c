"""A small Hugging Face Hub on 127.0.0.1, for the real client library."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationCopy, HfApi, HfFileSystem
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response


class Hub:
    """The repository `org/tiny`, whose commits are dicts of files, and the bucket `org/b`."""

    def __init__(self):
        self.commits, self.bucket, self.api_calls, self.downloaded = {}, {}, 0, 0
        #: The headers of a 429 for each of the next requests whose path contains `busy_at`.
        self.busy, self.busy_at = [], ""
        self.after_call = lambda: None
        self.server = make_server("127.0.0.1", 0, Request.application(self._answer), threaded=True)
        self.options = {"endpoint": f"http://127.0.0.1:{self.server.port}", "token": False}
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        self.push({})

    def push(self, files):
        self.head = f"{len(self.commits):040x}"
        self.commits[self.head] = files

    def _files(self, revision):
        return (
            self.bucket if revision is None else self.commits.get(revision, self.commits[self.head])
        )

    def _answer(self, request):
        if self.busy and self.busy_at in request.path:
            return Response("", 429, self.busy.pop(0))
        if found := re.fullmatch(
            "/(?:org/tiny/resolve/([^/]+)|buckets/org/b/resolve)/(.+)", request.path
        ):
            if (data := self._files(found[1]).get(found[2])) is None:
                return Response("", 404)
            part = data[slice(*request.range.ranges[0])] if request.range else data
            self.downloaded += len(part)
            return Response(part, 206 if request.range else 200)
        self.api_calls += 1
        answer = self._api(request)
        self.after_call()
        if isinstance(answer, str):
            return Response("", 404, {"X-Error-Code": answer})
        return Response(json.dumps(answer))

    def _api(self, request):
        tree = "/api/(?:models/org/tiny/tree/([^/]+)|buckets/org/b/tree)/?(.*)"
        if found := re.fullmatch(tree, request.path):
            deep = request.args.get("recursive", "").lower() == "true"
            listed = _listing(self._files(found[1]), f"{found[2]}/".lstrip("/"), deep)
            return listed if listed or not (found[1] and found[2]) else "EntryNotFound"
        if found := re.fullmatch("/api/models/org/tiny(?:/revision/(.+))?", request.path):
            return {"id": "org/tiny", "sha": found[1] if found[1] in self.commits else self.head}
        if request.path == "/api/buckets/org/b":
            counts = dict.fromkeys(("private", "size", "totalFiles"), 0)
            return {"id": "org/b", "createdAt": "2020-01-01T00:00:00.000Z", **counts}
        if request.path == "/api/buckets/org/b/paths-info":
            return [
                one
                for one in _listing(self.bucket, "", True)
                if one["type"] == "file" and one["path"] in request.json["paths"]
            ]
        return "RepoNotFound"

    def commit(self, repo_id, operations, **about):
        """In place of the client's own upload, which speaks to another service."""
        files = dict(self.commits[self.head])
        for one in operations:
            if isinstance(one, CommitOperationAdd):
                with one.as_file() as file:
                    files[one.path_in_repo] = file.read()
            elif isinstance(one, CommitOperationCopy):
                files[one.path_in_repo] = files[one.src_path_in_repo]
            else:
                del files[one.path_in_repo]
        self.push(files)

    def change_bucket(self, bucket, add=(), copy=(), delete=()):
        for content, path in add:
            self.bucket[path] = (
                content if isinstance(content, bytes) else Path(content).read_bytes()
            )
        for *_, digest, path in copy:
            self.bucket[path] = next(d for d in list(self.bucket.values()) if _hash(d) == digest)
        for path in delete:
            self.bucket.pop(path, None)


@lru_cache(64)
def _hash(data):
    return hashlib.sha1(data).hexdigest()


def _listing(files, folder, deep):
    listed = {}
    for path, data in list(files.items()):
        parts = path.removeprefix(folder).split("/") if path.startswith(folder) else []
        for depth in range(1, len(parts) + 1)[: None if deep else 1]:
            name = folder + "/".join(parts[:depth])
            listed[name] = {"type": "file" if name == path else "directory", "path": name}
            listed[name] |= {"size": len(data), "oid": _hash(data), "xetHash": _hash(data)}
    return list(listed.values())


def allow(patch):
    patch.setenv("NO_PROXY", "127.0.0.1")
    patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@contextmanager
def serving(patch):
    allow(patch)
    made = Hub()
    patch.setattr(HfApi, "create_commit", made.commit)
    patch.setattr(HfApi, "batch_bucket_files", made.change_bucket, raising=False)
    # No test may go on if this client would download from anywhere but here.
    download = HfFileSystem(**made.options).url("org/tiny/x")
    assert download.startswith(made.options["endpoint"])
    yield made
    made.server.shutdown()
