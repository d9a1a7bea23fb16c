"""Whatever is in a file, each parser gives a result or a ReshardError, and runs no code.

RESHARD_FUZZ_ROUNDS sets the number of mutated inputs for each parser.
"""

import ast
import collections
import os
import pickle
import subprocess
import sys
from pathlib import Path

import corpus
import numpy as np
import pytest
import tinylm
import torch

import reshard
from reshard.core.index import Hints
from reshard.training.live.census import outline_of

ROUNDS = int(os.environ.get("RESHARD_FUZZ_ROUNDS", "40"))
# The corpus cases that each parser's inputs are made from, by the starts of their names.
CASES = {
    "torch.save": ["save-objects", "save-views", "save-whole-module", "save-param-names"],
    "older torch.save": ["save-nonzip", "save-model-optimizer-torch1.5"],
    "stock DCP": ["dcp-fsdp1-model-only", "dcp-ddp-raw-torch2.1-", "dcp-fsdp2-torch2.16"],
    "DCP variants": ["dcp-zstd", "dcp-safetensors", "dcp-no-collectives-torch2.13", "dcp-titan-f"],
    "Hugging Face": ["hfhub", "dcp-hf-sharded"],
    "ShardedTensor": ["ranks-fsdp1-shardedtensor-torch2.1-w2", "ranks-fsdp1-local-flat-torch1"],
    "DTensor": ["ranks-fsdp2-verl-torch2.4", "ranks-fsdp2-tp-torch2.13", "ranks-fsdp1-dtensor"],
    "DeepSpeed": ["deepspeed-zero0", "deepspeed-zero2-w2-a", "deepspeed-zero3-w2-f", "deepspeed-u"],
    "accelerate and Lightning": ["accelerate", "lightning-fabric", "composer-ddp"],
    "ByteCheckpoint": ["bytecheckpoint"],
    "Megatron and Llama": ["megatron", "fairscale"],
    "TorchSnapshot": ["torchsnapshot"],
}


def _fuzz(samples, folder):
    (folder / "plan").write_bytes(pickle.dumps((samples, range(ROUNDS))))
    command = [sys.executable, Path(__file__).with_name("worker.py"), folder / "plan"]
    # Each of these threads would reserve address space, which is what the cap counts.
    threads = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | threads)
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = ast.literal_eval(done.stdout)
    assert sum(outcomes.values()) == ROUNDS and outcomes["refused"] > 0


def _hints(facts):
    if facts["self_describing"] and facts["optimizer_keys"] != "flat":
        return None
    model = tinylm.build(**facts["model"])
    optimizer = tinylm.adamw(model, 1 if facts["optimizer"] == "adamw1" else 2)
    return Hints(outline_of((model, optimizer)), split_dims=facts.get("split_dims"))


@pytest.mark.parametrize("parser", CASES)
def test_real_checkpoints(parser, tmp_path):
    cases = corpus.cases(*CASES[parser])
    _fuzz([(case.copy(tmp_path), _hints(case.facts)) for case in cases], tmp_path)


def _values():
    arrays = [np.arange(6).reshape(2, 3), np.float32(1), np.array(["a"]), np.array([None])]
    containers = [collections.OrderedDict(a=1), collections.deque([1], 2), {(1, 2): {3}}]
    return {"w": torch.ones(2, 3), "values": [*arrays, *containers, range(3), Path("a"), b"b"]}


def test_plain_pickles(tmp_path):
    for protocol in (2, 5):
        (tmp_path / str(protocol)).write_bytes(pickle.dumps(_values(), protocol))
    _fuzz([(tmp_path / "2", None), (tmp_path / "5", None)], tmp_path)


def test_our_own_index(tmp_path):
    model = tinylm.build(layers=1, tied=True)
    optimizer = tinylm.adamw(model)
    tinylm.train(model, optimizer, range(1))
    rest = {"loader": reshard.PerRank(3), (1, 2): [torch.ones(1), (torch.ones(0), 4)]}
    reshard.save(tmp_path / "a", {"model": model, "optimizer": optimizer})
    reshard.save(tmp_path / "b", _values() | {"rest": collections.OrderedDict(rest)})
    _fuzz([(tmp_path / "a", None), (tmp_path / "b", None)], tmp_path)
