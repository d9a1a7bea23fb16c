"""`Place`: a file or folder, local or remote, and the few operations that checkpoints need."""

from __future__ import annotations

import errno
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal, NoReturn

from reshard.core import secrecy
from reshard.core.errors import ReshardError, StorageError, UnsupportedError, damaged, printable
from reshard.storage.access import Access

Buffer = bytes | bytearray | memoryview
#: Fills a buffer from an offset, completely, or raises.
ReadInto = Callable[[int, memoryview], None]
Write = Callable[[Buffer], None]
#: What is in a folder, by name or by path: a file's size, or None for a folder.
Entries = dict[str, int | None]

#: How a mounted bucket says that it lacks an operation.
LACKING = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)

_COPY_BYTES = 16 << 20
# What macOS leaves in the folders and archives that it touches. The draft of `_x` is not of those.
_CLUTTER = re.compile(r"\._(?!.*\.draft$).*|\.DS_Store|__MACOSX")
_REMEDIES = {
    errno.ENOENT: "Check the path, and that every rank can see it.",
    errno.ENOSPC: "Free some space, or write somewhere else.",
    errno.EDQUOT: "Free some space, or write somewhere else.",
    errno.EACCES: "Check its permissions.",
    errno.EROFS: "Write somewhere else.",
}

_glimpses: ContextVar[dict[str, Any] | None] = ContextVar("glimpses", default=None)


@contextmanager
def at_a_glance() -> Iterator[None]:
    """For a reader that asks a folder many questions. In this block and on this thread, a store
    may answer `kind`, `entries` and `size` from a listing that it has fetched in the block."""
    token = _glimpses.set({})
    try:
        yield
    finally:
        _glimpses.reset(token)


def glimpses() -> dict[str, Any]:
    """Where a store keeps those listings, by URL. Outside such a block, nothing is kept."""
    kept = _glimpses.get()
    return {} if kept is None else kept


class SizedWrite(ABC):
    """A `Write` that lays the file out by its size."""

    @abstractmethod
    def __call__(self, data: Buffer) -> None: ...

    @abstractmethod
    def expect(self, nbytes: int) -> None: ...


def announce(write: Write, nbytes: int) -> None:
    """Before the first byte: say about how many will follow."""
    if isinstance(write, SizedWrite):
        write.expect(nbytes)


