"""The results of the verbs, as lines of text."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from reshard.core import sizes
from reshard.core.errors import count, listing, printable

if TYPE_CHECKING:
    from reshard.offline.convert import Conversion
    from reshard.offline.diff import Comparison
    from reshard.offline.verify import Verification

# One long name does not push every other row's columns out to this side of it.
_WIDEST_COLUMN = 64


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


def comparison(found: Comparison) -> Iterator[str]:
    both = f"{found.compared:,} tensors and values"
    if found.equal:
        yield f"No differences in {both}."
        return
    rows = [
        (one.name, "" if one.largest is None else f"{one.largest:.3g}", one.detail)
        for one in found.differences
    ]
    yield from table([("name", "largest", ""), *rows], right={1})
    yield f"{count(len(rows), 'difference')}; both have {both}."
    if not any(f"{one.name}.".startswith("model.") for one in found.differences):
        yield "None is under model; --only model compares the weights alone."


def verification(found: Verification, source: str) -> Iterator[str]:
    yield from remarks("Problem", found.problems)
    yield from remarks("Note", found.notes)
    if not found.ok:
        yield f"{source}: {count(len(found.problems), 'problem')}."
    elif found.checked_bytes:
        yield f"{source}: fine. {sizes.shown(found.checked_bytes)} match their checksums."
    else:
        yield f"{source}: complete."
