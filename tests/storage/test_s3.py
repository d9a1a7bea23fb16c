import threading

import fsspec
import live
import numpy as np
import pytest
import stored
import torch
import torch.distributed as dist
from s3 import refusal
from werkzeug.wrappers import Response

import reshard
from reshard.storage import s3 as s3_places
from reshard.storage import s3_objects
from reshard.storage.locating import locate
from reshard.storage.places import announce, at_a_glance

_MB = 1 << 20


@pytest.fixture
def url(s3):
    stored.save(s3.url("c"), stored.state(1, rows=1000), s3.options)
    return s3.url("c")


def _is_whole(url, s3, version=1):
    return stored.read(url, s3.options) == stored.flat(stored.state(version, rows=1000))


def _overlap(s3, method, key):
    """Hold the first such request until a second arrives. The list says whether one did."""
    second, seen, met = threading.Event(), [], []

    def hook(call, carry_out):
        if call.method == method and key in call.key:
            seen.append(call)
            met.append(second.wait(20)) if seen[0] is call else second.set()
        return carry_out()

    return s3.hooked(hook), met


def test_large_files_go_up_in_parts_and_come_down_in_parallel_ranges(s3):
    random = np.random.default_rng(0)
    values = {name: random.integers(0, 256, 20 * _MB, np.uint8) for name in "ab"}
    hook, met = _overlap(s3, "PUT", ".distcp")
    with hook, s3.watching() as traffic:
        stored.save(s3.url("c"), values, s3.options)
    parts = [call for call in traffic.of("PUT") if "partNumber" in call.query]
    assert met == [True] and len(parts) == 6 and not s3.unfinished_uploads()

    tensor = reshard.open(s3.url("c"), storage_options=s3.options)["a"]
    hook, met = _overlap(s3, "GET", ".distcp")
    with hook, s3.watching() as traffic:
        assert np.array_equal(tensor.numpy(), values["a"])
    assert met == [True] and traffic.received == 20 * _MB
    assert len(traffic.of("GET")) == 12 and all(call.range for call in traffic.of("GET"))

    with s3.watching() as traffic:
        assert np.array_equal(tensor[_MB + 5 : _MB + 9].numpy(), values["a"][_MB + 5 : _MB + 9])
    assert traffic.received == _MB // 2  # one checksummed block


def test_the_parts_of_one_file_go_up_side_by_side_and_few_at_a_time(s3, monkeypatch):
    two = s3_objects._Slots(2)
    monkeypatch.setattr(s3_objects, "_slots", lambda _: two)
    data = np.random.default_rng(0).bytes(25 * _MB)
    flying, most = [], []

    def count(call, carry_out):
        flying.append(call)
        most.append(len(flying))
        try:
            return carry_out()
        finally:
            flying.remove(call)

    overlap, met = _overlap(s3, "PUT", "one")
    with overlap, s3.hooked(count), locate(s3.url("one"), s3.options).create() as write:
        write(data[:5])
        write(data[5:])
    assert met == [True] and max(most) == 2 and s3.fs.cat_file(f"{s3.name}/one") == data


def _parts(announced):
    return [s3_objects.part_bytes(number, announced) for number in range(1, 10_001)]


def test_a_file_of_unknown_size_may_have_five_tebibytes():
    parts = _parts(0)
    assert sum(parts) > 5 << 40 and 5 * _MB <= parts[0] <= 8 * _MB and max(parts) <= 5 << 30


