"""A model's stored weights in another spelling, with all that hangs on them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from reshard.core import lazy
from reshard.core.collector import collector_paused
from reshard.core.equality import same
from reshard.core.errors import MismatchError, ReshardError, listing, printable
from reshard.core.lazy import LazyTensor
from reshard.naming import evidence, lookup, positions, scales
from reshard.naming.evidence import KEPT, SORTED
from reshard.naming.names import inside, is_within, join, plain
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.resolution import FACTORY
from reshard.translation import megatron, meta_llama, optimizer_state, records, spellings
from reshard.translation.architecture import Architecture, Wanted
from reshard.translation.edits import Shapes, Translation
from reshard.translation.records import HF, MEGATRON, Config
from reshard.translation.spellings import Chosen
from reshard.translation.transformers_rules import Rules


class Premise(NamedTuple):
    """A translation is right only if these two are equal."""

    a: Any
    b: Any
    otherwise: MismatchError

    def require(self) -> None:
        if not same(self.a, self.b):
            raise self.otherwise


@dataclass(frozen=True)
class Request:
    """`spelling=`, `source_spelling=`, and the config of `config_from=`."""

    spelling: str | None = None
    source_spelling: str | None = None
    config: Config = field(default_factory=dict)
    #: Reads the config in the source's folder, for weights that carry none.
    nearby: Callable[[], Config] = dict
    #: Where the values may lie on other ranks, this puts the check off until they can be fetched.
    require: Callable[[Premise], None] = Premise.require

    def __post_init__(self) -> None:
        spellings.require_known("spelling", self.spelling)
        spellings.require_known("source_spelling", self.source_spelling)

    def config_of(self, weights: object, where: str) -> Config:
        return self.config or records.of(weights, where).config or self.nearby()


@dataclass(frozen=True)
class Respelt:
    #: With their evidence. A name that is only tied to another is declared there, and no key.
    weights: dict[str, Any]
    chosen: Chosen
    architecture: Architecture
    #: The module that is the model, among the stored names and among the new ones.
    hosts: tuple[str, str]
    #: The translation of the whole names.
    translation: Translation

    def optimizer(self, stored: StoredOptimizer, heads: Collection[str] = ()) -> StoredOptimizer:
        """The state of these weights. `heads` may come before their names in its keys."""
        translation = self._as_trained()
        if translation is None:
            return stored
        if not stored.by_name:
            if not all(term.name for term in translation.made.values()):
                raise MismatchError(
                    "the optimizer state is keyed by position, and its parameters are cut, joined "
                    "or rearranged.",
                    [FACTORY, optimizer_state.LEAVE_OUT],
                    stored.where,
                )
            return stored
        keys, sources = {key: plain(key) for key in stored.members}, translation.sources

        def known(head: str) -> int:
            return sum(inside(key, head) in sources for key in keys.values())

        head = max(["", *map(plain, heads)], key=known)
        translation = translation.under(head, head)
        keys = {key: name if name in translation.sources else key for key, name in keys.items()}
        return optimizer_state.translated(stored.rekeyed(keys), translation)

    def _as_trained(self) -> Translation | None:
        """A Trainer saves its weights in the spelling of disk, and its optimizer in memory's."""
        trained_as, result = self.architecture.record.trained_as, self.chosen.result
        if not trained_as:
            return self.translation
        if result in (trained_as, HF):
            return None
        on_disk = self.chosen.translation.sources
        shapes = spellings.choose(self.architecture, on_disk, trained_as, HF).translation.shapes
        found = spellings.choose(self.architecture, shapes, result, trained_as)
        return found.translation.under(*self.hosts)


