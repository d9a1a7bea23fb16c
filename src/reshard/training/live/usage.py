"""What the methods of a class do with its attributes, read from their bytecode.

Nothing else tells a counter from a setting: both are numbers in `vars()`. A counter is one that a
method changes after construction. What is read or edited is known by name alone, whoever has it.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_SWAPS = ("SWAP", "ROT_THREE")
_COPIES = ("COPY", "DUP_TOP")
# The methods of Python's containers that change them. torch's end in an underscore.
_CHANGING = (
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popleft"),
    *("remove", "setdefault", "update"),
)
_SAVING = ("state_dict", "load_state_dict")
#: The methods that give attributes their first or their saved values.
RESTORING = {"__init__", "__setstate__", *_SAVING}


@dataclass
class Usage:
    named: set[str] = field(default_factory=set)  # every name and string in the code
    assigned: set[str] = field(default_factory=set)  # on `self`
    given: set[str] = field(default_factory=set)  # assigned an argument, as it is
    cleared: set[str] = field(default_factory=set)  # assigned a constant
    counted: set[str] = field(default_factory=set)  # on another object, as in `self.stats.n += 1`
    used: set[str] = field(default_factory=set)  # read, and not just to add to a log or a total
    inherited: set[str] = field(default_factory=set)  # read by a method before it assigns them
    edited: set[str] = field(default_factory=set)  # changed in place
    advanced: set[str] = field(default_factory=set)  # whose new value plainly follows from the old
    stepped: set[str] = field(default_factory=set)  # whose `step` is called
    keys: set[str] = field(default_factory=set)  # assigned in some dict, as in `group["k"] = 1`

    @property
    def carried(self) -> set[str]:
        """What one call leaves for the next. A scratch value is assigned anew before it is read."""
        return self.assigned & self.inherited | self.edited - self.assigned

    def add(self, other: Usage) -> None:
        for name, found in vars(self).items():
            found |= getattr(other, name)


def at_work(cls: type, called: frozenset[str] | None = None, torchs: bool = False) -> Usage:
    """Of the public methods, or the `called` ones, and all that they call.

    Code of torch's own, whose state dicts are complete, counts only with `torchs`.
    """
    if called is None:
        building = of_method(cls, "__init__").named - {"step"} | {"add_param_group"}
        names = {name for base in cls.__mro__ for name, v in vars(base).items() if callable(v)}
        called = frozenset(name for name in names - building if not name.startswith("_"))
    first = frozenset({*called, "__call__"}.difference(_SAVING))
    return _reached(cls, first, ("__init__", *_SAVING), torchs)


def of_helper(cls: type, owner: Usage) -> Usage:
    """Of the methods that the owner calls, and of the owner's own dealings with the helper."""
    counted = owner.counted
    found = Usage(
        assigned={*counted}, inherited={*counted}, advanced={*counted}, used={*owner.used}
    )
    found.add(at_work(cls, frozenset(owner.named)))
    return found


def set_by_caller(cls: type) -> set[str]:
    """What the constructor is told and a setter may replace, while no step changes it."""
    code = at_work(cls)
    moving = code.advanced | code.edited | of_method(cls, "step").assigned
    return code.given - moving - of_method(cls, "__init__").cleared


def counted_in_groups(optimizer: object) -> set[str]:
    """The keys that a step writes, which in a group are state. Only the rate is a setting too."""
    return at_work(type(optimizer)).keys - {"lr"}


def of_method(cls: type, name: str) -> Usage:
    """Of one method, and all that it calls."""
    return _reached(cls, frozenset([name]), ("step", *_SAVING), torchs=True)


@lru_cache(maxsize=512)
def _reached(cls: type, names: frozenset[str], but: tuple[str, ...], torchs: bool) -> Usage:
    total, done = Usage(), frozenset[str]()
    while names:
        done |= names
        named: set[str] = set()
        for base, code in (pair for name in names for pair in definitions(cls, name)):
            named |= (one := _of_code(code)).named
            if torchs or not base.__module__.startswith("torch."):
                total.add(one)
        names = frozenset(named.difference(done, but))
    return total


def definitions(cls: type, name: str) -> Iterator[tuple[type, CodeType]]:
    """The definition that a call finds, and those that it passes on to."""
    upwards = {"super", *(base.__name__ for base in cls.__mro__[1:])}
    for base in (base for base in cls.__mro__ if name in vars(base)):
        member = vars(base)[name]
        function = member.fget if isinstance(member, property) else member
        code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
        if not isinstance(code, CodeType):
            return
        yield base, code
        if upwards.isdisjoint(code.co_names):
            return


