"""One list of parameter groups out of several, as pipeline stages each have some of the names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from reshard.core.equality import same
from reshard.core.errors import MismatchError, listing
from reshard.naming.optimizers import MEMBER_KEYS, settings

Settings = dict[str, Any]


def joined(
    groups: Iterable[tuple[int, Settings]], where: str, remedy: str, first: bool = False
) -> list[Settings]:
    """Groups by name, each with its position in its own optimizer, as one optimizer's.

    Those with the same position and settings become one. A parameter that has other settings
    elsewhere is refused with `remedy`, unless the `first` are to count.
    """
    merged: list[tuple[int, Settings]] = []
    homes: dict[Any, int] = {}
    for position, group in groups:
        own, names = settings(group), group.get("params", ())
        alike = [at for at, (_, other) in enumerate(merged) if same(settings(other), own)]
        if not first and (torn := [n for n in names if n in homes and homes[n] not in alike]):
            raise MismatchError(
                f"the ranks have different group settings for {listing(torn)}.", remedy, where
            )
        fresh = [name for name in names if name not in homes]
        home = next((at for at in alike if merged[at][0] == position), len(merged))
        if home == len(merged):
            if not fresh and any(taken == position for taken, _ in merged):
                continue
            merged.append((position, own | {key: [] for key in MEMBER_KEYS if key in group}))
        homes |= dict.fromkeys(fresh, home)
        for key in merged[home][1].keys() & MEMBER_KEYS:
            merged[home][1][key] += fresh
    return [group for _, group in sorted(merged, key=lambda pair: pair[0])]
