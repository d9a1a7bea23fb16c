"""`make sweep`: resumes every optimizer of torch.optim and pytorch-optimizer, and every scheduler.

Each run is saved and loaded into a fresh one twice in a row, and must end with the weights of a run
that never stopped, bit for bit. Arguments narrow the sweep to some holders, or to some names:

    python tests/sweep.py bare fsdp2 SOAP Lookahead
"""

import inspect
import random
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "support"))

import numpy as np
import pytorch_optimizer as package
import ranks
import schedulers
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import reshard

HOLDERS = ("bare", "accelerate", "fabric", "fsdp2")
STOPS = (4, 8, 11)
EXACT, IDLE = "resumes", "does not train"
REFUSED, LACKING = "refused at the save", "refused: torch.save's file cannot say"

# What a constructor gets if it takes it. Periods are short, so that each has begun at a stop.
ARGUMENTS = {
    **dict.fromkeys(("num_iterations", "num_data", "total_steps", "t_max"), 20),
    **dict.fromkeys(("update_proj_gap", "precondition_frequency", "update_interval", "k"), 3),
    **dict.fromkeys(("preconditioning_compute_steps", "inverse_steps", "update_freq"), 3),
    **dict.fromkeys(("rank", "start_preconditioning_step", "warmup_epoch", "max_iter"), 2),
    "leading_basis": 1,
    "base_optimizer": torch.optim.AdamW,
}
# The options of a group that some read without having them in their signature.
IN_GROUPS = {"GaLore", "Fira", "APOLLO", "Conda"}
# The classes of the objects that some keep in their state.
ALLOWED = [
    one
    for name, module in list(sys.modules.items())
    if name.startswith(package.__name__)
    for one in vars(module).values()
    if isinstance(one, type) and one.__module__ == name
] + [torch.optim.lr_scheduler.ExponentialLR]


def classes():
    found = {}
    for prefix, module in (("torch.", torch.optim), ("", package)):
        for name, one in vars(module).items():
            is_optimizer = isinstance(one, type) and issubclass(one, torch.optim.Optimizer)
            is_its_own = prefix or not (is_optimizer and one.__module__.startswith("torch."))
            if is_optimizer and is_its_own and name not in ("Optimizer", "BaseOptimizer"):
                found[prefix + name] = one
    return found


def make_optimizer(name, model):
    cls = classes()[name]
    takes = inspect.signature(cls).parameters
    options = {key: value for key, value in ARGUMENTS.items() if key in takes}
    if "foreach" in takes and hasattr(next(model.parameters()), "placements"):
        options["foreach"] = False  # DTensor lacks some of those kernels
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    first = next(iter(takes))
    if first == "optimizer":
        return cls(torch.optim.AdamW(model.parameters(), 0.01), **options)
    if name == "GSAM":
        base = torch.optim.AdamW(model.parameters(), 0.01)
        rho = package.ProportionScheduler(torch.optim.lr_scheduler.ExponentialLR(base, 0.9), 0.01)
        return cls(model.parameters(), base, model, rho)
    if first == "model":
        return cls(model, *[model.parameters()] * ("params" in takes), **options)
    if name in ("torch.Muon", "SpectralSphere", "LoRARite"):
        return cls(matrices, **options)
    low_rank = {"rank": 2, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}
    groups = [{"params": matrices, "use_muon": True}, {"params": vectors, "use_muon": False}]
    groups[0] |= low_rank if name in IN_GROUPS else {}
    one_group = name in ("torch.LBFGS", "AliG")
    return cls(model.parameters() if one_group else groups, **options)


def build(name, holder, seed):
    seed_all(seed)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    if holder == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    scheduled = schedulers.KINDS.get(name)
    if scheduled:
        optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model[::2]], 0.1)
    else:
        optimizer = make_optimizer(name, model)
    state = {"model": model, "optimizer": optimizer}
    state |= {"scheduler": scheduled(optimizer)} if scheduled else {}
    if hasattr(optimizer, "train"):
        optimizer.train()
    if holder == "accelerate":
        from accelerate import Accelerator

        return dict(zip(state, Accelerator(cpu=True).prepare(*state.values()))), optimizer
    if holder == "fabric":
        from lightning.fabric import Fabric

        state |= zip(state, Fabric(accelerator="cpu", devices=1).setup(model, optimizer))
    return state, optimizer


def seed_all(seed):
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(seed)


