"""Each kind of damage through each verb: all refuse what it concerns, and read the rest."""

import inspect
import shutil
import warnings
from functools import partial

import live
import pytest
import tinylm
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from command import command, files
from corpus import Case
from frameworks import edit
from safetensors.torch import load_file, save_file
from torch import nn

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

MIXED, EMPTY = "mixed-saves", "empty-weights"


def _weights():
    return dict(tinylm.build().state_dict())


def _halves():
    pairs = list(_weights().items())
    return dict(pairs[:12]), dict(pairs[12:])


def _emptied():
    """As ZeRO-3 leaves a model: buffers and the smallest parameters stay."""
    return {k: torch.empty(0) if v.numel() > 200 else v for k, v in _weights().items()}


def _two_models(spoilt, weights):
    saved = {"model": _weights(), "teacher": _weights()} | {spoilt: weights}
    return saved | {"teacher": {k: v for k, v in saved["teacher"].items() if "blocks" not in k}}


def _cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])


# Each of these makes a checkpoint at `path`, in which `entry` is damaged.


def never_gathered(path, entry):
    torch.save(_two_models(entry, _emptied()), path)


def never_gathered_dcp(path, entry):
    reshard.save(path, _two_models(entry, _emptied()))


def saved_from_meta(path, entry):
    torch.save(_two_models(entry, {k: v.to("meta") for k, v in _weights().items()}), path)


def _our_data_file(path, entry):
    reshard.save(path, _two_models(entry, _weights()))
    return next((path / entry).glob("*.distcp"))


def our_file_missing(path, entry):
    _our_data_file(path, entry).unlink()


def our_file_cut(path, entry):
    _cut(_our_data_file(path, entry))


def stock_file_missing(path, entry):
    writer = dcp.FileSystemWriter(path, single_file_per_rank=False)
    dcp.save(_two_models(entry, _weights()), storage_writer=writer)
    stored = dcp.FileSystemReader(path).read_metadata().storage_data
    (place,) = (at for index, at in stored.items() if index.fqn == f"{entry}.head.weight")
    (path / place.relative_path).unlink()


# And each of these one whose model is damaged. It returns the weights, unless `_weights` does.


def _copied(name, path):
    shutil.move(Case(name).copy(path.parent), path)
    return {name: torch.from_numpy(value) for name, value in Case(name).weights().items()}


def stages_of_two_steps(path):
    path.mkdir()
    for rank, half in enumerate(_halves()):
        torch.save({"model": half, "global_step": 100 + rank}, path / f"rank{rank}.pt")


def shards_whose_schedulers_differ(path):
    truth = _copied("ranks-fsdp2-verl-torch2.4-w2", path)
    edit(
        next(path.glob("extra*rank_1.pt")), lambda saved: saved["lr_scheduler"].update(last_epoch=9)
    )
    return truth


def deepspeed_of_two_steps(path):
    truth = _copied("deepspeed-zero3-w3", path)
    edit(next(path.glob("*/zero_pp_rank_2*model_states.pt")), lambda s: s.update(global_steps=9))
    return truth


def _numbered(path, headers):
    path.mkdir()
    for number, (half, header) in enumerate(zip(_halves(), headers), 1):
        save_file(half, path / f"model-0000{number}-of-00002.safetensors", header)
    return path / "model-00002-of-00002.safetensors"


def hf_shards_of_two_steps(path):
    _numbered(path, [{"step": "100"}, {"step": "200"}])


def hf_shard_cut(path):
    _cut(_numbered(path, [None, None]))


def hf_shard_missing(path):
    _numbered(path, [None, None]).unlink()


def hf_never_gathered(path):
    path.mkdir()
    save_file(_emptied(), path / "model.safetensors")


def rank_file_missing(path):
    _copied("ranks-fsdp2-verl-torch2.4-w2", path)
    next(path.glob("model*rank_1.pt")).unlink()


def accelerate_model_missing(path):
    _copied("accelerate-ddp-w2", path)
    (path / "model.safetensors").unlink()


def torchsnapshot_file_cut(path):
    _copied("torchsnapshot-fsdp2-w3", path)
    for file in path.glob("*/**/*"):
        if file.is_file():
            _cut(file)


