"""The checks that need a GPU, for `make test-gpu`. `--device=cpu` rehearses most without one."""

import pytest
import torch
from ranks import World


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "cpu"], default="cuda")
    parser.addoption("--ranks", type=int, choices=[2, 3, 4], default=4, help="the most to start")


@pytest.fixture(scope="session")
def device(pytestconfig):
    chosen = pytestconfig.getoption("device")
    if chosen == "cuda" and not torch.cuda.is_available():
        pytest.exit("torch finds no GPU. DEVICE=cpu (--device=cpu) rehearses without one.", 1)
    return chosen


@pytest.fixture
def card(device):
    if device != "cuda":
        pytest.skip("the CPU has nothing like it")


@pytest.fixture(scope="module")
def ranks(device):
    """`ranks(n)` is a world of n processes, over NCCL on as many cards as there are."""
    worlds, backend = {}, "nccl" if device == "cuda" else "gloo"
    yield lambda size: worlds.setdefault(size, World(size, backend))
    for world in worlds.values():
        world.stop()
