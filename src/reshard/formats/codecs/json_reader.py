"""The one reader of JSON. The caller reports what is malformed, through `errors.parsing`."""

from __future__ import annotations

import json
from typing import Any

from reshard.core import limits
from reshard.core.errors import parsing
from reshard.storage.places import Place


def parse(text: bytes | str, unique: bool = True) -> Any:
    """Of two equal keys Python keeps the last, which is harmless only where none names a tensor."""
    return json.loads(text, object_pairs_hook=_unique if unique else None)


def read(file: Place, what: str = "JSON file", unique: bool = False) -> Any:
    limits.check(file, f"the size of a {what}", file.size(), limits.JSON_BYTES)
    with parsing(file, what):
        return parse(file.read(), unique)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) != len(pairs):
        raise ValueError("a key occurs twice")
    return found