def respelt(
    weights: dict[str, Any],
    request: Request,
    where: str,
    host: str | None = None,
    live: Rules | None = None,
    unrenamed: Mapping[str, Any] | None = None,
    wanted: Wanted | None = None,
) -> Respelt:
    """`weights` are by plain name, with their evidence. `unrenamed` is how they were stored.

    The result has the model under `host`, by default where it was. `live` is that model in a load,
    if it is transformers', and else `wanted` is.
    """
    said, result = evidence.of(weights), request.spelling
    assert result
    host = said.host if host is None else host
    hosts = said.host if said.architecture else host, host
    config = live.config if live else request.config_of(weights, where)
    architecture = Architecture(where, config, records.of(weights, where), live, wanted or Wanted())
    stated = request.source_spelling or architecture.record.spelling
    possible = [stated] if stated else spellings.claiming(shapes_of(weights, hosts[0]))
    if not architecture.is_known and result not in possible:
        raise MismatchError(
            f'translating to the "{result}" spelling needs the model\'s architecture, and no '
            "config states it.",
            "Name the folder that has its config.json with config_from= (--config-from).",
            where,
        )
    weights = said.on(weights | said.implied(weights))
    with _located(where), collector_paused():
        if unrenamed is not None and not request.source_spelling:
            spellings.require_renamable(architecture, shapes_of(unrenamed))
        shapes = shapes_of(weights, hosts[0])
        chosen = spellings.choose(architecture, shapes, result, request.source_spelling)
        translation = chosen.translation.under(*hosts)
        _require_scales(weights, translation)
        for premise in _premises(weights, translation, host, where):
            request.require(premise)
        made = applied(weights, translation)
    for name, shape in chosen.zeros(architecture.wanted.shapes).items():
        made[join(host, name)] = lazy.as_lazy(np.zeros(shape, np.float32))
    record = architecture.record
    record = replace(record, spelling=result, trained_as=record.trained_as * (result == HF))
    if result == MEGATRON and (request.source_spelling or chosen.source != result):
        record = replace(record, settings={**megatron.DEFAULTS, **record.settings})
    if not architecture.recorded:  # or else the config stays the one that the rules are of
        record = replace(record, config=architecture.config, published={}, rules="")
    made = replace(evidence.of(made), architecture=record.text(), host=host).on(made)
    return Respelt(made, chosen, architecture, hosts, translation)


def shapes_of(weights: Mapping[str, object], host: str = "") -> Shapes:
    """Those of the tensors within a module, by their names there."""
    found = {
        inside(n, host): lookup.first_rank(v) for n, v in weights.items() if is_within(n, host)
    }
    return {name: one.shape for name, one in found.items() if isinstance(one, LazyTensor)}


def applied(weights: dict[str, Any], translation: Translation) -> dict[str, Any]:
    """In the stored order, which is evidence. What the translation does not know stays."""
    said, place = evidence.of(weights), {name: at for at, name in enumerate(weights)}
    known = {*translation.sources, *translation.ignored}
    others = {name: name for name in weights if name not in known}
    made = {name: weights[name] for name in others} | translation.apply(weights)
    first = others | {name: next(term.sources()).args[0] for name, term in translation.made.items()}
    keys = SORTED if positions.is_imposed(weights, said.keys) else KEPT
    new = others | translation.renames
    said = replace(
        said, ties={copy: one for copy, one in said.ties.items() if copy in new}
    ).renamed(new)
    ties = {
        copy: one
        for copy, one in {**said.ties, **translation.ties}.items()
        if one in made and (copy not in made or lazy.are_tied(made[copy], made[one]))
    }
    kept = sorted((name for name in made if name not in ties), key=lambda name: place[first[name]])
    ties = {copy: one for copy, one in ties.items() if one not in ties}
    return replace(said, ties=ties, keys=keys).on({name: made[name] for name in kept})


def _require_scales(weights: Mapping[str, object], translation: Translation) -> None:
    """Once codes are joined, nothing could tell any more that they had scales."""
    edited = translation.sources.keys() - translation.renames.keys()
    for codes, own in scales.scaled(weights).items() if edited else ():
        if codes in edited and (lost := [scale for scale in own if scale not in edited]):
            raise MismatchError(
                f"{codes} is quantised, and would be split or fused without its scale "
                f"{listing(lost)}.",
                "Pass dequantize=True (--dequantize) to open or convert, or keep it as it is with "
                'spelling="stored".',
            )


def _premises(
    weights: Mapping[str, Any], translation: Translation, host: str, where: str
) -> Iterator[Premise]:
    """What a translation passes over must hold nothing that it would lose."""
    for name in filter(meta_llama.is_routing_bias, translation.ignored):
        cause = (
            f"{name} is not zero and so changes the routing, and this architecture has no place "
            "for it."
        )
        remedy = 'To go without it, leave it out (--drop "*.expert_bias*", or rename= to None).'
        zeros = lazy.as_lazy(np.zeros(weights[name].shape, weights[name].dtype))
        yield Premise(weights[name], zeros, MismatchError(cause, remedy, where))
    for head, words in megatron.tied_heads(weights, translation, host):
        cause = f"the config ties {head} to {words}, and they differ."
        remedy = "Give a config with tie_word_embeddings: false as config_from= (--config-from)."
        yield Premise(weights[head], weights[words], MismatchError(cause, remedy, where))


@contextmanager
def _located(where: str) -> Iterator[None]:
    try:
        yield
    except ReshardError as error:
        error.where = error.where or printable(where)
        error.args = (str(error),)
        raise
