"""`Index`, which every reader returns, and the hints that some files need to be understood."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from zlib_ng.zlib_ng import crc32

from reshard.core.boxes import Shape
from reshard.core.errors import UnsupportedError
from reshard.core.findings import Finding
from reshard.core.lazy import LazyTensor
from reshard.core.tree import Node, Path


@dataclass(frozen=True)
class Weight:
    """One name of a model's state dict."""

    name: str  # plain, with no wrapper segments
    shape: Shape
    is_parameter: bool = True  # and not a buffer
    trainable: bool = True
    tied_to: str | None = None  # the earlier name of the same tensor


@dataclass(frozen=True)
class Outline:
    """What a model looks like, without its values."""

    #: In the order of the unwrapped model's `state_dict()`.
    weights: tuple[Weight, ...]
    #: The class name of each submodule, by its plain name. The root is "".
    modules: Mapping[str, str] = field(default_factory=dict)
    #: The names in each group of the model's optimizer, if that is known.
    groups: tuple[tuple[str, ...], ...] | None = None


@dataclass(frozen=True)
class Hints:
    """What the user says about files that do not describe themselves."""

    model: Outline | None = None
    #: The modules that FSDP1 wrapped: names, glob patterns over names, or class names. Or one.
    units: Sequence[str] | None = None
    #: The dimension along which each tensor was split, by name or glob pattern. None: a replica.
    split_dims: Mapping[str, int | None] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.split_dims, Mapping | None):
            raise UnsupportedError(
                f"split_dims cannot be {self.split_dims!r:.80}.",
                'Map names or globs to dimensions, as in {"*.wq.weight": 0}.',
            )


@dataclass(frozen=True)
class Masters:
    """A tree's weights are an optimizer's masters, and the files hold the model's own as well."""

    path: Path  # of the weights, beside which lies "optimizer"
    #: A name, its master, and the model's copy that should be that master, rounded.
    pairs: Sequence[tuple[str, LazyTensor, LazyTensor]]
    #: What to read if any pair disagrees. A name that it lacks is then refused.
    own_weights: Callable[[], Mapping[str, Any]]
    advice: str  # how this producer's files come to disagree
    notes: tuple[str, ...] = ()  # those of the index that hold only while the masters stand
    are_named: bool = True  # whether the files say whose each master is
    #: If they do not: the other indexes that they may stand for.
    rivals: Sequence[Index] = ()


@dataclass(frozen=True)
class Index:
    """A checkpoint, described.

    The tree's leaves are `LazyTensor`s, plain values and the classes of `core.values`.
    """

    tree: Node
    format: str
    where: str  # the path or URL, for messages
    producer: str | None = None
    world_size: int | None = None
    #: Changes when the checkpoint does, so that ranks can tell that they opened the same one.
    fingerprint: int = 0
    #: What is wrong with the files. The readable parts are still offered.
    problems: tuple[Finding, ...] = ()
    #: What a user should know that is not a fault, such as shapes that had to be inferred.
    notes: tuple[str, ...] = ()
    #: For files that do not describe themselves: the index that they have, given some hints.
    #: It raises, naming what to pass, if the hints do not settle the matter.
    refine: Callable[[Hints], Index] | None = None
    #: Still to be compared, which takes tensor data and so is left to the gate.
    masters: Masters | None = None
    #: Whether its entries are a model's parts, so that none has to be the model.
    has_parts: bool = False

    @property
    def is_own_dcp(self) -> bool:
        return self.format == "dcp" and (self.producer or "").startswith("reshard")

    def under(self, key: str) -> Index:
        """This checkpoint as one entry of a larger one. What concerns all of it spreads to all."""
        moved = (replace(f, paths=tuple(p and (key, *p) for p in f.paths)) for f in self.problems)
        masters = self.masters and replace(self.masters, path=(key, *self.masters.path))
        return replace(self, tree={key: self.tree}, problems=tuple(moved), masters=masters)


def fingerprint_of(facts: object) -> int:
    return crc32(ascii(facts).encode())
