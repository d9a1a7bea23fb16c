"""What is known of particular classes, all of them torchao's. Any other is read by its shapes."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Scheme(NamedTuple):
    """How a quantised class lays out its inner tensors. The others serve all of a shard."""

    #: `table[codes] * scale`, NF4's variant of that, or `(codes - zero_point) * scale`.
    values: Literal["table", "nf4", "affine"]
    #: Those with an element for each tile of the shard, along each dimension.
    tiled: tuple[str, ...] = ()
    #: Those with an element for each run of the flattened shard.
    flat: tuple[str, ...] = ()


_AFFINE = Scheme("affine", tiled=("qdata", "scale", "zero_point"))
_SCHEMES = {
    "OptimState8bit": Scheme("table", ("codes",), ("scale",)),
    "OptimStateFp8": Scheme("table", ("codes",), ("scale",)),
    "OptimState4bit": Scheme("table", flat=("codes", "scale")),
    "NF4Tensor": Scheme("nf4", flat=("quantized_data", "quantized_scalers", "quantization_factor")),
    "Int8Tensor": _AFFINE,
    "Float8Tensor": _AFFINE,
    "IntxUnpackedToInt8Tensor": _AFFINE,
}
#: The attributes of those classes that only repeat what the inner tensors' shapes show.
SIZES = ("block_size", "n_blocks", "scaler_block_size", "_shape")
#: An inner tensor that some have, with a factor for each column of the layer's input.
OF_INPUTS = "act_pre_scale"

# These change how a weight is multiplied or sent, and keep its values as they are in one tensor.
_TRANSPARENT = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
    "Int8MixedPrecisionTrainingLinearWeight": "_data",
    "BitNetTrainingLinearWeight": "_data",
}
#: What those work out from the weight and keep. With None there, they work it out again.
CACHE = "_precomputed_scale"


def scheme_of(kind: str) -> Scheme | None:
    """`kind` is a class's full name. torchao moves its classes between modules."""
    return _SCHEMES.get(short(kind)) if is_torchaos(kind) else None


def values_in(kind: str) -> str | None:
    """The inner tensor that is all of a class's values, if it has one."""
    return _TRANSPARENT.get(short(kind)) if is_torchaos(kind) else None


def is_torchaos(kind: str) -> bool:
    return kind.startswith("torchao.")


def short(kind: str) -> str:
    return kind.rpartition(".")[2]
