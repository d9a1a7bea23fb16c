"""The manual's code runs, its links lead somewhere, and its quotations are real."""

import logging
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import corpus
import live
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import reshard

REPOSITORY = Path(__file__).resolve().parents[1]
PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted((REPOSITORY / "docs").glob("*.md"))]
# The blocks of code in the manual of each release.
RELEASED = REPOSITORY / "tests/fixtures/manuals"
# One file of ShardedTensors for each rank of an FSDP1 job.
OLD_JOB = corpus.Case("ranks-fsdp1-shardedtensor-torch2.1-w2")


def _blocks(page, section=""):
    text = page.read_text()
    text = text.split(f"# {section}")[1].split("\n##")[0] if section else text
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture
def run_code(tmp_path, monkeypatch):
    """Runs one page's blocks in turn, with the objects and files that the manual assumes."""
    monkeypatch.chdir(tmp_path)
    state = live.trained()
    reshard.save("ckpt", state | {"step": 2})
    shutil.move(OLD_JOB.copy(tmp_path), "old_job")
    samples = torch.arange(600)
    loader = DataLoader(samples, 2, sampler=DistributedSampler(samples, 1, 0))
    names = state | {"torch": torch, "reshard": reshard, "__name__": "manual"}
    names |= {"loader": loader, "train_step": lambda batch: batch.float().mean()}

    def run(name, blocks):
        for block in blocks:
            exec(compile(block, name, "exec"), names)

    yield run
    logging.getLogger("reshard").setLevel(logging.NOTSET)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("page", [*filter(_blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, run_code):
    if any("from torchao" in block for block in _blocks(page)):
        pytest.importorskip("torchao")
    run_code(page.name, _blocks(page))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("page", sorted(RELEASED.glob("*/*.md")), ids=lambda page: page.name)
def test_the_code_in_a_release_s_manual_still_runs(page, run_code):
    assert _blocks(page)
    run_code(page.name, _blocks(page))


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    text = (REPOSITORY / "docs/tutorial.md").read_text()
    for name, code in re.findall(r"Save this as `(\S+)`.*?```py\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(code)
    commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    printed = subprocess.check_output(
        ["bash", "-ec", commands], cwd=tmp_path, env=os.environ | {"PATH": path}, text=True
    )
    preempted, resumed = re.search(
        r"(?s).*step (\d+), .*3 ranks go on from step (\d+)", printed
    ).groups()
    assert preempted == resumed and 20 <= int(resumed) < 100
    assert printed.endswith("Any checkpoint loads into any layout.\n")


def _per_rank_recipe(folder):
    (block,) = _blocks(REPOSITORY / "docs/recipes.md", "One file per rank")
    state = live.build("fsdp2", seed=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(block, state | {"reshard": reshard})
    truth = {key: torch.from_numpy(value) for key, value in OLD_JOB.truth().items()}
    live.assert_same(live.values(state), truth)


def test_the_per_rank_recipe_loads_the_files_of_2_ranks_into_3(ranks, tmp_path):
    shutil.move(OLD_JOB.copy(tmp_path), tmp_path / "old_job")
    assert [file.suffix for file in (tmp_path / "old_job").iterdir()] == [".pt", ".pt"]
    ranks(3).run(_per_rank_recipe, tmp_path)


def _anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in _anchors(target)), (path, anchor)


def test_the_recipes_quote_torch():
    files = ["serialization.py", "optim/optimizer.py", "nn/modules/module.py"]
    files += ["distributed/checkpoint/default_planner.py", "distributed/tensor/_dispatch.py"]
    files += ["distributed/_shard/sharded_tensor/api.py"]
    source = "".join((Path(torch.__file__).parent / name).read_text() for name in files)
    source = re.sub(r"""["']\n\s*f?["']""", "", source)
    quotes = re.findall(r"^> (.*)", (REPOSITORY / "docs/recipes.md").read_text(), re.MULTILINE)
    assert len(quotes) >= 5
    for quote in quotes:
        assert re.split(r"\d|: ", quote)[0] in source
