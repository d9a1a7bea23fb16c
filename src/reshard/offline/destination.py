"""What `save` and `convert` may replace, and what goes with it.

Afterwards every usual reader of the path gets the new content, or an error. So old files that
would hide it or mix with it are removed under `force`, or the call refuses. Nothing else goes.
Each decision is made before the work, and again just before it takes effect.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate

from reshard.core import lazy
from reshard.core.errors import StorageError, UnsupportedError, listing, printable
from reshard.core.lazy import LazyTensor
from reshard.formats import frameworks
from reshard.formats.dcp import commit
from reshard.formats.hugging_face import files, layouts
from reshard.formats.hugging_face.writer import Folder
from reshard.naming import stored_models
from reshard.offline.opening import Opened
from reshard.storage import drafts, file_sets, folders
from reshard.storage.file_sets import FileSet
from reshard.storage.globs import expand
from reshard.storage.places import Entries, Place, Write

FOLDERS, FILES = ("dcp", "hf"), ("torch", "safetensors")
_SUFFIXES = dict.fromkeys(("pt", "pth", "bin", "ckpt", "tar"), "torch")
_SUFFIXES |= {"safetensors": "safetensors", "dcp": "dcp"}
# These folders say which files are theirs. Any other is read by what it contains, so that a new
# file in it could pass for the checkpoint.
_LISTING_THEIR_FILES = ("dcp", "deepspeed", "megatron", "torchsnapshot", "bytecheckpoint")
# An empty volume has it.
_LOST_AND_FOUND = "lost+found"


def format_of(place: Place, to: str | None) -> str:
    suffix = os.path.splitext(place.name)[1][1:].lower()
    if to is None and (suffix in _SUFFIXES or not suffix.isalpha()):  # "llama-3.1" has none
        return _SUFFIXES.get(suffix, "dcp")
    if to not in (*FOLDERS, *FILES):
        fault = f"{to!r} is not a format" if to else f"the suffix .{printable(suffix)} is unknown"
        raise UnsupportedError(
            f"{fault}.", f"Pass to= (--to) with one of {listing([*FOLDERS, *FILES])}.", place
        )
    return to


def begin_save(place: Place) -> commit.Attempt:
    if place.name.endswith(".safetensors") and place.kind() is None:
        raise UnsupportedError(
            "the path ends in .safetensors, but save writes a folder, which no safetensors reader "
            "can open.",
            "For one file, call reshard.convert(state, path). Otherwise name a folder.",
            place,
        )
    return commit.Attempt(place, guard=require_only_dcp).begin()


def require_only_dcp(place: Place, found: Entries) -> None:
    """A save replaces DCP, and no other checkpoint."""
    _require_no_frameworks(place, found, "dcp")
    if old := files.weights(place, at_top(found)):
        raise StorageError(
            f"it holds {listing(old)}, which from_pretrained would still load after this save.",
            "Save to another folder, or delete those weights first. To replace them with the new "
            'ones, call reshard.convert(state, folder, to="hf", force=True).',
            place,
        )


@dataclass(frozen=True)
class Destination:
    """Where `convert` writes. Only the first rank calls these methods."""

    place: Place
    format: str
    force: bool

    def check(self, source: Opened, new: Folder | None = None) -> None:
        """Raise unless it may be written. `new` is what an export is to hold."""
        place, wanted = self.place, "folder" if self.format in FOLDERS else "file"
        kind = place.kind()
        found = commit.scan(place) if kind == "folder" else {}
        is_link = self.format == "safetensors" and place.is_link()
        held = [place.name] if kind == "file" or is_link else held_in(found)
        if harm := self._harm(source, self._at_stake(found, new) if held else [], found):
            remedy = "Write somewhere else; a source is never changed."
            raise StorageError(f"{harm}.", remedy, place)
        require_kind(place, kind, wanted, self.format)
        _require_no_frameworks(place, found, self.format, new)
        if held and not self.force and not _is_being_written(found):
            raise already_exists(place)

    def _at_stake(self, found: Entries, new: Folder | None) -> list[Place]:
        """What the write may change. Of the folders inside, an export touches only parts."""
        if new is None:
            return [self.place]
        in_parts, _ = _old_parts(self.place, new)
        old = [*files.weights(self.place, at_top(found)), *in_parts, *commit.own(found)]
        return [self.place / name for name in old]

    def _harm(self, source: Opened, at_stake: list[Place], found: Entries) -> str | None:
        given, here = source.place, real_paths(self.place)
        origins = [] if given is None else expand(given)
        leftovers = [self.place / name for name in found if file_sets.is_leftover(name)]
        sources, changed = real_paths(*origins), real_paths(*at_stake, *leftovers)
        if sources & here or lies_in(sources, changed):
            return "the destination is the source, or holds it"
        # The index shows every safetensors file that the source uses, but no file of mere values.
        unknown = [one for one in at_stake if not files.is_safetensors(one.name)]
        if lies_in(real_paths(*unknown), sources):
            return "the destination exists inside the source, and may be part of it"
        by_content = source.index.format not in _LISTING_THEIR_FILES
        if by_content and self.format in FILES and sources & real_paths(self.place.parent):
            return "a new file in the source's folder would change how that folder is read"
        for file in set(_files(source.index.tree)) if changed else ():
            if lies_in(real_paths(file), changed):
                return f"the source's tensors are read from {file}"
        return None

    def _require_allowed(self, place: Place, found: Entries, new: Folder | None = None) -> None:
        """Whatever has appeared since `check`."""
        _require_no_frameworks(place, found, self.format, new)
        has_weights = files.weights(place, at_top(found)) and not _is_being_written(found)
        if not self.force and (has_weights or commit.has_metadata(found)):
            raise already_exists(place)

    def file(self, check: drafts.Check | None = None) -> AbstractContextManager[Write]:
        """torch.save writes through a link, and safetensors replaces it."""
        place = self.place.behind_links() if self.format == "torch" else self.place
        return drafts.whole_file(place, self.force, check=check)

    def begin_dcp(self) -> commit.Attempt:
        old = files.weights(self.place, self.place.entries())
        like = folders.access_like(self.place, old)
        return commit.Attempt(self.place.granting(like), guard=self._require_allowed).begin()

    def finish_dcp(self) -> None:
        """The config and the tokenizer stay, since no reader takes them for a checkpoint."""
        for name in files.weights(self.place, self.place.entries()):
            (self.place / name).remove()
            self.place.sync_folder()
        file_sets.clear(self.place)

    def begin_export(self, new: Folder) -> FileSet:
        place, found = self.place, commit.scan(self.place)
        old = self._replaced(new, found)
        like = folders.access_like(place, (*old, *commit.own(found)))
        is_taken = bool(old or file_sets.is_unfinished(found) or folders.sizes(place, new.names))
        return FileSet.begin(place, is_taken, like)

    def _replaced(self, new: Folder, found: Entries, mine: Collection[str] = ()) -> list[str]:
        """The old weights, after the file without which no reader takes the parts."""
        self._require_allowed(self.place, found, new)
        lists = [name for name in (files.PIPELINE, files.MODULES) if files.has_only_parts(found)]
        in_parts = [name for name in _old_parts(self.place.afresh(), new)[0] if name not in mine]
        old = [
            *filter(found.__contains__, lists),
            *files.weights(self.place, at_top(found)),
            *in_parts,
        ]
        if old and not (self.force or _is_being_written(found)):
            raise already_exists(self.place)
        if new.is_adapter and (base := [name for name in old if not files.is_adapters(name)]):
            raise StorageError(
                f"it holds a whole model ({listing(base)}), which readers would take in place of "
                "the adapter.",
                "Give the adapter a folder of its own.",
                self.place,
            )
        return old

    def finish_export(self, draft: FileSet, new: Folder) -> None:
        place, mine = self.place.afresh(), new.names if draft.where == "nowhere" else []
        found = commit.scan(place)
        # This export's own claim is no sign of an earlier one's unfinished files.
        found = {n: size for n, size in found.items() if n not in mine and not draft.owns(n)}
        found |= dict.fromkeys(draft.revoked, 0)
        old = self._replaced(new, found, mine)
        sides = files.side_names(place)
        stale = files.displaced(sides, new.side)
        stale += [name for name in _old_parts(place, new)[1] if name not in (*new.names, *old)]
        if not new.is_adapter and files.ADAPTER_CONFIG in sides:
            stale = list(dict.fromkeys([*stale, files.ADAPTER_CONFIG]))
        sizes = folders.sizes(place, new.side)
        same = [n for n in sizes if sizes[n] == len(new.side[n]) and n not in mine]
        same = [n for n in same if n not in old and (place / n).read() == new.side[n]]
        may_replace = self.force or _is_being_written(found)
        if not may_replace and (stale or sizes.keys() - {*same, *mine}):
            raise already_exists(place)
        names = [name for name in new.names if name not in same]
        # A lone file that leaves all else as it is takes its namesake's place in one step.
        spared = names if len(names) == 1 and not stale else []
        draft.publish(names, [name for name in (*old, *stale) if name not in spared], may_replace)
        folders.remove_empty(place, [*old, *stale])

    def remove_dcp(self) -> None:
        """After an export, which until then it hides from `reshard.open`."""
        found = commit.scan(self.place)
        if commit.has_metadata(found) or commit.is_claimed(found) or commit.has_stock_files(found):
            commit.Attempt(self.place).begin()  # under a claim, readers pass over what is left
            commit.remove_files(self.place, commit.scan(self.place))


def require_kind(place: Place, kind: str | None, wanted: str, what: str) -> None:
    if kind is None and wanted == "folder" and place.is_link():
        remedy = "Create the folder that it points to, or remove the link."
        raise StorageError("this is a link that leads nowhere.", remedy, place)
    if kind not in (None, wanted):
        other = ", or choose another format with to= (--to)" * (what in FILES)
        cause = f"this is a {kind}, and {what} is written as a {wanted}."
        raise StorageError(cause, f"Name a {wanted}{other}.", place)
    if kind == "file" and not place.remote and not os.path.isfile(place.path):
        raise StorageError("this is a device or a pipe.", "Name an ordinary file.", place)


def require_no_links(place: Place, inners: Iterable[str]) -> None:
    for path in inners:
        if any((place / inner).is_link() for inner in accumulate(path.split("/"), posixpath.join)):
            raise StorageError(
                f"its part {path} is a link, and replacing it would change another folder.",
                "Remove the link, or write somewhere else.",
                place,
            )


def _old_parts(place: Place, new: Folder) -> tuple[list[str], list[str]]:
    """The weights and the side files of the parts that an export replaces, or has no use for."""
    weights, sides = layouts.old_files(place, new.parts, new.kept)
    inners = {*new.parts, *(name.rpartition("/")[0] for name in (*weights, *sides))}
    require_no_links(place, inners - {""})
    return weights, sides


def already_exists(place: Place) -> StorageError:
    return StorageError("it already exists.", "Pass force=True (--force) to replace it.", place)


def at_top(found: Entries) -> Entries:
    return {name: size for name, size in found.items() if "/" not in name}


def held_in(found: Entries) -> list[str]:
    """A folder's entries, apart from what an unfinished write left that never counted."""
    is_unfinished = commit.is_claimed(found) and not commit.has_metadata(found)
    names = commit.others(found) if is_unfinished else at_top(found)
    return [name for name in names if name != _LOST_AND_FOUND and not file_sets.is_leftover(name)]


