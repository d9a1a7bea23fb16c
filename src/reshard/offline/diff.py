"""`diff`: two checkpoints compared by plain name, whatever their formats and layouts."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from reshard.core import dtypes, tree
from reshard.core.equality import same
from reshard.core.errors import MismatchError, UnsupportedError, count, listing, printable
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Progress, phase
from reshard.core.revive import Reviver
from reshard.core.subclasses import packed
from reshard.core.values import TorchConstant
from reshard.formats.codecs import plain_records
from reshard.naming import lookup, optimizers, positions, stored_models
from reshard.naming.choices import At, is_position, places
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.stored_models import SeveralModels
from reshard.naming.targets import MODEL, OPTIMIZER
from reshard.offline import (
    arrangement,
    checkpoint,
    computing,
    distances,
    respelt,
    steps,
    subclasses,
)
from reshard.offline.distances import Gap, Pair
from reshard.offline.opening import Despite, Opened
from reshard.offline.selection import Patterns, Selection, with_selected_model
from reshard.offline.steps import Which
from reshard.storage.locating import is_path, locate
from reshard.translation.records import STORED
from reshard.translation.respelling import Request

_SETTINGS = (OPTIMIZER, "param_groups")
_UNPAIRED = "an optimizer"


@dataclass(frozen=True)
class Difference:
    """One tensor or value that differs between the two sides of a `diff`.

    Attributes:
        name: Its dotted name.
        kind: `"only_a"`, `"only_b"`, `"shape"`, `"dtype"` or `"values"`.
        detail: A phrase for people, whose wording may change.
        largest: The largest absolute difference, or `None`. NaN against a number gives `inf`.
        relative: With `top=`, the norm of `b - a` over that of `a`, for a floating-point tensor.
            Otherwise `None`.
        nan: How many elements are NaN on one side only.
    """

    name: str
    kind: Literal["only_a", "only_b", "shape", "dtype", "values"]
    detail: str
    largest: float | None = None
    relative: float | None = None
    nan: int = 0


@dataclass(frozen=True)
class Comparison:
    """What `diff` returns. Like a list of the differences, it is true if there are any.

    Attributes:
        differences: A list with a `Difference` for each tensor or value that differs.
        compared: How many tensors and values both sides have.
        omitted: How many differences `top=` left out.
    """

    differences: list[Difference]
    compared: int
    omitted: int = 0

    @property
    def equal(self) -> bool:
        """True if nothing differs."""
        return not self.differences

    def __bool__(self) -> bool:
        return not self.equal


def diff(
    a: Any,
    b: Any,
    *,
    step: Which = None,
    only: Patterns = None,
    drop: Patterns = None,
    atol: float | None = None,
    top: int | None = None,
    at: At = None,
    as_is: bool = False,
    model: Any = None,
    optimizer_names: Any = None,
    units: Sequence[str] | None = None,
    split_dims: Mapping[str, int | None] | None = None,
    despite: Despite = None,
    spelling: str | None = None,
    source_spelling: str | None = None,
    config_from: Any = None,
    dequantize: bool = False,
    adapter: Any = None,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Compares two checkpoints of any formats, and returns a `Comparison`.

    It covers the weights by plain name, the optimizer's state and settings, and the other entries.
    An entry that one side lacks is a difference, so pass `only="model"` to compare an export with
    its checkpoint.

    Args:
        a: A path, a URL, the result of `open`, a dict of tensors, or a state that this process
            holds in full.
        b: The other side, of any of those kinds.
        step: Which step to read, for the first of the two that is a run's folder: a number, or
            `"best"`. By default the newest.
        only: The entries, weights or globs to keep, as in `"model"` or `["layers.0", "*.bias"]`.
        drop: The entries, weights or globs to leave out, as in `"optimizer"` or `"value_head"`.
        atol: Accept numbers that are this close, whatever their dtypes. By default they must be
            equal bit for bit.
        top: Report only this many differences, starting with the tensors whose relative difference
            is largest.
        at: Where the model is, as a dotted path or `{"model": ..., "optimizer": ...}`. It applies
            to each side that has the path.
        as_is: `True` takes the entries and their names exactly as they are stored. It does not look
            for the model, or strip wrappers' prefixes.
        model: The module, or `(module, optimizer)`, built as it was when saving. It gives names to
            FSDP1's flat parameters, stacked layers and optimizer ids. It may be on the meta device.
        optimizer_names: For optimizer state that is keyed by id: the stored name of each parameter,
            in the order of the saved groups. `"position"` says instead that the model's parameters
            are still in the saved order. For several optimizers, pass a dict of these by entry.
        units: The modules that FSDP1 wrapped, by name, glob or class name. It is needed only for
            flat parameters whose files do not record that.
        split_dims: For per-rank files of plain tensor-parallel slices: the dimension along which
            each was split, by name or glob, as in `{"*.wq.weight": 0}`. `None` marks a tensor that
            every rank holds in full.
        despite: Suspected problems that you know to be false alarms, as in `["mixed-saves"]`. The
            error gives the name to pass. Proven damage cannot be overridden.
        spelling: Translate both sides to this library's names and layout. By default that is `"hf"`
            if their files state different spellings.
        source_spelling: The spelling of each side whose files state none.
        config_from: The folder or URL whose `config.json` gives the architecture to translate. A
            checkpoint or run that reshard saved of a transformers model will do too.
        dequantize: `True` turns quantised weights into plain floats: FP8, MXFP4, and torchao's
            weights and optimizer moments.
        adapter: The folder of a LoRA adapter to merge into `a`.
        progress: A function that is called with the bytes done and the bytes in all, for this rank.
            It may be called from any thread.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
    """
    if atol is not None and not (isinstance(atol, Real) and atol >= 0):
        raise UnsupportedError(f"atol (--atol) cannot be {atol!r}.", "Give a number of at least 0.")
    top = None if top is None else steps.whole_number("top (--top)", top, 1)
    hints = {"model": model, "units": units, "split_dims": split_dims, "despite": despite}
    hints |= {"optimizer_names": optimizer_names, "config_from": config_from}
    asked = Request(spelling, source_spelling)
    if as_is and spelling not in (None, STORED):
        cause = "as_is (--as-is) compares the stored trees, which spelling would change."
        raise UnsupportedError(cause, "Pass one or the other.")
    if step is not None and _is_step_of_first(a, b, storage_options):
        a = steps.meant(a, step, storage_options)
    elif step is not None:
        b = steps.meant(b, step, storage_options)
    pair = [checkpoint.opened(one, storage_options=storage_options, **hints) for one in (a, b)]
    pair = pair if as_is else [computing.folded(one) for one in pair]
    pair, selection = _chosen(pair, at), Selection(only, drop)
    pair = pair if as_is else [with_selected_model(one, selection) for one in pair]
    pair = [
        computing.applied(one, dequantize, own, storage_options)
        for one, own in zip(pair, (adapter, None))
    ]
    if as_is:
        roots = [selection.apply(one.names.root, {}) for one in pair]
    else:
        # Where neither has one model, each entry is compared with the other's of its key.
        is_one = any(arrangement.has_model(one.names, SeveralModels) for one in pair)
        form = arrangement.arrange if is_one else arrangement.as_stored
        roots = _arranged(respelt.alike(pair, [form(one.names, selection) for one in pair], asked))
        _require_one_order(pair, roots)
    where = [one.index.where for one in pair]
    selection.require_used(" and ".join(where))
    for one, root in zip(pair, roots):
        one.require(root)
        one.warn_of_copies(root)
    found: list[Difference | Pair] = []
    left, right = (plain_records.plain(*side) for side in zip(roots, where))
    compared = _walk(left, right, (), found, atol)
    pairs = [item for item in found if isinstance(item, Pair)]
    with phase(f"compare {' and '.join(where)}", progress) as meter:
        gaps = iter(list(distances.between(pairs, meter, relative=bool(top))))
    every = [_verdict(one, next(gaps), atol) if isinstance(one, Pair) else one for one in found]
    differences = [one for one in every if one]
    kept = sorted(differences, key=_rank)[:top] if top else differences
    return Comparison(kept, compared, len(differences) - len(kept))


