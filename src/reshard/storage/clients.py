"""What each fsspec client can be trusted with, and calling it accordingly."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.asyn import sync
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from reshard.storage.places import lacks_rename


@dataclass(frozen=True)
class Traits:
    """The defaults are for a client of which nothing is known."""

    #: Several threads may call it at once. Others have one connection, or one position in a file.
    parallel: bool = False
    #: An upload shows only once it is complete.
    whole_uploads: bool = False
    #: Folders have to be made and removed.
    folders: bool = True
    #: `cp_file` is done when it returns, and a reader sees the old target or the new.
    copies: bool = False
    #: `cat_file` fetches only the range that it is asked for.
    ranges: bool = True
    #: The method that renames one file, and takes no name such as `run[1]` for a pattern.
    rename: str | None = None
    #: Further arguments for opening a file to write it.
    writing: tuple[tuple[str, Any], ...] = ()


_OBJECT_STORE = Traits(parallel=True, whole_uploads=True, folders=False)
# By the package that a client's class, or one of its bases, comes from.
_KNOWN = {
    "s3fs": replace(_OBJECT_STORE, copies=True),
    # Its `cp_file` only starts a copy, during which the target is empty.
    "adlfs": _OBJECT_STORE,
    # In a zonal bucket an object shows while it grows, and stays open unless it is finalized.
    "gcsfs": Traits(
        parallel=True,
        folders=False,
        copies=True,
        rename="mv_file",
        writing=(("finalize_on_close", True),),
    ),
    # Its `info` fails if another thread drops a listing from the cache.
    "huggingface_hub": Traits(whole_uploads=True, folders=False, copies=True),
    # Its block is one SFTP packet, and a server hangs up on a large one.
    "sshfs": Traits(parallel=True, ranges=False, rename="_mv", writing=(("block_size", None),)),
}

_locks: dict[tuple, threading.RLock] = {}


class Client:
    def __init__(self, fs: AbstractFileSystem, secrets: frozenset[str] = frozenset()) -> None:
        self.fs, self.traits, self.secrets = fs, _traits(fs), secrets

    def turn(self) -> AbstractContextManager[object]:
        """Every use of `fs`, or of a file that it opened, lies inside this."""
        if self.traits.parallel:
            return nullcontext()
        # Not one lock for each instance, since those of `memory://` share their files.
        key = os.getpid(), type(self.fs), getattr(self.fs, "host", None)
        return _locks.setdefault(key, threading.RLock())

    def call(self, function: Callable[..., Any], *args: object, **options: Any) -> Any:
        """For an operation that does no harm if it is repeated."""
        with self.turn():
            return function(*args, **options)

    def fresh(self, method: str, path: str, *args: object, **options: Any) -> Any:
        """Call a method that would otherwise answer from the listings that the client has kept."""

        def plainly() -> object:
            self._forget(path)
            return getattr(self.fs, method)(path, *args, **options)

        async def on_its_loop() -> Any:  # where no other thread's listing can land in between
            self._forget(path)
            return await getattr(self.fs, f"_{method}")(path, *args, **options)

        if self.fs.async_impl and self.traits.parallel:
            return self.call(sync, self.fs.loop, on_its_loop)
        return self.call(plainly)

    def rename(self, path: str, target: str) -> bool:
        """False if the client has no such operation."""
        if (method := getattr(self.fs, self.traits.rename or "", None)) is None:
            return False
        if type(self.fs).mv is LocalFileSystem.mv:  # which would fall back on a copy
            method = os.replace
        try:
            with self.turn():
                is_async = inspect.iscoroutinefunction(method)
                sync(self.fs.loop, method, path, target) if is_async else method(path, target)
        except Exception as error:
            if lacks_rename(error):
                return False
            raise
        return True

    def _forget(self, path: str) -> None:
        """All listings, since clients differ in which of them they consult for a path."""
        for one in (path, self.fs._parent(path), None):
            self.fs.invalidate_cache(one)
        self.fs.dircache.clear()


def packages_of(fs: AbstractFileSystem) -> list[str]:
    return [base.__module__.partition(".")[0] for base in type(fs).__mro__]


def _traits(fs: AbstractFileSystem) -> Traits:
    if known := next(filter(None, map(_KNOWN.get, packages_of(fs))), None):
        return known
    if fs.async_impl and not hasattr(fs, "sync_fs"):  # which only wraps a blocking client
        return Traits(parallel=True, folders=False)
    return Traits(
        parallel="pyarrow" in type(getattr(fs, "fs", None)).__module__,  # HDFS, among others
        copies=type(fs).cp_file is MemoryFileSystem.cp_file,
        ranges=type(fs).cat_file is not AbstractFileSystem.cat_file,  # which reads far ahead
        rename=None if type(fs).mv is AbstractFileSystem.mv else "mv",
    )
