"""Glob patterns over places.

fsspec's `glob` takes a folder called `run[1]` for a pattern, and its `*` matches hidden drafts.
"""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from reshard.storage.places import Place


def expand(pattern: Place) -> list[Place]:
    """What matches, with numbers in their numeric order. `*` stays within one path segment."""
    if not re.search(r"[*?[]", pattern.path):
        return [pattern] if pattern.kind() else []
    parent = pattern.parent
    folders = [parent] if parent.path == pattern.path or parent.kind() else expand(parent)
    return [
        folder / name
        for folder in folders
        if folder.kind() == "folder"
        for name in sorted(folder.entries(), key=natural)
        if fnmatchcase(name, pattern.name) and (name[0] != "." or pattern.name[0] == ".")
    ]


def natural(name: str) -> list[str | int]:
    """A sort key under which `step-9` comes before `step-10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))]
