"""`Target`: the names that a program wants, over all its ranks, described without torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from reshard.core.boxes import Shape
from reshard.core.index import Outline, Weight
from reshard.core.tree import Path

MODEL, OPTIMIZER = "model", "optimizer"


class SentAlike(frozenset):
    """Pickles to the same bytes in every process, so that equal ranks' messages travel as one."""

    def __reduce__(self) -> tuple[type[frozenset], tuple[list]]:
        return frozenset, (sorted(self),)


@dataclass(frozen=True)
class WantedModel:
    #: Its names, in its own order. Tied ones have the same value.
    ties: Mapping[str, Hashable]
    #: The modules whose load hooks may know their tensors by other names.
    hooked: frozenset[str] = frozenset()
    #: The length of the list, if it is one.
    parts: int = 1

    def __or__(self, other: WantedModel) -> WantedModel:
        ties = {**other.ties, **self.ties}
        return WantedModel(ties, self.hooked | other.hooked, max(self.parts, other.parts))


@dataclass(frozen=True)
class WantedOptimizer:
    #: The names in each group. None if ranks or pipeline chunks each have their own.
    groups: tuple[tuple[str, ...], ...] | None
    shapes: Mapping[str, Shape | None]  # None for a lazy module's
    frozen: frozenset[str] = frozenset()
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: For each entry that holds some of its parameters: what that entry calls each of them.
    homes: Mapping[Path, Mapping[str, str]] = field(default_factory=dict)
    #: For each position of a group: the settings that the stages have there, as text.
    settings: frozenset[tuple[int, str]] = frozenset()
    #: False for a state dict that is keyed by id. Its names are then made up.
    has_names: bool = True
    #: The model that names its parameters, where that is no entry.
    model: WantedModel | None = None

    def __or__(self, other: WantedOptimizer) -> WantedOptimizer:
        return WantedOptimizer(
            self.groups if self.groups == other.groups else None,
            {**self.shapes, **other.shapes},
            self.frozen | other.frozen,
            {**self.aliases, **other.aliases},
            {
                path: {**self.homes.get(path, {}), **other.homes.get(path, {})}
                for path in (*self.homes, *other.homes)
            },
            self.settings | other.settings,
            model=self.model,
        )

    @property
    def stages_agree(self) -> bool:
        return len(self.settings) == len(dict(self.settings))


#: For each name in an adapter's file: the live name, unless peft converts it, and the shape.
Spelling = Mapping[str, tuple[str | None, Shape]]


@dataclass(frozen=True)
class WantedAdapter:
    name: str
    host: str  # the module that peft knows as the model
    spelling: Callable[[], Spelling]


@dataclass(frozen=True)
class Target:
    #: This rank's entries. The next two also have those of other ranks.
    paths: Sequence[Path]
    models: Mapping[Path, WantedModel]
    optimizers: Mapping[Path, WantedOptimizer]
    #: Each of the optimizers in this rank's lists of them.
    lists: Mapping[Path, Sequence[WantedOptimizer]] = field(default_factory=dict)
    #: The PEFT adapters in this rank's models.
    adapters: Mapping[Path, Sequence[WantedAdapter]] = field(default_factory=dict)
    #: Describes the tensors of one of this rank's models.
    parameters: Callable[[Path], Sequence[Weight]] | None = None

    def __or__(self, other: Target) -> Target:
        """With the names of another rank, since a pipeline stage sees only its own."""
        return replace(
            self,
            models=_union(self.models, other.models),
            optimizers=_union(self.optimizers, other.optimizers),
            adapters={**other.adapters, **self.adapters},
        )


def _union(first: Mapping, second: Mapping) -> dict:
    return {**first, **{k: first[k] | v if k in first else v for k, v in second.items()}}


def of_outline(outline: Outline) -> Target:
    """A `model=`. Without its optimizer, that has the one group of `model.parameters()`."""
    parameters = [weight for weight in outline.weights if weight.is_parameter]
    own = {weight.name: weight for weight in parameters if not weight.tied_to}
    groups = (tuple(own),) if outline.groups is None else outline.groups
    shapes = {name: own[name].shape for group in groups for name in group}
    optimizer = WantedOptimizer(
        groups,
        shapes,
        frozenset(name for name in shapes if not own[name].trainable),
        {weight.name: weight.tied_to for weight in parameters if weight.tied_to in shapes},
        {(MODEL,): {name: name for name in shapes}},
    )
    model = WantedModel({weight.name: weight.tied_to or weight.name for weight in outline.weights})
    return Target([(MODEL,), (OPTIMIZER,)], {(MODEL,): model}, {(OPTIMIZER,): optimizer})
