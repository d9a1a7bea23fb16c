"""Finding the files of one DeepSpeed tag, and noticing which are missing."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from reshard.core.errors import MismatchError, ReshardError, StorageError, damaged, listing
from reshard.core.findings import Finding
from reshard.core.index import Index
from reshard.formats.frameworks import common
from reshard.formats.frameworks.producers import other_folders
from reshard.storage.places import Entries, Place

OWN = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt|layer_\d+.*model_states\.pt")
_ENGINE = r"(?:(?:bf16_)?zero_pp_rank_\d+_?)?mp_rank_(\d+)_(?:model|optim)_states\.pt"


@dataclass(frozen=True)
class ModelRank:
    """What one tensor-parallel rank saved, put together from its data-parallel ranks."""

    kind: str
    weights: dict[str, Any]
    optimizer: dict[str, Any] | ReshardError | None = None
    extras: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    problems: Sequence[Finding] = ()
    #: The module's own weights, where they should be the masters among `weights`, rounded.
    copies: Mapping[str, Any] = field(default_factory=dict)


def tag_folder(folder: Place, entries: Entries) -> tuple[Place, Entries] | None:
    """The folder that holds the files: this one, or the tag that `latest` names."""
    if any(map(OWN.fullmatch, entries)):
        return folder, entries
    for tracker in ("latest", "latest_universal"):
        # Other trainers keep a whole checkpoint under the name `latest`.
        if 0 < (entries.get(tracker) or 0) < 256:
            tag = common.read_tag(folder / tracker)
            if found := _holding(folder / tag):
                return found
    usual = r"global_step\d+(_universal)?|checkpoint"
    folders = [name for name in entries if entries[name] is None and re.fullmatch(usual, name)]
    tags = [found for name in folders if (found := _holding(folder / name))]
    for name in other_folders(entries):
        with suppress(StorageError):  # someone else's folder, such as lost+found
            if name not in folders and (found := _holding(folder / name)):
                tags.append(found)
    tracker = "latest" if entries.get("latest") else "latest_universal"
    if entries.get(tracker) and (tags or "zero_to_fp32.py" in entries or tracker != "latest"):
        tag = common.read_tag(folder / tracker)
        raise damaged(folder, f"the file {tracker} names the tag {tag}, whose files are missing")
    if len(tags) > 1:
        raise MismatchError(
            "there are several DeepSpeed tags, and no `latest` file that names one: "
            f"{listing((tag.name for tag, _ in tags))}.",
            "Open the folder of the one that you want.",
            folder,
        )
    return tags[0] if tags else None


def _holding(folder: Place) -> tuple[Place, Entries] | None:
    entries = folder.entries_if_folder()
    return (folder, entries) if any(map(OWN.fullmatch, entries)) else None


class Files:
    """The files of one tag. Each is read once."""

    def __init__(self, folder: Place, entries: Entries) -> None:
        self.folder, self.entries = folder, entries
        self._read: dict[str, Index] = {}

    @property
    def opened(self) -> list[Index]:
        return list(self._read.values())

    def trees(self, places: Sequence[Place]) -> list[Any]:
        fresh = [place for place in places if place.path not in self._read]
        self._read.update(zip((place.path for place in fresh), common.read_each(fresh)))
        return [self._read[place.path].tree for place in places]

    def model_parallel_ranks(self) -> range:
        claimed = self.model_states(0)[0].get("mp_world_size") or 1
        return range(max(claimed, max(common.numbered(self.entries, _ENGINE)) + 1))

    def model_states(self, mp_rank: int) -> list[dict[str, Any]]:
        """One file, or under stage 3 one for each data-parallel rank."""
        tail = f"mp_rank_{mp_rank:02d}_model_states.pt"
        found = common.numbered(self.entries, rf"zero_pp_rank_(\d+)_?{tail}")
        if not found:
            if tail not in self.entries:
                raise damaged(self.folder, f"the file {tail} of rank {mp_rank} is missing")
            return self.trees([self.folder / tail])
        (first,) = self.trees([self.folder / found[min(found)]])
        # The universal converter may copy only some of them, and needs none but the first.
        size = None if "zero" in self.entries else self._partitions(mp_rank)
        size = size or first.get("dp_world_size")
        if "zero" in self.entries and not first.get("frozen_param_shapes"):
            size = 1
        return self.trees(
            common.rank_files(self.folder, found, lambda rank: f"zero_pp_rank_{rank}_{tail}", size)
        )

    def optimizer_states(self, mp_rank: int) -> list[dict[str, Any]]:
        """Each data-parallel rank's partition, or nothing if all the files are gone."""
        prefix, found = self._optimizer_files(mp_rank)
        if not found:
            return []
        size, tail = self._partitions(mp_rank), f"mp_rank_{mp_rank:02d}_optim_states.pt"
        places = common.rank_files(self.folder, found, lambda r: f"{prefix}{r}_{tail}", size)
        states = [saved["optimizer_state_dict"] for saved in self.trees(places)]
        for place, state in zip(places, states):
            if _partition_count(state) != size:
                raise damaged(
                    place, f"it is not from the same save as rank 0's file, which had {size} ranks"
                )
        return states

    def _partitions(self, mp_rank: int) -> int | None:
        _, found = self._optimizer_files(mp_rank)
        if not found:
            return None
        (first,) = self.trees([self.folder / found[min(found)]])
        return _partition_count(first["optimizer_state_dict"])

    def _optimizer_files(self, mp_rank: int) -> tuple[str, dict[int, str]]:
        tail = rf"(\d+)_?mp_rank_{mp_rank:02d}_optim_states\.pt"
        plain = common.numbered(self.entries, f"zero_pp_rank_{tail}")
        bf16 = common.numbered(self.entries, f"bf16_zero_pp_rank_{tail}")
        if plain and bf16:
            raise damaged(self.folder, "it mixes the files of a bf16 save with those of another")
        return ("bf16_zero_pp_rank_", bf16) if bf16 else ("zero_pp_rank_", plain)


def _partition_count(state: Mapping[str, Any]) -> int:
    counts = state["partition_count"]
    return max(counts) if isinstance(counts, list) else counts
