"""`open`, and the `Checkpoint` that it returns."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from reshard.core import dtypes, lazy, torch_bridge, tree
from reshard.core.errors import MismatchError, UnsupportedError, listing, printable
from reshard.core.index import Hints, Index, Outline
from reshard.core.lazy import LazyTensor
from reshard.core.revive import Allowed, Reviver, allowed_classes
from reshard.naming import names, optimizer_ids, optimizers, stored_models
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.outlines import outline_of
from reshard.storage.locating import locate
from reshard.storage.places import Place

At = str | Mapping[str, str] | None


class Checkpoint(Mapping[Any, Any]):
    """A read-only mapping of the tree as it is stored. Its tensors are `LazyTensor`s."""

    def __init__(
        self,
        index: Index,
        at: At = None,
        allow: Allowed | None = None,
        outline: Outline | None = None,
        place: Place | None = None,
    ) -> None:
        self._index, self._at, self._allow = index, at, allow or {}
        self._outline, self._place = outline, place
        self._chosen = choices(at)
        self._revive = Reviver(self._allow)

    def __getitem__(self, key: Any) -> Any:
        return self._revive(self._root[key], f"{self._index.where}: {key}")

    def __contains__(self, key: object) -> bool:
        return key in self._root

    def __iter__(self) -> Iterator[Any]:
        return iter(self._root)

    def __len__(self) -> int:
        return len(self._root)

    def __repr__(self) -> str:
        return (
            f"<Checkpoint {printable(self._index.where)} ({self._index.format}): {listing(self)}>"
        )

    @cached_property
    def model(self) -> Mapping[str, LazyTensor]:
        """The weights by plain name. Raises if there are rivals, or if a weight is unreadable."""
        found = stored_models.checked_weights(self._weights, self._index.where).items()
        return MappingProxyType({name: v for name, v in found if isinstance(v, LazyTensor)})

    @cached_property
    def optimizer(self) -> dict[str, Any] | None:
        """`{"state": ..., "param_groups": ...}`, or None. Raises if there are several.

        The keys are plain names where the file or `model=` gives them, and otherwise ids.
        """
        path = self._optimizer_path
        if path is None:
            return None
        return self._revive(self._named_optimizer(path).as_tree(), self._index.where)

    @cached_property
    def _root(self) -> dict:
        root = self._index.tree
        if isinstance(root, dict):
            return root
        return dict(tree.children(root)) if tree.is_container(root) else {"value": root}

    @cached_property
    def _opened(self) -> dict:
        return stored_models.opened(self._root)

    @cached_property
    def _stored_model(self) -> stored_models.StoredModel:
        at, index = self._chosen.get("model"), self._index
        return stored_models.find_model(self._opened, at, index.where, index.refine is not None)

    @cached_property
    def _weights(self) -> dict[str, Any]:
        """The model by plain name, as stored: with its `_extra_state`, and what is unreadable."""
        members = self._stored_model.members
        plain = names.plain_names(members, self._index.where)
        return {plain[name]: value for name, (_, value) in members.items()}

    @cached_property
    def _optimizer_paths(self) -> list[tree.Path]:
        at = self._chosen.get("optimizer")
        return stored_models.find_optimizers(self._opened, at, self._index.where)

    @property
    def _optimizer_path(self) -> tree.Path | None:
        labels = [f'"{tree.dotted(path)}"' for path in self._optimizer_paths]
        if len(labels) > 1:
            raise MismatchError(
                f"there are several optimizers: {listing(labels)}.",
                f'Choose one with at={{"optimizer": {labels[0]}}} (--at optimizer=PATH on the '
                "command line).",
                self._index.where,
            )
        return next(iter(self._optimizer_paths), None)

    def _stored_optimizer(self, path: tree.Path) -> StoredOptimizer:
        where = f"{self._index.where}: {tree.dotted(path)}" if path else self._index.where
        return optimizers.read(tree.get(self._opened, path), where)

    def _named_optimizer(self, path: tree.Path) -> StoredOptimizer:
        prefix = self._stored_model.prefix if "model" in self._chosen else ""
        weights = self._weights if self._outline else ()
        return optimizer_ids.with_names(
            self._stored_optimizer(path), self._outline, weights, prefix
        )


def open(
    path: Any,
    *,
    at: At = None,
    model: Any = None,
    units: Sequence[str] | None = None,
    split_dims: Mapping[str, int | None] | None = None,
    allow: Iterable[Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open a checkpoint of any format. This reads no tensor data and needs no torch.

    Args:
        path: A file, a folder, a glob of per-rank files, or an fsspec URL.
        at: Where the model lies, as a dotted path, or `{"model": ..., "optimizer": ...}`.
        model: A module or a `(module, optimizer)` pair, for files that lack names or shapes.
        units: The modules that FSDP1 wrapped, where the sizes of flat parameters leave it open.
        split_dims: The dimension along which each unmarked tensor-parallel slice was cut.
        allow: Classes that may be rebuilt from the file's pickles. Others become `Opaque`.
        storage_options: Passed to fsspec for a URL.
    """
    from reshard.formats import registry

    allowed = allowed_classes(allow)
    if isinstance(path, Checkpoint):
        index, place, outline = path._index, path._place, path._outline
        at, allowed = path._at if at is None else at, path._allow | allowed
    elif isinstance(path, Mapping) or hasattr(path, "state_dict"):
        index, place, outline = Index(_in_memory(path, {}), "memory", "the given tree"), None, None
    else:
        place = locate(path, storage_options)
        index, outline = registry.read(place, storage_options), None
    if model is not None:
        is_pair = isinstance(model, tuple | list) and model
        outline = outline_of(*model[:2]) if is_pair else outline_of(model)
    if not isinstance(split_dims, Mapping | None):
        raise UnsupportedError(
            f"split_dims cannot be {split_dims!r:.80}.",
            'Map names or globs to dimensions, as in {"*.wq.weight": 0}.',
        )
    if index.refine and not (model is None and units is None and split_dims is None):
        index = index.refine(
            Hints(outline, [units] if isinstance(units, str) else units, split_dims)
        )
    return Checkpoint(index, at, allowed, outline, place)


