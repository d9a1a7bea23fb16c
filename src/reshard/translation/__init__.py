"""Spellings of an architecture, and the edits of an index that lead from one to another."""
