"""Of what a state dict leaves out, state is restored. Settings, logs and the trainer are not."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.optim import SGD
from wrapped import assert_resumes, mlp, torch_save, train

import reshard


class Schedule:
    def __init__(self, optimizer, peak=0.1):
        self.optimizer, self.count = optimizer, 0
        self.peak = peak

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.rate()

    def rate(self):
        return self.peak / self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, saved):
        self.count = saved["count"]


class Table(Schedule):
    def __init__(self, optimizer, peak):
        super().__init__(optimizer)
        self.tables = [np.linspace(peak, 0, 9), torch.linspace(peak, 0, 9)]
        self.tables[1][:2] = 0

    def rate(self):
        return float(sum(table[self.count] for table in self.tables))


class Settable(Schedule):
    def set_peak(self, peak):
        self.peak = peak


class Publishing(Schedule):
    def rate(self):
        self.optimizer.peak = self.peak * 2
        return super().rate()


@dataclasses.dataclass
class Row:
    rate: float


class Log:
    def __init__(self):
        self.rows = []

    def write(self, rate):
        self.rows.append(Row(rate))


class Logging(Schedule):
    def __init__(self, optimizer, peak):
        super().__init__(optimizer, peak)
        self.log, self.history, self.seconds = Log(), {"rates": []}, 0.0

    def rate(self):
        self.log.write(rate := super().rate())
        self.history["rates"].append(rate)
        self.seconds += 0.5
        return rate


class Trainer:
    def __init__(self, schedule):
        self.schedule, self.batches, self.seen = schedule, iter(range(9)), 0

    def rate(self):
        self.seen += next(self.batches)


class Owned(Schedule):
    def __init__(self, optimizer, peak):
        super().__init__(optimizer, peak)
        self.trainer = Trainer(self)


def _job(kind, peak, steps):
    optimizer = SGD((model := mlp(0)).parameters())
    schedule = kind(optimizer, peak)
    train(model, optimizer, range(steps), lambda _: schedule.step())
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("save", [reshard.save, torch_save])
@pytest.mark.parametrize("kind", [Table, Settable, Publishing, Logging, Owned])
def test_what_is_no_state_stays_the_targets(tmp_path, kind, save):
    save(tmp_path / "a", _job(kind, 0.5, 3))
    assert list(reshard.open(tmp_path / "a")["schedule"]) == ["count"]
    reshard.load(tmp_path / "a", target := _job(kind, 0.25, 0))
    assert target["schedule"].rate() == _job(kind, 0.25, 3)["schedule"].rate()


class Told(Schedule):
    def __init__(self, optimizer, peak):
        super().__init__(optimizer, peak)
        self.loss = 0.0

    def observe(self, loss):
        self.loss = loss

    def rate(self):
        return self.loss


def _told(folder):
    (saved := _job(Told, 0.5, 1))["schedule"].observe(1.0 + dist.get_rank())
    reshard.save(folder, saved)
    reshard.load(folder, target := _job(Told, 0.5, 0))
    return target["schedule"].loss


def test_what_each_rank_was_told_returns_to_it(ranks, tmp_path):
    assert ranks(2).run(_told, tmp_path) == [1.0, 2.0]


class Tallying(SGD):
    """Its state is in a helper without methods, and in a tensor that only a function writes."""

    def __init__(self, params):
        super().__init__(params, 0.1)
        self.params, self.row, self.total = params, Row(1.0), torch.zeros(3)

    def step(self):
        torch.nn.utils.clip_grad_norm_(list(self.params) or self.param_groups[0]["params"], 9)
        self.row.rate *= 0.9
        torch.add(self.total, 1, out=self.total)
        self.param_groups[0]["lr"] = self.row.rate / self.total.sum().item()
        super().step()


def test_state_that_no_method_of_its_own_changes(tmp_path):
    assert_resumes(
        tmp_path, lambda seed: {"model": (m := mlp(seed)), "optimizer": Tallying(m.parameters())}
    )


class Cached(Schedule):
    table = None

    def rate(self):
        if self.table is None:
            self.table = [self.peak / n for n in range(1, 9)]
        return self.table[self.count]


class Returning(Schedule):
    def __init__(self, optimizer, peak):
        super().__init__(optimizer)
        self.config, self._top = Row(peak), None

    def top(self):
        if self._top is not None:
            return self._top
        self._top = self.config.rate * 2
        return self._top

    def rate(self):
        return self.top() / self.count


class Flagged(Schedule):
    is_ready = False

    def prepare(self):
        if not self.is_ready:
            self.top, self.is_ready = self.doubled(), True

    def doubled(self):
        return self.peak * 2

    def rate(self):
        self.prepare()
        return self.top / self.count


class Drawn(Schedule):
    def rate(self):
        if not hasattr(self, "top"):
            self.top = self.peak * (1 + torch.rand(()).item())
        return self.top / self.count


@pytest.mark.parametrize("mode", ["load", "keep"])
@pytest.mark.parametrize("kind", [Cached, Returning, Flagged, Drawn])
def test_a_cache_is_restored_unless_its_setting_has_changed(tmp_path, kind, mode):
    reshard.save(tmp_path, saved := _job(kind, 0.5, 3))
    reshard.load(tmp_path, same := _job(kind, 0.5, 0), hyperparameters=mode)
    assert same["schedule"].rate() == saved["schedule"].rate()
    reshard.load(tmp_path, changed := _job(kind, 0.001, 0), hyperparameters=mode)
    expected = _job(kind, 0.001, 3)["schedule"].rate()
    assert changed["schedule"].rate() == pytest.approx(expected, rel=1 if kind is Drawn else 0)


class Late(Schedule):
    floor = None

    def rate(self):
        if self.count == 2 and self.floor is None:
            self.floor = self.peak
        return self.floor or 0.1


class First(Schedule):
    first = None

    def rate(self):
        if self.first is None:
            self.first = self.peak * self.count
        return self.first


class Cycling(Schedule):
    left = 0

    def rate(self):
        if not self.left:
            self.left = self.peak * 10
        self.left -= 1
        return self.left / 100


class Once(Schedule):
    is_done = False

    def rate(self):
        if not self.is_done:
            self.is_done = True
            self.optimizer.param_groups[0]["momentum"] += self.peak
        return self.optimizer.param_groups[0]["momentum"]


@pytest.mark.parametrize("kind", [Late, First, Cycling, Once])
def test_what_also_depends_on_the_steps_is_no_cache(kind):
    reshard.load(saved := _job(kind, 0.5, 3), target := _job(kind, 0.25, 0))
    assert target["schedule"].rate() == saved["schedule"].rate()