def _rank(one: Difference) -> tuple[float, bool, float]:
    """NaN comes before a tensor that has left zero, though both have moved infinitely far."""
    if one.relative is None:
        return 1, False, 0
    return -one.relative, not one.nan, -(one.largest or 0)


def _is_step_of_first(a: object, b: object, options: Mapping[str, Any] | None) -> bool:
    """A run's folder comes before one that may be a model too, as a Trainer's output is."""
    places = [locate(one, options) if is_path(one) else None for one in (a, b)]
    for has_steps in (steps.is_run, steps.has_steps):
        for place in places:
            if place is not None and has_steps(place):
                return place is places[0]
    return False


def _chosen(pair: list[Opened], at: At) -> list[Opened]:
    """An export has no "ema" to choose, while the checkpoint that it came from does."""
    choices: list[dict[str, str]] = [dict(one.choices.at) for one in pair]
    for part, path in places(at).items():
        has = [lookup.by_dotted(one.names.root, path) is not None for one in pair]
        for chosen, has_path in zip(choices, has):
            if has_path or not any(has):
                chosen[part] = path
    return [one.with_at(chosen) for one, chosen in zip(pair, choices)]


def _arranged(sides: list[arrangement.Arranged]) -> list[dict]:
    roots: list[dict] = [{}, {}]
    both = all(side.optimizer is not None for side in sides)
    stored = [side.stored_optimizer() if both else None for side in sides]
    if len({one.by_name for one in stored if one and one.members}) > 1:
        by_id = next(one for one in stored if one and not one.by_name)
        raise MismatchError(
            "its state is keyed by position, and the other checkpoint's by name.",
            "Pass model=(model, optimizer), built as they were when saving (--model "
            'pkg.mod:factory), or compare with only="model" (--only model).',
            by_id.where,
        )
    for root, side, optimizer in zip(roots, sides, stored):
        if side.weights:
            # A tie that a config declares stands in for a name that the other side has.
            spare = set(side.implied).difference(
                *(other.weights or () for other in sides if other is not side)
            )
            weights = {name: value for name, value in side.weights.items() if name not in spare}
            root[MODEL] = stored_models.checked_weights(weights, side.where, records=True)
        if side.optimizer is not None:  # one that has no counterpart need not be readable
            unpaired = side.optimizer if both else _UNPAIRED
            root[OPTIMIZER] = _comparable(optimizer) if optimizer else unpaired
        root |= side.rest
    return roots


