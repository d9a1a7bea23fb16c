"""The norm of each tensor, and where NaN and infinity are, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from reshard.core import dtypes, lazy, tree
from reshard.core.errors import ReshardError
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Meter
from reshard.naming import optimizers, stored_models
from reshard.offline.opening import Opened
from reshard.offline.remarks import Remarks
from reshard.storage.stream import slabs
from reshard.storage.threads import run_requests
from reshard.translation import unpacking

#: Elements that are widened at a time, so that their float64 copies stay in the CPU's cache.
STEP = 1 << 15
UNMEASURED = "This was not measured. "
_SLAB_BYTES = 4 << 20
# Beyond this, or below its inverse, a sum of squares leaves the range of float64.
_SAFE = 1e140


@dataclass
class Measure:
    """`norm` (Euclidean) and `largest` (absolute) are of the finite elements."""

    norm: float = 0.0
    largest: float = 0.0
    nan: int = 0
    infinite: int = 0

    def add(self, array: np.ndarray) -> None:
        flat, wide = array.reshape(-1), np.complex128 if array.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            for at in range(0, flat.size, STEP):
                self._add(np.abs(flat[at : at + STEP].astype(wide)))

    def _add(self, sizes: np.ndarray) -> None:
        if not math.isfinite(largest := float(sizes.max())):
            self.nan += int(np.isnan(sizes).sum())
            self.infinite += int(np.isinf(sizes).sum())
            sizes = sizes[np.isfinite(sizes)]
            largest = float(sizes.max(initial=0))
        scale = largest if largest and not 1 / _SAFE < largest < _SAFE else 1.0
        sizes = sizes if scale == 1 else sizes / scale
        self.norm = math.hypot(self.norm, scale * math.sqrt(sizes @ sizes))
        self.largest = max(self.largest, largest)

    @property
    def is_finite(self) -> bool:
        return not (self.nan or self.infinite)


@dataclass(frozen=True)
class Statistics:
    #: By dotted path: the model's in their order, then the optimizers', then the others.
    tensors: dict[str, Measure]
    #: Of the model, of each kind of optimizer state, and of each other entry. A tie counts once.
    #: Infinite elements are left out, since a mask has them on purpose.
    norms: dict[str, float]


def is_inexact(dtype: np.dtype) -> bool:
    return dtypes.is_float(dtype) or dtype.kind == "c"


def measure(
    opened: Opened, remarks: Remarks, meter: Meter, only: set[str] | None = None
) -> Statistics:
    """Of the floating-point tensors. One that cannot be read is left out, with a remark."""
    leaves = list(stored_models.contents(opened.names.root, read=True))
    for _, leaf in leaves if only is None else ():
        if isinstance(leaf, ReshardError):
            remarks.meet(leaf, UNMEASURED)
    found = {tree.dotted(path): (path, t) for path, t in leaves if isinstance(t, LazyTensor)}
    found = {name: one for name, one in found.items() if only is None or name in only}
    found = {name: (p, t) for name, (p, t) in found.items() if t.nbytes and is_inexact(t.dtype)}
    distinct = {lazy.identity(t): (name, t) for name, (_, t) in reversed(found.items())}
    meter.expect(sum(tensor.nbytes for _, tensor in distinct.values()))

    def read(labelled: tuple[str, LazyTensor]) -> Measure | None:
        made = Measure()
        try:
            for slab in slabs(unpacking.everywhere(labelled[1]), _SLAB_BYTES, labelled[0]):
                made.add(slab)
                meter.tick(slab.nbytes)
        except ReshardError as error:
            remarks.meet(error, UNMEASURED)
            return None
        return made

    keys = list(reversed(distinct))
    measures = dict(zip(keys, run_requests(read, [distinct[key] for key in keys], opened.remote)))
    groups = _groups(opened, {name: path for name, (path, _) in found.items()})
    tensors: dict[str, Measure] = {}
    members: dict[str, dict[Hashable, float]] = {}
    for name, group in groups.items():
        if one := measures[key := lazy.identity(found[name][1])]:
            tensors[name] = one
            if group:
                whole = math.nan if one.nan else one.norm
                members.setdefault(group, {})[key] = whole
    return Statistics(tensors, {group: _norm(norms) for group, norms in members.items()})


def _norm(parts: Mapping[Hashable, float]) -> float:
    return math.nan if any(map(math.isnan, parts.values())) else math.hypot(*parts.values())


def _groups(opened: Opened, paths: dict[str, tree.Path]) -> dict[str, str]:
    """The norm that each tensor counts towards, or "" for none, in the order of `tensors`."""
    try:
        weights = {tree.dotted(path) for path, _ in opened.names.model.members.values()}
    except ReshardError:
        weights = set()
    holders = opened.names.optimizer_paths

    def group(name: str, path: tree.Path) -> tuple[int, str]:
        holder = next((one for one in holders if path[: len(one)] == one), None)
        if holder is None:
            return (0, "model") if name in weights else (2, str(path[0]) if path[1:] else "")
        kind = name.rpartition(".")[2]
        if optimizers.is_count(kind, ()) or "param_groups" in name or kind.isdecimal():
            return 1, ""
        return 1, tree.dotted((*holder, kind))

    ranked = {name: group(name, path) for name, path in paths.items()}
    return {name: ranked[name][1] for name in sorted(ranked, key=lambda name: ranked[name][0])}
