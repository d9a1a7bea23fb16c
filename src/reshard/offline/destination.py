"""The one place that decides what a writer may replace, and what goes with it.

Afterwards every usual reader of the path gets the new content, or an error. So old files that
would hide it or mix with it are removed under `force`, or the call refuses. Nothing else goes.
Each decision is made before the work, and again just before it takes effect.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate

from reshard.core import lazy
from reshard.core.errors import StorageError, UnsupportedError, listing, printable
from reshard.core.lazy import LazyTensor
from reshard.formats import commit_order, frameworks
from reshard.formats.dcp import commit
from reshard.formats.dcp.commit import Listing
from reshard.formats.dcp.contents import METADATA
from reshard.formats.hugging_face import files, layouts
from reshard.formats.hugging_face.writer import Folder
from reshard.naming import stored_models
from reshard.offline import series
from reshard.offline.opening import Opened
from reshard.offline.runs import STEP
from reshard.storage import access, drafts, folders
from reshard.storage.drafts import FileSet
from reshard.storage.globs import expand
from reshard.storage.places import Place, Write
from reshard.storage.threads import T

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
            "save writes a folder, which nothing that reads safetensors could open.",
            "For one file, call reshard.convert(state, path). Otherwise name a folder.",
            place,
        )
    return commit.Attempt(place, guard=require_only_dcp).begin()


def require_only_dcp(place: Place, found: Listing) -> None:
    """A save replaces DCP, and no other checkpoint."""
    _require_no_frameworks(place, found, "dcp")
    if old := files.weights(place, _top(found)):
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
        held = [place.name] if kind == "file" or is_link else _held(found)
        if harm := self._harm(source, self._at_stake(found, new) if held else [], found):
            remedy = "Write somewhere else; a source is never changed."
            raise StorageError(f"{harm}.", remedy, place)
        _require_kind(place, kind, wanted, self.format)
        _require_no_frameworks(place, found, self.format, new)
        if held and not self.force and not _is_being_written(found):
            raise _exists(place)

    def _at_stake(self, found: Listing, new: Folder | None) -> list[Place]:
        """What the write may change. Of the folders inside, an export touches only parts."""
        if new is None:
            return [self.place]
        in_parts, _ = _old_parts(self.place, new)
        old = [*files.weights(self.place, _top(found)), *in_parts, *commit.own(found)]
        return [self.place / name for name in old]

    def _harm(self, source: Opened, at_stake: list[Place], found: Listing) -> str | None:
        given, here = source.place, _spellings(self.place)
        origins = [] if given is None else [given] if given.kind() else expand(given)
        leftovers = [self.place / name for name in found if drafts.is_leftover(name)]
        sources, changed = _spellings(*origins), _spellings(*at_stake, *leftovers)
        if sources & here or _lies_in(sources, changed):
            return "this is the source, or holds it"
        # The index shows every safetensors file that the source uses, but no file of mere values.
        unknown = [one for one in at_stake if not files.is_safetensors(one.name)]
        if _lies_in(_spellings(*unknown), sources):
            return "this exists inside the source, and may be part of it"
        by_content = source.index.format not in _LISTING_THEIR_FILES
        if by_content and self.format in FILES and sources & _spellings(self.place.parent):
            return "a new file in the source's folder would change how that folder is read"
        for file in set(_files(source.index.tree)) if changed else ():
            if _lies_in(_spellings(file), changed):
                return f"the source's tensors are read from {file}"
        return None

    def _require_allowed(self, place: Place, found: Listing, new: Folder | None = None) -> None:
        """Whatever has appeared since `check`."""
        _require_no_frameworks(place, found, self.format, new)
        has_weights = files.weights(place, _top(found)) and not _is_being_written(found)
        if not self.force and (has_weights or commit.has_metadata(found)):
            raise _exists(place)

    def file(self, check: drafts.Check | None = None) -> AbstractContextManager[Write]:
        """torch.save writes through a link, and safetensors replaces it."""
        place = self.place.behind_links() if self.format == "torch" else self.place
        return drafts.whole_file(place, self.force, check=check)

    def begin_dcp(self) -> commit.Attempt:
        old = files.weights(self.place, self.place.entries())
        like = access.narrowest((self.place / name).access() for name in old)
        return commit.Attempt(self.place.granting(like), guard=self._require_allowed).begin()

    def finish_dcp(self) -> None:
        """The config and the tokenizer stay, since no reader takes them for a checkpoint."""
        for name in files.weights(self.place, self.place.entries()):
            (self.place / name).remove()
            self.place.sync_folder()
        drafts.clear(self.place)

    def begin_export(self, new: Folder) -> FileSet:
        place, found = self.place, commit.scan(self.place)
        old = self._replaced(new, found)
        like = access.narrowest((place / name).access() for name in (*old, *commit.own(found)))
        is_taken = bool(old or drafts.is_unfinished(found) or folders.sizes(place, new.names))
        return FileSet.begin(place, is_taken, like)

    def _replaced(self, new: Folder, found: Listing, mine: Collection[str] = ()) -> list[str]:
        """The old weights, after the file without which no reader takes the parts."""
        self._require_allowed(self.place, found, new)
        lists = [name for name in (files.PIPELINE, files.MODULES) if files.has_only_parts(found)]
        in_parts = [name for name in _old_parts(self.place.afresh(), new)[0] if name not in mine]
        old = [
            *filter(found.__contains__, lists),
            *files.weights(self.place, _top(found)),
            *in_parts,
        ]
        if old and not (self.force or _is_being_written(found)):
            raise _exists(self.place)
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
            raise _exists(place)
        names = [name for name in new.names if name not in same]
        # A lone file that leaves all else as it is takes its namesake's place in one step.
        spared = names if len(names) == 1 and not stale else []
        draft.publish(names, [name for name in (*old, *stale) if name not in spared], may_replace)
        for inner in sorted({name.rpartition("/")[0] for name in (*old, *stale)} - {""})[::-1]:
            (place / inner).remove_folder()

    def remove_dcp(self) -> None:
        """After an export, which until then it hides from `reshard.open`."""
        found = commit.scan(self.place)
        if commit.has_metadata(found) or commit.is_claimed(found) or commit.has_stock_files(found):
            commit.Attempt(self.place).begin()  # under a claim, readers pass over what is left
            commit.remove_files(self.place, commit.scan(self.place))


def require_apart(source: Place, place: Place) -> None:
    ours, theirs = _spellings(place), _spellings(source)
    if _lies_in(ours, theirs) or _lies_in(theirs, ours):
        remedy = "Copy somewhere else; a source is never changed."
        raise StorageError("this is the source, lies inside it, or holds it.", remedy, place)


def require_one_run(place: Place, steps: list[str], force: bool) -> None:
    """A copy of a run adds `steps` to the folder, and never removes one."""
    there = series.steps_among(place.entries()) if place.kind() == "folder" else []
    newest = max((series.position(name).order for name in steps), default=())
    if later := [name for name in there if series.position(name).order > newest]:
        raise StorageError(
            f"it holds {listing(later)}, from which a job would resume in place of the copy.",
            "Name another folder, or move those away first.",
            place,
        )
    if there and not force and set(there).isdisjoint(steps):
        raise StorageError(
            "it holds steps, and none that the source has, so it may be another run.",
            "Name another folder, or pass force=True (--force) to add to it.",
            place,
        )


@dataclass(frozen=True)
class CopiedFile:
    """Where `cp` writes a file."""

    place: Place
    force: bool

    def check(self, source: Place, is_equal: Callable[[Place], bool]) -> bool:
        """Raise unless it may be written. Returns whether it is there already."""
        _require_kind(self.place, kind := self.place.kind(), "file", "this copy")
        require_apart(source, self.place)
        is_there = bool(kind) and is_equal(self.place)
        if (kind or self.place.is_link()) and not (is_there or self.force):
            raise _exists(self.place)
        return is_there

    def file(self, check: drafts.Check) -> AbstractContextManager[Write]:
        kind = "safetensors" if files.is_safetensors(self.place.name) else "torch"
        return Destination(self.place, kind, self.force).file(check)


@dataclass(frozen=True)
class CopiedFolder:
    """Where `cp` writes one checkpoint's files, or those that lie `beside_steps` in a run."""

    place: Place
    #: The source of each.
    files: Mapping[str, Place]
    force: bool
    beside_steps: bool

    def check(self, equal: Callable[[list[str]], list[str]]) -> set[str]:
        """Raise unless it may be written. Returns the files that are there already, and stay.

        If any file has to go, none stays, so that the draft is whole before the first one goes.
        """
        _require_kind(self.place, kind := self.place.kind(), "folder", "this copy")
        if kind is None:
            return set()
        found = self._found()
        old, namesakes = self._displaced(found), [name for name in self.files if name in found]
        if clash := [name for name in namesakes if found[name] is None]:
            _require_kind(self.place / clash[0], "folder", "file", "this copy")
        tops = {name.partition("/")[0] for name in self.files}
        is_ours = self.beside_steps or drafts.is_unfinished(found) or tops.issuperset(_held(found))
        if not self.force and (old or not (is_ours or len(namesakes) == len(self.files))):
            raise _exists(self.place)
        kept = [] if old else equal(namesakes)
        if not old and len(kept) == len(namesakes):
            return set(kept)
        if not self.force:
            raise _exists(self.place / next(name for name in namesakes if name not in kept))
        going = [*old, *namesakes]
        _require_no_links(self.place, folders.leading_to(going))
        paths = {os.path.join(os.path.realpath(self.place.path), name) for name in going}
        if not self.place.remote and paths & _spellings(*self.files.values()):
            remedy = "Copy somewhere else; a source is never changed."
            raise StorageError("the source has links to the files here.", remedy, self.place)
        return set()

    def _found(self) -> Listing:
        """What is at the top, in DCP's folders, and in those that the copy has too."""
        place = self.place.afresh()
        found = commit.scan(place)
        for inner in sorted(folders.leading_to(self.files)):
            if found.get(inner) is not None:
                _require_kind(place / inner, "file", "folder", "this copy")
            if inner in found:
                found |= {f"{inner}/{n}": size for n, size in (place / inner).entries().items()}
        return found

    def _displaced(self, found: Listing) -> list[str]:
        """The old files that would hide the copy or mix with it. Raises if one is not known."""
        place, inners = self.place.afresh(), {"", *folders.leading_to(self.files)}
        old: list[str] = []
        for inner in sorted(inners & {"", *found}):
            folder, start = (place / inner, f"{inner}/") if inner else (place, "")
            there, new = _below(found, start), _below(self.files, start)
            names = commit.removable(folder, there)
            if any(map(files.WEIGHT_FILE.fullmatch, new)) or not self.beside_steps:
                names += files.weights(folder, _top(there))
                names += files.displaced([name for name in there if there[name] is not None], new)
                names += [files.ADAPTER_CONFIG] * (files.ADAPTER_CONFIG in there)
            old += [start + name for name in names if start + name not in self.files]

        # Another step's files are no part of this one, and neither are a run's loose files.
        positions = {series.position(name) for name in self.files} | {series.Position()}
        positions -= {series.Position()} if self.beside_steps else set()

        def is_in_the_way(name: str) -> bool:
            if name.rpartition("/")[0] not in inners:  # such as a framework's folder of DCP
                return (
                    name.endswith(f"/{METADATA}")
                    and series.position(posixpath.dirname(name)) in positions
                )
            if found[name] is None:
                return bool(STEP.fullmatch(name)) and not self.beside_steps
            is_data = commit_order.is_data(name) and series.position(name) in positions
            return is_data or bool(commit_order.commits(name))

        others = found.keys() - self.files.keys() - set(old) - inners
        if strays := sorted(filter(is_in_the_way, others)):
            raise StorageError(
                f"it holds {listing(strays)}, which could be read with the copy or in its place.",
                "Name another folder, or delete that checkpoint first.",
                self.place,
            )
        return list(dict.fromkeys(old))

    def _going(self, names: Collection[str]) -> list[str]:
        """In the order of removal: what commits goes first, and what readers prefer last."""
        if self.place.kind() is None:
            return []
        found = self._found()
        going = {*self._displaced(found), *(name for name in names if name in found)}
        first = [commit.RECEIPT, METADATA, *files.weights(self.place.afresh(), _top(found))]
        in_turn = dict.fromkeys([*first, *commit_order.ordered(going)[::-1]])
        return [name for name in in_turn if name in going]

    def begin(self, names: Collection[str]) -> FileSet:
        going = self._going(names)
        like = access.narrowest((self.place / name).access() for name in going)
        return FileSet.begin(self.place, bool(going) and self.force, like, resumes=True)

    def replaced(self, names: Collection[str], draft: FileSet) -> list[str]:
        """The files to remove, with whatever has appeared since `check`."""
        going = self._going(() if draft.where == "nowhere" else names)
        if going and not self.force:
            raise _exists(self.place)
        return going


