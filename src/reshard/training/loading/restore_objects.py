"""Planning the load of an object with state, and of those parts of it that are no entries."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from reshard.core import tree
from reshard.core.equality import all_same, same
from reshard.core.errors import MismatchError, UnsupportedError
from reshard.core.index import Index
from reshard.core.tree import Path, dotted
from reshard.core.values import Opaque, RankValues, fields
from reshard.formats.torch_save.state_dicts import simplified
from reshard.naming import lookup
from reshard.naming.lookup import Found
from reshard.naming.names import inside, join
from reshard.training.live import layout_notes, omitted
from reshard.training.live.entries import Entries
from reshard.training.live.holders import Form, Holder
from reshard.training.live.loaders import resume_without_drawing
from reshard.training.live.models import Declared
from reshard.training.live.objects import is_stateful
from reshard.training.loading import kept_schedules
from reshard.training.loading.allocation import Allocator
from reshard.training.loading.plan import Plan
from reshard.training.loading.restore_values import Rebuilder

_PICKLED = (Opaque, Namespace, SimpleNamespace)


@dataclass(frozen=True)
class ObjectRestorer:
    """`build` plans what `Holder.state_dict` gave, and `hand_over` delivers it once it is read."""

    plan: Plan
    entry: str
    declared: Declared | None = None
    keep_settings: bool = False

    def build(
        self, holder: Holder, found: Found, path: Path = (), allocate: Allocator | None = None
    ) -> Any:
        if not holder.holds_trained:
            rebuild = Rebuilder(self.plan, self.declared)
            built = rebuild(found.node, found.label, _like(holder), path)
            is_pickled = isinstance(lookup.read(found.node), Opaque)
            return (
                built.state_dict() if is_pickled and type(built) is type(holder.target) else built
            )
        stored, like = _as_state(lookup.read(found.node), holder), _like(holder)
        has_names = isinstance(stored, dict) and all(isinstance(key, str) for key in stored)
        if not (has_names or is_stateful(holder.target)):
            raise MismatchError(
                f"{found.label} is not a dict of the attributes of a "
                f"{type(holder.target).__name__}.",
                "Say where they are with at=, or put the object's parts in the state one by one.",
                self.plan.where,
            )
        if self.keep_settings and (replay := kept_schedules.replay(holder, stored)):
            return replay
        allocate = allocate or Allocator(self.plan, stored, found.label, holder.parameters)
        parts: dict[Path, Any] = {}
        for at, part in holder.parts.items():
            inner, parts[at] = lookup.by_key(stored, at), None
            if part.holder is None or part.holder.is_entry:
                pass
            elif inner and inner.node is not None:
                inner = inner._replace(label=join(found.label, inner.label))
                parts[at] = self.build(part.holder, inner, (*path, *at), allocate)
            elif not (inner and part.form is Form.ITSELF):  # else it was saved by itself
                self._miss(path, dotted(at))
        stored = without_parts(stored, holder)
        if isinstance(stored, dict):
            stored = tree.rebuilt(stored, [p for p in stored.items() if p[0] != layout_notes.KEY])
            like = self._with_attributes(holder, like, stored, path)
        own = None if is_stateful(holder.target) else self.entry
        rebuild = Rebuilder(self.plan, self.declared, own, allocate=allocate)
        built = rebuild(stored, found.label, like, path)
        if isinstance(holder.target, tuple):
            built = _of_named_tuple(built, like, dotted(path))
        if self.keep_settings and holder.steered and isinstance(built, dict):
            built = kept_schedules.with_own_settings(holder, built)
        for at, state in parts.items():
            built = tree.replaced(built, at, state)
        return built

    def _with_attributes(self, holder: Holder, like: Any, stored: dict, path: Path) -> Any:
        saved = tree.as_dict(lookup.read(stored.get(omitted.KEY, {})))
        for key, attribute in holder.omitted.attributes.items():
            if attribute.is_needed and key not in saved:
                self._miss(path, key)
            elif key not in saved and not isinstance(attribute.value, bool | None):
                self.plan.findings.warnings.append(
                    f"{self.plan.where}: {join(dotted(path), key)} may be state that changes in "
                    "training, and the checkpoint lacks it. It keeps its current value."
                )
        values = holder.omitted.values()
        return like | {omitted.KEY: holder.references.written(values)} if saved else like

    def _miss(self, path: Path, name: str) -> None:
        missing = self.plan.findings.missing.setdefault(self.entry, [])
        missing.append(join(inside(dotted(path), self.entry), name))

    def hand_over(self, holder: Holder, state: Any) -> None:
        if isinstance(state, kept_schedules.ScheduleReplay):
            return state.run()
        values, later = {}, []
        for at, part in holder.parts.items():
            found = lookup.by_key(state, at)
            if found and found.node is not None and part.holder and not part.holder.is_entry:
                if part.form is Form.OMITTED:  # the object's own load may reset it
                    later.append((part.holder, found.node))
                else:
                    self.hand_over(part.holder, found.node)
            if part.form is Form.OMITTED:
                state = {key: value for key, value in state.items() if (key,) != at}
        if holder.is_stepper and isinstance(state, dict) and omitted.KEY in state:
            values = (state := dict(state)).pop(omitted.KEY)
        self._load(holder, state)
        values = tree.as_dict(values)
        outdated = holder.omitted.outdated(values, self.keep_settings) if values else ()
        for key, value in values.items():
            if key not in outdated and (attribute := holder.omitted.at(str(key))):
                value = holder.references.resolved(value)
                attribute.put(self.plan.own.refilled(attribute.value, value))
        for inner, node in later:
            self.hand_over(inner, node)

    def _load(self, holder: Holder, state: object) -> None:
        if holder.is_entry and holder.is_direct:
            return holder.announce()
        # A scheduler that holds its optimizer's `lr` tensor goes on holding it.
        own, write = self.plan.own, holder.is_stepper and not holder.steered
        with own.keeping_tables(holder.optimizers, self.keep_settings):
            holder.load(own.refilled(_like(holder), state, write))
        resume_without_drawing(holder.target)


def _like(holder: Holder) -> Any:
    """Asking a data loader for its state would start it."""
    return None if isinstance(holder.target, torch.utils.data.DataLoader) else holder.current()


def _as_state(stored: object, holder: Holder) -> tree.Node:
    """`torch.save` pickles an object that lies in a state dict. Its attributes are its state."""
    if isinstance(stored, RankValues):  # each rank has pickled its shards of the optimizer too
        each = [_as_state(lookup.read(one), holder) for one in stored]
        if not all(isinstance(one, dict) and one.keys() == each[0].keys() for one in each):
            return stored
        by_key = {key: [one[key] for one in each] for key in each[0]}
        return {key: v[0] if all_same(v) else RankValues(v) for key, v in by_key.items()}
    if not (isinstance(stored, _PICKLED) and isinstance(own := holder.current(), dict)):
        return stored
    saved = fields(stored) if isinstance(stored, Opaque) else vars(stored)
    values = {name: saved[name] for name in holder.omitted.attributes if name in saved}
    state = {name: value for name, value in saved.items() if name in own or (name,) in holder.parts}
    return state | {omitted.KEY: values} if values else state


def unpickled(index: Index, entries: Entries) -> Index:
    """With the state of each pickled object that has a module or an optimizer of the target's."""
    root = index.tree
    for path in {top for top, _ in entries.nested.values()} & entries.stateful.keys():
        root = _edited(root, path, partial(_opened, index.where, entries.stateful[path]))
    return index if root is index.tree else replace(index, tree=root)


