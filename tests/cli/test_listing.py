"""`ls`, `--stats` and `--top`, on runs that were really trained and really diverged."""

import json
import math
import shlex
import shutil
import time

import numpy as np
import pytest
import safetensors.torch
import torch
from command import command, flip, process
from corpus import Case
from torch import nn

import reshard

STEPS = range(1, 13)


def _norm(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors]).norm().item()


@pytest.fixture(scope="module")
def diverged(tmp_path_factory):
    """From step 5 on, the rate of the middle layer is far too high."""
    root, truth = tmp_path_factory.mktemp("diverged") / "run", {}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1))
    model.register_buffer("mask", torch.full((3, 3), -math.inf).triu(1))
    groups = [{"params": layer.parameters()} for layer in model]
    optimizer, inputs = torch.optim.SGD(groups, 0.01, momentum=0.5), torch.randn(16, 4)
    with reshard.Checkpointer(root, keep_last=99, keep_best=("loss", "min", 1)) as run:
        for step in STEPS:
            optimizer.param_groups[1]["lr"] = 0.01 if step < 5 else 500.0
            optimizer.zero_grad()
            (loss := (model(inputs) - inputs[:, :1]).square().mean()).backward()
            optimizer.step()
            state = {"model": model, "optimizer": optimizer}
            run.save(step, state, metrics={"loss": loss}).result()
            weights = {f"model.{n}": p.detach().clone() for n, p in model.named_parameters()}
            truth[step] = weights, loss.item()
    return root, truth


def _first_bad(truth):
    return next((s, n) for s in STEPS for n, t in truth[s][0].items() if not t.isfinite().all())


def test_ls_lists_a_run(diverged):
    root, truth = diverged
    facts = command("ls", root, "--json").json
    rows = facts["checkpoints"]
    assert [row["step"] for row in rows] == list(STEPS)
    assert [str(row["metrics"]["loss"]) for row in rows] == [str(truth[s][1]) for s in STEPS]
    assert [rows[0]["learning_rates"], rows[5]["learning_rates"]] == [[0.01], [0.01, 500.0]]
    assert rows[0]["bytes"] == sum(
        f.stat().st_size for f in root.glob("step-1/**/*") if f.is_file()
    )
    assert 0 < time.time() - rows[0]["time"] < 3600 and rows[0]["norms"] is None
    assert facts["best"] == min(range(1, 7), key=lambda step: truth[step][1])
    assert command("ls", root).out.splitlines()[facts["best"]].endswith("best")


def test_the_commands_lead_to_the_first_bad_step_and_tensor_without_torch(diverged):
    root, truth = diverged
    step, tensor = _first_bad(truth)
    text = process("ls", root, "--stats", status=1).out
    assert f"is at {root}/step-{step}, in {tensor}." in text and "model.mask: the same" in text
    assert f"{root}/step-{step - 1} is still finite, but it may have diverged" in text
    diff, inspect = (shlex.split(line)[1:] for line in text.split("\n") if "  reshard " in line)
    assert diff[1:3] == [f"{root}/step-4", f"{root}/step-5"]
    assert process(*diff, status=1).out.splitlines()[1].startswith("model.1.")
    assert tensor in process(*inspect, status=1).out


def test_the_figures_are_those_of_the_live_model(diverged):
    root, truth = diverged
    rows = command("ls", root, "--stats", "--json", status=1).json["checkpoints"]
    assert rows[4]["norms"]["model"] == pytest.approx(_norm(truth[5][0].values()))
    assert rows[4]["non_finite_tensors"] == 0 and rows[-1]["norms"]["model"] == "nan"
    assert list(rows[4]["norms"]) == ["model", "optimizer.momentum_buffer"]
    step, name = _first_bad(truth)
    (row,) = command("inspect", root, name, "--step", step, "--stats", "--json", status=1).json[
        "tensors"
    ]
    tensor = truth[step][0][name]
    assert row["stats"]["nan"] == tensor.isnan().sum()
    assert row["stats"]["infinite"] == tensor.isinf().sum()
    old, new = truth[4][0], truth[5][0]
    moved = {name: _norm([new[name] - old[name]]) / _norm([old[name]]) for name in old}
    found = reshard.diff(root / "step-4", root / "step-5", only="model", top=3)
    assert [one.name for one in found.differences] == sorted(moved, key=moved.get)[:-4:-1]
    assert (
        found.differences[0].relative == pytest.approx(max(moved.values())) and found.omitted == 3
    )


