"""Builders for the standard library's plain values, and torch's small ones."""

from __future__ import annotations

import datetime
import pathlib
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any

from reshard.core.values import LAYOUTS, Opaque, Size, TorchConstant
from reshard.formats.codecs.pickle_reader.objects import Builder, Objects

_SEQUENCES = (list, tuple)
_INT = frozenset({int})
FACTORIES: dict[str, Any] = {
    f"builtins.{t.__name__}": t for t in (list, dict, set, tuple, int, float, str, bool)
}
FACTORIES |= {f"collections.{t.__name__}": t for t in (OrderedDict, Counter, deque)}
_PATHS = {
    "Path": pathlib.Path,
    "PosixPath": pathlib.Path,
    "PurePosixPath": pathlib.PurePosixPath,
    "WindowsPath": pathlib.PureWindowsPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}


def raw_bytes(data: object) -> Any:
    """Python 2 pickled bytes as strings."""
    return data.encode("utf-8", "surrogateescape") if type(data) is str else data


def _of(cls: Any, *kinds: type) -> Builder:
    """Call `cls`, provided that every argument is exactly one of `kinds`."""
    return lambda _, *args: cls(*args) if all(type(a) in kinds for a in args) else NotImplemented


def _set(objects: Objects, items: Any = ()) -> Any:
    return objects.add(set(), items) if type(items) in _SEQUENCES else NotImplemented


def _frozenset(objects: Objects, items: object = ()) -> Any:
    return frozenset(_set(objects, items)) if type(items) in _SEQUENCES else NotImplemented


def _mapping(cls: type) -> Builder:
    def build(objects: Objects, items: Any = ()) -> Any:
        if type(items) not in (dict, *_SEQUENCES):
            return NotImplemented
        pairs = items.items() if type(items) is dict else items
        return objects.set_items(cls(), [part for key, value in pairs for part in (key, value)])

    return build


def _defaultdict(_: Objects, factory: Any = None) -> dict:
    if factory is None:
        return defaultdict()
    known = type(factory) is Opaque and factory.args is None and factory.name in FACTORIES
    return defaultdict(FACTORIES[factory.name]) if known else NotImplemented


def _deque(_: Objects, items: Any = (), maxlen: Any = None) -> deque:
    return deque(items, maxlen) if type(items) in _SEQUENCES else NotImplemented


def _encode(_: Objects, text: Any, encoding: object = None) -> bytes:
    """How protocols 0 to 2 spell bytes. Looking up any other codec would import a module."""
    latin = type(text) is type(encoding) is str and encoding in ("latin1", "latin-1")
    return text.encode("latin1") if latin else NotImplemented


def _bytearray(objects: Objects, data: object = b"", encoding: object = None) -> bytearray:
    data = data if encoding is None else _encode(objects, data, encoding)
    return bytearray(data) if type(data) is bytes else NotImplemented


def _moment(cls: Any) -> Builder:
    def build(_: Objects, packed: Any, *zone: Any) -> Any:
        if type(packed) not in (bytes, str) or any(type(z) is not datetime.timezone for z in zone):
            return NotImplemented
        made = cls(raw_bytes(packed), *zone)
        cls.fromisoformat(made.isoformat())  # the packed form is taken unchecked
        return made

    return build


def _getattr(objects: Objects, owner: object, name: object, *default: object) -> object:
    """A nested class or an enum's member. It only makes a longer name."""
    if type(owner) is Opaque and owner.args is None and type(name) is str and not default:
        return objects.member(owner, name)
    return NotImplemented


def _reconstructor(objects: Objects, cls: object, base: object, content: object) -> object:
    """How protocols 0 and 1 spell `cls.__new__(cls)`."""
    if content is None:
        return objects.call(cls, (), False)
    if type(content) is dict:
        items = [part for pair in content.items() for part in pair]
        return objects.set_items(objects.call(cls, (), False), items)
    if type(content) is list:
        made = objects.call(cls, (), False)
        objects.append(made, content)
        return made
    return objects.call(cls, (content,), False)


def _size(_: Objects, sizes: Any = ()) -> Size:
    if type(sizes) in _SEQUENCES and _INT.issuperset(map(type, sizes)):
        return Size(sizes)
    return NotImplemented


def _device(_: Objects, kind: object, number: object = None) -> TorchConstant:
    if type(kind) is not str or type(number) not in (int, type(None)):
        return NotImplemented
    return TorchConstant("device", kind if number is None else f"{kind}:{number}")


def _layout(_: Objects, name: Any) -> TorchConstant:
    name = str.removeprefix(name, "torch.")
    return TorchConstant("attribute", name) if name in LAYOUTS else NotImplemented


BUILDERS: dict[str, Builder] = {
    "builtins.set": _set,
    "builtins.frozenset": _frozenset,
    "builtins.dict": _mapping(dict),
    "builtins.list": _of(list, *_SEQUENCES),
    "builtins.tuple": _of(tuple, *_SEQUENCES),
    "builtins.bytes": _of(bytes, bytes, list),
    "builtins.bytearray": _bytearray,
    "builtins.complex": _of(complex, float, int),
    "builtins.range": _of(range, int),
    "builtins.slice": _of(slice, int, type(None)),
    "builtins.getattr": _getattr,
    "_codecs.encode": _encode,
    "copyreg._reconstructor": _reconstructor,
    "collections.OrderedDict": _mapping(OrderedDict),
    "collections.Counter": _mapping(Counter),
    "collections.defaultdict": _defaultdict,
    "collections.deque": _deque,
    "argparse.Namespace": _of(Namespace),
    "types.SimpleNamespace": _of(SimpleNamespace),
    "datetime.date": _moment(datetime.date),
    "datetime.time": _moment(datetime.time),
    "datetime.datetime": _moment(datetime.datetime),
    "datetime.timedelta": _of(datetime.timedelta, int),
    "datetime.timezone": _of(datetime.timezone, datetime.timedelta, str),
    "torch.Size": _size,
    "torch.device": _device,
    "torch.serialization._get_layout": _layout,
    "torch.torch_version.TorchVersion": _of(str, str),
    **{
        f"{module}.{name}": _of(cls, str)
        for module in ("pathlib", "pathlib._local")
        for name, cls in _PATHS.items()
    },
}