def _below(found: Mapping[str, T], start: str) -> dict[str, T]:
    return {name.removeprefix(start): v for name, v in found.items() if name.startswith(start)}


def _require_kind(place: Place, kind: str | None, wanted: str, what: str) -> None:
    if kind is None and wanted == "folder" and place.is_link():
        remedy = "Create the folder that it names, or remove the link."
        raise StorageError("this is a link that leads nowhere.", remedy, place)
    if kind not in (None, wanted):
        other = ", or choose another format with to= (--to)" * (what in FILES)
        cause = f"this is a {kind}, and {what} is written as a {wanted}."
        raise StorageError(cause, f"Name a {wanted}{other}.", place)
    if kind == "file" and not place.remote and not os.path.isfile(place.path):
        raise StorageError("this is a device or a pipe.", "Name an ordinary file.", place)


def _require_no_links(place: Place, inners: Iterable[str]) -> None:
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
    _require_no_links(place, inners - {""})
    return weights, sides


def _exists(place: Place) -> StorageError:
    return StorageError("it already exists.", "Pass force=True (--force) to replace it.", place)


def _top(found: Listing) -> Listing:
    return {name: size for name, size in found.items() if "/" not in name}


def _held(found: Listing) -> list[str]:
    """A folder's entries, apart from what an unfinished write left that never counted."""
    is_unfinished = commit.is_claimed(found) and not commit.has_metadata(found)
    names = commit.others(found) if is_unfinished else _top(found)
    return [name for name in names if name != _LOST_AND_FOUND and not drafts.is_leftover(name)]


