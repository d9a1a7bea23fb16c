"""Reads the reference in docs/, and writes the docstrings of the public names from it.

docs/api.md is the one place to edit. `make docstrings` then runs this file. A docstring has the
paragraphs that open its section, and the rows of its arguments and attributes.
"""

import ast
import inspect
import re
import textwrap
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

import reshard
from reshard.offline.checkpoint import Checkpoint
from reshard.offline.convert import Conversion
from reshard.offline.cp import Copied
from reshard.offline.diff import Comparison, Difference
from reshard.offline.steps import SavedStep
from reshard.offline.verify import Verification
from reshard.training.prefetching import Stream

DOCS = Path(__file__).resolve().parents[2] / "docs"
# What calls return, though `reshard` has no name for it.
RESULTS = Checkpoint, Comparison, Conversion, Copied, Difference, SavedStep, Stream, Verification
# Programs get these from reshard, and never construct one.
RETURNED = (*RESULTS, reshard.ReshardError, reshard.LazyTensor, reshard.LoadReport, reshard.Opaque)
WIDTH = 100


@dataclass
class Section:
    """What the reference says of one name. Rows are keyed by their name alone."""

    paragraphs: list[str] = field(default_factory=list)
    arguments: dict[str, str] = field(default_factory=dict)
    attributes: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)


def parts(text):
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


def names(text):
    """The name that each piece of code starts with."""
    return re.findall(r"`\**((?:reshard )?[\w.-]+)[^`]*`", text)


def sections(text):
    """The sections of api.md whose heading is a name, with the shared arguments filled in."""
    found, sharing, past_opening = {}, {}, set()
    for heading, part in parts(text):
        name = (names(heading) or [heading])[0]
        section = found.setdefault(name, Section())
        if isinstance(part, dict):
            past_opening.add(name)
            _add_row(found, section, part)
        elif listed := re.search(r"\(#shared-arguments\)([^.]*)", part):
            past_opening.add(name)
            sharing[name] = names(listed[1])
        elif name not in past_opening:
            section.paragraphs.append(_unlinked(part))
    shared = found["Shared arguments"]
    for name, keys in sharing.items():
        found[name].arguments |= {key: shared.arguments.get(key, "") for key in keys}
        found[name].defaults |= {key: v for key, v in shared.defaults.items() if key in keys}
    titled = {name for heading, _ in parts(text) for name in names(heading)}
    return {name: found[name] for name in found if name in titled or name in reshard.__all__}


def _add_row(found, section, row):
    (kind, subject), *_, (_, meaning) = row.items()
    if kind == "class":
        found[names(subject)[0]] = Section([_unlinked(meaning)])
    elif kind in ("field", "attribute"):
        section.attributes[names(subject)[0]] = _unlinked(meaning)
    elif kind == "argument":
        section.arguments[names(subject)[0]] = _unlinked(meaning)
        section.defaults.update(re.findall(r"`(\w+)=([^`]+)`", subject))


def _unlinked(text):
    return " ".join(re.sub(r"\[([^][]*)\]\([^)]*\)", r"\1", text).split())


def members(cls):
    """What a class adds to its bases. The methods of a plugin are its framework's to describe."""
    inherited = {key for base in cls.__bases__ for key in dir(base)}
    own = {*vars(cls), *inspect.get_annotations(cls)} - inherited
    return {key for key in own if key[0] != "_"}


def public():
    """Each function and class, and each method or property, by its name in the reference."""
    found = {name: getattr(reshard, name) for name in reshard.__all__}
    found |= {cls.__name__: cls for cls in RESULTS}
    for name, cls in list(found.items()):
        for key in members(cls) if inspect.isclass(cls) else ():
            member = vars(cls).get(key)
            function = getattr(member, "fget", None) or getattr(member, "func", member)
            if inspect.isfunction(function):
                found[f"{name}.{key}"] = function
    return found


def parameters(thing):
    if inspect.isclass(thing) and issubclass(thing, RETURNED):
        return {}
    given = inspect.signature(thing).parameters
    return {key: value for key, value in given.items() if key != "self" and key[0] != "_"}


def docstrings(text):
    """The docstring that each public thing should have, without its indentation."""
    described, things, found = sections(text), public(), {}
    for name, thing in things.items():
        owner, _, key = name.rpartition(".")
        section = described.get(name) or Section([described[owner].attributes[key]])
        width = WIDTH - (8 if owner else 4)
        arguments = {
            str(given).partition(given.name)[0] + key: section.arguments[key]
            for key, given in parameters(thing).items()
        }
        attributes = {k: v for k, v in section.attributes.items() if f"{name}.{k}" not in things}
        summary, *rest = section.paragraphs
        blocks = [_filled(summary, width - len('""""""')), *(_filled(one, width) for one in rest)]
        blocks += _listed("Args", arguments, width) + _listed("Attributes", attributes, width)
        found[name] = "\n\n".join(blocks)
    return found


def _filled(text, width, first="", later=""):
    indents = {"initial_indent": first, "subsequent_indent": later}
    return textwrap.fill(text, width, break_on_hyphens=False, break_long_words=False, **indents)


def _listed(title, rows, width):
    lines = [_filled(f"{key}: {text}", width, " " * 4, " " * 8) for key, text in rows.items()]
    return ["\n".join([f"{title}:", *lines])] if rows else []


def _write(thing, docstring):
    file = Path(inspect.getsourcefile(thing))
    source = file.read_text()
    node = ast.parse(source)
    for name in thing.__qualname__.split("."):
        node = next(child for child in node.body if getattr(child, "name", None) == name)
    first, lines = node.body[0], source.splitlines(keepends=True)
    start = stop = first.lineno - 1
    if ast.get_docstring(node) is not None:
        stop = first.end_lineno
    quoted = f'"""{docstring}\n"""\n' if "\n" in docstring else f'"""{docstring}"""\n'
    lines[start:stop] = [textwrap.indent(quoted, " " * first.col_offset)]
    file.write_text("".join(lines))


if __name__ == "__main__":
    things = public()
    for name, docstring in docstrings((DOCS / "api.md").read_text()).items():
        _write(inspect.unwrap(things[name]), docstring)
