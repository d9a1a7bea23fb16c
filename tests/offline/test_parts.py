"""A model in several parts is one checkpoint. The real libraries judge each result."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import crashes
import pytest
import safetensors.torch
import torch
from command import files, process

import reshard
from reshard import DamageError, MismatchError, StorageError

pytest.importorskip("diffusers")
pytest.importorskip("sentence_transformers")

import in_parts
from in_parts import embeddings, image, scramble

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
UNET = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A pipeline, a training run of its UNet, and the image of each of the three UNets."""
    root, pipe, images = tmp_path_factory.mktemp("diffusers"), in_parts.pipeline(), {}
    pipe.save_pretrained(root / "base")
    images["base"] = image(pipe)
    average = in_parts.train(pipe.unet, root / "checkpoint-4")
    images["unet"] = image(pipe)
    torch.save({"net": pipe.unet.state_dict(), "ema": average.state_dict()}, root / "run.pt")
    average.copy_to(pipe.unet.parameters())
    images["ema"] = image(pipe)
    assert len({one.sum().item() for one in images.values()}) == 3
    return SimpleNamespace(root=root, **images)


@pytest.fixture
def run(made, tmp_path, monkeypatch):
    shutil.copytree(made.root, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return made


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(source, **options):
    return reshard.convert(source, "out", to="hf", **options)


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def models(pipe):
    return {key: one for key, one in pipe.components.items() if isinstance(one, torch.nn.Module)}


def test_each_part_is_an_entry(run):
    assert set(reshard.open("base")) == {"unet", "vae", "text_encoder"}
    assert {"unet", "unet_ema", "optimizer"} <= set(reshard.open("checkpoint-4"))
    assert reshard.verify("base").problems == reshard.verify("checkpoint-4").problems == []


@pytest.mark.parametrize("lost", [UNET, "unet", "tokenizer"])
def test_a_lost_part_is_damage_and_leaves_the_others(run, lost):
    shutil.rmtree(f"base/{lost}") if lost != UNET else os.truncate(f"base/{UNET}", 60_000)
    assert len(reshard.verify("base").problems) == 1
    reshard.load("base", {"vae": in_parts.pipeline().vae})
    with pytest.raises(reshard.ReshardError, match=lost.partition("/")[0]):
        export("base")
    assert not Path("out").exists()


@pytest.mark.parametrize("lost", [UNET, "unet"])
def test_neither_the_base_nor_the_average_stands_in_for_lost_weights(run, lost):
    shutil.rmtree("checkpoint-4/unet") if lost == "unet" else os.remove(f"checkpoint-4/{UNET}")
    assert reshard.verify("checkpoint-4").problems
    with pytest.raises(DamageError):
        export("checkpoint-4", config_from="base")
    export("checkpoint-4", config_from="base", at="unet_ema")
    assert torch.equal(image("out"), run.ema)


@pytest.mark.parametrize(
    "target", [lambda pipe: pipe, models, lambda p: torch.nn.ModuleDict(models(p))]
)
def test_a_pipeline_loads(run, target):
    reshard.load("base", target(pipe := in_parts.pipeline()))
    assert torch.equal(image(pipe), run.base)


def test_a_training_folder_resumes_with_its_average(run):
    reshard.load("base", pipe := in_parts.pipeline())
    average, optimizer = in_parts.average_of(pipe.unet), torch.optim.Adam(pipe.unet.parameters())
    reshard.load("checkpoint-4", {"unet": pipe.unet, "unet_ema": average, "optimizer": optimizer})
    assert torch.equal(image(pipe), run.unet)
    assert average.optimization_step == 4 and len(optimizer.state) == len(average.shadow_params)
    average.copy_to(pipe.unet.parameters())
    assert torch.equal(image(pipe), run.ema)


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("base", {"max_shard_size": 20_000}, "base"),
        ("checkpoint-4", {"config_from": "base"}, "unet"),
        ("checkpoint-4", {"config_from": "base", "at": "unet_ema"}, "ema"),
        ("run.pt", {"config_from": "base"}, "unet"),
        ("run.pt", {"config_from": "base", "at": "ema"}, "ema"),
    ],
)
def test_an_export_gives_the_same_image(run, source, options, expected):
    export(source, **options)
    assert torch.equal(image("out"), getattr(run, expected))


