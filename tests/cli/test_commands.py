"""Options, output and exit statuses."""

import re
import sys

import live
import numpy as np
import pytest
import torch
from command import command, files, flip
from corpus import REPOSITORY, Case

import reshard

FSDP2 = Case("dcp-fsdp2-torch2.13-w3")
VERBS = ["ls", "inspect", "convert", "diff", "verify", "cp", "drop"]
FACTORY = """
import tinylm
def build():
    print("building")
    model = tinylm.build()
    return model, tinylm.adamw(model, 1)
def broken():
    raise KeyError("no config")
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_factory.py").write_text(FACTORY)
    yield tmp_path
    sys.modules.pop("my_factory", None)


@pytest.mark.parametrize("verb", VERBS)
def test_help_has_examples_and_the_manual_has_every_option(verb):
    text, manual = command(verb, "--help").out, (REPOSITORY / "docs/commands.md").read_text()
    assert f"reshard {verb} " in text.partition("Examples:")[2] and verb in command("-h").out
    flags = set(re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE))
    assert flags and [flag for flag in flags if f"`{flag}" not in manual] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate", "No such command"),
        ("convert SRC", "Missing argument"),
        ("inspect nowhere", "nowhere"),
        ("inspect my_factory.py", "my_factory.py"),
        ("verify nowhere", "nowhere"),
        ("diff SRC nowhere", "nowhere"),
        ("diff SRC SRC --atol much", "--atol"),
        ("inspect SRC --at nothing", 'no weights at "nothing"'),
        ("inspect SRC --at a --at model=b", "chosen already"),
        ("inspect SRC --split-dim wq", "NAME=DIM"),
        ("inspect SRC --model my_factory", "package.module:function"),
        ("inspect SRC --model no_such_module:f", "No module named"),
        ("inspect SRC --model my_factory:broken", "KeyError: 'no config'"),
        ("inspect SRC --model builtins:dict", "takes a torch module"),
        ("convert SRC a.pt --optimizer-names nowhere.txt", "Write position, or name a file"),
        ("convert SRC a.pt --dtype f12", "not a dtype"),
        ("convert SRC a.pt --rename blocks", "OLD=NEW"),
        ("convert SRC a.pt --rename re:(=x", "regular expression"),
        (r"convert SRC a.pt --rename re:a=\2", "regular expression"),
        ("convert SRC my_factory.py/a.pt", "my_factory.py"),
        ("convert SRC nosuchscheme://a.pt", "nosuchscheme"),
    ],
)
def test_a_mistake_gives_a_message_and_status_2(here, line, message):
    outcome = command(*(FSDP2.path if word == "SRC" else word for word in line.split()), status=2)
    assert message in outcome.err and outcome.out == ""


def test_inspect_folds_layers_and_a_pattern_unfolds_them():
    text = command("inspect", FSDP2.path).out
    assert "dcp, world size 3" in text and "2 groups, keyed by names" in text
    assert re.search(
        r"blocks\.\{0\.\.1\}\.up\.weight +float32 +\[24, 16\].*3 parts along dim 0", text
    )
    listed = command("inspect", FSDP2.path, "blocks.*.up.weight", "step").out.splitlines()
    names = ["model.blocks.0.up.weight", "model.blocks.1.up.weight", "step"]
    assert [line.split()[0] for line in listed[1:]] == names


def test_inspect_fits_a_screen_whatever_the_checkpoint(tmp_path):
    weights = {f"l.{a}.experts.{b}.w": np.ones(2) for a in range(30) for b in range(0, 40, 2)}
    weights |= {f"odd_{n}": np.ones(1) for n in range(200)}
    reshard.convert({"model": weights} | {f"v{n}": n for n in range(99)}, tmp_path / "a.pt")
    text = command("inspect", tmp_path / "a.pt").out
    assert "l.{0..29}.experts.{20 of 0..38}.w" in text and len(text.splitlines()) < 50


@pytest.mark.parametrize(
    ("name", "producer", "world_size"),
    [
        ("deepspeed-zero3-w3", "DeepSpeed", 3),
        ("accelerate-fsdp2-w2", "accelerate", 2),
        ("composer-ddp-w2", "Composer", 2),
        ("lightning-trainer-fsdp2-w3", "Lightning", 3),
        ("megatron-torchdist-tp2", "Megatron", 2),
        ("torchsnapshot-fsdp2-w3", "TorchSnapshot", 3),
        ("torchtnt-dcp-ddp-w2", "TorchTNT", 2),
        ("bytecheckpoint-fsdp2-w2", "ByteCheckpoint", 2),
        ("fairscale-consolidated-tp2", "Llama", 2),
    ],
)
def test_inspect_names_the_framework_and_the_world_size(name, producer, world_size):
    heading = command("inspect", Case(name).path).out.partition("\n")[0]
    assert re.search(f"written by {producer}.*, world size {world_size}$", heading)


def test_inspect_says_when_shapes_are_inferred():
    assert "shapes are inferred" in command("inspect", Case("dcp-hf-sharded-torch2.13-w3").path).out


def test_the_json_of_inspect(here):
    table = torch.ones(3, 2)
    optimizer = {"state": {0: {"m": torch.ones(3, 2)}}, "param_groups": [{"params": [0]}]}
    model = {"a": table, "b": table}
    torch.save({"net": model, "opt": optimizer, "step": 7, "best": float("inf")}, "a.pt")
    row = {"dtype": "float32", "shape": [3, 2], "bytes": 24, "parts": 1, "split_dims": []}
    facts = command("inspect", "a.pt", "--json").json
    assert facts == {
        "schema": 1,
        "path": "a.pt",
        "step": 7,
        "epoch": None,
        "time": (here / "a.pt").stat().st_mtime,
        "learning_rates": [],
        "metrics": {},
        "format": "torch.save",
        "producer": None,
        "world_size": None,
        "bytes": 48,
        "model": {"path": "net", "tensors": 2, "elements": 6},
        "optimizers": [{"path": "opt", "keys": "ids", "groups": 1, "state": ["m"]}],
        "entries": [
            {"name": "net", "tensors": 2, "bytes": 24, "dtypes": {"float32": 2}},
            {"name": "opt", "tensors": 1, "bytes": 24, "dtypes": {"float32": 1}},
            {"name": "step", "tensors": 0, "bytes": 0, "dtypes": {}},
            {"name": "best", "tensors": 0, "bytes": 0, "dtypes": {}},
        ],
        "tensors": [
            {"name": "net.a", **row, "tied_to": None},
            {"name": "net.b", **row, "tied_to": "net.a"},
            {"name": "opt.state.0.m", **row, "tied_to": None},
        ],
        "values": [
            {"name": "step", "type": "int", "value": 7},
            {"name": "best", "type": "float", "value": None},
        ],
        "settings": [],
        "stats": None,
        "problems": [],
        "notes": [],
    }
    (here / "a.pt").write_bytes((here / "a.pt").read_bytes()[:500])
    broken = command("inspect", "a.pt", "--json", status=1).json
    assert list(broken) == list(facts) and "cut short" in broken["problems"][0]


def test_the_other_verbs_report_in_json_and_by_status(here):
    torch.save({"model": {"w": torch.full((9,), 3.0)}, "step": 1}, "a.pt")
    torch.save({"w": torch.full((9,), float("nan"))}, "nan.pt")
    assert command("convert", "a.pt", "a.safetensors", "--json").json == {
        "schema": 1,
        "format": "safetensors",
        "nbytes": 36,
        "left_out": ["step"],
        "replaced": {},
        "notes": [],
    }
    assert "--only model" in command("diff", "a.pt", "a.safetensors", status=1).out
    assert "No differences" in command("diff", "a.pt", "a.safetensors", "--only", "model").out
    row = {
        "name": "model.w",
        "kind": "values",
        "detail": "9 of 9 elements differ, 9 NaN only in B",
        "largest": "inf",
        "relative": None,
        "nan": 9,
    }
    found = command("diff", "a.safetensors", "nan.pt", "--json", status=1).json
    assert found == {"schema": 1, "equal": False, "differences": [row], "compared": 1, "omitted": 0}
    assert command("verify", "a.pt", "--json").json["ok"]
    flip(here / "a.pt", (here / "a.pt").read_bytes().index(np.full(9, 3, "f4").tobytes()))
    assert "CRC-32" in command("verify", "a.pt", status=1).out
    assert "CRC-32" in command("convert", "a.pt", "b.pt", status=2).err


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_diff_s_table_tells_nan_from_infinity_and_shows_a_scalar_s_values(here, dtype):
    def save(path, step, **weights):
        weights = {name: torch.tensor(value, dtype=dtype) for name, value in weights.items()}
        torch.save({"model": weights, "step": step}, path)

    nan, inf = float("nan"), float("inf")
    save("a.pt", 1, far=[1, nan], lost=[nan, 1, 1], moved=[3, 4], scale=1.5)
    save("b.pt", 2, far=[inf, nan], lost=[1, nan, nan], moved=[3, 5], scale=2.5)
    *rows, _, summary = command("diff", "a.pt", "b.pt", status=1).out.splitlines()
    assert [re.split("  +", row) for row in rows] == [
        ["name", "max abs diff", "what differs"],
        ["model.far", "inf", "1 of 2 elements differs"],
        ["model.lost", "NaN", "3 of 3 elements differ, 1 NaN only in A, 2 NaN only in B"],
        ["model.moved", "1", "1 of 2 elements differs"],
        ["model.scale", "1", "1.5 against 2.5"],
        ["step", "1", "1 against 2"],
    ]
    assert summary == "Compared 5 tensors and values, and found 5 differences."
    head, first, _, summary = command("diff", "a.pt", "b.pt", "--top", 1, status=1).out.splitlines()
    assert "relative diff" in head and first.split()[:3] == ["model.lost", "NaN", "NaN"]
    assert summary.endswith("5 differences. The table has the top 1.")


def test_inspect_shows_what_the_first_rank_saved(here):
    samples = torch.arange(8)
    sampler = torch.utils.data.DistributedSampler(samples, 1, 0)
    data = reshard.DataPosition(torch.utils.data.DataLoader(samples, 2, sampler=sampler))
    for step, _ in enumerate(data.until(2)):
        if step == 4:
            reshard.save("a", {"data": data, "seen": reshard.PerRank(70), "rng": reshard.RNG()})
    text = command("inspect", "a").out
    assert "data   saved per rank by 1 rank; the first has epoch=1, samples=2," in text
    assert "the first has 70\n" in text and "rng    saved per rank by 1 rank\n" in text
    assert command("inspect", "a", "seen", "--json").json["values"] == [
        {"name": "seen", "type": "per-rank", "value": None, "ranks": 1, "first": 70}
    ]


def test_a_missing_path_that_looks_like_a_model_s_id_gets_its_url(here):
    assert "hf://Qwen/Qwen3-8B" in command("inspect", "Qwen/Qwen3-8B", status=2).err
    (here / "run").mkdir()
    assert "hf://" not in command("inspect", "run/step-1", status=2).err


def test_a_factory_names_flat_parameters(here):
    case = Case("ranks-fsdp1-local-flat-torch2.1-w3")
    assert "--model" in command("convert", case.path, "a.pt", status=2).err
    hints = ["--model", "my_factory:build", "--unit", "Block"]
    assert command("convert", case.path, "a.pt", *hints, "--json").json["format"] == "torch"
    assert reshard.diff("a.pt", case.weights(), only="model").equal
    command("diff", case.path, "a.pt", *hints)
    assert "units" in command("inspect", case.path, *hints[:3], "Nothing", status=2).err


def test_optimizer_names_come_from_a_file_or_from_the_models_order(here):
    state = live.trained(groups=1)
    names = [name for name, _ in state["model"].named_parameters()]
    pairs = list(state["model"].state_dict().items())
    at = [name for name, _ in pairs].index("blocks.0.attn.wq.weight")
    weights = dict([*pairs[:at], pairs[at + 1], pairs[at], *pairs[at + 2 :]])
    torch.save({"model": weights, "optimizer": state["optimizer"].state_dict()}, "ids.pt")
    reshard.save("named", state)
    (here / "names.txt").write_text("\n".join(names) + "\n")
    model = ["--model", "my_factory:build"]
    assert "optimizer_names=" in command("diff", "ids.pt", "named", *model, status=2).err
    for flags in (["--optimizer-names", "names.txt"], ["--optimizer-names", "position", *model]):
        command("diff", "ids.pt", "named", *flags)
        command("convert", "ids.pt", "out.pt", "--force", *flags)
        command("diff", "out.pt", "named")


def test_split_dims_join_tensor_parallel_slices(here):
    case = Case("fairscale-consolidated-tp2")
    assert "--split-dim" in command("convert", case.path, "a.safetensors", status=2).err
    flags = [f"--split-dim={name}={dim}" for name, dim in case.facts["split_dims"].items()]
    command("convert", case.path, "a.safetensors", *flags)
    assert reshard.diff("a.safetensors", case.weights()).equal


@pytest.mark.parametrize("flag", [["--rename", "model="], ["--at", "state_dict.model"]])
def test_a_prefix_comes_off_weights_and_optimizer(here, flag):
    case = Case("lightning-trainer-fsdp2-w3")
    command("convert", case.path, "a.pt", *flag)
    found = torch.load("a.pt")
    assert found["model"].keys() == case.weights().keys() > found["optimizer"]["state"].keys()


def test_rename_by_regular_expression(here):
    command("convert", FSDP2.path, "a.pt", "--flat", "--rename", r"re:\.w(.)\.=.\1_proj.")
    assert "blocks.1.attn.q_proj.weight" in torch.load("a.pt")


def test_drop_frees_the_space(tmp_path):
    path = FSDP2.copy(tmp_path)
    before = sum(len(data or b"") for data in files(path).values())
    freed = command("drop", path, "optimizer", "--json").json["freed_bytes"]
    assert freed == before - sum(len(data or b"") for data in files(path).values()) > before / 2
    assert reshard.diff(path, FSDP2.weights(), only="model").equal
    assert "optimizer" in command("drop", path, "optimizer", status=2).err


def test_hostile_keys_stay_text_and_name_no_file(here):
    keys = ["\x1b]0;owned\x07\x1b[2J", "[bold red]x[/]", "../../out", "a\nProblem: b", "\u202e\x9b"]
    torch.save({"model": dict.fromkeys(keys, torch.ones(2))} | dict.fromkeys(keys, keys[0]), "a.pt")
    torch.save({"w": torch.ones(1)}, "b.pt")
    outcomes = [command("inspect", "a.pt", *more) for more in ([], ["*"], ["--json"])]
    outcomes += [command("diff", "a.pt", "b.pt", status=1)]
    for to in ("dcp", "hf", "safetensors", "torch"):
        outcomes.append(command("convert", "a.pt", f"deep/er/{to}", "--to", to))
        assert reshard.open(f"deep/er/{to}").model.keys() == set(keys)
    refused = command("convert", "a.pt", "c.pt", "--only", "nothing", status=2)
    for text in [outcome.out for outcome in outcomes] + [refused.err]:
        assert all(
            line.isprintable() and not line.startswith("Problem") for line in text.split("\n")
        )
    assert "[bold red]x[/]" in outcomes[0].out and r"\x1b[2J" in outcomes[0].out
    assert outcomes[2].json["tensors"][0]["name"] == f"model.{keys[0]}"
    assert all(
        re.fullmatch(r"(a|b)\.pt|my_factory.py|deep(/er(/[\w./-]+)?)?", n) for n in files(here)
    )
    assert not list(here.rglob("out"))
