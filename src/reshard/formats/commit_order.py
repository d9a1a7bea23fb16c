"""The order in which a checkpoint's files can arrive, so that no reader takes some for all."""

from __future__ import annotations

import re
from collections.abc import Iterable

from reshard.core.words import natural
from reshard.formats import torch_save
from reshard.formats.dcp.commit import RECEIPT
from reshard.formats.dcp.contents import METADATA
from reshard.formats.hugging_face import files
from reshard.formats.rank_files import numbering

_DATA_SUFFIXES = (*torch_save.ALL_SUFFIXES, ".safetensors")

# The files without which a reader takes none of the others, in the order of their arrival.
_COMMITS = [
    re.compile(pattern)
    for pattern in (
        r".*\.index(\.[\w-]+)?\.json",
        rf"{re.escape(files.PIPELINE)}|metadata\.(json|pkl)|__\d+\.metadata",
        rf"{re.escape(METADATA)}|\.snapshot_metadata",
        rf"latest(_universal|_checkpointed_iteration\.txt)?|{RECEIPT}",
    )
]
_WEIGHTS = re.compile(r"model|consolidated|weights")


def commits(path: str) -> int:
    """0 for a file that commits nothing. Otherwise, the higher the later."""
    name = path.rpartition("/")[2]
    return next((turn for turn, kind in enumerate(_COMMITS, 1) if kind.fullmatch(name)), 0)


def is_data(path: str) -> bool:
    return path.endswith(_DATA_SUFFIXES)


def stages(paths: Iterable[str]) -> list[list[str]]:
    """The files of one stage may arrive in any order.

    Numbered files without their first are plainly incomplete, but without their last they may pass
    for a smaller job's. So each set's first comes after the rest. The weights' comes after those,
    since a trainer may resume from weights alone. Then come the commits, from the inside out.
    """
    paths = sorted(paths, key=natural)
    firsts = {one[0] for one in numbering.grouped(filter(is_data, paths), numbering.pattern)}
    last = {path for path in paths if commits(path) or (path in firsts and _WEIGHTS.search(path))}

    def turn(path: str) -> tuple[int, int, bool]:
        return -path.count("/"), commits(path), bool(_WEIGHTS.search(path))

    found = [
        [path for path in paths if path not in firsts and path not in last],
        [path for path in paths if path in firsts and path not in last],
        *([path] for path in sorted((path for path in paths if path in last), key=turn)),
    ]
    return [stage for stage in found if stage]


def ordered(paths: Iterable[str]) -> list[str]:
    return [path for stage in stages(paths) for path in stage]
