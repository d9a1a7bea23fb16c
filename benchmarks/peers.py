"""Each contender's way to save and to load a model and its optimizer, and the physical floors."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchsnapshot
from contest import memory_of
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from zlib_ng.zlib_ng import crc32

import reshard

_BLOCK = 512 << 10


def _stock_tree(state):
    return dict(zip(state, get_state_dict(*state.values())))


def stock_save(folder, state, threads=1):
    dcp.save(_stock_tree(state), storage_writer=dcp.FileSystemWriter(folder, thread_count=threads))


def stock_load(folder, state):
    dcp.load(tree := _stock_tree(state), checkpoint_id=folder)
    set_state_dict(
        *state.values(), model_state_dict=tree["model"], optim_state_dict=tree["optimizer"]
    )


def stock_future(folder, state, stager=None):
    return dcp.async_save(_stock_tree(state), checkpoint_id=folder, async_stager=stager)


def stock_async(folder, state, stager=None):
    return stock_future(folder, state, stager).result


def stock_async_with_kept_buffers():
    return partial(stock_async, stager=DefaultStager(StagingOptions(False, False, False, False)))


def snapshot_save(folder, state):
    """TorchSnapshot syncs nothing, so as it comes its files do not outlast a power cut."""
    torchsnapshot.Snapshot.take(str(folder), state)
    os.sync()


def snapshot_load(folder, state):
    torchsnapshot.Snapshot(str(folder)).restore(state)


def reshard_async(folder, state, overlap=False):
    return reshard.save_async(folder, state, overlap=overlap).result


def _own_file(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(folder, str(dist.get_rank()))


def _bytes_of(state):
    return [tensor.numpy().reshape(-1).view("u1").data for tensor in memory_of(state)]


def raw_write(folder, state):
    """Write, CRC and fsync, with another thread keeping the disk busy meanwhile."""
    with _own_file(folder).open("wb", buffering=0) as file, ThreadPoolExecutor(1) as helper:
        syncing = None
        for memory in _bytes_of(state):
            for at in range(0, len(memory), _BLOCK):
                crc32(memory[at : at + _BLOCK])
                file.write(memory[at : at + _BLOCK])
            if syncing is None or syncing.done():
                syncing = helper.submit(os.fdatasync, file.fileno())
        os.fsync(file.fileno())


def raw_read(folder, state, block=None):
    """With `block`, a CRC is taken of each such part while it is still in the CPU's cache."""
    with _own_file(folder).open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
        for memory in _bytes_of(state):
            for at in range(0, len(memory), block or len(memory)):
                file.readinto(part := memory[at : block and at + block])
                if block:
                    crc32(part)


def memcpy(state):
    pairs = [(tensor.clone(), tensor) for tensor in memory_of(state)]

    def copy(folder, state):
        for out, tensor in pairs:
            out.copy_(tensor)
        return lambda: None

    return copy


def torch_save(folder, state):
    with _own_file(folder).open("wb") as file:
        torch.save({key: part.state_dict() for key, part in state.items()}, file)
        file.flush()
        os.fsync(file.fileno())


def by_name(state):
    tensors = dict(state["model"].state_dict())
    for name, parameter in state["model"].named_parameters():
        tensors |= {f"{name}.{k}": v for k, v in state["optimizer"].state[parameter].items()}
    return tensors


def torch_load(folder, state):
    """Copied into place, since `load_state_dict` would leave the moments unread in the map."""
    saved = torch.load(_own_file(folder), mmap=True)
    state["model"].load_state_dict(saved["model"])
    for values, stored in zip(
        state["optimizer"].state.values(), saved["optimizer"]["state"].values()
    ):
        for key, tensor in values.items():
            tensor.copy_(stored[key])


def safetensors_save(folder, state):
    safetensors.torch.save_file(by_name(state), _own_file(folder))
    os.sync()


def safetensors_load(folder, state):
    stored = safetensors.torch.load_file(_own_file(folder))
    for name, tensor in by_name(state).items():
        tensor.copy_(stored[name])


STOCK, SNAPSHOT, FLOOR, CHECKED = "stock DCP", "TorchSnapshot", "floor", "floor with CRC"
SAVERS = {STOCK: stock_save, SNAPSHOT: snapshot_save, FLOOR: raw_write, "reshard": reshard.save}
LOADERS = {
    STOCK: stock_load,
    SNAPSHOT: snapshot_load,
    FLOOR: raw_read,
    CHECKED: partial(raw_read, block=_BLOCK),
    "reshard": reshard.load,
}
