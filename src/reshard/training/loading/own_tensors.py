"""Keeping an optimizer's own tensors through a load: a captured graph holds their addresses."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch.optim import Optimizer

from reshard.core import torch_bridge, tree
from reshard.core.equality import same
from reshard.naming.optimizers import settings
from reshard.training.layouts import overlap
from reshard.training.layouts.local import memory_key
from reshard.training.live import usage
from reshard.training.live.layout_notes import order_of


class OwnTensors:
    """One tensor may stand in several places, as a default `lr` does in each group.

    The first place gives it its value. A place that needs another value gets a new tensor.
    """

    def __init__(self) -> None:
        self._settled: set[Hashable] = set()
        #: Those tensors by storage, each with its span.
        self._views: dict[Hashable, list[tuple[int, int, torch.Tensor]]] = {}

    def refilled(self, old: object, new: object, write: bool = True) -> Any:
        """`new`, with each tensor or number moved into the tensor at the same place in `old`.

        Without `write`, only tensors that were refilled before are taken.
        """
        if tree.is_container(new) and tree.is_container(old) and not tree.is_flat(old):
            olds = dict(tree.children(old))
            pairs = [(k, self.refilled(olds.get(k), v, write)) for k, v in tree.children(new)]
            return tree.rebuilt(new, pairs)
        if not _is_writable(old):
            return new
        if write and isinstance(new, int | float):
            new = torch.full_like(old, new)
        if new is not old and not (_is_writable(new) and _are_alike(old, new)):
            return new
        if (key := memory_key(old)) not in self._settled:
            return old if write and self._settle(key, old, new) else new
        return old if new is old or torch.equal(old, new.to(old.device)) else new

    def _settle(self, key: tuple[Hashable, ...], old: torch.Tensor, new: torch.Tensor) -> bool:
        """Copy `new` into `old`, unless that would change a settled view of the same memory."""
        views, (start, stop) = self._views.setdefault(key[0], []), overlap.span(old)
        if new is not old:
            near = [(one, one.clone()) for low, high, one in views if low < stop and start < high]
            old.copy_(new)
            if near and not all(same(one, before) for one, before in near):
                for one, before in near:
                    one.copy_(before)
                return False
        self._settled.add(key)
        views.append((start, stop, old))
        return True

    def update(self, groups: list[dict[str, Any]], new: list[dict[str, Any]]) -> None:
        """Give groups new settings. Those that get none keep their values."""
        for group, changed in zip(groups, new):
            kept = {key: value for key, value in settings(group).items() if key not in changed}
            self.refilled(kept, kept)
        for group, changed in zip(groups, new):
            group.update(self.refilled(group, changed))

    @contextmanager
    def keeping_tables(
        self, optimizers: Iterable[Optimizer], keep_settings: bool
    ) -> Iterator[None]:
        """Around `load_state_dict`, which replaces the `state` and groups that others hold too."""
        before = [
            (one, vars(one).get("state"), vars(one).get("param_groups")) for one in optimizers
        ]
        yield
        for optimizer, state, groups in before:
            if isinstance(state, dict) and type(optimizer.state) is type(state):
                optimizer.state = _replace_items(state, dict(optimizer.state))
            if groups is not None and len(optimizer.param_groups) == len(groups):
                for group, new in zip(groups, optimizer.param_groups):
                    if keep_settings:
                        kept = settings(group).keys() - usage.counted_in_groups(optimizer)
                        new = new | {key: group[key] for key in kept}
                    if group is not new:
                        _replace_items(group, new | self.refilled(settings(group), settings(new)))
                optimizer.param_groups = groups


def _replace_items(table: Any, items: dict) -> Any:
    table.clear()
    table.update(items)
    return table


def _is_writable(value: object) -> TypeGuard[torch.Tensor]:
    if not (isinstance(value, torch.Tensor) and torch_bridge.is_plain(value)):
        return False
    return not value.is_meta and (value.is_contiguous() or not overlap.groups([value]))


def _are_alike(old: torch.Tensor, new: torch.Tensor) -> bool:
    if new.shape != old.shape or new.dtype != old.dtype:
        return False
    return new.stride() == old.stride() or order_of(new) == order_of(old)
