"""Holding a background save still, so that a test can act while it is under way."""

import threading
from contextlib import contextmanager
from unittest import mock


@contextmanager
def held_up(owner, name):
    """Keep background threads waiting in front of a function until the block ends."""
    gate, original = threading.Event(), getattr(owner, name)

    def waiting(*args, **kwargs):
        if threading.current_thread() is not threading.main_thread():
            gate.wait()
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, waiting):
        try:
            yield gate
        finally:
            gate.set()
