"""A `StorageReader` through which stock `dcp.load` reads any checkpoint that reshard can open.

DCP asks a reader for its keys before it shows what it wants, and matching needs all the wanted
names at once. So the reader accepts every key, and does the whole load when it meets the planner.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from reshard.core import torch_bridge, tree
from reshard.core.errors import MismatchError, UnsupportedError, count, listing
from reshard.core.index import Index
from reshard.core.lazy import LazyTensor
from reshard.core.revive import allowed_classes
from reshard.core.team import Alone, attempt
from reshard.core.tree import Path, dotted
from reshard.integrations.requests import answer, flattened
from reshard.naming import evidence, lookup
from reshard.naming.choices import At, Choices
from reshard.naming.copies import Reader
from reshard.naming.targets import MODEL
from reshard.offline.opening import Despite, Opened
from reshard.training.layouts.tensors import local_of
from reshard.training.loading import report, sources
from reshard.training.loading.plan import Plan
from reshard.training.loading.restore_values import Rebuilder
from reshard.training.saving import in_flight
from reshard.training.transport import devices, exchange, teams, transfer

# reshard fills the tensors itself, so a planner's own versions of these would never run.
_BYPASSED = (
    "create_local_plan",
    "finish_plan",
    "lookup_tensor",
    "transform_tensor",
    "resolve_tensor",
    "commit_tensor",
)


class StorageReader(dcp.StorageReader):
    """Lets stock `dcp.load` read a checkpoint of any format.

    Use it as `dcp.load(state_dict, storage_reader=reshard.StorageReader(source))`. As always with
    `dcp.load`, stored names that the state dict lacks are ignored, and errors arrive inside a
    `CheckpointException`. A planner that transforms tensors is refused.

    Args:
        source: A path, a URL, or the result of `open`. A `checkpoint_id` that is passed to
            `dcp.load` replaces it.
        at: Maps dotted paths of the state dict to those of the checkpoint, as in `{"model":
            "state.ema"}`. A single path is the model's.
        optimizer_names: For optimizer state that is keyed by id: the stored name of each parameter,
            in the order of the saved groups. `"position"` says instead that the model's parameters
            are still in the saved order. For several optimizers, pass a dict of these by entry.
        allow: The classes that may be rebuilt from the file's pickles, as in `[MyConfig]`. That
            runs their code.
        despite: Suspected problems that you know to be false alarms, as in `["mixed-saves"]`. The
            error gives the name to pass. Proven damage cannot be overridden.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
    """

    def __init__(
        self,
        source: object = None,
        *,
        at: At = None,
        optimizer_names: object = None,
        allow: Iterable[Any] | None = None,
        despite: Despite = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._source = source
        self._options: dict[str, Any] = {"despite": despite, "storage_options": storage_options}
        self._choices = Choices({MODEL: at} if isinstance(at, str) else at or {}, optimizer_names)
        self._allow = allowed_classes(allow)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._source = self._source if checkpoint_id is None else checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def read_metadata(self) -> dcp.Metadata:
        alone = in_flight.team_after(None, collective=False)
        opened = sources.open_source(self._source, alone, **self._options).opened
        if opened is None:
            raise UnsupportedError(
                "StorageReader takes a path, a URL or an opened checkpoint.",
                "Pass one to it, or to dcp.load as checkpoint_id=.",
            )
        self._index, self._opened = opened.admitted, opened
        at = {**opened.choices.at, **self._choices.at}
        # DCP compares shapes with what is listed, so a key that `at` leads elsewhere is left out.
        moved = tuple(f"{key}." for key, place in at.items() if key != place)
        root = self._index.tree
        # So is a declared tie, which may be a view of another shape.
        stored = [(at, leaf) for at, leaf in flattened(root) if not evidence.is_tie(root, at)]
        found = {path: leaf for path, leaf in stored if not f"{dotted(path)}.".startswith(moved)}
        items = _Accepting({dotted(path): _described(leaf) for path, leaf in found.items()})
        return dcp.Metadata(items, planner_data={dotted(path): path for path in found})

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return replace(plan, storage_data=dist.get_rank() if dist.is_initialized() else 0)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        """DCP does not tell a reader its group, so the ranks find each other through the plans."""
        among = tuple(plan.storage_data for plan in plans), teams.fresh_name()
        return [replace(plan, storage_data=among) for plan in plans]

    def read_data(self, plan: dcp.LoadPlan, planner: object) -> Future[None]:
        team = teams.team_among(*plan.storage_data)
        opened = replace(self._opened.sampled, reader=Reader(team.rank, team.size))
        work, values = attempt(team, lambda: self._planned(planner, opened))
        exchange.run(team, transfer.batches(work.wants), ())
        for item in plan.items:
            if item.dest_index.fqn in values:
                _hand_over(planner, item, values.pop(item.dest_index.fqn))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _planned(self, planner: Any, opened: Opened) -> tuple[Plan, dict[str, Any]]:
        """This rank's copies, checked, and its values that are not tensors."""
        paths = _paths(planner)
        asked = [(path, planner.state_dict[key]) for key, path in paths.items()]
        # The order of a model's names is evidence, so those of other ranks go in their places.
        order = {
            dotted(at): n for n, (at, _) in enumerate(tree.leaves(planner.original_state_dict))
        }
        every = [*asked, *_held_elsewhere(planner)]
        wanted = tree.nest(sorted(every, key=lambda pair: order.get(dotted(pair[0]), len(order))))
        work = Plan(self._index.where, self._opened.allow | self._allow)
        work.copies = opened.copies
        answered = answer(opened.names, self._choices, wanted, paths.values())
        answers = answered.found
        values, missing = {}, []
        for key, path in paths.items():
            target = planner.state_dict[key]
            if path not in answers:
                missing += [] if path in answered.kept else [key]
            elif isinstance(target, torch.Tensor):
                label, stored = answers[path][:2]
                if isinstance(stored, int | float):  # a step count, in older files
                    stored = work.tensor(stored, label).astype(target.dtype)
                work.fill(local_of(target, key), key, stored, label)
            else:
                with work.collecting():
                    values[key] = Rebuilder(work)(answers[path].node, answers[path].label)
        if missing and not (planner.allow_partial_load and answers):
            work.findings.refuse(_lacking(self._index, missing))
        work.check_source(opened.admitted.tree)
        exchange.run(Alone(), work.check_batches(), ())
        report.judge([work.findings], work.where, True, self._index.problems).warn()
        devices.synchronize()
        return work, values