# And each of these one whose model is sound.


def rank_optimizer_missing(path):
    truth = _copied("ranks-fsdp2-verl-torch2.4-w2", path)
    next(path.glob("optim*rank_1.pt")).unlink()
    return truth


def optimizer_a_save_behind(path):
    path.mkdir()
    optimizer = live.trained()["optimizer"].state_dict()
    for rank in range(2):
        torch.save({"model": _weights(), "step": 200}, path / f"model_rank{rank}.pt")
        torch.save({"optimizer": optimizer, "step": 100}, path / f"optim_rank{rank}.pt")


def accelerate_optimizer_cut(path):
    truth = _copied("accelerate-ddp-w2", path)
    _cut(path / "optimizer.bin")
    return truth


def lightning_meta_cut(path):
    truth = _copied("lightning-fabric-fsdp2-w2", path)
    _cut(path / "meta.pt")
    return truth


IN_AN_ENTRY = [
    never_gathered,
    never_gathered_dcp,
    saved_from_meta,
    our_file_missing,
    our_file_cut,
    stock_file_missing,
]
OF_TWO_SAVES = [
    stages_of_two_steps,
    shards_whose_schedulers_differ,
    deepspeed_of_two_steps,
    hf_shards_of_two_steps,
]
IN_THE_MODEL = [
    *(partial(make, entry="model") for make in IN_AN_ENTRY),
    *OF_TWO_SAVES,
    hf_shard_cut,
    hf_shard_missing,
    hf_never_gathered,
    rank_file_missing,
    accelerate_model_missing,
    torchsnapshot_file_cut,
]
BESIDE_THE_MODEL = [
    *(partial(make, entry="teacher") for make in IN_AN_ENTRY),
    rank_optimizer_missing,
    optimizer_a_save_behind,
    accelerate_optimizer_cut,
    lightning_meta_cut,
]


def _each(makers):
    return pytest.mark.parametrize("make", makers, ids=lambda m: getattr(m, "func", m).__name__)


# Each verb returns the model's weights as it read them.


def load(path, **options):
    model = tinylm.build(1)
    try:
        reshard.load(path, {"model": model}, **options)
    except reshard.ReshardError:
        live.assert_same(model.state_dict(), tinylm.build(1).state_dict())
        raise
    return model.state_dict()


def open_(path, **options):
    return {name: tensor.torch() for name, tensor in reshard.open(path, **options).model.items()}


def convert(path, **options):
    try:
        reshard.convert(path, out := path.parent / "out.safetensors", **options)
    except reshard.ReshardError:
        assert not list(path.parent.glob("*out*"))
        raise
    return load_file(out)


def diff(path, **options):
    assert reshard.diff(path, path, only="model", **options).equal
    return open_(path, **options)


def storage_reader(path, **options):
    state = {"model": tinylm.build(1).state_dict()}
    reader = reshard.StorageReader(path, **options)
    reader.read_metadata()  # dcp.load turns an error of this call into an AssertionError
    try:
        dcp.load(state, storage_reader=reader)
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None
    return state["model"]


VERBS = load, open_, convert, diff, storage_reader


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step-1"


@_each(IN_THE_MODEL)
def test_every_verb_refuses_a_damaged_model(make, path):
    make(path)
    problems = reshard.verify(path).problems
    assert problems and command("inspect", path, "--json", status=1).json["problems"][0] in problems
    at = {"at": "model"} if isinstance(make, partial) else {}
    for verb in (load, open_, convert, storage_reader):
        with pytest.raises(reshard.DamageError):
            verb(path, **at)
    with pytest.raises(reshard.DamageError):
        reshard.diff(path, path, only="model", **at)


@_each(BESIDE_THE_MODEL)
def test_every_verb_reads_what_the_damage_spares(make, path):
    truth = make(path) or _weights()
    assert not reshard.verify(path).ok
    for verb in VERBS:
        live.assert_same(verb(path), truth)
    for whole in ("whole.pt", "whole"):
        with pytest.raises(reshard.DamageError):
            reshard.convert(path, path.parent / whole)
        assert not (path.parent / whole).exists()


