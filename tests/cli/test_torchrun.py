"""One conversion, shared by several ranks."""

import os
import subprocess
import sys

import pytest
import torch
from command import files, flip
from corpus import Case, assert_same_bits
from jobs import reserved_port

import reshard

CASE = Case("deepspeed-zero3-w3")


def _assert_weights(path):
    found = reshard.open(path).model
    assert found.keys() == CASE.weights().keys()
    for name, expected in CASE.weights().items():
        assert_same_bits(found[name].numpy(), expected, name)


@pytest.fixture
def port():
    with reserved_port() as number:
        yield number


@pytest.mark.slow
def test_two_agents_on_loopback_share_a_conversion(tmp_path, port):
    launch = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    job = ["-m", "reshard", "convert", CASE.path, tmp_path / "out", "--to", "dcp"]
    agents = [
        subprocess.Popen(
            [sys.executable, *launch.split(), f"--node-rank={node}", *job],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        )
        for node in range(2)
    ]
    try:
        first, second = (agent.communicate(timeout=300)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert [agent.returncode for agent in agents] == [0, 0]
    assert "wrote" in first and "wrote" not in second
    assert not second or torch.__version__ < "2.9"  # whose gloo prints of its own accord
    written = [(tmp_path / "out").rglob(f"__{rank}_*.distcp") for rank in range(2)]
    sizes = [sum(file.stat().st_size for file in own) for own in written]
    assert min(sizes) > sum(sizes) / 3
    _assert_weights(tmp_path / "out")
    assert reshard.diff(CASE.path, tmp_path / "out").equal


def _convert(source, dest, to):
    from reshard.training.transport.teams import team_for

    totals = [0]
    options = {"max_shard_size": 4000, "progress": lambda done, total: totals.append(total)}
    try:
        done = reshard.convert(source, dest, to, _team=team_for(None, True), **options)
    except reshard.ReshardError as error:
        return type(error)
    return done.nbytes, max(totals)


@pytest.mark.parametrize("to", ["dcp", "hf", "safetensors", "torch"])
def test_ranks_split_a_folder_and_leave_a_file_to_the_first(ranks, tmp_path, to):
    totals, shares = zip(*ranks(3).run(_convert, CASE.path, tmp_path / "out", to))
    assert len(set(totals)) == 1 and totals[0] >= sum(shares) > 0
    assert all(shares) if to in ("dcp", "hf") else not any(shares[1:])
    _assert_weights(tmp_path / "out")
    assert os.listdir(tmp_path) == ["out"]
    assert ranks(3).run(_convert, CASE.path, tmp_path / "out", to) == [reshard.StorageError] * 3


@pytest.mark.parametrize("to", ["dcp", "hf"])
def test_damage_that_one_rank_meets_stops_all_and_leaves_nothing(ranks, tmp_path, to):
    reshard.convert(CASE.weights(), source := tmp_path / "source.pt")
    flip(source, source.read_bytes().index(CASE.weights()["head.weight"].tobytes()))
    assert ranks(3).run(_convert, source, tmp_path / "out", to) == [reshard.DamageError] * 3
    assert list(files(tmp_path)) == ["source.pt"]
