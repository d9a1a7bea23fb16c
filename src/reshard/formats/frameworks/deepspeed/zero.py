"""ZeRO stages 0 to 3: fp32 masters and optimizer state, by name, out of the flat partitions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

from reshard.core import lazy
from reshard.core.errors import MODEL_ALONE, DamageError, ReshardError, UnsupportedError, damaged
from reshard.core.findings import Finding
from reshard.core.lazy import LazyTensor
from reshard.core.values import Opaque, RankValues, fields
from reshard.formats import clocks
from reshard.formats.frameworks import common
from reshard.formats.frameworks.deepspeed import flat
from reshard.formats.frameworks.deepspeed.files import Files, ModelRank
from reshard.formats.frameworks.deepspeed.weights import (
    parameter_shapes,
    rounded_copies,
    state_dict,
    zero_setting,
)
from reshard.naming import optimizers
from reshard.storage.engine import FileBlock

#: Cuts flat partition `number` into parameters, given each rank's tensor and what they are.
Cutter = Callable[[int, Sequence[LazyTensor], str], dict[str, LazyTensor]]


def read(files: Files) -> list[ModelRank]:
    """One part for each model-parallel rank."""
    mp_ranks = files.model_parallel_ranks()
    try:
        saved = [files.optimizer_states(mp_rank) for mp_rank in mp_ranks]
    except DamageError as error:
        if "mp_rank_00_model_states.pt" not in files.entries:  # stage 3 has no other weights
            raise
        return [_module_alone(files.model_states(mp_rank)[0], error) for mp_rank in mp_ranks]
    return [_read_rank(files, mp_rank, ranks) for mp_rank, ranks in enumerate(saved)]


def _module_alone(state: Mapping[str, Any], error: DamageError) -> ModelRank:
    """Stages 1 and 2, when the optimizer's files cannot be put together."""
    cause = f"{error.cause} The model's own weights are read in the place of the fp32 masters."
    lost = DamageError(
        cause.splitlines(), f"{error.remedy} {MODEL_ALONE}".splitlines(), error.where
    )
    kind = f"ZeRO stage {zero_setting(state, 'stage')}"
    return ModelRank(kind, dict(state["module"]), lost, problems=[Finding(lost, warns=True)])


def _read_rank(files: Files, mp_rank: int, ranks: Sequence[Mapping[str, Any]]) -> ModelRank:
    where, states = files.folder, files.model_states(mp_rank)
    shapes = parameter_shapes(states[0])
    if not ranks:
        return _without_partitions(files, mp_rank)
    stage3 = "fp32_flat_groups" in ranks[0]
    key = "fp32_flat_groups" if stage3 else "single_partition_of_fp32_groups"
    if len(shapes) != len(ranks[0][key]):
        raise UnsupportedError(
            "the files do not list the parameters of each ZeRO partition, as those of DeepSpeed "
            "0.6 and later do.",
            "Run the zero_to_fp32.py that was saved beside them.",
            where,
        )

    def cut(number: int, held: Sequence[LazyTensor], kind: str) -> dict[str, LazyTensor]:
        if stage3:
            return flat.cut_parameters(held, shapes[number], where, kind)
        gaps = ranks[0].get("param_alignment_paddings")
        gaps = gaps[number] if gaps else [0] * len(shapes[number])
        return flat.cut_group(held, shapes[number], gaps, where, kind)

    partitions = [[rank[key][number] for rank in ranks] for number in range(len(shapes))]
    masters = {k: v for n, held in enumerate(partitions) for k, v in cut(n, held, "fp32").items()}
    weights, problems = state_dict(states, masters, stage3, where)
    saved = [rank["optimizer_state_dict" if stage3 else "base_optimizer_state"] for rank in ranks]
    notes = []
    if isinstance(saved[0], list):
        saved = [_from_elastic(rank) for rank in ranks]
        notes.append("An elastic checkpoint has no group settings, such as the learning rate.")
    optimizer = _by_name(saved, shapes, partitions, cut, where)
    problems += clocks.mixed_saves(saved, str(where))
    scaler = ranks[0].get("loss_scaler")
    extras = {"loss_scaler": fields(scaler)} if isinstance(scaler, Opaque) else {}
    stage = ranks[0].get("zero_stage", zero_setting(states[0], "stage"))
    stage = stage.args[0] if isinstance(stage, Opaque) and stage.args else stage
    copies = {} if stage3 else rounded_copies(states[0], weights)
    return ModelRank(f"ZeRO stage {stage}", weights, optimizer, extras, notes, problems, copies)


def _without_partitions(files: Files, mp_rank: int) -> ModelRank:
    """Stage 0, an engine that had no optimizer, or a folder whose optimizer files were deleted."""
    where, state = files.folder, files.model_states(mp_rank)[0]
    weights, kind = dict(state["module"]), f"ZeRO stage {zero_setting(state, 'stage')}"
    pattern = f"zero_pp_rank_*_mp_rank_{mp_rank:02d}_optim_states.pt"
    if f"mp_rank_{mp_rank:02d}_model_states.pt" not in files.entries:
        if parameter_shapes(state):
            raise damaged(where, f"ZeRO stage 3 keeps its weights in {pattern}, which are missing")
        weights, problems = state_dict(files.model_states(mp_rank), {}, True, where)
        return ModelRank(kind, weights, problems=problems)
    if parameter_shapes(state):
        note = f"Every {pattern} is missing, so there is no optimizer and no fp32 masters."
        return ModelRank(kind, weights, notes=[note])
    saved = state.get("optimizer")
    if saved and "fp32_groups_flat" in saved:
        return _fused(kind, state, where)
    if saved and "optimizer_state_dict" in saved:
        note = "The weights are the 16-bit copies, as the fp32 masters were saved without names."
        return ModelRank(kind, weights, saved["optimizer_state_dict"], notes=[note])
    return ModelRank(kind, weights, saved)


