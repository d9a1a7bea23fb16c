"""The pause of the cycle collector ends, whatever happens during it."""

import gc
import multiprocessing
import sys

import pytest
import torch

import reshard


def _report():
    sys.exit(0 if gc.isenabled() else 1)


class _Loader:
    """Starts its worker while it is being restored."""

    def state_dict(self):
        return {"position": 1}

    def load_state_dict(self, state):
        self.worker = multiprocessing.get_context("fork").Process(target=_report)
        self.worker.start()
        self.worker.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("is_on", [True, False])
def test_a_worker_forked_during_a_load_collects_as_its_parent_does(tmp_path, is_on):
    reshard.save(tmp_path, state := {"loader": _Loader()})
    (gc.enable if is_on else gc.disable)()
    try:
        reshard.load(tmp_path, state)
        assert gc.isenabled() == is_on == (state["loader"].worker.exitcode == 0)
    finally:
        gc.enable()


class _Noting:
    def state_dict(self):
        return {"position": 1}

    def load_state_dict(self, state):
        self.was_collecting = gc.isenabled()


class _WithOwnLoad(torch.nn.Linear):
    def load_state_dict(self, *args, **options):
        self.was_collecting = gc.isenabled()
        return super().load_state_dict(*args, **options)


class _WithExtraState(torch.nn.Linear):
    def get_extra_state(self):
        return 1

    def set_extra_state(self, state):
        self.was_collecting = gc.isenabled()


@pytest.mark.parametrize("own", [_Noting(), _WithOwnLoad(2, 2), _WithExtraState(2, 2)])
def test_the_programs_own_code_runs_with_the_collector_on(tmp_path, own):
    reshard.save(tmp_path, {"own": own})
    reshard.load(tmp_path, {"own": own})
    assert own.was_collecting


def test_torchs_own_objects_load_with_it_paused(tmp_path):
    class Noting(dict):
        def __setitem__(self, key, value):  # a plain value is put last
            super().__setitem__(key, gc.isenabled())

    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "collects": 1}
    reshard.save(tmp_path, state)
    reshard.load(tmp_path, state := Noting(state))
    assert state["collects"] is False and gc.isenabled()
