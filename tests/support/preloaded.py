"""What the fork server imports, once, so that no rank and no `torchrun` job waits for it."""

import gc
import importlib

import reshard

_MODULES = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.run", "live"]

gc.disable()
try:
    for module in _MODULES:
        importlib.import_module(module)
    for name in ("save", "load", "convert", "Checkpointer"):
        getattr(reshard, name)
finally:
    gc.freeze()  # or each child's collections would walk all of it, and so copy its pages
    gc.enable()
