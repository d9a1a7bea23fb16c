"""The reference describes all that is public and nothing else, and `help()` says the same.

Here things are spelt `load`, `load(strict)`, `Checkpointer.save` and `reshard diff --atol`.
"""

import ast
import inspect
import re

import pytest
import reference
from reference import names

import reshard
from reshard.cli.commands import app

API, COMMANDS = ((reference.DOCS / name).read_text() for name in ("api.md", "commands.md"))


def _public():
    found = set()
    for name, thing in reference.public().items():
        found |= {name, *(f"{name}({key})" for key in reference.parameters(thing))}
        if inspect.isclass(thing):
            found |= {f"{name}.{key}" for key in reference.members(thing)}
    return found


def _described(text):
    found = set()
    for name, section in reference.sections(text).items():
        found |= {name} if section.paragraphs else set()
        found |= {f"{name}({key})" for key, meaning in section.arguments.items() if meaning}
        found |= {f"{name}.{key}" for key, meaning in section.attributes.items() if meaning}
    return found


def test_the_api_describes_each_public_name_and_argument_and_nothing_else():
    assert _described(API) == _public()


def test_the_defaults_are_the_code_s():
    things = reference.public()
    for name, section in reference.sections(API).items():
        for key, text in section.defaults.items():
            default = reference.parameters(things[name])[key].default
            assert ast.literal_eval(text) == default, (name, key)


def test_help_shows_the_reference():
    shown = {name: inspect.getdoc(thing) for name, thing in reference.public().items()}
    assert shown == reference.docstrings(API), "Edit docs/api.md, then run `make docstrings`."


def test_the_package_s_help_names_all_that_is_public():
    assert set(reshard.__all__) <= set(re.findall(r"\w+", reshard.__doc__))


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        (r"(\| `device=` \|).*", r"\1 |", "load(device)"),
        (r"`config_from`, `shards`, ", "`config_from`, ", "load(shards)"),
        (r"\| `despite=` .*\n", "", "drop(despite)"),
        (r"\| `fallback=.*\n", "", "Checkpointer.resume(fallback)"),
        (r"\| `wait\(\)` .*\n", "", "Checkpointer.wait"),
        (r"\| `left_out` .*\n", "", "Conversion.left_out"),
        (r"\| `DamageError` .*\n", "", "DamageError"),
        (r"### `state_dict`", "", "state_dict"),
    ],
)
def test_a_mention_elsewhere_does_not_make_up_for_a_lost_description(old, new, lost):
    assert lost in _described(API) - _described(re.sub(old, new, API))


def _commands():
    for verb, command in {"": app, **app.commands}.items():
        line = f"reshard {verb}".strip()
        yield from [line] if verb else []
        yield from (f"{line} {f}" for given in command.params for f in given.opts if f[0] == "-")


def _described_commands():
    for heading, row in reference.parts(COMMANDS):
        if isinstance(row, dict) and "command" in row:
            yield names(row["command"])[0]
        elif isinstance(row, dict) and "option" in row and row["meaning"]:
            cell = row.get("commands", f"`{heading}`")  # or "all", or "all but `drop`"
            for verb in app.commands.keys() - names(cell) if cell[:3] == "all" else names(cell):
                line = f"reshard {verb}" if verb in app.commands else "reshard"
                yield f"{line} {names(row['option'])[0]}"


def test_each_command_and_option_is_described_and_nothing_else():
    assert set(_described_commands()) == set(_commands())