def _is_being_written(found: Listing) -> bool:
    """Whether all that the folder has of a checkpoint is some of an unfinished export's files."""
    is_whole = files.has_whole_set(found) or commit.has_metadata(found)
    return drafts.is_unfinished(found) and not is_whole


def _require_no_frameworks(
    place: Place, found: Listing, to: str, new: Folder | None = None
) -> None:
    """Those readers are asked first, and their files are not ours to remove."""
    if not (others := commit.others(found)):
        return
    entries = {name: size for name, size in _top(found).items() if name in others or size}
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


def _spellings(*places: Place) -> set[str]:
    """Each path as it was given, and with its links resolved."""
    found = {str(place).rstrip("/") for place in places if place.remote}
    for place in (place for place in places if not place.remote):
        named = os.path.join(os.path.realpath(place.parent.path), place.name)
        found |= {os.path.realpath(place.path), os.path.normpath(named)}
    return found


def _lies_in(paths: set[str], folders: set[str]) -> bool:
    """Whether one of `paths` is one of `folders`, or is below it."""
    starts = tuple(f"{folder.rstrip('/')}/" for folder in folders)
    return any(f"{path}/".startswith(starts) for path in paths)


def _files(root: object) -> Iterator[Place]:
    for _, leaf in stored_models.contents(root):
        found = lazy.pieces_of(leaf) if isinstance(leaf, LazyTensor) else ()
        for block in lazy.stored_blocks(found):
            if isinstance(file := getattr(block, "source", None), Place):
                yield file
