"""The pause of the cycle collector ends, whatever happens during it."""

import gc
import multiprocessing
import sys

import pytest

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
