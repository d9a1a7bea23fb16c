"""`convert(to="hf")`: the config that goes with the weights, and the proof that they fit it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from reshard.core.errors import MismatchError, ReshardError, listing
from reshard.core.lazy import LazyTensor
from reshard.formats.hugging_face import files, parts, writer
from reshard.formats.hugging_face.layouts import ModelPart
from reshard.formats.hugging_face.writer import Folder
from reshard.formats.safetensors import torchao
from reshard.naming import evidence, renaming
from reshard.naming.names import inside, is_within
from reshard.naming.parts import is_of_an_embedder
from reshard.naming.targets import MODEL
from reshard.offline import configs, tied_names
from reshard.offline.opening import Opened
from reshard.storage.places import Place
from reshard.translation import checking, dequantizing, meta_llama, records, spellings, unpacking
from reshard.translation.architecture import Architecture
from reshard.translation.records import HF, META, Config, ModelRecord
from reshard.translation.respelling import Request, shapes_of


@dataclass(frozen=True)
class Export:
    source: Opened
    place: Place
    #: As they are stored.
    weights: Mapping[str, object]
    #: The label of their entry.
    entry: str = ""
    #: Where they are one of several, which need not be any library's model.
    part: ModelPart | None = None

    @cached_property
    def _record(self) -> ModelRecord:
        return records.of(self.weights, self.source.index.where)

    def request(self, spelling: str | None) -> Request:
        """An export is in the "hf" spelling, wherever a config says what that is."""
        source = self.source.source_spelling
        is_folder = self._record.spelling == HF and not source
        is_known = (
            source or self.config.get("model_type") or spellings.claiming(shapes_of(self.weights))
        )
        is_implied = is_known and not (is_folder or writer.holds_adapter(self.side, self.weights))
        return Request(spelling or (HF if is_implied else None), source, self.config)

    @cached_property
    def _own_folders(self) -> list[Place]:
        return configs.own(self.source.place, self.entry)

    @property
    def _folders(self) -> list[Place]:
        return [self.source.config_from] if self.source.config_from else self._own_folders

    @cached_property
    def side(self) -> dict[str, bytes]:
        """The small files. Those at `place` stay, unless the source has their like."""
        found: dict[str, bytes] = {}
        read = configs.side_files if self.source.config_from else files.side_files
        for folder in self._folders:
            found |= read(folder)
        # A config.json in a run's folder may be the program's settings.
        is_given = self.source.config_from or not self._record.rules
        if self._record.config and not (files.CONFIG in found and is_given):
            found |= configs.recorded(self._record)
        if self.source.adapter and not self.source.config_from:  # it may have added tokens
            found = files.overlaid(
                found, files.without_configs(files.side_files(self.source.adapter))
            )
        if self.place.kind() == "folder":
            found = files.overlaid(files.side_files(self.place), found)
        found = _without_averaging(found)
        return _unquantized(found) if self.source.is_dequantized else found

    @cached_property
    def config(self) -> Config:
        data = self.side.get(files.CONFIG)
        config = {} if data is None else files.parse_config(data, files.CONFIG)
        is_headless = self.part and self.part.is_headless and "model_type" in config
        return {key: v for key, v in config.items() if not (is_headless and key == "architectures")}

    def planned(
        self, weights: dict[str, LazyTensor], is_hf: bool, shard_bytes: int, cast: np.dtype | None
    ) -> Folder:
        """Weights that are meant to be in the "hf" spelling have to fit the config."""
        is_adapter = writer.holds_adapter(self.side, weights)
        if self.part and not (is_adapter or checking.names_a_model(self.config)):
            if is_hf:
                checking.require_like(weights, self._base(), self.source.index.where)
            return writer.of_module(weights, self.side)
        if not is_hf or is_adapter:
            return writer.plan(weights, self.side, shard_bytes, cast)
        where = self.source.index.where
        is_chosen = self.part or self.source.config_from or MODEL in self.source.choices.at
        if is_of_an_embedder(self.weights) and not is_chosen:
            raise MismatchError(
                "these weights are a module of a sentence-transformers model, whose embeddings "
                "also depend on its other modules, such as the pooling.",
                "Name that model's folder with config_from= (--config-from). For the encoder "
                "alone, name its entry with at= (--at).",
                where,
            )
        weights = of_host(weights, where)
        side, config, settings = self.side, self.config, self._record.settings
        if not config and self._record.spelling == META:
            config = meta_llama.config_of(settings, shapes_of(weights), where)
            side = side | {files.CONFIG: configs.as_json(config)}
        architecture = Architecture(where, config, records.of(weights, where))
        fit = checking.require_fit(architecture, torchao.folded(weights), self._base())
        # The config says the rest. A way back to the producer's spelling needs its settings.
        kept = ModelRecord(settings=settings).text() if settings else ""
        bare = replace(evidence.of(weights), architecture=kept).on(weights)
        left_out = partial(tied_names.left_out, weights, architecture)
        folder = writer.plan(bare, side, shard_bytes, cast, fit.ties, left_out)
        return replace(folder, notes=[*fit.notes, *folder.notes])

    def _base(self) -> checking.Base:
        folder = configs.holder(self._folders) or (
            self.place if self.config and not self._record.config else None
        )

        def weights() -> Mapping[str, LazyTensor] | None:
            with suppress(ReshardError):  # such as pointers of Git LFS
                index = parts.weights(folder) if folder else None
                if folder and index and self.source.is_dequantized:
                    found = unpacking.everywhere(torchao.folded(index.tree))
                    return dequantizing.dequantized(found, configs.read([folder]), index.where)
                return torchao.folded(index.tree) if index else None
            return None

        return checking.Base(weights, str(folder) in map(str, self._own_folders))


def of_host(weights: dict[str, LazyTensor], where: str) -> dict[str, LazyTensor]:
    """Under the names that they have in the model which the config describes."""
    host = evidence.of(weights).host
    if outside := [name for name in weights if not is_within(name, host)]:
        raise MismatchError(
            f"the config describes only the submodule {host}, and these weights are outside it: "
            f"{listing(outside)}.",
            'Leave them out with drop= (--drop), or keep them with spelling="stored". If they '
            "are parts of a pipeline or an embedder, name its folder as config_from=.",
            where,
        )
    table = {name: inside(name, host) for name in weights}
    return renaming.applied(table, weights, where) if host else weights


def _without_averaging(side: dict[str, bytes]) -> dict[str, bytes]:
    """diffusers warns of these settings when it loads an average as a model."""
    data = side.get(files.CONFIG, b"")
    config = files.parse_config(data, files.CONFIG) if b"use_ema_warmup" in data else {}
    if config.keys() >= parts.AVERAGING:
        return side | {
            files.CONFIG: configs.as_json({k: config[k] for k in config.keys() - parts.AVERAGING})
        }
    return side


def _unquantized(side: dict[str, bytes]) -> dict[str, bytes]:
    side = {name: data for name, data in side.items() if not files.QUANTIZATION.fullmatch(name)}
    if files.CONFIG in side:
        config = files.parse_config(side[files.CONFIG], files.CONFIG)
        side[files.CONFIG] = configs.as_json(dequantizing.unquantized(config))
    return side
