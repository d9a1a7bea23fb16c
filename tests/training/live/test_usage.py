"""Bytecode changes with each release of Python, so each form of statement is read here."""

from reshard.training.live import usage


class Stepper:
    def __init__(self):
        self._build()

    def _build(self):
        self.setting = getattr(self, "setting", 1)

    def step(self, group, key):
        self.count += self.setting
        self.late = getattr(self, "late", 0) + 1
        self.seen.append(key)
        self.table[key] += 1
        self.cache[key] = (self.constant[key] * 2).add_(1)
        self.scratch = group["read"]
        first = self.buffers[0]
        first.mul_(self.scratch)
        for moment in self.moments:
            moment.add_(1)
        group["added"] += 1
        group["set"] = 2
        self._finish()

    def _finish(self):
        if self.is_first:
            self.is_first = False
        self.inner.step()
        self.inner.constant = self.constant
        self.inner.total += 1


def test_what_a_step_carries_over():
    found = usage.at_work(Stepper)
    advanced = {"count", "late", "seen", "table", "buffers", "moments", "is_first"}
    assert (found.advanced, found.carried) == (advanced, advanced | {"cache"})
    assert (found.stepped, found.keys) == ({"inner"}, {"added", "set"})
    assert found.counted == {"total"} and found.used.isdisjoint({"count", "seen"})