class Source(ABC):
    """Bytes that can be read by range."""

    #: Whether each read is a request over a network.
    remote = False

    @property
    def address(self) -> Hashable:
        """What tells these bytes from others, in any process that opens them."""
        return str(self)

    @property
    def crc(self) -> int | None:
        """The CRC-32 of all the bytes, where their storage keeps one, as a zip archive does."""
        return None

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def _read(self, start: int, stop: int) -> bytes: ...

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Exactly the bytes [start, stop)."""
        stop = self.size() if stop is None else stop
        self.require(start, stop)
        data = self._read(start, stop) if stop > start else b""
        if len(data) != stop - start:
            raise StorageError(
                f"asked for {stop - start:,} bytes at {start:,} and got {len(data):,}.",
                "The file changed or the transfer broke off. Try again.",
                self,
            )
        return data

    def head(self, length: int) -> bytes:
        """The first `length` bytes, or all of them if there are fewer."""
        return self.read(0, min(length, self.size()))

    def require(self, start: int, stop: int, label: str = "") -> None:
        if not 0 <= start <= stop <= self.size():
            need = f"{printable(label)} lies at" if label else "its own header points to"
            raise damaged(
                self,
                f"the file is cut short: it has {self.size():,} bytes, and {need} bytes "
                f"{start:,} to {stop:,}",
            )

    def reader(self, start: int, stop: int, at_once: bool) -> AbstractContextManager[ReadInto]:
        """For many reads within [start, stop). `at_once` asks for that span in one operation."""
        data = memoryview(self.read(start, stop))

        def read_into(offset: int, buffer: memoryview) -> None:
            buffer[:] = data[offset - start : offset - start + len(buffer)]

        return nullcontext(read_into)

    def confirm(self) -> None:  # noqa: B027
        """Raise if the bytes have been replaced since they were first looked at."""


class Bytes(Source):
    """Bytes already in memory, under the name of where they came from."""

    def __init__(self, data: bytes, name: object) -> None:
        self._data, self._name = data, name

    def __str__(self) -> str:
        return printable(self._name)

    def size(self) -> int:
        return len(self._data)

    def _read(self, start: int, stop: int) -> bytes:
        return self._data[start:stop]


class Place(Source):
    """A path. Nothing need exist there. Its size is remembered from the first look."""

    #: Whether a file shows only once it is complete, and has to be copied to be renamed.
    in_object_store = False
    #: False where `move` reads the file and then writes the target, so that it can land late.
    moves_at_once = True
    #: See `granting`.
    granted: Access | None = None
    #: What its client was given, and an error must not repeat.
    secrets: frozenset[str] = frozenset()

    def __init__(self, path: str) -> None:
        self.path = path
        self._seen: tuple[int, Hashable] | None = None
        self._children: dict[str, Place] = {}

    def __repr__(self) -> str:
        return f"<{self}>"

    @property
    def address(self) -> Hashable:
        return self.path

    @property
    def url(self) -> str:
        """What `locate` takes for this place. Unlike its `str`, this may hold secrets."""
        return self.path

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Place:
        return self._at(os.path.dirname(self.path))

    def afresh(self) -> Place:
        """The same path, with nothing remembered about the files there."""
        return self._at(self.path)

    def __truediv__(self, relative: str) -> Place:
        """A place inside this folder. The name may come from a file, so it cannot lead out."""
        if relative not in self._children:
            parts = relative.replace("\\", "/").split("/")
            if not parts[0] or ".." in parts or "\0" in relative:
                raise damaged(self, f"it names the file {relative!r}, which is outside its folder")
            self._children[relative] = self._at(f"{self.path.rstrip('/')}/{relative}")
        return self._children[relative]

    def size(self) -> int:
        if self._seen is None:
            with self._reading():
                self._seen = self._stat()
        return self._seen[0]

    def version(self) -> Hashable:
        """Of the content at the first look, or None if the storage does not tell."""
        self.size()
        return self._seen and self._seen[1]

    def modified(self) -> float | None:
        """When it was last changed, in seconds since 1970, where the storage says."""
        return None

    def pinned(self, survey: object = None) -> Place:
        """The same path at one revision for good, where the storage keeps revisions.

        Given another process's `survey`, it is that one's revision.
        """
        return self

    def survey(self) -> object:
        """What spares other processes from asking the storage about a pinned place again."""
        return None

    def confirm(self) -> None:
        with self._reading():
            if self._seen not in (None, self._stat()):
                raise StorageError(
                    "the file was replaced while it was being read.", "Open it again.", self
                )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with self._errors("read"):
            try:
                yield
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
                raise damaged(
                    self, "this file is missing (deleted, not copied, or replaced by a newer save)"
                ) from error

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except ReshardError:
            raise
        except Exception as error:  # client libraries raise far more than OSError
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            cause = secrecy.redacted(str(cause), self.secrets)
            remedy = _REMEDIES.get(getattr(error, "errno", 0), "Check the storage and try again.")
            raise StorageError(f"cannot {verb} it: {cause}.", remedy, self) from error

    @abstractmethod
    def _at(self, path: str) -> Place: ...

    @abstractmethod
    def _stat(self) -> tuple[int, Hashable]:
        """The size of the file, and something that changes when its content does."""

    @abstractmethod
    def kind(self) -> Literal["file", "folder"] | None: ...

    @abstractmethod
    def entries(self) -> Entries:
        """The folder's content now, by name: a file's size, or None for a folder. See `tidy`."""

    def entries_if_folder(self) -> Entries:
        return self.entries() if self.kind() == "folder" else {}

    def listings(self) -> dict[str, Entries]:
        """`entries` under "", and those of the folders in it that the same request shows."""
        return {"": self.entries()}

    @abstractmethod
    def create(self) -> AbstractContextManager[Write]:
        """Write a new file. It is durable once the block ends, and gone if the block raises."""

    def touch(self) -> None:
        """Write a new, empty file."""
        with self.create():
            pass

    def access(self) -> Access | None:
        """Who may use what is there, on storage that says."""
        return None

    def granting(self, access: Access | None) -> Place:
        """The same path. A file that is created at it or below it gets `access`, and a folder
        that of the folder around it."""
        return self

    @abstractmethod
    def move(self, target: Place) -> None:
        """Give the file another name in the same storage, in place of any file of that name.

        A reader of `target` sees the old bytes or the new. It fails if the file has been removed.
        Storage that cannot replace a file so raises `cannot_replace`, with nothing changed.
        """

    def move_unless_taken(self, target: Place) -> None:
        """As `move`, but raises `appeared` if there is a file of that name."""
        if self.hard_link(target):
            self.remove()
        elif target.kind() or target.is_link():
            raise appeared(target)
        else:
            self.move(target)

    def hard_link(self, target: Place) -> bool:
        """Give the file a second name, if the storage can and the name is free."""
        return False

    def behind_links(self) -> Place:
        return self

    def copy(self, target: Place) -> None:
        """Write the file again in the same storage. Only in an object store may `target` exist."""
        with target.create() as write:
            announce(write, self.size())
            for start in range(0, self.size(), _COPY_BYTES):
                write(self.read(start, min(start + _COPY_BYTES, self.size())))

    def rename_folder(self, target: Place) -> bool:
        """Give the folder a new name in one step, if the storage can."""
        return False

    def links(self) -> list[str]:
        """The symbolic links in the folder. `entries` leaves out those that lead nowhere."""
        return []

    def is_link(self) -> bool:
        return self.name in self.parent.links()

    @abstractmethod
    def remove(self) -> None:
        """Remove the file, if it is there."""

    def make_folder(self) -> None:
        """Create the folder and its parents, durably, where there are such things as folders."""

    def remove_folder(self) -> None:
        """Remove the folder if it is empty."""

    def sync_folder(self) -> None:
        """Make the names in the folder durable."""


class ReadOnlyPlace(Place):
    """In storage that is never written."""

    remote = True
    #: What it is, as in "an archive".
    storage: str

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            f"{self.storage} can only be read.",
            "Write to a folder or an object store, and pack or publish the result from there.",
            self,
        )

    create = move = remove = make_folder = _refuse


def tidy(found: Entries) -> Entries:
    """A listing as `entries` gives it: sorted, and without the files that macOS adds."""
    return {name: found[name] for name in sorted(found) if not _CLUTTER.fullmatch(name)}


def lacks_rename(error: Exception) -> bool:
    """Whether a rename failed because the storage has none. Mounts say so in several ways."""
    codes = (*LACKING, errno.EXDEV, errno.EPERM)
    return isinstance(error, NotImplementedError) or getattr(error, "errno", None) in codes


def appeared(target: Place) -> StorageError:
    return StorageError(
        "another process created this path while reshard was writing. It was left unchanged.",
        "Write somewhere else, or pass force=True (--force) to replace it.",
        target,
    )


def cannot_replace(target: Place) -> UnsupportedError:
    return UnsupportedError(
        "this storage cannot rename, so what is there cannot be replaced atomically.",
        "It is unchanged. Write to a new name or, for a mounted bucket, to the bucket's URL.",
        target,
    )
