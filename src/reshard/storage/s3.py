"""Places in S3, whose client would send the parts of a large file one at a time."""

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

from reshard.storage.places import Buffer, Write
from reshard.storage.remote import PART_BYTES, RemotePlace

# For all files of a process together: 128 MiB, beside the part that each open file is filling.
_PARTS_IN_FLIGHT = 8


class S3Place(RemotePlace):
    @contextmanager
    def create(self) -> Iterator[Write]:
        with self._errors("write"):
            upload = _Upload(self.fs, self.path)
            try:
                yield upload.write
                upload.finish()
            except BaseException:
                with suppress(Exception):
                    upload.abort()
                raise
            finally:
                self.fs.invalidate_cache(self.path)


@cache
def _slots(process: int) -> threading.Semaphore:
    """Keyed by process, since a forked child would never get back those that were taken."""
    return threading.Semaphore(_PARTS_IN_FLIGHT)


class _Upload:
    def __init__(self, fs: Any, path: str) -> None:
        bucket, key, _ = fs.split_path(path)
        self._fs, self._object = fs, {"Bucket": bucket, "Key": key}
        acl = fs.s3_additional_kwargs.get("acl")
        self._settings = fs.req_kw | ({"ACL": acl} if acl else {})
        self._filling = io.BytesIO()
        self._parts: list[Future[dict[str, Any]]] = []
        self._failed: list[Future[dict[str, Any]]] = []

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._fs.call_s3(method, self._settings, **self._object, **arguments)

    def write(self, data: Buffer) -> None:
        rest = memoryview(data).cast("B") if len(data) else memoryview(b"")
        while rest:  # some stores insist that all parts but the last have one size
            rest = rest[self._filling.write(rest[: PART_BYTES - self._filling.tell()]) :]
            if self._filling.tell() == PART_BYTES:
                self._send()

    def _send(self) -> None:
        def done(part: Future[dict[str, Any]]) -> None:
            if part.exception():
                self._failed.append(part)
            slots.release()

        if "UploadId" not in self._object:
            self._object["UploadId"] = self._call("create_multipart_upload")["UploadId"]
        if self._failed:
            self._failed[0].result()
        (slots := _slots(os.getpid())).acquire()
        sending = self._part(len(self._parts) + 1, self._filling.getvalue())
        self._parts.append(asyncio.run_coroutine_threadsafe(sending, self._fs.loop))
        self._parts[-1].add_done_callback(done)
        self._filling = io.BytesIO()

    async def _part(self, number: int, data: bytes) -> dict[str, Any]:
        answer = await self._fs._call_s3(
            "upload_part", self._settings, **self._object, PartNumber=number, Body=data
        )
        checksum = f"Checksum{self._fs.s3_additional_kwargs.get('ChecksumAlgorithm')}"
        return {"PartNumber": number} | {k: answer[k] for k in ("ETag", checksum) if k in answer}

    def finish(self) -> None:
        if not self._parts:
            self._call("put_object", Body=self._filling.getvalue())
            return
        if self._filling.tell():
            self._send()
        parts = [part.result() for part in self._parts]
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})

    def abort(self) -> None:
        if "UploadId" in self._object:
            wait(self._parts)  # one that arrived after the abort would be kept, and billed
            self._call("abort_multipart_upload")
