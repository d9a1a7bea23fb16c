import ast
import json
import re

import corpus
import pytest
import tinylm
import torch
from frameworks import assert_weights, edit, index_of

import reshard

FAIRSCALE = corpus.Case("fairscale-consolidated-tp2")


def _llama(folder, ranks, embedding_dim, kv_heads=12, params=True):
    """Meta's names and cuts, with 12 heads of 2. Returns the whole weights."""
    dim, kv, hidden, vocab = 24, 2 * kv_heads, 36, 48
    layer = {
        "attention.wq": ((dim, dim), 0),
        "attention.wk": ((kv, dim), 0),
        "attention.wv": ((kv, dim), 0),
        "attention.wo": ((dim, dim), 1),
        "feed_forward.w1": ((hidden, dim), 0),
        "feed_forward.w2": ((dim, hidden), 1),
        "feed_forward.w3": ((hidden, dim), 0),
        "attention_norm": ((dim,), None),
        "ffn_norm": ((dim,), None),
    }
    plan = {f"layers.{n}.{name}.weight": cut for n in range(2) for name, cut in layer.items()} | {
        "tok_embeddings.weight": ((vocab, dim), embedding_dim),
        "norm.weight": ((dim,), None),
        "output.weight": ((vocab, dim), 0),
        "rope.freqs": ((4,), None),
    }
    whole = {name: torch.randn(shape).bfloat16() for name, (shape, _) in plan.items()}
    for rank in range(ranks):
        part = dict(whole)
        for name, (_, cut) in plan.items():
            parts = min(ranks, kv_heads) if re.search(r"\.w[kv]\.", name) else ranks
            if cut is not None:
                part[name] = whole[name].chunk(parts, cut)[rank * parts // ranks].clone()
        torch.save(part, folder / f"consolidated.{rank:02d}.pth")
    if params:
        config = {"dim": dim, "n_heads": 12, "n_kv_heads": kv_heads, "vocab_size": -1}
        (folder / "params.json").write_text(json.dumps(config))
    return whole


@pytest.mark.parametrize("params", [True, False])
@pytest.mark.parametrize("ranks", [1, 2, 12])
@pytest.mark.parametrize("embedding_dim", [1, 0], ids=["llama2", "llama3"])
def test_published_names_need_no_argument(tmp_path, embedding_dim, ranks, params):
    whole = _llama(tmp_path, ranks, embedding_dim, params=params)
    assert_weights(reshard.open(tmp_path), whole)
    assert (index_of(tmp_path).world_size, index_of(tmp_path).notes) == (ranks, ())


def test_a_glob_of_the_files_reads_like_their_folder(tmp_path):
    whole = _llama(tmp_path, 2, 0)
    assert_weights(reshard.open(tmp_path / "consolidated.*.pth"), whole)


def test_heads_that_ranks_share_are_taken_once(tmp_path):
    whole = _llama(tmp_path, 4, 0, kv_heads=2)
    assert_weights(reshard.open(tmp_path), whole)
    (tmp_path / "params.json").unlink()
    with pytest.raises(reshard.MismatchError, match=r"attention\.wk"):
        _ = reshard.open(tmp_path).model


@pytest.mark.parametrize(("ranks", "lost"), [(4, 0), (4, 2), (4, 3), (2, 1)])
def test_a_missing_file_is_named_even_if_it_is_the_last(tmp_path, ranks, lost):
    _llama(tmp_path, ranks, 1)
    (tmp_path / f"consolidated.0{lost}.pth").unlink()
    with pytest.raises(reshard.DamageError, match=rf"rank {lost} \(consolidated\.0{lost}\.pth"):
        reshard.open(tmp_path)


def test_a_norm_that_differs_between_files_is_not_taken_from_one(tmp_path):
    _llama(tmp_path, 2, 1)
    edit(tmp_path / "consolidated.01.pth", lambda part: part["norm.weight"].add_(1))
    with pytest.raises(reshard.MismatchError, match=r"norm\.weight"):
        _ = reshard.open(tmp_path).model


def test_equal_slices_are_not_taken_for_replicas(tmp_path):
    for rank in range(2):
        torch.save({"gain": torch.ones(3)}, tmp_path / f"consolidated.0{rank}.pth")
    with pytest.raises(reshard.MismatchError, match="--split-dim gain=0"):
        _ = reshard.open(tmp_path).model
    assert reshard.open(tmp_path, split_dims={"gain": 0}).model["gain"].shape == (6,)
    assert reshard.open(tmp_path, split_dims={"gain": None}).model["gain"].shape == (3,)
    assert "shapes are inferred" in index_of(tmp_path).notes[0]


def test_the_error_gives_the_argument_that_works():
    with pytest.raises(reshard.MismatchError, match=r"--split-dim embed\.weight=1") as caught:
        reshard.open(FAIRSCALE.path, model=tinylm.build(**FAIRSCALE.facts["model"]))
    dims = ast.literal_eval(re.search(r"split_dims=(\{.*\})", str(caught.value))[1])
    assert dims["blocks.*.attn.wo.weight"] == 1
    expected = {name: torch.tensor(value) for name, value in FAIRSCALE.weights().items()}
    assert_weights(reshard.open(FAIRSCALE.path, split_dims=dims), expected)


def test_a_split_tensor_that_is_left_out_or_a_wrong_dimension_is_an_error():
    dims = FAIRSCALE.facts["split_dims"]
    with pytest.raises(reshard.MismatchError, match=r"differ between.*\n  head\.weight\n"):
        reshard.open(FAIRSCALE.path, split_dims={k: dims[k] for k in dims if k != "head.weight"})
    with pytest.raises(reshard.MismatchError, match=r"head\.weight.*dimension 2"):
        reshard.open(FAIRSCALE.path, split_dims=dims | {"head.weight": 2})


def test_one_file_says_that_it_is_a_slice(tmp_path):
    _llama(tmp_path, 2, 0)
    assert "slice" in reshard.open(tmp_path / "consolidated.00.pth")._source.index.notes[0]
