"""Learning the index edits that some torch code makes, by running it on tensors without data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from reshard.core.boxes import Shape
from reshard.core.errors import UnsupportedError, listing
from reshard.translation import terms
from reshard.translation.edits import Shapes
from reshard.translation.terms import Term

_SAME = {"clone", "contiguous", "detach", "alias", "_to_copy", "lift_fresh"}
_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}


def record(code: Callable[[dict[str, Any]], Mapping[str, Any]], shapes: Shapes) -> dict[str, Term]:
    """The term of each tensor that `code` returns. It raises for any other step than an edit."""
    import torch
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode

    log = _Log(lambda shape: torch.empty(shape, device="meta"))
    given = {name: log.tensor(terms.named(name, shape)) for name, shape in shapes.items()}

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, step: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return log.run(step, args, kwargs or {})

    class Indices(TorchFunctionMode):
        """torch would put a list of indices on the meta device, which loses them."""

        def __torch_function__(
            self, call: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if call is torch.Tensor.__getitem__ and type(args[1]) is tuple:
                args = args[0], tuple(torch.tensor(i) if type(i) is list else i for i in args[1])
            return call(*args, **kwargs or {})

    with torch.no_grad(), Mode(), Indices():
        result = code(given)
    return {name: log.term(tensor, name) for name, tensor in result.items()}


class _Log:
    def __init__(self, empty: Callable[[Shape], Any]) -> None:
        self._empty = empty
        #: By the tensor's id, with the tensor, so that the id is not used again.
        self._terms: dict[int, tuple[Any, Term]] = {}

    def tensor(self, term: Term) -> Any:
        made = self._empty(term.shape)
        self._terms[id(made)] = made, term
        return made

    def term(self, tensor: object, name: str) -> Term:
        if id(tensor) not in self._terms or self._terms[id(tensor)][1].op == "zeros":
            raise _refusal(name, "values that are not stored")
        return self._terms[id(tensor)][1]

    def run(self, step: Any, args: tuple, kwargs: dict) -> Any:
        lists = [one if isinstance(one, list | tuple) else [one] for one in args]
        inputs = [self._terms[id(t)][1] for one in lists for t in one if id(t) in self._terms]
        if not inputs:
            return step(*args, **kwargs)
        op = step.overloadpacket.__name__
        is_whole = len(inputs) == len(lists[0]) and id(lists[0][0]) in self._terms
        if op in _RESHAPES and step._overloadname != "dtype":
            found: Any = inputs[0].reshape(*step(*args, **kwargs).shape)
        else:
            found = _edit(op, inputs, *args[1:], **kwargs) if is_whole else None
        if found is None:
            names = [one.name for term in inputs for one in term.sources()]
            raise _refusal(listing(names[:3]), f"torch.{op}")
        return self.tensor(found) if isinstance(found, Term) else list(map(self.tensor, found))


def _edit(op: str, inputs: list[Term], *args: Any, **kwargs: Any) -> Term | list[Term] | None:
    """One of aten's steps as terms. `args` follow its first argument, and lack its defaults."""
    term, ndim = inputs[0], len(inputs[0].shape)
    dim = args[0] if args else kwargs.get("dim", 0)
    if op == "cat" and len(inputs) == 2 and inputs[1].op == "zeros" != term.op:
        return term.padded(dim, term.shape[dim] + inputs[1].shape[dim])
    if any(one.op == "zeros" for one in inputs):
        return None
    if op in _SAME:
        return term
    if op == "new_zeros":
        return Term("zeros", (), (term,), tuple(args[0]))
    if op in ("cat", "stack"):
        return (terms.concat if op == "cat" else terms.stack)(inputs, dim)
    if op in ("split", "split_with_sizes"):
        sizes, dim = args[0], args[1] if args[1:] else 0
        if op == "split":
            sizes = [min(sizes, term.shape[dim] - at) for at in range(0, term.shape[dim], sizes)]
        return term.split(dim, sizes)
    if op == "unbind":
        return term.unstack(dim)
    if op == "select":
        return term.unstack(dim)[args[1]]
    if op == "slice":
        kept = range(term.shape[dim])[slice(*(*args[1:], None, None)[:3])]
        return term.cut(dim, kept.start, max(kept.stop, kept.start), kept.step)
    if op == "permute":
        return term.permute(*(one % ndim for one in args[0]))
    if op in ("transpose", "t"):
        a, b = (one % ndim for one in args or (0, -1))
        return term.permute(*({a: b, b: a}.get(one, one) for one in range(ndim)))
    if op == "index":
        return _picked(term, args[0])
    return None


def _picked(term: Term, indices: list[Any]) -> Term | None:
    """`tensor[:, [0, 3]]`."""
    *whole, last = indices
    if any(one is not None for one in whole) or last.is_meta or last.ndim != 1:
        return None
    dim, places = len(whole), last.tolist()
    if not all(type(at) is int and at >= 0 for at in places):
        return None
    return terms.concat([term.cut(dim, at, at + 1) for at in places], dim)


def _refusal(names: str, how: str) -> UnsupportedError:
    return UnsupportedError(
        f"transformers converts {names} with {how}, and reshard only renames, cuts, joins, "
        "permutes and reshapes.",
        "Use from_pretrained and save_pretrained for this model.",
    )
