"""`open`, and the `Checkpoint` that it returns."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from reshard.core import dtypes, lazy, torch_bridge, tree
from reshard.core.errors import listing, printable
from reshard.core.index import Hints, Index, Outline
from reshard.core.lazy import LazyTensor
from reshard.core.revive import Reviver, allowed_classes
from reshard.naming import stored_models
from reshard.naming.choices import At, places
from reshard.offline import configs, opening, steps
from reshard.offline.opening import Despite, Opened
from reshard.offline.steps import Which


class Checkpoint(Mapping[Any, Any]):
    """What `open` returns: a read-only mapping of a checkpoint's entries, as they are stored.

    Its tensors are `LazyTensor`s. A pickled object whose class is not in `allow=` is an `Opaque`.
    """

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
        """The weights, as a mapping from plain names to `LazyTensor`s. It raises if a weight is
        unreadable, or if several entries could be the model, in which case pass `at=` to
        `open`.
        """
        found = stored_models.checked_weights(self._source.names.weights, self._where).items()
        self._source.warn_of_copies(dict(found))
        return MappingProxyType({name: v for name, v in found if isinstance(v, LazyTensor)})

    @cached_property
    def optimizer(self) -> dict[str, Any] | None:
        """The optimizer's `{"state": ..., "param_groups": ...}`, or `None` if there is none. The
        state is keyed by plain name if the file, `model=` or `optimizer_names=` gives the
        names, and otherwise by id. It raises if there are several optimizers and `at=` chose
        none.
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
    """Opens a checkpoint of any format, and returns a `Checkpoint`. It reads no tensor data.

    `open(path).model` maps plain names to lazy tensors, and `.torch()` or `.numpy()` reads one.
    `load`, `convert` and `diff` accept the result in place of a path.

    Args:
        path: A file, a folder, a glob of per-rank files, or a URL. It can also be a dict of
            tensors, or a state that this process holds in full.
        step: Which step to read, if the source is a run's folder: a number, or `"best"`. By default
            the newest.
        at: Where the model is in the checkpoint, as a dotted path such as `"state.ema"`. It is
            needed when several entries could be the model. `{"model": ..., "optimizer": ...}`
            chooses the optimizer too.
        model: The module, or `(module, optimizer)`, built as it was when saving. It gives names to
            FSDP1's flat parameters, stacked layers and optimizer ids. It may be on the meta device.
        optimizer_names: For optimizer state that is keyed by id: the stored name of each parameter,
            in the order of the saved groups. `"position"` says instead that the model's parameters
            are still in the saved order. For several optimizers, pass a dict of these by entry.
        units: The modules that FSDP1 wrapped, by name, glob or class name. It is needed only for
            flat parameters whose files do not record that.
        split_dims: For per-rank files of plain tensor-parallel slices: the dimension along which
            each was split, by name or glob, as in `{"*.wq.weight": 0}`. `None` marks a tensor that
            every rank holds in full.
        allow: The classes that may be rebuilt from the file's pickles, as in `[MyConfig]`. That
            runs their code.
        despite: Suspected problems that you know to be false alarms, as in `["mixed-saves"]`. The
            error gives the name to pass. Proven damage cannot be overridden.
        spelling: Show the weights with this library's names and layout, such as `"hf"` or
            `"transformers"`.
        source_spelling: Which library's names and layout the source has, such as `"meta"`. It is
            needed only when the files and the names fit more than one.
        config_from: The folder or URL whose `config.json` gives the architecture to translate. A
            checkpoint or run that reshard saved of a transformers model will do too.
        dequantize: `True` turns quantised weights into plain floats: FP8, MXFP4, and torchao's
            weights and optimizer moments.
        adapter: The folder of a LoRA adapter to merge into the weights.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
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
    if model is None and units is None and split_dims is None:
        return found
    return found.hinted(Hints(found.outline, units, split_dims))


def _in_memory(node: tree.Node, made: dict[Hashable, tuple[Any, LazyTensor]]) -> object:
    """A user's tree with lazy tensors over its memory. Two views of the same bytes stay a tie."""
    if isinstance(node, Mapping) and not isinstance(node, dict):
        node = dict(node)
    if torch_bridge.is_tensor(node) and torch_bridge.is_plain(node) and node.numel():
        view = node.device, node.data_ptr(), node.dtype, node.shape, node.stride()
        key: Hashable = (*view, node.is_conj(), node.is_neg())
    elif torch_bridge.is_tensor(node) or (
        isinstance(node, np.ndarray) and dtypes.is_known(node.dtype)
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