def test_top_puts_nan_first_and_counters_last():
    def state(step, **changed):
        weights = {"small": np.ones(2), "zero": np.zeros(2), "large": np.full(2, 1e200)}
        return {
            "step": step,
            "seen": np.array([step]),
            "model": weights | {"bad": np.ones(2)} | changed,
        }

    changed = {"small": np.full(2, 3.0), "zero": np.ones(2), "large": np.full(2, 1.5e200)}
    found = reshard.diff(state(1), state(99, **changed, bad=np.array([1, np.nan])), top=9)
    assert [(one.name, one.relative) for one in found.differences] == [
        ("model.bad", math.inf),
        ("model.zero", math.inf),
        ("model.small", pytest.approx(2)),
        ("model.large", pytest.approx(0.5)),
        ("step", None),
        ("seen", None),
    ]
    with pytest.raises(reshard.UnsupportedError, match="--top"):
        reshard.diff(state(1), state(1), top=0)


def test_damaged_and_unfinished_steps_are_listed_as_such(diverged, tmp_path):
    for step in (1, 2, 3, 4):
        shutil.copytree(diverged[0] / f"step-{step}", tmp_path / f"step-{step}")
    next(tmp_path.glob("step-2/model/*.distcp")).unlink()
    file = next(tmp_path.glob("step-3/model/*.distcp"))
    flip(file, file.read_bytes().index(diverged[1][3][0]["model.0.weight"].numpy().tobytes()))
    (tmp_path / "step-5").mkdir()
    (tmp_path / f"step-5/.metadata.0.{'0' * 16}.step").touch()
    (tmp_path / "step-6").symlink_to("unmounted")
    for flags, third in (([], "whole"), (["--stats"], "damaged")):
        rows = command("ls", tmp_path, "--json", *flags, status=1).json["checkpoints"]
        expected = ["whole", "damaged", third, "whole", "unfinished", "unreadable"]
        assert [row["status"] for row in rows] == expected
    (tmp_path / "rollback-to-1.1").touch()
    assert [row["step"] for row in command("ls", tmp_path, "--json").json["checkpoints"]] == [1]


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-{}/pytorch_model.bin",
        "epoch={}.ckpt",
        "model_{}.pt",
        "iter_{:07}/a.pt",
        "{}/a.pt",
    ],
)
def test_ls_takes_any_producers_names(tmp_path, name):
    for number in (9, 100, 20):
        (file := tmp_path / name.format(number)).parent.mkdir(exist_ok=True)
        torch.save({"a.weight": torch.full((2, 2), number / 2)}, file)
    torch.save({"lr": 3}, tmp_path / "args.pt")
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/step-1.txt").write_text("hello")
    rows = command("ls", tmp_path, "--stats", "--json").json["checkpoints"]
    assert [row["norms"]["model"] for row in rows] == [9, 20, 100]


@pytest.mark.parametrize(
    "name",
    [
        "deepspeed-zero3-w3",
        "composer-fsdp2-w2",
        "lightning-trainer-ddp-w2",
        "torchsnapshot-fsdp2-w3",
    ],
)
def test_ls_reads_the_frameworks_folders(name):
    case = Case(name)
    folder = next(p for p in (case.path, *case.path.parents) if p.name == "checkpoint")
    (row,) = command("ls", folder, "--stats", "--json").json["checkpoints"]
    weights = [torch.tensor(array) for array in case.weights().values() if array.dtype.kind == "f"]
    assert row["norms"]["model"] == pytest.approx(_norm(weights)) and row["learning_rates"]


