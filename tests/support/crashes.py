"""What a folder could hold after a crash, at each operation that reshard makes on it.

A killed process leaves the files as they are. A machine that loses power also loses the content
of files that were not synced, and any of the changes to folders that were not.
"""

import builtins
import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from reshard.storage import local

_FOLDER = "folder"


@contextmanager
def intercepted(hook):
    """Make each call that changes or syncs the disk as `hook(name, first argument, call)`."""
    lock = threading.RLock()

    def wrap(name, real):
        def wrapper(*args, **kwargs):
            if name == "open" and args[1] == "rb":
                return real(*args, **kwargs)
            with lock:
                return hook(name, args[0], lambda: real(*args, **kwargs))

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "replace", "rename", "link", "unlink", "mkdir", "rmdir"):
            patch.setattr(os, name, wrap(name, getattr(os, name)))
        patch.setattr(local, "open", wrap("open", builtins.open), raising=False)
        yield


class Disk:
    """Follows what is durable under `root`. A state maps each path to its bytes, or to None."""

    def __init__(self, root):
        self._root = Path(root)
        self._held = {}  # open, so that no inode's number is used again
        self._names = self._listing()
        self._content = {inode: self._read(inode) for inode in self._held}
        self.operations = 0
        self._states = {}

    def states_during(self, action):
        """Run `action`, and return every distinct state that a crash in it could have left."""

        def hook(name, target, call):
            self._note()
            self.operations += 1
            result = call()
            if name == "fsync":
                self._synced(os.fstat(target).st_ino)
            return result

        with intercepted(hook):
            action()
        self._note()
        self.durable = self._state(self._names, self._content.get)
        for file in self._held.values():
            file.close()
        return [dict(state) for state in self._states]

    def _listing(self):
        found = {}
        for path in self._root.rglob("*"):
            inode = found[path] = _FOLDER if path.is_dir() else path.stat().st_ino
            if inode != _FOLDER and inode not in self._held:
                self._held[inode] = path.open("rb", buffering=0)
        return found

    def _read(self, inode):
        self._held[inode].seek(0)
        return self._held[inode].read()

    def _synced(self, inode):
        now = self._listing()
        if inode in self._held:
            self._content[inode] = self._read(inode)
        for folder in (self._root, *now):
            if folder.stat().st_ino == inode and folder.is_dir():
                self._names = {path: v for path, v in self._names.items() if path.parent != folder}
                self._names |= {path: v for path, v in now.items() if path.parent == folder}

    def _note(self):
        """After a power loss: none of the pending changes, all, any one, or all but any one."""
        old, now = self._names, self._listing()
        pending = [path for path in {*old, *now} if old.get(path) != now.get(path)]
        mixes = [old, now]
        mixes += [a | {path: b.get(path)} for path in pending for a, b in ((old, now), (now, old))]
        states = [self._state(now, self._read), *(self._state(m, self._content.get) for m in mixes)]
        self._states.update(dict.fromkeys(tuple(state.items()) for state in states))

    def _state(self, names, content):
        state = {}
        for path, inode in sorted(names.items()):
            name = path.relative_to(self._root)
            if inode and (path.parent == self._root or name.parent in state):
                state[name] = None if inode == _FOLDER else content(inode) or b""
        return state


def restore(root, state):
    shutil.rmtree(root)
    root.mkdir()
    for name, data in state.items():
        (root / name).mkdir() if data is None else (root / name).write_bytes(data)
