"""`drop`: taking entries out of a checkpoint, in place."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, UnsupportedError, listing
from reshard.core.index import Index
from reshard.core.progress import phase
from reshard.core.team import as_reshard_error
from reshard.formats import dcp, torch_save
from reshard.formats.dcp import commit
from reshard.formats.dcp import dropping as dcp_dropping
from reshard.formats.dcp.contents import DATA_SUFFIX
from reshard.formats.torch_save import dropping as torch_save_dropping
from reshard.naming import optimizers
from reshard.offline import opening
from reshard.offline.opening import Despite
from reshard.storage.locating import locate
from reshard.storage.places import Place

_Keys = tuple[str, ...]
_CONVERT = "Write a copy without it: reshard convert SRC DST --drop NAME."


def drop(
    path: object,
    *entries: str,
    despite: Despite = None,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Removes entries from a checkpoint in place, atomically, and returns the number of bytes
    freed.

    It refuses if an entry that stays is damaged.

    Args:
        path: A DCP folder or a `torch.save` file, as a path or URL.
        *entries: Top-level keys such as `"optimizer"`, or dotted paths such as `"state.ema"`.
        despite: Suspected problems that you know to be false alarms, as in `["mixed-saves"]`. The
            error gives the name to pass. Proven damage cannot be overridden.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
    """
    place = locate(path, storage_options)
    if not entries or not all(isinstance(entry, str) for entry in entries):
        raise UnsupportedError(
            f"drop takes the names of entries, not {entries!r:.80}.",
            'Call it as drop(path, "optimizer").',
            place,
        )
    if place.kind() == "file":
        place = dcp.folder_of(place) or place
    opened = opening.read(place, None).passing(despite)
    index, kind = opened.index, place.kind()
    remove: Callable[..., None]
    if kind == "folder" and index.format == "dcp" and commit.is_committed(place):
        remove = dcp_dropping.drop
    elif kind == "file" and torch_save.is_torch_save(place):
        remove = torch_save_dropping.drop
    else:
        raise UnsupportedError(
            f"this {index.format} checkpoint cannot be changed in one atomic step. drop takes a "
            "DCP folder with one .metadata, or the path of a torch.save file.",
            _CONVERT,
            place,
        )
    index = opened.admitted
    paths = {keys for entry in entries for keys in _paths(index, entry)}
    if all((str(key),) in paths for key, _ in tree.children(index.tree)):
        raise MismatchError(
            f"nothing would be left without {listing(entries)}.",
            "To be rid of the whole checkpoint, delete it.",
            place,
        )
    opened.require(list(_staying(index.tree, paths)))
    with phase(f"drop from {place}") as meter, as_reshard_error():
        before = _room_taken(place.afresh())
        remove(place.afresh(), paths, meter)
        return max(before - _room_taken(place.afresh()), 0)


def _room_taken(place: Place) -> int:
    """The bytes that only this checkpoint holds. A file that has another name outlives it."""
    if place.kind() == "file":
        return place.size() * _is_only_name(place)
    found = commit.scan(place)
    files = {*commit.own(found), *(name for name in found if name.endswith(DATA_SUFFIX))}
    return sum(found[name] or 0 for name in files if _is_only_name(place / name))


def _is_only_name(file: Place) -> bool:
    return file.remote or (not os.path.islink(file.path) and os.stat(file.path).st_nlink == 1)


def _staying(node: object, paths: set[_Keys], above: _Keys = ()) -> Iterator[Any]:
    for key, child in tree.children(node):
        if (keys := (*above, str(key))) not in paths:
            yield from _staying(child, paths, keys) if tree.is_container(child) else [child]


def _paths(index: Index, entry: str) -> list[_Keys]:
    """What a name stands for. A top-level key wins, then a nested one, then a run of flat keys."""
    exact = list(_matches(index.tree, entry, (), prefix=False))
    exact = [keys for keys in exact if len(keys) == 1] or exact
    if len(exact) > 1:
        raise MismatchError(
            f'"{entry}" could mean any of {listing(map(list, exact))}.',
            "Their dotted paths are the same, so you can only drop an entry that holds them.",
            index.where,
        )
    if found := exact or list(_matches(index.tree, entry, (), prefix=True)):
        return found
    held = listing(f'"{key}"' for key, _ in tree.children(index.tree))
    paths = (_droppable(index.tree, path) for path in optimizers.find(index.tree))
    found_at = listing(dict.fromkeys(f'"{tree.dotted(path)}"' for path in paths if path))
    raise MismatchError(
        f'there is no entry "{entry}" to drop. It has {held or "none"}.',
        "Name one of those, or a dotted path to a key inside one."
        + (f" Optimizer state is at {found_at}." if found_at else ""),
        index.where,
    )


def _droppable(root: object, path: tree.Path) -> tree.Path:
    """Lightning keeps its optimizers in a list, which goes only as a whole."""
    while path and not isinstance(tree.get(root, path[:-1]), dict):
        path = path[:-1]
    return path


def _matches(node: object, rest: str, above: _Keys, prefix: bool) -> Iterator[_Keys]:
    """A path may lead through a list but not end in one, which would renumber the rest."""
    for key, child in tree.children(node):
        name = str(key)
        if isinstance(node, dict) and (name.startswith(f"{rest}.") if prefix else name == rest):
            yield (*above, name)
        elif rest.startswith(f"{name}."):
            yield from _matches(child, rest[len(name) + 1 :], (*above, name), prefix)
