import pytest
import torch

import reshard


class _Setting:
    """Not plain data."""


def test_the_warnings_of_a_save_and_a_load_point_at_the_call(tmp_path):
    with pytest.warns(UserWarning) as caught:
        reshard.save(tmp_path, {"w": torch.rand(3), "setting": _Setting()})
        reshard.load(tmp_path, {"w": torch.zeros(3, dtype=torch.bfloat16)})
    assert [one.filename for one in caught] == [__file__] * 2
