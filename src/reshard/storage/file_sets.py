"""Several files that take their names in a folder together, and the marks left there meanwhile."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from reshard.core.errors import ReshardError, StorageError, UnsupportedError, extended
from reshard.storage import drafts, folders
from reshard.storage.access import Access
from reshard.storage.drafts import Check, discard, keep_if, whole_file
from reshard.storage.places import Place, Write, appeared, cannot_replace

# Inside a folder: a draft of some of its files, the claim of its writer, and what that claim
# becomes once the draft is whole. A copy adds a mark for as long as the folder has only some of its
# files, and a receipt for each large file that it has checked.
_INSIDE = re.compile(r"\.(?P<token>[0-9a-f]{16})\.(?P<kind>draft|claim|whole|partial|checked)")
_BESIDE = re.compile(r"\..+\.[0-9a-f]{16}\.draft", re.DOTALL)
#: "beside" a new folder, which it becomes. "inside" the folder, from where the files are moved up.
#: "nowhere" if the files get their own names at once, which spares an object store a copy.
Where = Literal["beside", "inside", "nowhere"]


def is_leftover(name: str) -> bool:
    return bool(_INSIDE.fullmatch(name))


def is_draft(name: str) -> bool:
    """Whether it is left over from a write into its folder, or to a name in that folder."""
    return is_leftover(name) or bool(_BESIDE.fullmatch(name))


def receipt(token: str) -> str:
    return f".{token}.checked"


def is_unfinished(names: Iterable[str]) -> bool:
    """Whether a folder with these entries may have only some of a `FileSet`'s files."""
    return bool(_tokens(names, "claim", "whole", "partial"))


def is_partial(names: Iterable[str]) -> bool:
    """Whether a copy has begun to change a folder with these entries, and has not finished."""
    return bool(_tokens(names, "partial"))


def whole_drafts(folder: Place, names: Iterable[str]) -> list[Place]:
    return [folder / f".{token}.draft" for token in _tokens(names, "whole")]


def _tokens(names: Iterable[str], *kinds: str) -> list[str]:
    return sorted({m["token"] for m in map(_INSIDE.fullmatch, names) if m and m["kind"] in kinds})


def clear(
    folder: Place, spare: Collection[str] = (), whole_too: bool = True, heir: Place | None = None
) -> None:
    """Revoke the claims on a folder and remove their drafts, apart from the tokens in `spare`.

    A whole draft may be the only copy of its weights, so it goes only once a newer one is whole.
    One of the others becomes `heir`, if that is given.
    """
    kinds = ("claim", "whole") if whole_too else ("claim",)
    found = folder.entries()
    for kind in ("checked", "partial") if whole_too else ():
        for token in _tokens(found, kind):
            (folder / f".{token}.{kind}").remove()
            folder.sync_folder()
    if not (others := set(_tokens(found, "draft", "claim", "whole")) - set(spare)):
        return
    for name in (f".{token}.{kind}" for token in others for kind in kinds):
        if name in found:
            (folder / name).remove()
    folder.sync_folder()
    # A claim that was moved just now has become whole. One that was removed never can.
    for token in others - set(_tokens(folder.entries(), "whole")):
        draft = folder / f".{token}.draft"
        if heir and draft.name in found:
            folders.move(draft, heir, last="")
            heir = None
        discard(draft)


