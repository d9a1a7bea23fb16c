"""An average that is stored by position: a list with a tensor for each of `model.parameters()`.

diffusers' `EMAModel` and torch_ema keep one. Its items get names as an optimizer's ids do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from reshard.core import lazy, tree
from reshard.core.boxes import Shape
from reshard.core.errors import MismatchError, count, listing
from reshard.core.index import Weight
from reshard.core.lazy import LazyTensor
from reshard.core.tree import Path, dotted
from reshard.core.words import natural
from reshard.naming import evidence, optimizers, positions, renaming
from reshard.naming.copies import is_buffer
from reshard.naming.names import owner, plain
from reshard.naming.renaming import Table

#: The first is the average. The second is what torch_ema keeps while the model holds that.
KEYS = ("shadow_params", "collected_params")


@dataclass(frozen=True)
class Average:
    path: Path
    node: tree.Node
    where: str = ""

    @property
    def items(self) -> list[Any]:
        by_key = {str(key): item for key, item in tree.children(self.node)}
        return [by_key[str(at)] for at in range(len(by_key))]

    @property
    def shapes(self) -> list[Shape]:
        return [tuple(item.shape) for item in self.items]

    @property
    def is_declared(self) -> bool:
        return bool(self.path) and self.path[-1] in KEYS

    def share_of(self, shapes: Collection[Shape]) -> float:
        """How much of a model with these tensors it may cover. 0 if it is no average of that.

        One that says what it is may leave out frozen weights, or go on with another model's.
        """
        own = Counter(self.shapes)
        common = (own & Counter(shapes)).total()
        if self.is_declared:
            is_its = 2 * common > min(own.total(), len(shapes))
        else:
            has_matrix = any(len(shape) > 1 for shape in own)
            is_its = has_matrix and common == own.total() > 1 and 2 * common > len(shapes)
        return is_its * common / (own | Counter(shapes)).total()

    def with_items(self, items: Sequence[object]) -> object:
        """Stock DCP makes a dict of a list."""
        is_text = any(type(key) is str for key, _ in tree.children(self.node))
        return tree.rebuilt(self.node, [(str(n) if is_text else n, v) for n, v in enumerate(items)])

    def refusal(self, cause: str, remedy: str = "") -> MismatchError:
        label = dotted(self.path)
        names = f'optimizer_names={{"{label}": names}} with the stored name of each of its items'
        return MismatchError(
            f"the EMA is a list of tensors without names, and {cause}.",
            remedy or f"Pass {names}, or leave it out.",
            f"{self.where}: {label}" if label else self.where,
        )


def find(node: object, where: str = "", path: Path = ()) -> Iterator[Average]:
    """Each list of tensors outside any optimizer, stored or live."""
    if optimizers.is_optimizer(node) or not (isinstance(node, dict) or type(node) in (list, tuple)):
        return
    pairs = list(tree.branches(node))
    is_numbered = {str(key) for key, _ in pairs} == set(map(str, range(len(pairs))))
    if pairs and is_numbered and all(hasattr(item, "shape") for _, item in pairs):
        yield Average(path, node, where)
        return
    for key, child in pairs:
        yield from find(child, where, (*path, key))


def shapes_of(weights: Mapping[str, Any]) -> dict[str, Shape]:
    """Those of the tensors that may be parameters. A tied one comes where it is first met."""
    first: dict[object, str] = {}
    for name, value in weights.items():
        if isinstance(value, LazyTensor) and not is_buffer(name, {}):
            first.setdefault(lazy.identity(value) if value.nbytes else name, name)
    return {name: weights[name].shape for name in first.values()}


def aligned(shapes: Sequence[Shape], order: Mapping[str, Shape]) -> list[str] | None:
    """The names, if there is just one way to pick these shapes from `order`, in that order."""

    def earliest(wanted: Sequence[Shape], names: Sequence[str]) -> list[str | None]:
        rest = iter(names)
        return [next((name for name in rest if order[name] == shape), None) for shape in wanted]

    first, last = earliest(shapes, list(order)), earliest(shapes[::-1], list(order)[::-1])[::-1]
    return list(filter(None, first)) if first == last and None not in first else None


def in_model(shapes: Sequence[Shape], model: Sequence[Weight]) -> list[str] | None:
    """A list is made of all a model's parameters, of those that train, or of some others."""
    own = [weight for weight in model if weight.is_parameter and not weight.tied_to]
    trained = [weight for weight in own if weight.trainable]
    lists = ({weight.name: weight.shape for weight in one} for one in (trained, own))
    return next(filter(None, (aligned(shapes, order) for order in lists)), None)


