"""Every kind of store, each with a way to change its files behind the client's back."""

import errno
import os
import shutil
import tarfile
import threading
import time
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import fsspec
import hub
import pytest
import stored
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

_LONG_AGO = 1_600_000_000


@dataclass
class Store:
    #: A URL with {} for a name inside the store.
    pattern: str
    #: Makes the store hold just the files of a local folder, as another process would.
    publish: Callable[[Path], None]
    options: dict = field(default_factory=dict)
    replaces: bool = True

    def url(self, name):
        return self.pattern.format(name)


class Setting:
    """What a store is built from. It lasts for one test."""

    def __init__(self, request, stack: ExitStack):
        self.fixture, self.enter = request.getfixturevalue, stack.enter_context
        self.patch, self.temporary = self.fixture("monkeypatch"), self.fixture("tmp_path")
        self.root = self.temporary / "store"
        self.root.mkdir()
        self.published = 0
        self.patch.setenv("NO_PROXY", "127.0.0.1")

    def stamp(self, file):
        """An old time, and a different one each time, spares the wait for a whole second."""
        self.published += 1
        os.utime(file, (_LONG_AGO + self.published,) * 2)

    def mirror(self, folder):
        shutil.rmtree(self.root)
        shutil.copytree(folder, self.root)
        for file in self.root.rglob("*"):
            self.stamp(file)


def _local(setting, scheme=""):
    return Store(f"{scheme}{setting.root}/{{}}", setting.mirror)


def _no_rename(setting, on=_local):
    def unsupported(*args, **kwargs):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    for name in ("rename", "replace", "link"):
        setting.patch.setattr(os, name, unsupported)
    return replace(on(setting), replaces=False)


def through(fs, root, folder):
    if fs.exists(root):
        fs.rm(root, recursive=True)
    fs.pipe({f"{root}/{name}": data for name, data in stored.files(folder).items()})


def _memory(setting):
    fs, root = fsspec.filesystem("memory"), str(setting.root)
    fs.makedirs(root)
    setting.fixture("request").addfinalizer(lambda: fs.exists(root) and fs.rm(root, True))
    return Store(f"memory://{root}/{{}}", partial(through, fs, root))


def _s3(setting):
    s3 = setting.fixture("s3")
    return Store(s3.url("s/{}"), partial(through, s3.fs, f"{s3.name}/s"), s3.options)


def _hub_repository(setting):
    served = setting.enter(hub.serving(setting.patch))
    return Store("hf://org/tiny/{}", lambda f: served.push(stored.files(f)), served.options)


def _hub_bucket(setting):
    served = setting.enter(hub.serving(setting.patch))

    def publish(folder):
        served.bucket = stored.files(folder)

    return Store("hf://buckets/org/b/{}", publish, served.options)


@contextmanager
def web_server(root, ranges=True, lengths=True, pages=True):
    """Gives its address, and a list of the paths whose content it has been asked for."""
    fetched = []

    @Request.application
    def answer(request):
        path = root / request.path[1:]
        if path.is_dir() and not pages:
            return Response("", 403)
        if path.is_dir() and not request.path.endswith("/"):
            return Response("", 301, {"Location": f"{request.path}/"})
        if path.is_dir():
            names = ["..", "?C=N", *(p.name + "/" * p.is_dir() for p in path.iterdir())]
            return Response("".join(f'<a href="{n}">a</a>' for n in names), mimetype="text/html")
        if not path.is_file():
            return Response("", 404)
        fetched.extend([request.path] * (request.method == "GET"))
        if ranges:
            return send_file(path, request.environ, conditional=True)
        data = path.read_bytes()
        response = Response(data if lengths else iter([data]))
        response.last_modified = path.stat().st_mtime
        return response

    server = make_server("127.0.0.1", 0, answer, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.port}", fetched
    server.shutdown()
    server.server_close()


def _http(setting, **abilities):
    address, _ = setting.enter(web_server(setting.root, **abilities))
    return Store(f"{address}/{{}}", setting.mirror)


def pack(folder, file, how):
    if file.suffix == ".zip":
        with zipfile.ZipFile(file, "w", how, compresslevel=0) as archive:
            for name, data in stored.files(folder).items():
                archive.writestr(name, data)
    else:
        with tarfile.open(file, f"w:{how}", **({"compresslevel": 0} if how else {})) as archive:
            archive.add(folder, ".")


