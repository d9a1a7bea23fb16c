"""accelerate within one of the test's ranks, as its launcher would have set it up."""

import os
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist
from layouts import averaging
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel


@contextmanager
def launched():
    """accelerate keeps its state in the process, which later tests use too."""
    from accelerate.state import AcceleratorState, GradientState
    from accelerate.utils import fsdp2_prepare_model as shard

    given = {"HF_HUB_OFFLINE": "1"}
    if dist.is_initialized():
        given |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(dist.get_rank()))
        given |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(dist.get_world_size()))
    sharding = "accelerate.accelerator.fsdp2_prepare_model", lambda *args: averaging(shard(*args))
    with mock.patch.dict(os.environ, given), mock.patch(*sharding):
        AcceleratorState._reset_state(reset_partial_state=True)
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def force_fsdp2(accelerator, **options):
    """On the CPU accelerate passes over its FSDP plugin. From here on, its own FSDP2 code runs."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState

    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", **options
    )


def wrapper_of(model, optimizer):
    """Which path has really run."""
    stepped = [one for group in optimizer.param_groups for one in group["params"]]
    if all(isinstance(one, DTensor) for one in stepped):
        return "fsdp2"
    return "ddp" if isinstance(model, DistributedDataParallel) else "plain"


def llama(seed, **config):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
    config = {"vocab_size": 31, "num_hidden_layers": 1, "tie_word_embeddings": True} | config
    return LlamaForCausalLM(LlamaConfig(**sizes, **config))
