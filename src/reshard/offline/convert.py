"""`convert`: open, shape, check, write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from reshard.core import notices, sizes, tree
from reshard.core.errors import MismatchError, UnsupportedError
from reshard.core.progress import Progress
from reshard.core.team import Alone, Team
from reshard.naming.choices import At
from reshard.naming.copies import Reader, Replicas, takes_first
from reshard.naming.renaming import Rename
from reshard.offline import (
    checkpoint,
    computing,
    destination,
    writing,
)
from reshard.offline.casting import float_type
from reshard.offline.opening import Despite
from reshard.offline.selection import Patterns, Selection
from reshard.offline.shaping import Content, Shaper, require_unchanged
from reshard.offline.steps import Which, meant_together
from reshard.storage import stream
from reshard.storage.locating import locate
from reshard.translation import spellings
from reshard.translation.records import STORED

_LEAST_MEMORY = 1 << 20


@dataclass(frozen=True)
class Conversion:
    """What `convert` returns.

    Attributes:
        format: The format that was written.
        nbytes: About how many bytes were written.
        left_out: The entries that the format cannot hold, such as the optimizer in safetensors.
            What `only=` and `drop=` removed is not listed.
        replaced: The class of each object that was written as plain data, by its dotted path.
        notes: Sentences for people, such as the translation that was applied, or damage in entries
            that were not written.
    """

    format: str
    nbytes: int
    left_out: list[str]
    replaced: dict[str, str]
    notes: list[str]


def convert(
    source: Any,
    dest: Any,
    to: Literal["dcp", "torch", "safetensors", "hf"] | None = None,
    *,
    step: Which = None,
    at: At = None,
    only: Patterns = None,
    drop: Patterns = None,
    flat: bool = False,
    as_is: bool = False,
    rename: Rename | None = None,
    dtype: Any = None,
    optimizer_keys: Literal["names", "ids"] | None = None,
    model: Any = None,
    optimizer_names: Any = None,
    units: Sequence[str] | None = None,
    split_dims: Mapping[str, int | None] | None = None,
    despite: Despite = None,
    replicas: Replicas = "equal",
    spelling: str | None = None,
    source_spelling: str | None = None,
    config_from: Any = None,
    dequantize: bool = False,
    adapter: Any = None,
    max_shard_size: int | str = "5GB",
    max_memory: int | str = stream.MEMORY_BYTES,
    force: bool = False,
    progress: Progress | None = None,
    storage_options: Mapping[str, Any] | None = None,
    _team: Team | None = None,
) -> Conversion:
    """Writes a checkpoint in another format, in bounded memory, and returns a `Conversion`.

    The output appears whole or not at all.

    Args:
        source: A file, a folder, a glob of per-rank files, a URL, or the result of `open`. It can
            also be a dict of lazy, numpy or torch tensors, or a state that this process holds in
            full. If it needs other `storage_options` than `dest`, pass `open(url,
            storage_options=...)`.
        dest: The path or URL to write.
        to: The format: `"dcp"`, `"torch"`, `"safetensors"`, or `"hf"` for a Hugging Face folder. By
            default the suffix of `dest` decides, and no suffix means `"dcp"`.
        step: Which step to read, if the source is a run's folder: a number, or `"best"`. By default
            the newest.
        at: Where the model is in the checkpoint, as a dotted path such as `"state.ema"`. It is
            needed when several entries could be the model. `{"model": ..., "optimizer": ...}`
            chooses the optimizer too.
        only: The entries, weights or globs to keep, as in `"model"` or `["layers.0", "*.bias"]`.
        drop: The entries, weights or globs to leave out, as in `"optimizer"` or `"value_head"`.
        flat: `True` writes the model's state dict alone, and not under the key `model`.
            `"safetensors"` and `"hf"` always do.
        as_is: `True` takes the entries and their names exactly as they are stored. It does not look
            for the model, or strip wrappers' prefixes.
        rename: New names for stored weights: a function from the old name to the new, or a dict.
            Its keys are names, prefixes of whole segments, or compiled regular expressions, as in
            `{"encoder": "backbone"}`. A new name of `None` skips the weight. Optimizer state and
            EMA copies are renamed too.
        dtype: Cast the floating-point weights, and EMA copies of them, to this dtype, such as
            `torch.bfloat16` or `"bf16"`. Optimizer state, counters, and quantised weights with
            their scales are not cast. Overflow is an error.
        optimizer_keys: `"names"`, which FSDP loads from DCP, or `"ids"`, which
            `optimizer.load_state_dict` takes. Changing them needs `model=`, unless the file has
            both. By default, names where they are known.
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
        replicas: `"first"` takes the lowest rank's copy of tensors that differ between ranks. By
            default, parameters that differ are an error, and a save keeps each rank's buffers and
            optimizer state.
        spelling: Write the weights with this library's names and layout, such as `"megatron"`.
            `to="hf"` implies `"hf"`, and `"stored"` turns translation off.
        source_spelling: Which library's names and layout the source has, such as `"meta"`. It is
            needed only when the files and the names fit more than one.
        config_from: The folder or URL with the model's `config.json`. By default the source's own
            is used. `to="hf"` takes the tokenizer from there too.
        dequantize: `True` turns quantised weights into plain floats: FP8, MXFP4, and torchao's
            weights and optimizer moments.
        adapter: The folder of a LoRA adapter to merge into the weights.
        max_shard_size: The largest file of `to="hf"`, in bytes or as text such as `"2GB"`.
        max_memory: The most tensor data to hold at once, in bytes or as text. The default is
            `"128MiB"`.
        force: `True` replaces what is at `dest`.
        progress: A function that is called with the bytes done and the bytes in all, for this rank.
            It may be called from any thread.
        storage_options: Passed to fsspec for a URL, such as credentials or an endpoint.
    """
    team, place = _team or Alone(), locate(dest, storage_options)
    kind = destination.format_of(place, to)
    target = destination.Destination(place, kind, force)
    memory = sizes.parse(max_memory, "max_memory", _LEAST_MEMORY)
    shard_bytes = sizes.parse(max_shard_size, "max_shard_size", 1)
    shaper = Shaper(
        place, kind, flat, as_is, float_type(dtype), optimizer_keys, spelling, shard_bytes
    )
    _check_options(shaper, at, rename, None if dequantize or adapter else config_from)
    hints = {"at": at, "model": model, "units": units, "split_dims": split_dims}
    hints |= {"optimizer_names": optimizer_names, "despite": despite}
    hints |= {"source_spelling": source_spelling, "config_from": config_from}
    prepared: list[tuple[Content, int | None]] = []
    source = meant_together(source, step, storage_options, team)

    @notices.on_rank(team.rank)
    def prepare() -> int:
        opened = checkpoint.opened(source, storage_options=storage_options, **hints)
        opened = replace(opened, reader=Reader(first=True)) if takes_first(replicas) else opened
        opened = shaper.chosen(opened, selection := Selection(only, drop), rename)
        opened = computing.applied(opened, dequantize, adapter, storage_options)
        content = shaper.content(opened, selection, rename)
        content.notes += [*opened.admitted.notes, *map(str, opened.problems)]
        if team.rank == 0:
            target.check(opened, content.root if kind == "hf" else None)
        prepared.append((content, opened.index.world_size))
        return opened.index.fingerprint

    if len(set(team.share(prepare))) > 1:
        raise MismatchError(
            "the ranks do not all see the same checkpoint here.",
            "Put it on storage that all ranks share, and do not save over it during the "
            "conversion.",
            source,
        )
    ((content, world_size),) = prepared
    nbytes, replaced = writing.write(target, content.root, team, memory, progress, world_size)
    records = {tree.dotted(path): name for path, name in replaced}
    return Conversion(kind, nbytes, content.left_out, records, content.notes)


def _check_options(shaper: Shaper, at: At, rename: Rename | None, config_from: object) -> None:
    spellings.require_known("spelling", shaper.spelling)
    keys, spelling = shaper.optimizer_keys, None if shaper.spelling == STORED else shaper.spelling
    if shaper.as_is:
        reshaping = {"at": at, "flat": shaper.flat, "rename": rename}
        require_unchanged({**reshaping, "optimizer_keys": keys, "spelling": spelling})
    if keys not in (None, "names", "ids"):
        raise UnsupportedError(
            f'optimizer_keys (--optimizer-keys) must be "names" or "ids", not {keys!r}.'
        )
    if config_from is not None and shaper.kind != "hf" and not spelling:
        raise UnsupportedError(
            "config_from (--config-from) is for a Hugging Face folder or a translation, and the "
            f"format is {shaper.kind}.",
            'Pass to="hf" (--to hf), or spelling= (--spelling).',
        )
