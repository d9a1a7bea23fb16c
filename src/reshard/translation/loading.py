"""A load's translations: which stored weights fill a model whose spelling is another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from reshard.core import tree
from reshard.core.errors import MismatchError, ReshardError, listing
from reshard.core.tree import Path
from reshard.naming import evidence, lookup, optimizers, stored_models
from reshard.naming.lookup import Found
from reshard.naming.matching import Match, Search, Translated
from reshard.naming.names import inside, join, plain
from reshard.naming.optimizers import StoredOptimizer
from reshard.translation import records, respelling, spellings
from reshard.translation.architecture import Wanted
from reshard.translation.edits import Shapes
from reshard.translation.records import STORED, TRANSFORMERS
from reshard.translation.respelling import Request, Respelt
from reshard.translation.transformers_rules import Rules, Unavailable


@dataclass(frozen=True)
class Host:
    """A transformers model within an entry of the target."""

    name: str
    shapes: Shapes
    rules: Callable[[], Rules]


@dataclass(frozen=True)
class Translator:
    """For `Choices.translator`."""

    request: Request
    hosts: Mapping[Path, Sequence[Host]]
    wanted: Callable[[Path], Wanted]

    def __call__(
        self, path: Path, search: Search, scopes: Sequence[Found], as_stored: Match | None
    ) -> Match | None:
        """The match to take. `as_stored` wins unless a translation fills more, or moves values."""
        hosts, asked = self.hosts.get(path, ()), self.request
        is_models = asked.spelling in (None, TRANSFORMERS) and bool(hosts)
        if not is_models and (asked.spelling in (None, STORED) or len(search.wanted) < 2):
            if not (asked.spelling or search.rename):
                _require_spelling(search, scopes, as_stored)
            return as_stored
        if as_stored and as_stored.spared:  # an adapter
            return as_stored
        place = _place_of(as_stored, scopes[-1]) if as_stored and scopes else None
        if is_models and as_stored and place and _faults(as_stored, search, hosts) == (0, 0):
            said = asked.source_spelling or records.of(place.node, search.where).spelling
            if said == TRANSFORMERS or not (said or as_stored.moves):
                return as_stored
        best, errors = as_stored, []
        for scope in _models(scopes, place):
            try:
                stored = _Stored(search, scope)
                match = stored.translated(asked, hosts if is_models else (), self.wanted(path))
            except ReshardError as error:
                errors.append(error)
                continue
            if match.pairs and _is_better(match, best, search, hosts):
                best = match
            if not _faults(match, search, hosts)[0]:
                return best
        # Without transformers' rules, a load goes on if it has nothing that they could place.
        is_stuck = not as_stored or (as_stored.rest and _faults(as_stored, search, hosts)[0])
        for fault in errors:
            if is_stuck or not isinstance(fault, Unavailable) or asked.source_spelling:
                raise fault
        return best


def _require_spelling(search: Search, scopes: Sequence[Found], as_stored: Match | None) -> None:
    """A model with Meta's names may rotate either way, so its spelling is never inferred."""
    if as_stored and 2 * len(as_stored.pairs) > len(search.wanted):
        return
    if likely := spellings.claiming(dict.fromkeys(search.wanted, ())):
        for scope in _models(scopes, None):
            if (said := records.of(scope.node, search.where).spelling) not in ("", *likely):
                raise MismatchError(
                    f'the weights are in the "{said}" spelling, and the target has other names.',
                    f"If the target has the names and layout of {listing(likely)}, pass that as "
                    "spelling=.",
                    search.where,
                )


def _place_of(match: Match, scope: Found) -> Found | None:
    found = lookup.by_dotted(scope.node, inside(match.label, scope.label))
    return found and found._replace(label=match.label)


def _models(scopes: Sequence[Found], place: Found | None) -> Iterator[Found]:
    """The model of each scope, and then the place where some names were found as they are."""
    labels = []
    for scope in scopes:
        with suppress(ReshardError):  # if it matters, the search has said so
            root = stored_models.opened(tree.as_dict(scope.node))
            model = stored_models.find_model(root, None, "", False)
            if model.tensors:
                labels.append(label := join(scope.label, model.label))
                yield Found(label, tree.get(root, model.path), "" if model.path else scope.prefix)
    if place and place.label not in labels:
        yield place


