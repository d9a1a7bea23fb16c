"""A checkpoint in another spelling: its model, the model's copies, and their optimizers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from reshard.core import tree
from reshard.core.errors import MismatchError, ReshardError, UnsupportedError
from reshard.core.values import Deferred
from reshard.naming import averages, evidence, lookup, names, optimizers, stored_models
from reshard.naming.optimizers import StoredOptimizer
from reshard.naming.resolution import Resolution
from reshard.naming.targets import MODEL
from reshard.offline import configs
from reshard.offline.arrangement import Arranged, with_own_state
from reshard.offline.opening import Opened
from reshard.translation import records, respelling
from reshard.translation.records import HF, STORED
from reshard.translation.respelling import Request, Respelt


def request_for(source: Opened, spelling: str | None) -> Request:
    asked = Request(spelling, source.source_spelling)
    given = configs.given(source.config_from)
    return replace(asked, config=given, nearby=lambda: configs.read(configs.around(source.place)))


def view(source: Opened, spelling: str | None) -> Opened:
    """The source with its tree as it is stored, but for the model's names."""
    if spelling is None or spelling == STORED:
        return source
    found, where = source.names, source.index.where
    if not found.model.tensors:
        raise MismatchError(
            f'there is no model to translate to the "{spelling}" spelling.', "", where
        )
    source.warn_of_copies(found.weights)
    done = respelling.respelt(found.weights, request_for(source, spelling), where)
    rest = _with_copies(beside_model(source), found.weights, done)
    for path in optimizers.find(found.root):
        rest = _with_optimizer(rest, path, partial(_named, found, path), done, found.model.label)
    made = with_model(source, done.weights, str(done.chosen), rest)
    return replace(made, outline=None, source_spelling=None)


def beside_model(source: Opened) -> object:
    members = source.names.model.members.values()
    return stored_models.without(source.names.root, [path for path, _ in members])


def with_model(source: Opened, weights: dict[str, Any], note: str, rest: object = None) -> Opened:
    """The source with other weights where its model lies, and with `rest` around them."""
    model = source.names.model
    rest = beside_model(source) if rest is None else rest
    new = {name: names.join(model.prefix, name) for name in weights}
    beside = {k: value for k, value in tree.children(_node_at(rest, model.path)) if k not in new}
    said = evidence.of(weights)
    said = said.renamed(new | {copy: names.join(model.prefix, copy) for copy in said.ties})
    root = tree.replaced(rest, model.path, said.on({new[n]: weights[n] for n in new} | beside))
    return source.with_tree(root, note)


def _named(source: Resolution, path: tree.Path) -> StoredOptimizer:
    if source.optimizer_paths == [path]:
        return source.optimizer(path)
    return source.named(source.stored_optimizer(path), path)


def _node_at(root: object, path: tree.Path) -> object:
    try:
        return tree.get(root, path)
    except LookupError:  # it held nothing but the model
        return {}


def arranged(
    stored: Arranged, request: Request, whole: bool, unrenamed: Mapping[str, Any] | None = None
) -> Arranged:
    """With `whole`, all that hangs on the weights follows them."""
    weights = stored.weights or {}
    done = respelling.respelt(weights, request, stored.where, unrenamed=unrenamed)
    implied = evidence.of(done.weights).implied(done.weights)
    result = replace(
        stored,
        weights=evidence.of(done.weights).on(done.weights | implied),
        implied=implied,
        removed=(),
        notes=[*stored.notes, *filter(None, [str(done.chosen)])],
    )
    if not whole:
        return result

    def followed() -> Any:
        if (own := stored.stored_optimizer()) is None:
            return stored.optimizer
        said = evidence.of(lookup.read(stored.optimizer))
        return with_own_state(said.on(done.optimizer(own, [MODEL]).as_tree()))

    result = replace(result, optimizer=None if stored.optimizer is None else Deferred(followed))
    rest = _with_copies(stored.rest, weights, done)
    for path in optimizers.find(stored.rest):
        node, where = tree.get(rest, path), f"{stored.where}: {tree.dotted(path)}"
        rest = _with_optimizer(rest, path, partial(optimizers.read, node, where), done, MODEL)
    return replace(result, rest=rest)


def alike(sources: Sequence[Opened], sides: list[Arranged], asked: Request) -> list[Arranged]:
    """Checkpoints in one spelling, for a comparison. Either may have the config of both."""
    said = [records.of(side.weights, side.where).spelling for side in sides]
    own = [
        s.source_spelling or (None if it else asked.source_spelling) for s, it in zip(sources, said)
    ]
    known = {given or it for given, it in zip(own, said)}
    if asked.spelling == STORED or not (asked.spelling or (len(known) > 1 and "" not in known)):
        return sides
    spelling = asked.spelling or HF
    given = [
        request_for(one, spelling).config_of(side.weights, side.where)
        for one, side in zip(sources, sides)
    ]
    requests = [Request(spelling, it, c or max(given, key=bool)) for it, c in zip(own, given)]

    def respelt() -> list[Arranged]:
        pairs = zip(sides, requests)
        return [arranged(side, one, whole=True) if side.weights else side for side, one in pairs]

    if asked.spelling:
        return respelt()
    try:
        return min(respelt(), sides, key=_unpaired)  # a folder may have the names of memory
    except (MismatchError, UnsupportedError):  # the comparison will show how they differ
        return sides


def _unpaired(sides: Sequence[Arranged]) -> int:
    first, second = (set(side.weights or ()) for side in sides)
    return len((first ^ second).difference(*(side.implied for side in sides)))


def _with_copies(node: tree.Node, weights: Mapping[str, object], done: Respelt) -> tree.Node:
    """A tree in which each dict with just the model's tensors, such as its average, follows it."""
    shapes, spare = respelling.shapes_of(weights), evidence.of(weights).ties.keys()

    def visit(node: tree.Node) -> tree.Node:
        if not tree.is_container(node) or optimizers.is_optimizer(node):
            return node
        is_named = isinstance(node, dict) and all(type(key) is str for key in node)
        own = respelling.shapes_of(node) if is_named else {}
        if own and all(own.get(n) == shapes.get(n) for n in {*own, *shapes} - spare):
            made = respelling.applied(node, done.translation.on(own))
            made = evidence.of(made).on(made | evidence.of(made).implied(made))
            return records.of(done.weights, "").on(made)
        return tree.rebuilt(node, [(key, visit(child)) for key, child in tree.children(node)])

    node = visit(node)
    moves_values = not all(term.name for term in done.translation.made.values())
    for one in averages.find(node, done.architecture.where) if moves_values else ():
        if one.share_of(shapes.values()) and set(one.shapes) <= set(shapes.values()):
            remedy = "Leave it out (--drop), or translate it as the model, with at= (--at)."
            error = one.refusal("the translation splits, fuses or permutes its parameters", remedy)
            node = tree.replaced(node, one.path, Deferred.failing(error))
    return node


def _with_optimizer(
    root: object, path: tree.Path, read: Callable[[], StoredOptimizer], done: Respelt, label: str
) -> tree.Node:
    """One that cannot follow its weights fails when it is read."""
    said = evidence.of(tree.get(root, path))
    is_anothers = said.model not in ("", label)
    owner = evidence.of(_node_at(root, (said.model,)))
    if is_anothers and owner.architecture != evidence.of(done.weights).architecture:
        return root  # its model has kept its spelling
    try:
        node = with_own_state(done.optimizer(read(), [label]).as_tree())
    except ReshardError as error:
        node = dict.fromkeys(("state", "param_groups"), Deferred.failing(error))
    return tree.replaced(root, path, said.on(node))
