"""Glob patterns over places.

fsspec's `glob` takes a folder called `run[1]` for a pattern, and its `*` matches hidden drafts.
"""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from reshard.core.words import natural
from reshard.storage.places import Place


def expand(pattern: Place) -> list[Place]:
    """What matches, with numbers in their numeric order. `*` stays within one path segment.

    A name that exists stands for itself, whatever its characters.
    """
    if pattern.kind():
        return [pattern]
    if not re.search(r"[*?[]", pattern.path):
        return []
    parent = pattern.parent
    folders = [parent] if parent.path == pattern.path else expand(parent)
    return [
        folder / name
        for folder in folders
        if folder.kind() == "folder"
        for name in sorted(folder.entries(), key=natural)
        if fnmatchcase(name, pattern.name) and (name[0] != "." or pattern.name[0] == ".")
    ]
