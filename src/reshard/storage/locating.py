"""From a path or a URL to the `Place` that it names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from reshard.core.errors import UnsupportedError
from reshard.storage.local import LocalPlace
from reshard.storage.places import Place


def locate(path: Any, storage_options: Mapping[str, Any] | None = None) -> Place:
    """The place that a user's path or fsspec URL names."""
    if isinstance(path, Place):
        return path
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise UnsupportedError(f"Expected a path or a URL, not {path!r:.80}.")
    text = os.fsdecode(path).removeprefix("file://").removeprefix("local://")
    if "://" in text:
        from reshard.storage.remote import RemotePlace  # fsspec is slow to import

        return RemotePlace.from_url(text, storage_options or {})
    return LocalPlace.from_path(text)
