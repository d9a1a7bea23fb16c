"""The spellings, and the one place that chooses a source's spelling and its translation.

Every translation goes by way of "hf", the names that `save_pretrained` writes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from reshard.core.errors import MismatchError, UnsupportedError, count, listing
from reshard.translation import megatron, meta_llama
from reshard.translation.architecture import Architecture
from reshard.translation.decoders import LLAMAS, Heads
from reshard.translation.edits import Shapes, Translation
from reshard.translation.records import HF, MEGATRON, META, STORED, TRANSFORMERS
from reshard.translation.tables import Table
from reshard.translation.transformers_rules import Unavailable

Way = Callable[[Architecture, Shapes], Translation]


@dataclass(frozen=True)
class Spelling:
    #: Each takes all the tensors, and passes on those that it does not know.
    to_hf: Way
    from_hf: Way
    #: How many of some names are its own, and no "hf" name.
    count: Callable[[Shapes], int] = lambda shapes: 0
    #: For what `from_hf` has made: the tensors that its model has besides, which start as zeros.
    zeros: Callable[[Shapes], Shapes] = lambda made: {}


def _as_it_is(architecture: Architecture, shapes: Shapes) -> Translation:
    return Translation.of(shapes)


def _by_table(
    name: str, make: Callable[[Architecture, Heads], Table], types: Sequence[str]
) -> Spelling:
    """Names do not show the rotary order, so a table is only for the types that it is known for."""

    def table(architecture: Architecture) -> Table:
        if (kind := architecture.config.get("model_type", types[0])) not in types:
            raise UnsupportedError(
                f'the "{name}" spelling is known for {listing(types)}, and not for {kind!r:.80}.',
                "Translate it with its framework's own converter.",
            )
        return make(architecture, Heads.of(architecture))

    def from_hf(architecture: Architecture, shapes: Shapes) -> Translation:
        """A target's own settings go before those that the weights once had."""
        wanted, record = architecture.wanted, architecture.record
        record = replace(record, settings=wanted.settings or record.settings)
        return table(replace(architecture, record=record)).from_hf(shapes, wanted.shapes)

    return Spelling(
        lambda architecture, shapes: table(architecture).to_hf(shapes),
        from_hf,
        make(Architecture("", {}), Heads(1, 1, 2)).count,
    )


_TITAN_2 = _by_table("torchtitan-0.2", meta_llama.titan_2, meta_llama.TITAN_TYPES)
SPELLINGS: dict[str, Spelling] = {
    HF: Spelling(_as_it_is, _as_it_is),
    TRANSFORMERS: Spelling(Architecture.to_disk, Architecture.to_memory),
    META: _by_table(META, meta_llama.meta, LLAMAS),
    MEGATRON: _by_table(MEGATRON, megatron.table, megatron.TYPES),
    "torchtitan-0.2": replace(_TITAN_2, zeros=meta_llama.biases_of_titan_2),
    "torchtitan-0.4": _by_table("torchtitan-0.4", meta_llama.titan_4, meta_llama.TITAN_TYPES),
}


@dataclass(frozen=True)
class Chosen:
    source: str
    result: str
    translation: Translation

    def zeros(self, wanted: Shapes) -> Shapes:
        """What the result has and the source lacks, unless the target of a load lacks it too."""
        made = self.translation.shapes
        found = SPELLINGS[self.result].zeros(made) if self.source != self.result else {}
        return {n: s for n, s in found.items() if n not in made and (n in wanted or not wanted)}

    def __str__(self) -> str:
        """Empty if nothing changes."""
        made, ignored = self.translation.made, self.translation.ignored
        renamed = sum(term.name not in (None, name) for name, term in made.items())
        edited = sum(not term.name for term in made.values())
        done = [f"{count(renamed, 'tensor')} renamed"] * bool(renamed)
        done += [f"{count(edited, 'tensor')} cut, joined or rearranged"] * bool(edited)
        done += [f"{count(len(ignored), 'tensor')} unused: {listing(ignored)}"] * bool(ignored)
        way = f'from the "{self.source}" spelling to "{self.result}"'
        return f"Translated {way}: {'; '.join(done)}." if done else ""


