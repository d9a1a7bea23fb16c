"""Live models as `translation` asks about them, above all those of transformers."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from weakref import WeakKeyDictionary

import torch
from torch import nn

from reshard.core import dtypes, torch_bridge
from reshard.core.errors import ReshardError
from reshard.core.tree import Path
from reshard.naming.evidence import Evidence
from reshard.naming.names import inside, is_within, join
from reshard.training.layouts import wrappers
from reshard.training.live.entries import Weights
from reshard.training.live.models import Model, Slot
from reshard.training.live.wrapper_hooks import HOOK_TABLES
from reshard.translation import megatron, records, transformers_rules
from reshard.translation.architecture import Wanted
from reshard.translation.edits import Shapes
from reshard.translation.loading import Host
from reshard.translation.records import MEGATRON, TRANSFORMERS, ModelRecord
from reshard.translation.transformers_rules import Rules, Unavailable

# Recording the rules of a large MoE takes seconds, and a run saves the same model again and again.
_RECORDED: WeakKeyDictionary[nn.Module, tuple[object, str]] = WeakKeyDictionary()


def hosts(weights: Weights) -> list[Host]:
    """Pipeline chunks of one class are one model."""
    found: dict[str, Host] = {}
    for model in weights.models:
        for name in _outermost(model):
            shapes = _shapes(weights, name)
            found.setdefault(name, Host(name, shapes, cache(partial(_rules, model, name, shapes))))
    return list(found.values())


def wanted(entries: Mapping[Path, Weights], path: Path) -> Wanted:
    return Wanted(_shapes(entries[path], ""), _megatrons_settings(entries[path]))


def stamp(weights: Weights) -> object:
    """What a translation of these weights depends on, beside their names and shapes."""
    found = [one.modules[name] for one in weights.models for name in _outermost(one)]
    return [(wrappers.own_class(m), repr(m.config)) for m in found], _megatrons_settings(weights)


def _megatrons_settings(weights: Weights) -> records.Config:
    configs = (getattr(model.modules.get(""), "config", None) for model in weights.models)
    return next(filter(None, map(megatron.settings_of_live, configs)), {})


def described(weights: Weights, said: Evidence, others: Iterable[Weights]) -> Evidence:
    """With the config of each transformers model among these, and its translation to disk.

    A state dict that has the very names and shapes of one of the `others`, as an average does, is
    taken to be of that model.
    """
    if weights.mapping is None or said.architecture or said.hosted:
        return _described(weights, said)
    shapes, modules = _shapes(weights, ""), (one for one in others if one.mapping is None)
    found = [_described(one, said) for one in modules if _shapes(one, "") == shapes]
    return found[0] if found and all(one == found[0] for one in found) else said


def _described(weights: Weights, said: Evidence) -> Evidence:
    if not (found := hosts(weights)) and (settings := _megatrons_settings(weights)):
        return replace(said, architecture=ModelRecord(MEGATRON, settings=settings).text())
    return (
        said.of_models({one.name: _record(weights, one).text() for one in found}) if found else said
    )


def _record(weights: Weights, host: Host) -> ModelRecord:
    model = next(one for one in weights.models if host.name in _outermost(one))
    module, record = model.modules[host.name], ModelRecord()
    # The save is whole without these. Where the API is not there, the names will have to tell.
    with suppress(Unavailable):
        config, generation = transformers_rules.configs_of(module, _dtype(model, host.name))
        record = ModelRecord(config=config, generation=generation)
        record = replace(record, spelling=TRANSFORMERS, rules=_recorded(module, host, config))
        published = transformers_rules.with_older_keys(module, config)
        record = replace(record, published={} if published == config else published)
    return record


def computed(model: Model, empty: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The values that transformers gives to those of these tensors that no file holds."""
    found: dict[str, torch.Tensor] = {}
    for host in _outermost(model):
        own = {inside(name, host): t.dtype for name, t in empty.items() if is_within(name, host)}
        with suppress(Unavailable):  # they are then reported, as any other model's are
            values = transformers_rules.computed(_skeleton(model, host), own) if own else {}
            found |= {join(host, name): value for name, value in values.items()}
    return found


def _outermost(model: Model) -> Iterable[str]:
    return model.outermost(transformers_rules.is_model) if "transformers" in sys.modules else ()


def _shapes(weights: Weights, host: str) -> Shapes:
    found = {inside(n, host): one.shape for n, one in weights.slots() if is_within(n, host)}
    return {name: shape for name, shape in found.items() if shape is not None}


def _dtype(model: Model, host: str) -> str | None:
    kinds = (
        s.tensor.dtype for n, s in model.slots.items() if is_within(n, host) and s.is_parameter
    )
    first = next((kind for kind in kinds if kind.is_floating_point and kind.itemsize > 1), None)
    return dtypes.name_of(torch_bridge.numpy_dtype(first)) if first else None


def _recorded(module: nn.Module, host: Host, config: records.Config) -> str:
    key = config, host.shapes, transformers_rules.used_rules(module)
    if _RECORDED.get(module, (None,))[0] != key:
        rules = Rules.of_twin(module, config) or host.rules()
        _RECORDED[module] = key, _packed(rules, module)
    return _RECORDED[module][1]


def _packed(rules: Rules, module: nn.Module) -> str:
    try:
        to_disk = rules.to_disk(module)
    except Unavailable:
        raise
    except ReshardError:  # a rule that is no index edit, which an export will ask for and refuse
        return ""
    optional = [to_disk.renames[name] for name in rules.optional if name in to_disk.renames]
    return records.packed(to_disk, sorted(optional))


def _rules(model: Model, host: str, shapes: Shapes) -> Rules:
    return Rules(_skeleton(model, host), shapes)


def _skeleton(model: Model, host: str) -> nn.Module:
    """A copy of a module as its author wrote it: no wrappers, no hooks, and whole meta tensors."""
    made: dict[str, nn.Module] = {}
    tensors: dict[object, torch.Tensor] = {}
    for name, module in model.modules.items():
        if is_within(name, host):
            made[name] = bare = object.__new__(wrappers.own_class(module))
            own = {key: v for key, v in vars(module).items() if not torch.is_tensor(v)}
            vars(bare).update(own, **{table: OrderedDict() for table in HOOK_TABLES})
            for table in ("_parameters", "_buffers", "_modules"):
                vars(bare)[table] = dict.fromkeys(own[table])
            if name != host:
                made[name.rpartition(".")[0]]._modules[name.rpartition(".")[2]] = bare
    transient = {name: Slot(name, tensor) for name, tensor in model.transient.items()}
    for name, slot in (model.slots | transient).items():
        if is_within(name, host) and slot.shape is not None:
            owner, _, key = name.rpartition(".")
            new = torch.empty(slot.shape, dtype=slot.tensor.dtype, device="meta")
            new = nn.Parameter(new, requires_grad=False) if slot.is_parameter else new
            holder = made[owner]._parameters if slot.is_parameter else made[owner]._buffers
            holder[key] = tensors.setdefault(slot.member or id(slot.tensor), new)  # type: ignore[assignment]
    return made[host]