@lru_cache(maxsize=2048)
def _of_code(code: CodeType, me: str | None = None) -> Usage:
    """`me` is what the method around this code calls `self`."""
    usage, arguments = Usage(set(code.co_names)), inspect.getargs(code).args
    me = me or next(iter(arguments), None)
    operations = operations_of(code)
    aliases: dict[str, str] = {}  # a local variable, to the attribute that it is a part of
    for at, one in enumerate(operations):
        name = names_in(one)[-1]
        if one.opname == "STORE_ATTR":
            value, owner = _operands(operations[max(at - 2, 0) : at])
            if owner == me:
                usage.assigned.add(name)
                usage.given |= {name} if value in arguments else set()
                usage.cleared |= {name} if value in ("LOAD_CONST", "LOAD_SMALL_INT") else set()
        elif one.opname == "LOAD_CONST" and isinstance(one.argval, str):
            usage.named.add(name)
            usage.inherited |= {name} - usage.assigned  # as in `getattr(self, "count", 0)`
            usage.keys |= {name} if _is_key(operations[at + 1 : at + 3]) else set()
        elif one.opname in LOADS:
            usage.inherited |= {name} - usage.assigned
            is_log = _follow(name, operations[at + 1 :], usage, aliases) in ("append", "extend")
            if operations[at - 1].opname in _COPIES:  # `owner.name += ...`
                is_own = _operands(operations[max(at - 3, 0) : at - 1])[1] == me
                (usage.assigned if is_own else usage.counted).add(name)
            elif not is_log:
                usage.used.add(name)
        elif "LOAD_FAST" in one.opname and name in aliases:
            _follow(aliases[name], operations[at + 1 :], usage, aliases)
    usage.advanced |= usage.assigned & usage.inherited
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            usage.add(_of_code(inner, me))
    return usage


def operations_of(code: CodeType) -> list[dis.Instruction]:
    return [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]


def names_in(operation: dis.Instruction) -> list[str]:
    """From Python 3.13 on, one instruction may store or load two variables."""
    is_pair = operation.opname.count("_FAST") == 2
    return list(operation.argval) if is_pair else [str(operation.argval)]


def _operands(before: Sequence[dis.Instruction]) -> list[str]:
    """Where the two values on top of the stack are from: a variable, or else an instruction."""
    found = ["", ""]
    for one in before:
        is_variable = "LOAD_FAST" in one.opname or one.opname == "LOAD_DEREF"
        found += names_in(one) if is_variable else [one.opname]
    return found[-2:]


def _is_key(after: Sequence[dis.Instruction]) -> bool:
    """Whether a constant is the `k` of `d[k] = v`, or of `d[k] += v`, which copies both."""
    names = [one.opname for one in after]
    return names[:1] in (["STORE_SUBSCR"], ["DUP_TOP_TWO"]) or names == ["COPY", "COPY"]


def _follow(
    name: str, operations: Sequence[dis.Instruction], usage: Usage, aliases: dict[str, str]
) -> str | None:
    """Note what becomes of a value that was just loaded, and of the items that are taken from it.

    Returns the first method or attribute that is asked of it.
    `depth` is how far down the stack it lies: 1 on top, and 0 once it is used up.
    """
    depth, is_augmented, asked = 1, False, None
    for at, one in enumerate(operations):
        if depth == 1 and one.opname in LOADS:
            asked = asked or one.argval
            if one.argval == "step":
                usage.stepped.add(name)
            elif one.argval in _CHANGING or (one.argval[-1] == "_" and one.argval[-2:] != "__"):
                usage.edited.add(name)
                usage.advanced.add(name)
        elif depth == 1 and one.opname.startswith("STORE_FAST"):
            aliases[names_in(one)[0]] = name
        elif depth == 1 and one.opname == "GET_ITER":
            stores = (o for o in operations[at + 2 : at + 5] if "STORE_FAST" in o.opname)
            aliases |= {names_in(store)[0]: name for store in stores}
            break
        elif one.opname == "STORE_SUBSCR" and depth == (3 if is_augmented else 2):
            usage.edited.add(name)
            usage.advanced |= {name} if is_augmented else set()
        is_augmented |= one.opname in _SWAPS
        depth += dis.stack_effect(one.opcode, one.arg, jump=False)
        is_arithmetic = one.opname.startswith("BINARY_") and "SUBSCR" not in one.opname
        if depth < 1 or (depth == 1 and is_arithmetic and one.argrepr != "[]"):
            break
    return asked
