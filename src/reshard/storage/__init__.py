"""Byte ranges in and durable files out, with checksums, on threads, in bounded memory."""
