"""Adapters that plug reshard into other libraries."""
