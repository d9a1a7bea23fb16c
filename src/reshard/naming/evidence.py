"""What a stored dict says about its names, beside the names themselves.

It hangs on the dict as attributes, as torch's own `_metadata` does. So it moves with the dict
through any tree, a pickle keeps it, and other readers pass over it.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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

    def on(self, node: dict) -> dict:
        """A copy of `node` that carries this evidence."""
        said = {f"_{name}": value for name, value in vars(self).items() if value}
        made = OrderedDict(node) if said else dict(node)
        for attribute, value in said.items():
            setattr(made, attribute, value)
        return made


def of(node: Any) -> Evidence:
    """The evidence on a node. A file can put anything there, so what is malformed is left out."""
    said = vars(node) if isinstance(node, OrderedDict) else {}

    def table(attribute: str, kind: type) -> dict[str, Any]:
        found = said.get(attribute)
        pairs = found.items() if isinstance(found, dict) else ()
        return {key: value for key, value in pairs if type(key) is str and isinstance(value, kind)}

    model = said.get("_model")
    tables = table("_metadata", dict), table("_header", str), table("_ties", str)
    return Evidence(*tables, model if type(model) is str else "")
