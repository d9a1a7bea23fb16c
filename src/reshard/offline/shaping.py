"""What `convert` makes of an opened source: the tree that is to be written."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from reshard.core import tree
from reshard.core.errors import MismatchError, UnsupportedError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed
from reshard.formats.hugging_face.layouts import ModelPart
from reshard.formats.hugging_face.writer import Folder
from reshard.formats.safetensors import torchao
from reshard.naming import evidence, names, stored_models
from reshard.naming.parts import Weights
from reshard.naming.positions import is_imposed
from reshard.naming.renaming import Rename
from reshard.naming.stored_models import SeveralModels, SeveralNetworks
from reshard.naming.targets import MODEL, OPTIMIZER
from reshard.offline import (
    arrangement,
    assembling,
    computing,
    lightning_layout,
    respelt,
)
from reshard.offline.arrangement import Arranged
from reshard.offline.casting import Cast
from reshard.offline.export import Export
from reshard.offline.opening import Opened
from reshard.offline.renamed import renamed
from reshard.offline.selection import Selection, with_selected_model
from reshard.storage.places import Place
from reshard.translation.records import HF, STORED

_TENSORS_ONLY = ("safetensors", "hf")


@dataclass
class Content:
    #: For "hf", a `Folder`.
    root: tree.Node
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def require_unchanged(options: Mapping[str, object]) -> None:
    """For `as_is`, with the arguments that would change the tree."""
    if given := [name for name, value in options.items() if value]:
        raise UnsupportedError(
            f"as_is (--as-is) keeps the stored tree, which {listing(given)} would change.",
            "Pass one or the other.",
        )


@dataclass(frozen=True)
class Shaper:
    """The arguments of `convert` that hold for a whole source, and for each of its parts."""

    place: Place
    kind: str
    flat: bool
    as_is: bool
    dtype: np.dtype | None
    optimizer_keys: str | None
    spelling: str | None
    shard_bytes: int

    def chosen(self, opened: Opened, selection: Selection, rename: Rename | None) -> Opened:
        """The source with its model chosen, where the destination or the selection implies one."""
        if self._is_lightning(opened):
            opened = lightning_layout.with_model_chosen(opened)
        if self.kind in _TENSORS_ONLY and (rename or selection):
            opened = computing.folded(opened)  # the header has to follow the names
        return opened if self.as_is else with_selected_model(opened, selection)

    def content(self, opened: Opened, selection: Selection, rename: Rename | None) -> Content:
        if self.kind == "hf" and (several := assembling.of(opened, self.place)):
            folder = several.planned(selection, rename, self._one_part)
            return Content(folder, several.left_out, folder.notes)
        return self._shaped(opened, selection, rename)

    def _is_lightning(self, opened: Opened) -> bool:
        is_nested = self.kind == "torch" and not (self.flat or self.as_is)
        return is_nested and lightning_layout.is_wanted(opened, self.place)

    def _one_part(self, part: ModelPart, opened: Opened, unrenamed: Weights | None) -> Folder:
        content = self._shaped(opened, Selection(), None, unrenamed, part)
        notes = list(content.notes)
        if content.left_out:
            notes.append(f"Left out, because they are not tensors: {listing(content.left_out)}.")
        return replace(content.root, notes=notes)

    def _shaped(
        self,
        opened: Opened,
        selection: Selection,
        rename: Rename | None,
        unrenamed: Weights | None = None,
        part: ModelPart | None = None,
    ) -> Content:
        found, cast = opened.names, Cast(self.dtype, opened.names.root)
        is_model = self.kind == "hf" and not self.as_is
        weights, entry = (found.weights, found.model.label) if is_model else (found.root, "")
        export = Export(
            opened, part.within(self.place) if part else self.place, weights, entry, part
        )
        if self.as_is:
            require_unchanged({"optimizer_names": found.choices.optimizer_names})
            content = _as_stored(opened, selection, cast, self.kind)
        else:
            arranged = self._arrange(opened, selection, rename)
            content = self._translated(
                export, arranged, cast, found.weights if rename else unrenamed
            )
            opened.copies.require_one_state(content.root)
        opened.warn_of_copies(content.root)
        if self._is_lightning(opened):
            content.root = lightning_layout.restored(content.root, found, bool(rename))
        content.notes += cast.notes()
        cast.require_scales(content.root, opened.index.where)
        opened.require(content.root)
        content.root = packed.mapped(content.root, lambda shown: shown)
        if self.kind == "safetensors":
            content.root = torchao.flattened(content.root)
        if self.kind == "hf":
            is_hf = not self.as_is and self.spelling in (None, HF)
            content.root = export.planned(content.root, is_hf, self.shard_bytes, self.dtype)
            content.notes += content.root.notes
        return content

    @property
    def _is_model_alone(self) -> bool:
        return self.flat or self.kind in _TENSORS_ONLY

    def _arrange(self, opened: Opened, selection: Selection, rename: Rename | None) -> Arranged:
        """Several networks keep their keys, unless an argument needs one to be the model."""
        found, alone, keys = opened.names, self._is_model_alone, self.optimizer_keys
        changes_values = self.dtype is not None or self.spelling not in (None, STORED)
        needs_model = alone or rename or keys or found.choices.at or changes_values
        tolerated = SeveralModels if opened.index.has_parts else SeveralNetworks
        if needs_model or arrangement.has_model(found, tolerated):
            arranged = arrangement.arrange(found, selection, keys)
            arranged = renamed(found, arranged, rename, whole=not alone)
        else:
            arranged = arrangement.as_stored(found, selection)
        selection.require_used(arranged.where)
        return arranged

    def _translated(
        self, export: Export, arranged: Arranged, cast: Cast, unrenamed: Weights | None
    ) -> Content:
        opened, alone, is_hf = export.source, self._is_model_alone, self.kind == "hf"
        asked = (
            export.request(self.spelling) if is_hf else respelt.request_for(opened, self.spelling)
        )
        if is_respelt := asked.spelling not in (None, STORED):
            opened.require(arranged.weights)
            arranged = respelt.arranged(arranged, asked, not alone, unrenamed)
        # Another config may not tie what the source's does.
        keep_ties = is_hf and (is_respelt or opened.config_from is not None)
        return _arranged(arranged, cast, alone, self.kind, keep_ties)


def _arranged(arranged: Arranged, cast: Cast, flat: bool, kind: str, keep_ties: bool) -> Content:
    where, content = arranged.where, Content({}, notes=arranged.notes)
    tensors_only = kind in _TENSORS_ONLY
    checked = stored_models.checked_weights(arranged.weights or {}, where, not tensors_only)
    members = stored_models.itemised(checked) if kind == "safetensors" else checked
    weights = {name: cast(name, value) for name, value in members.items()}
    optimizer = {} if arranged.optimizer is None else {OPTIMIZER: arranged.optimizer}
    if tensors_only:
        others = [name for name, value in weights.items() if not isinstance(value, LazyTensor)]
        content.left_out = [f"{MODEL}.{name}" for name in others]
        omitted = {*others, *(() if keep_ties else arranged.implied)}
        weights = {name: value for name, value in weights.items() if name not in omitted}
    if flat and len(weights) > 1 and getattr(weights.get(names.AVERAGED), "shape", None) == ():
        del weights[names.AVERAGED]  # so that the model itself can load the result
        content.left_out.append(f"{MODEL}.{names.AVERAGED}")
    said = evidence.of(arranged.weights)
    is_evident = flat or is_imposed(weights) == is_imposed(weights, said.keys)
    weights = replace(said, keys="" if is_evident else said.keys).on(weights)
    if flat:
        content.root = weights
        content.left_out += [*optimizer, *map(str, arranged.rest)]
    else:
        content.root = (
            ({MODEL: weights} if weights else {}) | optimizer | cast.copies(arranged.rest, checked)
        )
        if kind == "dcp" and (stored := arranged.stored_optimizer()) and not stored.by_name:
            content.notes.append(
                "The optimizer is keyed by position, which stock DCP cannot load into FSDP. To key "
                "it by name, pass --model pkg.mod:factory and --optimizer-keys names."
            )
    if not content.root:
        raise _nothing(where, flat)
    return content


def _as_stored(opened: Opened, selection: Selection, cast: Cast, kind: str) -> Content:
    where = opened.index.where
    root = cast.wherever(selection.apply(opened.names.root, {}), _members(opened, cast))
    selection.require_used(where)
    if not root:
        raise _nothing(where, False)
    if kind == "torch" and not (selection or isinstance(opened.index.tree, dict)):
        stored = opened.index.tree
        root = tree.rebuilt(stored, root.items()) if tree.is_container(stored) else root["value"]
    if kind not in _TENSORS_ONLY:
        return Content(root)
    content = Content(evidence.gathered(root).on({}))
    for path, leaf in tree.leaves(tree.fetched(root)):
        if not isinstance(leaf, LazyTensor):
            content.left_out.append(tree.dotted(path))
        elif tree.dotted(path) in content.root:
            raise MismatchError(
                f"both a dotted key and a nested one are called {tree.dotted(path)}.",
                "Convert to torch or dcp, which keep them apart.",
                where,
            )
        else:
            content.root[tree.dotted(path)] = leaf
    if not content.root:
        raise _nothing(where, True)
    return content


def _members(opened: Opened, cast: Cast) -> set[tree.Path]:
    """The paths of the model's weights, if a cast needs them and one entry is the model."""
    with suppress(MismatchError):
        if cast.dtype is not None:
            return {path for path, _ in opened.names.model.members.values()}
    return set()


def _nothing(where: str, flat: bool) -> MismatchError:
    return MismatchError(
        "there is nothing to write"
        + (", since this output holds only a model's tensors" if flat else "")
        + ".",
        "See what `reshard inspect` shows, and check any --only and --drop against it.",
        where,
    )
