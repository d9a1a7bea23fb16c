"""Reading a model in several parts as one checkpoint, with an entry for each that has weights."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from reshard.core.errors import DamageError, UnsupportedError
from reshard.core.findings import Finding
from reshard.core.index import Index
from reshard.formats import hugging_face
from reshard.formats.frameworks import common
from reshard.formats.hugging_face import files, layouts
from reshard.formats.hugging_face.layouts import ModelPart
from reshard.naming import evidence
from reshard.storage.places import Place

#: What diffusers' `EMAModel` adds to the config of the model that it averages.
AVERAGING = frozenset(
    {"optimization_step", "update_after_step", "use_ema_warmup", "decay", "min_decay"}
    | {"inv_gamma", "power"}
)


def read(folder: Place) -> Index | None:
    """A Hugging Face folder. Where only the part at the top has weights, they are the tree."""
    found, problems = entries(folder)
    if found:
        whole = Index({}, hugging_face.FORMAT, str(folder), problems=problems, has_parts=True)
        return common.combined(whole, found)
    if (index := hugging_face.read(folder)) is None:
        return None
    with suppress(DamageError):  # it is among the problems
        if (layout := layouts.of(folder)) and layout.weighted:
            index = _as_part(index, layout.weighted[0])
    return replace(index, problems=(*index.problems, *problems))


def entries(folder: Place) -> tuple[dict[str, Index], tuple[Finding, ...]]:
    """The parts that a folder lists, if one in a subfolder has weights, and what else it lacks."""
    try:
        layout = layouts.of(folder)
    except DamageError as error:
        if (folder / files.PIPELINE).kind():
            raise
        return {}, (Finding(error),)
    if layout is None:
        return {}, ()
    others = (part for part in layout.parts if not (part.has_weights or part.may_be_empty))
    lacking = tuple(Finding(missing(part, folder)) for part in others if is_empty(part, folder))
    if not any(part.path for part in layout.weighted):
        return {}, lacking
    hugging_face.require_finished(folder)
    return {part.key: _entry(part, folder) for part in layout.weighted}, lacking


def in_subfolders(folder: Place) -> dict[str, Index]:
    """The models that the hook of a training script has saved, each to a folder of its own."""
    return _below(folder, _holds_model)


def named_adapters(folder: Place) -> dict[str, Index]:
    """peft saves each adapter that is not called "default" to a subfolder of its name."""
    return _below(folder, lambda inner: files.ADAPTER_CONFIG in inner.entries())


def _below(folder: Place, is_wanted: Callable[[Place], bool]) -> dict[str, Index]:
    inner = sorted(name for name, size in folder.entries().items() if size is None)
    return {
        name: _entry(ModelPart(name, name, "", True), folder)
        for name in inner
        if name[0] != "." and is_wanted(folder / name)
    }


def _holds_model(folder: Place) -> bool:
    """Also one that has lost its config, or its weights. An adapter is none."""
    names = [name for name in folder.entries() if not files.is_adapters(name)]
    described = hugging_face.config_in(folder).keys() if files.CONFIG in names else set()
    return bool(described & {"_class_name", "model_type"}) or any(
        name.startswith("diffusion_pytorch_model") for name in names
    )


def averaging(folder: Place) -> dict[str, object]:
    """The settings of the average in a folder. Empty for a model."""
    config = hugging_face.config_in(folder) if (folder / files.CONFIG).kind() == "file" else {}
    return {key: config[key] for key in sorted(AVERAGING)} if config.keys() >= AVERAGING else {}


def _entry(part: ModelPart, folder: Place) -> Index:
    """A part that cannot be read leaves the others readable."""
    try:
        if (index := weights(part.within(folder))) is None:
            raise missing(part, folder)
    except (DamageError, UnsupportedError) as error:
        return common.lost(error)
    return _as_part(index, part)


def _as_part(index: Index, part: ModelPart) -> Index:
    if part.module == part.key:
        return index
    return replace(index, tree=replace(evidence.of(index.tree), part=part.module).on(index.tree))


def weights(folder: Place) -> Index | None:
    """One part's. Where it has only a variant, such as `model.fp16.safetensors`, it is that."""
    if folder.kind() != "folder":
        return None
    if index := hugging_face.read(folder, alone=False):
        return index
    names = [name for name in folder.entries() if files.WEIGHT_FILE.fullmatch(name)]
    for suffix in (".safetensors", ".bin"):
        if len(found := [name for name in names if name.endswith(suffix)]) == 1:
            return hugging_face.read_variant(folder / found[0])
    return None


def is_empty(part: ModelPart, folder: Place) -> bool:
    own = part.within(folder)
    return own.kind() != "folder" or not own.entries()


def missing(part: ModelPart, folder: Place) -> DamageError:
    what = "weights that reshard reads" if part.has_weights else "files"
    return DamageError(
        f"its part {part.key} has no {what}.", "Copy or download that part again.", folder
    )
