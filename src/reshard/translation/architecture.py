"""`Architecture`: the model that a config describes, and who can be asked about its weights."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from reshard.core.errors import MismatchError, UnsupportedError
from reshard.translation.edits import Shapes, Translation
from reshard.translation.records import Config, ModelRecord, unpacked
from reshard.translation.transformers_rules import Rules

# Settings that say nothing about the weights, or about what the model computes from them.
_INCIDENTAL = re.compile(
    r"transformers_version|(torch_)?dtype|use_cache|_name_or_path|\w+_token_id|\w*dropout\w*"
)


@dataclass(frozen=True)
class Wanted:
    """The target of a load, if it is no transformers model."""

    shapes: Shapes = field(default_factory=dict)
    #: Its framework's own, as in `Record.settings`.
    settings: Config = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Architecture:
    where: str
    #: As in config.json. Empty if there is none.
    config: Config
    #: What the stored weights say.
    record: ModelRecord = field(default_factory=ModelRecord)
    #: Those of the model that is being loaded.
    live: Rules | None = None
    wanted: Wanted = field(default_factory=Wanted)

    @property
    def is_known(self) -> bool:
        """Meta's params.json is enough, since all its models are Llamas."""
        return bool(self.live or self.config.get("model_type") or "n_heads" in self.record.settings)

    @cached_property
    def recorded(self) -> tuple[Translation, list[str]] | None:
        """The translation to disk that `save` stored, and the disk names that may be missing."""
        is_another = self.record.config.get("model_type") != self.config.get("model_type")
        if self.live or not self.record.rules or is_another:
            return None
        return unpacked(self.record.rules, self.where)

    def unlike_the_saved(self, lacking: bool = True) -> list[str]:
        """The settings in which the config differs from the saved model's, or which it lacks."""
        return _differing(self.record.config, self.config, lacking)

    @cached_property
    def _classes(self) -> list[Rules]:
        return [self.live] if self.live else Rules.of_config(self.config)

    def rules(self, shapes: Shapes) -> Rules:
        """Where the config names no class: those of the class that these weights fit best."""

        def distance(rules: Rules) -> tuple[int, int]:
            try:
                found = rules.to_memory(shapes)
            except (MismatchError, UnsupportedError):
                return len(shapes) + len(rules.shapes), 0
            moved = found.made.keys() - shapes.keys()
            return len(rules.misfit(found)), len(moved) + len(found.ignored)

        if len(self._classes) > 1:
            self._classes[:] = [min(self._classes, key=distance)]
        return self._classes[0]

    def ties(self, shapes: Shapes) -> dict[str, str]:
        """For each name that the class ties, the first of its tie among these weights.

        One that they lack has its name on disk. A file may have kept any one of a tie.
        """
        rules = self.rules(shapes)
        if not (ties := rules.ties):
            return {}
        stored = {new: old for old, new in rules.to_memory(shapes).renames.items()}
        roots = {name: ties.get(name, name) for name in (*ties.values(), *ties)}
        first = {roots[name]: stored[name] for name in reversed(roots) if name in stored}
        own = rules.to_disk().renames | stored
        found = {own.get(name, name): first[root] for name, root in roots.items() if root in first}
        return {copy: one for copy, one in found.items() if copy != one}

    def to_disk(self, shapes: Shapes) -> Translation:
        if self.recorded:
            return self.recorded[0].on(shapes)
        rules = self.rules(shapes)
        first = rules.to_memory(shapes, convert=False)
        return first.then(rules.to_disk().on(first.shapes))

    def to_memory(self, shapes: Shapes) -> Translation:
        if self.recorded:
            return self.recorded[0].inverse().on(shapes)
        return self.rules(shapes).to_memory(shapes)

    def to_live(self, shapes: Shapes) -> Translation:
        """Another release of transformers may have other names in memory, but not on disk."""
        rules = self.rules(shapes)
        found = [rules.to_memory(shapes, convert=False)]
        if self.record.rules and rules.misfit(found[0]).missing:
            with suppress(MismatchError, UnsupportedError):
                to_disk = unpacked(self.record.rules, self.where)[0].on(shapes)
                found.append(to_disk.then(rules.to_memory(to_disk.shapes)))
        return min(found, key=lambda one: len(rules.misfit(one).missing))


def _differing(own: Config, other: Config, lacking: bool) -> list[str]:
    found = ["quantization_config"] * ("quantization_config" in other.keys() - own.keys())
    for key, value in own.items():
        theirs = other.get(key)
        if _INCIDENTAL.fullmatch(key) or theirs == value:
            continue
        if key == "architectures" or key not in other:
            found += [key] * (bool(theirs) if key == "architectures" else lacking)
        elif key.endswith("config") and isinstance(value, dict) and isinstance(theirs, dict):
            found += [f"{key}.{inner}" for inner in _differing(value, theirs, lacking)]
        else:
            found.append(key)
    return found