class _Accepting(dict):
    """Lists the stored keys, and takes any other for a value that will be looked for later."""

    def __contains__(self, key: object) -> bool:
        return True

    def __missing__(self, key: str) -> dcp.BytesStorageMetadata:
        return dcp.BytesStorageMetadata()


def _lacking(index: Index, keys: list[str]) -> MismatchError:
    return MismatchError(
        f"nothing in the checkpoint matches {count(len(keys), 'key')}: {listing(keys)}.",
        f"{lookup.contents(index.tree)} Say where an entry is with at=, or pass "
        "planner=DefaultLoadPlanner(allow_partial_load=True) to leave these as they are.",
        index.where,
    )


def _described(leaf: object) -> dcp.BytesStorageMetadata | dcp.TensorStorageMetadata:
    # DCP would compare the shapes itself, but one element may go into a scalar, and a weight
    # with none has a better error.
    if not isinstance(leaf, LazyTensor) or leaf.shape in ((0,), (1,)):
        return dcp.BytesStorageMetadata()
    size = torch.Size(leaf.shape)
    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * leaf.ndim), size)
    properties = TensorProperties(torch_bridge.torch_dtype(leaf.dtype))
    return dcp.TensorStorageMetadata(properties, size, [chunk])


def _paths(planner: Any) -> dict[str, Path]:
    """Where each flat key lies in the state dict. One that the planner renamed stands alone."""
    default = dcp.DefaultLoadPlanner
    if own := [m for m in _BYPASSED if getattr(type(planner), m, None) is not getattr(default, m)]:
        raise UnsupportedError(
            f"{type(planner).__name__} has its own {listing(own)}, which reshard.StorageReader "
            "would never call.",
            "Use the default planner, or convert the checkpoint to DCP and read that with DCP's "
            "own reader.",
        )
    known = {dotted(path): path for path in planner.mappings.values()}
    return {key: known.get(key, (key,)) for key in planner.state_dict}


def _held_elsewhere(planner: Any) -> list[tuple[Path, Any]]:
    """DCP asks only for tensors with a shard on this rank, but matching needs every shape."""
    return [
        (tuple(map(str, path)), leaf)
        for path, leaf in tree.leaves(planner.original_state_dict)
        if isinstance(leaf, ShardedTensor)
        and not leaf.local_shards()
        and dotted(path) not in planner.state_dict
    ]


def _hand_over(planner: Any, item: dcp.ReadItem, value: object) -> None:
    """DCP's paths have text for integer keys, so it would put the value beside the stale one."""
    path = planner.mappings.get(item.dest_index.fqn, ())
    holder = node = planner.original_state_dict
    keys = []
    for step in path:
        if not isinstance(node, dict | list):
            break
        key = step
        if isinstance(node, dict) and step not in node:
            key = next((live for live in node if str(live) == step), None)
        if key is None:
            break
        keys.append(key)
        holder, node = node, node[key]
    if len(keys) == len(path) and keys != list(path):
        holder[keys[-1]] = value
    else:
        torch.save(value, buffer := io.BytesIO())
        buffer.seek(0)
        planner.load_bytes(item, buffer)