def _faults(match: Match, search: Search, hosts: Sequence[Host]) -> tuple[int, int]:
    """How many tensors of the target a match leaves unfilled, and how many stored ones unused."""
    wanted = {join(host.name, name): s for host in hosts for name, s in host.shapes.items()}
    found = respelling.shapes_of({name: leaf.value for name, leaf in match.pairs.items()})
    filled = [n for n in match.pairs if n not in found or wanted.get(n, found[n]) == found[n]]
    ties = {search.wanted[name] for name in (*filled, *match.spared) if name in search.wanted}
    return len(set(search.wanted.values()) - ties), len(match.rest)


def _is_better(match: Match, other: Match | None, search: Search, hosts: Sequence[Host]) -> bool:
    if other is None:
        return True
    new, old = (_faults(one, search, hosts) for one in (match, other))
    moves_values = match.translated and match.translated.moves_values
    return new < old or bool(new[0] == old[0] and moves_values and not other.translated)


class _Stored:
    """The weights at one place, after `rename=`."""

    def __init__(self, search: Search, scope: Found) -> None:
        self._search, self._scope = search, scope
        self._match = match = search.at_top(scope)
        found = {leaf.stored: plain(name) for name, leaf in match.rest.items()}
        found |= {leaf.stored: name for name, leaf in match.pairs.items()}
        leaves = {old: leaf for old, leaf in match.stored.items() if not leaf.dropped}
        self._names = {old: found.get(one.stored, plain(one.key)) for old, one in leaves.items()}
        # A declared tie goes with its tensor, and gives way to any other of the same name.
        real = {self._names[old]: leaf.value for old, leaf in leaves.items() if not leaf.tied_to}
        said = evidence.gathered(scope.node).renamed(self._names)
        self.weights = said.on(real)
        self._is_renamed = any(leaf.renamed for leaf in match.stored.values())

    def translated(self, request: Request, hosts: Sequence[Host], wanted: Wanted) -> Match:
        weights, steps, optional = self.weights, [], set[str]()
        stored = self._match.stored
        unrenamed = (
            {plain(n): leaf.value for n, leaf in stored.items()} if self._is_renamed else None
        )
        respelt = partial(respelling.respelt, where=self._search.where, unrenamed=unrenamed)
        said = evidence.of(weights)
        for host in hosts:
            if hosts[1:]:  # a record is of one model
                own = said.architecture if said.host == host.name else ""
                weights = replace(evidence.of(weights), architecture=own, host=host.name).on(
                    weights
                )
            asked = replace(request, spelling=TRANSFORMERS)
            steps.append(respelt(weights, asked, host=host.name, live=host.rules()))
            weights = steps[-1].weights
            optional |= {join(host.name, name) for name in host.rules().optional}
        steps = steps or [respelt(weights, request, wanted=wanted)]
        search = replace(self._search, rename=None, taken=())
        scope = Found(self._scope.label, steps[-1].weights, self._scope.prefix)
        match = search.at_top(scope)
        # A model goes into a wrapper only whole. PEFT's would leave out each layer that it adapts.
        if match.rest and any(new and old != new for old, new in (step.hosts for step in steps)):
            return replace(match, pairs={})
        renames = {old: new for step in steps for old, new in step.translation.renames.items()}
        translated = Translated(
            " ".join(filter(None, (str(step.chosen) for step in steps))),
            [name for step in steps for name in step.translation.ignored],
            {old: renames[name] for old, name in self._names.items() if name in renames},
            stored,
            any(not term.name for step in steps for term in step.translation.made.values()),
            partial(self._optimizer, steps),
        )
        return replace(
            match, spared=frozenset(optional - match.pairs.keys()), translated=translated
        )

    def _optimizer(
        self, steps: Sequence[Respelt], stored: StoredOptimizer, given: object, entry: str
    ) -> StoredOptimizer | None:
        """None if it is to be taken as it is stored."""
        if all(step.architecture.record.trained_as == step.chosen.result for step in steps):
            return None
        heads = [self._scope.prefix, self._scope.label, entry]
        if (keys := optimizers.stated_names(stored, given)) is not None:
            table = {plain(old): self._names.get(old) for old in self._match.stored}
            table = {join(h, k): v and join(h, v) for h in heads for k, v in table.items()} | table
            new = {key: table.get(plain(name), name) for key, name in keys.items()}
            stored = stored.rekeyed({key: name for key, name in new.items() if name})
        for step in steps:
            stored = step.optimizer(stored, heads)
        return None if keys is None else stored
