"""fsspec's URLs, such as `zip://model.pt::simplecache::s3://bucket/a.zip`, link by link."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem

from reshard.core import secrecy
from reshard.storage.archives import ArchivePlace, Tar, Zip
from reshard.storage.caches import CachedPlace, cache_folder
from reshard.storage.clients import Client, packages_of
from reshard.storage.places import Place
from reshard.storage.remote import RemotePlace
from reshard.storage.s3 import S3Place, with_connections
from reshard.storage.web import WebPlace

Options = Mapping[str, Any]

_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_ARCHIVES = {"tar": Tar, "zip": Zip}


def resolve(url: str, options: Options, locate: Callable[[str, Options], Place]) -> Place:
    """`locate` is called for what a cache or an archive lies on."""
    first, _, rest = url.partition("::")
    protocol, _, path = first.partition("://")
    if protocol not in (*_CACHES, *_ARCHIVES):
        return _through_a_client(url, options)
    # As in fsspec, options go under the name of their link, and loose ones are the first link's.
    below = {name: options[name] for name in map(_protocol, rest.split("::")) if name in options}
    own = {**fsspec.config.conf.get(protocol, {}), **options.get(protocol, {}), **options}
    if not rest:  # the options may name what lies below
        target = path if protocol in _CACHES else own.get("fo")
        if "fs" in own or not isinstance(target, str | os.PathLike):
            return _through_a_client(url, options)
        rest, below = os.fspath(target), own.get("target_options") or {}
        if "://" not in rest and own.get("target_protocol"):
            rest = f"{own['target_protocol']}://{rest}"
    inner = locate(rest, below)
    if protocol in _ARCHIVES:
        return ArchivePlace(_ARCHIVES[protocol](inner.pinned(), own.get("compression")), path)
    origin = " ".join(urlsplit(link).netloc for link in rest.split("::"))
    return CachedPlace(inner, cache_folder(own.get("cache_storage", "TMP")), origin)


def _protocol(link: str) -> str:
    return link.partition("://")[0] if "://" in link or link.isalpha() else "file"


def _through_a_client(url: str, options: Options) -> Place:
    # A cache below another kind of link is passed over, since it would serve old bytes.
    first, *rest = url.split("::")
    caches = [name for name in map(_protocol, rest) if name in _CACHES]
    url = "::".join([first, *(link for link in rest if _protocol(link) not in _CACHES)])
    fs, path = fsspec.url_to_fs(url, **{k: v for k, v in options.items() if k not in caches})
    while isinstance(fs, CachingFileSystem | DirFileSystem):
        fs, path = fs.fs, fs._join(path) if isinstance(fs, DirFileSystem) else path
        path = fs._strip_protocol(path)
    packages, secrets = packages_of(fs), secrecy.secrets_of(url, [options, fs.storage_options])
    if "huggingface_hub" in packages:
        from reshard.storage.hub import HubClient, HubPlace

        return HubPlace(HubClient(fs, secrets), path)
    if hasattr(fs, "encode_url"):  # the HTTP client, whose module needs aiohttp
        return WebPlace(Client(fs, secrets), path)
    if "s3fs" in packages:
        return S3Place(Client(with_connections(fs), secrets), path)
    return RemotePlace(Client(fs, secrets), path)
