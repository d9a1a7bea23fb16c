"""`adapter=`: which of PEFT's tensors belongs to which weight, and with what scale."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from math import sqrt
from typing import Any

from reshard.core import dtypes, lazy
from reshard.core.errors import MismatchError, UnsupportedError, listing, parsing
from reshard.core.lazy import LazyTensor
from reshard.naming import evidence, scales
from reshard.naming.names import is_within, join, owner
from reshard.storage import computed
from reshard.translation.lora import Layer, OfParameter
from reshard.translation.records import Config

# A model in memory has the adapter's name in these, and the adapter's own file does not.
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<kind>(embedding_)?[AB]|magnitude_vector)"
    r"(\.(?P<adapter>(?!weight$)[^.]+))?(\.weight)?"
)
_COPY = re.compile(r"(?P<module>.+?)\.modules_to_save\.(?P<adapter>[^.]+)\.(?P<rest>.+)")
# Beside a module that was trained whole, a file may have the untrained one and a second copy.
_AGAIN = re.compile(r"\.(original_module|modules_to_save)\.")
_HOLDERS = re.compile(r"(?<![^.])(base_model\.model|base_layer|original_module)\.")
# A module whose parameters are adapted is wrapped once for each of them.
_NESTING = re.compile(r"(\.base_layer)+$")
# Settings that merging follows, or that the tensors show. Any other must be unset.
_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "runtime_config", "megatron_core", "qalora_group_size"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "ensure_weight_tying", "init_lora_weights"),
    *("eva_config", "corda_config", "loftq_config", "target_parameters"),
}
# The other ways to initialise take the adapter's first values out of the base.
_LEAVING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_WITH_PEFT = "Merge it with PEFT's merge_and_unload."
_ITS_BASE = "The source must be the model that the adapter was trained on."
_DEQUANTIZE = "If that is quantised, pass dequantize=True (--dequantize)."
_WITH_A_HEAD = (
    "The adapter was trained on a class that holds the source's model, as one with a head does. "
    "Load the base with that class, save it with save_pretrained, and merge into that folder."
)
_ITS_CONFIG = "Use the adapter_config.json that was saved with these weights."

Factors = dict[str, LazyTensor]


class NotItsBase(MismatchError):
    """Perhaps only because the base is in another spelling."""


@dataclass
class Adapter:
    """By the names of the base model."""

    config: Config
    where: str
    #: For each module, the factors of each wrapper around it.
    factors: dict[str, dict[str, Factors]] = field(default_factory=dict)
    #: What was trained whole: heads, biases, a resized embedding.
    trained: dict[str, Any] = field(default_factory=dict)
    #: What PEFT's model, and so a pattern of the config, calls each module that has factors.
    inner: dict[str, str] = field(default_factory=dict)
    #: Of a live model, which may have changed them: by adapted weight, as `base_name` calls it.
    scales: Mapping[str, float] | None = None

    @property
    def embeddings(self) -> list[str]:
        """The weights that are adapted as embeddings."""
        found = self.factors.items()
        return [f"{m}.weight" for m, own in found if any("embedding_A" in x for x in own.values())]

    def has_copied(self, name: str) -> bool:
        """Whether a tensor was trained as a copy of the base's, and not in its place."""
        return any(f".{one}." in f".{name}" for one in self.config.get("modules_to_save") or ())


def base_name(name: str) -> str:
    return _HOLDERS.sub("", name)


def holds_adapter(weights: Mapping[str, Any]) -> bool:
    return any(map(_FACTOR.fullmatch, weights))


def of_file(tensors: Mapping[str, Any], config: Config, where: str) -> Adapter:
    """What `save_pretrained` wrote of a PEFT model."""
    _require_known(config, where)
    if (start := config.get("init_lora_weights", True)) not in _LEAVING_THE_BASE:
        raise UnsupportedError(
            f"init_lora_weights={start!r:.40} changed the base model, so the published base does "
            "not go with this adapter.",
            "Merge a checkpoint that holds the base and the adapter together.",
            where,
        )
    adapter, rest = _taken_out(tensors, config, where, None)
    own = (name for name in rest if not _AGAIN.search(name))
    adapter.trained |= {_HOLDERS.sub("", name): rest[name] for name in own}
    return adapter


