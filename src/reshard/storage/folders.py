"""Moving a folder, also where the storage cannot rename one."""

from __future__ import annotations

from collections.abc import Iterator

from reshard.storage.places import Place
from reshard.storage.threads import run_all, thread_count


def move(folder: Place, target: Place, last: str) -> None:
    """At every moment one of the two has all the files, and a second call finishes the job.

    `last` is the file that makes the folder count. It is copied last, and removed first.
    """
    target.parent.make_folder()
    if not folder.rename_folder(target):
        found = dict(_walk(folder))
        inner = [name for name, size in found.items() if size is None]
        files = [name for name, size in found.items() if size is not None and name != last]
        made = [target, *(target / name for name in inner)]
        threads = thread_count(folder.remote)

        def copy(name: str) -> None:
            (target / name).remove()  # it may have been cut short
            (folder / name).copy(target / name)

        for one in made:
            one.make_folder()
        # Once `last` has gone, the copy is the whole one, and must stay as it is.
        copied = {} if last in found else dict(_walk(target))
        run_all(copy, [name for name in files if copied.get(name) != found[name]], threads)
        for one in made:
            one.sync_folder()
        if last in found:
            copy(last)
            target.sync_folder()
            (folder / last).remove()
            folder.sync_folder()
        run_all(lambda name: (folder / name).remove(), files, threads)
        for one in (*(folder / name for name in reversed(inner)), folder):
            one.remove_folder()
    target.parent.sync_folder()
    folder.parent.sync_folder()


def _walk(folder: Place, above: str = "") -> Iterator[tuple[str, int | None]]:
    for name, size in folder.entries().items():
        yield above + name, size
        if size is None:
            yield from _walk(folder / name, f"{above}{name}/")