def step(state, bare, number):
    """Methods that the wrappers do not pass on are called on the `bare` optimizer."""
    seed_all(number)
    x, kind, optimizer = torch.randn(16, 6), type(bare).__name__, state["optimizer"]

    def loss():
        return (state["model"](x) - x[:, :4]).square().mean()

    @torch.enable_grad()
    def closure():
        optimizer.zero_grad()
        (value := loss()).backward(create_graph=kind in ("AdaHessian", "SophiaH"))
        for parameter in state["model"].parameters() if kind == "SparseAdam" else ():
            parameter.grad = parameter.grad.to_sparse()
        return value

    if hasattr(bare, "fused_backward"):
        bare.fused_backward(loss(), 0.01)
    elif hasattr(bare, "pc_backward"):
        bare.pc_backward([loss(), loss().sqrt()])
        bare.step()
    elif kind == "GSAM":
        optimizer.step(lambda: (None, closure()))
        bare.rho_scheduler.lr_scheduler.step()
    elif kind == "SafeFP16Optimizer":
        optimizer.zero_grad()
        bare.backward(loss())
        bare.step()
    else:
        closure()
        optimizer.step(closure)
    if "scheduler" in state:
        schedulers.step(state["scheduler"], number)


def weights(state):
    found = (one.detach() for one in state["model"].parameters())
    return [one.full_tensor() if hasattr(one, "full_tensor") else one for one in found]


def save_with_torch(path, state):
    path.mkdir(exist_ok=True)
    file = path / f"rank{dist.get_rank()}.pt"
    torch.save({key: one.state_dict() for key, one in state.items()}, file)
    dist.barrier()
    return path if dist.get_world_size() > 1 else file


def resumed(name, holder, writer, folder, expected):
    state, bare = build(name, holder, 0)
    for start, stop in zip((0, *STOPS), STOPS):
        for number in range(start, stop):
            step(state, bare, number)
        if stop == STOPS[-1]:
            break
        path = folder / f"{name}-{holder}-{writer}-{stop}"
        try:
            if writer == "torch.save":
                path = save_with_torch(path, state)
            else:
                reshard.save(path, state)
        except reshard.ReshardError as error:
            return REFUSED, error.cause
        state, bare = build(name, holder, stop)
        try:
            reshard.load(path, state, allow=ALLOWED)
        except reshard.ReshardError as error:
            return LACKING if writer == "torch.save" else "REFUSED AT THE LOAD", error.cause
    return EXACT if all(map(torch.equal, weights(state), expected)) else "WRONG", ""


def unbroken(name, holder):
    warnings.simplefilter("ignore")
    state, bare = build(name, holder, 0)
    for number in range(STOPS[-1]):
        step(state, bare, number)
    assert all(one.isfinite().all() for one in weights(state)), "it diverges"
    return weights(state)


def attempt(function_name, *args):
    try:
        return globals()[function_name](*args)
    except Exception as error:
        return repr(error)


def on_ranks(world, function, *args):
    """The first rank's result, or text that says what went wrong on any."""
    try:
        results = world.run(attempt, function.__name__, *args)
    except EOFError:
        return "a process died"
    return next((one for one in results if isinstance(one, str)), results[0])


def outcomes(world, name, holder, folder):
    """For each writer: a verdict, which is in capitals if it is a fault, and its cause."""
    expected = on_ranks(world, unbroken, name, holder)
    for writer in ("reshard.save", "torch.save"):
        if isinstance(expected, str):
            yield writer, IDLE, expected
        elif isinstance(
            found := on_ranks(world, resumed, name, holder, writer, folder, expected), str
        ):
            yield writer, "RAISES", found
        else:
            yield writer, *found


def main(arguments):
    holders = [one for one in HOLDERS if one in arguments] or HOLDERS
    chosen, counts = set(arguments) - set(HOLDERS), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for holder in holders:
            world = ranks.World(2 if holder == "fsdp2" else 1)
            for name in (n for n in (*classes(), *schedulers.KINDS) if n in chosen or not chosen):
                what = "schedulers" if name in schedulers.KINDS else "optimizers"
                for writer, verdict, cause in outcomes(world, name, holder, Path(folder)):
                    counts[what, holder, writer].append(verdict)
                    if verdict != EXACT:
                        print(f"{name}, {holder}, {writer}: {verdict}. {cause!r:.200}", flush=True)
            world.stop()
    for row, verdicts in sorted(counts.items()):
        tally = (f"{verdicts.count(one)} {one}" for one in sorted(set(verdicts)))
        print(f"{', '.join(row)}: {'; '.join(tally)}")
    return any(verdict.isupper() for verdicts in counts.values() for verdict in verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
