"""Every verb with a URL as its source and its destination."""

import fsspec
import numpy as np
import pytest
from command import command, process
from corpus import Case

import reshard

CASE = Case("dcp-fsdp2-torch2.13-w3")
FORMATS = ["torch", "safetensors", "hf", "dcp"]


def _weights(value, count=4):
    return {f"w{n}": np.full(1000, value, np.float32) for n in range(count)}


def test_the_command_line_on_an_object_store(s3):
    def run(*line):
        return process(*line, environment=s3.environment)

    source = s3.upload(CASE.path, "stock")
    assert "world size 3" in run("inspect", source).out
    run("convert", source, s3.url("whole.pt"))
    run("drop", source, "optimizer")
    assert "match their checksums" in run("verify", source).out
    run("diff", s3.url("whole.pt"), CASE.path)
    assert reshard.open(source, storage_options=s3.options).optimizer is None


@pytest.mark.parametrize("to", FORMATS)
def test_writing_and_replacing_in_an_object_store(s3, to):
    url, options = s3.url("a/out"), {"storage_options": s3.options}
    reshard.convert(_weights(1), url, to, max_shard_size=5000, **options)
    with pytest.raises(reshard.StorageError, match="--force"):
        reshard.convert(_weights(2), url, to, **options)
    with pytest.raises(reshard.StorageError, match="source"):
        reshard.convert(url, url, to, force=True, **options)
    reshard.convert(_weights(2, 2), url, to, max_shard_size=5000, force=True, **options)
    assert reshard.diff(url, _weights(2, 2), **options).equal and reshard.verify(url, **options)
    assert len(s3.keys()) == {"hf": 3, "dcp": 2}.get(to, 1)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(("to", "key"), [("torch", "out"), ("hf", "00003-of"), ("dcp", "distcp")])
def test_a_refused_upload_changes_nothing(s3, to, key, old):
    options = {"max_shard_size": 5000, "storage_options": s3.options}
    if old:
        reshard.convert(_weights(1), s3.url("out"), to, **options)
    before = s3.keys()
    with s3.failing("PUT", key), pytest.raises(reshard.StorageError, match="cannot write"):
        reshard.convert(_weights(2), s3.url("out"), to, force=True, **options)
    assert s3.keys() == before and not s3.unfinished_uploads()
    assert not old or reshard.diff(s3.url("out"), _weights(1), storage_options=s3.options).equal


def test_a_store_that_refuses_to_be_read_is_not_damage(s3):
    url = s3.upload(CASE.path, "stock")
    with s3.failing("GET", ".distcp"), pytest.raises(reshard.StorageError):
        reshard.verify(url, storage_options=s3.options)


@pytest.mark.parametrize("to", FORMATS)
def test_inspect_reads_no_tensor_data(s3, to):
    weights = {f"w{n}": np.ones(1 << 18) for n in range(3)}
    reshard.convert(weights, s3.url("out"), to, storage_options=s3.options)
    with s3.watching() as traffic:
        facts = process("inspect", s3.url("out"), "--json", environment=s3.environment).json
    assert facts["bytes"] == 6 << 20 and traffic.received < 100_000


@pytest.mark.parametrize("to", FORMATS)
def test_a_file_system_with_folders_behind_a_url(tmp_path, to):
    url = f"memory://{tmp_path.name}/out"
    reshard.convert(_weights(1), url, to, max_shard_size=5000)
    command("convert", CASE.path, url, "--to", to, "--force")
    command("verify", url)
    assert reshard.diff(url, CASE.weights(), only="model").equal
    memory = fsspec.filesystem("memory")
    assert memory.ls(tmp_path.name, detail=False) == [f"/{tmp_path.name}/out"]
    memory.rm(tmp_path.name, recursive=True)