def _archive(setting, name, how, on=_local):
    below, packed = on(setting), setting.temporary / "packed"
    packed.mkdir()

    def publish(folder):
        pack(folder, packed / name, how)
        below.publish(packed)

    protocol = "zip" if name.endswith(".zip") else "tar"
    return Store(f"{protocol}://{{}}::{below.url(name)}", publish, _nested(below))


def _nested(store):
    is_chain = "::" in store.pattern or not store.options
    return store.options if is_chain else {store.pattern.partition(":")[0]: store.options}


def _cached(setting, cache, on):
    below = on(setting)
    options = _nested(below) | {cache: {"cache_storage": str(setting.temporary / "cache")}}
    return replace(below, pattern=f"{cache}::{below.pattern}", options=options)


class Disk(LocalFileSystem):
    """The local disk under another name. Subclasses add what other clients do."""

    protocol, cachable = "disk", False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(os.fspath(path).removeprefix("disk://"))


class _OneConnection(Disk):
    """As SFTP and FTP: two calls at once get each other's answers."""

    _user = threading.RLock()

    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name not in ("cat_file", "info", "ls", "open", "rm_file", "mv", "cp_file", "makedirs"):
            return method

        def alone(*args, **kwargs):
            if not self._user.acquire(blocking=False):
                pytest.fail(f"{name} was called during another thread's call")
            try:
                time.sleep(0.001)
                return method(*args, **kwargs)
            finally:
                self._user.release()

        return alone


class _CopyOnly(Disk):
    mv = fsspec.AbstractFileSystem.mv


class _Blobs(AsyncFileSystem):
    """As adlfs: `info` answers from the parent's listing, and a copy goes on after its call."""

    protocol = "disk"
    _strip_protocol = Disk._strip_protocol

    async def _ls(self, path, detail=True):
        if path not in self.dircache:
            found = LocalFileSystem().ls(path, detail=True)
            self.dircache[path] = [info for info in found if _holds_bytes(info["name"])]
        return self.dircache[path]

    async def _info(self, path):
        for info in await self._ls(self._parent(path)):
            if info["name"] == path:
                return info
        raise FileNotFoundError(path)

    def invalidate_cache(self, path=None):
        self.dircache.clear() if path is None else self.dircache.pop(path, None)

    async def _cat_file(self, path, start=None, end=None):
        return LocalFileSystem().cat_file(path, start, end)

    async def _pipe_file(self, path, value):
        LocalFileSystem(auto_mkdir=True).pipe_file(path, value)

    async def _cp_file(self, path, target):
        await self._pipe_file(target, b"")

    async def _rm_file(self, path):
        os.unlink(path)

    def _open(self, path, mode, **options):
        return _Blob(self, path, mode, **options)


class _Blob(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        if final:
            self.fs.pipe_file(self.path, self.buffer.getvalue())
        return final


def _holds_bytes(path):
    return os.path.isfile(path) or any(files for _, _, files in os.walk(path))


def _imitated(setting, client):
    fsspec.register_implementation("disk", client, clobber=True)
    return _local(setting, "disk://")


_file = partial(_local, scheme="file://")

WRITABLE = {
    "local": _local,
    "no rename": _no_rename,
    "memory": _memory,
    "s3": _s3,
    "hub": _hub_repository,
    "hub bucket": _hub_bucket,
    "one connection": partial(_imitated, client=_OneConnection),
    "client on no rename": partial(_no_rename, on=partial(_imitated, client=Disk)),
    "copy and no rename": lambda setting: replace(_imitated(setting, _CopyOnly), replaces=False),
    "listing cache": partial(_imitated, client=_Blobs),
    "simplecache": partial(_cached, cache="simplecache", on=_file),
    "filecache": partial(_cached, cache="filecache", on=_hub_repository),
    "blockcache": partial(_cached, cache="blockcache", on=partial(_imitated, client=_Blobs)),
}
READ_ONLY = {
    "http": _http,
    "http without ranges": partial(_http, ranges=False),
    "http without lengths": partial(_http, ranges=False, lengths=False),
    "tar": partial(_archive, name="a.tar", how=""),
    "tar.gz": partial(_archive, name="a.tar.gz", how="gz"),
    "zip": partial(_archive, name="a.zip", how=zipfile.ZIP_STORED),
    "deflated zip": partial(_archive, name="a.zip", how=zipfile.ZIP_DEFLATED),
    "zip, cached, in s3": partial(
        _archive,
        name="a.zip",
        how=zipfile.ZIP_STORED,
        on=partial(_cached, cache="simplecache", on=_s3),
    ),
    "cache of a tar": partial(
        _cached, cache="filecache", on=partial(_archive, name="a.tar", how="")
    ),
}
