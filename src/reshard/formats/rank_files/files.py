"""Finding the `torch.save` files of a folder, and reading what each says about itself."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reshard.core import dtypes, tree
from reshard.core.errors import ReshardError, damaged
from reshard.core.lazy import LazyTensor
from reshard.formats import torch_save
from reshard.formats.rank_files import numbering, shards
from reshard.formats.rank_files.shards import Share
from reshard.naming import optimizers
from reshard.storage.places import Entries, Place
from reshard.storage.threads import run_requests

# A subfolder with one of these is a checkpoint of another format, or an export.
_OTHER_FORMAT = re.compile(r".*\.metadata|metadata\.pkl|(adapter_)?config\.json|.*\.index\.json")
# Drafts, and DCP's data files, which start as a torch.save file does.
_NEVER = (".tmp", ".lock", "~", ".distcp")


@dataclass(frozen=True, eq=False)
class RankFile:
    name: str  # within the folder
    tree: Any  # with a `Share` for each sharded tensor
    weights: dict[tree.Path, LazyTensor | Share]
    shares: list[Share]
    fingerprint: int = 0
    error: ReshardError | None = None  # why the file could not be read

    @property
    def rank(self) -> int | None:
        return next((share.rank for share in self.shares if share.rank is not None), None)

    @property
    def world(self) -> int:
        return max((share.world for share in self.shares), default=0)


def describe(name: str, content: object, where: object, fingerprint: int = 0) -> RankFile:
    root = shards.interpret(content, where)
    return RankFile(name, root, dict(_weights(root)), list(shards.locals_in(root)), fingerprint)


def is_value(leaf: object) -> bool:
    """Whether a leaf could be a weight or a moment, unlike a counter or a generator's state."""
    plain = isinstance(leaf, LazyTensor) and leaf.ndim > 0 and dtypes.is_float(leaf.dtype)
    return plain or isinstance(leaf, Share)


def _weights(node: object, path: tree.Path = ()) -> Iterator[tuple[tree.Path, Any]]:
    if is_value(node):
        yield path, node
    elif not optimizers.is_optimizer(node):
        for key, child in tree.children(node):
            yield from _weights(child, (*path, key))


def in_folder(folder: Place, entries: Entries) -> dict[str, Place]:
    return {
        name: folder / name
        for name, size in entries.items()
        if size is not None and _is_candidate(name)
    }


def in_subfolders(folder: Place, entries: Entries) -> dict[str, Place]:
    names = [name for name, size in entries.items() if size is None and _is_candidate(name)]
    listed = run_requests(lambda name: (folder / name).entries(), names, folder.remote)
    return {
        f"{name}/{inner}": place
        for name, found in zip(names, listed)
        if not any(map(_OTHER_FORMAT.fullmatch, found))
        for inner, place in in_folder(folder / name, found).items()
    }


def expanded(places: Sequence[Place]) -> list[Place]:
    """`places`, with each folder's files in its place."""

    def inside(place: Place) -> Iterable[Place]:
        return in_folder(place, place.entries()).values() if place.kind() == "folder" else [place]

    return [file for found in run_requests(inside, places, places[0].remote) for file in found]


def _is_candidate(name: str) -> bool:
    return not name.startswith(".") and not name.endswith(_NEVER) and "\\" not in name


def read_all(places: Mapping[str, Place]) -> dict[str, RankFile]:
    """The `torch.save` files among `places`, and the unreadable ones that are named like them."""
    names = _without_aliases(places)

    def read(name: str) -> RankFile | None:
        try:
            if not torch_save.is_torch_save(places[name]):
                return None
            index = torch_save.read_index(places[name])
            return describe(name, index.tree, places[name], index.fingerprint)
        except ReshardError as error:
            return RankFile(name, None, {}, [], error=error)

    remote = any(place.remote for place in places.values())
    found = {file.name: file for file in run_requests(read, names, remote) if file}
    patterns = set(map(numbering.pattern, found))
    for name in names:
        if name not in found and numbering.pattern(name) in patterns:
            error = damaged(
                places[name], "this is not a torch.save file, though the other ranks' files are"
            )
            found[name] = RankFile(name, None, {}, [], error=error)
    return found


def _without_aliases(places: Mapping[str, Place]) -> list[str]:
    """Leave out links such as Composer's `latest-rank0.pt`, whose targets are there too."""
    real = {name: os.path.realpath(p.path) for name, p in places.items() if not p.remote}
    links = {name for name in real if os.path.islink(places[name].path)}
    targets = {path for name, path in real.items() if name not in links}
    return [name for name in places if name not in links or real[name] not in targets]
