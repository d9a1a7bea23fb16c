"""Files and folders that take a name only once they are whole. Every writer drafts through here.

A draft has a hidden name on the destination's own file system, and is as closed as what it will
replace. Of two writers to one name the later wins: it removes the other's draft, as it does those
of killed runs. `file_sets` does the same for several files in a folder.
What may be replaced is decided in `offline.destination`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from zlib_ng.zlib_ng import crc32

from reshard.core.errors import ReshardError
from reshard.storage import folders
from reshard.storage.places import Entries, Place, Write, appeared

# Leaves room for the rest of a draft's name within the 255 bytes that file systems allow.
_STEM_LENGTH = 48


#: Raises unless the file that has just been written holds what it should.
Check = Callable[[Place], object]


@contextmanager
def whole_file(
    place: Place,
    replace: bool = True,
    allowed: Callable[[], object] = lambda: None,
    check: Check | None = None,
) -> Iterator[Write]:
    """Write a file that gets its name when the block ends, if `allowed` does not raise then.

    A link is replaced, and not followed. An old file goes only once the new has passed `check`.
    """
    # In an object store an upload shows only once it is complete.
    if place.in_object_store and not (check and replace and place.kind()):
        with place.create() as write:
            yield write
            allowed()
            if not replace and place.kind():
                raise appeared(place)
        keep_if(check, place)
        return
    old = place.access()
    draft = new_beside(
        place.granting(old.for_a_file() if old and place.kind() == "folder" else old)
    )
    try:
        with draft.create() as write:
            yield write
        keep_if(check, draft)
        allowed()
        draft.move(place) if replace else draft.move_unless_taken(place)
    except BaseException:
        discard(draft)
        raise
    place.parent.sync_folder()


def keep_if(check: Check | None, file: Place) -> None:
    try:
        if check:
            check(file)
    except ReshardError:
        discard(file)
        raise


@contextmanager
def new_folder(place: Place, last: str) -> Iterator[Place]:
    """Where to write a folder that readers take for whole as soon as it has its name.

    On storage that cannot rename a folder, the file `last` arrives last.
    """
    if place.in_object_store:
        yield place
        return
    draft = new_beside(place)
    try:
        yield draft
        if place.kind():
            raise appeared(place)
        folders.move(draft.afresh(), place, last)
    except BaseException:
        discard(draft)
        raise


def discard(draft: Place) -> None:
    """Remove a draft, which is a file or a folder, as far as the storage allows."""
    with suppress(ReshardError):
        if draft.kind() == "folder":
            for name in draft.entries():
                discard(draft / name) if name not in draft.links() else (draft / name).remove()
            draft.remove_folder()
        else:
            draft.remove()


def _start(place: Place) -> str:
    """Of the names of its drafts. The checksum tells apart long names that start alike."""
    return f".{place.name[:_STEM_LENGTH]}.{crc32(os.fsencode(place.name)):08x}"


def fresh_name(place: Place) -> Place:
    return place.parent / f"{_start(place)}{os.urandom(4).hex()}.draft"


def new_beside(place: Place) -> Place:
    """A fresh name for a draft of `place`. Its other drafts are removed."""
    place.parent.make_folder()
    clear_beside(place)
    return fresh_name(place)


def _drafts_beside(place: Place) -> Entries:
    found = place.parent.entries().items()
    return {n: size for n, size in found if n.startswith(_start(place)) and n.endswith(".draft")}


def clear_beside(place: Place, spare: str = "") -> None:
    with suppress(ReshardError):
        for name, size in _drafts_beside(place).items():
            if name != spare:
                # Renamed first, or its writer could give a half-emptied folder the real name.
                draft, doomed = place.parent / name, fresh_name(place)
                discard(doomed if size is None and draft.rename_folder(doomed) else draft)


def take_over_beside(place: Place) -> Place | None:
    """An earlier writer's draft of the folder, under a name that that writer does not know."""
    mine = fresh_name(place)
    for name, size in _drafts_beside(place).items():
        if size is None and (place.parent / name).rename_folder(mine):
            clear_beside(place, spare=mine.name)
            return mine
    return None
