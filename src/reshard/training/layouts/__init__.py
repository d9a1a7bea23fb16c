"""Live layouts: one module for each, which says what part of a tensor this rank holds.

Each of torch's private attributes is touched in the module of its layout, and nowhere else.
"""
