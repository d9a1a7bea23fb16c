"""Saving live state, at once or in the background."""
