import configparser
import json
import re

import numpy as np
import tinylm
import torch
from corpus import REPOSITORY
from frameworks import index_of

import reshard

EXAMPLE = REPOSITORY / "examples/format_plugin"


def _install(site, monkeypatch):
    """What `pip install -e` leaves: the module on the path, and its entry point's record."""
    project = configparser.ConfigParser()
    project.read(EXAMPLE / "pyproject.toml")
    ((name, target),) = project['project.entry-points."reshard.formats"'].items()
    record = site / "reshard_npy_folder-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: reshard-npy-folder\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[reshard.formats]\n{name} = {json.loads(target)}\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.syspath_prepend(EXAMPLE)


def test_the_example_adds_a_format(tmp_path, monkeypatch):
    _install(tmp_path / "site", monkeypatch)
    saved = tinylm.build().state_dict()
    for name, value in saved.items():
        np.save(tmp_path / f"{name}.npy", value.numpy())
    (tmp_path / "run.json").write_text('{"step": 12}')
    state = {"model": tinylm.build(seed=1), "step": 0}
    reshard.load(tmp_path, state)
    torch.testing.assert_close(state["model"].state_dict(), saved, rtol=0, atol=0)
    assert (state["step"], index_of(tmp_path).format) == (12, "npy-folder")


def test_the_docs_show_the_example_as_it_is():
    page = (REPOSITORY / "docs/formats.md").read_text().partition("## Adding a format")[2]
    code, entry_point = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    assert code in (EXAMPLE / "npy_folder.py").read_text()
    assert entry_point in (EXAMPLE / "pyproject.toml").read_text()
