"""Places in S3, where a request waits for tens of milliseconds and a connection is slow.

So each operation takes as few requests in a row as it can, and many side by side.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.asyn import sync

from reshard.storage import places, s3_objects
from reshard.storage.places import Entries, Place, ReadInto, Write, tidy
from reshard.storage.remote import RemotePlace
from reshard.storage.threads import run_all

# The client's own default is 10. A `cp` has 32 parts on their way up, and 32 ranges on theirs down.
_CONNECTIONS = 64
# A span is fetched as up to this many ranges, none of which is smaller than the second figure.
_RANGES, _LEAST_RANGE_BYTES = 4, 1 << 20
# A larger file has more than four parts, which the store copies side by side.
_PARALLEL_COPY_BYTES = 256 << 20


def with_connections(fs: AbstractFileSystem) -> AbstractFileSystem:
    """The same client with more connections, unless the user has said how many."""
    if "max_pool_connections" in fs.config_kwargs:
        return fs
    config = {**fs.config_kwargs, "max_pool_connections": _CONNECTIONS}
    options = {**fs.storage_options, "config_kwargs": config}
    if fs not in type(fs)._cache.values():  # the user wants the credentials looked up anew
        options["skip_instance_cache"] = True
    wider = type(fs)(*fs.storage_args, **options)
    wider.dircache = fs.dircache  # so that the user's client forgets the listings that we outdate
    return wider


class _Page(NamedTuple):
    """One answer to a listing."""

    #: By path below the folder: a file's size, or None for a folder. The folder's marker is "".
    found: Entries
    following: str | None
    etags: dict[str, str]


class S3Place(RemotePlace):
    _written: int | None = None  # the size of what was created through this very object

    async def _ask(self, method: str, **arguments: Any) -> Any:
        bucket = self.fs.split_path(self.path)[0]
        return await self.fs._call_s3(
            method, self.fs.kwargs, self.fs.req_kw, Bucket=bucket, **arguments
        )

    async def _page(self, **arguments: Any) -> _Page:
        key = self.fs.split_path(self.path)[1]
        prefix = f"{key}/" if key else ""
        try:
            answer = await self._ask("list_objects_v2", Prefix=prefix, **arguments)
        except FileNotFoundError:  # there is no such bucket
            return _Page({}, None, {})
        files = {one["Key"].removeprefix(prefix): one for one in answer.get("Contents", ())}
        folders = [one["Prefix"].removeprefix(prefix) for one in answer.get("CommonPrefixes", ())]
        return _Page(
            {name: one["Size"] for name, one in files.items()} | dict.fromkeys(folders),
            answer["NextContinuationToken"] if answer.get("IsTruncated") else None,
            {name: one["ETag"] for name, one in files.items() if one.get("ETag")},
        )

    def _first_page(self) -> _Page:
        if (page := places.glimpses().get(self.url)) is None:
            page = places.glimpses()[self.url] = sync(self.fs.loop, self._page, Delimiter="/")
        return page

    def entries(self) -> Entries:
        if not self.path:
            return super().entries()
        with self._errors("list"):
            found, following, _ = self._first_page()
            while following:
                more = {"Delimiter": "/", "ContinuationToken": following}
                page = sync(self.fs.loop, self._page, **more)
                found, following = found | page.found, page.following
        return _by_folder(found)[""]

    def listings(self) -> dict[str, Entries]:
        with self._errors("list"):
            found, following, _ = sync(self.fs.loop, self._page)
        return super().listings() if following else _by_folder(found)

    def kind(self) -> Literal["file", "folder"] | None:
        _, key, version = self.fs.split_path(self.path)
        if version or not key:
            return super().kind()
        seen = places.glimpses()
        if (above := seen.get(self.parent.url)) and not above.following:
            is_folder = f"{self.name}/" in above.found
            return "file" if self.name in above.found else "folder" if is_folder else None

        async def both() -> Any:
            head, page = self._ask("head_object", Key=key), self._page(Delimiter="/")
            return await asyncio.gather(head, page, return_exceptions=True)

        with self._errors("look at"):
            head, page = sync(self.fs.loop, both)
            if not isinstance(head, BaseException):
                return "file"
            if not isinstance(head, FileNotFoundError):
                raise head
            if isinstance(page, BaseException):
                raise page
        seen[self.url] = page
        # Where a bucket keeps versions, a whole page may be used up by removed files.
        return "folder" if page.found or (page.following and self.entries()) else None

    def size(self) -> int:
        above = places.glimpses().get(self.parent.url) if self._seen is None else None
        if above and self.name in above.etags:
            self._seen = above.found[self.name], above.etags[self.name].strip('"')
        return super().size()

    def _info(self) -> dict[str, Any]:
        """Some stores quote an ETag in a header, and not in a listing."""
        info = super()._info()
        return info | {"ETag": info["ETag"].strip('"')} if info.get("ETag") else info

    def reader(self, start: int, stop: int, at_once: bool) -> AbstractContextManager[ReadInto]:
        self.require(start, stop)
        step = max(-(-(stop - start) // _RANGES), _LEAST_RANGE_BYTES)
        firsts = range(start, stop, step)
        ranges = run_all(lambda at: self.read(at, min(at + step, stop)), firsts, _RANGES)

        def read_into(offset: int, buffer: memoryview) -> None:
            while buffer:
                number, at = divmod(offset - start, step)
                data = memoryview(ranges[number])[at : at + len(buffer)]
                buffer[: len(data) or None] = data  # a read past the span fails here
                offset, buffer = offset + len(data), buffer[len(data) :]

        return nullcontext(read_into)

    @contextmanager
    def create(self) -> Iterator[Write]:
        with self._errors("write"), s3_objects.writing(self.fs, self) as upload:
            yield upload
        self._written = upload.nbytes

    def copy(self, target: Place) -> None:
        self._copy(target, _PARALLEL_COPY_BYTES)

    def _copied_by_the_store(self, target: Place) -> bool:
        """For `move`. Parts could be completed long after another save has removed the draft."""
        self._copy(target, s3_objects.MOST_PART_BYTES)
        return True

    def _copy(self, target: Place, in_parts_above: int) -> None:
        with target._errors("write"), s3_objects.writing(self.fs, target) as upload:
            if (nbytes := self._written or self._info()["size"]) <= in_parts_above:
                upload.copy_whole(self.path)
            else:
                upload.copy_parts(self.path, nbytes)
                self._info()  # a source that was removed meanwhile must not arrive


def _by_folder(found: Entries) -> dict[str, Entries]:
    """{"a": 1, "b/c": 2, "b/d/e": 3} gives {"": {"a": 1, "b": None}, "b": {"c": 2, "d": None}}."""
    folders: dict[str, Entries] = {"": {}}
    for path, size in sorted(found.items()):
        parts = path.split("/")
        for depth, name in enumerate(parts[:2]):
            inside = folders.setdefault(parts[0] if depth else "", {})
            if not name:
                break
            inside[name] = size if depth == len(parts) - 1 else None
    return {name: tidy(inside) for name, inside in folders.items()}
