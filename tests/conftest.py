import gc
import os

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the million objects that imports make out of the garbage collector's rounds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a world of n processes, kept for later tests."""
    from ranks import World

    worlds = {}
    yield lambda size: worlds.setdefault(size, World(size))
    for world in worlds.values():
        world.stop()


@pytest.fixture(scope="session")
def s3_server():
    from s3 import Server

    server = Server()
    yield server
    server.stop()


@pytest.fixture
def s3(s3_server):
    """An empty bucket on a local server. See tests/support/s3.py."""
    bucket = s3_server.bucket()
    yield bucket
    bucket.empty()
