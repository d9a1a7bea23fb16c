"""Stock `dcp.load`, with reshard's reader in the place of its own."""

from unittest import mock

import corpus
import layouts
import live
import pytest
import tinylm
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

import reshard

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class App:
    """The nesting of PyTorch's own tutorial."""

    def __init__(self, state):
        self.live, self.step = list(state.values()), None

    def state_dict(self):
        model, optimizer = get_state_dict(*self.live)
        return {"model": model, "optim": optimizer, "step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]
        set_state_dict(*self.live, model_state_dict=state["model"], optim_state_dict=state["optim"])


def _load(state, source, planner=None, **options):
    dcp.load(state, storage_reader=reshard.StorageReader(source, **options), planner=planner)


def _old_file(path):
    """One file from a DDP job: wrapped names, and an optimizer keyed by position."""
    saved = live.trained()
    saved["optimizer"].param_groups[1]["lr"] = 0.5
    weights = {f"module.{name}": value for name, value in saved["model"].state_dict().items()}
    torch.save({"net": weights, "opt": saved["optimizer"].state_dict(), "step": 2}, path)
    return live.values(saved), live.settings(saved), live.train(saved, [2, 3])


def _into_app(layout, path, expected):
    state = live.build(layout, seed=1)
    _load({"app": (app := App(state))}, path)
    live.assert_same(live.values(state), expected[0])
    assert (app.step, live.settings(state)) == (2, expected[1])
    assert live.train(state, [2, 3]) == pytest.approx(expected[2], rel=1e-4)


@pytest.mark.parametrize(
    ("layout", "size"), [("fsdp2", 3), ("fsdp1", 2), live.uneven_2d("fsdp2_tp", 6)]
)
def test_wrappers_nesting_and_ids_are_resolved(ranks, tmp_path, layout, size):
    ranks(size).run(_into_app, layout, tmp_path / "old.pt", _old_file(tmp_path / "old.pt"))


def _as_torchtitan(path, expected):
    model, optimizer = (state := live.build("fsdp2", seed=1)).values()
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    asked = get_model_state_dict(model)
    asked["optimizer"] = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load(asked, checkpoint_id=path, storage_reader=reshard.StorageReader())
    set_optimizer_state_dict(model, optimizer, asked.pop("optimizer"), options=options)
    set_model_state_dict(model, asked)
    live.assert_same(live.values(state), expected[0])
    assert live.settings(state) == expected[1]


def test_a_model_at_the_root_beside_a_flat_optimizer(ranks, tmp_path):
    saved = live.trained()
    saved["optimizer"].param_groups[1]["lr"] = 0.5
    reshard.save(tmp_path, saved)
    ranks(3).run(_as_torchtitan, tmp_path, (live.values(saved), live.settings(saved)))


@pytest.mark.parametrize("case", corpus.cases(), ids=str)
def test_every_format(case):
    model = tinylm.build(seed=1, **case.facts["model"])
    model = layouts.LAYOUTS["compile"].wrap(model)
    source = reshard.open(case.path, model=model, split_dims=case.facts.get("split_dims"))
    _load({"model": model.state_dict()}, source)
    for name, value in case.weights().items():
        assert model._orig_mod.state_dict()[name].tolist() == value.astype("float32").tolist()


def _message(state, source, **options):
    with pytest.raises(dcp.CheckpointException) as caught:
        _load(state, source, **options)
    ((error, _),) = caught.value.failures.values()
    assert isinstance(error, reshard.ReshardError)
    return str(error)


def test_missing_keys_leave_the_target_alone_unless_a_partial_load_is_allowed(tmp_path):
    reshard.save(tmp_path, small := tinylm.build(layers=1))
    model = tinylm.build(seed=1)
    assert "model.blocks.1.up.bias" in _message({"model": model}, tmp_path)
    live.assert_same(model.state_dict(), tinylm.build(seed=1).state_dict())
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    _load({"model": model}, tmp_path, partial)
    assert torch.equal(model.head.weight, small.head.weight)
    assert "other" in _message({"other": {"x": torch.ones(1)}}, tmp_path, planner=partial)


def test_rivals_need_at_and_a_stored_tensor_serves_one_entry(tmp_path):
    reshard.save(tmp_path / "two", {"a": tinylm.build(0), "b": tinylm.build(1)})
    model = tinylm.build(2)
    assert "at=" in _message({"model": model}, tmp_path / "two")
    _load({"model": model}, tmp_path / "two", at={"model": "b"})
    live.assert_same(model.state_dict(), tinylm.build(1).state_dict())
    reshard.save(tmp_path / "one", {"model": model})
    assert "ema.head.weight" in _message({"ema": tinylm.build(), "model": model}, tmp_path / "one")


def test_an_optimizers_own_state_dict(tmp_path):
    expected = _old_file(tmp_path / "old.pt")
    assert "state dict is empty" in _message(live.build(), tmp_path / "old.pt")
    _load(state := live.trained(steps=1), tmp_path / "old.pt")
    live.assert_same(live.values(state), expected[0])
    reshard.save(tmp_path / "named", state)
    assert "get_state_dict" in _message(state, tmp_path / "named")


def test_the_listing_is_the_stored_tree(tmp_path):
    torch.save({"a": {"w": torch.ones(2, 3)}, "names": ["x"], "n": 4}, tmp_path / "a.pt")
    reader = reshard.StorageReader(tmp_path / "a.pt")
    listed = reader.read_metadata().state_dict_metadata
    assert list(listed) == ["a.w", "names", "n"] and listed["a.w"].size == (2, 3)
    _load_state_dict(found := {}, reader, no_dist=True, planner=_EmptyStateDictLoadPlanner())
    assert found.pop("a")["w"].tolist() == [[1] * 3] * 2 and found == {"names": ["x"], "n": 4}


def test_a_planner_that_transforms_tensors_is_refused(tmp_path):
    class Doubling(dcp.DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            tensor *= 2

    reshard.save(tmp_path, state := {"t": torch.ones(1)})
    assert "commit_tensor" in _message(state, tmp_path, planner=Doubling())


def test_at_may_pass_over_a_stored_entry_of_the_same_name_and_another_shape(tmp_path):
    reshard.save(tmp_path, {"model": {"w": torch.zeros(3)}, "student": {"w": torch.ones(2)}})
    _load(state := {"model": {"w": torch.zeros(2)}}, tmp_path, at={"model": "student"})
    assert state["model"]["w"].tolist() == [1, 1]


def test_values_under_integer_keys_replace_the_stale_ones(tmp_path):
    torch.save({"seen": {1: 5, 2: {"n": 6}}, "rows": [{3: 7}]}, tmp_path / "a.pt")
    _load(state := {"seen": {1: 0, 2: {"n": 0}}, "rows": [{3: 0}]}, tmp_path / "a.pt")
    assert state == {"seen": {1: 5, 2: {"n": 6}}, "rows": [{3: 7}]}


def test_a_checkpoint_flattened_as_torch_2_3_did(tmp_path):
    """It keeps a dict without tensors whole, and DCP then asks for such dicts whole."""
    saved = live.trained()
    saved["optimizer"].param_groups[1]["lr"] = 0.5
    (app := App(saved)).step = 2
    with mock.patch("torch.distributed.checkpoint._version._derived_version", "2_3"):
        dcp.save({"app": app, "counts": {"a": 1, "b": 2}}, checkpoint_id=tmp_path)
    assert "counts" in dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    target = live.build(seed=1)
    _load(state := {"app": App(target), "counts": {"a": 0}}, tmp_path)
    assert (state["app"].step, state["counts"]) == (2, {"a": 1, "b": 2})
    assert live.settings(target) == live.settings(saved)
    live.assert_same(live.values(target), live.values(saved))


def test_a_value_that_differs_by_rank_is_named_as_such(tmp_path):
    reshard.save(tmp_path, {"loader": reshard.PerRank({"at": 1})})
    assert "PerRank" in _message({"loader": {"at": 0}}, tmp_path)