def test_ls_says_what_it_could_not_measure_and_takes_the_remedy():
    case = Case("fairscale-consolidated-tp2")
    text = command("ls", case.path, "--stats").out
    assert "--split-dim" in text and "NaN" not in text
    flags = [f"--split-dim={name}={dim}" for name, dim in case.facts["split_dims"].items()]
    (row,) = command("ls", case.path, "--stats", "--json", *flags).json["checkpoints"]
    weights = [torch.tensor(array) for array in case.weights().values() if array.dtype.kind == "f"]
    assert row["norms"]["model"] == pytest.approx(_norm(weights))
    assert "despite" in command("ls", case.path, "--despite", "nothing", status=2).err


def test_ls_groups_the_ranks_files_of_each_step(tmp_path):
    for step in (5, 10):
        for rank in (0, 1):
            torch.save({"a.weight": torch.ones(2, 2)}, tmp_path / f"ep0-ba{step}-rank{rank}.pt")
    rows = command("ls", tmp_path, "--json").json["checkpoints"]
    assert [(row["step"], row["world_size"]) for row in rows] == [(5, 2), (10, 2)]


def test_inspect_leads_with_step_time_rate_and_loss(tmp_path):
    model = nn.Linear(2, 2)
    state = {"model": model.state_dict(), "total_steps": 900, "iter_num": 70, "loss_scale": 8.0}
    state |= {"optimizer": torch.optim.Adam(model.parameters(), 0.0625).state_dict()}
    torch.save(state | {"val_loss": torch.tensor(2.5), "args": {"step": 3}}, tmp_path / "a.pt")
    lines = [line.split() for line in command("inspect", tmp_path / "a.pt").out.splitlines()]
    assert lines[1] == ["step", "70"] and lines[2][0] == "time"
    assert lines[3:5] == [["lr", "0.0625"], ["val_loss", "2.5"]] and lines[5][0] == "size"
    listed = command("inspect", tmp_path / "a.pt", "optimizer.param_groups*").out
    assert "0.0625" in listed and "[0.9, 0.999]" in listed


def test_the_trainers_log_gives_the_loss(tmp_path):
    safetensors.torch.save_file(nn.Linear(2, 2).state_dict(), tmp_path / "model.safetensors")
    torch.save({}, tmp_path / "rng_state.pth")
    torch.save({"last_epoch": 20}, tmp_path / "scheduler.pt")
    log = [{"loss": 3.0, "step": 10}, {"loss": 2.0, "learning_rate": 0.5}, {"eval_loss": 2.5}]
    state = {"global_step": 20, "max_steps": 99, "epoch": 0.5, "log_history": log}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    facts = command("inspect", tmp_path, "--json").json
    assert (facts["step"], facts["epoch"], facts["learning_rates"]) == (20, 0.5, [0.5])
    assert facts["metrics"] == {"loss": 2.0, "eval_loss": 2.5}


def test_a_second_checkpoint_is_no_pattern(diverged, monkeypatch):
    monkeypatch.chdir(diverged[0])
    for second in ("step-2", "gone.pt"):
        assert "takes one checkpoint" in command("inspect", "step-1", second, status=2).err
    monkeypatch.chdir("step-1")  # which has a folder called model
    assert "model.0.bias" in command("inspect", ".", "model").out


def test_verify_says_which_step_of_a_run_it_checked(diverged):
    root = diverged[0]
    assert command("verify", root).out.startswith(f"{root}, newest step: fine.")
    assert command("verify", root, "--step", 3).out.startswith(f"{root}, step 3: fine.")


def test_verify_takes_several_and_goes_on_after_one_that_fails(diverged):
    good, bad = diverged[0] / "step-1", diverged[0] / "step-12"
    facts = command("verify", bad, good, "--json").json
    assert facts["checked_bytes"] == sum(reshard.verify(one).checked_bytes for one in (good, bad))
    (good.parent / "cut.pt").write_bytes(b"")
    try:
        facts = command("verify", good.parent / "cut.pt", good, "--json", status=1).json
    finally:
        (good.parent / "cut.pt").unlink()
    assert [one["ok"] for one in facts["sources"]] == [False, True] and not facts["ok"]
    outcome = command("verify", "nowhere", good, status=2)
    assert "nowhere" in outcome.err and "fine" in outcome.out
