"""The package as a stranger gets it: its names, and an installation outside the checkout."""

import inspect
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import corpus
import pytest
import safetensors.numpy

import reshard

REPOSITORY = Path(__file__).resolve().parents[1]
_RANKS = "group=None, collective=True, storage_options=None"
_SAVE = f"model=None, shards=None, replicas='equal', {_RANKS}, progress=None"
_HINTS = "model=None, units=None, split_dims=None"
#: Programs are written against these, so a later release may only add to them.
ARGUMENTS = {
    "save": f"path, state, *, {_SAVE}",
    "save_async": f"path, state, *, overlap=False, {_SAVE}",
    "load": "source, state, *, strict=True, at=None, rename=None, model=None, "
    "optimizer_names=None, hyperparameters='load', device=None, shards=None, units=None, "
    "split_dims=None, allow=None, group=None, collective=True, share_reads=None, "
    "storage_options=None, progress=None",
    "state_dict": "state, *, rank0_only=False, model=None, shards=None, group=None, "
    "collective=True",
    "rekey_optimizer": "saved, *, to, model, optimizer=None, optimizer_names=None",
    "Checkpointer": f"root, *, keep_last=None, keep_every=None, overlap=False, {_RANKS}",
    "stream": f"source, *, spelling=None, dtype=None, device='cpu', rank0_only=False, {_RANKS}",
    "transfer": "source, target, *, group=None, collective=True, **options",
    "follow": f"root, state, *, timeout=None, {_RANKS}, **options",
    "PerRank": "value, group=None, on_resize='error'",
    "RNG": "group=None, on_resize='fresh'",
    "open": f"path, *, at=None, {_HINTS}, allow=None, storage_options=None",
    "convert": "source, dest, to=None, *, at=None, only=None, drop=None, flat=False, as_is=False, "
    f"rename=None, dtype=None, optimizer_keys=None, {_HINTS}, config_from=None, "
    "max_shard_size='5GB', max_memory=128 << 20, force=False, progress=None, storage_options=None",
    "diff": f"a, b, *, only=None, drop=None, atol=None, at=None, as_is=False, {_HINTS}, "
    "progress=None, storage_options=None",
    "verify": f"path, *, finite=False, {_HINTS}, progress=None, storage_options=None",
    "drop": "path, *entries, storage_options=None",
    "concat": "tensors, dim=0",
    "StorageReader": "source=None, *, at=None, allow=None, storage_options=None",
    "LightningCheckpointIO": "*, allow=None, storage_options=None",
}
ERRORS = ["ReshardError", "DamageError", "MismatchError", "StorageError", "UnsupportedError"]


def test_the_public_names():
    others = [
        "LazyTensor",
        "LoadReport",
        "Opaque",
        "average",
        "elementwise",
        "steps",
        "cp",
        "DataPosition",
        "TrainerMixin",
        "accelerate_state",
    ]
    expected = sorted([*ARGUMENTS, *ERRORS, *others])
    assert sorted(reshard.__all__) == [n for n in dir(reshard) if n[0] != "_"] == expected
    assert all(issubclass(getattr(reshard, name), reshard.ReshardError) for name in ERRORS)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_released_arguments_stay_and_others_are_optional_keywords(name):
    released = inspect.signature(eval(f"lambda {ARGUMENTS[name]}: None")).parameters
    present = inspect.signature(getattr(reshard, name)).parameters
    kept = [given.replace(annotation=given.empty) for given in present.values()]
    assert [given for given in kept if given.name in released] == list(released.values())
    for added in (given for given in kept if given.name not in released):
        assert added.kind is added.KEYWORD_ONLY and added.default is not added.empty, added


def test_the_released_fields_of_a_report_stay():
    released = ["sources", "missing", "unexpected", "renamed", "cast", "by_position"]
    assert list(inspect.signature(reshard.LoadReport).parameters)[: len(released)] == released


def _run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


_IMPORT_ALL = """
import importlib, pkgutil, sys, reshard

reshard.open, reshard.convert
for layer in {found.name for found in pkgutil.iter_modules(reshard.__path__) if found.ispkg}:
    if layer not in ("training", "integrations"):
        package = importlib.import_module(f"reshard.{layer}")
        for module in pkgutil.walk_packages(package.__path__, f"reshard.{layer}."):
            importlib.import_module(module.name)
print(sorted({"torch", "transformers", "reshard.formats.dcp.writer"} & sys.modules.keys()))
"""


def test_only_training_and_integrations_import_torch():
    assert _run(sys.executable, "-c", _IMPORT_ALL) == "['reshard.formats.dcp.writer']\n"


def test_help_works_without_torch():
    shown = _run(
        sys.executable, "-c", "import sys, reshard; sys.modules['torch'] = None; help(reshard)"
    )
    assert "max_shard_size: The largest file" in shown


def _wheel(project):
    _run(sys.executable, "-m", "build", "--wheel", project)
    (wheel,) = (project / "dist").iterdir()
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert {"py.typed", "LICENSE"} <= names
    return wheel


def _git_url(project):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
        _run("git", *step, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [_wheel, _git_url])
@pytest.mark.slow
def test_the_installed_command_works_without_torch(tmp_path, package):
    project, programs = tmp_path / "project", tmp_path / "env/bin"
    shutil.copytree(REPOSITORY / "src/reshard", project / "src/reshard")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, project)
    _run(sys.executable, "-m", "venv", programs.parent)
    _run(programs / "pip", "install", package(project))
    shutil.rmtree(project)
    assert "torch" not in _run(programs / "pip", "freeze")

    case = corpus.Case("dcp-fsdp2-tp-torch2.13-w4")
    _run(programs / "reshard", "convert", case.path, "out.safetensors", cwd=tmp_path)
    _run(programs / "reshard", "diff", case.path, "out.safetensors", "--only=model", cwd=tmp_path)
    written = safetensors.numpy.load_file(tmp_path / "out.safetensors")
    for name, expected in case.weights().items():
        corpus.assert_same_bits(written[name], expected, name)
