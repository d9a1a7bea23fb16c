"""How torchao files a subclass in safetensors: `x.weight` becomes `x._weight_qdata` and so on.

The header has JSON under `x.weight` that names the class and gives its other attributes.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reshard.core import dtypes, lazy, tree
from reshard.core.errors import ReshardError, UnsupportedError
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed, recutting, schemes
from reshard.core.subclasses.packed import Packed
from reshard.core.values import Opaque, TorchConstant, class_name, fields
from reshard.formats.codecs import json_reader
from reshard.naming import evidence

_NAMES, _DTYPE = "tensor_names", "torch.dtype"
#: In the context of a tensor from such a file: its JSON, which is written back as it is.
AS_FILED = "__header__"
_INT4 = "block_size", "shape"
#: The classes that torchao reads from such a file, with the arguments that each takes from it.
_CLASSES = {
    "Int8Tensor": ("block_size", "dtype", "act_quant_kwargs", "reduce_range"),
    "Float8Tensor": ("block_size", "dtype", "act_quant_kwargs", "mm_config", "kernel_preference"),
    "IntxUnpackedToInt8Tensor": ("block_size", "dtype", "target_dtype", "activation_quantization"),
    "Int4Tensor": (*_INT4, "activation_dtype"),
    "Int4TilePackedTo4dTensor": _INT4,
    "Int4PlainInt32Tensor": _INT4,
}
# A pickle has an enum's value, the header its name. The others' values are their names.
_MAPPING_TYPES = {1: "SYMMETRIC", 2: "SYMMETRIC_NO_CLIPPING_ERR", 3: "ASYMMETRIC"}
_MM_CONFIG = "emulate", "use_fast_accum", "pad_inner_dim"


def _stem(name: str) -> str:
    module, dot, key = name.rpartition(".")
    return f"{module}{dot}_{key}_"


def inner_names(weights: Mapping[str, object]) -> dict[str, dict[str, str]]:
    """For each subclass that the header describes, the stored names of its inner tensors."""
    header, found = evidence.of(weights).header, {}
    for name, text in header.items() if _NAMES in header else ():
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            names = {
                key: _stem(name) + key for key in json_reader.parse(text)["_tensor_data_names"]
            }
            if names and all(isinstance(weights.get(one), LazyTensor) for one in names.values()):
                found[name] = names
    return found


def folded(weights: dict[str, Any]) -> dict[str, Any]:
    """The weights with one tensor in the place of each subclass's several."""
    said, made, taken = evidence.of(weights), {}, set[str]()
    for name, names in inner_names(weights).items():
        with suppress(ReshardError, ValueError, TypeError, KeyError, AttributeError, IndexError):
            inner = {key: weights[one] for key, one in names.items()}
            made[name] = _shard(said.header[name], inner).whole(name)
            taken.update(names.values())
    if not made:
        return weights
    kept = {name: one for name, one in weights.items() if name not in taken} | made
    header = {key: text for key, text in said.header.items() if '"_type"' not in text}
    header.pop(_NAMES, None)
    return replace(said, header=header).on({name: kept[name] for name in sorted(kept, key=str)})


def folded_within(root: tree.Node) -> tree.Node:
    """For weights at the top of a tree, or in one of its entries, as after a conversion."""
    if not isinstance(root, dict):
        return root
    entries = ((key, one) for key, one in tree.branches(root) if isinstance(one, dict))
    made = {key: new for key, one in entries if (new := folded(one)) is not one}
    return tree.rebuilt(root, {**root, **made}.items()) if made else folded(root)


def _shard(text: str, inner: dict[str, LazyTensor]) -> Packed:
    """Objects in the context are left out. They say how to multiply, and not what is stored."""
    facts = json_reader.parse(text)
    context: dict[str, Any] = {
        key: TorchConstant("attribute", value["_data"]) if isinstance(value, dict) else value
        for key, value in facts["_data"].items()
        if not isinstance(value, dict) or value["_type"] == _DTYPE
    }
    codes, stated = inner["qdata"], context.get("dtype") or context.get("orig_dtype")
    sizes = list(context.get("shape") or codes.shape)
    element = getattr(context.get("elem_dtype"), "name", "")
    sizes[-1] *= 2 if facts["_type"] == "NVFP4Tensor" or element.startswith("float4") else 1
    dtype = dtypes.parse(getattr(stated, "name", "bfloat16"))
    shape = lazy.checked_shape(sizes, dtype, "")
    return Packed("torchao", str(facts["_type"]), shape, dtype, inner, context | {AS_FILED: text})


def flattened(weights: Mapping[str, LazyTensor]) -> Mapping[str, LazyTensor]:
    """The weights as plain tensors, with the header that torchao needs if any is a subclass."""
    if not any(map(packed.shown_in, weights.values())):
        return weights
    made: dict[str, LazyTensor] = {}
    header = {_NAMES: json.dumps(list(weights))}
    for name, tensor in weights.items():
        if shard := packed.shown_in(tensor) and recutting.joined(tensor, name):
            header[name] = str(shard.context.get(AS_FILED) or json.dumps(_described(shard, name)))
            made |= {_stem(name) + key: one for key, one in shard.inner.items()}
        else:
            header[name], made[name] = json.dumps({"_type": "Tensor"}), tensor
    said = evidence.of(weights)
    return replace(said, header={**said.header, **header}).on(made)


def _described(shard: Packed, name: str) -> dict[str, Any]:
    implied = {
        "dtype": TorchConstant("attribute", dtypes.name_of(shard.dtype)),
        "shape": shard.shape,
    }
    known = {**shard.context, **implied}
    try:
        keys = _CLASSES[shard.name if schemes.is_torchaos(shard.kind) else ""]
        data = {key: _as_json(known[key]) for key in keys if key in known}
    except (KeyError, TypeError, AttributeError, RecursionError):
        raise UnsupportedError(
            f"{name} is stored as {shard.name}, which cannot be written to safetensors.",
            f"Convert to torch or dcp, or leave it out (--drop). {packed.other_way(shard)}",
        ) from None
    return {"_type": shard.name, "_data": data, "_tensor_data_names": list(shard.inner)}


def _as_json(value: object) -> object:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [_as_json(one) for one in value]
    if isinstance(value, TorchConstant):
        return {"_type": _DTYPE, "_data": value.name}
    if not isinstance(value, Opaque):
        raise TypeError
    kind = class_name(value)
    if value.args is None:  # a member of an enum, by name
        return {"_type": schemes.short(value.name.rpartition(".")[0]), "_data": kind}
    if value._called:
        (member,) = value.args
        member = _MAPPING_TYPES[member] if kind == "MappingType" else member.upper()
        return {"_type": kind, "_data": member}
    saved = dict(zip(_MM_CONFIG, value.args)) if kind == "Float8MMConfig" else fields(value)
    return {"_type": kind, "_data": {key: _as_json(one) for key, one in saved.items()}}
