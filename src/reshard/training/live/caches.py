"""Attributes that the first step works out from settings, which makes them settings too.

    if self.table is None:
        self.table = linspace(self.peak, 0, self.length)

They are stored like state, since the first step may draw random numbers. With them goes a
fingerprint of those settings, so that a target with other settings can work out its own.
"""

from __future__ import annotations

import dis
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import CodeType

import numpy as np
import torch

from reshard.core import tree
from reshard.core.index import fingerprint_of
from reshard.training.live import objects, usage

Code = Sequence[dis.Instruction]

_GROUPS = "param_groups"
_OVER_GROUPS = _GROUPS, "FOR_ITER"
_VARIABLES, _STORES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE"), ("STORE_FAST", "STORE_DEREF")
# What is reached through these changes in training.
_TRAINED = {"params", "state", "grad"}


@dataclass(frozen=True)
class Cache:
    #: The names and strings in the code that fills it.
    named: frozenset[str]

    @property
    def is_of_groups(self) -> bool:
        return _GROUPS in self.named

    def fingerprint(self, owner: object) -> int:
        found = ((name, _as_text(value)) for name, value in self.inputs(owner))
        return fingerprint_of(sorted(pair for pair in found if pair[1]))

    def inputs(self, owner: object, depth: int = 3) -> Iterator[tuple[str, object]]:
        """The values that the code may read, in the owner and in a config that it holds."""
        for name, held in objects.attributes(owner).items() if depth else ():
            if name in self.named and name != _GROUPS and not objects.holds_trained(held):
                for path, leaf in tree.leaves(held, (name,)):
                    yield tree.dotted(path), leaf
                    yield from self.inputs(leaf, depth - 1)

    def is_of_settings(self, owner: object) -> bool:
        """A tensor of several elements may be a parameter, or a copy of one."""
        values = [value for _, value in self.inputs(owner)]
        has_weights = any(
            torch.is_tensor(one) and (one.ndim or one.requires_grad) for one in values
        )
        return not has_weights and (self.is_of_groups or any(map(_as_text, values)))


def _as_text(value: object) -> str:
    """Empty for what is no plain setting, such as a device or a function."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return repr(value.tolist())
    return repr(value) if isinstance(value, int | float | str) else ""


def of(owner: object) -> dict[str, Cache]:
    """By the attribute's name."""
    held, code = objects.attributes(owner), usage.at_work(type(owner), torchs=True)
    changed = (code.assigned | code.edited) - usage.set_by_caller(type(owner)) - {_GROUPS}
    moving = {name for name in changed if not objects.holds_trained(held.get(name))}
    moving |= usage.counted_in_groups(owner) | _TRAINED
    return {
        name: cache
        for name, cache in _filled_once(type(owner)).items()  # type: ignore[arg-type]
        if cache.named.isdisjoint(moving) and cache.is_of_settings(owner)
    }


@lru_cache(maxsize=512)
def _filled_once(cls: type) -> dict[str, Cache]:
    """What only one block gives a value, each with the names that this value depends on."""
    stepping = usage.of_method(cls, "step").named | {"step"}
    blocks: list[tuple[set[str], set[str]]] = []
    writes = Counter(usage.at_work(cls, torchs=True).edited)
    for method in {name for base in cls.__mro__ for name in vars(base)} - usage.RESTORING:
        for _, code in usage.definitions(cls, method):
            operations, me = usage.operations_of(code), next(iter(code.co_varnames), "")
            writes.update(_written(operations))
            for block in _guarded(operations) if method in stepping else ():
                if named := _inputs(cls, block, me, _group_variables(operations)):
                    blocks.append(({o.argval for o in block if o.opname == "STORE_ATTR"}, named))
                    writes.subtract(_written(block))
    kept = {n: named for own, named in blocks if not any(map(writes.get, own)) for n in own}
    return {  # one cache may be made of another
        name: Cache(frozenset(named.union(*(kept.get(one, ()) for one in named)) - kept.keys()))
        for name, named in kept.items()
    }


def _written(operations: Code) -> Iterator[str]:
    """Attributes that get anything but None, or whose own methods may change them."""
    for at, (before, one) in enumerate(pairwise(operations)):
        value = operations[at - 1]
        if one.opname == "STORE_ATTR" and (value.opname, value.argval) != ("LOAD_CONST", None):
            yield one.argval
        elif before.opname == "LOAD_ATTR" and one.opname in usage.LOADS:
            yield before.argval


def _guarded(operations: Code) -> Iterator[Code]:
    """The blocks that run if, and only if, an attribute that they assign is found to be unset."""
    reach = 0  # of the conditions so far
    for at, jump in enumerate(operations):
        if jump.opname.startswith("RETURN"):
            return
        if "POP_JUMP" not in jump.opname:
            continue
        tested = {
            one.argval for one in operations[max(at - 5, 0) : at] if one.opcode not in dis.hasjrel
        }
        block = [one for one in operations[at + 1 :] if one.offset < jump.argval]
        sides: list[Code] = [block]
        if block and block[-1].opname.startswith("RETURN"):  # `if self.table: return self.table`
            sides.append(operations[at + 1 + len(block) :])
        for side in sides if reach <= jump.offset else ():
            if any(one.opname == "STORE_ATTR" and one.argval in tested for one in side):
                yield side
                break
        reach = max(reach, jump.argval)


def _group_variables(operations: Code) -> set[str]:
    """The `group` of each `for group in optimizer.param_groups`."""
    loops = zip(operations, operations[2:], operations[3:])
    found = (store for load, loop, store in loops if (load.argval, loop.opname) == _OVER_GROUPS)
    return {usage.names_in(store)[0] for store in found}


def _inputs(cls: type, block: Code, me: str, groups: set[str]) -> set[str] | None:
    """None if it reads any other variable from before, or does more than set its attributes."""
    named: set[str] = set()
    own = {me, *(usage.names_in(one)[0] for one in block if one.opname.startswith(_STORES))}
    for before, one in zip([block[0], *block], block):
        is_own = usage.names_in(before)[-1] == me
        if one.opname == "STORE_SUBSCR" or (one.opname == "STORE_ATTR" and not is_own):
            return None
        if isinstance(one.argval, CodeType):
            named |= {*one.argval.co_names, *(c for c in one.argval.co_consts if type(c) is str)}
        elif one.opname == "POP_TOP" and before.opname.startswith("CALL"):
            return None
        elif any(kind in one.opname for kind in _VARIABLES):
            if (outer := set(usage.names_in(one)) - own) - groups:
                return None
            named |= {_GROUPS} if outer else set()
        elif one.opname in (*usage.LOADS, "LOAD_CONST") and type(one.argval) is str:
            called = usage.of_method(cls, one.argval) if is_own else usage.Usage()
            if called.assigned or called.edited:
                return None
            named |= {one.argval, *called.named}
    return named
