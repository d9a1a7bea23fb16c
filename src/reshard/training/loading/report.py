"""`LoadReport`, and the one error that lists everything that stands in the way of a load."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from reshard.core import errors, notices
from reshard.core.boxes import Shape
from reshard.core.errors import MismatchError, ReshardError, count, listing, printable
from reshard.core.findings import Finding
from reshard.naming import renaming
from reshard.naming.names import join

# A list of faults longer than this is a wrong checkpoint, and reads better with a count.
_LISTED_FAULTS = 40


@dataclass(frozen=True)
class LoadReport:
    """What `load` and `transfer` return. It is the same on every rank.

    Names in it start with their entry's key, as in `model.head.weight`.

    Attributes:
        sources: For each entry, the path in the checkpoint that it was loaded from.
        missing: Names that the checkpoint lacks, which `strict=False` left as they were.
        unexpected: Stored names that the target lacks, which `strict=False` skipped.
        renamed: Maps each stored name that differs from the target's to the target's.
        cast: The stored dtype and the target's, for each tensor that was cast.
        by_position: Optimizers whose state had no names, and was matched by the order of the
            parameters.
        translation: A sentence on the translation that was applied, or `None`.
        ignored: Stored names that were skipped because transformers ignores them too.
        left: Entries that were not restored: optional ones that the checkpoint lacks, and a
            `PerRank` or `RNG` left as it was because the number of ranks changed.
        resized: The stored shape and the target's, for each tensor that `resize=` changed.
    """

    sources: dict[str, str]
    missing: list[str]
    unexpected: list[str]
    renamed: dict[str, str]
    cast: dict[str, tuple[str, str]]
    by_position: list[str]
    translation: str | None = None
    ignored: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    resized: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)


@dataclass
class Findings:
    """What one rank has learnt while matching. Names are listed by entry."""

    sources: dict[str, str] = field(default_factory=dict)
    missing: dict[str, list[str]] = field(default_factory=dict)
    unexpected: dict[str, list[str]] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    cast: dict[str, tuple[str, str]] = field(default_factory=dict)
    narrowed: list[str] = field(default_factory=list)
    by_position: list[str] = field(default_factory=list)
    translations: dict[str, str] = field(default_factory=dict)
    ignored: dict[str, list[str]] = field(default_factory=dict)
    left: list[str] = field(default_factory=list)
    resized: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)
    misshapen: list[str] = field(default_factory=list)
    mistyped: list[str] = field(default_factory=list)
    problems: list[ReshardError] = field(default_factory=list)
    #: Whether a problem says that the target has no place for the scales of quantised weights.
    lacks_scales: bool = False
    warnings: list[str] = field(default_factory=list)
    #: The rules of `rename=` that match nothing here, and a few of the names that they could.
    idle: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def refuse(self, error: ReshardError) -> None:
        self.problems.append(errors.extended(error))


@dataclass(frozen=True)
class Verdict:
    report: LoadReport
    warnings: list[str]

    def warn(self) -> None:
        for text in self.warnings:
            notices.warn(text)


def judge(ranks: list[Findings], where: str, strict: bool, damage: Iterable[Finding]) -> Verdict:
    """Raise one error for all that any rank found, or else say what the load will do.

    `damage` is what the reader noticed, which may explain why something is not there.
    """
    ranks = list({id(findings): findings for findings in ranks}.values())
    sources = {entry: at for findings in ranks for entry, at in findings.sources.items()}
    missing, unexpected = _names(ranks)
    # Those scales are unexpected names too, and strict=False is no remedy for them.
    is_told = any(findings.lacks_scales for findings in ranks) and not any(missing.values())
    problems = [
        *(_name_problems(missing, unexpected, sources, where) if strict and not is_told else ()),
        *_tensor_problems(ranks, where),
        *{str(error): error for findings in ranks for error in findings.problems}.values(),
    ]
    # In a strict load, a rule that misses its name leaves that name unexpected.
    idle = [rule for rule in ranks[0].idle if all(rule in findings.idle for findings in ranks)]
    if idle and (problems or not strict):
        problems.append(renaming.unused(idle, ranks[0].names, where))
    if problems:
        shown = list(map(str, problems[:_LISTED_FAULTS]))
        if len(problems) > len(shown):
            shown.append(f"There are {len(problems) - len(shown)} more such problems.")
        shown += [str(one) for one in damage if not any(map(one.is_told_by, problems))]
        raise errors.extended(problems[0], *shown[1:])
    translations = {
        k: text for findings in ranks[::-1] for k, text in findings.translations.items()
    }
    report = LoadReport(
        sources,
        [join(entry, name) for entry, found in missing.items() for name in found],
        [join(entry, name) for entry, found in unexpected.items() for name in found],
        {old: new for findings in ranks for old, new in findings.renamed.items()},
        {name: types for findings in ranks for name, types in findings.cast.items()},
        _union(findings.by_position for findings in ranks),
        "\n".join(f"{entry}: {text}" if entry else text for entry, text in translations.items())
        or None,
        [join(e, n) for e in sources for n in _on_every_rank(ranks, e, lambda one: one.ignored)],
        _union(findings.left for findings in ranks),
        {name: shapes for findings in ranks for name, shapes in findings.resized.items()},
    )
    notes = _union(findings.warnings for findings in ranks)
    if narrowed := _union(findings.narrowed for findings in ranks):
        kinds = dict.fromkeys(" to ".join(report.cast[name]) for name in narrowed)
        notes.append(
            f"{where}: {count(len(narrowed), 'tensor')} lost precision in a cast from "
            f"{listing(kinds)}: {listing(narrowed)}."
        )
    return Verdict(report, notes)


def _union(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(item for items in lists for item in items))


def _names(ranks: list[Findings]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """A name is missing if any rank misses it, and unexpected only if no rank takes it."""
    missing, unexpected = {}, {}
    for entry in dict.fromkeys(entry for findings in ranks for entry in findings.sources):
        involved = [findings for findings in ranks if entry in findings.sources]
        missing[entry] = _union(findings.missing.get(entry, []) for findings in involved)
        unexpected[entry] = _on_every_rank(ranks, entry, lambda findings: findings.unexpected)
    return missing, unexpected


def _on_every_rank(
    ranks: list[Findings], entry: str, kind: Callable[[Findings], dict[str, list[str]]]
) -> list[str]:
    first, *others = (kind(one).get(entry, []) for one in ranks if entry in one.sources)
    common = set(first).intersection(*others)
    return [name for name in first if name in common]


def _name_problems(
    missing: dict[str, list[str]],
    unexpected: dict[str, list[str]],
    sources: dict[str, str],
    where: str,
) -> Iterable[ReshardError]:
    for entry, at in sources.items():
        target = f'"{printable(entry)}"' if entry else "the model"
        stored = f'entry "{printable(at)}"' if at else "the checkpoint"
        lines = []
        if found := missing[entry]:
            lines += [f"{stored} is missing {count(len(found), 'name')} that {target} needs:"]
            lines += [f"  {listing(found)}"]
        if found := unexpected[entry]:
            lines += [f"{stored} has {count(len(found), 'unexpected name')} for {target}:"]
            lines += [f"  {listing(found)}"]
        if lines:
            remedy = "Check that this is the right model. Pass rename= if the names differ, or "
            remedy += "strict=False to leave these as they are."
            if missing[entry] and any(name.endswith("_scales") for name in unexpected[entry]):
                remedy += " If it is quantised, load reshard.open(path, dequantize=True)."
            yield MismatchError(lines, remedy, where)


def _tensor_problems(ranks: list[Findings], where: str) -> Iterable[ReshardError]:
    kinds = {
        "shape": (
            _union(findings.misshapen for findings in ranks),
            "Build the model with the sizes that it was saved with, declare tensors that you split "
            "by hand with shards=, or cut and pad them with resize=. A tensor outside any model "
            "takes the stored shape if the state has None in its place.",
        ),
        "dtype": (
            _union(findings.mistyped for findings in ranks),
            "A cast to or from an integer or bool dtype is made only if no value changes. Change "
            "the target's dtype, or cast the stored tensor with LazyTensor.astype.",
        ),
    }
    for kind, (faults, remedy) in kinds.items():
        if faults:
            lines = [f"  {printable(fault)}" for fault in faults[:_LISTED_FAULTS]]
            lines += ["  ..."] * (len(faults) > _LISTED_FAULTS)
            head = f"the {kind} does not fit for {count(len(faults), 'tensor')}:"
            yield MismatchError([head, *lines], remedy, where)
