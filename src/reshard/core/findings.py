"""What a reader finds wrong with a checkpoint, and tensors that refuse to be read because of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from reshard.core import lazy, pieces, tree
from reshard.core.boxes import Box, Shape
from reshard.core.errors import DamageError, ReshardError, extended
from reshard.core.lazy import LazyTensor
from reshard.core.pieces import Piece, PieceTable
from reshard.core.values import Deferred, Opaque, RankValues

#: The names of the findings that are only inferred, which `despite=` can pass.
INFERENCES = "mixed-saves", "empty-weights", "wrong-masters"
MIXED_SAVES, EMPTY_WEIGHTS, WRONG_MASTERS = INFERENCES


@dataclass(frozen=True)
class Finding:
    error: ReshardError
    #: Where in the tree nothing may be read; `()` is all of it. A finding needs no path if what it
    #: concerns fails by itself, as the part of a tensor in a missing file does.
    paths: tuple[tree.Path, ...] = ()
    name: str | None = None  # one of `INFERENCES`
    #: Whether `error.where` is a file, each of whose tensors would only repeat this.
    of_file: bool = False
    #: Whether a live tensor that is empty too shows that the stored one is meant to be.
    refutable: bool = False
    #: Whether less exact weights are read because of it, which every verb then warns of.
    warns: bool = False

    def __str__(self) -> str:
        text = f"{self.error.summary} {self.error.remedy}" if self.name else self.error.summary
        return " ".join(line.strip() for line in text.splitlines())

    def is_told_by(self, error: ReshardError) -> bool:
        return error.where == self.error.where and (self.of_file or error.cause == self.error.cause)


def inferred(
    name: str, cause: str, remedy: str, where: str, paths: Iterable[tree.Path], **more: bool
) -> Finding:
    passing = f'If nothing is wrong, pass despite=["{name}"] (--despite {name}).'
    return Finding(DamageError(cause, [remedy, passing], where), tuple(paths), name, **more)


class _Refused(PieceTable):
    """In the place of a tensor's pieces. The tensor keeps its shape and dtype, and that is all."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding

    def overlapping(self, box: Box | None = None) -> NoReturn:
        raise extended(self.finding.error)

    def __iter__(self) -> Iterator[Piece]:
        self.overlapping()

    def __len__(self) -> int:
        return 0


def guarded(root: tree.Node, found: Iterable[Finding]) -> tree.Node:
    """The tree, in which every tensor and record under a finding's paths refuses to be read."""
    concerned: dict[tree.Path, Finding] = {}
    for finding in found:
        concerned = dict.fromkeys(finding.paths, finding) | concerned
    return tree.map_at(root, concerned, lambda path, node: _refusing(node, concerned[path]))


def _refusing(node: object, finding: Finding) -> tree.Node:
    """A plain value stays if all files agree on it, so that the tree keeps its structure."""
    if isinstance(node, RankValues | Opaque):
        return Deferred.failing(finding.error)
    if isinstance(node, LazyTensor):
        return LazyTensor(node.shape, node.dtype, _Refused(finding), lazy.label_of(node))
    if isinstance(node, Deferred):
        return Deferred(lambda: _refusing(node.value(), finding), node.nbytes)
    pairs = [(key, _refusing(child, finding)) for key, child in tree.children(node)]
    return tree.rebuilt(node, pairs) if pairs else node


def admit(tensor: LazyTensor, live: Shape) -> LazyTensor:
    """The tensor, unless it is refused. Nothing reads an empty one, so its user has to ask here."""
    if not isinstance(parts := lazy.pieces_of(tensor), _Refused):
        return tensor
    if not (parts.finding.refutable and live == tensor.shape):
        parts.overlapping()
    return LazyTensor(tensor.shape, tensor.dtype, (), lazy.label_of(tensor))


def damage_in(node: object) -> DamageError | None:
    """Why a tree cannot be read whole, as far as that shows without reading a tensor's data."""
    for _, leaf in tree.leaves(node):
        try:
            if isinstance(leaf, Deferred) and (inner := damage_in(leaf.value())):
                return inner
            if isinstance(leaf, LazyTensor):
                found = lazy.cover(leaf, Box.whole(leaf.shape))
                pieces.check((piece, lazy.label_of(leaf)) for piece in found)
        except DamageError as error:
            return error
        except ReshardError:  # no damage, and for whoever reads the leaf to report
            continue
    return None
