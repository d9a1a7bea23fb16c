"""`ModelRecord`: what a dict of weights says of its spelling and architecture, as `Evidence`."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from reshard.core import limits
from reshard.core.errors import parsing
from reshard.naming import evidence
from reshard.translation.edits import Translation

Config = Mapping[str, Any]
HF, TRANSFORMERS, STORED = "hf", "transformers", "stored"
META, MEGATRON = "meta", "megatron"
_WHAT = "record of the model's architecture"


@dataclass(frozen=True)
class ModelRecord:
    #: Empty if it is not known.
    spelling: str = ""
    #: The spelling of the optimizer state beside the weights, where that is another.
    trained_as: str = ""
    #: What config.json and generation_config.json would hold.
    config: Config = field(default_factory=dict)
    generation: Config = field(default_factory=dict)
    #: The config with the keys that transformers 4 reads as well, if there are any.
    published: Config = field(default_factory=dict)
    #: A producer's own sizes and switches, such as Meta's params.json, as plain JSON data.
    settings: Config = field(default_factory=dict)
    #: From `packed`: transformers' translation of the model from memory to disk.
    rules: str = ""

    def text(self) -> str:
        return json.dumps({key: value for key, value in vars(self).items() if value})

    def on(self, weights: dict) -> dict:
        """A copy of `weights` that carries this."""
        return replace(evidence.of(weights), architecture=self.text()).on(weights)


@lru_cache(maxsize=1)  # an export asks once to translate, and once to check
def unpacked(rules: str, where: str) -> tuple[Translation, list[str]]:
    with parsing(where, _WHAT):
        text = zlib.decompressobj().decompress(base64.b64decode(rules), limits.JSON_BYTES)
        data = json.loads(text)
        return Translation.from_json(data, where), list(map(str, data["optional"]))


def packed(to_disk: Translation, optional: Collection[str]) -> str:
    """`optional` are disk names that a file may lack. Experts make megabytes, so it is zipped."""
    text = json.dumps(to_disk.to_json() | {"optional": [*optional]}, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode())).decode()


def of(weights: object, where: str) -> ModelRecord:
    """Fields that a later release adds are passed over."""
    with parsing(where, _WHAT):
        said, empty = json.loads(evidence.of(weights).architecture or "{}"), vars(ModelRecord())
        found = {key: value for key, value in said.items() if key in empty}
        if odd := [key for key, value in found.items() if type(value) is not type(empty[key])]:
            raise TypeError(f"{odd[0]} has the wrong type")
        return ModelRecord(**found)


def of_folder(config: Config, settings: Config) -> ModelRecord:
    """For the weights beside a config.json. Since transformers 5, memory is not disk."""
    major = str(config.get("transformers_version")).partition(".")[0]
    trained_as = TRANSFORMERS if major.isdecimal() and major not in "1234" else ""
    return ModelRecord(HF, trained_as, _without_origin(config), settings=settings)


def _without_origin(config: Config) -> Config:
    """A record travels with the weights, and the path that they came from should not."""
    return {
        key: _without_origin(value) if type(value) is dict else value
        for key, value in config.items()
        if key != "_name_or_path"
    }
