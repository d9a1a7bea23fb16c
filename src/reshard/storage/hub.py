"""Places on the Hugging Face Hub, whose API allows few calls a minute.

A checkpoint in a repository is read at one commit. Files cannot change there, so each folder is
listed once for all ranks, and a push during the read cannot mix two versions.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from time import sleep
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from reshard.core.errors import StorageError
from reshard.core.progress import log
from reshard.storage.clients import Client
from reshard.storage.places import Entries, Place, tidy
from reshard.storage.remote import RemotePlace
from reshard.storage.threads import Lock

_TOO_MANY = 429
# The Hub counts calls in windows of five minutes, so this outlasts one.
_MOST_SECONDS, _MOST_TRIES = 330, 9
_PASSING = (500, 502, 503, 504)


class HubClient(Client):
    def call(self, function: Callable[..., Any], *args: object, **options: Any) -> Any:
        return _patiently(super().call, function, *args, **options)

    def _forget(self, path: str) -> None:
        self.fs.invalidate_cache(path)  # forgetting that the repository exists would cost a call


class HubPlace(RemotePlace):
    """In a bucket, or in a repository as it is at each moment."""

    def pinned(self, survey: Any = None) -> Place:
        if self.path.startswith("buckets/"):
            return self
        if survey is None:
            with self._errors("look at"):
                try:
                    survey = self._newest()
                except FileNotFoundError:
                    return self
        return PinnedPlace(self.client, self.path, survey, Lock())

    def _newest(self) -> Commit:
        self.client.call(self.fs.invalidate_cache)  # it also remembers what did not exist
        found = self.client.call(self.fs.resolve_path, self.path)
        about = {"repo_id": found.repo_id, "repo_type": found.repo_type}
        sha = _patiently(self._api().repo_info, **about, revision=found.revision).sha
        root = self.path.removesuffix(found.path_in_repo).rstrip("/")
        return Commit(root, about | {"revision": sha})

    def _api(self) -> HfApi:
        return HfApi(endpoint=self.fs.endpoint, token=self.fs.token)

    def _url(self) -> str:
        return self.client.call(self.fs.url, self.path)

    def _read(self, start: int, stop: int) -> bytes:
        """Not through the client, so that threads need not take turns and no API is asked."""

        def get() -> bytes:
            response = http_backoff(
                "GET",
                url,
                headers=build_hf_headers(token=self.fs.token)
                | {"Range": f"bytes={start}-{stop - 1}"},
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                retry_on_status_codes=_PASSING,
            )
            if response.status_code == 404:
                raise FileNotFoundError(self.path)
            hf_raise_for_status(response)
            return response.content

        with self._reading():
            url = self._url()
            return _patiently(get)


@dataclass(frozen=True)
class Commit:
    #: The start of the paths in this repository, as the user spelt it.
    root: str
    #: The arguments that name it to the API.
    named: dict[str, Any]
    #: The folders listed so far: each file's size and hash, and None for a folder.
    folders: dict[str, dict[str, tuple[int, str] | None]] = field(default_factory=dict)


class PinnedPlace(HubPlace):
    def __init__(self, client: Client, path: str, commit: Commit, lock: Lock) -> None:
        super().__init__(client, path)
        self._commit, self._lock = commit, lock
        self._inside = self.path.removeprefix(commit.root).strip("/")

    def _at(self, path: str) -> RemotePlace:
        if not f"{path}/".startswith(f"{self._commit.root}/"):  # nothing lies above a repository
            path = self._commit.root
        return PinnedPlace(self.client, path, self._commit, self._lock)

    def pinned(self, survey: object = None) -> Place:
        return self

    def survey(self) -> Commit:
        if self.kind() == "folder":
            with self._errors("list"), self._lock:
                self._list(self._inside, recursive=True)
        return self._commit

    def _list(self, folder: str, recursive: bool = False) -> None:
        def ask() -> list[Any]:
            named = self._commit.named
            return list(
                self._api().list_repo_tree(**named, path_in_repo=folder, recursive=recursive)
            )

        found: dict[str, dict[str, tuple[int, str] | None]] = {folder: {}}
        with suppress(EntryNotFoundError):
            for entry in _patiently(ask):
                above, _, name = entry.path.rpartition("/")
                is_file = hasattr(entry, "blob_id")
                found.setdefault(above, {})[name] = (entry.size, entry.blob_id) if is_file else None
        self._commit.folders.update(found)

    def _listing(self, folder: str) -> dict[str, tuple[int, str] | None]:
        known = self._commit.folders
        above, _, name = folder.rpartition("/")
        if folder and above in known and known[above].get(name, ()) is not None:
            return {}  # it is a file, or nothing
        with self._lock:
            if folder not in known:
                self._list(folder)
        return known[folder]

    def _info(self) -> dict[str, Any]:
        above, _, name = self._inside.rpartition("/")
        if not name:
            return {"type": "directory"}
        if name not in (listed := self._listing(above)):
            raise FileNotFoundError(self.path)
        if (file := listed[name]) is None:
            return {"type": "directory"}
        return {"type": "file", "size": file[0], "blob_id": file[1]}

    def entries(self) -> Entries:
        with self._errors("list"):
            listed = self._listing(self._inside)
        return tidy({name: file[0] if file else None for name, file in listed.items()})

    def _url(self) -> str:
        return hf_hub_url(**self._commit.named, filename=self._inside, endpoint=self.fs.endpoint)


def _patiently(function: Callable[..., Any], *args: object, **options: Any) -> Any:
    """Call again after "too many requests", when the Hub says to, for a bounded time."""
    waited = 0.0
    for tries in count(1):
        try:
            return function(*args, **options)
        except Exception as error:
            response: Any = getattr(error, "response", None)
            if getattr(response, "status_code", None) != _TOO_MANY:
                raise
            wait = _seconds_asked(response.headers, otherwise=2 ** (tries - 1))
            if tries == _MOST_TRIES or waited + wait > _MOST_SECONDS:
                raise StorageError(
                    f"The Hub answers 429, too many requests, after {waited:.0f} s of waiting, and "
                    f"asks for {wait:.0f} s more.",
                    "Try again later. With a token (HF_TOKEN) the limit is higher.",
                ) from error
        log.warning("The Hub answers 429, too many requests. Trying again in %.0f s.", wait)
        sleep(wait)
        waited += wait


def _seconds_asked(headers: Mapping[str, str], otherwise: int) -> int:
    if (after := headers.get("Retry-After", "")).isdecimal():
        return int(after)
    reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return int(reset[1]) if reset else otherwise
