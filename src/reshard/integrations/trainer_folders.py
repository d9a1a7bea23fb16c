"""The Trainer's `checkpoint-N` folders: which of them are finished, and which go."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from pathlib import Path

from reshard.core.errors import StorageError
from reshard.formats.dcp import commit
from reshard.offline import destination
from reshard.storage import drafts
from reshard.storage.locating import locate

#: It is written last, by the Trainer's own saves too.
STATE = "trainer_state.json"

_NAME = re.compile(r"checkpoint-([0-9]+)")


def folder(run: Path, step: int) -> Path:
    return run / f"checkpoint-{step}"


def numbered(run: Path) -> list[tuple[int, Path]]:
    """Newest first."""
    named = ((_NAME.fullmatch(path.name), path) for path in run.glob("checkpoint-*"))
    return sorted(((int(m[1]), path) for m, path in named if m and path.is_dir()), reverse=True)


def is_finished(path: Path) -> bool:
    return (path / STATE).is_file() and (commit.is_committed(locate(path)) or _is_anothers(path))


def _is_anothers(path: Path) -> bool:
    """Whether it holds weights that a save would not replace, such as the Trainer's own."""
    place = locate(path)
    found = commit.scan(place) if path.is_dir() else {}
    try:
        destination.require_only_dcp(place, found)
    except StorageError:
        return True
    return False


def _aside(path: Path) -> Path:
    return path.with_name(f"replaced-{path.name}")


def begin(path: Path) -> None:
    """The Trainer overwrites its own checkpoint. Here that stays whole until the new one is."""
    if _is_anothers(path):
        _remove(_aside(path))
        path.rename(_aside(path))
    path.mkdir(parents=True, exist_ok=True)


def finish(path: Path, state: str) -> None:
    with drafts.whole_file(locate(path / STATE)) as write:
        write(state.encode())
    _remove(_aside(path))


def rotate(run: Path, step: int, limit: int, best: str | None) -> None:
    """Keep `step`, the best, and the newest others up to `limit`. Unfinished ones do not count.

    Folders above `step` are from an earlier run, or from a branch that this one has left.
    """
    kept = {path.resolve() for path in (folder(run, step), Path(best or folder(run, step)))}
    room = limit - sum(path.parent == run.resolve() for path in kept)
    for _, path in sorted(numbered(run), key=lambda pair: pair[0] > step):
        if path.resolve() in kept:
            continue
        if room > 0:
            room -= is_finished(path)
        else:
            _remove(path)


def _remove(path: Path) -> None:
    """What stays is unfinished, and goes after a later save. What a link leads to is not ours."""
    with suppress(OSError):
        (path if path.is_symlink() else path / STATE).unlink()
    shutil.rmtree(path, ignore_errors=True)
