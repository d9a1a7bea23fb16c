"""transformers' own rules between memory and disk. No other module touches its private API.

The rules are asked of a model without data: a bare copy of a live one, or a twin, which is built
from a config on the meta device and so shows what that config needs.
"""

from __future__ import annotations

import copy
import json
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from reshard.core.errors import ReshardError, UnsupportedError
from reshard.naming.names import plain
from reshard.naming.renaming import twice
from reshard.translation import fitting, recording, terms
from reshard.translation.edits import Shapes, Translation
from reshard.translation.fitting import Misfit
from reshard.translation.records import Config
from reshard.translation.terms import Term

if TYPE_CHECKING:
    import torch

# Settings that choose kernels, which may be fetched and run, and have no bearing on the weights.
_KERNELS = re.compile(r"(attn|experts)_implementation")
# A config comes from a file. No model has nearly this many layers, or experts in a layer.
_COUNTS, _MOST = re.compile(r"layer|depth|blocks|experts"), 4096
# Each byte of a tensor before transformers sets it, so that one which it passes over shows.
_UNSET = 0xFB
_UNTRANSLATED = 'To go on without translating, pass spelling="stored" (--spelling stored).'


class Unavailable(UnsupportedError):
    """transformers is not installed, does not know the model, or has moved its private API."""


@contextmanager
def _asking(what: str) -> Iterator[Any]:
    """Yields transformers. Whatever fails in it becomes an error that says what was asked."""
    try:
        library = import_module("transformers")
        import_module("torch")
    except ImportError:
        install = ["Install them: pip install transformers torch.", _UNTRANSLATED]
        raise Unavailable(f"reshard needs transformers and torch {what}.", install) from None
    try:
        yield library
    except ReshardError:
        raise
    except Exception as error:
        moved = isinstance(error, ImportError | AttributeError | TypeError)
        remedy = "Its private API may have moved. Upgrade reshard, or install transformers 5.27."
        raise Unavailable(
            f"transformers {library.__version__} failed when reshard asked it {what}: "
            f"{type(error).__name__}: {str(error).strip():.300}",
            [remedy] * moved + [_UNTRANSLATED],
        ) from error