def require_known(argument: str, name: object) -> None:
    known = [*SPELLINGS, *[STORED] * (argument == "spelling")]
    if name is not None and name not in known:
        raise UnsupportedError(
            f"{argument} (--{argument.replace('_', '-')}) cannot be {name!r:.80}.",
            f"It is one of {listing(known)}.",
        )


def choose(architecture: Architecture, shapes: Shapes, result: str, source: str | None) -> Chosen:
    """`source` is the user's word, which goes before that of the files, and that before names."""
    if source is None:
        source = _spelling_of(architecture, shapes, result)
        if source == MEGATRON != result:
            megatron.require_switches(architecture.record.settings)
    if source == result == TRANSFORMERS and architecture.live:
        return Chosen(source, result, architecture.to_live(shapes))
    if source == result:
        return Chosen(source, result, Translation.of(shapes))
    if source == HF:
        return Chosen(source, result, SPELLINGS[result].from_hf(architecture, shapes))
    first = SPELLINGS[source].to_hf(architecture, shapes)
    if result == HF:
        return Chosen(source, result, first)
    return Chosen(source, result, first.then(SPELLINGS[result].from_hf(architecture, first.shapes)))


def claiming(shapes: Shapes) -> list[str]:
    """The spellings of other frameworks that know most of these names, if any knows half."""
    counts = {name: one.count(shapes) for name, one in SPELLINGS.items()}
    most = max(counts.values())
    return [name for name, found in counts.items() if found == most and 2 * most > len(shapes)]


def require_renamable(architecture: Architecture, stored: Shapes) -> None:
    """A rule of `rename=` could as well be a translation by hand, and one that lacks the moves."""
    said = architecture.record.spelling
    for name in [said] if said in SPELLINGS.keys() - {HF, TRANSFORMERS} else claiming(stored)[:1]:
        try:
            made = SPELLINGS[name].to_hf(architecture, stored).made.values()
            moves = any(not t.name and next(t.sources()).shape == t.shape for t in made)
        except MismatchError:  # which may be what the rule mends
            moves = True
        except UnsupportedError:  # only a translation by hand can load it
            moves = False
        if moves:
            raise MismatchError(
                f'the weights are in the "{name}" spelling, which also permutes values within '
                "tensors, so rename= alone would give wrong weights.",
                "Leave rename= out, or say with source_spelling= (--source-spelling) which "
                "spelling the renamed weights are in.",
            )


def _spelling_of(architecture: Architecture, shapes: Shapes, result: str) -> str:
    said = architecture.record.spelling
    if said and said not in SPELLINGS:
        raise UnsupportedError(
            f"the weights are in the spelling {said!r:.80}, which this release does not know.",
            'Upgrade reshard, or pass spelling="stored".',
        )
    if said and (said != HF or architecture.recorded):
        return said
    if rivals := claiming(shapes):
        if result in rivals:
            return result
        first, *others = (SPELLINGS[name].to_hf(architecture, shapes) for name in rivals)
        if any(other.made != first.made for other in others):
            raise _ambiguous(rivals)
        return rivals[0]
    if said and result != TRANSFORMERS:
        return said
    try:
        return _disk_or_memory(architecture, shapes, result)
    except Unavailable:
        if result == TRANSFORMERS:
            raise
        return HF  # an export is checked, and another spelling knows the names that it needs


def _disk_or_memory(architecture: Architecture, shapes: Shapes, result: str) -> str:
    """A folder may have the names of memory too: `from_pretrained` takes both."""
    rules, is_said = architecture.rules(shapes), architecture.record.spelling == HF
    as_they_are = rules.to_memory(shapes, convert=False)
    in_memory = rules.misfit(as_they_are)
    try:
        converted = rules.to_memory(shapes)
    except (MismatchError, UnsupportedError):
        if in_memory or is_said:
            raise
        return TRANSFORMERS
    if lead := len(in_memory) - len(rules.misfit(converted)):
        return HF if lead > 0 else TRANSFORMERS
    if is_said or result == TRANSFORMERS or converted.made == as_they_are.made:
        return HF if is_said else TRANSFORMERS
    raise _ambiguous([HF, TRANSFORMERS])


def _ambiguous(names: list[str]) -> MismatchError:
    return MismatchError(
        f"the names fit the spellings {listing(names)}, which would give different tensors.",
        "Say which it is with source_spelling= (--source-spelling).",
    )
