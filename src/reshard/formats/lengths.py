"""Data files that are missing or too short, found with one listing of each folder."""

from __future__ import annotations

from collections.abc import Iterable

from reshard.core.errors import count, damaged
from reshard.core.findings import Finding
from reshard.storage.places import Entries, Place, at_a_glance
from reshard.storage.threads import run_requests


def findings(ends: Iterable[tuple[Place, int]], exact: bool = False) -> tuple[Finding, ...]:
    """`ends` says how far files must reach, or with `exact`, how long they were when written."""
    needed = {file.path: (file, end) for file, end in sorted(ends, key=lambda pair: pair[1])}
    folders = {file.parent.path: file.parent for file, _ in needed.values()}
    remote = any(folder.remote for folder in folders.values())
    listed = dict(zip(folders, run_requests(_entries, list(folders.values()), remote)))
    found = []
    for _, (file, end) in sorted(needed.items()):
        size = listed[file.parent.path].get(file.name)
        if file.remote and not listed[file.parent.path] and file.kind() == "file":
            size = file.size()  # a web server need not list its folders
        if size is None:
            found.append(of_file(file, "this file is missing"))
        elif size < end:
            short = count(end - size, "byte") + " or more" * (not exact)
            found.append(of_file(file, f"the file is cut short by {short}"))
        elif exact and size > end:
            found.append(of_file(file, f"the file has grown by {count(size - end, 'byte')}"))
    return tuple(found)


@at_a_glance()
def _entries(folder: Place) -> Entries:
    return folder.entries_if_folder()


def of_file(file: Place, cause: str) -> Finding:
    return Finding(damaged(file, cause), of_file=True)
