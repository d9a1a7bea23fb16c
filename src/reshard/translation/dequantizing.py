"""`dequantize=`: FP8 and MXFP4 codes with their scales, as the weights that they stand for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from reshard.core import dtypes, tree
from reshard.core.boxes import Box, Shape
from reshard.core.errors import MismatchError, UnsupportedError, listing, parsing
from reshard.core.lazy import LazyTensor
from reshard.naming import evidence, scales
from reshard.naming.names import owner
from reshard.storage import computed
from reshard.storage.computed import FLOAT32, Fetch
from reshard.translation import records
from reshard.translation.records import Config

KEY = "quantization_config"
_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "mxfp4", "torchao")
# Both multiply the codes, whatever "inv" suggests.
_SCALES = ("_scale_inv", "_scale")
_OF_ACTIVATIONS = re.compile(r"(^|[._])((input|output|activation|[qkv]|kv)_scale|input_scale_ub)$")
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], FLOAT32)
_NIBBLES = np.concatenate([_E2M1, -_E2M1])
#: The two values in each byte of MXFP4, the low nibble's first.
_PAIRS = np.stack([np.tile(_NIBBLES, 16), np.repeat(_NIBBLES, 16)], axis=1)
ITS_LIBRARY = "Dequantise it with the library that quantised it."


def dequantized(weights: dict[str, Any], config: Config, where: str) -> dict[str, Any]:
    """Weights that are not quantised come back as they are."""
    with parsing(where, KEY):
        scheme = scheme_of(config)
        blocks = _block_sizes(scheme, where)
        stated = config.get("dtype") or config.get("torch_dtype")
    is_usual = stated in ("float32", "float16")
    dtype = dtypes.parse(stated if is_usual else "bfloat16")
    tensors = {name: one for name, one in weights.items() if isinstance(one, LazyTensor)}
    made: dict[str, tuple[str, LazyTensor]] = {}
    used: set[str] = set()
    for name, codes in tensors.items():
        stem = name.removesuffix("_blocks")
        scale = next((name + end for end in _SCALES if name + end in tensors), None)
        if scale and dtypes.is_float8(codes.dtype):
            made[name] = name, _fp8(codes, tensors[scale], blocks, dtype, f"{where}: {name}")
            used.add(scale)
        elif stem != name and scheme.get("quant_method") == "mxfp4" and f"{stem}_scales" in tensors:
            made[name] = stem, _mxfp4(codes, tensors[f"{stem}_scales"], dtype, f"{where}: {name}")
            used.add(f"{stem}_scales")
    near = {module for name in made for module in (owner(name), owner(owner(name)))}
    used |= {name for name in tensors if owner(name) in near and _OF_ACTIVATIONS.search(name)}
    result = dict(made.get(name, (name, v)) for name, v in weights.items() if name not in used)
    _require_plain(result, bool(scheme), where)
    record = records.of(weights, where)
    # What `save` recorded of a quantised model has the names of its codes and scales.
    record = replace(record, config=unquantized(record.config), rules="") if made else record
    return record.on(evidence.of(weights).on(result))


def scheme_of(config: Config) -> Config:
    return config.get(KEY) or (config.get("text_config") or {}).get(KEY) or {}


def unquantized(config: Config) -> Config:
    inner = {key: unquantized(config[key]) for key in ["text_config"] if config.get(key)}
    return {key: value for key, value in config.items() if key != KEY} | inner


def _block_sizes(scheme: Config, where: str) -> set[Shape]:
    """The sizes of block that a scheme states. Raises unless codes and scales are all it has."""
    if scheme and (method := scheme.get("quant_method")) not in _METHODS:
        cause = f"it is quantised with {method!r:.40}, and reshard dequantises {listing(_METHODS)}."
        raise UnsupportedError(cause, ITS_LIBRARY, where)
    groups = [group.get("weights") or {} for group in (scheme.get("config_groups") or {}).values()]
    if others := list(_other_compression(scheme, groups)):
        cause = f"its weights have {listing(others)}, which reshard does not undo."
        raise UnsupportedError(cause, ITS_LIBRARY, where)
    stated = [scheme.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
    stated += [(1, group["group_size"]) for group in groups if (group.get("group_size") or 0) > 0]
    return {tuple(max(int(size), 1) for size in sizes) for sizes in stated if sizes}


def _other_compression(scheme: Config, groups: list[Config]) -> Iterator[str]:
    if scheme.get("transform_config"):
        yield "rotations"
    if (scheme.get("sparsity_config") or {}).get("format", "dense") != "dense":
        yield "a sparse format"
    for group in filter(None, groups):
        if (group.get("type"), group.get("num_bits")) != ("float", 8):
            yield f"{group.get('num_bits')}-bit {group.get('type')} codes"
        if not group.get("symmetric", True) or group.get("actorder") in ("group", True):
            yield "zero points or reordered groups"


def _require_plain(weights: Mapping[str, object], is_quantized: bool, where: str) -> None:
    left = list(scales.scaled(weights))
    if is_quantized:
        left += [tree.dotted(at) for at, one in tree.tensors(weights) if _is_codes(at, one)]
    if left:
        raise UnsupportedError(
            "these are quantised weights whose scales are absent, or of an unknown scheme: "
            f"{listing(dict.fromkeys(left))}.",
            ["If its config.json lies elsewhere, pass config_from= (--config-from).", ITS_LIBRARY],
            where,
        )


def _is_codes(path: tree.Path, tensor: LazyTensor) -> bool:
    is_packed = tensor.dtype.kind in "iuV" and str(path[-1]).endswith(("weight", "_blocks"))
    return dtypes.is_float8(tensor.dtype) or (is_packed and tensor.dtype.itemsize == 1)


@cache
def _values_of(dtype: np.dtype) -> np.ndarray:
    """Of each byte. A scale that is stored as uint8 is an exponent."""
    every = np.arange(256, dtype=np.uint8)
    return every.view(dtypes.parse("float8_e8m0fnu") if dtype.kind == "u" else dtype).astype(
        FLOAT32
    )


def _widened(array: np.ndarray) -> np.ndarray:
    if array.itemsize == 1:
        return _values_of(array.dtype).take(array.view(np.uint8))
    return array.astype(computed.wide(array.dtype), copy=False)


def _fp8(
    codes: LazyTensor, scale: LazyTensor, blocks: set[Shape], dtype: np.dtype, where: str
) -> LazyTensor:
    if not (dtypes.is_float(scale.dtype) or scale.dtype == dtypes.UINT8):
        raise UnsupportedError(f"its scales are {dtypes.name_of(scale.dtype)}.", ITS_LIBRARY, where)
    if scale.nbytes == scale.dtype.itemsize:
        scale = scale.reshape(())
    scale = scale.reshape(scale.shape + (1,) * (codes.ndim - scale.ndim))
    steps = _steps(codes.shape, scale.shape, blocks, where)

    def formula(box: Box, fetch: Fetch) -> np.ndarray:
        places = [np.arange(at, at + size) // step for at, size, step in zip(*box, steps)]
        first = tuple(int(one[0]) for one in places)
        sizes = tuple(int(one[-1]) - low + 1 for one, low in zip(places, first))
        factors = _widened(fetch(1, Box(first, sizes)))
        for dim in reversed(range(len(sizes))):
            factors = factors.take(places[dim] - first[dim], dim) if sizes[dim] > 1 else factors
        return _widened(fetch(0, box)) * factors

    return computed.tensor(codes.shape, dtype, [codes, scale], formula)


def _steps(codes: Shape, scale: Shape, blocks: set[Shape], where: str) -> Shape:
    """How many codes share a scale, along each dimension. The last block may be short."""

    def fits(steps: Shape) -> bool:
        return len(steps) == len(codes) and scale == tuple(-(-n // b) for n, b in zip(codes, steps))

    plain = tuple(max(size, 1) if count == 1 else 1 for size, count in zip(codes, scale))
    stated = {(1,) * (len(codes) - len(sizes)) + sizes for sizes in blocks}
    found = [plain] if fits(plain) else list(filter(fits, stated))
    if len(found) != 1:
        sizes = listing(map(list, blocks)) or "none"
        raise MismatchError(
            f"quantised weights of shape {codes} have scales of shape {scale}, which do not show "
            f"the size of a block. The config states {sizes}.",
            "Pass the folder whose config.json has its weight_block_size as config_from= "
            "(--config-from).",
            where,
        )
    return found[0]


def _mxfp4(blocks: LazyTensor, scale: LazyTensor, dtype: np.dtype, where: str) -> LazyTensor:
    """[experts, out, groups, bytes of a group] gives [experts, in, out]."""
    are_bytes = blocks.dtype == scale.dtype == dtypes.UINT8
    if not (are_bytes and blocks.ndim == 4 and scale.shape == blocks.shape[:3]):
        cause = f"{blocks!r} with the scales {scale!r} is not how MXFP4 stores experts."
        raise UnsupportedError(cause, ITS_LIBRARY, where)
    experts, rows, groups, nbytes = blocks.shape

    def formula(box: Box, fetch: Fetch) -> np.ndarray:
        first, skipped = divmod(box.offsets[2], 2 * nbytes)
        whole = box.along(2, first, -(-(skipped + box.sizes[2]) // (2 * nbytes)))
        values = _PAIRS.take(fetch(0, Box((*whole.offsets, 0), (*whole.sizes, nbytes))), axis=0)
        values = values.reshape(*whole.sizes, -1)
        values *= _widened(fetch(1, whole))[..., None]
        return values.reshape(*box.sizes[:2], -1)[..., skipped : skipped + box.sizes[2]]

    shape = experts, rows, groups * 2 * nbytes
    return computed.tensor(shape, dtype, [blocks, scale], formula).transpose(1, 2)
