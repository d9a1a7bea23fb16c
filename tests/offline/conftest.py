import pytest
import tinylm
import torch


@pytest.fixture
def trained():
    model = tinylm.build()
    optimizer = tinylm.adamw(model)
    tinylm.train(model, optimizer, range(2))
    return model, optimizer


@pytest.fixture
def saved(tmp_path):
    """`saved(value)` is the path of a new torch.save file."""

    def save(value, name="source.pt", **options):
        torch.save(value, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture
def source(trained, saved):
    """A file as a training script saves it: the optimizer has two groups, and is keyed by id."""
    model, optimizer = trained
    weights = {f"module.{name}": value for name, value in model.state_dict().items()}
    return saved({"state_dict": weights, "optim": optimizer.state_dict(), "step": 2})