def is_model(module: object) -> bool:
    """Whoever has such a model has imported its base class."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, base)


def _class_of(model: object) -> type:
    """FSDP2 gives a module a subclass of its own making."""
    return next(c for c in type(model).__mro__ if not c.__module__.startswith("torch."))


def configs_of(model: Any, dtype: str | None) -> tuple[Config, Config]:
    """What `save_pretrained` would write to config.json and generation_config.json."""
    with _asking("for the model's config"):
        config = json.loads(model.config.to_json_string())
        config["architectures"] = [_class_of(model).__name__]
        config |= {"dtype": dtype} if dtype else {}
        generation = getattr(model, "generation_config", None) if model.can_generate() else None
        return config, json.loads(generation.to_json_string()) if generation else {}


def with_older_keys(model: Any, config: Config) -> Config:
    """transformers 4 takes a default for each setting that 5 has moved, such as `rope_theta`."""
    with _asking("for the model's config"), _unobtrusive():
        return _with_older_keys(model.config, config)


def _with_older_keys(live: Any, config: Config) -> Config:
    """An older key is added if this release too takes it for the setting that is there."""
    rope = config.get("rope_parameters") or {}
    rope = dict(rope.get("full_attention") or rope)
    older = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    older |= {"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {}
    aliases = live.attribute_map.items()
    declared = type(live).__dataclass_fields__
    older |= {old: config[new] for old, new in aliases if old in declared and new in config}

    def read(more: Config) -> dict[str, Any]:
        return type(live).from_dict(copy.deepcopy({**config, **more})).to_dict()

    meant, found = read({}) if older else None, dict[str, Any]()
    for key, value in older.items():
        found |= {key: value} if read(found | {key: value}) == meant else {}
    for key in live.sub_configs:
        if type(config.get(key)) is dict:
            found[key] = _with_older_keys(getattr(live, key), config[key])
    return {**config, **found}


@dataclass(frozen=True, eq=False)
class Rules:
    model: Any
    #: Its state dict.
    shapes: Shapes
    #: The last results of `to_memory`: what was asked to choose a spelling is then applied.
    _last: dict[bool, tuple[Shapes, Translation]] = field(default_factory=dict)

    @staticmethod
    def of_twin(model: object, config: Config) -> Rules | None:
        """A model of the user's own class has none, and neither has a quantised one."""
        cls = _class_of(model)
        if cls.__module__.startswith("transformers.") and "quantization_config" not in config:
            with suppress(Unavailable):
                return _twin(cls, json.dumps(config))
        return None

    @staticmethod
    def of_config(config: Config) -> list[Rules]:
        """For the class that it names or, if it names none, for each class of its type."""
        kind, named = config.get("model_type"), config.get("architectures")
        with _asking(f"for the weights of a model of type {kind!r:.80}") as library:
            tables = vars(import_module("transformers.models.auto.modeling_auto"))
            known = [t.get(kind, ()) for key, t in tables.items() if key.endswith("_MAPPING_NAMES")]
            listed = [name for one in known for name in ([one] if type(one) is str else one)]
            base = library.PreTrainedModel
            # transformers 4.57 wrote the class of some models into their text_config alone.
            text = config.get("text_config")
            inner = text.get("architectures") if type(text) is dict else None
            inner = [name for name in listed if type(inner) is list and name in inner]
            for names in (named if type(named) is list else [], inner, listed):
                found = [getattr(library, str(name), None) for name in dict.fromkeys(names)]
                if classes := [c for c in found if isinstance(c, type) and issubclass(c, base)]:
                    break
        twins, errors = [], []
        for cls in classes:
            try:
                twins.append(_twin(cls, json.dumps(config)))
            except Unavailable as error:
                errors.append(error)
        if twins:
            return twins
        cause = f"transformers {library.__version__} has no model of type {kind!r:.80}."
        raise errors[0] if errors else Unavailable(cause, _UNTRANSLATED)

    @cached_property
    def config(self) -> Config:
        return configs_of(self.model, None)[0]

    @cached_property
    def ties(self) -> dict[str, str]:
        """Each name that `save_pretrained` leaves out as a copy, and the one that it writes."""
        with _asking("which weights are tied"):
            remove = import_module(
                "transformers.modeling_utils"
            ).remove_tied_weights_from_state_dict
            model = self.model
            every = [
                *model.named_parameters("", True, False),
                *model.named_buffers("", True, False),
            ]
            state = {name: tensor for name, tensor in every if name in self.shapes}
            declared = dict(model.all_tied_weights_keys)
            try:
                kept = {id(state[name]): name for name in remove(dict(state), model)}
            except RuntimeError:  # the program has tied more, which `save_pretrained` refuses
                return declared
            found = {n: kept[id(t)] for n, t in state.items() if kept.get(id(t), n) != n}
            # A pipeline stage has one end of a tie, and sharding on the meta device can undo one.
            return {
                a: b for a, b in declared.items() if not {a, b} <= {*found, *found.values()}
            } | found

    def misfit(self, to_memory: Translation) -> Misfit:
        """How the result differs from this model. Its ties are under the names of the source."""
        found = Misfit.of(to_memory.shapes, self.shapes, self.ties, self.optional)
        old = {new: old for old, new in to_memory.renames.items()}
        ties = {old[a]: old[b] for a, b in self.ties.items() if a in old and b in old}
        made = to_memory.made
        foreign = [one.args[0] for name in found.foreign for one in made[name].sources()]
        return replace(found, foreign=foreign, ties=ties)

    def passed_over(self, missing: Collection[str], spare: Collection[str]) -> set[str]:
        """Those of some missing and some spare names that `from_pretrained` would not report."""
        with _asking("which names it ignores"):
            left = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(spare))
            self.model._adjust_missing_and_unexpected_keys(left)
            return {*missing, *spare} - left.missing_keys - left.unexpected_keys

    @cached_property
    def unsaved(self) -> list[str]:
        with _asking("which names it does not save"):
            return [
                name for name in self.shapes if name in (self.model._keys_to_ignore_on_save or ())
            ]

    @cached_property
    def optional(self) -> set[str]:
        """The names that a file may lack. A parameter would stay random, whoever excuses it."""
        buffers = [name for name, _ in self.model.named_buffers() if name in self.shapes]
        return self.passed_over(buffers, ()).union(self.unsaved)

    def to_disk(self, loaded: object = None) -> Translation:
        """As `save_pretrained`. A model that was `loaded` saves by the rules that loaded it."""
        with _asking("how it saves this model"):
            revert = import_module("transformers.core_model_loading").revert_weight_conversion
            model = copy.copy(self.model)
            vars(model)["_weight_conversions"] = used_rules(loaded)
            shapes = {name: s for name, s in self.shapes.items() if name not in self.unsaved}
            # Copies go apart, since a rule may give one the name of its original.
            copies = {name: shapes.pop(name) for name in self.ties if name in shapes}
            made = recording.record(partial(revert, model), shapes)
            for name, shape in copies.items():
                made = made | recording.record(partial(revert, model), {name: shape}) | made
        new = Translation(made).renames
        ties = {new[a]: new[b] for a, b in self.ties.items() if a in new and b in new}
        used = Translation(made).sources
        return Translation(made, ties, [name for name in self.shapes if name not in used])

    def to_memory(self, shapes: Shapes, convert: bool = True) -> Translation:
        """As `from_pretrained`. Without `convert`, only the base model's prefix may change."""
        if convert not in self._last or self._last[convert][0] != shapes:
            self._last[convert] = shapes, self._to_memory(shapes, convert)
        return self._last[convert][1]

    def _to_memory(self, shapes: Shapes, convert: bool) -> Translation:
        with _asking("how it loads this model"):
            made, spare = self._read(shapes) if convert else _Reading(self, []).run(shapes)
        passed = self.passed_over((), spare.values())
        ignored = [name for name, new in spare.items() if new in passed]
        return Translation.of(shapes, made, ties=self.ties, ignored=ignored)

    def _read(self, shapes: Shapes) -> tuple[dict[str, Term], dict[str, str]]:
        """A quantiser's rules cover its scales. Or they build objects, as a module's hooks do."""
        mapping = import_module("transformers.conversion_mapping").get_model_conversion_mapping
        if quantizer := getattr(self.model, "hf_quantizer", None):
            with suppress(Exception):
                return _Reading(self, mapping(self.model, hf_quantizer=quantizer)).run(shapes)
        return _Reading(self, mapping(self.model)).run(shapes)


