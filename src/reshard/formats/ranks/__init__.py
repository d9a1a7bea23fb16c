"""Checkpoints in which every rank wrote its own `torch.save` file."""

from reshard.formats.ranks.reader import complete, read, read_files

__all__ = ["complete", "read", "read_files"]