def test_the_command_line_needs_no_torch(run):
    blocked = "import sys; sys.modules.update(torch=None, transformers=None, diffusers=None)\n"
    options = ["--to", "hf", "--config-from", "base", "--at", "ema"]
    process("convert", "run.pt", "out", *options, prelude=blocked)
    assert torch.equal(image("out"), run.ema)


def test_a_module_that_holds_several_parts(run):
    reshard.load("base", pipe := in_parts.pipeline())
    scramble(pipe.unet, pipe.text_encoder)
    held = {"unet": pipe.unet, "text_encoder": pipe.text_encoder, "critic": torch.nn.Linear(3, 3)}
    reshard.save("step", {"model": torch.nn.ModuleDict(held)})
    with pytest.raises(MismatchError, match=r"model.critic.* none of the parts"):
        export("step", config_from="base")
    assert export("step", config_from="base", drop="critic").notes == ["Taken from base: vae."]
    assert torch.equal(image("out"), image(pipe))


def test_like_parts_and_like_entries_are_not_guessed_at(run):
    shutil.copytree("base/unet", "base/unet_2")
    torch.save(dict.fromkeys(["one", "other"], in_parts.unet().state_dict()), "two.pt")
    with pytest.raises(MismatchError, match='"one", "other"'):
        export("two.pt", config_from="base")
    edit("base/model_index.json", unet_2=["diffusers", "UNet2DConditionModel"])
    with pytest.raises(MismatchError, match="any of the parts unet, unet_2"):
        export("run.pt", config_from="base")
    export("run.pt", config_from="base", rename={"": "unet_2"})
    assert reshard.diff("out/unet_2", "checkpoint-4/unet").equal
    assert reshard.diff("out/unet", "base/unet").equal


def test_a_part_has_to_fit_and_keeps_its_own_config(run):
    wider = in_parts.unet(in_channels=8)
    reshard.save("step", {"unet": wider})
    with pytest.raises(MismatchError, match=r"conv_in.weight is"):
        export("step", config_from="base")
    wider.save_pretrained("checkpoint-4/unet")
    export("checkpoint-4", config_from="base")
    assert type(wider).from_pretrained("out/unet").config.in_channels == 8


def test_one_part_by_itself(run):
    export("checkpoint-4", at="unet_ema")
    assert sorted(os.listdir("out")) == ["config.json", "diffusion_pytorch_model.safetensors"]
    assert "decay" not in Path("out/config.json").read_text()
    assert reshard.diff("out", "checkpoint-4/unet_ema").equal


def test_an_export_takes_only_what_the_model_needs(run):
    wanted = set(files("base"))
    for name in ("notes.txt", "unet/wandb_config.json", "unet/train.py", "logs/config.json"):
        Path("base", name).parent.mkdir(exist_ok=True)
        Path("base", name).write_text("{}")
    shutil.copy(f"base/{UNET}", "base/unet/diffusion_pytorch_model.non_ema.safetensors")
    os.rename(*(f"base/vae/diffusion_pytorch_model{v}.safetensors" for v in ("", ".fp16")))
    for name in ("model_index.json", "vae/config.json", "scheduler/scheduler_config.json"):
        edit(f"base/{name}", _name_or_path="/home/someone/run")
    export("checkpoint-4", config_from="base")
    assert set(files("out")) == wanted
    assert not any(b"someone" in (data or b"") for data in files("out").values())
    assert torch.equal(image("out"), run.unet)


def test_a_list_of_parts_cannot_lead_out_of_its_folder(run):
    edit("base/model_index.json", **{"../checkpoint-4/unet": ["diffusers", "UNet2DModel"]})
    with pytest.raises(DamageError, match="no folder of the model"):
        export("base")


def test_replacing_leaves_nothing_stale_and_removes_nothing_else(run):
    export("base", max_shard_size=20_000)
    shutil.copytree("out/unet", "out/unet_2")
    edit("out/model_index.json", unet_2=["diffusers", "UNet2DConditionModel"])
    shutil.copy(f"base/{UNET}", "out/unet/diffusion_pytorch_model.fp16.safetensors")
    Path("out/unet/notes.txt").write_text("mine")
    with pytest.raises(StorageError, match="force"):
        export("checkpoint-4", config_from="base")
    export("checkpoint-4", config_from="base", force=True)
    assert (
        set(files("out")) == {*files("base"), "unet/notes.txt"} and not Path("out/unet_2").exists()
    )
    assert torch.equal(image("out"), run.unet)


