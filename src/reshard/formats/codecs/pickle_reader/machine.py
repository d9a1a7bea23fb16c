"""The pickle stack machine, protocols 0 to 5. What names and calls mean is up to `Objects`."""

from __future__ import annotations

import codecs
import pickle as op
import struct
from collections.abc import Callable
from typing import Any

from reshard.core import limits
from reshard.core.values import Opaque
from reshard.formats.codecs.pickle_reader.objects import Objects

_UINT32 = struct.Struct("<I").unpack_from
_INT32 = struct.Struct("<i").unpack_from
_LONGEST_INLINE_OPERAND = 4
_CONSTANTS = {op.NONE[0]: None, op.NEWTRUE[0]: True, op.NEWFALSE[0]: False}


class Machine:
    def __init__(
        self, data: bytes, objects: Objects, persistent: Callable[[Any], Any] | None
    ) -> None:
        self.data, self.objects, self.persistent = data, objects, persistent
        self.at = 0
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self._unfinished: dict[Opaque, int] = {}

    def run(self) -> tuple[Any, int]:
        """The commonest opcodes are inline, which makes a large pickle three times as fast."""
        data, stack, memo, marks = self.data, self.stack, self.memo, self.marks
        push, pop, at = stack.append, stack.pop, 0
        call, set_items = self.objects.call, self.objects.set_items
        finishers, unfinished = self.objects.finishers, self._unfinished
        try:
            while True:
                code = data[at]
                at += 1
                if code == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif code == 0x68:  # BINGET
                    push(memo[data[at]])
                    at += 1
                elif code == 0x72:  # LONG_BINPUT
                    memo[_UINT32(data, at)[0]] = stack[-1]
                    at += 4
                elif code == 0x4B:  # BININT1
                    push(data[at])
                    at += 1
                elif code == 0x28:  # MARK
                    marks.append(len(stack))
                elif code == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif code == 0x81 or code == 0x52:  # NEWOBJ, REDUCE
                    args = pop()
                    made = stack[-1] = call(stack[-1], args, code == 0x52)
                    if type(made) is Opaque and made.name in finishers:
                        unfinished[made] = len(memo)
                elif code == 0x29:  # EMPTY_TUPLE
                    push(())
                elif code == 0x7D:  # EMPTY_DICT
                    push({})
                elif code == 0x86:  # TUPLE2
                    last = pop()
                    stack[-1] = (stack[-1], last)
                elif code == 0x75:  # SETITEMS
                    items = stack[marks[-1] :]
                    del stack[marks.pop() :]
                    set_items(stack[-1], items)
                elif code == 0x62:  # BUILD
                    if type(target := stack[-2]) is Opaque and target not in unfinished:
                        target.state = pop()
                    else:
                        self.build()
                elif code == 0x6A:  # LONG_BINGET
                    push(memo[_UINT32(data, at)[0]])
                    at += 4
                elif code == 0x4D:  # BININT2
                    push(data[at] | data[at + 1] << 8)
                    at += 2
                elif code == 0x74:  # TUPLE
                    stack[marks.pop() :] = [tuple(stack[marks[-1] :])]
                elif code == 0x58:  # BINUNICODE
                    start = at + 4
                    at = start + _UINT32(data, at)[0]
                    if at > len(data):
                        raise EOFError("it is cut short")
                    push(data[start:at].decode("utf-8", "surrogatepass"))
                elif code in _CONSTANTS:
                    push(_CONSTANTS[code])
                elif code == 0x4A:  # BININT
                    push(_INT32(data, at)[0])
                    at += 4
                elif code == 0x71:  # BINPUT
                    memo[data[at]] = stack[-1]
                    at += 1
                elif code == 0x2E:  # STOP
                    return stack.pop(), at
                elif step := _STEPS[code]:
                    self.at = at
                    step(self)
                    at = self.at
                else:
                    raise ValueError(f"unknown opcode {code:#04x} at byte {at - 1}")
        except (IndexError, struct.error):
            if at + _LONGEST_INLINE_OPERAND > len(data):
                raise EOFError("it is cut short") from None
            raise

    def take(self, length: int) -> bytes:
        start = self.at
        self.at = stop = start + length
        if stop > len(self.data):
            raise EOFError("it is cut short")
        return self.data[start:stop]

    def counted(self, width: int) -> bytes:
        self.at = start = self.at + width
        return self.take(int.from_bytes(self.data[start - width : start], "little"))

    def line(self) -> bytes:
        end = self.data.find(b"\n", self.at)
        return self.take((end if end >= 0 else len(self.data)) + 1 - self.at)[:-1]

    def marked(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def last(self, count: int) -> list[Any]:
        items = self.stack[-count:]
        if len(items) < count:
            raise ValueError("the stack is empty")
        del self.stack[-count:]
        return items

    def integer(self, digits: bytes) -> bytes:
        limits.check(self.objects.where, "an integer's length", len(digits), limits.INTEGER_BYTES)
        return digits

    def build(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        if type(target) is not Opaque:
            self.objects.set_attributes(target, state)
            return
        target.state = state
        if target in self._unfinished:
            slot = self._unfinished.pop(target)
            self.stack[-1] = self.objects.finish(target)
            for number in (slot, slot + 1):  # Python 2 counted from one
                if self.memo.get(number) is target:
                    self.memo[number] = self.stack[-1]

    def pop(self) -> None:
        at_mark = self.marks and self.marks[-1] == len(self.stack)
        (self.marks if at_mark else self.stack).pop()

    def outside(self, reference: object) -> object:
        if self.persistent is None:
            raise ValueError("it refers to data outside itself")
        return self.persistent(reference)


_Step = Callable[[Machine], Any]


def _pushing(value: _Step) -> _Step:
    return lambda m: m.stack.append(value(m))


def _text(width: int, errors: str = "surrogatepass") -> _Step:
    return lambda m: m.stack.append(m.counted(width).decode("utf-8", errors))


def _long(width: int) -> _Step:
    return _pushing(lambda m: int.from_bytes(m.integer(m.counted(width)), "little", signed=True))


def _decimal(m: Machine) -> int:
    digits = m.integer(m.line())
    return digits == b"01" if digits in (b"00", b"01") else int(digits.removesuffix(b"L"))


def _quoted(m: Machine) -> str:
    return codecs.escape_decode(m.line()[1:-1])[0].decode("utf-8", "surrogateescape")  # type: ignore[attr-defined,unused-ignore]


def _filling(method: Callable[[Objects, Any, list], Any], count: int = 0) -> _Step:
    """Put the last `count` items, or all since the mark, into the container below them."""

    def step(m: Machine) -> None:
        items = m.last(count) if count else m.marked()
        method(m.objects, m.stack[-1], items)

    return step


def _named(m: Machine) -> object:
    return m.objects.named(m.line().decode(), m.line().decode())


def _instance(m: Machine) -> object:
    cls, *args = m.marked()
    return m.objects.call(cls, tuple(args))


def _new_with_keywords(m: Machine) -> object:
    cls, args, keywords = m.last(3)
    return m.objects.call(cls, args, False, keywords)


def _put(m: Machine) -> None:
    m.memo[int(m.line()[:10])] = m.stack[-1]


_BY_OPCODE: dict[bytes, _Step] = {
    op.PROTO: lambda m: m.take(1),
    op.FRAME: lambda m: m.take(8),
    op.READONLY_BUFFER: lambda m: None,
    op.POP: Machine.pop,
    op.POP_MARK: Machine.marked,
    op.DUP: lambda m: m.stack.append(m.stack[-1]),
    op.PUT: _put,
    op.GET: _pushing(lambda m: m.memo[int(m.line()[:10])]),
    op.INT: _pushing(_decimal),
    op.LONG: _pushing(_decimal),
    op.LONG1: _long(1),
    op.LONG4: _long(4),
    op.FLOAT: _pushing(lambda m: float(m.line())),
    op.BINFLOAT: _pushing(lambda m: struct.unpack(">d", m.take(8))[0]),
    # Python 2's strings may be text or bytes, and this decoding can be undone.
    op.STRING: _pushing(_quoted),
    op.SHORT_BINSTRING: _text(1, "surrogateescape"),
    op.BINSTRING: _text(4, "surrogateescape"),
    op.UNICODE: _pushing(lambda m: m.line().decode("raw-unicode-escape")),
    op.SHORT_BINUNICODE: _text(1),
    op.BINUNICODE8: _text(8),
    op.SHORT_BINBYTES: _pushing(lambda m: m.counted(1)),
    op.BINBYTES: _pushing(lambda m: m.counted(4)),
    op.BINBYTES8: _pushing(lambda m: m.counted(8)),
    op.BYTEARRAY8: _pushing(lambda m: bytearray(m.counted(8))),
    op.TUPLE3: lambda m: m.stack.append(tuple(m.last(3))),
    op.EMPTY_LIST: lambda m: m.stack.append([]),
    op.LIST: _pushing(Machine.marked),
    op.APPEND: _filling(Objects.append, 1),
    op.APPENDS: _filling(Objects.append),
    op.DICT: _pushing(lambda m: m.objects.set_items({}, m.marked())),
    op.SETITEM: _filling(Objects.set_items, 2),
    op.EMPTY_SET: lambda m: m.stack.append(set()),
    op.ADDITEMS: _filling(Objects.add),
    op.FROZENSET: _pushing(lambda m: frozenset(m.objects.add(set(), m.marked()))),
    op.GLOBAL: _pushing(_named),
    op.STACK_GLOBAL: _pushing(lambda m: m.objects.named(*m.last(2))),
    op.NEWOBJ_EX: _pushing(_new_with_keywords),
    op.INST: _pushing(lambda m: m.objects.call(_named(m), tuple(m.marked()))),
    op.OBJ: _pushing(_instance),
    op.PERSID: _pushing(lambda m: m.outside(m.line().decode())),
    op.BINPERSID: _pushing(lambda m: m.outside(m.stack.pop())),
}
_STEPS = [_BY_OPCODE.get(bytes([code])) for code in range(256)]
