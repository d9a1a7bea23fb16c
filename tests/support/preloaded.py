"""What the fork server imports, once, so that no rank and no `torchrun` job waits for it."""

import gc
import importlib

_MODULES = ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.run", "live"]

gc.disable()
for module in _MODULES:
    importlib.import_module(module)
gc.freeze()  # or each child's collections would walk all of it, and so copy its pages
gc.enable()
