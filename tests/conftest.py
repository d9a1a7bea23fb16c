import gc
import os
from collections import defaultdict

import pytest

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("OMP_NUM_THREADS", "1")

collect_ignore = ["gpu"]  # unless it is named, as by `make test-gpu`

_QUICK_CASES = 3
# Few files use a larger world, and each idle rank holds about 100 MB.
_KEPT_RANKS = 4


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help=f"run up to {_QUICK_CASES} cases of each test, except those marked slow, and those "
        "that need ranks or an S3 server and are not marked quick",
    )


def _is_quick(item):
    if item.get_closest_marker("slow"):
        return False
    return item.get_closest_marker("quick") or not {"ranks", "s3_server"} & set(item.fixturenames)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    cases = defaultdict(list)
    for item in filter(_is_quick, items):
        cases[item.function].append(item)
    chosen = {
        found[len(found) * n // _QUICK_CASES]
        for found in cases.values()
        for n in range(_QUICK_CASES)
    }
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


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
def worlds():
    by_size = {}
    yield by_size
    for world in by_size.values():
        world.stop()


@pytest.fixture(scope="module")
def ranks(worlds):
    """`ranks(n)` is a world of n processes, kept for later tests."""
    from ranks import World

    yield lambda size: worlds.setdefault(size, World(size))
    for size, world in worlds.items():
        if size > _KEPT_RANKS:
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