@dataclass
class FileSet:
    """One rank's hold on a draft of several files, such as shards and their index.

    The first rank calls `begin`, and later `publish`. Any rank may `create` in between.
    """

    place: Place
    where: Where
    #: Of the draft folder, or in the case of "nowhere" of the one that there would be.
    name: str
    #: For a file that has no namesake in the folder.
    access: Access | None
    is_new: bool
    is_first: bool = False
    #: For a copy: it takes over an earlier draft, leaves its own after a failure, and marks the
    #: folder while that is partial, since its files may be of a format that cannot show it.
    resumes: bool = False
    created: list[str] = field(default_factory=list)
    #: The claims of unfinished writes that this one has taken over.
    revoked: list[str] = field(default_factory=list)
    #: Whether the folder has been changed, from when on the draft is all that is whole.
    _has_begun: bool = False

    @classmethod
    def begin(
        cls, place: Place, replaces: bool, access: Access | None, resumes: bool = False
    ) -> FileSet:
        is_new = place.kind() is None
        if is_new and not place.in_object_store:
            if resumes and (draft := drafts.take_over_beside(place)):
                return cls(place, "beside", draft.name, None, is_new, True, resumes)
            trial, draft = drafts.new_beside(place), drafts.fresh_name(place)
            trial.make_folder()
            if trial.rename_folder(draft):
                return cls(place, "beside", draft.name, None, is_new, True, resumes)
            trial.remove_folder()
        elif not place.in_object_store:
            drafts.clear_beside(place)
        where: Where = "nowhere" if place.in_object_store and not replaces else "inside"
        made = cls(place, where, _name_inside(), access, is_new, True, resumes)
        with made.giving_up():
            made._claim(takes_over=resumes and where == "inside")
            if where == "nowhere":
                made._mark_partial()
        return made

    def _claim(self, takes_over: bool = False) -> None:
        self.place.make_folder()
        self._mark("claim").touch()
        earlier = set(_tokens(self.place.entries(), "claim")) - {self._token}
        self.revoked = [f".{token}.claim" for token in earlier]
        clear(self.place, [self._token], whole_too=False, heir=self.folder if takes_over else None)
        self.folder.granting(self.access).make_folder()

    def _mark_partial(self) -> None:
        if self.resumes:
            self._mark("partial").touch()
            self.place.sync_folder()

    @property
    def _token(self) -> str:
        return self.name.split(".")[1]

    def owns(self, name: str) -> bool:
        return is_leftover(name) and self._token in name

    def _mark(self, kind: str) -> Place:
        return self.place.afresh() / f".{self._token}.{kind}"

    @property
    def folder(self) -> Place:
        """Where the files are written."""
        place = self.place.afresh()
        if self.where == "nowhere":
            return place
        return (place.parent if self.where == "beside" else place) / self.name

    def _require_claim(self) -> None:
        if not (self.folder if self.where == "beside" else self._mark("claim")).kind():
            raise StorageError(
                "another write has taken over this folder.",
                "This call replaced nothing. Let only one job at a time write to the folder.",
                self.place,
            )

    @contextmanager
    def create(self, name: str, check: Check | None = None) -> Iterator[Write]:
        file = self.folder.granting((self.place / name).access() or self.access) / name
        if self.where == "nowhere":
            with whole_file(file, False, self._require_claim, check) as write:
                yield write
        else:
            self._require_claim()
            if "/" in name:
                file.parent.make_folder()
            with file.create() as write:
                yield write
            keep_if(check, file)
        self.created.append(name)

    @contextmanager
    def giving_up(self, is_alone: bool = True) -> Iterator[None]:
        """On a failure, remove what this set has written and nothing else."""
        try:
            yield
        except BaseException as error:
            if not (self._has_begun or self.resumes):
                with suppress(ReshardError):
                    self._give_up(is_alone)
            elif self._has_begun and isinstance(error, ReshardError):
                more = f"The new files are whole in {self.folder}. Run the command again."
                raise extended(error, more) from error
            raise

    def _give_up(self, is_alone: bool) -> None:
        if self.where == "nowhere":
            self._require_claim()  # or the files of these names are the later writer's
            for name in reversed(self.created):
                (self.place / name).remove()
        elif self.is_first:
            self._mark("whole").remove()
            discard(self.folder)
        # The claim stays while there may be files of an earlier write, or of another rank.
        may_be_files = self.revoked or (self.where == "nowhere" and not is_alone)
        if self.is_first and self.where != "beside" and not may_be_files:
            self._mark("claim").remove()
            if self.is_new:
                self.place.remove_folder()

    def publish(self, names: Sequence[str], remove: Sequence[str], replace: bool) -> None:
        """Remove the files `remove` from the folder, and then give it `names`, in those orders.

        The last of `names` is the one without which no reader takes the others.
        """
        self._require_claim()
        if self.where == "nowhere":
            self._remove(remove)
            clear(self.place) if self.resumes else self._mark("claim").remove()
            return
        for inner in {name.rpartition("/")[0] for name in names} - {""}:
            (self.folder / inner).sync_folder()
        self.folder.sync_folder()
        if self.where == "beside" and self._renamed():
            if self.resumes:
                clear(self.place)  # of its receipts
            return
        if not self.place.in_object_store and (remove or folders.sizes(self.place, names)):
            self._require_renaming()
        self._mark("claim").move(self._mark("whole"))
        self.place.sync_folder()
        self._has_begun = len(names) + len(remove) > 1
        self._mark_partial()
        self._remove(remove)
        for name in names:
            self._move_up(name, replace)
        self._has_begun = False
        clear(self.place)

    def _renamed(self) -> bool:
        """Give the draft the folder's name or, if a folder has appeared there, move it inside."""
        if self.place.kind() is None and self.folder.rename_folder(self.place):
            self.place.parent.sync_folder()
            return True
        name = _name_inside()
        if not self.folder.rename_folder(self.place / name):
            raise appeared(self.place)
        self.where, self.name = "inside", name
        self._claim()
        return False

    def _require_renaming(self) -> None:
        first, second = self.folder / ".trial", self.folder / ".tried"
        first.touch()
        second.touch()
        try:
            first.move(second)
        except UnsupportedError:
            raise cannot_replace(self.place) from None
        second.remove()

    def _remove(self, names: Sequence[str]) -> None:
        for name in names:
            (file := self.place / name).remove()
            file.parent.sync_folder()  # no crash may undo one removal and keep the next

    def _move_up(self, name: str, replace: bool) -> None:
        """The draft keeps the file too wherever that is free, and so stays whole."""
        file, target = self.folder / name, self.place.granting(self.access) / name
        target.parent.make_folder()
        if target.in_object_store:
            if not replace and target.kind():
                raise appeared(target)
            file.copy(target)
            return
        twin = self.folder / ".next"
        moved = twin if file.hard_link(twin) else file
        moved.move(target) if replace else moved.move_unless_taken(target)
        target.parent.sync_folder()


def _name_inside() -> str:
    return f".{os.urandom(8).hex()}.draft"
