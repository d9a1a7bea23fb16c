"""Reading pickles without running them: plain data is rebuilt, and the rest stays `Opaque`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from reshard.core import tree
from reshard.core.collector import collector_paused
from reshard.core.errors import parsing
from reshard.core.values import Opaque
from reshard.formats.codecs.pickle_reader import arrays, plain
from reshard.formats.codecs.pickle_reader.machine import Machine
from reshard.formats.codecs.pickle_reader.objects import Builder, Objects

_BUILDERS = plain.BUILDERS | arrays.BUILDERS
_PLAIN_NAMES = {*_BUILDERS, *arrays.FINISHERS, *plain.FACTORIES, "numpy.ndarray"}


def unpickle(data: bytes, where: object) -> Any:
    with parsing(where, "pickle"):
        value, _ = run(data, where)
        tree.check_size(value, where)
        return value


def run(
    data: bytes,
    where: object,
    persistent: Callable[[Any], Any] | None = None,
    builders: Mapping[str, Builder] | None = None,
    finishers: Mapping[str, Builder] | None = None,
) -> tuple[Any, int]:
    """The value of the pickle that `data` starts with, and its length. Call it under `parsing`.

    `persistent` resolves its references to data that lies outside it. It raises `EOFError` if the
    pickle goes on past the end of `data`.
    """
    tables = {**_BUILDERS, **(builders or {})}, {**arrays.FINISHERS, **(finishers or {})}
    objects = Objects(where, len(data), *tables)
    with collector_paused():
        return Machine(data, objects, persistent).run()


def rebuilds(module: str, name: str) -> bool:
    """Whether a global in a pickle is part of plain data, which comes back without `allow=`."""
    found = Objects(name, 0, {}, {}).named(module, name)
    return not isinstance(found, Opaque) or module == "ml_dtypes" or found.name in _PLAIN_NAMES