@_each(OF_TWO_SAVES)
def test_every_verb_passes_an_inference_by_its_name(make, path):
    truth = make(path) or _weights()
    assert f"--despite {MIXED}" in command("convert", path, path.parent / "a.pt", status=2).err
    assert not reshard.verify(path, despite=[EMPTY]).ok
    for verb in VERBS:
        live.assert_same(verb(path, despite=[MIXED]), truth)
    for arguments in (["inspect"], ["verify"], ["convert", path.parent / "a.pt"]):
        done = command(arguments[0], path, *arguments[1:], "--despite", MIXED)
        assert "Ignored on request" in done.out
    command("diff", path, path.parent / "a.pt", "--despite", MIXED)


def test_despite_passes_nothing_that_is_proved(path):
    our_file_cut(path, "model")
    with pytest.raises(reshard.DamageError):
        load(path, despite=[MIXED, EMPTY])
    with pytest.raises(reshard.UnsupportedError, match=f"'cut-short'.*\n.*{MIXED}, {EMPTY}"):
        load(path, despite=["cut-short"])


@_each(IN_AN_ENTRY)
def test_drop_keeps_no_damage_and_removes_any(make, path):
    make(path, "teacher")
    before = files(path.parent)
    with pytest.raises(reshard.DamageError):
        reshard.drop(path, "model")
    assert files(path.parent) == before
    reshard.drop(path, "teacher")
    assert reshard.verify(path).ok
    live.assert_same(load(path), _weights())


@_each([never_gathered_dcp, our_file_missing, our_file_cut, stock_file_missing])
def test_resume_refuses_or_falls_back(make, path):
    reshard.save(path.parent / "step-0", {"model": tinylm.build(2)})
    make(path, "model")
    run, state = reshard.Checkpointer(path.parent), {"model": tinylm.build(1)}
    with pytest.raises(reshard.DamageError):
        run.resume(state)
    with pytest.warns(UserWarning, match="Step 1 is damaged"):
        assert run.resume(state, fallback=True) == 0
    live.assert_same(state["model"].state_dict(), tinylm.build(2).state_dict())


def _from_rank_0(path, truth):
    if truth:
        live.assert_same(load(None if dist.get_rank() else path), truth)
        return
    with pytest.raises(reshard.DamageError):
        load(None if dist.get_rank() else path)


def test_ranks_that_do_not_see_the_files_decide_alike(ranks, tmp_path):
    for number, make in enumerate(IN_THE_MODEL + BESIDE_THE_MODEL):
        (tmp_path / str(number)).mkdir()
        truth = make(path := tmp_path / str(number) / "source") or _weights()
        ranks(2).run(_from_rank_0, path, truth if make in BESIDE_THE_MODEL else None)


def _save_uncoordinated(path):
    state = {"model": _halves()[dist.get_rank()], "step": 100 + dist.get_rank()}
    dcp.save(state, checkpoint_id=path, use_collectives=False)


@pytest.mark.skipif(
    "use_collectives" not in inspect.signature(dcp.save).parameters, reason="this torch has none"
)
def test_dcp_of_ranks_that_committed_different_steps(ranks, path):
    ranks(2).run(_save_uncoordinated, path)
    run, state = reshard.Checkpointer(path.parent), {"model": tinylm.build(1)}
    with pytest.raises(reshard.DamageError, match=r"\(100, 101\)"):
        run.resume(state)
    assert run.resume(state, despite=[MIXED]) == 1
    live.assert_same(state["model"].state_dict(), _weights())


def test_megatron_without_one_of_its_files(path):
    _copied("megatron-torchdist-tp2", path)
    (path / "__1_0.distcp").unlink()
    model = tinylm.build(vocab=38)
    with pytest.raises(reshard.DamageError, match=r"__1_0\.distcp"):
        reshard.load(path, model)
    for verb in (open_, convert):
        with pytest.raises(reshard.DamageError, match=r"__1_0\.distcp"):
            verb(path, model=model)


def test_a_counter_of_two_saves_is_not_loaded_by_itself(path):
    stages_of_two_steps(path)
    with pytest.raises(reshard.DamageError, match=MIXED):
        reshard.load(path, {"global_step": 0})


def test_empty_weights_are_not_loaded_into_a_model_that_is_empty_too(path):
    never_gathered(path, "model")
    target = {"model": _emptied()}
    with pytest.raises(reshard.DamageError, match=EMPTY):
        reshard.load(path, target)
    reshard.load(path, target, despite=[EMPTY])


