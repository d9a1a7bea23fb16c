"""An object with state, and the modules, optimizers and schedulers that lie in that state.

Each of those is a part, and is filled in place. The object's `load_state_dict` then runs as its
author wrote it, and finds nothing left to do for the parts. An object without a state dict has
its attributes for one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from reshard.core import collector, tree
from reshard.core.errors import UnsupportedError
from reshard.core.tree import Path, dotted
from reshard.training.live import objects, usage
from reshard.training.live.answers import (
    Answer,
    Recorder,
    has_groups,
    is_inherited,
    is_zero,
    lending,
    record,
    sharing,
)
from reshard.training.live.objects import is_stateful
from reshard.training.live.omitted import (
    KEY,
    Attribute,
    Omitted,
    References,
    Search,
    covered,
    is_torchs,
)
from reshard.training.live.per_rank import PerRank


class Form(Enum):
    """How a state dict has one of its parts."""

    STATE = "as what the part's `state_dict()` returned"
    ITSELF = "as the object"
    OMITTED = "not at all"


@dataclass
class Scope:
    """By `id()`, what the whole state has, and so no holder needs to save again."""

    objects: set[int] = field(default_factory=set)
    tensors: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Part:
    value: Any
    form: Form
    holder: Holder | None  # None where it is saved elsewhere


class Holder:
    def __init__(self, target: Any, scope: Scope, above: frozenset[int] = frozenset()) -> None:
        self.target, self._scope, self._above = target, scope, above
        self.within = objects.within(target)
        self.optimizers = [one for one in self.within if has_groups(one)]
        self.holds_trained = any(map(objects.is_trained, self.within))
        self.is_stepper = objects.is_stepper(target)
        #: Whether it has a path of its own in the state, so that what holds it leaves it alone.
        self.is_entry = False

    @cached_property
    def _asked(self) -> tuple[Any, list[Answer]]:
        """Its state dict, and what each object that was asked on the way has answered."""
        if is_stateful(self.target):
            return record(self.target, self.within if self.holds_trained else [])
        found = objects.attributes(self.target).items()
        return {k: v for k, v in found if not _is_code(v)}, []

    @cached_property
    def layers(self) -> list[Any]:
        """The object and those that it only wraps, from the outside in: all have one state."""
        result, answers = self._asked
        found = [self.target, *(one.value for one in reversed(answers) if one.is_core_of(result))]
        found += [inner for one in found if isinstance(one, Optimizer) for inner in sharing(one)]
        return list({id(one): one for one in found}.values())

    @cached_property
    def is_direct(self) -> bool:
        """Whether an optimizer's `state` and groups are to be read and written, as they are."""
        result, answers = self._asked
        asked = (one.value for one in answers if one.is_just(result))
        return is_inherited(self.target) or any(is_zero(one) for one in asked)

    @property
    def asked(self) -> set[int]:
        """The ids of the objects whose state dicts its own is made from."""
        return {id(one.value) for one in self._asked[1]} if self.holds_trained else set()

    @cached_property
    def _opened(self) -> tuple[Any, dict[Path, Part]]:
        result, answers = self._asked
        if not self.holds_trained:
            return result, {}
        parts: dict[Path, Part] = {}
        states = {id(one.result): one for one in answers if isinstance(one.result, dict)}
        is_plain = not is_stateful(self.target)

        def visit(node: object, path: Path) -> Any:
            answer = states.get(id(node))
            if path and answer and answer.is_just(node) and objects.holds_trained(answer.value):
                parts[path] = Part(answer.value, Form.STATE, self._holder(answer.value))
            elif tree.is_container(node):
                pairs = ((k, v) for k, v in tree.children(node) if not isinstance(v, Recorder))
                return tree.rebuilt(node, [(k, visit(v, (*path, k))) for k, v in pairs])
            elif objects.holds_trained(node) or (is_plain and is_live(node)):
                holder = None if self._is_elsewhere(node) else self._holder(node)
                parts[path] = Part(node, Form.ITSELF, holder)
            else:
                return node
            return None

        own = {} if self.is_direct else visit(result, ())
        self._require_partitions_in(parts)
        met = self.asked | {id(part.value) for part in parts.values()}
        for path, one in self._driven():
            if id(one) not in met and not self._is_elsewhere(one):
                met.add(id(one))
                parts[(dotted(path),)] = Part(one, Form.OMITTED, self._holder(one))
        return own, parts

    @property
    def saved(self) -> Any:
        """Its state dict, as it gave it."""
        return self._asked[0]

    @cached_property
    def own(self) -> Any:
        """Its state dict, with None in the place of each part. Empty if it `is_direct`."""
        own = self._opened[0]
        return self.references.written(own) if self.is_stepper and own else own

    @property
    def parts(self) -> dict[Path, Part]:
        return self._opened[1] if self.holds_trained else {}

    @property
    def module(self) -> nn.Module | None:
        """The module whose state dict it passes on as its own, if any."""
        result, answers = self._asked if self.holds_trained else (None, [])
        found = (one.value for one in reversed(answers) if one.is_just(result))
        return next((one for one in found if isinstance(one, nn.Module)), None)

    def _require_partitions_in(self, parts: dict[Path, Part]) -> None:
        """A ZeRO optimizer answers with this rank's state, which only its own entry can merge."""
        reached = {id(one) for part in parts.values() for one in objects.within(part.value)}
        for one in () if self.is_direct else self._asked[1]:
            if is_zero(one.value) and id(one.value) not in reached:
                raise UnsupportedError(
                    f"{type(self.target).__name__} changes the state dict of a "
                    "ZeroRedundancyOptimizer, of which each rank has only a part.",
                    "Have its state_dict() hold the optimizer's as it is, under a key of its own.",
                )

    def _holder(self, value: object) -> Holder:
        return Holder(value, self._scope, self._above | set(map(id, self.layers)))

    def _is_elsewhere(self, value: object) -> bool:
        return id(value) in self._scope.objects or id(value) in {
            *self._above,
            *map(id, self.layers),
        }

    def _driven(self) -> Iterator[tuple[Path, Any]]:
        """The optimizers and schedulers that take their steps within this one's."""
        asked = self.asked
        for layer in self.layers if self.is_stepper else ():
            stepped = usage.at_work(type(layer)).stepped
            held = list(objects.held(layer))
            # Where one of a list is asked, as among a pipeline's schedulers, it stands for all.
            spoken_for = {path[0] for path, one in held if id(one) in asked}
            for path, one in (pair for pair in held if pair[0][0] not in spoken_for):
                is_inner = isinstance(layer, Optimizer) and isinstance(one, Optimizer)
                is_stepped = path[0] in stepped and is_stateful(one) and objects.is_stepper(one)
                if is_inner or is_stepped:
                    yield References(self.parameters, ()).written(path), one

    @cached_property
    def parameters(self) -> list[torch.Tensor]:
        groups = (group for one in self.optimizers for group in one.param_groups)
        return list({id(one): one for group in groups for one in group["params"]}.values())

    @cached_property
    def references(self) -> References:
        return References(self.parameters, self._scope.tensors)

    @cached_property
    def omitted(self) -> Omitted:
        """The state that its state dict leaves out, other than parts."""
        found = Omitted()
        if self.is_stepper and is_stateful(self.target) and not is_torchs(self.target):
            known = self.asked | self._scope.objects | set(map(id, self.layers))
            known |= {id(part.value) for part in self.parts.values()}
            known |= {id(leaf) for _, leaf in tree.leaves(self.own) if objects.attributes(leaf)}
            for layer in self.layers:
                shared = {id(getattr(x, "state", x)) for x in self.optimizers if x is not layer}
                saved = self.saved if id(layer) in self.asked else None
                search = Search(
                    covered(layer, saved, self.references), known | shared, self.references
                )
                found.add(layer, search, is_innermost=layer is self.layers[-1])
        return found

    def nested(self) -> Iterator[tuple[Path, Part, Holder]]:
        """The parts that are not saved elsewhere."""
        return ((at, part, part.holder) for at, part in self.parts.items() if part.holder)

    def family(self, path: Path = ()) -> Iterator[tuple[Path, Holder]]:
        """It and its parts at any depth, short of those that are entries."""
        yield path, self
        for at, _, holder in self.nested():
            yield from () if holder.is_entry else holder.family((*path, *at))

    @cached_property
    def steered(self) -> list[Optimizer]:
        """For a scheduler: the optimizers that it holds, and whose state is no part of its own."""
        if not self.optimizers or any(isinstance(one, Optimizer) for one in self.layers):
            return []
        own = self.asked | {id(p.value) for _, p, _ in self.nested() if p.form is Form.OMITTED}
        near = (one for layer in self.layers for _, one in objects.held(layer))
        found = [one for one in near if has_groups(one) and id(one) not in own]
        return found if is_stateful(self.target) else []

    def current(self) -> Any:
        """What its `load_state_dict` would take to stay as it is, but for the parts."""
        if self.is_entry or not (self.holds_trained and self.is_direct):
            return self.own
        if any(map(is_zero, self.layers)):
            raise UnsupportedError(
                "A ZeroRedundancyOptimizer cannot be saved or loaded without the names of its "
                "parameters.",
                "Put its model in the state, and take it out of any PerRank.",
            )
        return self.target.state_dict()

    def state_dict(self) -> Any:
        """All of its state, but for what is saved as an entry."""
        saved = self.current()
        left_out = [dotted(at) for at, part, _ in self.nested() if part.form is Form.OMITTED]
        if (left_out := [*left_out, *self.omitted.attributes]) and not isinstance(saved, dict):
            raise UnsupportedError(
                f"{type(self.target).__name__} keeps state in {left_out[0]}, which its "
                "state_dict() leaves out.",
                "Have state_dict() return a dict.",
            )
        for path, _, holder in self.nested():
            saved = tree.replaced(saved, path, None if holder.is_entry else holder.state_dict())
        for attribute in self.omitted.attributes.values():
            attribute.require_data()
        values = self.omitted.values()
        return saved | {KEY: self.references.written(values)} if values else saved

    def load(self, own: Any) -> None:
        """Hand the object its own state, once its parts have theirs."""
        own = self.references.resolved(own) if self.is_stepper else own
        with lending() as lend:
            if is_stateful(self.target):
                self._call_load(self._with_parts(own, lend))
            else:
                for name, value in self._with_parts(own, lend).items():
                    Attribute(self.target, name).put(value)

    def _with_parts(self, own: Any, lend: Callable[[Any], Any]) -> Any:
        for path, part in self.parts.items():
            if part.form is not Form.OMITTED:
                value = part.value if part.form is Form.ITSELF else lend(part.value)
                own = tree.replaced(own, path, value)
        return own

    def announce(self) -> None:
        """Run a wrapper's `load_state_dict` for what else it does, once its core is filled."""
        result, answers = self._asked
        asked = [one.value for one in answers if one.result is result]
        core = self.module or next(filter(is_zero, asked), asked[0])
        if core is not self.target:
            with lending() as lend:
                self._call_load(lend(core))

    def _call_load(self, state: object) -> None:
        if not is_torchs(self.target):  # it may replay a data loader for minutes
            collector.end_pause()
        self.target.load_state_dict(state)


def _is_code(value: object) -> bool:
    """A function, a loss or a transform. An early stopper is called too, and has state."""
    if not callable(value) or objects.holds_trained(value):
        return False
    has_state = is_stateful(value) or usage.of_method(type(value), "__call__").advanced
    return not (objects.attributes(value) and has_state)


def is_live(value: object) -> bool:
    """Whether it is filled in place, and not replaced as a value is."""
    return isinstance(value, PerRank) or is_stateful(value) or objects.holds_trained(value)
