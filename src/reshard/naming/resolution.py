"""`Resolution`: whose tensor is which in a checkpoint. Every verb asks this, and nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, ReshardError, count, listing
from reshard.core.index import Index, Outline, Weight
from reshard.naming import (
    averages,
    evidence,
    group_settings,
    lookup,
    names,
    optimizer_ids,
    optimizers,
    placement,
    positions,
    stored_models,
    targets,
)
from reshard.naming.averages import Average
from reshard.naming.choices import Choices, is_position
from reshard.naming.lookup import Found
from reshard.naming.matching import Search
from reshard.naming.optimizer_ids import Named
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.owners import Twins, is_just_the_model
from reshard.naming.placing import Placement, paths_for
from reshard.naming.positions import Home, Keys
from reshard.naming.targets import MODEL, OPTIMIZER, Target, WantedOptimizer

FACTORY = (
    "Pass model=(model, optimizer), built as they were when saving "
    "(--model pkg.mod:factory on the command line)."
)


@dataclass(frozen=True)
class Resolution:
    """Each part is worked out when it is first asked for, so that only what needs it can fail."""

    index: Index
    #: The `model=` that was given: the model, and perhaps its optimizer, as they were when saving.
    outline: Outline | None
    choices: Choices

    def onto(self, target: Target, choices: Choices) -> Placement:
        """Where each entry of a target lies. Earlier choices hold unless they are overruled."""
        present = {MODEL: target.models, OPTIMIZER: target.optimizers}
        at = {kind: label for kind, label in self.choices.at.items() if present[kind]}
        given = self.choices if choices.optimizer_names is None else choices
        choices = replace(choices, at=at | dict(choices.at), optimizer_names=given.optimizer_names)
        index, averaged = self.index, {}
        for path, label in paths_for(choices.at, target).items():
            if path in target.models and (average := self._average_at(label)):
                live = target.parameters(path) if target.parameters else ()
                model = self.outline.weights if self.outline else live
                index = replace(index, tree=self._with_names(index.tree, average, model, choices))
                averaged[tree.dotted(path)] = tree.dotted(average.path)
        choices = replace(choices, at={**choices.at, **averaged})
        return placement.place(index, target, choices, self._as_saved)

    @cached_property
    def root(self) -> dict:
        """The tree as a dict, with those deferred values read that can be."""
        if not self._chosen_average:
            return self._stored
        model = self.outline.weights if self.outline else ()
        return self._with_names(self._stored, self._chosen_average, model, self.choices)

    @cached_property
    def _stored(self) -> dict:
        return stored_models.opened(tree.as_dict(self.index.tree))

    @cached_property
    def model(self) -> stored_models.StoredModel:
        at, index, average = self.choices.at.get(MODEL), self.index, self._chosen_average
        at = tree.dotted(average.path) if average else at
        return stored_models.find_model(self.root, at, index.where, index.refine is not None)

    @cached_property
    def _chosen_average(self) -> Average | None:
        return self._average_at(self.choices.at[MODEL]) if MODEL in self.choices.at else None

    def _average_at(self, label: str) -> Average | None:
        """The list at a path that has no other weights, or the one that is called an average."""
        found = lookup.by_dotted(self.index.tree, label)
        if not found or found.prefix or stored_models.networks(found.node):
            return None
        lists = averages.find(found.node, self.index.where, found.path)
        own = (one for one in lists if one.path in (found.path, (*found.path, averages.KEYS[0])))
        average = next(own, None)
        return average if average and (average.is_declared or self._averaged(average)) else None

    def _averaged(self, average: Average) -> dict[str, Any]:
        """The stored weights that a list is the average of, if there are any."""
        found = {
            m.label: self.weights_of(m, self._stored) for m in stored_models.networks(self._stored)
        }
        shares = {k: average.share_of(averages.shapes_of(v).values()) for k, v in found.items()}
        rivals = [label for label, share in shares.items() if share == max(shares.values()) > 0]
        rivals = list(filter(is_just_the_model, rivals)) or rivals
        is_all = all(list(found[k]) == list(found[rivals[0]]) for k in rivals) and all(
            len(found[k]) == len(average.items) for k in rivals
        )
        if len(rivals) > 1 and not is_all:
            cause = f"it could belong to any of {listing(rivals)}"
            raise average.refusal(
                cause, "Leave the others out first, with convert's drop= (--drop)."
            )
        return found[rivals[0]] if rivals else {}

    def _with_names(
        self, root: object, average: Average, model: Sequence[Weight], choices: Choices
    ) -> tree.Node:
        weights, path = self._averaged(average), average.path
        given = choices.names_of_average(path)
        made = averages.as_model(average, averages.named(average, weights, model, given), weights)
        return tree.replaced(stored_models.opened(root), path, made)

    @cached_property
    def weights(self) -> dict[str, Any]:
        """The model by plain name, as stored: with its `_extra_state`, and what is unreadable."""
        return self.weights_of(self.model, self.root)

    def weights_of(self, model: stored_models.StoredModel, root: object) -> dict[str, Any]:
        members, path = model.members, model.path
        is_whole = bool(evidence.of(tree.get(root, path)).architecture)
        plain = names.plain_names(members, self.index.where, inner_are_real=is_whole)
        keys = {tree.dotted(at[len(path) :]): plain[name] for name, (at, _) in members.items()}
        said = evidence.gathered(tree.get(root, path)).renamed(keys)
        return said.on({plain[name]: value for name, (_, value) in members.items()})

    @cached_property
    def optimizer_paths(self) -> list[tree.Path]:
        at = self.choices.at.get(OPTIMIZER)
        self.choices.require_used((), self.root, self.index.where)
        return stored_models.find_optimizers(self.root, at, self.index.where)

    @cached_property
    def twins(self) -> Twins:
        return Twins.of(self.root, {self.model.label: self.model.tensors.values()})

    def owner(self, path: tree.Path) -> str | None:
        """The label of the model that an optimizer was saved with, if there is any to mistake."""
        return self.twins.owner(tree.dotted(path), tree.get(self.root, path))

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
        path = next(iter(self.optimizer_paths), None)
        if path is None or self.choices.at.keys() != {MODEL}:
            return path
        owner = self.owner(path)
        is_paired = is_just_the_model(owner) and path == (OPTIMIZER,)  # as `load` would pair them
        return None if self.twins.is_anothers(owner) and not is_paired else path

    def stored_optimizer(self, path: tree.Path) -> StoredOptimizer:
        where = f"{self.index.where}: {tree.dotted(path)}" if path else self.index.where
        return optimizers.read(tree.get(self.root, path), where)

    def optimizer(self, path: tree.Path) -> StoredOptimizer:
        """Keyed by the weights' plain names where those are proved, and else by the stored ids."""
        stored = self.named(self.stored_optimizer(path), path)
        if stored.by_name or not self.knows_groups(stored):
            return stored
        named = self._onto_given(stored, self._names_for(path))
        return stored.rekeyed({k: self._spelling.get(n, n) for n, k in named.labels.items()})

    def named(self, stored: StoredOptimizer, path: tree.Path) -> StoredOptimizer:
        """Under the names that the file or `optimizer_names=` states, if either does."""
        given = self._names_for(path)
        keys = self._stated(stored, None if is_position(given) else given)
        return stored if keys is None else stored.rekeyed(keys)

    def _names_for(self, path: tree.Path) -> object:
        """A list of names is that of the one optimizer, or of the one that `at=` has chosen."""
        label, given = tree.dotted(path), self.choices.optimizer_names
        if self.optimizer_paths == [path] or is_position(given):
            return self.choices.names_for(label, OPTIMIZER)
        if (own := self.choices.names_for(label)) is not given or given is None:
            return own
        if OPTIMIZER in self.choices.at:
            return None
        raise MismatchError(
            "there are several optimizers, and optimizer_names= does not say which one the names "
            "are for.",
            f'Pass a dict such as {{"{label}": names}}.',
            self.index.where,
        )

    def with_names(self, path: tree.Path) -> StoredOptimizer:
        if not (stored := self.optimizer(path)).by_name:
            raise MismatchError(
                f"the optimizer state is keyed by position, in {count(len(stored.groups), 'group')}"
                ", and the file does not name the parameters.",
                FACTORY,
                stored.where,
            )
        return stored

    def with_ids(self, stored: StoredOptimizer) -> StoredOptimizer:
        """A named optimizer under the ids of `model=`. Savers sort names, so theirs show none."""
        if not self.knows_groups(stored):
            cause = (
                "the optimizer state is keyed by name, and keying it by id needs the order of the "
                "optimizer's parameters."
            )
            raise MismatchError(cause, FACTORY, stored.where)
        live, _ = self._given
        has_optimizer = self.outline and self.outline.groups is not None
        own = [dict[str, object]() for _ in live.groups or ()] if has_optimizer else None
        return group_settings.with_ids(self._onto_given(stored).stored, live, own)

    @property
    def given_order(self) -> list[str]:
        """The weights that `model=` has, in its order."""
        return list(self._spelling.values())

    def _onto_given(self, stored: StoredOptimizer, given: object = None) -> Named:
        named = optimizer_ids.name(stored, *self._given, given)
        if named.unexpected:
            cause = f"the optimizer that was given lacks {listing(named.unexpected)}."
            raise MismatchError(cause, FACTORY, stored.where)
        return named

    @cached_property
    def _spelling(self) -> dict[str, str]:
        """The stored weight for each name of `model=`, which may have been part of another."""
        found = {}
        for home in self._given[1]:
            pairs, ties = home.match.pairs, home.model.ties
            tied = {ties[name]: leaf for name, leaf in pairs.items()}
            found = {n: pairs.get(n, tied[tie]).stored for n, tie in ties.items() if tie in tied}
        return found

    def knows_groups(self, stored: StoredOptimizer) -> bool:
        """Whether `model=` shows the members of an optimizer's groups."""
        return bool(self.outline and (self.outline.groups is not None or len(stored.groups) == 1))

    @cached_property
    def _given(self) -> tuple[WantedOptimizer, list[Home]]:
        """The optimizer of `model=`, and where its model lies among the stored weights."""
        assert self.outline
        target = targets.of_outline(self.outline)
        live, model = target.optimizers[OPTIMIZER,], target.models[MODEL,]
        if not self.weights:
            return live, []
        match = Search(f"{self.index.where}: model=", model.ties).within(Found("", self.weights))
        filled = {model.ties[name] for name in (match.pairs if match else ())}
        if (lacking := [n for n in live.shapes if n not in filled]) or not match:
            raise MismatchError(
                "the model that was given has parameters that the stored one lacks: "
                f"{listing(lacking)}.",
                "Pass the model that was saved, or choose one with at=.",
                self.index.where,
            )
        return live, [Home("", model, match, live.homes[MODEL,])]

    def _stated(self, stored: StoredOptimizer, given: object) -> Keys | None:
        """The names that the user or the file gives, as the model's weights are called."""
        listed = [name for group in stored.groups for name in group.get("param_names", ())]
        are_keys = stored.by_name or given is not None  # and not what a program left in the groups
        if not are_keys and len(set(listed)) < len(listed):
            return None
        if not (keys := optimizers.stated_names(stored, given)):
            return keys
        try:
            weights, prefix = self.weights, self.model.prefix
        except ReshardError:  # an optimizer can be read without its model
            weights, prefix = {}, ""
        plain = names.plain_names(keys.values(), stored.where)
        start = names.plain(f"{prefix}.")
        cut = len(start) if all(name.startswith(start) for name in plain.values()) else 0
        keys = {key: plain[name][cut:] for key, name in keys.items()}
        whole = {names.plain(name): name for name in weights}
        shapes = {name: getattr(value, "shape", None) for name, value in weights.items()}
        # `model.head.named_parameters()` gives names that lack their start.
        ends = {key: names.plain(name) for key, name in keys.items()}
        heads = names.heads(set(ends.values()), whole) if len(whole) == len(weights) else []
        heads = [""] if are_keys and "" in heads else heads
        options = [{k: whole[names.join(head, end)] for k, end in ends.items()} for head in heads]
        fitting = [one for one in options if not positions.misfit(stored, one, shapes)]
        if len(fitting) == 1:
            return fitting[0]
        return keys if are_keys or not fitting else None

    def _as_saved(
        self, stored: StoredOptimizer, label: str, live: WantedOptimizer, homes: list[Home]
    ) -> StoredOptimizer:
        """For a load: `model=` names the ids as the saved model, and the target takes the names."""
        if not self.outline or stored.by_name or not self.knows_groups(stored):
            return stored
        paths = {tree.dotted(path): path for path in optimizers.find(self.root)}
        is_sure = self.outline.groups is not None and len(paths) == 1
        if self.outline.groups is None and not all(positions.follows(live, home) for home in homes):
            return stored  # the program orders its parameters in a way that no model shows
        at = {MODEL: homes[0].match.label} if len(homes) == 1 else self.choices.at
        try:
            return replace(self, choices=replace(self.choices, at=at)).optimizer(paths[label])
        except MismatchError as error:
            if is_sure or isinstance(error, positions.OrderInDoubt):
                raise
            return stored
