"""The verbs that need no torch, made to take live objects too, as `save` describes them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, TypeVar, cast

from reshard.core import tree
from reshard.core.index import Outline
from reshard.offline import checkpoint
from reshard.offline import convert as converting
from reshard.offline import diff as comparing
from reshard.offline import verify as verifying
from reshard.storage.locating import is_path

Verb = TypeVar("Verb", bound=Callable[..., Any])


def outline(model: object) -> Outline | None:
    """A `model=` argument. Whoever has a module has torch."""
    if model is None or isinstance(model, Outline):
        return model
    from reshard.training.live import census

    return census.outline_of(model)


def _stored(source: object) -> tuple[Any, Outline | None]:
    """A source with modules, optimizers or the like in it, as the tree that `save` would write."""
    root = source if isinstance(source, checkpoint.Checkpoint) else tree.plain(source)
    if not any(_is_live(leaf) for _, leaf in tree.leaves(root)):
        return source, None
    from reshard.training.loading import sources

    return sources.of_this_process(root)


def _is_live(value: object) -> bool:
    """Whoever has a live object has torch."""
    if not sys.modules.get("torch") or is_path(value) or isinstance(value, int | float):
        return False
    from reshard.training.live import holders

    return holders.is_live(value) or hasattr(value, "__tensor_flatten__")


def _taking_live(verb: Verb, *sources: str) -> Verb:
    @wraps(verb)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature(verb).bind(*args, **kwargs)
        given = bound.arguments
        given["model"] = outline(given.get("model"))
        for name in sources:
            given[name], live = _stored(given[name])
            # In a comparison, the live side can name the ids of the stored one.
            given["model"] = given["model"] or live
        return verb(*bound.args, **bound.kwargs)

    call.__module__ = __name__
    return cast(Verb, call)


open = _taking_live(checkpoint.open, "path")
convert = _taking_live(converting.convert, "source")
diff = _taking_live(comparing.diff, "a", "b")
verify = _taking_live(verifying.verify, "path")
