"""See `stream`."""

from reshard.storage.stream import MEMORY_BYTES, of, reading

__all__ = ["MEMORY_BYTES", "of", "reading"]
