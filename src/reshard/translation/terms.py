"""`Term`: how one tensor is made of named others by index edits, which read nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from reshard.core import dtypes, lazy, reshaping
from reshard.core.boxes import Shape, put
from reshard.core.errors import MismatchError
from reshard.core.lazy import LazyTensor
from reshard.storage import computed

Change = Callable[[LazyTensor], LazyTensor]
# transformers' longest rule has about ten steps.
_DEPTH = 64


class Term(NamedTuple):
    """Make one with `named`, `concat` and `stack`, and edit it with its methods."""

    op: str
    args: tuple
    inputs: tuple[Term, ...]
    shape: Shape

    @property
    def name(self) -> str | None:
        """The tensor that this is, if nothing is done to it."""
        return self.args[0] if self.op == "named" else None

    def cut(self, dim: int, start: int, stop: int, step: int = 1) -> Term:
        """A slice along one dimension."""
        dim = self._dim(dim)
        if not (0 <= start <= stop <= self.shape[dim] and step > 0):
            raise self._misfit(f"has no part {start}:{stop} along dimension {dim}")
        shape = put(self.shape, dim, len(range(start, stop, step)))
        return (
            self if shape == self.shape else Term("cut", (dim, start, stop, step), (self,), shape)
        )

    def split(self, dim: int, sizes: Sequence[int]) -> list[Term]:
        if sum(sizes) != self.shape[self._dim(dim)]:
            raise self._misfit(f"does not split into {list(sizes)} along dimension {dim}")
        parts, start = [], 0
        for size in sizes:
            parts.append(self.cut(dim, start, start := start + size))
        return parts

    def unstack(self, dim: int = 0) -> list[Term]:
        dim = self._dim(dim)
        rest = self.shape[:dim] + self.shape[dim + 1 :]
        return [part.reshape(*rest) for part in self.split(dim, [1] * self.shape[dim])]

    def permute(self, *dims: int) -> Term:
        if sorted(dims) != list(range(len(self.shape))):
            raise self._misfit(f"has no order of dimensions {dims}")
        shape = tuple(self.shape[dim] for dim in dims)
        return self if list(dims) == sorted(dims) else Term("permute", dims, (self,), shape)

    def reshape(self, *sizes: int) -> Term:
        try:
            shape = reshaping.resolved_shape(self.shape, sizes)
        except MismatchError:
            raise self._misfit(f"cannot be reshaped to {sizes}") from None
        inner = self.inputs[0] if self.op == "reshape" else self
        return inner if shape == inner.shape else Term("reshape", shape, (inner,), shape)

    def padded(self, dim: int, size: int) -> Term:
        """Grown to `size` along one dimension, with zeros."""
        dim = self._dim(dim)
        if size < self.shape[dim]:
            raise self._misfit(f"is longer than {size} along dimension {dim}")
        shape = put(self.shape, dim, size)
        return self if shape == self.shape else Term("padded", (dim, size), (self,), shape)

    def changed(self, change: Change, undo: Change) -> Term:
        """With other values in the same places. Optimizer state passes through unchanged."""
        return Term("changed", (change, undo), (self,), self.shape)

    def sources(self) -> Iterator[Term]:
        """The named tensors in this, in order."""
        if self.op == "named":
            yield self
        for one in self.inputs:
            yield from one.sources()

    def _dim(self, dim: int) -> int:
        if not -len(self.shape) <= dim < len(self.shape):
            raise self._misfit(f"has no dimension {dim}")
        return dim % len(self.shape)

    def _misfit(self, fault: str) -> MismatchError:
        return MismatchError(
            f"{next(self.sources()).name}, in the shape {self.shape}, {fault}.",
            "Check that the config is this model's.",
        )


def named(name: str, shape: Shape) -> Term:
    return Term("named", (name,), (), shape)


def concat(parts: Sequence[Term], dim: int = 0) -> Term:
    first = parts[0]
    dim = first._dim(dim)
    for part in parts:
        if len(part.shape) != len(first.shape) or put(part.shape, dim, 0) != put(
            first.shape, dim, 0
        ):
            raise part._misfit(f"cannot be joined with {next(first.sources()).name}, {first.shape}")
    shape = put(first.shape, dim, sum(part.shape[dim] for part in parts))
    return Term("concat", (dim,), tuple(parts), shape) if parts[1:] else first


def stack(parts: Sequence[Term], dim: int = 0) -> Term:
    dim %= len(parts[0].shape) + 1
    return concat([one.reshape(*one.shape[:dim], 1, *one.shape[dim:]) for one in parts], dim)


def rebuilt(term: Term, inputs: Sequence[Term]) -> Term:
    """The same edit, of other inputs."""
    if term.op == "concat":
        return concat(inputs, *term.args)
    return getattr(inputs[0], term.op)(*term.args)


class Replay:
    """Makes the tensors of terms. What several terms have in common is made once."""

    def __init__(self, tensors: Mapping[str, LazyTensor], values: bool = True) -> None:
        self._tensors, self._values = tensors, values
        self._made: dict[int, tuple[Term, LazyTensor]] = {}

    def __call__(self, term: Term) -> LazyTensor:
        if term.op == "named":
            return self._tensors[term.args[0]]
        if id(term) not in self._made:
            self._made[id(term)] = term, self._make(term, [self(one) for one in term.inputs])
        return self._made[id(term)][1]

    def _make(self, term: Term, inputs: list[LazyTensor]) -> LazyTensor:
        tensor, args = inputs[0], term.args
        if not all(isinstance(one, LazyTensor) for one in inputs):
            raise term._misfit("differs between the ranks' files")
        if term.op == "cut":
            return tensor[(*[slice(None)] * args[0], slice(*args[1:]))]
        if term.op == "permute":
            return tensor.transpose(args)
        if term.op == "reshape":
            return tensor.reshape(args)
        if term.op == "changed":
            return args[0](tensor) if self._values else tensor
        if term.op == "padded":
            return lazy.padded(tensor, *args)
        if all(dtypes.is_float(one.dtype) and one.dtype.itemsize > 1 for one in inputs):
            dtype = computed.common([one.dtype for one in inputs])
            inputs = [one.astype(dtype) for one in inputs]
        return lazy.concat(inputs, args[0])


def to_json(term: Term) -> object:
    """A name, or `[op, numbers, inputs...]`."""
    return term.name or [term.op, term.args, *map(to_json, term.inputs)]


class Parser:
    """Terms from JSON, which may be anything. A caller reports what it raises as damage."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._named = {name: named(name, shape) for name, shape in shapes.items()}
        self._seen: dict[tuple, Term] = {}
        #: No edit gives many more elements than there are.
        self.most = 4 * sum(map(prod, shapes.values()))

    def __call__(self, data: Any, depth: int = 0) -> Term:
        if type(data) is str:
            return self._named[data]
        op, args, *inner = data
        known = op == "concat" or (op in ("cut", "permute", "reshape", "padded") and not inner[1:])
        if not known or depth > _DEPTH or not all(type(arg) is int for arg in args):
            raise ValueError(f"no such edit: {op!r:.40}")
        inputs = [self(one, depth + 1) for one in inner]
        key = op, tuple(args), *map(id, inputs)
        if key not in self._seen:
            self._seen[key] = term = rebuilt(Term(op, tuple(args), (), ()), inputs)
            if prod(term.shape) > self.most:
                raise ValueError("an edit makes more elements than there are")
        return self._seen[key]
