"""From a path or a URL to the `Place` that it names."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from reshard.core import secrecy
from reshard.core.errors import ReshardError, StorageError, UnsupportedError, printable
from reshard.core.team import Team
from reshard.storage.local import LocalPlace
from reshard.storage.places import Place

_EXTRAS = {"s3": "s3", "s3a": "s3", "hf": "hub"}
_FILE_URI = re.compile(r"(?:file|local):(?://([^/]*)|(?=/))(.*)", re.DOTALL | re.IGNORECASE)
# These chains may end in a plain path.
_CHAIN = re.compile(r"(simplecache|filecache|blockcache|cached|tar|zip)::")


def is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike | Place)


def locate(path: Any, storage_options: Mapping[str, Any] | None = None) -> Place:
    """The place that a user's path or fsspec URL names."""
    if isinstance(path, Place):
        return path
    if not is_path(path) or not os.fspath(path):
        raise UnsupportedError(f"Expected a path or a URL, not {secrecy.redacted(repr(path)):.80}.")
    text = os.fsdecode(path)
    if uri := _FILE_URI.fullmatch(text):
        return LocalPlace.from_path(_unescaped(_on_this_host(uri[1] or "", uri[2], text)))
    if "://" in text or (_CHAIN.match(text) and not os.path.lexists(text)):
        return _remote(text, storage_options or {})
    return LocalPlace.from_path(text)


def pinned_together(
    source: object, storage_options: Mapping[str, Any] | None, team: Team
) -> object:
    """Collective. A path as a place, at rank 0's revision where the storage keeps revisions."""
    if team.size == 1:
        return source
    mine: Place | None = None

    def pin() -> tuple[str, object]:
        nonlocal mine
        mine = locate(source, storage_options) if is_path(source) else None
        if team.rank or mine is None:
            return "", None
        mine = mine.pinned()
        return str(mine), mine.survey()

    where, survey = team.decide(pin, lambda ranks: ranks[:1] * team.size)
    return mine.pinned(survey) if mine and survey and str(mine) == where else mine or source


def _on_this_host(host: str, path: str, uri: str) -> str:
    """fsspec reads `file://a/b` as the relative path `a/b`, and everyone else as `/b` on `a`."""
    if path and host.lower() in ("", "localhost", "127.0.0.1", "[::1]", os.uname()[1].lower()):
        return path
    if not path.strip("/") or os.path.lexists(os.path.expanduser(host)):
        return host + path
    raise UnsupportedError(
        f"{printable(host)} is neither this host nor a folder here.",
        "Write file:///absolute/path, or pass a plain path.",
        uri,
    )


def _unescaped(path: str) -> str:
    """`Path.as_uri` escapes and fsspec does not, so `a%20b` is "a b" unless it exists as it is."""
    parts = PurePath(path).parts
    first = next((at for at, part in enumerate(parts) if unquote(part) != part), None)
    if first is None or os.path.lexists(PurePath(*parts[: first + 1])):
        return path
    return unquote(path, errors="surrogateescape")


def _remote(url: str, options: Mapping[str, Any]) -> Place:
    from reshard.storage import chains  # fsspec is slow to import

    with secrecy.concealing(secrets := secrecy.secrets_of(url, options)):
        try:
            return chains.resolve(url, options, locate)
        except ReshardError:
            raise
        except Exception as error:
            extra = _EXTRAS.get(url.partition("://")[0])
            remedy = "Check the URL and storage_options."
            if isinstance(error, ImportError):
                remedy = f'Install reshard\'s "{extra}" extra.' if extra else "Install its client."
            cause = secrecy.redacted(str(error), secrets)
            raise StorageError(f"cannot open it: {cause}.", remedy, url) from error
