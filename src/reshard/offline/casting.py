"""`dtype=`: which tensors a conversion casts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from reshard.core import dtypes, tree
from reshard.core.errors import MismatchError, UnsupportedError, listing
from reshard.core.lazy import LazyTensor, Spread
from reshard.core.subclasses import packed
from reshard.formats.safetensors import torchao
from reshard.naming import names, optimizers, scales
from reshard.offline import arrangement

_OF_LAYERS = ("weight", "bias")
_COUNTS_BYTES = 1 << 20


def float_type(dtype: object) -> np.dtype | None:
    """A `dtype=` argument."""
    if dtype is None:
        return None
    if not dtypes.is_float(parsed := dtypes.parse(dtype)):
        raise UnsupportedError(
            f"Weights are cast only to floating-point types, and {dtypes.name_of(parsed)} is not "
            "one.",
            "Use bf16, fp16 or fp32, for example.",
        )
    return parsed


class Cast:
    """Quantisation codes mean nothing without their scales, so both stay as they are."""

    def __init__(
        self, dtype: np.dtype | None, root: dict, moments: Iterable[LazyTensor] = ()
    ) -> None:
        """`moments` is optimizer state, which the tree alone may not show to be that."""
        found = _by_name(root)
        pairs = scales.scaled(found)
        self._codes = {id(found[codes]) for codes in pairs}
        self.dtype = dtype
        self._spared: list[str] = []
        self._counters: list[str] = []
        self._kept = {id(found[n]) for codes, own in pairs.items() for n in (codes, *own)}
        for weights in (root, *(one for one in root.values() if isinstance(one, dict))):
            inner = torchao.inner_names(weights).values()
            self._kept |= {id(weights[name]) for names in inner for name in names.values()}
        self._moments = set() if dtype is None else {*moments, *optimizers.state_in(root)}

    def __call__(self, key: Any, value: Any, in_model: bool = True) -> Any:
        is_weight = isinstance(value, LazyTensor) and not str(key).endswith(names.EXTRA_STATE)
        if self.dtype is None or not is_weight or not dtypes.is_float(value.dtype):
            return value
        if value in self._moments:
            return value
        if id(value) in self._kept or packed.shown_in(packed.opened(value)):
            self._spared.append(str(key))
        elif _is_counter(str(key), value, self.dtype, in_model):
            self._counters.append(str(key))
        else:
            return value.astype(self.dtype)
        return value

    def wherever(self, node: object, model: set[tree.Path], path: tree.Path = ()) -> tree.Node:
        """A tree as it is stored, with the model cast, and whatever else holds weights."""
        if optimizers.is_optimizer(node):
            return arrangement.with_own_state(tree.fetched(node))
        if not tree.is_container(node) or tree.dotted(path).endswith(names.EXTRA_STATE):
            return node
        weights, pairs = _weights_in(node), []
        for key, child in tree.children(node):
            at = (*path, key)
            if isinstance(child, LazyTensor) and (key in weights or at in model):
                pairs.append((key, self(key, child, at in model)))
            else:
                pairs.append((key, self.wherever(child, model, at)))
        return tree.rebuilt(node, pairs)

    def copies(self, rest: dict, model: Mapping[str, object]) -> dict:
        """Of the other entries, those that are mostly the model over again, such as its average."""
        own = Counter(one.shape for _, one in tree.tensors(model))

        def cast(node: tree.Node, key: object) -> tree.Node:
            found = Counter(one.shape for _, one in tree.tensors(node) if one.ndim)
            if optimizers.is_optimizer(node) or 2 * found.total() <= own.total() or found - own:
                return node
            return tree.map_leaves(node, lambda v: self(key, v) if getattr(v, "ndim", 0) else v)

        return rest if self.dtype is None else {key: cast(node, key) for key, node in rest.items()}

    def of_models(self, root: dict, models: Collection[tree.Path]) -> dict:
        """Live state, with the weights at these paths cast, and their copies."""
        if not models:
            return self.wherever(root, set())
        others = [key for key in root if all(path and path[0] != key for path in models)]
        for path in models:
            own = tree.get(root, path)
            cast = tree.rebuilt(own, [(name, self(name, value)) for name, value in own.items()])
            root = tree.replaced(root, path, cast)
            root.update(self.copies({key: root[key] for key in others}, own))
        return root

    def require_scales(self, root: object, where: str) -> None:
        """Without their scales beside them, any later reader would take codes for values."""
        found = _by_name(root) if self._codes else {}
        lost = self._codes - {id(found[codes]) for codes in scales.scaled(found)}
        if bare := [name for name, one in found.items() if id(one) in lost]:
            raise MismatchError(
                f"these are quantised weights, and would lose their scales: {listing(bare)}.",
                "Keep, drop or rename each one's scale with it.",
                where,
            )

    def notes(self) -> list[str]:
        kinds = {"Quantised weights and their scales": self._spared, "Counters": self._counters}
        return [f"{kind} were not cast: {listing(keys)}." for kind, keys in kinds.items() if keys]


def _is_counter(name: str, tensor: LazyTensor, dtype: np.dtype, in_model: bool) -> bool:
    """Natural numbers: a step, or what `dtype` cannot hold, where no trained weight ends."""
    key, is_one = name.rpartition(".")[2], tensor.nbytes == tensor.dtype.itemsize
    may_be_counts = not (in_model or key in _OF_LAYERS) and tensor.nbytes <= _COUNTS_BYTES
    if tensor.ndim > 1 or isinstance(tensor, Spread) or not (is_one or may_be_counts):
        return False
    values = tensor.numpy().astype(np.float64)
    with np.errstate(all="ignore"):
        is_changed = (values.astype(dtype).astype(np.float64) != values).any()
        are_natural = ((values >= 0) & (values % 1 == 0)).all()
    return bool(are_natural and (is_changed or (is_one and key == "step")))


def _weights_in(node: object) -> set[Any]:
    """The keys of a container's weights: all its tensors if it has a matrix or a layer's names.

    Beside nested entries, a lone number is none.
    """
    found = {key: one for key, one in tree.children(node) if isinstance(one, LazyTensor)}
    layers = (key for key in found if str(key).rpartition(".")[2] in _OF_LAYERS)
    if not (any(layers) or any(one.ndim > 1 for one in found.values())):
        return set()
    is_nested = any(tree.is_container(child) for _, child in tree.children(node))
    return {key for key, one in found.items() if one.ndim or not is_nested or "." in str(key)}


def _by_name(root: object) -> dict[str, LazyTensor]:
    return {tree.dotted(path): tensor for path, tensor in tree.tensors(root)}
