"""From a path or a URL to the `Place` that it names."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from reshard.core.errors import StorageError, UnsupportedError
from reshard.storage.local import LocalPlace
from reshard.storage.places import Place

_EXTRAS = {"s3": "s3", "s3a": "s3", "hf": "hub"}


def locate(path: Any, storage_options: Mapping[str, Any] | None = None) -> Place:
    """The place that a user's path or fsspec URL names."""
    if isinstance(path, Place):
        return path
    if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
        raise UnsupportedError(f"Expected a path or a URL, not {path!r:.80}.")
    text = os.fsdecode(path).removeprefix("file://").removeprefix("local://")
    return _remote(text, storage_options or {}) if "://" in text else LocalPlace.from_path(text)


def _remote(url: str, options: Mapping[str, Any]) -> Place:
    import fsspec  # which is slow to import

    from reshard.storage.hub import HubPlace
    from reshard.storage.remote import RemotePlace

    try:
        fs, path = fsspec.url_to_fs(url, **options)
        in_repository = fs.protocol == "hf" and not path.startswith("buckets/")
        return HubPlace(fs, path) if in_repository else RemotePlace(fs, path)
    except Exception as error:
        extra = _EXTRAS.get(url.partition("://")[0])
        remedy = "Check the URL and storage_options."
        if isinstance(error, ImportError):
            remedy = f'Install reshard\'s "{extra}" extra.' if extra else "Install its client."
        raise StorageError(f"cannot open it: {error}.", remedy, url) from error
