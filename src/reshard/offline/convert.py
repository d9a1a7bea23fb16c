"""`convert`: open, arrange, check, write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from reshard.core import notices, sizes, tree
from reshard.core.errors import MismatchError, UnsupportedError, listing
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Progress
from reshard.core.subclasses import packed
from reshard.core.team import Alone, Team
from reshard.formats.hugging_face.layouts import Part
from reshard.formats.hugging_face.writer import Folder
from reshard.formats.safetensors import torchao
from reshard.naming import evidence, names, stored_models
from reshard.naming.choices import At
from reshard.naming.copies import Reader, Replicas, takes_first
from reshard.naming.positions import is_imposed
from reshard.naming.renaming import Rename
from reshard.naming.stored_models import SeveralModels, SeveralNetworks
from reshard.naming.targets import MODEL, OPTIMIZER
from reshard.offline import (
    arrangement,
    assembling,
    checkpoint,
    computing,
    destination,
    lightning_layout,
    respelt,
    writing,
)
from reshard.offline.arrangement import Arranged
from reshard.offline.casting import Cast, float_type
from reshard.offline.export import Export
from reshard.offline.opening import Despite, Opened
from reshard.offline.renamed import renamed
from reshard.offline.selection import Patterns, Selection, with_selected_model
from reshard.offline.steps import Which, meant_together
from reshard.storage import stream
from reshard.storage.locating import locate
from reshard.translation import spellings
from reshard.translation.records import HF, STORED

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


@dataclass
class _Content:
    """The tree that is to be written."""

    root: tree.Node
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    world_size: int | None = None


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
    cast = float_type(dtype)
    reshaping = {"at": at, "flat": flat, "rename": rename, "optimizer_keys": optimizer_keys}
    spellings.require_known("spelling", spelling)
    reshaping["spelling"] = None if spelling == STORED else spelling
    _check_options(kind, as_is, reshaping, None if dequantize or adapter else config_from)
    tensors_only = kind in ("safetensors", "hf")
    prepared: list[Any] = []
    source = meant_together(source, step, storage_options, team)

    @notices.on_rank(team.rank)
    def prepare() -> int:
        hints = {"at": at, "model": model, "units": units, "split_dims": split_dims}
        hints |= {"optimizer_names": optimizer_names, "despite": despite}
        hints |= {"source_spelling": source_spelling, "config_from": config_from}
        opened = checkpoint.opened(source, storage_options=storage_options, **hints)
        opened = replace(opened, reader=Reader(first=True)) if takes_first(replicas) else opened
        if as_lightning := kind == "torch" and not (flat or as_is):
            as_lightning = lightning_layout.is_wanted(opened, place)
        opened = lightning_layout.with_model_chosen(opened) if as_lightning else opened
        selection = Selection(only, drop)
        if tensors_only and (rename or selection):  # the header has to follow the names
            opened = computing.folded(opened)
        opened = opened if as_is else with_selected_model(opened, selection)
        opened = computing.applied(opened, dequantize, adapter, storage_options)
        if kind == "hf" and (several := assembling.of(opened, place)):
            folder = several.planned(selection, rename, one_part)
            content = _Content(folder, several.left_out, folder.notes)
        else:
            content = shaped(opened, selection, rename, as_lightning=as_lightning)
        content.notes += [*opened.admitted.notes, *map(str, opened.problems)]
        if team.rank == 0:
            target.check(opened, content.root if kind == "hf" else None)
        prepared.append(replace(content, world_size=opened.index.world_size))
        return opened.index.fingerprint

    def one_part(part: Part, opened: Opened, unrenamed: Mapping[str, Any] | None) -> Folder:
        content = shaped(opened, Selection(), None, unrenamed=unrenamed, part=part)
        left_out = [f"Left out, as no tensor: {listing(content.left_out)}."] * bool(
            content.left_out
        )
        return replace(content.root, notes=[*content.notes, *left_out])

    def shaped(
        opened: Opened,
        selection: Selection,
        rename: Rename | None,
        *,
        unrenamed: Mapping[str, Any] | None = None,
        part: Part | None = None,
        as_lightning: bool = False,
    ) -> _Content:
        found, alone = opened.names, flat or tensors_only
        casting = Cast(cast, found.root)
        needs_model = alone or rename or optimizer_keys or found.choices.at or cast is not None
        tolerated = SeveralModels if opened.index.has_parts else SeveralNetworks
        is_model = kind == "hf" and not as_is
        weights, entry = (found.weights, found.model.label) if is_model else (found.root, "")
        export = Export(opened, part.within(place) if part else place, weights, entry, part)
        if as_is:
            _check_options(kind, as_is, {"optimizer_names": found.choices.optimizer_names}, None)
            content = _as_stored(opened, selection, casting, kind)
        else:
            if needs_model or reshaping["spelling"] or arrangement.has_model(found, tolerated):
                arranged = arrangement.arrange(found, selection, optimizer_keys)
                arranged = renamed(found, arranged, rename, whole=not alone)
            else:
                arranged = arrangement.as_stored(found, selection)
            selection.require_used(arranged.where)
            asked = export.request(spelling) if kind == "hf" else None
            asked = asked or respelt.request_for(opened, spelling)
            if is_respelt := asked.spelling not in (None, STORED):
                opened.require(arranged.weights)
                before = found.weights if rename else unrenamed
                arranged = respelt.arranged(arranged, asked, not alone, before)
            # Another config may not tie what the source's does.
            keep_ties = kind == "hf" and (is_respelt or opened.config_from is not None)
            content = _arranged(arranged, casting, alone, kind, keep_ties)
            opened.copies.require_one_state(content.root)
        opened.warn_of_copies(content.root)
        if as_lightning:
            content.root = lightning_layout.restored(content.root, found, bool(rename))
        content.notes += casting.notes()
        casting.require_scales(content.root, opened.index.where)
        opened.require(content.root)
        content.root = packed.mapped(content.root, lambda shown: shown)
        if kind == "safetensors":
            content.root = torchao.flattened(content.root)
        if kind == "hf":
            is_hf = not as_is and spelling in (None, HF)
            content.root = export.planned(content.root, is_hf, shard_bytes, cast)
            content.notes += content.root.notes
        return content

    if len(set(team.share(prepare))) > 1:
        raise MismatchError(
            "the ranks do not all see the same checkpoint here.",
            "Put it on storage that they share, and let no save replace it meanwhile.",
            source,
        )
    (content,) = prepared
    nbytes, replaced = writing.write(
        target, content.root, team, memory, progress, content.world_size
    )
    records = {tree.dotted(path): name for path, name in replaced}
    return Conversion(kind, nbytes, content.left_out, records, content.notes)


def _check_options(kind: str, as_is: bool, reshaping: dict[str, Any], config_from: object) -> None:
    if as_is and (given := [name for name, value in reshaping.items() if value]):
        raise UnsupportedError(
            f"as_is (--as-is) keeps the stored tree, which {listing(given)} would change.",
            "Pass one or the other.",
        )
    if (keys := reshaping.get("optimizer_keys")) not in (None, "names", "ids"):
        raise UnsupportedError(f'optimizer_keys is "names" or "ids", not {keys!r}.')
    if config_from is not None and kind != "hf" and not reshaping.get("spelling"):
        raise UnsupportedError(
            "config_from (--config-from) is for a Hugging Face folder or a translation, and the "
            f"format is {kind}.",
            'Pass to="hf" (--to hf), or spelling= (--spelling).',
        )


def _arranged(arranged: Arranged, cast: Cast, flat: bool, kind: str, keep_ties: bool) -> _Content:
    where, content = arranged.where, _Content({}, notes=arranged.notes)
    tensors_only = kind in ("safetensors", "hf")
    checked = stored_models.checked_weights(arranged.weights or {}, where, not tensors_only)
    weights = {name: cast(name, value) for name, value in checked.items()}
    optimizer = {} if arranged.optimizer is None else {OPTIMIZER: arranged.optimizer}
    if tensors_only:
        others = [name for name, value in weights.items() if not isinstance(value, LazyTensor)]
        content.left_out = [f"{MODEL}.{name}" for name in others]
        omitted = {*others, *(() if keep_ties else arranged.implied)}
        weights = {name: value for name, value in weights.items() if name not in omitted}
    if flat and len(weights) > 1 and getattr(weights.get(names.AVERAGED), "shape", None) == ():
        del weights[names.AVERAGED]  # so that the model itself can load the result
        content.left_out.append(f"{MODEL}.{names.AVERAGED}")
    said = evidence.of(arranged.weights)
    is_evident = flat or is_imposed(weights) == is_imposed(weights, said.keys)
    weights = replace(said, keys="" if is_evident else said.keys).on(weights)
    if flat:
        content.root = weights
        content.left_out += [*optimizer, *map(str, arranged.rest)]
    else:
        content.root = (
            ({MODEL: weights} if weights else {}) | optimizer | cast.copies(arranged.rest, checked)
        )
        if kind == "dcp" and (stored := arranged.stored_optimizer()) and not stored.by_name:
            content.notes.append(
                "The optimizer is keyed by position, which stock DCP cannot load into FSDP. To key "
                "it by name, pass --model pkg.mod:factory and --optimizer-keys names."
            )
    if not content.root:
        raise _nothing(where, flat)
    return content


def _as_stored(opened: Opened, selection: Selection, cast: Cast, kind: str) -> _Content:
    where = opened.index.where
    root = cast.wherever(selection.apply(opened.names.root, {}), _members(opened, cast))
    selection.require_used(where)
    if not root:
        raise _nothing(where, False)
    if kind == "torch" and not (selection or isinstance(opened.index.tree, dict)):
        stored = opened.index.tree
        root = tree.rebuilt(stored, root.items()) if tree.is_container(stored) else root["value"]
    if kind not in ("safetensors", "hf"):
        return _Content(root)
    content = _Content(evidence.gathered(root).on({}))
    for path, leaf in tree.leaves(tree.fetched(root)):
        if not isinstance(leaf, LazyTensor):
            content.left_out.append(tree.dotted(path))
        elif tree.dotted(path) in content.root:
            raise MismatchError(
                f"both a dotted key and a nested one are called {tree.dotted(path)}.",
                "Convert to torch or dcp, which keep them apart.",
                where,
            )
        else:
            content.root[tree.dotted(path)] = leaf
    if not content.root:
        raise _nothing(where, True)
    return content


def _members(opened: Opened, cast: Cast) -> set[tree.Path]:
    """The paths of the model's weights, if a cast needs them and one entry is the model."""
    with suppress(MismatchError):
        if cast.dtype is not None:
            return {path for path, _ in opened.names.model.members.values()}
    return set()


def _nothing(where: str, flat: bool) -> MismatchError:
    return MismatchError(
        "there is nothing to write"
        + (", since this output holds only a model's tensors" if flat else "")
        + ".",
        "See what `reshard inspect` shows, and check any --only and --drop against it.",
        where,
    )