def _require_one_order(pair: list[Opened], roots: list[dict]) -> None:
    """Ids are compared by position, which is right only for models in the same order."""
    if not all(MODEL in root for root in roots):
        return
    weights = [one.names.weights for one in pair]
    vouched = any(is_position(one.choices.optimizer_names) for one in pair)
    by_id = [
        stored
        for path in optimizers.find(roots[0])
        if not (stored := optimizers.read(tree.get(roots[0], path), "")).by_name
    ]
    first, second = (positions.shown_order(one, vouched) if by_id else {} for one in weights)
    for stored in by_id:
        if moved := positions.swapped(first, second, weights[0], stored):
            raise MismatchError(
                f"the optimizer state is keyed by position, and {listing(moved)} come in another "
                "order in the other checkpoint.",
                'Open each with its own model= or optimizer_names=, or compare with only="model" '
                "(--only model).",
                pair[0].index.where,
            )


def _comparable(stored: StoredOptimizer) -> dict:
    """With ids made positions, and each setting under the parameters that it applies to."""
    if not stored.by_name:  # torch 1.5 used memory addresses
        stored = stored.rekeyed({key: number for number, key in enumerate(stored.members)})
    settings: dict[str, dict] = {}
    for number, group in enumerate(stored.groups):
        for key, value in optimizers.settings(group).items():
            members = group.get("params") or [f"group {number}"]
            settings.setdefault(key, {}).update(dict.fromkeys(members, value))
    return stored.as_tree() | {_SETTINGS[-1]: settings}


def _walk(
    a: object, b: object, path: tree.Path, found: list[Difference | Pair], atol: float | None
) -> int:
    """Add what differs, and the tensors that have to be read to tell. Counts common leaves."""
    name = tree.dotted(path)
    if path[:-1] == _SETTINGS and isinstance(a, dict) and isinstance(b, dict):
        found += _setting(name, a, b, atol)
        return 1
    if isinstance(a, LazyTensor) and isinstance(b, LazyTensor) and a.shape == b.shape:
        a, b = packed.opened(a), packed.opened(b)
        if packed.shown_in(a) or packed.shown_in(b):
            if parts := subclasses.comparable(a, b, name):
                _walk(*parts, path, found, atol)
            else:
                found.append(Difference(name, "dtype", f"{_shown(a)} against {_shown(b)}"))
            return 1
    if not (tree.is_container(a) and tree.is_container(b)):
        found += _leaves(name, a, b, atol)
        return 1
    first, second, compared = _by_text(a), _by_text(b), 0
    for key in first | second:
        if key in first and key in second:
            compared += _walk(first[key], second[key], (*path, key), found, atol)
            continue
        side, value = ("a", first[key]) if key in first else ("b", second[key])
        if any(True for _ in tree.leaves(value)):  # stock DCP drops empty containers
            detail = f"only in {side.upper()}: {_shown(value)}"
            found.append(Difference(tree.dotted((*path, key)), f"only_{side}", detail))  # type: ignore[arg-type]
    return compared