def test_exporting_into_the_base_replaces_only_the_trained_part(run):
    before = files("base")
    shutil.move("checkpoint-4", "base/checkpoint-4")
    reshard.convert("base/checkpoint-4", "base", to="hf", config_from="base", force=True)
    assert [name for name, data in before.items() if files("base")[name] != data] == [UNET]
    assert torch.equal(image("base"), run.unet)


def test_what_must_not_be_replaced(run):
    with pytest.raises(StorageError, match="several parts"):
        reshard.convert("checkpoint-4/unet", "base", to="hf", force=True)
    with pytest.raises(StorageError, match="several parts"):
        reshard.save("base", in_parts.unet())
    shutil.copytree("base", "out")
    with pytest.raises(StorageError, match="source"):
        export("out/unet", config_from="base", force=True)
    shutil.rmtree("out/unet")
    os.symlink("../checkpoint-4/unet_ema", "out/unet")
    with pytest.raises(StorageError, match="is a link"):
        export("run.pt", config_from="base", force=True)


def test_an_export_to_a_bucket(run, s3):
    options = {"to": "hf", "config_from": "base", "storage_options": s3.options}
    for more in ({"max_shard_size": 40_000}, {"at": "unet_ema", "force": True}):
        reshard.convert("checkpoint-4", s3.url("out"), **options, **more)
    export(s3.url("out"), storage_options=s3.options)
    assert torch.equal(image("out"), run.ema)


KINDS = pytest.mark.parametrize(
    "kind", [{}, {"dense": 2}, {"dense": 1, "routed": True}], ids=["plain", "dense", "routed"]
)


@KINDS
def test_a_sentence_transformer_exports_and_loads(here, kind):
    (model := in_parts.embedder("bert", **kind)).save("base")
    expected = embeddings(model)
    assert reshard.verify("base").problems == []
    export("base", max_shard_size=1000)
    assert torch.equal(embeddings("out"), expected)
    reshard.convert("base", "copy")
    for source in ("base", "copy"):
        scramble(model)
        reshard.load(source, {"model": model})
        assert torch.equal(embeddings(model), expected)


@KINDS
@pytest.mark.parametrize("save", [reshard.save, lambda path, m: torch.save(m.state_dict(), path)])
def test_a_trained_sentence_transformer_exports(here, kind, save):
    (model := in_parts.embedder("bert", **kind)).save("base")
    scramble(model)
    save("step", model)
    export("step", config_from="base")
    assert torch.equal(embeddings("out"), embeddings(model))


@pytest.mark.parametrize("dense", [0, 1])
def test_an_embedder_is_not_exported_without_its_other_modules(here, dense):
    (model := in_parts.embedder("bert", dense=dense)).save("base")
    reshard.save("step", {"model": model})
    reshard.convert("base", "copy")
    for source in ("step", "copy"):
        with pytest.raises(MismatchError, match=r"(?s)pooling.*config_from"):
            export(source)
        export(source, config_from="base", force=True)
        assert torch.equal(embeddings("out"), embeddings(model))
        shutil.rmtree("out")
    export("copy", at="model")
    assert not Path("out/modules.json").exists()


def test_a_trained_encoder_gets_the_other_modules(here):
    (model := in_parts.embedder("bert", dense=1)).save("base")
    scramble(model[0])
    reshard.save("step", {"model": model[0].auto_model})
    export("step", config_from="base")
    reshard.convert("step", "base", to="hf", force=True)
    for folder in ("out", "base"):
        assert torch.equal(embeddings(folder), embeddings(model))


def test_an_encoder_needs_no_head_although_its_config_names_one(here):
    (model := in_parts.embedder("bert")).save("base")
    edit("base/config.json", architectures=["BertForMaskedLM"])
    reshard.save("step", model)
    for source, options in (("base", {}), ("step", {"config_from": "base", "force": True})):
        export(source, **options)
        assert torch.equal(embeddings("out"), embeddings(model))
    with pytest.raises(MismatchError, match="missing weight"):
        export("base", drop="embeddings.LayerNorm", force=True)


