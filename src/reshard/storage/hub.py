"""Places in a repository of the Hugging Face Hub, whose API allows few calls a minute.

Files are read at the commit that was newest at the first read. They cannot change there, so one
listing serves for all of them, and a push during the read cannot mix two versions.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

from reshard.storage.remote import RemotePlace


class HubPlace(RemotePlace):
    def __init__(self, fs: Any, path: str, pin: Callable[[str], str] | None = None) -> None:
        super().__init__(fs, path)
        if pin is None:
            fs.invalidate_cache()
        self._pin = pin or _pinning(fs)

    def afresh(self) -> HubPlace:
        return HubPlace(self.fs, self.path)

    def _at(self, path: str) -> HubPlace:
        return HubPlace(self.fs, path, self._pin)

    def _info(self) -> dict[str, Any]:
        return self.fs.info(self.path)

    def _stat(self) -> tuple[int, Hashable]:
        return self.fs.info(self._pin(self.path))["size"], None

    def _read(self, start: int, stop: int) -> bytes:
        with self._reading():
            return RemotePlace(self.fs, self._pin(self.path))._read(start, stop)


def _pinning(fs: Any) -> Callable[[str], str]:
    """A function from a path to the same path at one fixed commit."""
    from huggingface_hub import HfApi
    from huggingface_hub.constants import REPO_TYPES_URL_PREFIXES

    commits: dict[tuple, str | None] = {}

    @cache
    def pin(path: str) -> str:
        found = fs.resolve_path(path)
        key = name, kind, revision = found.repo_id, found.repo_type, found.revision
        if key not in commits:
            api = HfApi(endpoint=fs.endpoint, token=fs.token)
            commits.setdefault(key, api.repo_info(name, repo_type=kind, revision=revision).sha)
        return f"{REPO_TYPES_URL_PREFIXES.get(kind, '')}{name}@{commits[key]}/{found.path_in_repo}"

    return pin
