"""`dequantize=` and `adapter=`: a source with other values under its model's stored names."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, ReshardError, StorageError, count
from reshard.formats import hugging_face
from reshard.formats.hugging_face import files
from reshard.formats.hugging_face.files import ADAPTER_CONFIG
from reshard.formats.safetensors import torchao
from reshard.naming import optimizers, stored_models
from reshard.offline import respelt, tied_names
from reshard.offline.opening import Opened
from reshard.storage.locating import locate
from reshard.storage.places import Place
from reshard.translation import dequantizing, merging, records, respelling, unpacking
from reshard.translation.architecture import Architecture
from reshard.translation.merging import Adapter, NotItsBase
from reshard.translation.records import HF, TRANSFORMERS


def applied(
    source: Opened, dequantize: bool, adapter: object, storage_options: Mapping[str, Any] | None
) -> Opened:
    source = _dequantized(_unpacked(folded(source))) if dequantize else source
    return source if adapter is None else _merged(source, locate(adapter, storage_options))


def folded(source: Opened) -> Opened:
    """The source with one tensor for each subclass that safetensors holds as several."""
    if torchao.folded_within(source.index.tree) is source.index.tree:
        return source
    return source.with_tree(torchao.folded_within(source.admitted.tree))


def _unpacked(source: Opened) -> Opened:
    """With values for its tensor subclasses, in the optimizers too."""
    if (root := unpacking.everywhere(source.admitted.tree)) is source.admitted.tree:
        return source
    pairs = zip(tree.tensors(root), tree.tensors(source.admitted.tree))
    changed = sum(new is not old for (_, new), (_, old) in pairs)
    return source.with_tree(root, f"Dequantised {count(changed, 'tensor')}.")


def _dequantized(source: Opened) -> Opened:
    weights, where = source.names.weights, source.index.where
    asked = respelt.request_for(source, None)
    # `config_from` may well name the unquantised model.
    own, given = (one.config_of(weights, where) for one in (replace(asked, config={}), asked))
    made = dequantizing.dequantized(weights, own if dequantizing.scheme_of(own) else given, where)
    if not (changed := sum(weights.get(name) is not value for name, value in made.items())):
        return replace(source, is_dequantized=True)  # they may have been, and the config not
    note = f"Dequantised {count(changed, 'tensor')}."
    return replace(respelt.with_model(source, made, note), is_dequantized=True)


def _merged(source: Opened, place: Place) -> Opened:
    folder = (place.parent if place.kind() == "file" else place).pinned()
    if (file := folder / ADAPTER_CONFIG).kind() != "file":
        remedy = "Name the folder that PEFT's save_pretrained wrote."
        raise StorageError(f"there is no {ADAPTER_CONFIG} here.", remedy, folder)
    config, weights = files.parse_config(file.read(), file), source.names.weights
    stale: list[tree.Path] = []
    if merging.holds_adapter(weights):
        adapter, base = merging.parted(weights, config, source.index.where, folder.name)
        made, stale = merging.merged(base, adapter), list(optimizers.find(source.names.root))
    else:
        adapter = merging.of_file(_tensors(folder), config, str(folder))
        where, asked = source.index.where, respelt.request_for(source, None)
        base_is = Architecture(where, asked.config_of(weights, where), records.of(weights, where))
        made = _in_any_spelling(source, tied_names.for_merging(weights, base_is, adapter), adapter)
    note = f"Merged the adapter into {count(sum(map(len, adapter.factors.values())), 'weight')}."
    note += " Its optimizer was left out." * bool(stale)
    rest = stored_models.without(respelt.beside_model(source), stale)
    return replace(respelt.with_model(source, made, note, rest), adapter=folder)


def _tensors(folder: Place) -> dict[str, Any]:
    if (index := hugging_face.read(folder)) is None:
        raise MismatchError(
            "neither this folder nor the source holds an adapter's weights.",
            "Name the folder that has adapter_model.safetensors.",
            folder,
        )
    return Opened(index, folder).admitted.tree


def _in_any_spelling(source: Opened, weights: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    """An adapter has the names of the model in memory, under whichever release trained it."""
    try:
        made = merging.merged(weights, adapter)
    except NotItsBase:
        if other := _in_another_spelling(source, weights, adapter, len(adapter.trained) + 1):
            return other
        raise
    # A head that seems new may be the stored one, under the name that it has in memory.
    if added := merging.added(weights, adapter):
        with suppress(ReshardError):
            return _in_another_spelling(source, weights, adapter, added) or made
    return made


def _in_another_spelling(
    source: Opened, weights: dict[str, Any], adapter: Adapter, added: int
) -> dict[str, Any] | None:
    """The merge in a spelling where the adapter fits, and adds fewer tensors than `added`."""
    where, asked = source.index.where, respelt.request_for(source, None)
    for spelling in (HF, TRANSFORMERS) if asked.config_of(weights, where) else ():
        there = respelling.respelt(weights, replace(asked, spelling=spelling), where)
        with suppress(NotItsBase):
            if merging.added(there.weights, adapter) < added:
                made = merging.merged(there.weights, adapter)
                back = replace(asked, spelling=there.chosen.source, source_spelling=spelling)
                return respelling.respelt(made, back, where).weights
    return None
