"""From the text of options to the arguments of the Python verbs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from reshard.core.errors import UnsupportedError

if TYPE_CHECKING:
    from reshard.core.index import Outline


def _bad(flag: str, text: str, remedy: str) -> UnsupportedError:
    return UnsupportedError(f"{flag} cannot be {text!r}.", remedy)


def parsed(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, as the Python verbs take them."""
    parsers: dict[str, Callable[[Any], object]] = {
        "step": _step,
        "at": _at,
        "rename": _rename,
        "split_dims": lambda texts: dict(map(_split_dim, texts)),
        "optimizer_names": _optimizer_names,
        "model": _outline,
    }
    found = {key: list(v) if isinstance(v, tuple) else v for key, v in given.items()}
    found = {key: value for key, value in found.items() if value not in (None, [])}
    return found | {key: parse(found[key]) for key, parse in parsers.items() if key in found}


def _split_dim(text: str) -> tuple[str, int | None]:
    if not (match := re.fullmatch(r"(.+)=(-?[0-9]{1,2}|[Nn]one)", text)):
        raise _bad("--split-dim", text, "Write NAME=DIM, as in '*.wq.weight=0', or NAME=none.")
    return match[1], None if match[2].isalpha() else int(match[2])


def _outline(factory: str) -> Outline | None:
    module, _, name = factory.rpartition(":")
    if not (module and name):
        raise _bad("--model", factory, "Write package.module:function, as in train:build_model.")
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        with redirect_stdout(sys.stderr):
            built = resolve_name(factory)()
        if built is None:
            raise TypeError("it returned None")
    except (Exception, SystemExit) as error:
        raise UnsupportedError(
            f"--model {factory} failed: {type(error).__name__}: {error}",
            "It must be importable from this folder, take no arguments, and return a model or "
            "(model, optimizer).",
        ) from error
    from reshard.verbs import outline

    return outline(built)


def _optimizer_names(text: str) -> str | list[str]:
    if text == "position":
        return text
    try:
        return Path(text).read_text("utf-8-sig").split()
    except (OSError, ValueError) as error:
        remedy = f"Write position, or name a file with one parameter's name a line ({error})."
        raise _bad("--optimizer-names", text, remedy) from None


def is_source(text: str) -> bool:
    """Whether it exists here, or is spelt like a URL, a path or a checkpoint's file."""
    from reshard.formats.commit_order import is_data

    return os.path.lexists(text) or "/" in text or is_data(text)


def _step(text: str) -> int | str:
    if text == "best":
        return text
    if not text.isdecimal():
        raise _bad("--step", text, "Write a step's number, or best. Leave it out for the newest.")
    return int(text)


def _at(texts: list[str]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for text in texts:
        part, _, path = text.partition("=")
        if "=" not in text or part not in ("model", "optimizer"):
            part, path = "model", text
        if chosen.setdefault(part, path) != path:
            raise _bad("--at", text, f"The {part} has been chosen already. Choose one.")
    return chosen


def _rename(texts: list[str]) -> dict[str | re.Pattern[str], str]:
    rules: dict[str | re.Pattern[str], str] = {}
    for text in texts:
        old, equals, new = text.rpartition("=")
        if not equals:
            raise _bad("--rename", text, "Write OLD=NEW, or re:PATTERN=REPLACEMENT.")
        if not old.startswith("re:"):
            rules[old] = new
            continue
        try:
            pattern = re.compile(old.removeprefix("re:"))
            pattern.sub(new, "")
        except (re.error, IndexError) as error:
            raise _bad("--rename", text, f"Correct the regular expression: {error}.") from None
        rules[pattern] = new
    return rules
