"""DeepSpeed: ZeRO stages 0 to 3 and Universal, from the run folder or a tag's folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from reshard.core.errors import MODEL_ALONE, DamageError, ReshardError, UnsupportedError, parsing
from reshard.core.index import Hints, Index, Masters
from reshard.core.lazy import LazyTensor, concat
from reshard.core.values import Deferred, RankValues
from reshard.formats import clocks, hugging_face
from reshard.formats.frameworks import common, slices
from reshard.formats.frameworks.deepspeed import universal, variants, zero
from reshard.formats.frameworks.deepspeed.files import OWN, Files, ModelRank, tag_folder
from reshard.formats.frameworks.producers import LIGHTNING_VERSION
from reshard.naming import evidence
from reshard.storage.places import Entries, Place

_CLOCK = "global_steps"
_APART = "The files may be from two saves, or the program changed its weights after the last step."
# What the engine saves in order to put the tensors together again. The rest is training state.
_LAYOUT = frozenset(
    {
        "module",
        "optimizer",
        "buffer_names",
        "param_shapes",
        "frozen_param_shapes",
        "frozen_param_fragments",
        "shared_params",
        "sparse_tensor_module_names",
    }
)


def read(folder: Place, entries: Entries) -> Index | None:
    try:
        return _read(folder, entries)
    except (DamageError, UnsupportedError) as error:
        # The Trainer saves whole weights beside the tag, and people keep or publish only those.
        exported = None if any(map(OWN.fullmatch, entries)) else hugging_face.read(folder)
        if exported is None:
            raise
        note = f"Only the exported weights are read. {error.summary}"
        return replace(exported.under("model"), notes=(note, *exported.notes))


def _read(folder: Place, entries: Entries) -> Index | None:
    if (found := tag_folder(folder, entries)) is None:
        return None
    files = Files(*found)
    with parsing(files.folder, "DeepSpeed checkpoint"):
        if "zero" in files.entries:
            parts = [universal.read(files)]
        elif variant := variants.recognise(files):
            parts = variants.read(files, variant)
        else:
            parts = zero.read(files)
        base = _described(files, parts)
        said = evidence.of(files.model_states(0)[0].get("module"))
    if len(parts) == 1:
        base = replace(base, masters=_masters(base, parts, lambda: parts[0].copies))
        return _holding(base, said.on(parts[0].weights), parts[0].optimizer)

    def index(hints: Hints, strict: bool = True) -> Index:
        joined = slices.join([part.weights for part in parts], base.where, hints, {})
        if joined.error and strict:
            raise joined.error
        with parsing(base.where, "DeepSpeed checkpoint"):
            optimizer = _joined_optimizer(parts, joined, base.where)
        more = ["Tensor-parallel slices: pass split_dims= (--split-dim)."] if joined.error else []
        copies = [part.copies for part in parts]
        masters = _masters(base, parts, lambda: slices.join(copies, base.where, hints, {}).weights)
        refined = replace(base, notes=(*base.notes, *more), refine=index, masters=masters)
        return _holding(refined, said.on(joined.weights), optimizer)

    return index(Hints(), strict=False)


def _described(files: Files, parts: Sequence[ModelRank]) -> Index:
    """The index of all but the weights and the optimizer."""
    first, states = parts[0], files.model_states(0)
    rest = {
        key: common.agreed([state.get(key) for state in states])
        for key in states[0]
        if key not in _LAYOUT
    }
    producer = f"DeepSpeed {states[0].get('ds_version') or ''}".strip() + f" ({first.kind})"
    if lightning := rest.get(LIGHTNING_VERSION):
        producer = f"Lightning {lightning} with {producer}"
    notes = [note for part in parts for note in part.notes]
    if isinstance(first.optimizer, ReshardError):
        notes.append(first.optimizer.summary)
    engines = (one.tree for one in files.opened if isinstance(one.tree, dict))
    steps = [{_CLOCK: state[_CLOCK]} for state in engines if _CLOCK in state]
    mixed = clocks.mixed_saves(steps, str(files.folder))
    return Index(
        dict(first.extras) | rest,
        "deepspeed",
        str(files.folder),
        producer=producer,
        world_size=states[0].get("dp_world_size", 1) * len(files.model_parallel_ranks()),
        fingerprint=common.fingerprint(files.opened),
        problems=(*mixed, *(problem for part in parts for problem in part.problems)),
        notes=tuple(dict.fromkeys(notes)),
    )


def _model_key(base: Index) -> str:
    return "module" if "model" in base.tree else "model"


def _masters(
    base: Index, parts: Sequence[ModelRank], own: Callable[[], Mapping[str, Any]]
) -> Masters | None:
    pairs = [pair for part in parts for pair in common.rounded_pairs(part.weights, part.copies)]
    advice = universal.SCRAMBLED if parts[0].kind == universal.KIND else _APART
    return Masters((_model_key(base),), pairs, own, advice) if pairs else None


def _holding(base: Index, weights: dict[str, Any], optimizer: object) -> Index:
    found: dict[str, object] = {_model_key(base): weights}
    if optimizer is not None:
        found["optimizer"] = (
            common.unavailable(optimizer) if isinstance(optimizer, ReshardError) else optimizer
        )
    return replace(base, tree=found | base.tree)


def _joined_optimizer(parts: Sequence[ModelRank], joined: slices.Joined, where: str) -> object:
    """Moments are cut as their parameters are."""
    saved: list[Any] = [part.optimizer for part in parts]
    if not all(isinstance(one, dict) for one in saved):
        return next(one for one in saved if not isinstance(one, dict))
    if joined.error:
        return joined.error
    refusal = UnsupportedError(
        "the optimizer state of these tensor-parallel ranks cannot be put together by name.",
        MODEL_ALONE,
        where,
    )
    state: dict[str, dict[str, Any]] = {}
    for name, values in saved[0]["state"].items():
        if name not in joined.dims:
            return refusal
        for key, value in values.items():
            held, dim = [one["state"][name][key] for one in saved], joined.dims[name]
            cut = isinstance(value, LazyTensor) and value.shape == parts[0].weights[name].shape
            whole = concat(held, dim) if cut and dim is not None else common.agreed(held)
            if isinstance(whole, RankValues | Deferred):
                return refusal
            state.setdefault(name, {})[key] = whole
    return saved[0] | {"state": state}
