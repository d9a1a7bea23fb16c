"""The manual's code runs, its links lead somewhere, and its quotations are real."""

import logging
import re
import shutil
from pathlib import Path

import corpus
import live
import pytest
import torch

import reshard

REPOSITORY = Path(__file__).resolve().parents[1]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
# One file of ShardedTensors for each rank of an FSDP1 job.
OLD_JOB = corpus.Case("ranks-fsdp1-shardedtensor-torch2.1-w2")


def _blocks(page, section=""):
    text = page.read_text()
    text = text.split(f"\n## {section}")[1].split("\n## ")[0] if section else text
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("page", [*filter(_blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: logging.getLogger("reshard").setLevel(logging.NOTSET))
    state = live.trained()
    reshard.save("ckpt", state | {"step": 2})
    shutil.move(OLD_JOB.copy(tmp_path), "old_job")
    names = state | {"torch": torch, "reshard": reshard, "__name__": "manual"}
    for block in _blocks(page):
        exec(compile(block, page.name, "exec"), names)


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
