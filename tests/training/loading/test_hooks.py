"""Modules with state-dict hooks of their own go through them, in every layout."""

import layouts
import live
import pytest
import tinylm
import torch
from support.subclasses import assert_bits, bits, mesh
from torch import nn
from torch.distributed.fsdp import fully_shard

import reshard


def _rename(module, state, prefix, *_):
    state[prefix + "gamma"] = state.pop(prefix + "weight")


def _rename_back(module, state, prefix, *_):
    if prefix + "gamma" in state:
        state[prefix + "weight"] = state.pop(prefix + "gamma")


def _double(module, state, prefix, *_):
    state[prefix + "head.weight"] = state[prefix + "head.weight"] * 2


def _halve(module, state, prefix, *_):
    state[prefix + "head.weight"] /= 2


def _model(seed, computing=False):
    model = tinylm.build(seed)
    with torch.no_grad():
        model.norm.weight.normal_()
    model.norm.register_state_dict_post_hook(_rename)
    model.norm.register_load_state_dict_pre_hook(_rename_back)
    if computing:
        model.register_state_dict_post_hook(_double)
        model.register_load_state_dict_pre_hook(_halve)
    return model


def _state(layout, seed, computing=False):
    model = layouts.LAYOUTS[layout].wrap(_model(seed, computing))
    return {"model": model, "optimizer": tinylm.adamw(model, 1)}


def _through(path, layout, computing):
    saved, target = _state(layout, 0, computing), _state(layout, 1, computing)
    if computing and layout.startswith("fsdp1"):
        with pytest.raises(reshard.UnsupportedError, match="hook computes"):
            reshard.save(path, saved)
    else:
        reshard.save(path, saved)
        stored = {name: value.torch() for name, value in reshard.open(path).model.items()}
        live.assert_same(stored, _model(0, computing).state_dict())
    reshard.load(_model(0, computing).state_dict(), target["model"])
    live.assert_same(live.values(target), live.values(saved))
    assert live.train(target, range(2)) == live.train(saved, range(2))


@pytest.mark.parametrize("computing", [False, True])
@pytest.mark.parametrize("layout", ["stacked_wrappers", "fsdp1", "fsdp1_flat", "fsdp2"])
def test_hooks_run_on_both_sides(ranks, tmp_path, layout, computing):
    ranks(2).run(_through, tmp_path, layout, computing)


def _other_names(layout):
    expected, target = _state(layout, 0), _state(layout, 1)
    source = _model(0).state_dict()
    with live.refused(target, "norm.stray"):
        reshard.load(source | {"norm.stray": torch.ones(1)}, target["model"])
    with live.refused(target, "norm", "size mismatch"):
        reshard.load(source | {"norm.bias": torch.ones(1)}, target["model"])
    source["norm.weight"] = source.pop("norm.gamma")  # which the hook lets through
    reshard.load(source, target["model"])
    live.assert_same(live.values(target), live.values(expected))


@pytest.mark.parametrize("layout", ["ddp", "fsdp1_flat", "fsdp2"])
def test_the_hooks_decide_which_names_are_missing_or_unexpected(ranks, layout):
    ranks(2).run(_other_names, layout)


def test_a_meta_model_with_hooks():
    with torch.device("meta"):
        model = _model(1, computing=True)
    reshard.load(_model(0, computing=True).state_dict(), model, device="cpu")
    live.assert_same(dict(model.named_parameters()), dict(_model(0).named_parameters()))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchs_own_migration_of_weight_norm():
    old = nn.utils.weight_norm(nn.Linear(3, 2))
    new = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    reshard.load(nn.Sequential(old).state_dict(), nn.Sequential(new))
    assert torch.equal(new(torch.ones(3)), old(torch.ones(3)))


def test_spectral_norm_round_trips(tmp_path):
    saved, target = (nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 2))).eval() for _ in "ab")
    reshard.save(tmp_path, saved)
    reshard.load(tmp_path, target)
    assert torch.equal(target(torch.ones(3)), saved(torch.ones(3)))


def test_a_buffer_that_a_hook_resizes(tmp_path):
    saved, target = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in "ab")
    saved(torch.randn(5, 3))
    reshard.save(tmp_path, nn.Sequential(saved))
    reshard.load(tmp_path, nn.Sequential(target))
    assert torch.equal(target.max_val, saved.max_val)


def _old_weight_norm(name):
    return nn.ModuleDict({name: nn.utils.weight_norm(nn.Linear(3, 2, bias=False))})


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_hooks_may_know_all_the_names_or_none():
    old = _old_weight_norm("a")
    new = nn.ModuleDict({"a": nn.utils.parametrizations.weight_norm(nn.Linear(3, 2, bias=False))})
    with pytest.raises(reshard.MismatchError, match="nothing in the checkpoint matches"):
        reshard.load(_old_weight_norm("b").state_dict(), new, strict=False)
    with pytest.raises(reshard.MismatchError, match="took none"):
        reshard.load({"a.kernel": torch.ones(2, 3)}, new, strict=False)
    reshard.load(old.state_dict(), new)
    assert torch.equal(new.a.weight, old.a.weight)


class _SavesMore(nn.Linear):
    """It has no load hook for what it adds."""

    def __init__(self, seed, more):
        torch.manual_seed(seed)
        super().__init__(4, 4)
        self.scale, self.gain, self.more = torch.rand(4), float(seed), more

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "more"] = MORE[self.more](self, state, prefix)


MORE = {
    "own memory": lambda module, *_: module.scale,
    "renamed": lambda _, state, prefix: state.pop(prefix + "weight"),
    "constant": lambda *_: "row-major",
    "derived": lambda module, *_: module.weight.detach().abs().max(),
    "view": lambda module, *_: module.weight.detach().T,
    "number": lambda module, *_: module.gain,
    "copy": lambda module, *_: module.scale.clone(),
}


def _saves_more(path, more, layout):
    wrap = {None: lambda model: model, "fsdp2": lambda model: fully_shard(model, mesh=mesh())}
    saved, target = (wrap[layout](nn.Sequential(_SavesMore(seed, more))) for seed in (0, 1))
    reshard.save(path, saved)
    if more in ("number", "copy"):
        with pytest.raises(reshard.MismatchError, match=r"saves 0\.more, and no load") as refusal:
            reshard.load(path, target)
        assert not refusal.value.target_modified
        assert_bits(bits(target), bits(wrap[layout](nn.Sequential(_SavesMore(1, more)))))
        reshard.load(path, target, rename={"0.more": None}, strict=False)
        assert_bits(bits(target), bits(saved))
        return
    reshard.load(path, target)
    assert_bits(bits(target), bits(saved))
    assert torch.equal(target[0].scale, saved[0].scale) == (more == "own memory")


@pytest.mark.parametrize("more", MORE)
def test_what_only_a_save_hook_knows_is_restored_or_refused(tmp_path, more):
    _saves_more(tmp_path, more, None)


@pytest.mark.parametrize("more", ["own memory", "renamed", "copy"])
def test_and_so_it_is_in_shards(ranks, tmp_path, more):
    ranks(2).run(_saves_more, tmp_path, more, "fsdp2")


def test_a_stored_view_does_not_overwrite_its_weight():
    stored = _SavesMore(0, "view").state_dict() | {"more": torch.zeros(4, 4)}
    with pytest.raises(reshard.MismatchError, match="saves more"):
        reshard.load(stored, _SavesMore(1, "view"))
