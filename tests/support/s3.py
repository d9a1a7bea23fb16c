"""A real S3 server (moto's) on 127.0.0.1, which records every request and fails when told to.

def test_it(s3):                                  # a new, empty bucket
    reshard.save(s3.url("ckpt"), state, storage_options=s3.options)
    with s3.watching() as traffic:
        reshard.open(s3.url("ckpt"), storage_options=s3.options)
    assert traffic.received < 10_000
    with s3.failing("GET", ".distcp", status=403): ...
"""

import io
import itertools
import logging
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import fsspec
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


@dataclass
class Call:
    method: str
    key: str  # inside the bucket; "" for a listing
    query: str
    range: str | None
    sent: int  # bytes from the client
    received: int = 0  # bytes to the client

    @property
    def changes(self):
        return self.method not in ("GET", "HEAD")


class Traffic(list):
    """The calls that the server answered, in the order of their arrival."""

    def of(self, method=None, key=""):
        return Traffic(call for call in self if method in (None, call.method) and key in call.key)

    @property
    def received(self):
        return sum(call.received for call in self)

    @property
    def sent(self):
        return sum(call.sent for call in self)


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app = create_backend_app("s3")
        self._one_at_a_time = threading.Lock()  # moto's objects share a file position
        self._numbers = itertools.count()
        self.hooks = []
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def bucket(self):
        return Bucket(self, f"bucket-{next(self._numbers)}")

    def stop(self):
        self._server.shutdown()

    def _answer(self, environ, start_response):
        request = Request(environ)
        key = request.path[1:].partition("/")[2]
        query = unquote(request.query_string.decode())
        body = request.get_data()  # first, or a client that is still sending would miss an error
        environ["wsgi.input"] = io.BytesIO(body)
        call = Call(request.method, key, query, request.headers.get("Range"), len(body))

        def carry_out():
            with self._one_at_a_time:
                return Response.from_app(self._app, environ, buffered=True)

        for hook in list(self.hooks):
            carry_out = _around(hook, call, carry_out)
        return carry_out()(environ, start_response)


def _around(hook, call, inner):
    return lambda: hook(call, inner)


def refusal(status=403):
    """An error response. Clients give up at once on 403, and try again after 500 and 503."""
    body = f"<Error><Code>{_CODES[status]}</Code><Message>injected fault</Message></Error>"
    return Response(body, status, content_type="application/xml")


class Bucket:
    def __init__(self, server, name):
        self._server, self.name = server, name
        #: For `storage_options=`. They can be pickled, and so sent to other ranks.
        self.options = {
            "endpoint_url": server.endpoint,
            "key": "testing",
            "secret": "testing",
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"proxies": {}, "retries": {"total_max_attempts": 1}},
        }
        #: The same for a child process or the command line, which then needs no options.
        self.environment = {
            "AWS_ENDPOINT_URL": server.endpoint,
            "FSSPEC_S3_ENDPOINT_URL": server.endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }
        self.fs = fsspec.filesystem("s3", use_listings_cache=False, **self.options)
        self.fs.call_s3("create_bucket", Bucket=name)

    def url(self, key=""):
        return f"s3://{self.name}/{key}".rstrip("/")

    def keys(self, folder=""):
        """The size of each object under `folder`, by its path from there."""
        start = f"{self.name}/{folder}".rstrip("/") + "/"
        found = self.fs.find(start, detail=True)
        return {path.removeprefix(start): info["size"] for path, info in found.items()}

    def upload(self, path, key):
        """Copy a local file or folder to `key`, and return its URL."""
        path = Path(path)
        files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
        self.fs.pipe(
            {f"{self.name}/{Path(key, f.relative_to(path))}": f.read_bytes() for f in files}
        )
        return self.url(key)

    def unfinished_uploads(self):
        return self.fs.list_multipart_uploads(self.name)

    def empty(self):
        if keys := self.keys():  # not `rm`, which takes a name such as run[1] for a pattern
            self.fs.call_s3(
                "delete_objects", Bucket=self.name, Delete={"Objects": [{"Key": k} for k in keys]}
            )

    @contextmanager
    def hooked(self, hook):
        """Answer each request with `hook(call, carry_out)`. `carry_out()` is the true response."""
        self._server.hooks.append(hook)
        try:
            yield
        finally:
            self._server.hooks.remove(hook)

    @contextmanager
    def watching(self):
        traffic = Traffic()

        def record(call, carry_out):
            traffic.append(call)
            response = carry_out()
            call.received = len(response.get_data())
            return response

        with self.hooked(record):
            yield traffic

    @contextmanager
    def dying_after(self, changes):
        """A dead process changes nothing more, and cannot clean up. Gives a count of its tries."""
        numbers = itertools.count()

        def hook(call, carry_out):
            return refusal() if call.changes and next(numbers) >= changes else carry_out()

        with self.hooked(hook):
            yield numbers

    def failing(self, method, key="", status=403, times=None, applied=False):
        """Fail the requests whose key contains `key`. With `applied`, they take effect even so."""

        def fail(carry_out):
            if applied:
                carry_out()
            return refusal(status)

        return self._faulty(method, key, times, fail)

    def short_reads(self, key="", times=None, honest=False):
        """Send half of each body: by hanging up, or with `honest` under a matching length."""

        def cut(carry_out):
            response = carry_out()
            body = response.get_data()
            response.set_data(body[: len(body) // 2])
            response.headers["Connection"] = "close"
            if not honest:
                response.headers["Content-Length"] = str(len(body))
            return response

        return self._faulty("GET", key, times, cut)

    @contextmanager
    def _faulty(self, method, key, times, fault):
        """Gives the list of the calls that were hit, so that a test can see that some were."""
        hit, lock = Traffic(), threading.Lock()

        def hook(call, carry_out):
            with lock:
                chosen = method in (None, call.method) and key in call.key
                if chosen := chosen and (times is None or len(hit) < times):
                    hit.append(call)
            return fault(carry_out) if chosen else carry_out()

        with self.hooked(hook):
            yield hit