def computed(model: Any, dtypes: Mapping[str, torch.dtype]) -> dict[str, torch.Tensor]:
    """Tensors that no file holds, such as rotary frequencies, as `from_pretrained` sets them.

    `model` is a copy on the meta device. Parameters count only if they are never saved.
    """
    import torch

    with _asking("for the values of the model's buffers"), _unobtrusive():
        buffers, found = dict(model.named_buffers(remove_duplicate=False)), {}
        for name in (
            n for n in dtypes if n in buffers or n in (model._keys_to_ignore_on_save or ())
        ):
            shape = model.get_parameter_or_buffer(name).shape
            found[name] = value = torch.empty(shape, dtype=dtypes[name], device="cpu")
            value.reshape(-1).view(torch.uint8).fill_(_UNSET)
            holder, _, key = name.rpartition(".")
            value = value if name in buffers else torch.nn.Parameter(value)
            setattr(model.get_submodule(holder), key, value)
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
        if found:
            model.initialize_weights()
        found = {name: model.get_parameter_or_buffer(name).detach() for name in found}
        return {name: value for name, value in found.items() if _is_set(value)}


def _is_set(value: torch.Tensor) -> bool:
    import torch

    if value.is_meta or not value.numel():
        return not value.is_meta
    return bool((value.reshape(-1).view(torch.uint8) != _UNSET).any())


def used_rules(model: object) -> tuple | None:
    found = getattr(model, "_weight_conversions", None)
    return found if found is None else tuple(found)


@lru_cache(maxsize=8)
def _twin(cls: Any, config: str) -> Rules:
    with _asking(f"to build a {cls.__name__} from the config"), _unobtrusive():
        import torch

        settings = cls.config_class.from_dict(json.loads(config, object_hook=_harmless))
        settings._attn_implementation = "eager"
        creation = import_module("transformers.initialization").meta_device_safe_creation_ops
        with torch.device("meta"), creation():
            model = cls(settings)
        state = model.state_dict()
        return Rules(model, {n: tuple(t.shape) for n, t in state.items() if hasattr(t, "shape")})


