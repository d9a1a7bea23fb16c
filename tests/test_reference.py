"""The reference describes all that is public, each thing where it belongs, and nothing else.

A name is described by a section or a table's row. An argument, option, method or field needs a row
of its own: in the section of its call, or in a table with a column that names the call. Here they
are spelt `load`, `load(strict)`, `Checkpointer.save`, `convert.nbytes` and `reshard diff --atol`.
"""

import inspect
import re
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import reshard
from reshard.cli.commands import app
from reshard.offline.checkpoint import Checkpoint
from reshard.offline.convert import Conversion
from reshard.offline.cp import Copied
from reshard.offline.diff import Comparison, Difference
from reshard.offline.steps import SavedStep
from reshard.offline.verify import Verification

DOCS = Path(__file__).resolve().parents[1] / "docs"
REFERENCE = "\n".join((DOCS / name).read_text() for name in ("api.md", "commands.md"))
# Classes without a public name, by the way to them.
RESULTS = {
    "open": Checkpoint,
    "steps": SavedStep,
    "convert": Conversion,
    "cp": Copied,
    "diff": Comparison,
    "differences": Difference,
    "verify": Verification,
}
# Programs get these from reshard, and never construct one.
RETURNED = (reshard.ReshardError, reshard.LazyTensor, reshard.LoadReport, reshard.Opaque)


def _arguments(name, call):
    names = inspect.signature(call).parameters
    return {f"{name}({key})" for key in names if key != "self" and key[0] != "_"}


def _members(name, cls):
    """What a class adds to its bases. The methods of a plugin are its framework's to describe."""
    inherited = {key for base in cls.__bases__ for key in dir(base)}
    for key in {*vars(cls), *inspect.get_annotations(cls)} - inherited:
        if key[0] != "_":
            yield f"{name}.{key}"
            if inspect.isfunction(method := getattr(cls, key, None)):
                yield from _arguments(f"{name}.{key}", method)


def _public():
    found = set(reshard.__all__)
    for name in reshard.__all__:
        thing = getattr(reshard, name)
        if inspect.isclass(thing):
            found.update(_members(name, thing))
        if not (inspect.isclass(thing) and issubclass(thing, RETURNED)):
            found |= _arguments(name, thing)
    for name, cls in RESULTS.items():
        found.update(_members(name, cls))
    for verb, command in {"": app, **app.commands}.items():
        line = f"reshard {verb}".strip()
        flags = [flag for given in command.params for flag in given.opts if flag[0] == "-"]
        found |= {f"{line} {flag}" for flag in flags} | ({line} if verb else set())
    return found


def _parts(text):
    """Yield each paragraph and each row, a dict by column, with the heading that it is under."""
    tokens = MarkdownIt().enable("table").parse(text)
    heading, columns, cells = "", [], []
    for token, following in pairwise(tokens):
        if token.type == "heading_open":
            heading = following.content
        elif token.type == "paragraph_open":
            yield heading, following.content
        elif token.type == "thead_open":
            columns = []
        elif token.type in ("th_open", "td_open"):
            (columns if token.type == "th_open" else cells).append(following.content)
        elif token.type == "tr_close" and cells:
            yield heading, dict(zip(columns, cells))
            cells = []


def _names(text):
    """The name that each piece of code starts with."""
    return re.findall(r"`\**((?:reshard )?[\w.-]+)[^`]*`", text)


def _calls(cell):
    if not cell.startswith("all"):
        return _names(cell)
    return app.commands.keys() - _names(cell)  # "all", or "all but `drop`"


def _of_row(heading, row):
    (kind, subject), *_, (_, meaning) = row.items()
    if not (meaning and _names(subject)):
        return
    name = _names(subject)[0]
    cell = row.get("calls") or row.get("verbs") or row.get("of")
    owners = _calls(cell) if cell else _names(heading) or [heading]
    if kind in ("class", "function", "command"):
        yield name
    elif kind == "argument":
        yield from (f"{owner}({name})" for owner in owners)
    elif kind in ("method", "field", "attribute"):
        yield from (f"{owner}.{name}" for owner in owners)
    elif kind == "option":
        for verb in owners:
            yield f"reshard {verb} {name}" if verb in app.commands else f"reshard {name}"


def _described(text):
    found = set()
    for heading, part in _parts(text):
        if isinstance(part, dict):
            found.update(_of_row(heading, part))
        else:
            found.update(_names(heading))
    return found


def _undescribed(text):
    described = _described(text)
    # "Each option is a keyword argument of the same name, with underscores."
    options = (re.fullmatch(r"reshard (\w+) --(.*)", thing) for thing in described)
    keywords = {f"{match[1]}({match[2].replace('-', '_')})" for match in options if match}
    return _public() - described - keywords


def test_each_public_name_and_argument_is_described():
    assert _undescribed(REFERENCE) == set()


def test_all_that_is_described_exists():
    assert _described(REFERENCE) - _public() == set()


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        (r"\| `strict=False` \|", "`strict=False`:", "load(strict)"),
        (r"(\| `device=` \|).*", r"\1 |", "load(device)"),
        (r"\| `device=` \|", "| `strict=`, `device=` |", "load(device)"),
        (r"(\| `shards=` \|.*?)`load`, ", r"\1", "load(shards)"),
        (r"\| `fallback=.*\n", "", "Checkpointer.resume(fallback)"),
        (r"\| `wait\(\)` .*\n", "", "Checkpointer.wait"),
        (r"\| `left_out` .*\n", "", "convert.left_out"),
        (r"\| `DamageError` .*\n", "", "DamageError"),
        (r"\| `--finite` .*\n", "", "reshard verify --finite"),
        (r"(\| `--as-is` \|.*?), `diff`", r"\1", "reshard diff --as-is"),
        (r"\n## `state_dict\(.*", "", "state_dict"),
    ],
)
def test_a_mention_elsewhere_does_not_make_up_for_a_lost_description(old, new, lost):
    assert lost in _undescribed(re.sub(old, new, REFERENCE)) - _undescribed(REFERENCE)


def test_a_new_argument_needs_a_description_though_another_call_has_it(monkeypatch):
    monkeypatch.setattr(reshard.Checkpointer, "wait", lambda self, progress=None: None)
    assert "Checkpointer.wait(progress)" in _undescribed(REFERENCE)