def parted(
    weights: dict[str, Any], config: Config, where: str, folder: str
) -> tuple[Adapter, dict[str, Any]]:
    """The adapter and the base in a PEFT model's state. Of several, the one named as `folder`."""
    _require_known(config, where)
    names = {m["adapter"] for m in map(_FACTOR.fullmatch, weights) if m}
    if len(names) > 1 and folder not in names and "default" not in names:
        raise MismatchError(
            f"it holds the adapters {listing(sorted(map(str, names)))}.",
            "Pass as adapter= the folder that is named after the one to merge, as save_pretrained "
            "writes it.",
            where,
        )
    chosen = folder if folder in names else "default" if len(names) > 1 else names.pop()
    adapter, rest = _taken_out(weights, config, where, chosen)
    table = {name: _HOLDERS.sub("", name) for name in rest}
    base = {table[name]: value for name, value in rest.items()}
    said = evidence.of(weights)
    host = _HOLDERS.sub("", f"{said.host}.").removesuffix(".")
    return adapter, replace(said.renamed(table), host=host).on(base)


def _require_known(config: Config, where: str) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        cause = f"the adapter is of the type {kind!r:.40}, and reshard merges only LoRA and DoRA."
        raise UnsupportedError(cause, _WITH_PEFT, where)
    if unknown := [key for key, value in config.items() if value and key not in _SETTINGS]:
        cause = f"the adapter sets {listing(unknown)}, which reshard does not merge."
        raise UnsupportedError(cause, _WITH_PEFT, where)


def _taken_out(
    tensors: Mapping[str, Any], config: Config, where: str, chosen: str | None
) -> tuple[Adapter, dict[str, Any]]:
    adapter, rest = Adapter(config, where), {}
    for name, value in tensors.items():
        if not (found := _FACTOR.fullmatch(name) or _COPY.fullmatch(name)):
            rest[name] = value
        elif found["adapter"] == chosen:
            outermost = _NESTING.sub("", found["module"])
            module = _HOLDERS.sub("", outermost)
            if found.re is _FACTOR and isinstance(value, LazyTensor):
                wrappers = adapter.factors.setdefault(module, {})
                wrappers.setdefault(found["module"], {})[found["kind"]] = value
                adapter.inner[module] = outermost.split("base_model.model.", 1)[-1]
            else:
                adapter.trained[join(module, found.groupdict().get("rest", name))] = value
    if not adapter.factors:
        raise MismatchError("there are no LoRA weights here.", "Name the adapter's folder.", where)
    return adapter, rest


