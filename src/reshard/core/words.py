"""The words and the numbers in a key or a file's name."""

from __future__ import annotations

import re

#: One word, in snake case or camel case.
WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
# As long as a file's name can be. `int` refuses a much longer one.
_NUMBER = re.compile(r"([0-9]{1,255})")


def words(name: object) -> list[str]:
    """`globalStep` and `global_step` both give "global" and "step"."""
    return [word.lower() for word in re.findall(WORD, str(name))]


def natural(name: str) -> list[str | int]:
    """A sort key under which `step-9` comes before `step-10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(_NUMBER.split(name))]
