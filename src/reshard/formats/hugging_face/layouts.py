"""The parts of a diffusers pipeline or a sentence-transformers model, and the files of each."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from reshard.core.errors import DamageError, parsing
from reshard.formats.codecs import json_reader
from reshard.formats.hugging_face import files
from reshard.formats.hugging_face.files import CONFIG, MODULES, PIPELINE
from reshard.naming.targets import MODEL
from reshard.storage.places import Place

_SETTINGS = re.compile(
    r"(scheduler|guider|router|lstm|cnn|wordembedding|(whitespace|phrase)tokenizer|sentence_[\w-]+)"
    r"_config\.json|config_sentence_transformers\.json"
)
# These tell what a folder should hold, where it does not.
_WEIGHTLESS = re.compile(r".*(Tokenizer|Scheduler|Processor|FeatureExtractor|Guidance)\w*")
_WEIGHTED = re.compile(
    r"\w*(Transformer|StaticEmbedding)|CLIPModel|Dense|LayerNorm|CNN|LSTM|WordEmbeddings"
    r"|WeightedLayerPooling|SparseAutoEncoder"
)
_ROUTERS = ("Router", "Asym")
_LIBRARY = "sentence_transformers."


@dataclass(frozen=True)
class ModelPart:
    #: Its subfolder, or "" for the part that lies at the top.
    path: str
    #: Its name in the live model.
    module: str
    #: The name of its class.
    kind: str
    has_weights: bool
    #: The Python module that has its class, if the model comes with that.
    code: str = ""
    #: Whether it is loaded as a bare encoder, whatever head its config's `architectures` has.
    is_headless: bool = False

    @property
    def key(self) -> str:
        """Of its entry in the checkpoint."""
        return self.path.replace("/", "_") or MODEL

    @property
    def may_be_empty(self) -> bool:
        return self.kind == "Normalize" or bool(self.code and not self.has_weights)

    def within(self, folder: Place) -> Place:
        return folder / self.path if self.path else folder


@dataclass(frozen=True)
class PartList:
    folder: Place
    #: The name of the file that lists the parts.
    index: str
    parts: tuple[ModelPart, ...]
    #: The Python modules at the top that it names.
    code: tuple[str, ...] = ()

    @property
    def weighted(self) -> list[ModelPart]:
        return [part for part in self.parts if part.has_weights]

    def top_files(self) -> dict[str, bytes]:
        return files.with_code(self.folder, [self.index, *settings(self.folder)], self.code)


def of(folder: Place) -> PartList | None:
    """None for the folder of one model, or where some other program has a file of that name."""
    entries = folder.entries_if_folder()
    for name, parse in ((PIPELINE, _pipeline), (MODULES, _modules)):
        if entries.get(name) is not None:
            with parsing(folder / name, "list of a model's parts"):
                found = parse(folder, json_reader.read(folder / name))
            if found and found.parts:
                return found
    return None


def _pipeline(folder: Place, index: object) -> PartList | None:
    if type(index) is not dict:
        return None
    parts = []
    for name, value in index.items():
        if name[:1] != "_" and type(value) is list and list(map(type, value)) == [str, str]:
            path, (library, kind) = _inside(name), value
            has_weights = _has_weights(folder / path) or not _WEIGHTLESS.fullmatch(kind)
            code = library * ((folder / path / f"{library}.py").kind() == "file")
            parts.append(ModelPart(path, name, kind, has_weights, code))
    own = index.get("_class_name")
    return PartList(folder, PIPELINE, tuple(parts), (str(own[0]),) if type(own) is list else ())


def _modules(folder: Place, listed: object) -> PartList | None:
    keys = {"name", "path", "type"}
    if type(listed) is not list or not all(type(m) is dict and keys <= m.keys() for m in listed):
        return None
    parts: dict[str, ModelPart] = {}
    for module in listed:
        for part in _module(folder, _inside(module["path"]), str(module["name"]), module["type"]):
            parts.setdefault(part.path, part)
    code = tuple(part.code for part in parts.values() if part.code)
    return PartList(folder, MODULES, tuple(parts.values()), code)


def _module(folder: Place, path: str, name: str, reference: str) -> Iterator[ModelPart]:
    """One module and, if it is a router, those that it holds."""
    own = folder / path if path else folder
    source, _, kind = reference.rpartition(".")
    is_elsewhere = reference.startswith(_LIBRARY) or "--" in source
    has_weights = _has_weights(own) or bool(_WEIGHTED.fullmatch(kind))
    code = "" if is_elsewhere else source.replace(".", "/")
    yield ModelPart(path, name, kind, has_weights, code, kind == "Transformer" and _embeds(own))
    found = [own / file for file in ("router_config.json", CONFIG) if kind in _ROUTERS]
    for file in [file for file in found if file.kind() == "file"][:1]:
        router = json_reader.read(file)
        for route, members in router["structure"].items():
            for at, member in enumerate(members):
                if not _inside(member):
                    raise ValueError(f"{file.name} names its own folder")
                inner, called = _inside(posixpath.join(path, member)), f"sub_modules.{route}.{at}"
                yield from _module(folder, inner, f"{name}.{called}", router["types"][member])


def _embeds(folder: Place) -> bool:
    file = folder / "sentence_bert_config.json"
    task = json_reader.read(file).get("transformer_task") if file.kind() == "file" else None
    return task in (None, "feature-extraction")


def _inside(path: str) -> str:
    steps = [step for step in path.replace("\\", "/").split("/") if step not in ("", ".")]
    if path.startswith("/") or any(step.startswith(".") for step in steps):
        raise ValueError(f"{path!r} is no folder of the model")
    return "/".join(steps)


def _has_weights(folder: Place) -> bool:
    return folder.kind() == "folder" and any(map(files.WEIGHT_FILE.fullmatch, folder.entries()))


def settings(folder: Place) -> list[str]:
    """The files that configure a part, beside those that a transformers model has."""
    return [name for name, size in folder.entries().items() if size and _SETTINGS.fullmatch(name)]


def own_files(part: ModelPart, folder: Place) -> dict[str, bytes]:
    """Those files and its code. A class that comes with the model names its config as it likes."""
    entries = folder.entries() if part.code and part.path else {}
    free = [name for name, size in entries.items() if size and name.endswith(f"_{CONFIG}")]
    return files.with_code(folder, [*settings(folder), *free], [part.code] if part.code else [])


def old_files(folder: Place, paths: list[str], kept: list[str]) -> tuple[list[str], list[str]]:
    """The weights and the side files of the parts that are there, and of any at `paths`.

    Of the top they are the list of parts and its settings. That list is the first to go.
    """
    with suppress(DamageError):  # no reader finds its parts then
        paths = [*paths, *(part.path for layout in [of(folder)] if layout for part in layout.parts)]
    if not paths or folder.kind() != "folder":
        return [], []
    weights, sides = [], [name for name in (PIPELINE, MODULES) if (folder / name).kind()]
    sides += settings(folder)
    for path in dict.fromkeys(paths):
        if path and path not in kept and (inner := folder / path).kind() == "folder":
            weights += [f"{path}/{name}" for name in files.weights(inner, inner.entries())]
            sides += [f"{path}/{name}" for name in (*files.side_names(inner), *settings(inner))]
    return weights, sides