def _by_text(node: tree.Node) -> dict[Any, Any]:
    """Stock DCP turns integer keys into strings."""
    found = {str(key): value for key, value in tree.children(node)}
    return found if len(found) == len(node) else dict(tree.children(node))


def _shown(value: object) -> str:
    if isinstance(value, LazyTensor):
        shard = packed.shown_in(value)
        return (
            f"{printable(shard.name) if shard else dtypes.name_of(value.dtype)} {list(value.shape)}"
        )
    if tensors := sum(1 for _ in tree.tensors(value)):
        return count(tensors, "tensor")
    return value if value is _UNPAIRED else printable(reprlib.repr(value))


def _setting(name: str, a: dict, b: dict, atol: float | None) -> list[Difference]:
    absent = "not set"
    unlike = [key for key in a | b if not same(a.get(key, absent), b.get(key, absent))]
    if atol is not None:
        unlike = [key for key in unlike if not _is_close(a.get(key), b.get(key), atol)]
    if not unlike:
        return []
    first, more = unlike[0], f" and {len(unlike) - 1} more" * (len(unlike) > 1)
    values = " against ".join(_shown(side[first]) if first in side else absent for side in (a, b))
    return [Difference(name, "values", f"{values}, for {printable(first)}{more}")]


def _is_close(a: object, b: object, atol: float) -> bool:
    """For a setting: a number, or several as in `betas`."""
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(_is_close(x, y, atol) for x, y in zip(a, b))
    a, b = _as_value(a), _as_value(b)
    return all(type(value) in (int, float) for value in (a, b)) and not _leaves("", a, b, atol)


def _leaves(name: str, a: object, b: object, atol: float | None) -> list[Difference | Pair]:
    against = f"{_shown(a)} against {_shown(b)}"
    if isinstance(a, LazyTensor) and isinstance(b, LazyTensor):
        return [Pair(name, a, b) if a.shape == b.shape else Difference(name, "shape", against)]
    # An optimizer's step is a number in some releases and a tensor in others.
    a, b = (_as_value(value) for value in (a, b))
    if not any(isinstance(value, LazyTensor) for value in (a, b)) and same(a, b):
        return []
    largest, nan = None, 0
    if all(type(value) in (int, float) for value in (a, b)):
        largest, nan = math.inf, int(a != a or b != b)
        with suppress(OverflowError):
            largest = math.inf if math.isnan(a - b) else float(abs(a - b))
        if atol is not None and largest <= atol:
            return []
    return [Difference(name, "values", f"{_shown(a)} against {_shown(b)}", largest, nan=nan)]


def _as_value(value: Any) -> Any:
    if isinstance(value, TorchConstant):  # the other side may be a tree with the real thing
        return Reviver({})(value, "")
    is_scalar = isinstance(value, LazyTensor) and not value.shape and not value.dtype.names
    return value.numpy().item() if is_scalar else value


def _verdict(pair: Pair, gap: Gap, atol: float | None) -> Difference | None:
    a, b = pair.a.dtype, pair.b.dtype
    largest = None if a.names or b.names else gap.largest  # packed elements are no numbers
    if (a == b and not gap.unlike) or (
        atol is not None and largest is not None and largest <= atol
    ):
        return None
    detail = _elements(gap, math.prod(pair.a.shape))
    if a != b:
        detail = f"{dtypes.name_of(a)} against {dtypes.name_of(b)}; {detail}"
    return Difference(
        pair.name, "values" if a == b else "dtype", detail, largest, gap.relative, gap.nan.total()
    )


def _elements(gap: Gap, size: int) -> str:
    if gap.values and gap.unlike:
        return " against ".join(map(str, gap.values))
    found = [f"{gap.unlike:,} of {count(size, 'element')} differ" + "s" * (gap.unlike == 1)]
    found += (f"{number:,} NaN only in {side}" for side, number in sorted(gap.nan.items()))
    return ", ".join(found)
