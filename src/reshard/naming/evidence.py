"""What a stored dict says about its names, beside the names themselves.

It hangs on the dict as attributes, as torch's own `_metadata` does. So it moves with the dict
through any tree, a pickle keeps it, and other readers pass over it.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reshard.core import tree
from reshard.naming.names import WRAPPERS, inside, is_within, join, owner

SORTED, KEPT = "sorted", "kept"
ASSUMED = "assumed"


@dataclass(frozen=True)
class Evidence:
    #: torch's: each module's version, by name, in the order of the saved model. The root is "".
    metadata: Mapping[str, dict] = field(default_factory=dict)
    #: The free text in a safetensors header.
    header: Mapping[str, str] = field(default_factory=dict)
    #: Names that a header or a config declares to be other names of a stored tensor. Such a name
    #: fills a target that has it, and is never unexpected. It need not be a key of the dict.
    ties: Mapping[str, str] = field(default_factory=dict)
    #: For an optimizer: the dotted path of the model that it was saved with.
    model: str = ""
    #: "sorted" or "kept", where a conversion has made the order of the keys look like the other.
    keys: str = ""
    #: For weights: their spelling and architecture, as text that `translation.records` reads.
    architecture: str = ""
    #: The submodule that `architecture` is about, where the saved module only holds the model.
    host: str = ""
    #: For one part of a model: its name in the whole, where that is not its entry's key.
    part: str = ""
    #: For an optimizer: "assumed", where its groups have their members from a framework's rule.
    groups: str = ""
    #: In place of `architecture` and `host`, where the saved module holds several models.
    hosted: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    def on(self, node: dict) -> dict:
        """A copy of `node` that carries this evidence."""
        said = {f"_{name}": value for name, value in vars(self).items() if value}
        made = OrderedDict(node) if said else dict(node)
        for attribute, value in said.items():
            setattr(made, attribute, value)
        return made

    def implied(self, node: Mapping[str, object]) -> dict[str, Any]:
        """The tied names that a dict lacks, with their tensors. Free text in a header is none."""
        lacking = (alias for alias in self.ties if alias not in node and alias not in self.header)
        return {alias: node[self.ties[alias]] for alias in lacking if self.ties[alias] in node}

    def stamped(self, versions: Mapping[str, dict]) -> Evidence:
        """With the versions of further modules. Equal ones are one object, and so pickled once."""
        kinds: dict[str, dict] = {}
        found = {**versions, **self.metadata}
        order = (*self.metadata, *versions)
        return replace(
            self, metadata={n: kinds.setdefault(repr(found[n]), found[n]) for n in order}
        )

    def renamed(self, new: Mapping[str, str]) -> Evidence:
        """For the same tensors under `new` names. What concerns none of them is left out."""
        ties = {new.get(alias, alias): new[one] for alias, one in self.ties.items() if one in new}
        host = _host(self.host, new) if self.architecture else self.host
        said = replace(self, metadata=_moved(self.metadata, new), ties=ties, host=host)
        left = (one for one in self.hosted if any(is_within(old, one) for old in new))
        return said.of_models({_host(one, new): self.hosted[one] for one in left})

    def of_models(self, records: Mapping[str, str]) -> Evidence:
        """With the architecture of each of these submodules."""
        if len(records) != 1:
            return replace(self, hosted=records)
        ((host, architecture),) = records.items()
        return replace(self, architecture=architecture, host=host, hosted={})


def _host(host: str, new: Mapping[str, str]) -> str:
    """Where most of a model's tensors go with their own names intact."""
    own = [old for old in new if is_within(old, host)]
    ends = ((f".{new[old]}", f".{inside(old, host)}") for old in own)
    votes = Counter(name.removesuffix(end)[1:] for name, end in ends if name.endswith(end))
    return next((moved for moved, n in votes.items() if 2 * n > len(own)), host)


def _moved(metadata: Mapping[str, dict], new: Mapping[str, str]) -> dict[str, dict]:
    """A module goes where its tensors go, and one that has none stays with the one around it."""
    if not metadata:
        return {}
    pairs = {owner(old): owner(name) for old, name in new.items()}
    # A wrapper that is not in the tensors' names may be in the modules'. What it wraps comes later.
    hidden = WRAPPERS.difference(part for old in pairs for part in old.split("."))
    saved = {
        join(*(p for p in key.split(".") if p not in hidden)): v for key, v in metadata.items()
    }
    moves: dict[str, str] = {}
    taken: set[str] = set()
    while pairs:
        above: dict[str, str] = {}
        for old, name in pairs.items():
            if old not in moves and name not in taken:
                moves[old] = name
                taken.add(name)
                while old.rpartition(".")[2] in WRAPPERS - {name.rpartition(".")[2]}:
                    old = owner(old)
                above |= {owner(old): owner(name)} if old and name else {}
        pairs = above
    for old in saved:
        if old and old not in moves and owner(old) in moves:
            name = join(moves[owner(old)], old.rpartition(".")[2])
            moves |= {} if name in taken else {old: name}
    return {moves[old]: facts for old, facts in saved.items() if old in moves}


def of(node: object) -> Evidence:
    """The evidence on a node. A file can put anything there, so what is malformed is left out."""
    said = vars(node) if isinstance(node, OrderedDict) else {}

    def table(attribute: str, kind: type) -> dict[str, Any]:
        found = said.get(attribute)
        pairs = found.items() if isinstance(found, dict) else ()
        return {key: value for key, value in pairs if type(key) is str and isinstance(value, kind)}

    found = map(said.get, ("_model", "_keys", "_architecture", "_host", "_part", "_groups"))
    texts = [text if type(text) is str else "" for text in found]
    tables = table("_metadata", dict), table("_header", str), table("_ties", str)
    return Evidence(*tables, *texts, hosted=table("_hosted", str))


def gathered(node: object) -> Evidence:
    """The evidence for a tree's dotted names: with the versions of the state dicts inside it."""
    said = of(node)
    inner = {
        join(str(key), module): facts
        for key, child in (tree.children(node) if isinstance(node, dict) else ())
        if isinstance(child, dict)
        for module, facts in gathered(child).metadata.items()
    }
    return replace(said, metadata={**said.metadata, **inner}) if inner else said


def is_tie(root: object, path: tree.Path) -> bool:
    """Whether the file only declares what lies there to be another tensor."""
    said = getattr(tree.get(root, path[:-1]), "_ties", None)
    return isinstance(said, dict) and path[-1] in said
