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
_RANKS = "group collective storage_options"
#: Programs are written against these, so a later release may only add to them.
ARGUMENTS = {
    "save": f"path state * model shards replicas {_RANKS} progress",
    "save_async": f"path state * overlap model shards replicas {_RANKS} progress",
    "load": "source state * strict at rename model optimizer_names hyperparameters device shards "
    "units split_dims allow group collective share_reads storage_options progress",
    "state_dict": "state * rank0_only model shards group collective",
    "rekey_optimizer": "saved * to model optimizer optimizer_names",
    "Checkpointer": f"root * keep_last keep_every overlap {_RANKS}",
    "PerRank": "value group on_resize",
    "RNG": "group on_resize",
    "LoadReport": "sources missing unexpected renamed cast by_position",
    "open": "path * at model units split_dims allow storage_options",
    "convert": "source dest to * at only drop flat as_is rename dtype optimizer_keys model units "
    "split_dims config_from max_shard_size max_memory force progress storage_options",
    "diff": "a b * only drop atol at as_is model units split_dims progress storage_options",
    "verify": "path * finite model units split_dims progress storage_options",
    "drop": "path entries * storage_options",
    "concat": "tensors dim",
    "StorageReader": "source * at allow storage_options",
    "LightningCheckpointIO": "* allow storage_options",
}
ERRORS = ["ReshardError", "DamageError", "MismatchError", "StorageError", "UnsupportedError"]


def test_the_public_names():
    expected = sorted([*ARGUMENTS, *ERRORS, "LazyTensor", "Opaque"])
    assert sorted(reshard.__all__) == [n for n in dir(reshard) if n[0] != "_"] == expected
    assert all(issubclass(getattr(reshard, name), reshard.ReshardError) for name in ERRORS)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_public_arguments(name):
    words = []
    for parameter in inspect.signature(getattr(reshard, name)).parameters.values():
        words += ["*"] * (parameter.kind is parameter.KEYWORD_ONLY and "*" not in words)
        words.append(parameter.name)
    assert " ".join(word for word in words if word[0] != "_") == ARGUMENTS[name]


def _run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_importing_it_does_not_import_torch():
    code = "import sys, reshard; reshard.open, reshard.convert; print('torch' in sys.modules)"
    assert _run(sys.executable, "-c", code) == "False\n"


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