@pytest.mark.parametrize(
    "own",
    [
        lambda rank: {"data": {"step": rank, "epoch": rank}},
        lambda rank: {"loader": {"state": {"_num_yielded": rank, "iteration": rank}}},
        lambda rank: {"local_step": rank, "step_time": 0.5 + rank, "tokens": rank},
        lambda rank: {"step": float("nan")},
        lambda rank: {"step": [torch.tensor(3), 3][rank]},
        lambda rank: {"step": None if rank else 3},
    ],
)
def test_a_ranks_own_counters_are_no_sign_of_two_saves(own, path):
    path.mkdir()
    for rank in range(2):
        torch.save({"model": _weights(), "epoch": 1} | own(rank), path / f"rank{rank}.pt")
    assert reshard.verify(path).problems == []
    live.assert_same(load(path), _weights())


def test_an_expert_that_lay_idle_on_one_rank_is_no_sign_of_two_saves(path):
    path.mkdir()
    state = live.trained()
    for rank in range(2):
        saved = {key: value.state_dict() for key, value in state.items()}
        saved["optimizer"]["state"][0]["step"] -= rank
        torch.save(saved, path / f"rank{rank}.pt")
    assert reshard.verify(path).problems == []


def _with_buffers(**buffers):
    model = nn.Sequential(nn.Linear(2, 2))
    for name, shape in buffers.items():
        model[0].register_buffer(name, torch.empty(shape))
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: _with_buffers(cache=0, keys=0, values=0),
        lambda: nn.Sequential(nn.Linear(2, 0), nn.LayerNorm(0), nn.Linear(0, 2)),
        lambda: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(0)),
        lambda: nn.Sequential(nn.Linear(2, 2), torch.ao.quantization.PerChannelMinMaxObserver()),
    ],
)
def test_tensors_that_are_meant_to_be_empty_are_no_sign_of_sharding(build, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is nothing to initialise
        source, target = build(), build()
    torch.save(source.state_dict(), path)
    assert reshard.verify(path).problems == []
    reshard.load(path, target)
    live.assert_same(target.state_dict(), source.state_dict())


def _two_ranks(path, extra):
    path.mkdir()
    for rank in range(2):
        weights = {"layer.weight": torch.ones(2, 2)}
        torch.save({"model": weights, **extra(rank)}, path / f"rank{rank}.pt")
    return reshard.verify(path).problems


@pytest.mark.parametrize(
    "extra",
    [
        lambda n: {"client_state": {"step": n}},
        lambda n: {"warmup": {"last_epoch": n, "_step_count": n + 1}},
        lambda n: {"steps_done": n},
        lambda n: {"epoch": 1.25 + n / 2},
        lambda n: {"start_epoch": n, "step": 500},
        lambda n: {"global_step": n, "epoch": 3},
    ],
)
def test_counters_that_show_two_saves(path, extra):
    (problem,) = _two_ranks(path, extra)
    assert MIXED in problem


@pytest.mark.parametrize(
    "extra",
    [
        lambda n: {"global_step": 5, "epoch": n, "total_steps": 100 + n},
        lambda n: {"step": 5, "epoch": 1 + n / 1000},
        lambda n: {"data": {"step": n, "weight": torch.ones(3)}},
        lambda n: {"state": {0: {"step": n}}},
    ],
)
def test_counters_that_uneven_data_explains(path, extra):
    assert _two_ranks(path, extra) == []


@pytest.mark.parametrize(
    "shapes",
    [
        {"experts.up": (0,), "experts.down": (0,), "gate.weight": (4, 4)},
        {"rnn.weight_ih_l0": (0,), "rnn.bias_ih_l0": (4,), "head.weight": (4, 4)},
        {"weight_ih_l0": (0,), "bias_ih_l0": (0,)},
    ],
)
def test_empty_parameters_of_other_names(path, shapes):
    torch.save({name: torch.ones(shape) for name, shape in shapes.items()}, path)
    with pytest.raises(reshard.DamageError, match="hold no elements"):
        reshard.convert(path, path.with_name("out.safetensors"))
