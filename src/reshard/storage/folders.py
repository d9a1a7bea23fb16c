"""Listing a folder in depth, and moving it, also where the storage cannot rename one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from reshard.core.errors import DamageError, StorageError, UnsupportedError
from reshard.storage.access import Access, narrowest
from reshard.storage.places import Place, tidy
from reshard.storage.threads import run_all, thread_count


def move(
    folder: Place, target: Place, last: str, wanted: Callable[[], bool] = lambda: True
) -> None:
    """At every moment one of the two has all the files, and a second call finishes the job.

    `last` is the file that makes the folder count. It is copied last, and removed first. A move by
    copying asks `wanted` before it does either, since another process may have finished it.
    """
    target.parent.make_folder()
    if not folder.rename_folder(target):
        _move_by_copying(folder, target, last, wanted)
    target.parent.sync_folder()
    folder.parent.sync_folder()


def _move_by_copying(folder: Place, target: Place, last: str, wanted: Callable[[], bool]) -> None:
    if folder.is_link():
        cause = "this is a link, and the storage cannot move one."
        raise UnsupportedError(cause, "Move it or remove it by hand.", folder)
    links: list[str] = []
    found, copied = dict(_walk(folder, links)), dict(_walk(target, []))
    inner = [name for name, size in found.items() if size is None]
    files = [name for name, size in found.items() if size is not None and name != last]
    made, threads = [target, *(target / name for name in inner)], thread_count(folder.remote)

    def copy(name: str) -> None:
        if copied.get(name) != found[name]:
            if name in copied:  # it was cut short
                (target / name).remove()
            (folder / name).copy(target / name)

    for one in made:
        one.make_folder()
    run_all(copy, files, threads)
    for one in made:
        one.sync_folder()
    if last in found and wanted():
        copy(last)
        target.sync_folder()
    if not wanted():
        return
    if last in found:
        (folder / last).remove()
        folder.sync_folder()
    for name in links:
        move(folder / name, target / name, last)
    run_all(lambda name: (folder / name).remove(), files, threads)
    for one in (*(folder / name for name in reversed(inner)), folder):
        one.remove_folder()


def sizes(folder: Place, names: Collection[str]) -> dict[str, int]:
    """The size now of each of these files that is there. A name may lead through folders."""
    found: dict[str, int | None] = {}
    for inner in {name.rpartition("/")[0] for name in names}:
        listed = (folder / inner if inner else folder).entries()
        found |= {f"{inner}/{name}".lstrip("/"): size for name, size in listed.items()}
    return {name: size for name in names if (size := found.get(name)) is not None}


def files(folder: Place, wanted: Callable[[str], bool] = lambda _: True) -> dict[str, int]:
    """The size of each file below a folder, as a reader finds them: through its links.

    `wanted` is asked about the path of each file and folder.
    """

    listings = folder.listings()

    def below(inner: Place, above: str, around: tuple[str, ...]) -> Iterator[tuple[str, int]]:
        real, key = inner.behind_links().path, above.removesuffix("/")
        entries = listings[key] if key in listings else inner.entries()
        if real in around:
            raise StorageError(
                "this symbolic link points to one of its own parent folders.",
                "Remove the link.",
                inner,
            )
        for name in tidy(dict.fromkeys(inner.links())):
            if name not in entries and wanted(above + name):
                remedy = (
                    "Restore its target, for example by downloading it again, or remove the link."
                )
                raise DamageError("this link leads nowhere.", remedy, inner / name)
        for name, size in entries.items():
            if wanted(path := above + name):
                if size is None:
                    yield from below(inner / name, f"{path}/", (*around, real))
                else:
                    yield path, size

    return dict(below(folder, "", ()))


def access_like(folder: Place, names: Iterable[str]) -> Access | None:
    """For the files that will replace these: open to nobody whom one of them shuts out."""
    return narrowest((folder / name).access() for name in names)


def remove_empty(folder: Place, names: Collection[str]) -> None:
    """Remove the folders inside that the removal of these files has left empty."""
    for inner in sorted(leading_to(names), reverse=True):
        (folder / inner).remove_folder()


def leading_to(names: Collection[str]) -> set[str]:
    """The folders that these paths lead through."""
    return {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}


def _walk(folder: Place, links: list[str], above: str = "") -> Iterator[tuple[str, int | None]]:
    """What lies behind a link is not the folder's. Links are added to `links` instead."""
    own = folder.links()
    links += [above + name for name in own]
    for name, size in folder.entries().items():
        if name not in own:
            yield above + name, size
            if size is None:
                yield from _walk(folder / name, links, f"{above}{name}/")
