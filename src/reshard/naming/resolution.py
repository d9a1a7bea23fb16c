"""Whose tensor is which in a checkpoint by itself, as `open`, `convert` and `diff` see it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, listing
from reshard.core.index import Index, Outline
from reshard.naming import names, optimizer_ids, optimizers, stored_models
from reshard.naming.choices import Choices
from reshard.naming.optimizers import StoredOptimizer


@dataclass(frozen=True)
class Resolution:
    """Each part is worked out when it is first asked for, so that only what needs it can fail."""

    index: Index
    outline: Outline | None
    choices: Choices

    @cached_property
    def root(self) -> dict:
        """The tree as a dict, with those deferred values read that can be."""
        return stored_models.opened(tree.as_dict(self.index.tree))

    @cached_property
    def model(self) -> stored_models.StoredModel:
        at, index = self.choices.at.get("model"), self.index
        return stored_models.find_model(self.root, at, index.where, index.refine is not None)

    @cached_property
    def weights(self) -> dict[str, Any]:
        """The model by plain name, as stored: with its `_extra_state`, and what is unreadable."""
        members = self.model.members
        plain = names.plain_names(members, self.index.where)
        return {plain[name]: value for name, (_, value) in members.items()}

    @cached_property
    def optimizer_paths(self) -> list[tree.Path]:
        at = self.choices.at.get("optimizer")
        return stored_models.find_optimizers(self.root, at, self.index.where)

    @property
    def optimizer_path(self) -> tree.Path | None:
        labels = [f'"{tree.dotted(path)}"' for path in self.optimizer_paths]
        if len(labels) > 1:
            raise MismatchError(
                f"there are several optimizers: {listing(labels)}.",
                f'Choose one with at={{"optimizer": {labels[0]}}} (--at optimizer=PATH on the '
                "command line).",
                self.index.where,
            )
        return next(iter(self.optimizer_paths), None)

    def stored_optimizer(self, path: tree.Path) -> StoredOptimizer:
        where = f"{self.index.where}: {tree.dotted(path)}" if path else self.index.where
        return optimizers.read(tree.get(self.root, path), where)

    def optimizer(self, path: tree.Path) -> StoredOptimizer:
        """Keyed by plain names where those are proved, and else by the stored ids."""
        prefix = self.model.prefix if "model" in self.choices.at else ""
        weights = self.weights if self.outline else ()
        return optimizer_ids.with_names(self.stored_optimizer(path), self.outline, weights, prefix)
