"""Each of torch's schedulers, some inside others, and one that keeps another in its state dict."""

from torch.optim import lr_scheduler as torchs
from torch.optim.swa_utils import SWALR


class Warmup(torchs.LRScheduler):
    """Its state dict has `then` as the object, and with that the optimizer."""

    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]

    def step(self):
        super().step() if self.last_epoch < 2 else self.then.step()


def _sequential(optimizer):
    inner = [torchs.LinearLR(optimizer, total_iters=3), torchs.CosineAnnealingLR(optimizer, 12)]
    return torchs.SequentialLR(optimizer, inner, [3])


def _chained(optimizer):
    inner = [torchs.ConstantLR(optimizer, 0.5, 6), torchs.ExponentialLR(optimizer, 0.9)]
    return torchs.ChainedScheduler(inner)


def _rate(optimizer):
    return optimizer.param_groups[0]["lr"]


KINDS = {
    "ConstantLR": lambda o: torchs.ConstantLR(o, 0.5, 6),
    "CosineAnnealingLR": lambda o: torchs.CosineAnnealingLR(o, 7),
    "CosineAnnealingWarmRestarts": lambda o: torchs.CosineAnnealingWarmRestarts(o, 3, 2),
    "CyclicLR": lambda o: torchs.CyclicLR(o, _rate(o) / 4, _rate(o), 3, mode="triangular2"),
    "ExponentialLR": lambda o: torchs.ExponentialLR(o, 0.9),
    "LambdaLR": lambda o: torchs.LambdaLR(o, lambda step: 1 / (1 + step)),
    "LinearLR": lambda o: torchs.LinearLR(o, total_iters=10),
    "MultiplicativeLR": lambda o: torchs.MultiplicativeLR(o, lambda step: 1 - step / 50),
    "MultiStepLR": lambda o: torchs.MultiStepLR(o, [2, 6, 11]),
    "OneCycleLR": lambda o: torchs.OneCycleLR(o, _rate(o), total_steps=20),
    "PolynomialLR": lambda o: torchs.PolynomialLR(o, 16, 2),
    "ReduceLROnPlateau": lambda o: torchs.ReduceLROnPlateau(o, patience=2, cooldown=1),
    "StepLR": lambda o: torchs.StepLR(o, 3, 0.5),
    "SWALR": lambda o: SWALR(o, _rate(o) / 5, 10),
    "SequentialLR": _sequential,
    "ChainedScheduler": _chained,
    "chained in sequential": lambda o: torchs.SequentialLR(
        o, [_chained(o), torchs.StepLR(o, 2)], [5]
    ),
    "sequential in chained": lambda o: torchs.ChainedScheduler([_sequential(o), _chained(o)]),
    "one in another's state": lambda o: Warmup(o, torchs.ExponentialLR(o, 0.9)),
    "three deep": lambda o: Warmup(o, Warmup(o, torchs.ExponentialLR(o, 0.9))),
}


def step(scheduler, number):
    bare = getattr(scheduler, "scheduler", scheduler)
    scheduler.step(*[float(number)] * isinstance(bare, torchs.ReduceLROnPlateau))
