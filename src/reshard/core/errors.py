"""The errors that reshard raises, and helpers that put text from a file into them safely."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from reshard.core import secrecy

Text = str | list[str]

# Enough to see the pattern in a list of names; past it the count says more than the names would.
_LISTED_NAMES = 64
#: The remedy where the weights can be read and the optimizer cannot.
MODEL_ALONE = "Load the model alone (--only model)."


class ReshardError(Exception):
    """The base class of reshard's errors. In a collective call, every rank raises the same one.

    Attributes:
        where: The path or name that it concerns, or `""`.
        cause: What is wrong.
        remedy: What to do about it.
        more: The lines after the remedy: the call's other faults, or the ranks that saw this one.
        target_modified: True if a load had begun to write into its target, which is then partly
            overwritten.
    """

    where: str
    cause: str
    remedy: str
    target_modified: bool = False
    more: tuple[str, ...] = ()

    def __init__(self, cause: Text = "", remedy: Text = "", where: object = "") -> None:
        # Each may quote a file's keys and paths, so control characters and line breaks are escaped,
        # and a URL loses its secrets. A text of several lines is given as a list of them.
        self.cause, self.remedy = _shown(cause), _shown(remedy)
        self.where = printable(secrecy.shown(where))
        self.args = (str(self),)

    @property
    def summary(self) -> str:
        """`where` and `cause` in one text."""
        return f"{self.where}: {self.cause}" if self.where else self.cause

    def __str__(self) -> str:
        lines = [self.summary, self.remedy, *self.more]
        if self.target_modified:
            lines.append("The load had begun, so the target is now partly overwritten.")
        return "\n".join(filter(None, lines))


class StorageError(ReshardError):
    """The path does not exist, or the file system or object store failed."""


class DamageError(ReshardError):
    """A checkpoint's files are missing, cut short or inconsistent, or fail a checksum."""


class MismatchError(ReshardError):
    """The checkpoint and the target do not fit, or they fit in more than one way."""


class UnsupportedError(ReshardError):
    """reshard cannot handle this format, layout, value or argument exactly."""


def extended(error: ReshardError, *more: object) -> ReshardError:
    """A copy that any rank can raise, with further lines or errors after its remedy."""
    copy = next(cls for cls in type(error).__mro__ if cls.__module__ == __name__)()
    vars(copy).update(vars(error), more=(*error.more, *map(str, more)))
    copy.args = (str(copy),)
    return copy


def _shown(text: Text) -> str:
    return secrecy.redacted("\n".join(map(printable, [text] if isinstance(text, str) else text)))


def printable(text: object) -> str:
    """`text` with control characters escaped, so that a terminal shows it and does not obey it."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listing(names: Iterable[object], most: int = _LISTED_NAMES) -> str:
    """Names separated by commas, cut off with a count when there are very many."""
    shown = [printable(name) for name in names]
    rest = len(shown) - most
    return ", ".join(shown[:most]) + (f" and {rest} more" if rest > 0 else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def damaged(where: object, cause: str) -> DamageError:
    return DamageError(
        f"{cause}.",
        "The checkpoint is damaged or incomplete. Copy it again, or use an earlier one.",
        where,
    )


def not_separable(where: object, paths: Iterable[Iterable[str]]) -> UnsupportedError:
    return UnsupportedError(
        f"{listing(map('.'.join, paths))} is stored inside another value or file, and cannot be "
        "taken out in place.",
        "Drop what holds it, or write a copy without it: reshard convert SRC DST --drop NAME.",
        where,
    )


@contextmanager
def parsing(where: object, what: str) -> Iterator[None]:
    """Report whatever goes wrong while interpreting a file's content as damage to that file.

    A parser can then index and unpack what it has read as if the file were well-formed.
    """
    try:
        yield
    except ReshardError:
        raise
    except Exception as error:
        detail = printable(f"{type(error).__name__}: {error}"[:200])
        raise damaged(where, f"not a valid {what} ({detail})") from error
