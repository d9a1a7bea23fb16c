"""Unknown subclasses whose shapes mislead, or whose form depends on their values."""

import dataclasses
import enum
from typing import NamedTuple

import pytest
import torch
from support.subclasses import Coded, as_dtensor, assert_bits, bits, holding, mesh, own
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.two_tensor import TwoTensor

import reshard


class Laid(Coded):
    """Keeps its values in the way that `how` names."""

    def dequantize(self):
        return WAYS[self.how][1](self)


def _sorted(values):
    order = values[:, 0].argsort()
    return {"kept": values[order], "place": order.argsort()}


def _with_book(values):
    return {"codes": values.long() % 96, "book": torch.arange(96) + values.min() // 96 * 96}


def _apart(kept, dim):
    return torch.stack([kept // 1000, kept % 1000], dim).flatten(0, 1)


def _paired(values):
    return values.view(-1, 2, values.shape[1]).flip(1).flatten(0, 1)


def _in_blocks(size):
    """With an offset for each run of `size` elements."""

    def made(values):
        low = values.view(-1, size).amin(1)
        return {"kept": values - low.repeat_interleave(size).view_as(values), "low": low}

    return made, lambda t: t.kept + t.low.repeat_interleave(size).view(t.shape)


WAYS = {
    "runs of 4": _in_blocks(4),
    "runs of 16": _in_blocks(16),
    "two in one": (lambda v: {"kept": v[::2] * 1000 + v[1::2]}, lambda t: _apart(t.kept, 1)),
    "half in half": (
        lambda v: {"kept": v.chunk(2)[0] * 1000 + v.chunk(2)[1]},
        lambda t: _apart(t.kept, 0),
    ),
    "plain": (lambda v: {"kept": v}, lambda t: t.kept),
    "book": (_with_book, lambda t: t.book[t.codes]),
    "flipped": (lambda v: {"kept": v.flip(0)}, lambda t: t.kept.flip(0)),
    "paired": (lambda v: {"kept": _paired(v)}, lambda t: _paired(t.kept)),
    "sorted": (_sorted, lambda t: t.kept[t.place]),
    "summed": (lambda v: {"kept": v.diff(dim=0, prepend=0 * v[:1])}, lambda t: t.kept.cumsum(0)),
    "palette": (
        lambda v: {"codes": torch.arange(len(v)).flip(0), "rows": v.flip(0)},
        lambda t: t.rows[t.codes],
    ),
    "mute": (lambda v: {"kept": v.flip(0)}, lambda t: t.exp()),
}
CUTTABLE = ("plain", "book", "runs of 4", "runs of 16", "two in one")


def _values(seed):
    return (torch.arange(96.0) * 37 % 96).view(12, 8).sort(1).values + 96 * seed


def _laid(how, values):
    return Laid(values.shape, WAYS[how][0](values), how=how)


def _rows(how, seed):
    return {"weight": as_dtensor(_laid(how, _values(seed)[own(12)].clone()), (12, 8))}


def _cut_and_save(path):
    for how in WAYS:
        reshard.save(path / how, _rows(how, 1))
        reshard.load(path / how, fresh := _rows(how, 2))
        assert_bits(bits(fresh), bits(_rows(how, 1)))
        whole = {"weight": _laid(how, _values(3))}
        if how in CUTTABLE:
            reshard.load(whole, fresh)
            assert torch.equal(fresh["weight"]._local_tensor.dequantize(), _values(3)[own(12)])
            # Without a target, nothing tells a vector of blocks from a table.
            if "runs" not in how and (joined := reshard.state_dict(fresh)):
                assert torch.equal(joined["weight"].dequantize(), _values(3))
            continue
        with pytest.raises(reshard.MismatchError, match=r"weight.*the cut \["):
            reshard.load(whole, fresh)
        with pytest.raises(reshard.MismatchError, match=r"weight.*the cut \["):
            reshard.state_dict(fresh)
    pair = {"weight": as_dtensor(TwoTensor(torch.zeros(6, 8), torch.zeros(6, 8)), (12, 8))}
    reshard.load({"weight": TwoTensor(_values(1), _values(2))}, pair)
    assert torch.equal(pair["weight"]._local_tensor.b, _values(2)[own(12)])


def _join(path):
    for how in WAYS:
        fresh = holding(weight=_laid(how, _values(2)))
        if how in CUTTABLE:
            reshard.load(path / how, fresh)
            assert torch.equal(fresh.weight.dequantize(), _values(1))
        else:
            with pytest.raises(reshard.MismatchError, match=r"weight.*the cut \[0:12, 0:8\]"):
                reshard.load(path / how, fresh)


def test_only_a_cut_that_the_class_confirms_is_made(ranks, tmp_path):
    ranks(2).run(_cut_and_save, tmp_path)
    ranks(2).run(_join, tmp_path)
    with pytest.raises(reshard.MismatchError, match=r"weight.*the cut \[0:12, 0:8\]"):
        reshard.convert(tmp_path / "flipped", tmp_path / "whole.pt")


class Rounding(enum.Enum):
    UP, DOWN = 1, 2


class Range(NamedTuple):
    low: float
    high: float


@dataclasses.dataclass
class Seen:
    rounding: Rounding
    range: Range
    history: list


def _measured(steps, rounding=Rounding.UP):
    seen = Seen(rounding, Range(-steps, steps / 3), [0.5] * steps)
    inner = {"codes": torch.full((4,), steps), "outliers": torch.arange(steps * 1.0)}
    context = {"seen": seen, "top": steps / 7 or None, "is_zero": not steps}
    return Coded((4,), inner, **context)


@pytest.mark.parametrize(("saved", "fresh"), [(3, 0), (0, 3), (2, 3)])
def test_what_depends_on_the_values_is_restored(tmp_path, saved, fresh):
    reshard.save(tmp_path, holding(weight=_measured(saved)))
    reshard.load(tmp_path, model := holding(weight=_measured(fresh)))
    assert_bits(bits(model.weight), bits(_measured(saved)))
    assert model.weight.__tensor_flatten__() == _measured(saved).__tensor_flatten__()
    with pytest.raises(reshard.MismatchError, match="has seen="):
        reshard.load(tmp_path, holding(weight=_measured(fresh, Rounding.DOWN)))


class Scaled(torch.Tensor):
    """Enough for FSDP2. Its `copy_` rounds, and it may have a shift."""

    @staticmethod
    def __new__(cls, codes, gain, shift=None):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=codes.dtype)

    def __init__(self, codes, gain, shift=None):
        self.codes, self.gain, self.shift = codes, gain, shift

    def __tensor_flatten__(self):
        return ["codes"] + ["shift"] * (self.shift is not None), self.gain

    @staticmethod
    def __tensor_unflatten__(inner, gain, size, stride):
        return Scaled(gain=gain, **inner)

    def dequantize(self):
        return self.codes * self.gain + (0 if self.shift is None else self.shift)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        def values(one):
            return one.dequantize() if isinstance(one, cls) else one

        first, name = args[0], function.overloadpacket.__name__
        if name == "copy_" and isinstance(first, cls):
            first.codes.copy_((values(args[1]) / first.gain).round())
            return first
        if name in ("detach", "view", "slice", "split", "new_zeros", "as_strided", "clone"):
            made = function(first.codes, *args[1:], **kwargs or {})
            return torch.utils._pytree.tree_map(lambda t: cls(t, first.gain, first.shift), made)
        return function(*torch.utils._pytree.tree_map(values, args), **kwargs or {})


@pytest.mark.parametrize("shifts", [(torch.ones(1), None), (None, torch.ones(1))])
def test_an_optional_inner_tensor_comes_and_goes(tmp_path, shifts):
    saved, fresh = (holding(weight=Scaled(torch.ones(3), 2.0, shift)) for shift in shifts)
    reshard.save(tmp_path, saved)
    reshard.load(tmp_path, fresh)
    assert_bits(bits(fresh), bits(saved))


def test_hooks_do_not_make_it_quantise_again(tmp_path):
    saved, fresh = (holding(weight=Scaled(torch.full((3,), x), x)) for x in (0.3, 2.0))
    fresh.register_load_state_dict_post_hook(lambda *_: None)
    reshard.save(tmp_path, saved)
    reshard.load(tmp_path, fresh)
    assert_bits(bits(fresh), bits(saved))


def test_wrappers_of_one_memory_with_other_settings_are_no_tie(tmp_path):
    codes = {"codes": torch.ones(3)}
    state = {"a": Coded((3,), codes, sign="+"), "b": Coded((3,), codes, sign="-")}
    reshard.save(tmp_path, holding(**state))
    reshard.load(
        tmp_path, fresh := holding(b=Coded((3,), {"codes": torch.zeros(3)}, sign="-")), strict=False
    )
    assert_bits(bits(fresh.b), bits(state["b"]))


class _Armed:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_context_runs_no_code(tmp_path):
    armed = Coded((3,), {"codes": torch.ones(3)}, gain=_Armed(str(tmp_path / "ran")))
    torch.save({"weight": armed, "extra": {"state": [armed]}}, tmp_path / "in.pt")
    with pytest.raises(reshard.MismatchError, match="has gain="):
        target = {"weight": Coded((3,), {"codes": torch.ones(3)}, gain=None)}
        reshard.load(tmp_path / "in.pt", target, strict=False)
    with pytest.raises(reshard.UnsupportedError, match="allow="):
        reshard.load(tmp_path / "in.pt", {"extra": {"state": None}}, strict=False)
    assert not (tmp_path / "ran").exists()


def _under_fsdp2(path):
    def model(gain):
        layer = nn.Linear(8, 12, bias=False)
        layer.weight = nn.Parameter(Scaled(_values(gain), gain), requires_grad=False)
        return fully_shard(layer, mesh=mesh())

    reshard.save(path, model(2.0))
    (fresh := model(3.0))(torch.eye(8))
    reshard.load(path, fresh)
    assert torch.equal(fresh(torch.eye(8)).T, _values(2.0) * 2)


def test_fsdp2_gathers_with_the_restored_context(ranks, tmp_path):
    ranks(2).run(_under_fsdp2, tmp_path)
