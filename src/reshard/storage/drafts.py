"""Files that appear whole or not at all, however large they are."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from reshard.core.errors import ReshardError, UnsupportedError
from reshard.storage.places import Place, Write, cannot_replace

# Leaves room for the rest of a draft's name within the 255 bytes that file systems allow.
_STEM_LENGTH = 48


def draft_of(place: Place) -> Place:
    """A fresh, hidden name beside `place`. What killed runs left under such names is removed."""
    place.parent.make_folder()
    stem = f".{place.name[:_STEM_LENGTH]}"
    if len(place.name) <= _STEM_LENGTH:  # or else they may be another file's
        stale = re.compile(re.escape(stem) + r"\.[0-9a-f]{16}\.draft").fullmatch
        with suppress(ReshardError):
            for name in filter(stale, place.parent.entries()):
                discard(place.parent / name)
    return place.parent / f"{stem}.{os.urandom(8).hex()}.draft"


def discard(draft: Place) -> None:
    """Remove a draft, which is a file or a folder of files, as far as the storage allows."""
    with suppress(ReshardError):
        if draft.kind() == "folder":
            for name in draft.entries():
                (draft / name).remove()
            draft.remove_folder()
        else:
            draft.remove()


def require_replacing(draft: Place, place: Place) -> None:
    """Raise unless the files of a draft folder will be able to replace those in `place`."""
    first, second = draft / ".trial", draft / ".tried"
    first.touch()
    second.touch()
    try:
        first.move(second)
    except UnsupportedError:
        raise cannot_replace(place) from None
    second.remove()


@contextmanager
def whole_file(place: Place) -> Iterator[Write]:
    """Write a file that takes the place of any old one when the block ends."""
    if place.in_object_store:  # where an upload shows only once it is complete
        with place.create() as write:
            yield write
        return
    draft = draft_of(place)
    try:
        with draft.create() as write:
            yield write
        draft.move(place)
    except BaseException:
        discard(draft)
        raise
    place.parent.sync_folder()
