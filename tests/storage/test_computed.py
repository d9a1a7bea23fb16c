"""`elementwise`, and with it the block behind every computed tensor."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import stored
import torch
import torch.distributed as dist

import reshard
from reshard.storage import computed

_RANDOM = np.random.default_rng(0)
A, B = (_RANDOM.standard_normal((6, 10, 7)).astype(np.float32) for _ in range(2))


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t,
        lambda t: t[1:5:2, ::-1, 3],
        lambda t: t.transpose(2, 0, 1)[::3, None],
        lambda t: t.reshape(4, 15, 7)[1:, 2:9],
        lambda t: t.reshape(6, 5, 2, 7).transpose(0, 2, 1, 3).reshape(-1)[5:],
        lambda t: t[2, 3, 4],
        lambda t: t[:0],
    ],
)
@pytest.mark.parametrize("elements", [1, 13, 1000])
def test_any_view_has_numpys_values(monkeypatch, view, elements):
    monkeypatch.setattr(computed, "_LOCAL_ELEMENTS", elements)
    made = reshard.elementwise(lambda a, b, c: a * b - c, A, B[0, :, :1], B[0, 0, 0, ...])
    np.testing.assert_array_equal(
        view(made).numpy(), view(A * B[0, :, :1] - B[0, 0, 0]), strict=True
    )


def test_the_dtype_of_the_result():
    small = A.astype(ml_dtypes.bfloat16)
    made = reshard.elementwise(lambda a: a / 3, small)
    wide = small.astype(np.float32) / 3
    assert made.numpy().tobytes() == wide.astype(ml_dtypes.bfloat16).tobytes()
    assert made.astype("fp16").numpy().tobytes() == wide.astype(np.float16).tobytes()
    assert reshard.elementwise(np.add, small, A.astype(np.float16)).dtype == np.float32
    assert reshard.elementwise(np.isnan, small).dtype == bool
    assert reshard.elementwise(np.negative, np.arange(3)).numpy().tolist() == [0, -1, -2]
    assert reshard.elementwise(np.negative, A, dtype=torch.float64).dtype == np.float64


@pytest.mark.parametrize(("dtype", "bits"), [("bf16", 8), ("fp16", 11)])
def test_float64_is_rounded_once(dtype, bits):
    tie, step = 1 + Fraction(1, 2**bits), Fraction(2, 2**bits)
    near = np.array([tie + Fraction(1, 2**40), tie, tie + step - Fraction(1, 2**40)], np.float64)
    made = reshard.elementwise(np.negative, near, dtype=dtype).astype("fp64")
    once = reshard.elementwise(np.negative, near, dtype=dtype).numpy().astype(np.float64)
    assert once.tolist() == [-1 - step, -1, -1 - step] and (made.numpy() == -near).all()


def test_what_is_not_elementwise_is_refused():
    with pytest.raises(reshard.MismatchError, match="keeps each element in its place"):
        reshard.elementwise(np.sum, A)
    with pytest.raises(reshard.MismatchError, match="broadcast"):
        reshard.elementwise(np.add, A, A[:2])
    with pytest.raises(reshard.MismatchError, match="overflows"):
        reshard.elementwise(lambda a: a * 1e9, A.astype(np.float16)).numpy()


def test_a_checksum_is_checked_though_its_record_is_read_in_parts(tmp_path):
    torch.save({"w": torch.full([3 << 20], 3.0)}, source := tmp_path / "a.pt")
    stored.flip(source, source.stat().st_size // 2)
    made = reshard.elementwise(np.negative, reshard.open(source)["w"])
    for read in (made.numpy, lambda: reshard.convert({"w": made}, tmp_path / "b.pt")):
        with pytest.raises(reshard.DamageError):
            read()
    assert not reshard.verify({"w": made}).ok
    with pytest.raises(reshard.StorageError, match="a source is never changed"):
        reshard.convert({"w": made}, source, force=True)


def test_a_load_may_overwrite_the_inputs():
    live = {"a": torch.tensor(A), "b": torch.tensor(B)}
    lazily = {name: reshard.elementwise(np.negative, value) for name, value in live.items()}
    reshard.load({"a": lazily["b"], "b": lazily["a"].reshape(-1).reshape(A.shape)}, live)
    assert (live["a"].numpy() == -B).all() and (live["b"].numpy() == -A).all()


def _from_rank_0():
    third = reshard.elementwise(lambda a: a / 3, A.astype(ml_dtypes.bfloat16))
    reshard.load(None if dist.get_rank() else {"w": third}, live := {"w": torch.zeros(A.shape)})
    return live["w"]


def test_ranks_that_are_sent_a_tensor_get_the_senders_values(ranks):
    first, second = ranks(2).run(_from_rank_0)
    assert torch.equal(first, second) and first.any()