def test_a_trainers_checkpoint_resumes(here):
    model, live = (in_parts.embedder("bert", dense=2) for _ in range(2))
    optimizer, fresh = (torch.optim.AdamW(one.parameters()) for one in (model, live))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    model.save("step")
    torch.save(optimizer.state_dict(), "step/optimizer.pt")
    Path("step/trainer_state.json").write_text("{}")
    reshard.load("step", {"model": live, "optimizer": fresh})
    assert torch.equal(embeddings(live), embeddings(model))
    torch.testing.assert_close(fresh.state_dict(), optimizer.state_dict(), rtol=0, atol=0)


def test_an_adapter_loads_with_the_modules_beside_it(here):
    peft = pytest.importorskip("peft")
    in_parts.embedder("bert", dense=1).save("base")
    model, live = (in_parts.SentenceTransformer("base", device="cpu") for _ in range(2))
    for one in (model, live):
        one.add_adapter(peft.LoraConfig(r=2, target_modules=["value"], init_lora_weights=False))
    scramble(model[2])
    model.save("adapted")
    reshard.load("adapted", live)
    assert torch.equal(embeddings(live), embeddings(model))


def test_an_average_is_of_every_part(here):
    first, second = (in_parts.embedder("bert", dense=1) for _ in range(2))
    first.save("first")
    second.save("second")
    export(reshard.average(["first", "second"]))
    for one, other in zip(first.parameters(), second.parameters()):
        one.data = ((one.double() + other.double()) / 2).float()
    assert torch.equal(embeddings("out"), embeddings(first))


def test_a_module_has_to_fit(here):
    in_parts.embedder("bert", dense=1).save("base")
    with pytest.raises(MismatchError, match=r"(?s)missing weight: linear.bias.*2_Dense"):
        export("base", drop="2_Dense.linear.bias")
    with pytest.raises(MismatchError, match="2_Dense is not in the source"):
        export("base", drop="2_Dense")


def test_the_old_modules_do_not_outlive_their_model(here):
    in_parts.embedder("bert", dense=2).save("out")
    export("bert", force=True)
    assert set(files("out")) == {*files("bert"), "README.md"}


def test_the_code_of_a_module_goes_with_it(here):
    in_parts.embedder("bert").save("base")
    listed = json.loads(Path("base/modules.json").read_text())
    listed[1]["type"] = "pooler.Pooler"
    Path("base/modules.json").write_text(json.dumps(listed))
    for name, text in {"pooler": "from .maths import mean", "maths": "", "train": ""}.items():
        Path(f"base/{name}.py").write_text(text)
    export("base")
    assert {name for name in files("out") if name.endswith(".py")} == {"pooler.py", "maths.py"}


@pytest.mark.slow
@pytest.mark.parametrize("library", ["diffusers", "sentence-transformers"])
def test_a_kill_at_any_operation_leaves_one_whole_model_or_none(run, monkeypatch, library):
    for name in ("old", "new"):
        is_pipeline = library == "diffusers"
        model = in_parts.pipeline() if is_pipeline else in_parts.embedder("bert", dense=1)
        model.save_pretrained(name)
    shutil.copytree("old", "root/out")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    states, root = {}, Path("root").absolute()

    def hook(name, target, call):
        result = call()
        states[tuple((Path(name), data) for name, data in files(root).items())] = None
        return result

    def weights(folder):
        found = (file for file in Path(folder).rglob("*.safetensors") if ".draft" not in str(file))
        load = safetensors.torch.load_file
        return {sum(t.sum().item() for t in load(file).values()) for file in found}

    with crashes.intercepted(hook):
        reshard.convert("new", root / "out", to="hf", force=True)
    entrance, readable = "model_index.json" if is_pipeline else "model.safetensors", 0
    for state in states:
        crashes.restore(root, dict(state))
        if (root / "out" / entrance).exists():
            assert weights(root / "out") in (weights("old"), weights("new"))
        with suppress(reshard.ReshardError):
            assert any(reshard.diff(root / "out", one).equal for one in ("old", "new"))
            readable += 1
        reshard.convert("new", root / "out", to="hf", force=True)
        assert set(files(root / "out")) == set(files("new")) and weights(root / "out") == weights(
            "new"
        )
    assert 0 < readable < len(states)
