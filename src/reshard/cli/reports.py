"""The results of the verbs, as lines of text."""

from __future__ import annotations

import time
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from reshard.core import sizes
from reshard.core.errors import count, listing, printable

if TYPE_CHECKING:
    from reshard.offline.convert import Conversion
    from reshard.offline.cp import Copied
    from reshard.offline.diff import Comparison, Difference
    from reshard.offline.verify import Verification

# One long name does not push every other row's columns out to this side of it.
_WIDEST_COLUMN = 64
_FIGURES = 3


def table(rows: Iterable[Sequence[str]], right: Container[int] = ()) -> Iterator[str]:
    """Aligned columns. Those whose numbers are in `right` end together."""
    shown = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*shown)]
    for row in shown:
        cells = enumerate(zip(row, widths))
        yield "  ".join(
            c.rjust(width) if at in right else c.ljust(width) for at, (c, width) in cells
        )


def remarks(label: str, texts: Sequence[str], most: int | None = None) -> Iterator[str]:
    for text in texts[:most]:
        first, *more = text.split("\n")
        yield f"{label}: {first}"
        yield from (f"  {line}" for line in more)
    if most is not None and len(texts) > most:
        yield f"... and {len(texts) - most:,} more, which --json lists."


def figure(number: float | str | None) -> str:
    return f"{number:.4g}" if isinstance(number, float) else "" if number is None else str(number)


def figures(numbers: Sequence[float | str]) -> str:
    return ", ".join(map(figure, numbers[:_FIGURES])) + ", ..." * (len(numbers) > _FIGURES)


def moment(seconds: float | None) -> str:
    """In local time. A file may claim any number."""
    with suppress(OverflowError, ValueError, OSError):
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds)) if seconds else ""
    return ""


def conversion(done: Conversion, dest: str) -> Iterator[str]:
    yield f"{dest}: wrote {sizes.shown(done.nbytes)} as {done.format}."
    if done.left_out:
        yield f"Left out, because this output holds only the model: {listing(done.left_out)}."
    if done.replaced:
        outermost = (
            (path, name)
            for path, name in done.replaced.items()
            if not any(path[:at] in done.replaced for at, c in enumerate(path) if c == ".")
        )
        objects = listing(f"{path} ({name})" for path, name in outermost)
        yield f"Written as plain data, so that weights_only=True accepts them: {objects}."
    yield from remarks("Note", done.notes)


def copy(done: Copied, dest: str) -> Iterator[str]:
    kept = f", and {sizes.shown(done.kept_bytes)} were there already" if done.kept_bytes else ""
    copied = f"{sizes.shown(done.copied_bytes)} copied and checked"
    yield f"{dest}: {count(done.files, 'file')}, {copied}{kept}."
    if done.left_out:
        yield f"Left out, as unfinished, rolled back or pruned: {listing(done.left_out)}."


def comparison(found: Comparison) -> Iterator[str]:
    compared = (
        f"{found.compared:,} tensors and values" if found.compared != 1 else "1 tensor or value"
    )
    if found.equal:
        yield f"No differences in {compared}."
        return
    columns = {
        "name": [one.name for one in found.differences],
        "relative diff": [_gap(one.relative, one) for one in found.differences],
        "max abs diff": [_gap(one.largest, one) for one in found.differences],
        "what differs": [one.detail for one in found.differences],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    yield from table([list(columns), *zip(*columns.values())], right=range(1, len(columns) - 1))
    total = count(len(found.differences) + found.omitted, "difference")
    shown = f" The table has the top {len(found.differences):,}." if found.omitted else ""
    yield ""
    yield f"Compared {compared}, and found {total}.{shown}"
    if not any(f"{one.name}.".startswith("model.") for one in found.differences):
        yield "No row is under model. To compare the weights alone, pass --only model."


def _gap(size: float | None, of: Difference) -> str:
    return "" if size is None else "NaN" if of.nan else f"{size:.3g}"


def verification(found: Verification, source: str) -> Iterator[str]:
    yield from remarks("Problem", found.problems)
    yield from remarks("Note", found.notes)
    if not found.ok:
        yield f"{source}: {count(len(found.problems), 'problem')}."
    elif found.checked_bytes:
        yield f"{source}: fine. {sizes.shown(found.checked_bytes)} match their checksums."
    else:
        yield f"{source}: complete."
