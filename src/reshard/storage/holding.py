"""A local folder that stays readable while it is deleted, since open files outlive their names."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Literal

from reshard.storage.local import LocalPlace
from reshard.storage.places import Entries, Place

#: By path: the descriptor of each file, and the entries of each folder.
_Files = dict[str, int]
_Folders = dict[str, Entries]


@contextmanager
def held(folder: Place, listing: Mapping[str, int | None], most: int) -> Iterator[Place]:
    """The folder as it was listed: a size for each file's path, and None for a folder's.

    Up to `most` files are kept open. The others, and any in a store, are read by name.
    """
    if not isinstance(folder, LocalPlace):
        yield folder
        return
    files: _Files = {}
    folders: _Folders = {}
    with ExitStack() as closing:
        closing.callback(files.clear)
        for name, size in listing.items():
            place = folder / name
            folders.setdefault(place.parent.path, {})[place.name] = size
            if size and len(files) < most:
                with suppress(OSError):  # if it is needed, reading it will say what is wrong
                    files[place.path] = os.open(place.path, os.O_RDONLY)
                    closing.callback(os.close, files[place.path])
        yield _Held(folder.path, files, folders)


class _Held(LocalPlace):
    def __init__(self, path: str, files: _Files, folders: _Folders) -> None:
        super().__init__(path)
        self._files, self._folders = files, folders

    def _at(self, path: str) -> _Held:
        return _Held(path, self._files, self._folders)

    def kind(self) -> Literal["file", "folder"] | None:
        return "folder" if self.path in self._folders else super().kind()

    def entries(self) -> Entries:
        return dict(self._folders[self.path]) if self.path in self._folders else super().entries()

    def _status(self) -> os.stat_result:
        return os.stat(self._files.get(self.path, self.path))

    def _descriptor(self) -> AbstractContextManager[int]:
        is_open = self.path in self._files
        return nullcontext(self._files[self.path]) if is_open else super()._descriptor()
