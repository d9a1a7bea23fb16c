"""Megatron Core's checkpoints."""

from reshard.formats.frameworks.megatron.reader import read

__all__ = ["read"]
