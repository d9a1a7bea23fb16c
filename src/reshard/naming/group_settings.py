"""Which stored group's settings each live group gets, and ids for a state that has names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reshard.core import tree
from reshard.core.equality import same
from reshard.core.errors import MismatchError, listing
from reshard.naming import optimizers
from reshard.naming.optimizer_ids import Named
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.targets import WantedOptimizer

#: How a step is computed, which is a matter of the machine and not of the run.
TARGET_SETTINGS = ("fused", "foreach", "capturable")
# What a scheduler keeps for each group, and the group's own copy of it.
_RATES = {"base_lrs": "initial_lr", "_last_lr": "lr"}


def for_schedulers(
    named: Named, groups: Sequence[Sequence[str]], states: Sequence[tree.Node]
) -> Named:
    """`named` without the groups of other optimizers, which a list is merged with on saving.

    That holds only if the stored `states` of this one's schedulers show just the groups left.
    """
    mine = {one for group in groups for one in group}
    kept = [group for group in named.stored.groups if mine.intersection(group.get("params", ()))]
    for state in states:
        shown = [key for key in _RATES if isinstance(state, dict) and key in state]
        if not shown or not all(
            same(tree.fetched(state[key]), [group.get(_RATES[key]) for group in kept])
            for key in shown
        ):
            return named
    return replace(named, stored=replace(named.stored, groups=kept))


def lost_stages(stored: StoredOptimizer) -> MismatchError:
    return MismatchError(
        "the checkpoint has the group settings of only one pipeline stage, as stock DCP keeps "
        "them, and the stages here are not known to share their settings.",
        'Pass hyperparameters="keep" to reshard.load, to load the moments and keep the '
        "optimizer's own settings.",
        stored.where,
    )


def group_sources(
    stored: StoredOptimizer, groups: Sequence[Sequence[str]]
) -> list[list[int]] | None:
    """For each live group, the stored groups that its parameters were in. None if not known."""
    if not all("params" in group for group in stored.groups):
        return [[0] for _ in groups] if len(stored.groups) == 1 else None
    home = {key: number for number, group in enumerate(stored.groups) for key in group["params"]}
    is_aligned = stored.grouped and len(groups) == len(stored.groups)
    lost = [
        number
        for number, members in enumerate(groups)
        if home.keys().isdisjoint(members) and any(stored.state.get(one) for one in members)
    ]
    if lost and not is_aligned:
        return None
    sources = []
    for number, members in enumerate(groups):
        found = sorted({home[one] for one in members if one in home})
        if number in lost:
            found = [number]
        elif not found and is_aligned and not (members and stored.groups[number]["params"]):
            found = [number]  # an empty group has nothing but its position
        sources.append(found)
    return sources


def require_same_decay(
    stored: StoredOptimizer, sources: Sequence[Sequence[int]], own: Sequence[Mapping[str, Any]]
) -> None:
    """A target that exempts some parameters from weight decay has a say against an assumed rule."""
    decays = [bool(group.get("weight_decay")) for group in own]
    for number, found in enumerate(sources) if stored.is_assumed and len(set(decays)) > 1 else ():
        if any(bool(stored.groups[at].get("weight_decay")) != decays[number] for at in found):
            raise MismatchError(
                f"group {number} of the optimizer has {'' if decays[number] else 'no '}weight "
                "decay, unlike some of its parameters by the usual rule of the framework that "
                "saved them. The checkpoint does not say which is right.",
                'Pass hyperparameters="keep" to reshard.load, to load the moments and keep the '
                "optimizer's own settings. Or exempt just the vectors and biases.",
                stored.where,
            )


def ungrouped(stored: StoredOptimizer) -> MismatchError:
    return MismatchError(
        "the checkpoint does not say which group each parameter was in.",
        'Pass hyperparameters="keep" to reshard.load, to load the moments and keep the '
        "optimizer's own settings.",
        stored.where,
    )


def settings_of(stored: StoredOptimizer, sources: Sequence[int], number: int) -> Mapping[str, Any]:
    """The one set of values that live group `number` gets."""
    found = [optimizers.settings(stored.groups[source]) for source in sources]
    found = [{k: v for k, v in one.items() if k not in TARGET_SETTINGS} for one in found]
    torn = [
        key
        for key in dict.fromkeys(key for one in found for key in one)
        if not all(key in one and same(one[key], found[0].get(key)) for one in found)
    ]
    if torn:
        raise MismatchError(
            f"group {number} of the optimizer holds parameters from the saved groups "
            f"{listing(sources)}, which differ in {listing(torn)}.",
            'Group the parameters as they were saved, or pass hyperparameters="keep" to load the '
            "moments and keep the optimizer's own settings.",
            stored.where,
        )
    return found[0] if found else {}


def with_ids(
    stored: StoredOptimizer, live: WantedOptimizer, own: Sequence[Mapping[str, Any]] | None
) -> StoredOptimizer:
    """Keyed as `load_state_dict` wants it: by position in the live groups.

    `own` has the settings of the live groups, as far as they are known. Without an optimizer it is
    None, and the one group has just the parameters that the stored one has.
    """
    known = set(stored.members)
    groups = [[name for name in group if own or name in known] for group in live.groups or ()]
    sources = group_sources(stored, groups)
    absent = [name for group in groups for name in group if name not in known | live.frozen]
    if sources is None or (absent and "params" in stored.groups[0]):
        cause = (
            f"the stored optimizer has nothing for {listing(absent)}"
            if absent
            else "its groups do not list their parameters"
        )
        raise MismatchError(
            f"{cause}.",
            "Pass the optimizer that it was saved from, or use reshard.load with strict=False or "
            'hyperparameters="keep".',
            stored.where,
        )
    require_same_decay(stored, sources, own or ())
    regrouped = []
    for number, (members, found) in enumerate(zip(groups, sources)):
        base = optimizers.settings((own and own[number]) or stored.groups[found[0] if found else 0])
        regrouped.append({**base, **settings_of(stored, found, number), "params": members})
    ids = {name: number for number, name in enumerate(n for group in groups for n in group)}
    return replace(stored, groups=regrouped).rekeyed(ids)