def as_shown(
    shapes: Sequence[Shape], weights: Mapping[str, object], model: Sequence[Weight] = ()
) -> list[str] | None:
    """The names by the order that stored weights show. `model` says more of those that it has."""
    said, own = evidence.of(weights), shapes_of(weights)
    known = {weight.name: weight for weight in model}
    by_shape = Counter(own.values())
    if len(set(shapes)) == len(shapes) and all(by_shape[shape] == 1 for shape in shapes):
        return list(map({shape: name for name, shape in own.items()}.__getitem__, shapes))
    if positions.is_imposed(weights, said.keys):
        modules = {module: at for at, module in enumerate(said.metadata)}
        if not all(name in known and owner(name) in modules for name in own):
            return None
        ranks = {name: (modules[owner(name)], at) for at, name in enumerate(known) if name in own}
        own = {name: own[name] for name in sorted(own, key=ranks.__getitem__)}
    facts = [replace(known.get(n, Weight(n, s)), shape=s, tied_to=None) for n, s in own.items()]
    return in_model(shapes, facts)


def stated(average: Average, given: object, weights: Mapping[str, object]) -> list[str] | None:
    """The names that `optimizer_names=` gives."""
    if not isinstance(given, list | tuple):
        return None
    names = [name if name in weights else plain(str(name)) for name in given]
    if not len(set(names)) == len(names) == len(average.items):
        number = count(len(set(names)), "distinct name")
        raise average.refusal(f"{number} were given for its {len(average.items)} items")
    found = [getattr(weights.get(name), "shape", None) for name in names]
    if wrong := [n for n, a, b in zip(names, found, average.shapes) if weights and a != b]:
        raise average.refusal(f"its items are not shaped like the weights {listing(wrong)}")
    return names


def named(
    average: Average, weights: Mapping[str, object], model: Sequence[Weight], given: object
) -> list[str]:
    """`given` is `optimizer_names=`, and `model` is `model=` or the target, if there is either."""
    if names := stated(average, given, weights):
        return names
    built = in_model(average.shapes, model)
    built = built if not weights or set(built or ()) <= weights.keys() else None
    shown, is_recorded = as_shown(average.shapes, weights, model), evidence.of(weights).metadata
    if names := settled(average, shown, built, bool(is_recorded), given):
        return names
    if model:
        raise average.refusal("its shapes do not show which of the model's parameters it has")
    raise average.refusal(
        "the file does not show which parameter each item is",
        "Pass model=, built as it was when saving (--model pkg.mod:factory on the command line).",
    )


def settled(
    average: Average,
    shown: list[str] | None,
    placed: list[str] | None,
    is_recorded: bool,
    is_vouched: object,
) -> list[str] | None:
    """The file's order goes before the model's, unless a plain dict shows it: that may be new."""
    if not (shown and placed) or shown == placed or is_recorded:
        return shown or placed
    if is_vouched:
        return placed
    moved = listing(a for a, b in zip(shown, placed) if a != b)
    raise average.refusal(
        f"the stored weights have {moved} in another order, and its shapes fit both",
        'Pass optimizer_names="position" if the order has not changed, or else '
        f'optimizer_names={{"{dotted(average.path)}": names}} with the stored name of each item.',
    )


def as_model(average: Average, names: Sequence[str], weights: Mapping[str, Any]) -> dict[str, Any]:
    """The model with its averaged parameters, and with its own buffers and frozen ones."""
    items = dict(zip(names, average.items))
    twins = {lazy.identity(weights[name]): items[name] for name in names if name in weights}
    made = {
        name: twins.get(lazy.identity(value), value) if isinstance(value, LazyTensor) else value
        for name, value in weights.items()
    }
    return evidence.of(weights).on(made | items)


def is_reordering(table: Table) -> bool:
    """Whether names change places. A shift that keeps the layers' order moves no item."""
    kept = {old: new for old, new in table.items() if new}
    new = [kept[old] for old in sorted(kept, key=natural)]
    return bool(renaming.displaced(kept)) and new != sorted(new, key=natural)


def renamed(average: Average, names: Sequence[str], table: Table) -> Any:
    """The list after `rename=`. Where names are swapped, each place keeps its name."""
    items = {new: item for old, item in zip(names, average.items) if (new := table.get(old, old))}
    if not is_reordering(table):
        return average.with_items(list(items.values()))
    kept = {old for old, new in table.items() if new}
    if kept != {table[old] for old in kept} or not items.keys() <= set(names):
        moved = listing(renaming.displaced(table))
        raise average.refusal(
            f"rename (--rename) gives {moved} the names of other weights, in an unknown order",
            "Leave it out (--drop), or load the checkpoint into the new model with rename=.",
        )
    return average.with_items([items[name] for name in names if name in items])
