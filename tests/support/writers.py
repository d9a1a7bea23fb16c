"""Every writer and every usual reader, for a tiny Llama whose weights all equal its version."""

import atexit
import shutil
import tempfile
import warnings
from functools import cache
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers

import reshard

#: A `Checkpointer` chooses this name, and the other writers are given it.
NAME = "step-1"


@cache
def llama(version):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, version)
    return model


def _checkpointer(path, state, **options):
    with reshard.Checkpointer(str(path).removesuffix(f"/{NAME}"), **options) as run:
        run.save(1, state)


def _plugin(path, state, **options):
    reshard.LightningCheckpointIO(**options).save_checkpoint(state, path)


SAVERS = {
    "save": reshard.save,
    "save_async": lambda *args, **options: reshard.save_async(*args, **options).result(),
    "checkpointer": _checkpointer,
    "lightning": _plugin,
}
FORMATS = ("dcp", "hf", "torch", "safetensors")


def write(writer, path, version, options=None, **arguments):
    weights = dict(llama(version).state_dict())
    if writer in SAVERS:
        SAVERS[writer](path, {"state_dict": weights}, storage_options=options)
        return
    if writer == "cp":
        reshard.cp(source(arguments.pop("of"), version), path, storage_options=options, **arguments)
        return
    if writer == "hf":
        arguments = {"max_shard_size": 1200, "config_from": _config(), **arguments}
    reshard.convert(weights, path, writer, storage_options=options, **arguments)


@cache
def source(writer, version):
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    write(writer, Path(folder, NAME), version, **{"max_shard_size": 1400} if writer == "hf" else {})
    return Path(folder, NAME)


@cache
def _config():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    llama(0).config.save_pretrained(folder)
    return folder


def ours(path, options=None):
    found = reshard.open(path, storage_options=options).model
    return {name: tensor.torch() for name, tensor in found.items()}


def _from_pretrained(path):
    assert Path(path).is_dir()  # or it would ask the Hub
    return transformers.LlamaForCausalLM.from_pretrained(path, config=llama(0).config).state_dict()


def _stock_dcp(path):
    described = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    target = {k: torch.empty(v.size) for k, v in described.items() if hasattr(v, "size")}
    dcp.load(target, checkpoint_id=path)
    return target


def _torch_load(path):
    found = torch.load(path, weights_only=True)
    return found.get("state_dict", found.get("model", found))


READERS = {
    "ours": ours,
    "hf": _from_pretrained,
    "dcp": _stock_dcp,
    "torch": _torch_load,
    "safetensors": safetensors.torch.load_file,
}


def version_of(weights):
    """The version, or "other" for a mix, a part or another model."""
    values = {value for tensor in weights.values() for value in tensor.flatten().tolist()}
    is_whole = len(weights) == len(llama(0).state_dict())
    return values.pop() if len(values) == 1 and is_whole else "other"


def seen(path, readers=READERS):
    """The version that each reader gets, of those that do not raise."""
    found = {}
    for name in readers:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                weights = READERS[name](str(path))
        except reshard.ReshardError:
            continue
        except Exception:
            assert name != "ours"
            continue
        found[name] = version_of(weights)
    return found
