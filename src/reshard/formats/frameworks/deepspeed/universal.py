"""DeepSpeed Universal: a folder for each parameter, with a file for each kind of state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from reshard.core import lazy
from reshard.core.errors import MODEL_ALONE, ReshardError, UnsupportedError, damaged, listing
from reshard.core.lazy import LazyTensor
from reshard.core.values import Deferred, RankValues
from reshard.formats.frameworks import common
from reshard.formats.frameworks.deepspeed.files import Files, ModelRank
from reshard.formats.frameworks.deepspeed.weights import (
    parameter_shapes,
    rounded_copies,
    state_dict,
)
from reshard.formats.frameworks.deepspeed.zero import named_groups
from reshard.storage.places import Place

KIND = "Universal"
SCRAMBLED = (
    "ds_to_universal mixes up the parameters under round_robin_gradients; the checkpoint that "
    "this was converted from is read exactly."
)
_SETTINGS = "optimizer_state.pt"


def read(files: Files) -> ModelRank:
    where = files.folder
    every = [files.model_states(rank) for rank in files.model_parallel_ranks()]
    first = every[0][0]
    if first.get("num_experts"):
        raise UnsupportedError(
            "a Universal checkpoint with experts (MoE) is not supported.",
            "Open the checkpoint that it was converted from.",
            where,
        )
    shapes = {k: v for s in every for group in parameter_shapes(s[0]) for k, v in group.items()}
    stored = _stored(files, shapes, sliced=len(every) > 1)
    masters = {name: values.pop("fp32") for name, values in stored.items()}
    stage3 = "mp_rank_00_model_states.pt" not in files.entries
    weights, problems = state_dict(every[0], masters, stage3, where)
    if len(every) > 1:
        merged = set(map(id, masters.values()))
        for name in [name for name, value in weights.items() if id(value) not in merged]:
            weights[name] = _unmerged(name, [states[0] for states in every], where)
    optimizer = _optimizer(files, stored, [parameter_shapes(states[0]) for states in every])
    copies = {} if stage3 or len(every) > 1 else rounded_copies(first, weights)
    return ModelRank(KIND, weights, optimizer, problems=problems, copies=copies)


def _stored(files: Files, shapes: Mapping[str, Any], sliced: bool) -> dict[str, dict[str, Any]]:
    """Each parameter's files. `sliced`: `shapes` are those of one model-parallel rank."""
    root = files.folder / "zero"
    places: dict[tuple[str, str], Place] = {}
    for name in shapes:
        kinds = ["fp32.pt", *(root / name).entries()]
        places |= {(name, kind[:-3]): root / name / kind for kind in kinds if kind.endswith(".pt")}
    found: dict[str, dict[str, Any]] = {}
    for (name, kind), value in zip(places, files.trees(list(places.values()))):
        if isinstance(value, dict):
            value = value["param"]
        elif kind != "step" and sliced:
            raise UnsupportedError(
                "this flat tensor is from tensor-parallel ranks, and its whole shape was not "
                "saved.",
                "Open the checkpoint that it was converted from.",
                places[name, kind],
            )
        if kind != "step" and not sliced and value.shape == (prod(shapes[name]),):
            value = lazy.unflatten(value, lazy.checked_shape(shapes[name], value.dtype, name))
        found.setdefault(name, {})[kind] = value
    return found


def _unmerged(name: str, states: Sequence[Mapping[str, Any]], where: object) -> object:
    """What the converter left as each tensor-parallel rank saved it."""
    value = common.agreed([state["module"].get(name) for state in states])
    buffer = name in states[0]["buffer_names"]
    if not isinstance(value, RankValues) and (buffer or not isinstance(value, LazyTensor)):
        return value
    return Deferred.failing(
        UnsupportedError(
            f"ds_to_universal did not merge the tensor-parallel slices of {name}.",
            "Open the checkpoint that it was converted from, with split_dims=.",
            where,
        )
    )


def _optimizer(
    files: Files, state: dict[str, dict[str, Any]], shapes: Sequence[Sequence[Mapping[str, Any]]]
) -> dict[str, Any] | ReshardError:
    root = files.folder / "zero"
    kinds = {"exp_avg", "exp_avg_sq"}.union(*state.values())
    absent = [f"{n}/{k}.pt" for n, values in state.items() for k in sorted(kinds - values.keys())]
    if (root / _SETTINGS).kind() is None:
        absent.append(_SETTINGS)
    if absent:
        return damaged(root, f"these files are missing: {listing(absent)}")
    (saved,) = files.trees([root / _SETTINGS])
    ids = [key for group in saved["param_groups"] for key in group["params"]]
    if any(len(one) != len(ids) for one in shapes):
        return UnsupportedError(
            "the pipeline stages had different optimizer groups, and the settings of only one were "
            "kept.",
            MODEL_ALONE,
            root,
        )
    members = [{k: v for one in group for k, v in one.items()} for group in zip(*shapes)]
    # From stage 3, each sub-group's step is left beside the settings.
    leftovers = saved.get("optimizer_state_dict", {}).get("state", {})
    for key, names in zip(ids, members):
        for name in names if "step" in leftovers.get(key, {}) else ():
            state[name].setdefault("step", leftovers[key]["step"])
    return {"state": state, "param_groups": named_groups(saved["param_groups"], members)}
