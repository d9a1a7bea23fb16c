"""A run that has no step yet: whether it may start afresh, and what it starts from."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterator

from reshard.core import tree
from reshard.core.errors import ReshardError, StorageError, printable
from reshard.naming import names, stored_models
from reshard.offline import opening
from reshard.offline.runs import ROLLED_BACK
from reshard.storage.places import Place
from reshard.training.live import entries

_NUMBER = re.compile(r"\d+")
_CHECKPOINT_FILE = re.compile(r".*\.(pt|pth|bin|ckpt|tar|safetensors)")
# Of each series of numbered names. The highest may be a save that was killed.
_LOOKS = 2


def weight_names(state: object) -> set[str]:
    found = entries.describe(state).weights.values()
    return {names.plain(name) for weights in found for name, _ in weights.items()}


def require_no_other_run(root: Place, weights: Collection[str]) -> None:
    """Starting again from nothing, beside weeks of work under other names, is rarely meant."""
    for place in _candidates(root):
        if _holds(place, weights):
            found = "is a checkpoint" if place is root else f"holds {printable(place.name)}"
            raise StorageError(
                f"the run has no step-N, but its folder {found} of this model.",
                "To continue from that checkpoint, pass it to resume as initial=. For a new run, "
                "use another folder.",
                root,
            )


def _candidates(root: Place) -> Iterator[Place]:
    series: dict[str, list[str]] = {}
    for name, size in root.entries().items():
        is_plausible = size is None or _CHECKPOINT_FILE.fullmatch(name)
        if is_plausible and _NUMBER.search(name) and name[0] != "." and name != ROLLED_BACK:
            series.setdefault(_NUMBER.sub("", name), []).append(name)
    for found in series.values():
        found.sort(key=lambda name: [int(n) for n in _NUMBER.findall(name)], reverse=True)
        yield from (root / name for name in found[:_LOOKS])
    yield root


def _holds(place: Place, weights: Collection[str]) -> bool:
    """Whether most of these names end a stored one. Another spelling changes only some."""
    try:
        index = opening.read(place, None).index
    except ReshardError:
        return False
    if index.refine or not weights:  # nothing shows that it is another model's
        return index.format != "torch.save"
    stored = stored_models.opened(tree.as_dict(index.tree))
    paths = (names.plain(tree.dotted(path)).split(".") for path, _ in tree.tensors(stored))
    ends = {".".join(parts[at:]) for parts in paths for at in range(len(parts))}
    return 2 * len(ends.intersection(weights)) > len(weights)


def call(initial: Callable[..., object], state: object) -> None:
    """It is given the state if it needs an argument."""
    try:
        inspect.signature(initial).bind()
    except TypeError:
        initial(state)
    else:
        initial()
