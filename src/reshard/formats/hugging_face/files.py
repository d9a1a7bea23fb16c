"""Which files of a Hugging Face folder are the model's: its weights, and what goes beside them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from reshard.core import limits
from reshard.core.errors import DamageError, parsing
from reshard.formats.codecs import json_reader
from reshard.storage.places import Entries, Place

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
#: The lists of a model's parts: diffusers', and sentence-transformers'.
PIPELINE, MODULES = "model_index.json", "modules.json"
#: What transformers, diffusers, open_clip and peft look for, in the order in which they look.
USUAL = [
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "open_clip_model.safetensors",
    "adapter_model.safetensors",
    "adapter_model.bin",
]
INDEX = ".index.json"
#: Any file of weights that those libraries load from a folder. `variant` is as in `model.fp16.*`,
#: and `rank` as torch's `HuggingFaceStorageWriter` has it.
WEIGHT_FILE = re.compile(
    r"(?P<rank>shard-\d+-)?"
    r"(?P<stem>(open_clip_)?(diffusion_)?(pytorch_|flax_|tf_|adapter_)?model)"
    r"(?P<variant>\.[\w-]+?)??(?P<part>-\d+-of-\d+)?(?P<late>\.[\w-]+)??"
    r"(?P<suffix>\.(safetensors|bin|h5|msgpack))(?P<index>\.index(\.[\w-]+)?\.json)?"
)
_TEMPLATES = "additional_chat_templates"
QUANTIZATION = re.compile(r"(quant|quantize|quantization|hf_quant|compression)_config\.json")
_CONFIGS = re.compile(rf"((adapter|generation)_)?config\.json|{QUANTIZATION.pattern}")
# The files of a group are read together, so an export takes all of a group from one folder.
_GROUPS = (
    _CONFIGS,
    re.compile(
        r"(tokenizer(\.[\d.]+)?|tokenizer_config|special_tokens_map|added_tokens|tekken)\.json"
        r"|(normalizer|emoji|byte_maps|word_shape|word_pronunciation|chat_template)\.json"
        r"|(\w+_)?vocab(-src|-tgt)?\.(json|txt)|(merges|dict)\.txt|bpe\.codes|\w+\.tokenizer"
        r"|(tokenizer|spiece|sentencepiece|spm|tiktoken)[\w.]*\.model[\w.]*|[\w-]+\.(tiktoken|spm)"
        rf"|chat_template\.jinja|{_TEMPLATES}/[^/]+\.jinja"
    ),
    re.compile(r"((video_)?(pre)?processor|audio_tokenizer)_config\.json"),
)
# Only a tokenizer that has such a file asks for it, so an old one mixes with no other tokenizer.
# It may as well be the user's, such as label_vocab.json.
_FREELY_NAMED = re.compile(r"\w+_vocab\..*|dict\.txt|.*\.(tokenizer|tiktoken|spm)")
_RELATIVE_IMPORT = re.compile(
    r"^[ \t]*from[ \t]+(\.+)([\w.]*)[ \t]+import[ \t]+(\([^)]*\)|.*)", re.MULTILINE
)


def parse_config(data: bytes, where: object) -> dict[str, Any]:
    with parsing(where, "configuration"):
        return dict(json_reader.parse(data, unique=False))


def side_names(folder: Place) -> list[str]:
    """The configuration, tokenizer and processor files in a folder."""
    entries = folder.entries()
    names = _files(entries)
    if entries.get(_TEMPLATES, 0) is None:
        names += [f"{_TEMPLATES}/{name}" for name in _files((folder / _TEMPLATES).entries())]
    return [name for name in names if _group(name)]


def side_files(folder: Place) -> dict[str, bytes]:
    return with_code(folder, side_names(folder))


def with_code(folder: Place, names: Iterable[str], modules: Iterable[str] = ()) -> dict[str, bytes]:
    """These files, `modules` and the code that the files name, with the modules that it imports."""
    found = {name: _read(folder / name) for name in names}
    wanted = [*modules, *(one for name, data in found.items() for one in _named_code(name, data))]
    while wanted:
        module = wanted.pop()
        for name in (f"{module}.py", f"{module}/__init__.py"):
            if name not in found and (folder / name).kind() == "file":
                found[name] = _read(folder / name)
                wanted += _imported(name, found[name])
    return found


def overlaid(under: Mapping[str, bytes], over: Mapping[str, bytes]) -> dict[str, bytes]:
    """The files `over`, and of `under` the groups that `over` has nothing of."""
    gone = displaced(under, over)
    return {name: data for name, data in under.items() if name not in gone} | dict(over)


def without_configs(side: Mapping[str, bytes]) -> dict[str, bytes]:
    """The tokenizer and the processor."""
    return {name: data for name, data in side.items() if not _CONFIGS.fullmatch(name)}


def displaced(old: Collection[str], new: Collection[str]) -> list[str]:
    """The old side files that would mix with the new ones."""
    groups = {_group(name) for name in new if not _FREELY_NAMED.fullmatch(name)} - {None}
    stale = (name for name in old if name not in new and _group(name) in groups)
    return [name for name in stale if not _FREELY_NAMED.fullmatch(name)]


def _group(name: str) -> re.Pattern[str] | None:
    return next((group for group in _GROUPS if group.fullmatch(name)), None)


def _files(entries: Entries) -> list[str]:
    return [name for name, size in entries.items() if size is not None]


def _read(file: Place) -> bytes:
    limits.check(file, "the size of the file", file.size(), limits.JSON_BYTES)
    return file.read()


def _named_code(name: str, data: bytes) -> Iterator[str]:
    """The modules of `auto_map` and `custom_pipelines`, unless they say `other/repo--module`."""

    def within(node: object, is_named: bool) -> Iterator[str]:
        if isinstance(node, dict):
            for key, value in node.items():
                yield from within(value, is_named or key in ("auto_map", "impl"))
        elif isinstance(node, list):
            for value in node:
                yield from within(value, is_named)
        elif is_named and isinstance(node, str) and re.fullmatch(r"\w+(-\w+)*(\.\w+)+", node):
            yield node.rpartition(".")[0].replace(".", "/")

    if name.endswith(CONFIG) and (b'"auto_map"' in data or b'"custom_pipelines"' in data):
        with parsing(name, "configuration"):
            yield from within(json_reader.parse(data, unique=False), False)


def _imported(name: str, code: bytes) -> Iterator[str]:
    """The modules that a file imports relatively, which is how a model's code must do it."""
    for dots, module, names in _RELATIVE_IMPORT.findall(code.decode(errors="replace")):
        above = [".."] * (len(dots) - 1)
        base = posixpath.join(posixpath.dirname(name), *above, *module.split("."))
        members = re.findall(r"(?:^|[(,])\s*(\w+)", re.sub("#.*", "", names))
        for path in map(posixpath.normpath, [base, *(posixpath.join(base, m) for m in members)]):
            if not path.startswith("."):
                yield path


