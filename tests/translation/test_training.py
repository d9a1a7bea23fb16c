"""Translation under FSDP2 and tensor parallelism, and of optimizer state."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from architectures import assert_same, build, in_folder, tensors
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reshard
from reshard.storage import engine

TOKENS = torch.arange(48).reshape(4, 12)


def _fsdp2(model, mesh):
    layers = model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def _tensor_parallel(model, mesh):
    plan = {"[qkv]_proj": ColwiseParallel(), "o_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.self_attn, mesh, plan)
        experts = layer.mlp.experts
        for name, dim in ("gate_up_proj", 1), ("down_proj", 2):
            split = distribute_tensor(getattr(experts, name).detach(), mesh, [Shard(dim)])
            setattr(experts, name, torch.nn.Parameter(split))
    return model


def _whole(found):
    plain = {name.replace("_checkpoint_wrapped_module.", ""): one for name, one in found.items()}
    return {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in plain.items()}


def _load_sharded(folder, layout, device, shared):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = globals()[layout](build(seed=1, device=device, tie_word_embeddings=True), mesh)
    reads, copy = [], engine.copy

    def noting(wanted, *args):
        reads.extend(wanted := list(wanted))
        return copy(wanted, *args)

    with mock.patch.object(engine, "copy", noting):
        reshard.load(folder / "hf", model, device="cpu", share_reads=shared)
    assert_same(_whole(tensors(model)), tensors(build(tie_word_embeddings=True)))
    own = [t.to_local() for name, t in model.state_dict().items() if "experts" in name]
    read = [one.out for one in reads if "experts" in one.label]
    assert sum(out.nbytes for out in read) == sum(one.nbytes for one in own)
    reshard.save(folder / "saved", {"model": model})


@pytest.mark.parametrize(
    ("layout", "device", "shared"),
    [("_fsdp2", "meta", False), ("_fsdp2", "cpu", True), ("_tensor_parallel", "meta", False)],
)
def test_each_rank_reads_its_own_experts(ranks, tmp_path, layout, device, shared):
    build(tie_word_embeddings=True).save_pretrained(tmp_path / "hf", max_shard_size="20kB")
    ranks(3).run(_load_sharded, tmp_path, layout, device, shared)
    reshard.convert(tmp_path / "saved", tmp_path / "out", to="hf")
    assert_same(in_folder(tmp_path / "out"), in_folder(tmp_path / "hf"))


def _load_stage(folder):
    model, truth = build(seed=1, tie_word_embeddings=True), build(tie_word_embeddings=True)
    model.model.layers[0 if dist.get_rank() else 1] = None
    if dist.get_rank():
        model.model.embed_tokens = None
    else:
        model.lm_head = model.model.norm = None
    report = reshard.load(folder, model)
    assert_same(model.state_dict(), {name: truth.state_dict()[name] for name in model.state_dict()})
    return report.ignored


def _load_fsdp1(folder):
    model = FullyShardedDataParallel(
        build(seed=1, tie_word_embeddings=True), device_id=torch.device("cpu")
    )
    reshard.load(folder, model)
    with FullyShardedDataParallel.summon_full_params(model):
        assert_same(
            dict(model.module.named_parameters()),
            dict(build(tie_word_embeddings=True).named_parameters()),
        )
    return []


def _load_from_the_first_rank(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = _fsdp2(build(seed=1, tie_word_embeddings=True), mesh)
    reshard.load(None if dist.get_rank() else folder, model)
    assert_same(_whole(tensors(model)), tensors(build(tie_word_embeddings=True)))
    return []


@pytest.mark.parametrize("check", [_load_stage, _load_fsdp1, _load_from_the_first_rank])
def test_other_layouts(ranks, tmp_path, check):
    build(tie_word_embeddings=True).save_pretrained(tmp_path)
    assert ranks(3).run(check, tmp_path) == [[]] * 3


def _state(seed=0, kind=torch.optim.AdamW, layout=lambda model: model):
    model = layout(build("MixtralForCausalLM", seed, tie_word_embeddings=True))
    groups = [[p for p in model.parameters() if (p.ndim > 1) == decays] for decays in (True, False)]
    optimizer = kind([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}], lr=0.01)
    return {"model": model, "optimizer": optimizer}


def _train(state):
    for _ in range(2):
        state["model"](TOKENS, labels=TOKENS).loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    return state


def _values(state):
    found, named = dict(state["model"].state_dict()), state["model"].named_parameters()
    found |= {f"{n}/{k}": v for n, p in named for k, v in state["optimizer"].state[p].items()}
    return _whole(found)


def _continue(folder, to, is_sharded=False):
    mesh = is_sharded and init_device_mesh("cpu", (dist.get_world_size(),))
    layout = (lambda model: _fsdp2(model, mesh)) if is_sharded else (lambda model: model)
    state, resumed = _train(_state(layout=layout)), _state(1, layout=layout)
    reshard.save(folder / "saved", state)
    if not is_sharded or dist.get_rank() == 0:
        reshard.convert(folder / "saved", folder / "disk", to, spelling="hf")
    if is_sharded:
        dist.barrier()
    reshard.load(folder / "disk", resumed)
    assert_same(_values(_train(resumed)), _values(_train(state)))


@pytest.mark.parametrize("to", ["dcp", "torch"])
def test_training_continues_bit_for_bit_from_the_disk_spelling(tmp_path, to):
    _continue(tmp_path, to)
    experts = (state := _train(_state()))["model"].model.layers[1].mlp.experts
    moment = state["optimizer"].state[experts.gate_up_proj]["exp_avg"]
    for stored in reshard.open(tmp_path / "disk"), reshard.open(tmp_path / "saved", spelling="hf"):
        found = stored.optimizer["state"]["model.layers.1.block_sparse_moe.experts.10.w3.weight"]
        assert torch.equal(found["exp_avg"].torch(), moment[10, 48:])
    assert reshard.diff(tmp_path / "saved", tmp_path / "disk").equal


def test_sharded_training_continues_too(ranks, tmp_path):
    ranks(3).run(_continue, tmp_path, "dcp", True)


def test_an_average_and_several_optimizers_follow(tmp_path):
    def state(seed):
        found = _state(seed)
        first, second = (group["params"] for group in found.pop("optimizer").param_groups)
        found |= {"a": torch.optim.Adam(first), "b": torch.optim.SGD(second, momentum=0.9)}
        return found | {"ema": build("MixtralForCausalLM", seed + 2, tie_word_embeddings=True)}

    saved, resumed = state(0), state(1)
    saved["model"](TOKENS, labels=TOKENS).loss.backward()
    saved["a"].step(), saved["b"].step()
    reshard.convert(saved, tmp_path / "disk", at="model", spelling="hf")
    stored = reshard.open(tmp_path / "disk")
    assert stored["ema"].keys() == stored["model"].keys() >= stored["a"]["state"].keys()
    reshard.load(tmp_path / "disk", resumed)
    assert_same(resumed["ema"].state_dict(), saved["ema"].state_dict())
    for key in "ab":
        assert_same(*(_values(one | {"optimizer": one[key]}) for one in (resumed, saved)))


def test_state_of_another_shape_is_refused(tmp_path):
    reshard.save(tmp_path / "saved", _train(_state(kind=torch.optim.Adafactor)))
    with pytest.raises(reshard.MismatchError, match="not shaped like its parameter"):
        reshard.convert(tmp_path / "saved", tmp_path / "out", spelling="hf")
    reshard.convert(tmp_path / "saved", tmp_path / "out", spelling="hf", only="model")


def test_state_by_position_needs_names(tmp_path):
    state, resumed = _train(_state()), _state(1)
    torch.save({key: one.state_dict() for key, one in state.items()}, tmp_path / "a.pt")
    state["model"].save_pretrained(tmp_path / "hf")
    arguments = {"spelling": "hf", "config_from": tmp_path / "hf"}
    with pytest.raises(reshard.MismatchError, match="keyed by position"):
        reshard.convert(tmp_path / "a.pt", tmp_path / "out", **arguments)
    reshard.convert(tmp_path / "a.pt", tmp_path / "out", model=tuple(state.values()), **arguments)
    reshard.load(tmp_path / "out", resumed)
    assert_same(_values(resumed), _values(state))


def test_a_trainers_checkpoint_has_its_optimizer_in_the_spelling_of_memory(tmp_path):
    state, resumed = _state(), _state(1)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=1, report_to=[])
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    optimizers = state["optimizer"], None
    transformers.Trainer(
        state["model"], arguments, train_dataset=data, optimizers=optimizers
    ).train()
    reshard.load(tmp_path / "checkpoint-1", resumed)
    assert_same(_values(resumed), _values(state))


def test_an_optimizer_is_translated_without_its_weights(tmp_path):
    state, resumed = _train(_state()), _state()
    reshard.convert(state, tmp_path / "disk", spelling="hf")
    reshard.load(tmp_path / "disk", {"optimizer": resumed["optimizer"]}, model=resumed["model"])
    resumed["model"].load_state_dict(state["model"].state_dict())
    assert_same(_values(resumed), _values(state))


def test_moments_in_metas_order_are_not_taken_by_position(tmp_path):
    """Without its weights, nothing in the optimizer shows that its rows are in another order."""
    model = build("LlamaForCausalLM")
    stored = reshard.open(model, spelling="meta").model
    weights = {name: one.torch().requires_grad_() for name, one in stored.items()}
    sum(one.square().sum() for one in weights.values()).backward()
    (stepped := torch.optim.Adam(weights.values())).step()
    torch.save({"model": weights, "optimizer": stepped.state_dict()}, tmp_path / "a.pt")
    state = {"optimizer": torch.optim.Adam(model.parameters())}
    with pytest.raises(reshard.MismatchError, match="keyed by position"):
        reshard.load(tmp_path / "a.pt", state, model=model)
    reshard.load(tmp_path / "a.pt", state, model=model, optimizer_names=list(weights))
    for one in model.parameters():
        torch.testing.assert_close(state["optimizer"].state[one]["exp_avg"], one.detach() * 0.2)


def _join_own_copies(folder):
    model, rank = build("LlamaForCausalLM"), dist.get_rank()
    values = model.model.layers[0].self_attn.v_proj
    del values.weight
    values.register_buffer("weight", torch.full((16, 32), float(rank)))
    reshard.save(folder, {"model": model})
    view = reshard.open(model, spelling="megatron").model
    target = {name: torch.zeros(one.shape) for name, one in view.items()}
    reshard.load(folder, target, spelling="megatron", share_reads=True)
    assert target["decoder.layers.0.self_attention.linear_qkv.weight"][-1, 0] == rank


def test_a_joined_tensor_is_a_ranks_own_if_any_part_is(ranks, tmp_path):
    ranks(3).run(_join_own_copies, tmp_path / "saved")
    with pytest.warns(Warning, match="different buffers.*v_proj"):
        reshard.convert(tmp_path / "saved", tmp_path / "out", spelling="megatron")
