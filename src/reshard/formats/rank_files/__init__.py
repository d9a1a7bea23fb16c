"""Checkpoints in which every rank wrote its own `torch.save` file."""

from reshard.formats.rank_files.numbering import named_by_rank
from reshard.formats.rank_files.reader import complete, read, read_files, read_sets

__all__ = ["complete", "named_by_rank", "read", "read_files", "read_sets"]