def weights(folder: Place, entries: Entries) -> list[str]:
    """The folder's files of weights, in an order in which they can be removed.

    What readers prefer goes last, so that no older set comes to light on the way.
    """
    found = {name: m for name in _files(entries) if (m := WEIGHT_FILE.fullmatch(name))}
    # A plain model.bin or model.h5 is some other program's, such as CTranslate2's or Keras's.
    found = {n: m for n, m in found.items() if m["stem"] != "model" or is_safetensors(n)}

    def turn(name: str) -> tuple[int, int]:
        match = found[name]
        whole, is_variant = match["stem"] + match["suffix"], match["variant"] or match["late"]
        rank = USUAL.index(whole) if whole in USUAL and not is_variant else len(USUAL)
        return -rank, 0 if match["index"] else 1 if match["part"] else 2

    ordered = []
    for name in sorted(found, key=turn):
        listed = _listed(folder / name) if found[name]["index"] else set()
        ordered += [one for one in _files(entries) if one in listed and one not in found]
        ordered.append(name)
    return list(dict.fromkeys(ordered))


def _listed(index: Place) -> set[str]:
    with suppress(DamageError), parsing(index, "Hugging Face index"):
        homes = json_reader.read(index)["weight_map"].values()
        return {name for name in homes if name.endswith((".safetensors", ".bin"))}
    return set()


def has_whole_set(entries: Entries) -> bool:
    """Whether there is one of the files that a writer gives its name last."""
    has_weights = any(name in entries or name + INDEX in entries for name in USUAL)
    return has_weights or has_only_parts(entries)


def has_only_parts(entries: Entries) -> bool:
    """Whether readers find a model here that has nothing but its list of parts at the top."""
    has_own = CONFIG in entries or any(map(WEIGHT_FILE.fullmatch, entries))
    is_listed = MODULES in entries and None in entries.values()
    return PIPELINE in entries or (is_listed and not has_own)


def is_safetensors(name: str) -> bool:
    """Whether it is such a file, or the index of some."""
    return name.endswith(".safetensors") or ".safetensors.index." in name


def is_adapters(name: str) -> bool:
    return name.startswith("adapter_")