def _opened(where: str, holder: Holder, stored: object) -> object:
    if holder.is_entry:
        return simplified(stored, where) if isinstance(stored, Opaque) else stored
    if isinstance(stored, _PICKLED) and holder.holds_trained:
        stored = _as_state(stored, holder)
    for at, _, inner in holder.nested():
        stored = _edited(stored, at, partial(_opened, where, inner))
    return stored


def without_parts(stored: object, holder: Holder) -> tree.Node:
    for at in holder.parts:
        stored = _edited(stored, at, lambda _: None)
    return lookup.read(stored)


def _edited(stored: object, path: Path, edit: Callable[[Any], Any]) -> object:
    """A stored tree with one node edited. Stock DCP may have turned its keys into strings."""
    node = lookup.read(stored)
    if not path:
        return stored if (new := edit(node)) is node else new
    for key, child in tree.children(node):
        if str(key) == str(path[0]) and (new := _edited(child, path[1:], edit)) is not child:
            return tree.replaced(node, (key,), new)
    return stored


def _of_named_tuple(built: dict, like: dict, entry: str) -> dict:
    """What can be filled in place. The rest has to be as it was saved."""
    fixed = [key for key, value in built.items() if not isinstance(value, dict | list)]
    if changed := [
        k for k in fixed if built[k] is not like.get(k) and not same(built[k], like.get(k))
    ]:
        raise UnsupportedError(
            f"{join(entry, changed[0])} lies in a named tuple, where it cannot be replaced.",
            "Use a dict or a dataclass.",
        )
    return {key: value for key, value in built.items() if key not in fixed}
