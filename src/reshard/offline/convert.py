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
    """What `convert` did."""

    format: str
    #: About how many bytes were written.
    nbytes: int
    #: The entries that the output has no room for. What `only=` and `drop=` took is not listed.
    left_out: list[str]
    #: The objects that were written as plain data: each one's class, by its dotted path.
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
    """Write a checkpoint in another format, streamed. The output appears whole or not at all.

    Args:
        source: A path, a URL, an opened checkpoint, or a tree of lazy, numpy or torch tensors.
        dest: A path or a URL.
        to: The format. By default the suffix of `dest` decides, and without one it is "dcp".
        step, at, model, optimizer_names, units, split_dims, despite: As for `reshard.open`.
        only, drop: Entries, weights or globs to keep, and to leave out.
        flat: Write the model alone, with no nesting. safetensors and "hf" always do.
        as_is: Keep the tree and its names as they are stored.
        rename: New names for weights, as for `reshard.load`. Optimizers and averages follow.
        dtype: Cast the floating-point weights. Counters and optimizer state are never cast.
        optimizer_keys: Insist on names or on ids. By default, names where they are known.
        replicas: "first" takes the lowest rank's copy of weights and optimizer state that differ.
        spelling: That of the output. to="hf" implies "hf", and "stored" translates nothing.
        source_spelling, dequantize, adapter: As for `reshard.open`.
        config_from: The folder with the config and the tokenizer, if not the source's.
        max_shard_size: For "hf": bytes, or text such as "2GB".
        max_memory: The most tensor data to hold at once.
        force: Replace what is at `dest`.
        progress: Called with the bytes done and the bytes in all.
        storage_options: Passed to fsspec for each URL.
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
