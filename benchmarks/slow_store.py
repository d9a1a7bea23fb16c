"""An S3 server on 127.0.0.1 that delays each request and limits each connection's rate.

It keeps objects in memory and checks nothing, so that it takes little of the processor.
"""

import asyncio
import itertools
import multiprocessing
import time
from collections import defaultdict
from contextlib import contextmanager
from email.utils import formatdate
from urllib.parse import unquote
from xml.sax.saxutils import escape

from aiohttp import web

_PAGE_KEYS = 1000
_BURST_BYTES = 256 << 10
_STAMP = "<LastModified>2020-01-01T00:00:00Z</LastModified>"


def _xml(tag, content, status=200):
    return web.Response(text=f"<{tag}>{content}</{tag}>", status=status, content_type="text/xml")


def _cut(bursts, header):
    """The bytes that a Range header names. An object is a list of bursts, and is never joined."""
    first, _, last = (header or "bytes=0-")[6:].partition("-")
    start, stop, at, found = int(first), int(last or 1 << 62) + 1, 0, []
    for burst in bursts:
        if at < stop and at + len(burst) > start:
            found.append(memoryview(burst)[max(start - at, 0) : stop - at])
        at += len(burst)
    return found


def _size(bursts):
    return sum(map(len, bursts))


class _Store:
    def __init__(self, delay, rate):
        self.delay, self.rate, self.numbers = delay, rate, itertools.count()
        self.objects, self.uploads, self.log = {}, defaultdict(dict), []

    async def answer(self, request):
        if request.path == "/log":
            log, self.log = self.log, []
            return web.json_response(log)
        key = unquote(request.rel_url.raw_path)[1:].partition("/")[2]
        self.log.append(
            entry := [time.perf_counter(), None, 0, f"{request.method} {request.path_qs}"]
        )
        await asyncio.sleep(self.delay)
        body, began, nbytes = [], time.perf_counter(), 0
        async for burst in request.content.iter_any():
            body.append(burst)
            await self._pace(began, nbytes := nbytes + len(burst))
        try:
            response, bursts = getattr(self, request.method.lower())(request, key, body), []
        except KeyError:
            response, bursts = _xml("Error", "<Code>NoSuchKey</Code>", 404), []
        if isinstance(response, tuple):
            response, bursts = response
            await response.prepare(request)
        for burst in bursts:
            for at in range(0, len(burst), _BURST_BYTES):
                await self._pace(began, nbytes := nbytes + len(burst[at : at + _BURST_BYTES]))
                entry[1:3] = time.perf_counter(), nbytes
                await response.write(burst[at : at + _BURST_BYTES])
        entry[1:3] = entry[1] or time.perf_counter(), nbytes
        return response

    async def _pace(self, began, nbytes):
        if (ahead := began + nbytes / self.rate - time.perf_counter()) > 0.002:
            await asyncio.sleep(ahead)

    def _keep(self, key, bursts):
        self.objects[key] = bursts, f'"{next(self.numbers)}"'
        return self.objects[key][1]

    def head(self, request, key, _):
        return self.get(request, key, _)[0] if key else web.Response(), []

    def get(self, request, key, _):
        if not key:
            return self._list(request.query)
        bursts, tag = self.objects[key]
        bursts = _cut(bursts, span := request.headers.get("Range"))
        headers = {"ETag": tag, "Last-Modified": formatdate(0, usegmt=True)}
        headers["Content-Length"] = str(_size(bursts))
        return web.StreamResponse(status=206 if span else 200, headers=headers), bursts

    def _list(self, query):
        prefix, found = query.get("prefix", ""), {}
        for key, (bursts, tag) in self.objects.items():
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix) and slash and query.get("delimiter"):
                folder = f"{prefix}{name}/"
                found[folder] = (
                    f"<CommonPrefixes><Prefix>{escape(folder)}</Prefix></CommonPrefixes>"
                )
            elif key.startswith(prefix):
                facts = f"<Size>{_size(bursts)}</Size><ETag>{tag}</ETag>{_STAMP}"
                found[key] = f"<Contents><Key>{escape(key)}</Key>{facts}</Contents>"
        keys = sorted(key for key in found if key > query.get("continuation-token", ""))
        page = keys[: int(query.get("max-keys", _PAGE_KEYS))]
        text = "".join(map(found.get, page)) + f"<KeyCount>{len(page)}</KeyCount>"
        if len(page) < len(keys):
            text += "<IsTruncated>true</IsTruncated>"
            text += f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>"
        return _xml("ListBucketResult", text)

    def put(self, request, key, body):
        if source := request.headers.get("x-amz-copy-source"):
            body = self.objects[unquote(source).lstrip("/").partition("/")[2]][0]
            body = _cut(body, request.headers.get("x-amz-copy-source-range"))
        if number := request.query.get("partNumber"):
            self.uploads[request.query["uploadId"]][int(number)], tag = body, f'"{number}"'
        else:
            tag = self._keep(key, body)
        if source:
            return _xml("CopyPartResult" if number else "CopyObjectResult", f"<ETag>{tag}</ETag>")
        return web.Response(headers={"ETag": tag})

    def post(self, request, key, _):
        if "uploads" in request.query:
            upload = f"<UploadId>{next(self.numbers)}</UploadId>"
            return _xml("InitiateMultipartUploadResult", upload)
        parts = self.uploads.pop(request.query["uploadId"])
        tag = self._keep(key, [burst for number in sorted(parts) for burst in parts[number]])
        return _xml("CompleteMultipartUploadResult", f"<ETag>{tag}</ETag>")

    def delete(self, request, key, _):
        if "uploadId" in request.query:
            self.uploads.pop(request.query["uploadId"], None)
        else:
            self.objects.pop(key, None)
        return web.Response(status=204)


async def _serve(delay, rate, pipe):
    async def answer(request):
        if "Expect" in request.headers:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            return await store.answer(request)
        except ConnectionError:  # s3fs opens a large file whole, and hangs up
            return web.Response()

    store = _Store(delay, rate)
    await (runner := web.ServerRunner(web.Server(answer, access_log=None))).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    pipe.send(runner.addresses[0][1])
    await asyncio.Event().wait()


def _run(*arguments):
    asyncio.run(_serve(*arguments))


@contextmanager
def serving(delay, rate):
    """Gives the `storage_options` of a new store. It takes any bucket's name for its one bucket.

    `GET /log` gives the start, end, bytes and text of each request since the last such call.
    """
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=_run, args=(delay, rate, theirs), daemon=True)).start()
    try:
        yield {
            "endpoint_url": f"http://127.0.0.1:{ours.recv()}",
            "key": "testing",
            "secret": "testing",
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"proxies": {}},
        }
    finally:
        process.kill()
