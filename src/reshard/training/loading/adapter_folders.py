"""peft saves each adapter that is not called "default" to a sub-folder of its name.

Only the target's names tell these from other sub-folders, such as a Trainer's earlier steps.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from reshard.core.errors import UnsupportedError
from reshard.core.index import Index
from reshard.core.values import Deferred
from reshard.formats.hugging_face.files import ADAPTER_CONFIG
from reshard.naming import evidence
from reshard.naming.adapters import BY_NAME
from reshard.naming.targets import MODEL
from reshard.offline import checkpoint
from reshard.offline.opening import Opened
from reshard.storage.locating import locate

# A folder with such a file has, or should have, a checkpoint of its own.
_OWN = (ADAPTER_CONFIG, ".safetensors", ".pt", ".pth", ".ckpt")


def opened(path: object, names: Collection[str], options: dict[str, Any]) -> Opened | None:
    """A folder together with the sub-folders of these adapters, if it has any."""
    folder = locate(path, options.get("storage_options"))
    listed = folder.entries_if_folder()
    inner = {
        name: checkpoint.opened(folder / name, **options)
        for name in sorted(names)
        if listed.get(name, 0) is None and (folder / name / ADAPTER_CONFIG).kind()
    }
    if not inner:
        return None
    try:
        top = checkpoint.opened(folder, **options)
    except UnsupportedError:
        if any(name.endswith(_OWN) for name in listed):
            raise
        top = replace(next(iter(inner.values())), index=Index({}, "Hugging Face", str(folder)))
    # A Trainer's reader has made entries of the sub-folders too.
    root = {key: node for key, node in top.index.tree.items() if key not in inner}
    root[BY_NAME] = {name: one.index.tree for name, one in inner.items()}
    if ADAPTER_CONFIG not in listed and isinstance(root.get(MODEL), Deferred):
        del root[MODEL]  # beside a config.json, that reader takes it for lost
    parts = [top.index, *(one.index.under(name).under(BY_NAME) for name, one in inner.items())]
    whole = replace(
        top.index,
        tree=evidence.of(top.index.tree).on(root),
        fingerprint=sum(part.fingerprint for part in parts),
        problems=tuple(problem for part in parts for problem in part.problems),
    )
    return replace(top, index=whole)