def _harmless(settings: dict[str, Any]) -> dict[str, Any] | float:
    if settings.keys() == {"__float__"}:  # how config.json spells infinity
        return float(settings["__float__"])
    for key, value in settings.items():
        counts = value if type(value) is list else [value]
        is_count = _COUNTS.search(key) and not re.search("size|dim|vocab", key)
        if is_count and any(type(one) is int and one > _MOST for one in counts):
            raise ValueError(f"{key} is over reshard's limit of {_MOST}")
    return {key: value for key, value in settings.items() if not _KERNELS.search(key)}


@contextmanager
def _unobtrusive() -> Iterator[None]:
    """Building a twin draws no random number of the program's, and repeats no advice."""
    import torch

    logging = import_module("transformers.utils.logging")
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(level)


class _Reading:
    """The steps of `from_pretrained` that find each name's place, without its reading."""

    def __init__(self, rules: Rules, transforms: list[Any]) -> None:
        self._core = core = import_module("transformers.core_model_loading")
        self._model, self._shapes = rules.model, rules.shapes
        self._renamings = [one for one in transforms if isinstance(one, core.WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, core.WeightConverter)]
        # A submodule that is called `module` may have been taken for a wrapper.
        self._wrapped = {} if transforms else {plain(name): name for name in rules.shapes}
        self._by_pattern = {key: one for one in self._converters for key in one.source_patterns}

    def run(self, shapes: Shapes) -> tuple[dict[str, Term], dict[str, str]]:
        """The terms, and what each name that has no place was renamed to."""
        made, spare, groups = {}, {}, dict[str, dict[str, str]]()
        for name in sorted(shapes, key=self._core.dot_natural_key):
            new, pattern = self._place(name)
            if new not in self._shapes:
                spare[name] = new
            elif pattern is not None:
                groups.setdefault(new, {})[name] = pattern
            elif new not in made:
                made[new] = terms.named(name, shapes[name])
            else:
                raise twice(new, [str(made[new].name), name])
        for patterns in groups.values():
            fitting.require_no_gaps(patterns if len(patterns) > 1 else ())
        found = {new: self._convert(new, patterns, shapes) for new, patterns in groups.items()}
        # Some rules transpose only what does not fit. Square tensors lie as their siblings do.
        asking = [new for new in groups if self._goes_by_shape(groups[new])]
        if any(not term.name for new in asking for term in found[new].values()):
            for new in (new for new in asking if _could_be_transposed(found[new])):
                found[new] = self._convert(new, groups[new], shapes, always=True)
        for new, term in (pair for group in found.values() for pair in group.items()):
            if made.setdefault(new, term) is not term:
                raise twice(new, [str(next(t.sources()).name) for t in (made[new], term)])
        return made, spare

    def _place(self, name: str) -> tuple[str, str | None]:
        rename, prefix = self._core.rename_source_key, self._model.base_model_prefix
        found = rename(name, self._renamings, self._converters, prefix, self._shapes)
        if found[0] not in self._shapes and name in self._shapes:
            return rename(name, [], [], prefix, self._shapes)
        if found[0] not in self._shapes and name in self._wrapped:
            return self._wrapped[name], None
        return found

    def _converter(self, patterns: Mapping[str, str]) -> Any:
        return self._by_pattern[next(iter(patterns.values()))]

    def _goes_by_shape(self, patterns: Mapping[str, str]) -> bool:
        return any(getattr(op, "check_dims", False) for op in self._converter(patterns).operations)

    def _convert(
        self, new: str, patterns: Mapping[str, str], shapes: Shapes, always: bool = False
    ) -> dict[str, Term]:
        converter = copy.deepcopy(self._converter(patterns))
        for op in converter.operations if always else ():
            op.check_dims = False

        def run(given: dict[str, Any]) -> dict[str, Any]:
            for name, pattern in patterns.items():
                converter.add_tensor(new, name, pattern, given[name])
            made = converter.convert(new, model=self._model, config=self._model.config)
            return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}

        try:
            return recording.record(run, {name: shapes[name] for name in patterns})
        except (ValueError, RuntimeError, LookupError) as error:
            raise fitting.unconvertible(new, list(patterns), error) from error


def _could_be_transposed(made: Mapping[str, Term]) -> bool:
    return all(t.name and len(t.shape) > 1 and t.shape[-1] == t.shape[-2] for t in made.values())
