"""Writing one S3 object, in parts that go side by side: from memory, or from another object."""

from __future__ import annotations

import asyncio
import io
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from fsspec.asyn import AsyncFileSystem

from reshard.core.errors import UnsupportedError
from reshard.storage.places import Buffer, Place, SizedWrite

_MIB = 1 << 20
# S3's own limits.
MOST_PARTS, MOST_PART_BYTES = 10_000, 5 << 30
_PART_BYTES = 8 * _MIB
# Some stores insist that all parts but the last have one size. So parts grow only in the second
# half, which a file reaches only if it is larger than was announced. From 8 MiB, that gives 7 TB.
_EQUAL_PARTS, _PARTS_TO_DOUBLE = 5_000, 500
# For all files of a process together, in units of `_PART_BYTES`: 256 MiB. A larger part takes more
# slots, but never so many that fewer than four could be on their way.
_SLOTS = 32
_MOST_SLOTS_EACH = _SLOTS // 4
# The store copies these by itself, and they take no memory here.
_COPIED_PART_BYTES = 64 * _MIB


def part_bytes(number: int, announced: int, least: int = _PART_BYTES) -> int:
    """The size of part `number`, from 1, of a file that is expected to have `announced` bytes."""
    first = max(-(-announced // (_EQUAL_PARTS * _MIB)) * _MIB, least)
    doublings = max(-(-(number - _EQUAL_PARTS) // _PARTS_TO_DOUBLE), 0)
    return (
        min(first << doublings, MOST_PART_BYTES) if 2 * first < MOST_PART_BYTES else MOST_PART_BYTES
    )


class _Slots:
    def __init__(self, count: int) -> None:
        self._free, self._changed = count, threading.Condition()

    def take(self, count: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._free >= count)
            self._free -= count

    def give_back(self, count: int) -> None:
        with self._changed:
            self._free += count
            self._changed.notify_all()


@cache
def _slots(process: int) -> _Slots:
    """Keyed by process, since a forked child would never get back those that were taken."""
    return _Slots(_SLOTS)


@contextmanager
def writing(fs: AsyncFileSystem, place: Place) -> Iterator[Upload]:
    """The object shows when the block ends. If that raises, no part of it is left."""
    upload = Upload(fs, place)
    try:
        yield upload
        upload.finish()
    except BaseException:
        with suppress(Exception):
            upload.abort()
        raise
    finally:
        fs.invalidate_cache(place.path)


class Upload(SizedWrite):
    def __init__(self, fs: AsyncFileSystem, place: Place) -> None:
        bucket, key, _ = fs.split_path(place.path)
        self._fs, self._place, self._object = fs, place, {"Bucket": bucket, "Key": key}
        acl = fs.s3_additional_kwargs.get("acl")
        self._settings = fs.req_kw | ({"ACL": acl} if acl else {})
        self._filling, self._announced, self.nbytes = io.BytesIO(), 0, 0
        self._source: dict[str, str] | None = None  # of a copy that takes one request
        self._parts: list[Future[dict[str, Any]]] = []
        self._failed: list[Future[dict[str, Any]]] = []

    def _call(self, method: str, **arguments: object) -> Any:
        return self._fs.call_s3(method, self._settings, **self._object, **arguments)

    def expect(self, nbytes: int) -> None:
        if nbytes > MOST_PARTS * MOST_PART_BYTES:
            raise self._too_large(nbytes)
        self._announced = nbytes

    def _too_large(self, nbytes: int) -> UnsupportedError:
        return UnsupportedError(
            f"its {nbytes:,} bytes do not fit into the {MOST_PARTS:,} parts of an S3 object.",
            "Write it in several files, as dcp or hf.",
            self._place,
        )

    def __call__(self, data: Buffer) -> None:
        rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        self.nbytes += len(rest)
        while rest:
            room = part_bytes(len(self._parts) + 1, self._announced) - self._filling.tell()
            if room:
                rest = rest[self._filling.write(rest[:room]) :]
            else:
                self._send_filled()

    def copy_whole(self, source: str) -> None:
        """Take the content of the object at this path, in the request that finishes the upload."""
        self._source = self._origin(source)

    def copy_parts(self, source: str, nbytes: int) -> None:
        """The same in parts, which are all there on return."""
        origin, size = self._origin(source), part_bytes(1, nbytes, _COPIED_PART_BYTES)
        self.nbytes = nbytes
        for start in range(0, nbytes, size):
            span = f"bytes={start}-{min(start + size, nbytes) - 1}"
            self._send("upload_part_copy", 1, CopySource=origin, CopySourceRange=span)
        wait(self._parts)

    def _origin(self, path: str) -> dict[str, str]:
        bucket, key, version = self._fs.split_path(path)
        return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    @property
    def _is_in_parts(self) -> bool:
        return "UploadId" in self._object

    def _send_filled(self) -> None:
        slots = min(-(-self._filling.tell() // _PART_BYTES), _MOST_SLOTS_EACH)
        self._send("upload_part", slots, Body=self._filling.getvalue())
        self._filling = io.BytesIO()

    def _send(self, method: str, count: int, **arguments: object) -> None:
        def done(part: Future[dict[str, Any]]) -> None:
            if part.exception():
                self._failed.append(part)
            slots.give_back(count)

        if len(self._parts) == MOST_PARTS:
            raise self._too_large(self.nbytes)
        if not self._is_in_parts:
            self._object["UploadId"] = self._call("create_multipart_upload")["UploadId"]
        if self._failed:
            self._failed[0].result()
        (slots := _slots(os.getpid())).take(count)
        sending = self._part(method, len(self._parts) + 1, arguments)
        self._parts.append(asyncio.run_coroutine_threadsafe(sending, self._fs.loop))
        self._parts[-1].add_done_callback(done)

    async def _part(self, method: str, number: int, arguments: dict[str, Any]) -> dict[str, Any]:
        answer = await self._fs._call_s3(
            method, self._settings, **self._object, PartNumber=number, **arguments
        )
        answer = answer.get("CopyPartResult", answer)
        checksum = f"Checksum{self._fs.s3_additional_kwargs.get('ChecksumAlgorithm')}"
        return {"PartNumber": number} | {k: answer[k] for k in ("ETag", checksum) if k in answer}

    def finish(self) -> None:
        if self._source:
            self._call("copy_object", CopySource=self._source)
        elif not self._is_in_parts:
            self._call("put_object", Body=self._filling.getvalue())
        else:
            if self._filling.tell():
                self._send_filled()
            parts = [part.result() for part in self._parts]
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})

    def abort(self) -> None:
        if self._is_in_parts:
            wait(self._parts)  # one that arrived after the abort would be kept, and billed
            self._call("abort_multipart_upload")
