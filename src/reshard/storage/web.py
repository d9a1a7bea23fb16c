"""Places on an HTTP server. One that ignores ranges is asked once for each whole file."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from fsspec.asyn import sync

from reshard.storage.clients import Client
from reshard.storage.places import Entries, ReadOnlyPlace, tidy
from reshard.storage.remote import RemotePlace
from reshard.storage.spool import Spool
from reshard.storage.threads import Lock, run_requests

_STEP_BYTES = 1 << 20
_PARTIAL, _ABSENT = 206, (404, 410)


class WebPlace(ReadOnlyPlace, RemotePlace):
    storage = "an HTTP server"

    def __init__(self, client: Client, path: str) -> None:
        super().__init__(client, path)
        self.in_object_store = False
        self._whole: Spool | None = None
        self._has_ranges, self._first = False, Lock()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_whole": None}

    @property
    def name(self) -> str:
        """Names are shown, and a query may hold a slash."""
        return (str(self) if "?" in self.path else self.path).rpartition("/")[2]

    def _info(self) -> dict[str, Any]:
        """A folder is a page of links, at an address that ends in a slash."""
        try:
            info = super()._info()
        except FileNotFoundError as error:  # which the client makes of every failure
            if error.__cause__ and not _is_absent(error.__cause__):
                raise error.__cause__ from None
            raise
        is_page = info.get("mimetype") == "text/html"
        is_folder = is_page and urlsplit(info.get("url", "")).path.endswith("/")
        return info | {"type": "directory" if is_folder else "file"}

    def _stat(self) -> tuple[int, Hashable]:
        size, version = super()._stat()
        if size is None:  # the server does not say
            with self._first:
                if self._whole is None:
                    sync(self.fs.loop, self._get, {})
                size = self._whole.size() if self._whole else 0
        return size, version

    def entries(self) -> Entries:
        def look(name: str) -> Entries:
            with suppress(FileNotFoundError):
                try:
                    return {unquote(name): (self / name)._stat()[0]}
                except IsADirectoryError:
                    return {unquote(name): None}
            return {}

        with self._errors("list"):
            if self.kind() != "folder":
                return {}
            links = self.client.fresh("ls", f"{self.path}/", detail=False)
            names = {link.removeprefix(f"{self.path}/").removeprefix("./") for link in links}
            names = {name.rstrip("/") for name in names} - {"", ".", ".."}
            inside = [name for name in names if not set(name) & set("/?#:")]
            return tidy({k: v for one in run_requests(look, inside, True) for k, v in one.items()})

    def _read(self, start: int, stop: int) -> bytes:
        asked = {"Range": f"bytes={start}-{stop - 1}"}
        with self._reading():
            if not self._has_ranges:
                with self._first:
                    if self._whole is None and not self._has_ranges:
                        data = sync(self.fs.loop, self._get, asked)
                        if self._has_ranges:
                            return data
            data = b"" if self._whole else sync(self.fs.loop, self._get, asked)
            return self._whole.read(start, stop) if self._whole else data

    async def _get(self, headers: dict[str, str]) -> bytes:
        """The range, if the server sends just that. Otherwise the file is in `_whole` now."""
        options = dict(self.fs.kwargs)
        options["headers"] = {
            **options.get("headers", {}),
            "Accept-Encoding": "identity",
            **headers,
        }
        session = await self.fs.set_session()
        async with session.get(self.fs.encode_url(self.path), **options) as response:
            if response.status in _ABSENT:
                raise FileNotFoundError(self.path)
            response.raise_for_status()
            if response.status == _PARTIAL:
                self._has_ranges = True
                return await response.read()
            whole = Spool(self)
            async for part in response.content.iter_chunked(_STEP_BYTES):
                whole.write(whole.size(), part)
            self._whole = whole
            return b""


def _is_absent(error: BaseException) -> bool:
    """A server that lists no folders may answer 400 or 403 for them, and for any missing file."""
    return getattr(error, "status", None) in (*_ABSENT, 400, 403)
