"""Whose tensor is which: the one layer that every verb asks. It needs no torch."""
