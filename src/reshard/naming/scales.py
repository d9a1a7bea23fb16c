"""Which stored tensors are quantisation codes that mean nothing without the scales beside them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod

from reshard.core import dtypes
from reshard.core.lazy import LazyTensor

_SCALE = re.compile(r"scal(e[sr]?|ing)")
# Words that say what kind of scale or code a tensor is, and not whose.
_KINDS = {"inv", "inverse", "factor", "quant", "dequant", "global", "block", "row", "channel"}
_KINDS |= {"w", "weight", "weights", "data", "qdata", "codes", "blocks", "packed", "fp", "float"}
_KINDS |= {"8"}
_ACTIVATIONS = {"input", "output", "act", "activation"}


def scaled(tensors: Mapping[str, object]) -> dict[str, list[str]]:
    """For each tensor of one-byte codes, the names of its scales. Names are dotted, at any depth.

    A scale lies in the codes' module and repeats their name (`weight_scale_inv`, `scale_weight`,
    `weight.scale`), or names nothing else (`scale`). `input_scale` and `logit_scale` are none.
    """
    found = {name: value for name, value in tensors.items() if isinstance(value, LazyTensor)}
    by_module: dict[str, list[tuple[str, str]]] = {}
    for name in found:
        parts = name.split(".")
        if _SCALE.search(parts[-1].lower()):
            for depth in (1, 2)[: len(parts)]:
                own = ".".join(parts[-depth:])
                by_module.setdefault(".".join(parts[:-depth]), []).append((name, own))
    scales: dict[str, list[str]] = {}
    for name, codes in found.items():
        module, _, key = name.rpartition(".")
        for other, own in by_module.get(module, ()) if codes.dtype.itemsize == 1 else ():
            if other != name and _can_scale(found[other], codes) and _names(own, key, codes.ndim):
                scales.setdefault(name, []).append(other)
    return scales


def _can_scale(scale: LazyTensor, codes: LazyTensor) -> bool:
    """A model that was cast to float8 as a whole may have a learnt `scale` in that type too."""
    is_cast = dtypes.is_float8(codes.dtype) and scale.dtype == codes.dtype
    return codes.dtype.kind != "b" and not is_cast and prod(scale.shape) <= prod(codes.shape)


def _names(scale: str, codes: str, ndim: int) -> bool:
    """Whether the name of a scale points at that of the codes, both within their module."""
    if "." in scale and not scale.startswith(codes):
        return False
    own, theirs = _words(scale), _words(codes)
    if not _ACTIVATIONS.isdisjoint(own - theirs) or (_SCALE.search(codes) and codes not in scale):
        return False
    return (theirs - _KINDS or theirs) <= own or (own <= _KINDS and ndim > 1)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", _SCALE.sub("_", name.lower())))
