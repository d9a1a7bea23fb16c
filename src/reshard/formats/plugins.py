"""Formats that other packages add, through the entry point group `reshard.formats`.

A plugin is a function of a path. It returns None for what is not its own, and otherwise a tree
of dicts, lists and plain values whose tensors are numpy, torch or lazy ones.
"""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from reshard.core import dtypes, lazy, secrecy, torch_bridge, tree
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.index import Index
from reshard.storage.places import Place

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


def read(place: Place) -> Index | None:
    with secrecy.concealing(place.secrets):
        return _read(place)


def _read(place: Place) -> Index | None:
    for plugin in _installed(tuple(sys.path)):
        try:
            found = plugin.load()(place.url)
            if found is not None:
                found = tree.plain(found)
                tree.check_size(found, place)
                return Index(tree.map_leaves(found, _leaf), plugin.name, str(place))
        except ReshardError:
            raise
        except Exception as error:
            package = plugin.dist.name if plugin.dist else plugin.module
            raise UnsupportedError(
                f"the format plugin {plugin.name!r} ({plugin.value}) failed: "
                f"{type(error).__name__}: {secrecy.redacted(str(error), place.secrets)}.",
                f"Update or uninstall the package {package}.",
                place,
            ) from error
    return None


@lru_cache(1)
def _installed(search_path: tuple[str, ...]) -> list[EntryPoint]:
    """Scanned once, unless the search path changes."""
    from importlib.metadata import entry_points

    return sorted(entry_points(group="reshard.formats"), key=lambda plugin: plugin.name)


def _leaf(value: object) -> object:
    is_tensor = isinstance(value, np.ndarray) and dtypes.is_known(value.dtype)
    return lazy.as_lazy(value) if is_tensor or torch_bridge.is_tensor(value) else value
