import os

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def ranks():
    """`ranks(n)` is a world of n processes, kept for later tests."""
    from ranks import World

    worlds = {}
    yield lambda size: worlds.setdefault(size, World(size))
    for world in worlds.values():
        world.stop()
