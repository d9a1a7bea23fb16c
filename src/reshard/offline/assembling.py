"""An export in several parts: those that the source has, and the others from `config_from`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from reshard.core.errors import MismatchError, ReshardError, extended, listing
from reshard.core.index import Index
from reshard.formats import hugging_face
from reshard.formats.hugging_face import files, layouts, parts, writer
from reshard.formats.hugging_face.layouts import ModelPart, PartList
from reshard.formats.hugging_face.writer import Folder
from reshard.naming import evidence, lookup, renaming, stored_models
from reshard.naming.choices import Choices
from reshard.naming.parts import Placed, WantedPart, Weights, assign
from reshard.naming.renaming import Rename
from reshard.naming.targets import MODEL
from reshard.offline import configs, renamed
from reshard.offline.opening import Opened
from reshard.offline.selection import Selection
from reshard.storage.places import Place
from reshard.translation import records
from reshard.translation.architecture import Architecture

#: Plans the folder of a part, given its source and its weights before `rename=`.
Plan = Callable[[ModelPart, Opened, Weights | None], Folder]

_FROM = "Name a folder that has it with config_from= (--config-from)."


def of(source: Opened, place: Place) -> Assembly | None:
    """None if what is exported is one model."""
    given = source.config_from and layouts.of(source.config_from)
    near = configs.around(source.place)
    own = next(filter(None, map(layouts.of, near)), None)
    is_whole = bool(own and source.place and source.place.kind() == "folder")
    at = source.choices.at.get(MODEL)
    if own and not given and any(part.path and part.key == at for part in own.parts):
        return None
    if own and not (given and {p.key for p in given.weighted} - {p.key for p in own.weighted}):
        if source.config_from and not given and all(part.path for part in own.parts):
            raise MismatchError(
                "the source has several parts, and config_from (--config-from) has one model.",
                "Choose the part to export with at= (--at), or leave config_from out.",
                source.index.where,
            )
        return Assembly(source, place, own, own, given or (None if is_whole else own))
    if not (given or source.config_from or configs.holder(near)):
        given = _of_destination(source, place)
    return Assembly(source, place, given, own, given) if given else None


def _of_destination(source: Opened, place: Place) -> PartList | None:
    """New weights for the model at the top keep the parts around it, as they keep its tokenizer."""
    with suppress(ReshardError):
        if (found := layouts.of(place)) and any(not part.path for part in found.weighted):
            record = records.of(source.names.weights, source.index.where)
            saved = Architecture(source.index.where, configs.read([place]), record)
            return None if record.config and saved.unlike_the_saved(lacking=False) else found
    return None


@dataclass(frozen=True)
class Assembly:
    source: Opened
    place: Place
    #: That of the export, that of the source's folder, and that which gives what the source lacks.
    layout: PartList
    own: PartList | None
    base: PartList | None
    left_out: list[str] = field(default_factory=list)

    @property
    def _where(self) -> str:
        return self.source.index.where

    @cached_property
    def _chosen(self) -> str | None:
        return self.source.names.model.label if MODEL in self.source.choices.at else None

    def planned(self, selection: Selection, rename: Rename | None, plan: Plan) -> Folder:
        stored = self._entries(selection)
        entries = self._renamed(stored, rename) if rename else stored
        wanted = [
            WantedPart(part.key, part.module, partial(self._example, part))
            for part in self.layout.weighted
        ]
        found = assign(entries, wanted, self._chosen, self._where)
        lacking = [part for part in self.layout.weighted if part.key not in found.parts]
        self._require_readable(found.parts, selection)
        self._require_placed(found.parts, found.strangers, lacking)
        keys = {part.key for part in lacking}
        self.left_out[:] = [
            *(k for k in self.left_out if k not in keys),
            *found.copies,
            *found.strangers,
        ]
        made, kept = {}, []
        for part in self.layout.parts:
            if part.key in found.parts and part.has_weights:
                label, weights = found.parts[part.key]
                self.source.require(weights)
                self.source.warn_of_copies(weights)
                source = self._opened(part, label, weights)
                made[part.path] = self._model(part, source, plan, stored[label] if rename else None)
            elif (folder := self._folder_of(part)) is None:
                continue
            elif configs.is_same(folder, part.within(self.place)):
                kept.append(part.path)
            elif part.has_weights:
                made[part.path] = self._model(part, self._borrowed(folder), plan, None)
            else:
                side = files.side_files(folder) | layouts.own_files(part, folder)
                made[part.path] = writer.of_module({}, side)
        whole = writer.joined(made, self.layout.top_files(), kept)
        if taken := [part.key for part in lacking if part.path not in kept]:
            whole.notes.append(f"Taken from {self.base and self.base.folder}: {listing(taken)}.")
        whole.notes.extend(
            f'"{label}" is another copy of a part. To export it, pass at="{label}" (--at).'
            for label in found.copies
            if self._chosen is None
        )
        return whole

    def _entries(self, selection: Selection) -> dict[str, Weights]:
        """The weights of each network in the source, by its label."""
        found: dict[str, Weights] = {}
        names = self.source.names
        keys = {part.key for part in self.layout.weighted}
        chosen = [names.model] if self._chosen is not None else []
        within = {path for model in chosen for path, _ in model.members.values()}
        others = stored_models.networks(stored_models.without(names.root, list(within)), keys)
        models = [*chosen, *others] or [names.model]
        for model in models:
            aliases = ["", *[MODEL] * (model is models[0] and bool(chosen or not models[1:]))]
            kept = selection.apply(
                {model.label: names.weights_of(model, names.root)}, {model.label: aliases}
            )
            found |= {label: weights for label, weights in kept.items() if weights}
        taken = [path for model in models for path, _ in model.members.values()]
        self.left_out.extend(
            map(str, selection.apply(stored_models.without(names.root, taken), {}))
        )
        selection.require_used(self._where)
        return found

    def _renamed(self, entries: dict[str, Weights], rename: Rename) -> dict[str, Weights]:
        """The rules are for the entry that `at=` has chosen, or else for the names in each."""
        meant = {k: weights for k, weights in entries.items() if self._chosen in (None, k)}
        table = renamed.checked_table(
            [n for one in meant.values() for n in one], rename, self._where
        )
        made = {label: renaming.applied(table, one, self._where) for label, one in meant.items()}
        return {label: weights for label, weights in (entries | made).items() if weights}

    def _require_readable(self, placed: Placed, selection: Selection) -> None:
        """Neither the base's weights nor an average stand in for trained ones that are damaged."""
        keys = {part.key for part in self.layout.weighted} | {MODEL}
        keys -= (
            {part.key for part in self.own.parts if self._is_absent(part)} if self.own else set()
        )
        if self._chosen is not None:
            keys -= {MODEL, *(key for key, (label, _) in placed.items() if label == self._chosen)}
        root = {key: node for key, node in self.source.names.root.items() if key in keys}
        for node in selection.apply(root, {}).values():
            lookup.read(node)

    def _is_absent(self, part: ModelPart) -> bool:
        return bool(self.own and parts.is_empty(part, self.own.folder))

    def _require_placed(
        self, placed: Placed, strangers: list[str], lacking: list[ModelPart]
    ) -> None:
        """Weights that are like no part may still be one, which the base's must not replace."""
        is_doubt = strangers and lacking and self._chosen is None
        is_lost = self._chosen is not None and self._chosen not in (
            one[0] for one in placed.values()
        )
        if is_doubt or is_lost or not placed:
            labels = listing(f'"{label}"' for label in strangers if label)
            what = f"the weights at {labels}" if labels else "the source's weights"
            keys = [part.key for part in self.layout.weighted]
            raise MismatchError(
                f"{what} match none of the parts {listing(keys)}.",
                'Say which part they are with rename={"": PART} (--rename =PART), or leave them '
                "out (--drop). For a model by itself, pass at= (--at), and its own folder as "
                "config_from=.",
                self._where,
            )

    def _in(self, layout: PartList | None, part: ModelPart) -> Place | None:
        """The folder of a layout that has this part, with a file in it."""
        for one in layout.parts if layout else ():
            if layout and (one.path, one.kind) == (part.path, part.kind):
                return None if parts.is_empty(one, layout.folder) else one.within(layout.folder)
        return None

    def _folder_of(self, part: ModelPart) -> Place | None:
        """Where a part comes from that is no entry of the source."""
        homes = [self.base] if part.has_weights else [self.own, self.base]
        if found := next(filter(None, (self._in(one, part) for one in homes)), None):
            return found
        if part.may_be_empty:
            return None
        raise MismatchError(
            f"the part {part.key} is not in the source, or was left out.",
            [_FROM, "To export one part by itself, pass at= (--at)."],
            self._where,
        )

    def _example(self, part: ModelPart) -> Mapping[str, Any]:
        with suppress(ReshardError):
            index = (folder := self._in(self.base, part)) and parts.weights(folder)
            return index.tree if index else {}
        return {}

    def _opened(self, part: ModelPart, label: str, weights: Weights) -> Opened:
        """One part as a source by itself, with the folders that its config may come from."""
        source = self.source
        own = configs.of_entry(source.place, label) if part.path else source.place
        own = own or self._in(self.own, part)
        given = self._in(self.base, part) if part.path else source.config_from
        if part.path and own and (self.own or not given or _are_unlike(own, given)):
            given = None
        is_model = self._is_model(label)
        return replace(
            source,
            index=Index(replace(evidence.of(weights), part="").on(weights), "memory", self._where),
            place=own,
            config_from=given,
            choices=Choices({MODEL: ""}),
            outline=None,
            settled=True,
            is_dequantized=source.is_dequantized and is_model,
            adapter=source.adapter if is_model else None,
        )

    def _is_model(self, label: str) -> bool:
        """Whether `dequantize=` or `adapter=` has been applied to this entry."""
        is_computed = self.source.is_dequantized or self.source.adapter
        return bool(is_computed and self.source.names.model.label == label)

    def _borrowed(self, folder: Place) -> Opened:
        if (index := parts.weights(folder)) is None:
            cause = "neither the source nor this folder has the weights of this part."
            raise MismatchError(cause, _FROM, folder)
        return Opened(index, folder, Choices({MODEL: ""}), despite=self.source.despite)

    def _model(self, part: ModelPart, source: Opened, plan: Plan, before: Weights | None) -> Folder:
        try:
            made = plan(part, source, before)
        except MismatchError as error:
            raise extended(error, f"This is the part {part.key}.") if part.path else error from None
        folder = self._in(self.own, part) or self._in(self.base, part)
        own = writer.of_module({}, layouts.own_files(part, folder) if folder else {})
        return replace(made, side=own.side | made.side)


def _are_unlike(first: Place, second: Place) -> bool:
    """Whether training has changed a setting, such as the number of a UNet's input channels."""
    a, b = hugging_face.config_in(first), configs.read([second])
    return any(b.get(key, value) != value for key, value in a.items() if key[:1] != "_")