@pytest.mark.parametrize("nbytes", [1, 42 * 10**9, 5 << 40, 15 << 40, 30 << 40, 50_000 << 30])
def test_a_file_of_known_size_fits_into_parts_of_one_size(nbytes):
    parts = _parts(nbytes)
    needed = -(-nbytes // parts[0])
    assert parts[:needed] == parts[:1] * needed and 5 * _MB <= parts[0] <= max(parts) <= 5 << 30


def _sizes_sent(traffic):
    parts = [call for call in traffic.of("PUT") if "partNumber" in call.query]
    return [call.sent for call in sorted(parts, key=lambda call: call.query.split("partNumber")[1])]


def test_parts_grow_and_a_file_with_too_many_is_refused(s3, monkeypatch):
    for name, value in {"MOST_PARTS": 2, "_EQUAL_PARTS": 1, "_PARTS_TO_DOUBLE": 1}.items():
        monkeypatch.setattr(s3_objects, name, value)
    data, place = np.random.default_rng(0).bytes(24 * _MB), locate(s3.url("one"), s3.options)
    with s3.watching() as traffic, place.create() as write:
        write(data)
    assert _sizes_sent(traffic) == [8 * _MB, 16 * _MB]
    with pytest.raises(reshard.UnsupportedError, match="several files"), place.create() as write:
        write(data + b"!")
    with pytest.raises(reshard.UnsupportedError, match="several files"), place.create() as write:
        announce(write, 11 << 30)
    assert s3.fs.cat_file(f"{s3.name}/one") == data and not s3.unfinished_uploads()


@pytest.mark.parametrize("verb", ["cp", "convert"])
def test_a_writer_says_how_large_its_file_will_be(s3, tmp_path, monkeypatch, verb):
    monkeypatch.setattr(s3_objects, "_EQUAL_PARTS", 2)
    torch.save({"w": torch.zeros(19 * _MB, dtype=torch.uint8)}, tmp_path / "a.pt")
    with s3.watching() as traffic:
        getattr(reshard, verb)(tmp_path / "a.pt", s3.url("a.pt"), storage_options=s3.options)
    assert _sizes_sent(traffic)[0] == 10 * _MB


def test_the_store_copies_a_large_file_in_parts_unless_it_is_removed_meanwhile(s3, monkeypatch):
    monkeypatch.setattr(s3_objects, "_COPIED_PART_BYTES", 5 * _MB)
    monkeypatch.setattr(s3_objects, "MOST_PART_BYTES", 20 * _MB)
    s3.fs.pipe(f"{s3.name}/one", data := np.random.default_rng(0).bytes(21 * _MB))
    root, copied = locate(s3.url(), s3.options), []
    overlap, met = _overlap(s3, "PUT", "two")
    with overlap, s3.watching() as traffic:
        (root / "one").move(root / "two")
    assert met == [True] and _sizes_sent(traffic) == [0] * 5
    assert s3.fs.cat_file(f"{s3.name}/two") == data

    def removing(call, carry_out):
        response = carry_out()
        if "partNumber" in call.query and copied.append(call) is None and len(copied) == 5:
            s3.fs.rm_file(f"{s3.name}/two")
        return response

    with s3.hooked(removing), pytest.raises(reshard.StorageError):
        (root / "two").move(root / "three")
    assert not s3.keys() and not s3.unfinished_uploads()


def test_a_large_index_is_committed_in_one_request(s3, url, monkeypatch):
    """Between the parts and their completion, a later save could remove the files that it names."""
    monkeypatch.setattr(s3_places, "_PARALLEL_COPY_BYTES", 100)
    with s3.watching() as traffic:
        stored.save(url, stored.state(2, rows=1000), s3.options)
        (index := locate(url, s3.options) / ".metadata").copy(index.parent / "copy")
    changes = {
        key: [call.method for call in traffic if call.key == key and call.changes]
        for key in ("c/.metadata", "c/copy")
    }
    assert changes == {"c/.metadata": ["PUT"], "c/copy": ["POST", "PUT", "POST"]}


@pytest.mark.parametrize("is_there", [True, False])
def test_a_folder_is_found_behind_a_page_of_removed_files(s3, is_there):
    def empty_at_first(call, carry_out):
        if "list-type" not in call.query:
            return carry_out()
        more = "<IsTruncated>true</IsTruncated><NextContinuationToken>on</NextContinuationToken>"
        file = "<Contents><Key>c/a</Key><Size>1</Size></Contents>" * is_there
        body = file if "continuation-token" in call.query else more
        return Response(f"<ListBucketResult>{body}</ListBucketResult>")

    with s3.hooked(empty_at_first):
        assert locate(s3.url("c"), s3.options).kind() == ("folder" if is_there else None)


def test_a_client_that_is_not_to_be_cached_takes_the_credentials_of_the_moment(s3, monkeypatch):
    options = {key: s3.options[key] for key in ("endpoint_url", "client_kwargs")}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
    for key in ("first", "second"):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        assert key in locate(s3.url("c"), options | {"skip_instance_cache": True}).fs.url("b/c")
    assert locate(s3.url("c"), options).fs is locate(s3.url("d"), options).fs


@pytest.mark.parametrize("page", [2, 1000])
def test_a_listing_is_whole_however_many_answers_it_takes(s3, monkeypatch, page):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", str(page))
    for key in ("c/", "c/a", "c/b/", "c/b/x", "c/b/y/z", "c/d e+f", "c/g/", "c/h", "c2/a"):
        s3.fs.call_s3("put_object", Bucket=s3.name, Key=key, Body=b"" if key[-1] == "/" else b"1")
    place, top = locate(s3.url("c"), s3.options), {"a": 1, "b": None, "d e+f": 1, "g": None, "h": 1}
    inner = {"b": {"x": 1, "y": None}, "g": {}} if page > 2 else {}
    assert place.listings() == {"": top, **inner}
    with at_a_glance():
        assert place.entries() == top and (place / "h").size() == 1
        assert [(place / name).kind() for name in "aghi"] == ["file", "folder", "file", None]
    (place / "h").confirm()
    (place / "h").remove()
    assert (place / "h").kind() is None and "h" not in place.entries()


def test_the_users_own_client_sees_a_save(s3):
    fs = fsspec.filesystem("s3", **s3.options)
    fs.pipe(f"{s3.name}/a", b"1")
    assert len(fs.ls(s3.name)) == 1
    stored.save(s3.url("c"), stored.state(1), s3.options)
    assert len(fs.ls(s3.name)) == 2 and "max_pool_connections" not in fs.config_kwargs


def test_a_failed_part_leaves_no_upload_open_and_the_old_checkpoint(s3, url):
    before = s3.keys()

    def hook(call, carry_out):
        return refusal() if "partNumber=2" in call.query else carry_out()

    with s3.hooked(hook), pytest.raises(reshard.StorageError, match=r"big/__0_0.*injected"):
        stored.save(url, {"big": np.zeros(20 * _MB, np.uint8), "step": 2}, s3.options)
    assert s3.keys() == before and not s3.unfinished_uploads() and _is_whole(url, s3)


def test_opening_reads_no_data_and_many_small_items_share_a_request(s3):
    values = {
        "model": {f"w{n}": np.full(4, n) for n in range(200)},
        "facts": dict(enumerate("abc" * 50)),
    }
    stored.save(s3.url("c"), values, s3.options)
    with s3.watching() as traffic:
        opened = reshard.open(s3.url("c"), storage_options=s3.options)
    assert not traffic.of(key=".distcp")
    with s3.watching() as traffic:
        joined = reshard.concat(opened["model"].values()).numpy()
        assert opened["facts"] == values["facts"]
    assert np.array_equal(joined, np.repeat(np.arange(200), 4)) and len(traffic.of("GET")) == 2


@pytest.mark.parametrize("status", [500, 503])
def test_the_client_gets_over_a_passing_error(s3, url, status):
    s3.options["config_kwargs"] = {"proxies": {}}  # with the client's usual retries
    with s3.failing("PUT", ".distcp", status, times=2) as hit:
        stored.save(url, stored.state(2, rows=1000), s3.options)
    with s3.failing("GET", ".distcp", status, times=2) as also:
        assert _is_whole(url, s3, 2)
    assert len(hit) == len(also) == 2


@pytest.mark.parametrize(
    ("method", "key"), [("GET", ".metadata"), ("GET", "model/"), ("HEAD", "model/"), ("HEAD", "c")]
)
def test_a_refused_read_is_not_mistaken_for_damage(s3, url, method, key):
    with s3.failing(method, key), pytest.raises(reshard.StorageError, match=key):
        stored.read(url, s3.options)


def test_a_connection_that_breaks_off_is_tried_again(s3, url):
    with s3.short_reads("model/", times=1) as hit:
        assert _is_whole(url, s3)
    assert hit


@pytest.mark.parametrize("key", [".metadata", "model/", "step/"])
def test_a_short_answer_is_an_error(s3, url, key):
    with s3.short_reads(key, honest=True), pytest.raises(reshard.StorageError, match=key):
        stored.read(url, s3.options)


def test_a_commit_whose_answer_is_lost_keeps_its_files(s3, url):
    def hook(call, carry_out):
        response = carry_out()
        return refusal() if call.method == "PUT" and call.key == "c/.metadata" else response

    with s3.hooked(hook), pytest.raises(reshard.StorageError):
        stored.save(url, stored.state(2, rows=1000), s3.options)
    assert _is_whole(url, s3, 2)


def test_old_files_that_cannot_be_removed_do_not_fail_the_save(s3, url, caplog):
    with s3.failing("DELETE", ".distcp"):
        stored.save(url, stored.state(2, rows=1000), s3.options)
    assert "old files remain" in caplog.text and _is_whole(url, s3, 2)


def test_a_save_that_commits_during_anothers_commit_is_refused(s3, url):
    """An object store has no locks, so each save has to notice the other's claim."""
    errors, claimed, finished = [], threading.Event(), threading.Event()

    def rival():
        try:
            stored.save(url, stored.state(3, rows=1000), s3.options)
        except reshard.StorageError as error:
            errors.append(str(error))
        finished.set()

    other, waiting = threading.Thread(target=rival), threading.Event()

    def hook(call, carry_out):
        if call.method == "PUT" and call.key.endswith(".tmp") and not waiting.is_set():
            waiting.set()  # the rival has written its data
            claimed.wait(20)
        elif call.method == "PUT" and call.key == "c/.metadata":
            claimed.set()
            finished.wait(20)
        return carry_out()

    with s3.hooked(hook):
        other.start()
        assert waiting.wait(20)
        stored.save(url, stored.state(2, rows=1000), s3.options)
        other.join()
    assert "another save has taken over" in errors[0] and _is_whole(url, s3, 2)


def test_a_missing_bucket_or_key_is_named(s3):
    with pytest.raises(reshard.StorageError, match="no-such-bucket"):
        stored.save("s3://no-such-bucket/c", stored.state(1), s3.options)
    with pytest.raises(reshard.StorageError, match="absent: there is no such"):
        stored.read(s3.url("absent"), s3.options)


def _train_and_resume(root, options):
    state = live.build("fsdp2")
    with reshard.Checkpointer(root, keep_last=2, storage_options=options) as checkpoints:
        assert checkpoints.resume(state) is None
        for step in range(3):
            live.train(state, [step])
            checkpoints.save(step, state)
    fresh = live.build("ddp", seed=1)
    assert reshard.Checkpointer(root, storage_options=options).resume(fresh) == 2
    live.assert_same(live.values(fresh), live.values(state))


def test_a_checkpointer_on_two_ranks(ranks, s3):
    ranks(2).run(_train_and_resume, s3.url("run"), s3.options)
    assert {key.partition("/")[0] for key in s3.keys("run")} == {"step-1", "step-2"}


def _load_half(url, options):
    half, rank = torch.zeros(_MB), dist.get_rank()
    shards = {"w": ((2 * _MB,), (rank * _MB,))}
    reshard.load(url, {"w": half}, shards=shards, storage_options=options)
    assert torch.equal(half, torch.arange(rank * _MB, (rank + 1) * _MB).float())


def test_each_rank_downloads_only_its_share(ranks, s3):
    whole = np.arange(2 * _MB, dtype=np.float32)
    stored.save(s3.url("c"), {"w": whole}, s3.options)
    with s3.watching() as traffic:
        ranks(2).run(_load_half, s3.url("c"), s3.options)
    assert traffic.of(key=".distcp").received == whole.nbytes


def _refused_on_one_rank(url, options):
    with pytest.raises(reshard.StorageError) as caught:
        reshard.save(url, live.trained("fsdp2"), storage_options=options)
    return str(caught.value)


def test_a_refusal_of_one_rank_is_raised_on_all(ranks, s3, url):
    before = s3.keys()
    with s3.failing("PUT", "optimizer/__1_"):
        (error,) = set(ranks(2).run(_refused_on_one_rank, url, s3.options))
    assert "optimizer/__1_" in error and s3.keys() == before and _is_whole(url, s3)
