"""A shard of a wrapper subclass, to and from the call that `torch.save` writes for it."""

from __future__ import annotations

from reshard.core import dtypes, lazy, tree
from reshard.core.boxes import row_major
from reshard.core.lazy import LazyTensor
from reshard.core.subclasses import packed, schemes
from reshard.core.subclasses.packed import Packed
from reshard.core.values import Opaque, TorchConstant, class_name, fields, qualname

#: `rank_files` places these by what their other attributes say.
DISTRIBUTED = ("DTensor", "ShardedTensor")


def as_tensor(record: Opaque, where: object) -> LazyTensor | None:
    """For a record of the class, with the arguments of `_rebuild_wrapper_subclass`."""
    if class_name(record) in DISTRIBUTED or not record.args:
        return None
    saved, (_, dtype, sizes, *_) = fields(record), record.args
    inner = {key: one for key, one in saved.items() if isinstance(one, LazyTensor)}
    if not inner or any(class_name(one) in DISTRIBUTED for one in saved.values()):
        return None
    if dtype.name not in dtypes.BY_NAME or any(type(key) is not str for key in saved):
        return None
    dtype = dtypes.BY_NAME[dtype.name]
    shape = lazy.checked_shape(sizes, dtype, where)
    if (values := inner.get(schemes.values_in(record.name))) is not None and values.shape == shape:
        return values
    context = {key: value for key, value in saved.items() if key not in inner}
    return Packed(record._module, qualname(record), shape, dtype, inner, context).whole()


def as_record(shard: Packed) -> Opaque:
    cls, dtype = Opaque(shard.module, shard.qualname), dtypes.name_of(shard.dtype)
    view = TorchConstant("attribute", dtype), shard.shape, row_major(shard.shape), 0
    place = TorchConstant("attribute", "strided"), TorchConstant("device", "cpu"), False
    rebuild = Opaque("torch._utils", "_rebuild_wrapper_subclass")
    state = {**shard.context, **shard.inner}
    return Opaque(
        "torch._tensor", "_rebuild_from_type_v2", (rebuild, cls, (cls, *view, *place), state)
    )


def is_harmless(shard: Packed) -> bool:
    """Whether it names only classes of torchao's, which has `weights_only=True` accept its own."""
    waiting: list[object] = [Opaque(shard.module, shard.qualname), dict(shard.context)]
    seen: set[int] = set()
    if shard.module == "torchao" or any(map(packed.shown_in, shard.inputs)):
        return False
    while waiting:
        for _, one in tree.leaves(waiting.pop()):
            if isinstance(one, Opaque) and id(one) not in seen:
                name = qualname(one)
                if not (
                    schemes.is_torchaos(one.name) and name.isidentifier() and name[0].isupper()
                ):
                    return False
                seen.add(id(one))
                waiting.append([one.args, one.state, one._kwargs, one._items, one._elements])
            elif not isinstance(one, Opaque | TorchConstant | str | int | float | tuple | None):
                return False
    return True