def merged(base: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    """A tie ends where the adapter changes one of its names, as it did in training."""
    said = evidence.of(base)
    implied = said.implied(base)
    result = base | implied
    parameters = {module: _parameters(module, result, adapter) for module in adapter.factors}
    _require_base(result, adapter, parameters)
    shared: dict[Hashable, list[str]] = {}
    for name, value in result.items():
        if isinstance(value, LazyTensor) and value.nbytes and name not in adapter.trained:
            shared.setdefault(lazy.identity(value), []).append(name)
    for name, value in adapter.trained.items():
        old = result.get(name)
        is_in_place = isinstance(old, LazyTensor) and not adapter.has_copied(name)
        twins = shared.get(lazy.identity(result[name]), []) if is_in_place else []
        result |= dict.fromkeys([name, *twins], _in_dtype_of(old, value))
    for module, names in parameters.items():
        if names:
            result |= _merged_parameters(module, {name: result[name] for name in names}, adapter)
        else:
            result[f"{module}.weight"] = _merged_layer(module, result, adapter)
    ties = {
        copy: one
        for copy, one in said.ties.items()
        if copy not in result or one not in result or lazy.are_tied(result[copy], result[one])
    }
    result = {name: v for name, v in result.items() if name not in implied or name not in ties}
    return replace(said, ties=ties).on(result)


def _in_dtype_of(old: Any, new: Any) -> Any:
    """A read that asks for another dtype gets the stored values, rounded once."""
    are_floats = all(isinstance(t, LazyTensor) and dtypes.is_float(t.dtype) for t in (old, new))
    if not are_floats or old.dtype == new.dtype:
        return new
    wide = computed.wide(new.dtype)
    return computed.tensor(new.shape, old.dtype, [new], lambda box, fetch: fetch(0, box, wide))


def added(base: dict[str, Any], adapter: Adapter) -> int:
    """How many of the tensors that were trained whole the base lacks, such as a new head's."""
    return len(adapter.trained.keys() - base.keys() - evidence.of(base).implied(base).keys())


def _parameters(module: str, base: Mapping[str, Any], adapter: Adapter) -> list[str]:
    """Those of a module's own that `target_parameters` names. None if it is adapted as a layer."""
    with parsing(adapter.where, "adapter_config.json"):
        targets = adapter.config.get("target_parameters") or ()
        ends = {(f".{target}", target.rpartition(".")[2]) for target in targets}
    keys = {key for end, key in ends if f".{adapter.inner[module]}.{key}".endswith(end)}
    return [name for key in sorted(keys) if (name := join(module, key)) in base]


def _require_base(
    base: Mapping[str, Any], adapter: Adapter, parameters: Mapping[str, list[str]]
) -> None:
    adapted = {module: names or [f"{module}.weight"] for module, names in parameters.items()}
    absent = [name for name in adapter.trained if not (name in base or adapter.has_copied(name))]
    for module, wrappers in adapter.factors.items():
        absent += [module] * (sum(name in base for name in adapted[module]) != len(wrappers))
    if absent:
        is_headless = all(f"{name.partition('.')[2]}.weight" in base for name in adapter.factors)
        raise NotItsBase(
            f"the adapter is for weights that the source lacks: {listing(absent)}.",
            _WITH_A_HEAD if is_headless else f"{_ITS_BASE} {_DEQUANTIZE}",
            adapter.where,
        )
    codes = scales.scaled(base)
    for name in chain.from_iterable(adapted.values()):
        weight = base[name]
        if name in codes or not (isinstance(weight, LazyTensor) and dtypes.is_float(weight.dtype)):
            raise UnsupportedError(
                f"{name} is quantised, and an adapter cannot be merged into quantised weights.",
                "Pass dequantize=True (--dequantize), or merge into the unquantised base.",
                adapter.where,
            )


def _merged_layer(module: str, weights: Mapping[str, Any], adapter: Adapter) -> LazyTensor:
    (found,), weight = adapter.factors[module].values(), weights[f"{module}.weight"]
    kind = "embedding_" if "embedding_A" in found else ""
    layer = Layer(*_factors(module, found, kind, adapter))
    if not (
        ways := [way for way in ([True] if kind else [False, True]) if layer.fits(weight, way)]
    ):
        raise _misfit(module, [layer], [weight], adapter)
    if len(ways) > 1:  # PEFT keeps only the last layer's way in its config
        seen = set(_ways_beside(module, weights))
        ways = list(seen) if len(seen) == 1 else [bool(adapter.config.get("fan_in_fan_out"))]
    scale = _scale(f"{module}.weight", adapter.inner[module], layer.rank(weight), adapter)
    return layer.merged(weight, scale, ways[0])


def _merged_parameters(
    module: str, weights: Mapping[str, LazyTensor], adapter: Adapter
) -> dict[str, LazyTensor]:
    """Only the shapes say which wrapper is whose, and which way round a module keeps its stacks."""
    wrappers = adapter.factors[module].values()
    layers = [OfParameter(*_factors(module, found, "", adapter)) for found in wrappers]
    readings = []
    for way in (False, True) if any(one.ndim == 3 for one in weights.values()) else (False,):
        fitting = {name: [x for x in layers if x.fits(one, way)] for name, one in weights.items()}
        if all(fitting.values()) and len(set(map(id, chain(*fitting.values())))) == len(layers):
            readings.append((way, fitting))
    if not readings:
        raise _misfit(module, layers, weights.values(), adapter)
    (way, fitting), *others = readings
    if others or any(len(found) > 1 for found in fitting.values()):
        cause = (
            f"the LoRA matrices of {module} fit {listing(list(weights))} in more than one way, "
            "and the adapter does not record which is right."
        )
        raise UnsupportedError(cause, _WITH_PEFT, adapter.where)
    result = {}
    for name, (layer,) in fitting.items():
        inner, weight = adapter.inner[module] + name.removeprefix(module), weights[name]
        result[name] = layer.merged(weight, _scale(name, inner, layer.rank(weight), adapter), way)
    return result


def _factors(
    module: str, found: Factors, kind: str, adapter: Adapter
) -> tuple[LazyTensor, LazyTensor, LazyTensor | None]:
    wanted = {f"{kind}A", f"{kind}B", *["magnitude_vector"] * bool(adapter.config.get("use_dora"))}
    if found.keys() != wanted:
        cause = (
            f"{module} has {listing(sorted(found))}, and its config needs "
            f"{listing(sorted(wanted))}."
        )
        raise MismatchError(cause, _ITS_CONFIG, adapter.where)
    return found[f"{kind}A"], found[f"{kind}B"], found.get("magnitude_vector")


def _misfit(
    module: str, layers: Iterable[Layer], weights: Iterable[LazyTensor], adapter: Adapter
) -> MismatchError:
    products = " and ".join(f"{layer.b.shape} by {layer.a.shape}" for layer in layers)
    shapes = " and ".join(str(weight.shape) for weight in weights)
    cause = f"{module} has LoRA matrices of {products}, which do not fit the shape {shapes}."
    return MismatchError(cause, _ITS_BASE, adapter.where)


def _scale(weight: str, inner: str, stored_rank: int, adapter: Adapter) -> float:
    if adapter.scales is not None:
        if weight not in adapter.scales:
            cause = f"the layer of {weight} has no scale for this adapter."
            raise MismatchError(cause, "Check adapter_name= and at=.", adapter.where)
        return adapter.scales[weight]
    config, own = adapter.config, scaling(adapter.config)
    with parsing(adapter.where, "adapter_config.json"):
        rank = _setting(inner, config.get("rank_pattern"), config.get("r", 8))
        alpha = float(_setting(inner, own["alpha_pattern"], own["lora_alpha"]))
    if rank != stored_rank:
        cause = f"{inner} has the rank {stored_rank}, and the config says {rank}."
        raise MismatchError(cause, _ITS_CONFIG, adapter.where)
    return alpha / (sqrt(rank) if own["use_rslora"] else rank)


def scaling(config: Config) -> dict[str, Any]:
    """The settings that make the same matrices change a weight by more or less."""
    return {
        "lora_alpha": config.get("lora_alpha", 8),
        "alpha_pattern": config.get("alpha_pattern") or {},
        "use_rslora": bool(config.get("use_rslora")),
    }


def _setting(module: str, patterns: Mapping[str, Any] | None, default: Any) -> Any:
    """That of the first pattern that matches whole segments at the end of the module's name."""
    matching = (
        v for key, v in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)
    )
    return next(matching, default)


def _ways_beside(module: str, weights: Mapping[str, Any]) -> Iterator[bool]:
    """Whether the layers beside a square one are [in, out], as far as their biases show it."""
    for name, bias in weights.items():
        if name.endswith(".bias") and is_within(name, owner(module)):
            shape = getattr(weights.get(f"{owner(name)}.weight"), "shape", ())
            if owner(owner(name)) == owner(module) and len(set(shape)) == len(shape) == 2:
                yield getattr(bias, "shape", None) == shape[1:]
