"""`open`, and the `Checkpoint` that it returns."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from reshard.core import dtypes, lazy, torch_bridge, tree
from reshard.core.errors import UnsupportedError, listing, printable
from reshard.core.index import Hints, Index, Outline
from reshard.core.lazy import LazyTensor
from reshard.core.revive import Reviver, allowed_classes
from reshard.naming import stored_models
from reshard.naming.choices import At, places
from reshard.offline import configs, opening, steps
from reshard.offline.opening import Despite, Opened
from reshard.offline.steps import Which


class Checkpoint(Mapping[Any, Any]):
    """A read-only mapping of the tree as it is stored. Its tensors are `LazyTensor`s."""

    def __init__(self, source: Opened) -> None:
        self._source, self._where = source, source.index.where
        self._root, self._revive = tree.as_dict(source.index.tree), Reviver(source.allow)

    def __getitem__(self, key: object) -> Any:
        return self._revive(self._source.entry(key), f"{self._where}: {key}")

    def __contains__(self, key: object) -> bool:
        return key in self._root

    def __iter__(self) -> Iterator[Any]:
        return iter(self._root)

    def __len__(self) -> int:
        return len(self._root)

    def __repr__(self) -> str:
        kind = self._source.index.format
        return f"<Checkpoint {printable(self._where)} ({kind}): {listing(self)}>"

    @cached_property
    def model(self) -> Mapping[str, LazyTensor]:
        """The weights by plain name. Raises if there are rivals, or if a weight is unreadable."""
        found = stored_models.checked_weights(self._source.names.weights, self._where).items()
        self._source.warn_of_copies(dict(found))
        return MappingProxyType({name: v for name, v in found if isinstance(v, LazyTensor)})

    @cached_property
    def optimizer(self) -> dict[str, Any] | None:
        """`{"state": ..., "param_groups": ...}`, or None. Raises if there are several.

        The keys are plain names where the file or `model=` gives them, and otherwise ids.
        """
        names = self._source.names
        if (path := names.optimizer_path) is None:
            return None
        self._source.copies.require_one_state(found := names.optimizer(path).as_tree())
        return self._revive(found, self._where)


def open(
    path: Any,
    *,
    step: Which = None,
    at: At = None,
    model: Any = None,
    optimizer_names: Any = None,
    units: Sequence[str] | None = None,
    split_dims: Mapping[str, int | None] | None = None,
    allow: Iterable[Any] | None = None,
    despite: Despite = None,
    spelling: str | None = None,
    source_spelling: str | None = None,
    config_from: Any = None,
    dequantize: bool = False,
    adapter: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """Open a checkpoint of any format. This reads no tensor data and needs no torch.

    Args:
        path: A file, a folder, a glob of per-rank files, or an fsspec URL.
        step: Which step of a run's folder: a number or "best". By default the newest.
        at: Where the model lies, as a dotted path, or `{"model": ..., "optimizer": ...}`.
        model: A module or a `(module, optimizer)` pair, for files that lack names or shapes.
        optimizer_names: The stored name of each optimizer id, or "position", as for `load`.
        units: The modules that FSDP1 wrapped, where the sizes of flat parameters leave it open.
        split_dims: The dimension along which each unmarked tensor-parallel slice was cut.
        allow: Classes that may be rebuilt from the file's pickles. Others become `Opaque`.
        despite: The names of inferred problems that are known to be false alarms.
        spelling: Show the model in this spelling: "hf", "transformers" and so on.
        source_spelling: The stored spelling, where the files and the names leave it open.
        config_from: The folder whose config.json says which architecture is meant.
        dequantize: Show FP8, MXFP4 and torchao's quantised tensors as their values.
        adapter: The folder of a LoRA adapter, to show merged into the weights.
        storage_options: Passed to fsspec for a URL.
    """
    from reshard.offline import computing, respelt  # slow to import, and `inspect` needs neither

    hints = {"at": at, "model": model, "units": units, "split_dims": split_dims}
    hints |= {"optimizer_names": optimizer_names, "allow": allow, "despite": despite}
    hints |= {"source_spelling": source_spelling, "config_from": config_from}
    found = opened(path, step=step, storage_options=storage_options, **hints)
    found = computing.applied(found, dequantize, adapter, storage_options)
    return Checkpoint(respelt.view(found, spelling))


def opened(
    source: object,
    *,
    step: Which = None,
    at: At = None,
    model: Outline | None = None,
    optimizer_names: object = None,
    units: Sequence[str] | None = None,
    split_dims: Mapping[str, int | None] | None = None,
    allow: Iterable[Any] | None = None,
    despite: Despite = None,
    source_spelling: str | None = None,
    config_from: object = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Opened:
    """Any verb's source. One that is open already keeps the arguments that are not given anew."""
    source = steps.meant(source, step, storage_options)
    if isinstance(source, Checkpoint):
        found = source._source
    elif isinstance(source, Mapping):
        found = Opened(Index(_in_memory(source, {}), "memory", "the given tree"))
    else:
        found = opening.read(source, storage_options)
    found = replace(found, allow=found.allow | allowed_classes(allow)).passing(despite)
    chosen: dict[str, Any] = {
        "at": None if at is None else places(at),
        "optimizer_names": optimizer_names,
    }
    choices = replace(found.choices, **{key: v for key, v in chosen.items() if v is not None})
    found = replace(found, choices=choices, outline=model or found.outline)
    if source_spelling is not None:
        from reshard.translation import spellings

        spellings.require_known("source_spelling", source_spelling)
        found = replace(found, source_spelling=source_spelling)
    if config_from is not None:
        found = replace(found, config_from=configs.named(config_from, storage_options))
    if not isinstance(split_dims, Mapping | None):
        raise UnsupportedError(
            f"split_dims cannot be {split_dims!r:.80}.",
            'Map names or globs to dimensions, as in {"*.wq.weight": 0}.',
        )
    if model is None and units is None and split_dims is None:
        return found
    units = [units] if isinstance(units, str) else units
    return found.hinted(Hints(found.outline, units, split_dims))


def _in_memory(node: tree.Node, made: dict[Hashable, tuple[Any, LazyTensor]]) -> Any:
    """A user's tree with lazy tensors over its memory. Two views of the same bytes stay a tie."""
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
