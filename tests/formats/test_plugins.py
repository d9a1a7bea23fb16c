"""The entry point group `reshard.formats`."""

import configparser
import json
import re

import numpy as np
import pytest
import tinylm
import torch
from corpus import REPOSITORY, Case

import reshard

EXAMPLE = REPOSITORY / "examples/format_plugin"


def _install(site, monkeypatch, name, target):
    """What `pip install` leaves beside a module: the record of its entry point."""
    record = site / "a_plugin-1.0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: a-plugin\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[reshard.formats]\n{name} = {target}\n")
    monkeypatch.syspath_prepend(site)


@pytest.fixture
def example(tmp_path, monkeypatch):
    project = configparser.ConfigParser()
    project.read(EXAMPLE / "pyproject.toml")
    ((name, target),) = project['project.entry-points."reshard.formats"'].items()
    _install(tmp_path / "site", monkeypatch, name, json.loads(target))
    monkeypatch.syspath_prepend(EXAMPLE)


def test_the_example_adds_a_format(tmp_path, example):
    saved = tinylm.build().state_dict()
    for name, value in saved.items():
        np.save(tmp_path / f"{name}.npy", value.numpy())
    (tmp_path / "run.json").write_text('{"step": 12}')
    state = {"model": tinylm.build(seed=1), "step": 0}
    reshard.load(tmp_path, state)
    torch.testing.assert_close(state["model"].state_dict(), saved, rtol=0, atol=0)
    assert (state["step"], reshard.open(tmp_path)._source.index.format) == (12, "npy-folder")


def test_what_a_plugin_declines_is_read_as_usual(example):
    assert reshard.open(Case("dcp-fsdp2-torch2.4-w3").path)._source.index.format == "dcp"


def test_a_plugin_that_fails_on_its_own_format_is_named(tmp_path, example):
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "w.npy").write_text("not an array")
    with pytest.raises(reshard.UnsupportedError, match=r"(?s)npy-folder.*ValueError.*a-plugin"):
        reshard.open(tmp_path)


def test_a_plugin_that_cannot_be_imported_is_named(tmp_path, monkeypatch):
    _install(tmp_path, monkeypatch, "broken", "no_such_module:read")
    with pytest.raises(reshard.UnsupportedError, match=r"(?s)no_such_module.*uninstall.*a-plugin"):
        reshard.open(tmp_path)


def test_the_docs_show_the_example_as_it_is():
    page = (REPOSITORY / "docs/formats.md").read_text().partition("## Adding a format")[2]
    code, entry_point = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    assert code in (EXAMPLE / "npy_folder.py").read_text()
    assert entry_point in (EXAMPLE / "pyproject.toml").read_text()
