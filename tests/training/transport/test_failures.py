"""Bad input and failing ranks: one error everywhere, with nothing lost."""

import errno
import os
import pickle
import resource
import signal
import time
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from unittest import mock

import corpus
import live
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import reshard


def _refused_load(source, *fragments):
    with live.refused(state := live.trained("fsdp2"), *fragments):
        try:
            reshard.load(source, state)
        except reshard.ReshardError as error:
            message = type(error), str(error)
            raise
    return message


def _missing(folder):
    return folder / "nowhere", "nowhere", "Check"


def _cut(folder):
    reshard.save(folder, live.trained())
    file = next((folder / "model").iterdir())
    os.truncate(file, file.stat().st_size // 2)
    return folder, file.name, "Copy it again"


def _lfs_pointer(folder):
    lines = "version https://git-lfs.github.com/spec/v1", f"oid sha256:{'0' * 64}", "size 99", ""
    (folder / "model.safetensors").write_text("\n".join(lines))
    return folder, "model.safetensors", "git lfs pull"


def _wrong_model(folder):
    reshard.save(folder, live.trained(hidden=8))
    return folder, "blocks.1.up.weight", "(24, 16)", "(8, 16)"


def _hole(folder):
    path = corpus.Case("dcp-fsdp2-torch2.13-w3").copy(folder)
    metadata = dcp.FileSystemReader(path).read_metadata()
    chunks = metadata.state_dict_metadata["model.head.weight"].chunks
    chunks.remove(max(chunks, key=lambda chunk: chunk.offsets))
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    return path, "head.weight", "hole"


@pytest.mark.parametrize("make", [_missing, _cut, _lfs_pointer, _wrong_model, _hole])
def test_bad_input_gets_one_error_on_every_rank(ranks, tmp_path, make):
    assert len(set(ranks(3).run(_refused_load, *make(tmp_path)))) == 1


def _flipped(path, file):
    with pytest.raises(reshard.DamageError, match=f"{file}.*model\\.") as caught:
        reshard.load(path, live.build("fsdp2"))
    assert caught.value.target_modified


def test_a_flipped_byte_names_the_file_and_the_tensor(ranks, tmp_path):
    reshard.save(tmp_path, saved := live.trained())
    needle = saved["model"].head.weight.detach().numpy().tobytes()
    file = next(f for f in (tmp_path / "model").iterdir() if needle in f.read_bytes())
    data = bytearray(file.read_bytes())
    data[data.index(needle) + 3] ^= 0x40
    file.write_bytes(data)
    ranks(3).run(_flipped, tmp_path, file.name)


class Broken:
    def state_dict(self):
        if dist.get_rank() == 1:
            raise KeyError("no such counter")
        return {}

    def load_state_dict(self, state):
        pass


@contextmanager
def _small_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def _failing_save(path, fault, background):
    state = live.trained("fsdp2")
    reshard.save(path / "shared", state)
    expected, files = live.values(state), sorted((path / "shared").rglob("*"))
    live.train(state, [2])
    is_faulty = dist.get_rank() == 1
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    faults = {"quota": _small_disk(), "full disk": mock.patch("os.fsync", side_effect=full)}
    where = path / ("private" if is_faulty and fault == "unshared" else "shared")
    more = {"broken": Broken()} if fault == "exception" else {}
    with (
        faults.get(fault if is_faulty else "", nullcontext()),
        pytest.raises(reshard.ReshardError) as caught,
    ):
        if background:
            reshard.save_async(where, state | more).result()
        else:
            reshard.save(where, state | more)
    dist.barrier()
    assert sorted((path / "shared").rglob("*")) == files
    reshard.load(path / "shared", state)
    live.assert_same(live.values(state), expected)
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("exception", "no such counter"),
        ("full disk", "space"),
        ("quota", "large"),
        ("unshared", "shared"),
    ],
)
def test_a_failure_on_one_rank_is_raised_on_all(ranks, tmp_path, fault, words, background):
    (error,) = set(ranks(3).run(_failing_save, tmp_path, fault, background))
    assert words in error[1]


def _different_calls(path):
    call = reshard.save if dist.get_rank() else reshard.state_dict
    with pytest.raises(reshard.ReshardError, match="different reshard calls"):
        call(*[path] * (call is reshard.save), {"t": torch.ones(1)})


def test_ranks_in_different_calls_do_not_hang(ranks, tmp_path):
    ranks(2).run(_different_calls, tmp_path)


def _interrupted(path, victim):
    def progress(done, total):
        if dist.get_rank() == victim:
            raise KeyboardInterrupt

    reshard.save(path, {"n": reshard.PerRank(1)})
    with pytest.raises(KeyboardInterrupt if dist.get_rank() == victim else reshard.ReshardError):
        reshard.save(path, {"n": reshard.PerRank(2)}, progress=progress)
    dist.barrier()
    reshard.load(path, {"n": (mine := reshard.PerRank(None))})
    assert mine.value == 1


@pytest.mark.parametrize("victim", [0, 2])
def test_ctrl_c_on_one_rank_frees_the_others_and_the_next_call_works(ranks, tmp_path, victim):
    ranks(3).run(_interrupted, tmp_path, victim)


def _slower_than_the_timeout(path):
    dist.barrier()  # or a rank that is still importing this file would use up the timeout
    group = dist.new_group(timeout=timedelta(seconds=3))

    def progress(done, total):
        time.sleep(4 if dist.get_rank() == 1 and not done else 0)

    reshard.save_async(path, {"n": reshard.PerRank(1)}, group=group, progress=progress).result()
    if dist.get_rank() == 0:
        with pytest.raises(reshard.ReshardError, match="did not make this call"):
            reshard.save_async(path, {"n": 2}, group=group).result()
    dist.barrier()


def test_the_groups_timeout_is_for_joining_a_background_save_and_not_for_writing(ranks, tmp_path):
    ranks(2).run(_slower_than_the_timeout, tmp_path)


def _groups_and_alone(path):
    rank = dist.get_rank()
    pair = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(reshard.ReshardError, match="not a member"):
            reshard.save(path / "pair", {"n": 1}, group=pair)
        reshard.save(path / "alone", {"n": 0}, collective=False)
    else:
        reshard.save(path / "pair", {"n": reshard.PerRank(rank)}, group=pair)
        reshard.load(path / "pair", {"n": (mine := reshard.PerRank(None))}, group=pair)
        assert mine.value == rank
    dist.barrier()
    reshard.load(path / "alone", target := {"n": None}, collective=False)
    assert target == {"n": 0}
    with pytest.raises(reshard.ReshardError, match="hole"):
        reshard.save(path / f"part{rank}", live.build("fsdp2"), collective=False)


def test_a_subgroup_and_a_rank_alone(ranks, tmp_path):
    ranks(3).run(_groups_and_alone, tmp_path)


def _moved_internals(path, attribute):
    state = live.trained("fsdp1")
    reshard.save(path, state)
    delattr(state["model"]._handle.flat_param, attribute)
    for call in (reshard.save, reshard.load):
        with pytest.raises(reshard.UnsupportedError, match=f"internals.*{attribute}"):
            call(path, state)


@pytest.mark.parametrize("attribute", ["_param_extensions", "_shared_param_infos", "_shapes"])
def test_a_torch_whose_private_attributes_have_moved_is_named(ranks, tmp_path, attribute):
    ranks(2).run(_moved_internals, tmp_path, attribute)