def _fused(kind: str, state: Mapping[str, Any], where: object) -> ModelRank:
    """Stage 0 in 16 bits: each group is flat, and only the module's views of it tell its order."""
    saved, module = state["optimizer"], dict(state["module"])
    flats, shapes = saved["fp32_groups_flat"], []
    layouts = _storage_layouts(module)
    for group in flats:
        fitting = [one for one in layouts if (sum(map(prod, one.values())),) == group.shape]
        if len(fitting) != 1:
            refusal = UnsupportedError(
                "the state of DeepSpeed's fused FP16_Optimizer is flat, and these files do not say "
                "where each parameter lies.",
                MODEL_ALONE,
                where,
            )
            return ModelRank(kind, module, refusal)
        shapes += fitting

    def cut(number: int, held: Sequence[LazyTensor], what: str) -> dict[str, LazyTensor]:
        return flat.cut_parameters(held, shapes[number], where, what)

    masters = {k: v for n, one in enumerate(flats) for k, v in cut(n, [one], "fp32").items()}
    optimizer = _by_name([saved["optimizer_state_dict"]], shapes, [[f] for f in flats], cut, where)
    weights, _ = state_dict([state], masters, False, where)
    return ModelRank(kind, weights, optimizer, copies=rounded_copies(state, weights))


def _storage_layouts(module: Mapping[str, Any]) -> list[flat.Shapes]:
    """For each storage that tensors fill from end to end: their names and shapes, in order."""
    views: dict[tuple[int, int], dict[int, str]] = {}
    for name, value in module.items():
        for piece in lazy.pieces_of(value) if isinstance(value, LazyTensor) else ():
            if isinstance(piece.block, FileBlock):
                record, offset, _ = piece.block.locate(name)
                views.setdefault((record.start, record.length), {}).setdefault(offset, name)
    layouts: list[flat.Shapes] = []
    for (_, length), names in views.items():
        starts = sorted(names)
        if [0, *(at + module[names[at]].nbytes for at in starts)] == [*starts, length]:
            layouts.append({names[at]: module[names[at]].shape for at in starts})
    return layouts


def _from_elastic(rank: Mapping[str, Any]) -> dict[str, Any]:
    """`elastic_checkpoint` keeps a list of each group's state, and none of its settings."""
    step = rank.get("base_optimizer_state_step")
    shared = {} if step is None else {"step": step}
    state = {number: shared | values for number, values in enumerate(rank["base_optimizer_state"])}
    return {"state": state, "param_groups": [{"params": [number]} for number in state]}


def named_groups(
    groups: Sequence[Mapping[str, Any]], shapes: Sequence[flat.Shapes]
) -> list[dict[str, Any]]:
    """Groups whose members are flat partitions, with those partitions' parameters instead."""
    ids = [key for group in groups for key in group["params"]]
    members = dict(zip(ids, shapes, strict=True))
    return [
        optimizers.settings(group)
        | {"params": [n for key in group["params"] for n in members[key]]}
        for group in groups
    ]


def _by_name(
    saved: Sequence[Mapping[str, Any]],
    shapes: Sequence[flat.Shapes],
    masters: Sequence[Sequence[LazyTensor]],
    cut: Cutter,
    where: object,
) -> dict[str, Any] | ReshardError:
    """The optimizer that was wrapped, as if it had been given the parameters themselves."""
    groups = saved[0]["param_groups"]
    owners = [(key, group) for group in groups for key in group["params"]]
    if len(owners) != len(shapes) or any(group.get("use_muon") for group in groups):
        return _not_elementwise(where, "the state")
    state: dict[str, dict[str, Any]] = {}
    for number, (key, group) in enumerate(owners):
        held = [one["state"].get(key, {}) for one in saved]
        # Apex-style optimizers count steps in the group.
        shared = {"step": group["step"]} if "step" in group and held[0] else {}
        tensors = {}
        for kind, first in held[0].items():
            values = [one[kind] for one in held]
            if (
                isinstance(first, LazyTensor)
                and first.shape
                and not optimizers.is_count(kind, first.shape)
            ):
                if not _partitioned(values, masters[number]):
                    return _not_elementwise(where, kind)
                tensors[kind] = cut(number, values, kind)
            elif not isinstance(value := common.agreed(values), RankValues):
                shared[kind] = value
            elif kind == "step":
                return damaged(where, "the ranks' optimizer files are from different steps")
            else:
                return _not_elementwise(where, kind)
        for name in shapes[number] if held[0] else ():
            state[name] = shared | {kind: found[name] for kind, found in tensors.items()}
    return {"state": state, "param_groups": named_groups(groups, shapes)}


def _partitioned(values: Sequence[LazyTensor], masters: Sequence[LazyTensor]) -> bool:
    """Whether there is one element for each of the masters', with or without the padding."""
    if all(value.shape == master.shape for value, master in zip(values, masters)):
        return True
    padding = sum(prod(v.shape) - m.shape[0] for v, m in zip(values, masters))
    return {v.shape for v in values} == {values[0].shape[:1]} and 0 < padding < 2 * len(values)


def _not_elementwise(where: object, kind: str) -> ReshardError:
    return UnsupportedError(
        f"{kind} of this optimizer is not one value for each element of a ZeRO partition (8-bit, "
        "Muon or factored), so it cannot be cut into parameters.",
        MODEL_ALONE,
        where,
    )