def choices(at: At) -> dict[str, str]:
    chosen = {} if at is None else dict(at) if isinstance(at, Mapping) else {"model": at}
    if not all(key in ("model", "optimizer") and isinstance(v, str) for key, v in chosen.items()):
        raise UnsupportedError(
            f"at={at!r} does not name a model or an optimizer.",
            'Pass a dotted path such as "state.ema", or {"model": ..., "optimizer": ...}.',
        )
    return chosen


def _in_memory(node: Any, made: dict[Hashable, tuple[Any, LazyTensor]]) -> Any:
    """A user's tree with lazy tensors over its memory. Two views of the same bytes stay a tie."""
    if hasattr(type(node), "state_dict"):
        node = node.state_dict()
    if isinstance(node, Mapping) and not isinstance(node, dict):
        node = dict(node)
    if torch_bridge.is_tensor(node) and torch_bridge.is_plain(node) and node.numel():
        view = node.device, node.data_ptr(), node.dtype, node.shape, node.stride()
        key: Hashable = (*view, node.is_conj(), node.is_neg())
    elif torch_bridge.is_tensor(node) or (
        isinstance(node, np.ndarray) and node.dtype in dtypes.BY_NAME.values()
    ):
        key = id(node)
    elif tree.is_container(node):
        # An array in a tuple is part of a value, such as numpy's random state, and no weight.
        kept = np.ndarray if isinstance(node, tuple) else ()
        pairs = tree.children(node)
        return tree.rebuilt(
            node, [(k, v if isinstance(v, kept) else _in_memory(v, made)) for k, v in pairs]
        )
    else:
        return node
    return made.setdefault(key, (node, lazy.as_lazy(node)))[1]
