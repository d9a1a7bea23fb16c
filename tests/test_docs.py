"""The manual's code runs, its links lead somewhere, and the errors that it quotes are torch's."""

import inspect
import logging
import re
from pathlib import Path

import live
import pytest
import torch

import reshard

REPOSITORY = Path(__file__).resolve().parents[1]
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def _blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("page", [*filter(_blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: logging.getLogger("reshard").setLevel(logging.NOTSET))
    state = live.trained()
    reshard.save("ckpt", state | {"step": 2})
    names = state | {"torch": torch, "reshard": reshard, "__name__": "manual"}
    for block in _blocks(page):
        exec(compile(block, page.name, "exec"), names)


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


@pytest.mark.parametrize("name", reshard.__all__)
def test_each_public_name_and_argument_is_described(name):
    manual = "".join(page.read_text() for page in PAGES)
    thing = getattr(reshard, name)
    is_called = inspect.isfunction(thing) or name in ("Checkpointer", "PerRank", "StorageReader")
    for word in [name, *(inspect.signature(thing).parameters if is_called else ())]:
        assert word[0] == "_" or re.search(rf"`[^`\n]*\b{word}\b", manual), word