def _is_being_written(found: Entries) -> bool:
    """Whether all that the folder has of a checkpoint is some of an unfinished export's files."""
    is_whole = files.has_whole_set(found) or commit.has_metadata(found)
    return file_sets.is_unfinished(found) and not is_whole


def _require_no_frameworks(
    place: Place, found: Entries, to: str, new: Folder | None = None
) -> None:
    """Those readers are asked first, and their files are not ours to remove."""
    if not (others := commit.others(found)):
        return
    entries = {name: size for name, size in at_top(found).items() if name in others or size}
    if files.has_only_parts(entries) and not (new and new.parts):
        raise StorageError(
            "it holds a model in several parts, which would still be read in place of the new one.",
            "Name another folder. To replace some of its parts, export with this folder as "
            "config_from= (--config-from).",
            place,
        )
    if frameworks.would_claim(place, entries, beside_dcp=to == "dcp"):
        raise StorageError(
            "it holds a training framework's checkpoint, which would still be read in place of the "
            "new one.",
            "Name another folder, or delete that checkpoint first.",
            place,
        )


def real_paths(*places: Place) -> set[str]:
    """Each path as it was given, and with its links resolved."""
    found = {str(place).rstrip("/") for place in places if place.remote}
    for place in (place for place in places if not place.remote):
        named = os.path.join(os.path.realpath(place.parent.path), place.name)
        found |= {os.path.realpath(place.path), os.path.normpath(named)}
    return found


def lies_in(paths: set[str], folders: set[str]) -> bool:
    """Whether one of `paths` is one of `folders`, or is below it."""
    starts = tuple(f"{folder.rstrip('/')}/" for folder in folders)
    return any(f"{path}/".startswith(starts) for path in paths)


def _files(root: object) -> Iterator[Place]:
    for _, leaf in stored_models.contents(root):
        found = lazy.pieces_of(leaf) if isinstance(leaf, LazyTensor) else ()
        for block in lazy.stored_blocks(found):
            if isinstance(file := getattr(block, "source", None), Place):
                yield file
