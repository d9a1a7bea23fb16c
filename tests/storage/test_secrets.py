"""No secret of a URL or of `storage_options` is shown."""

import base64
import logging
from pathlib import Path

import fsspec
import pytest
import stores
import torch
import torch.distributed as dist
from command import command
from fsspec.spec import AbstractFileSystem
from safetensors.torch import save_file
from werkzeug.wrappers import Response

import reshard
from reshard.core import secrecy

_SECRET = "hunter2"
_URLS = [
    f"http://me:{_SECRET}@{{}}/{{}}",
    f"http://{{}}/{{}}?Expires=1&Signature=a%2Fb/{_SECRET}",
    f"simplecache::http://{{}}/{{}}?{_SECRET}",
]


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("https://me:p@ss@host:8/a@b.pt?k=v/w", "https://***@host:8/a@b.pt?***"),
        ("https://token@host/a", "https://***@host/a"),
        ("s3://KEY:se/cr et@bucket/a", "s3://***@bucket/a"),
        ("sftp://me@corp.org:1234@[::1]:22/a", "sftp://***@[::1]:22/a"),
        ("zip://a.pt::ftp://me:pw@host/a.zip", "zip://a.pt::ftp://***@host/a.zip"),
        ("abfs://c@account/a?sv=1&sig=2", "abfs://c@account/a?***"),
        (Path("https://me:pw@host/a"), "https:/***@host/a"),
        ("hf://org/model@main/a", None),
        ("http://host:80/a@b", None),
        ("s3://bucket/rank?/lr=1.pt", None),
        ("runs/a:b@c?d=e", None),
    ],
)
def test_how_a_location_is_shown(location, expected):
    assert secrecy.shown(location) == secrecy.shown(expected or location) == (expected or location)


def _all_of(error):
    """What a traceback prints, and what a debugger finds behind it."""
    chain = [error]
    for link in chain:
        chain += {link.__cause__, link.__context__} - {None, *chain}
    return "".join(f"{link} {link!r} {vars(link)}" for link in chain)


def _assert_discreet(text):
    assert _SECRET not in text and base64.b64encode(f"me:{_SECRET}".encode()).decode() not in text


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    save_file({"w": torch.ones(9)}, tmp_path / "good.safetensors")
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "good.safetensors").read_bytes()[:-4])
    (tmp_path / "junk").write_text("no checkpoint")
    (tmp_path / "broken").touch()
    send = stores.send_file
    monkeypatch.setattr(
        stores,
        "send_file",
        lambda path, *a, **k: Response("", 500) if path.name == "broken" else send(path, *a, **k),
    )
    with stores.web_server(tmp_path) as (address, _):
        yield address.removeprefix("http://")


@pytest.mark.parametrize("pattern", _URLS)
def test_what_succeeds_shows_none(host, pattern, tmp_path, caplog):
    url, out = pattern.format(host, "good.safetensors"), tmp_path / "out"
    caplog.set_level(logging.INFO, "reshard")
    said = [repr(reshard.open(url)), repr(reshard.load(url, {"w": torch.zeros(9)}))]
    for verb in (["inspect"], ["verify"], ["diff", url], ["convert", out, "--force"]):
        said += [command(verb[0], url, *verb[1:], *more).out for more in ([], ["--json"])]
    said += [record.getMessage() for record in caplog.records if record.name == "reshard"]
    said += [file.read_text("latin1") for file in out.rglob("*") if file.is_file()]
    assert f"{host}/good.safetensors" in "".join(said)
    _assert_discreet("".join(said))


@pytest.mark.parametrize("name", ["absent", "cut.safetensors", "junk", "broken"])
@pytest.mark.parametrize("pattern", _URLS)
def test_what_fails_shows_none(host, pattern, name):
    url = pattern.format(host, name)
    for call in (
        lambda: reshard.load(url, {"w": torch.zeros(9)}),
        lambda: reshard.open(f"zip://a.pt::{url}"),
        lambda: reshard.open([url]),
        lambda: reshard.save(url, {"n": 1}),
        lambda: reshard.convert({"w": torch.ones(1)}, url, "torch", force=True),
        lambda: reshard.drop(url, "w"),
    ):
        with pytest.raises(reshard.ReshardError) as raised:
            call()
        _assert_discreet(_all_of(raised.value))
    status = 1 if name.startswith("cut") else 2
    for verb in (["inspect"], ["inspect", "--json"], ["verify"], ["verify", "--json"]):
        _assert_discreet("".join(command(*verb, url, status=status)[1:]))
    _assert_discreet(command("verify", "a", url, status=2).err)
    _assert_discreet(command(f"--{url}", status=2).err)


class _Talkative(AbstractFileSystem):
    protocol, cachable = "talkative", False

    def __init__(self, fails, **options):
        super().__init__()
        self.options = options
        if fails == "at once":
            self.info("")

    def info(self, path):
        try:
            raise ValueError(f"bad options: {self.options}")
        except ValueError as error:
            raise PermissionError(f"{self.options['host']} refuses {error}") from error


@pytest.mark.parametrize("fails", ["at once", "later"])
def test_a_client_that_repeats_its_options(fails):
    fsspec.register_implementation("talkative", _Talkative, clobber=True)
    options = {"fails": fails, "host": "the-server", "more": {"x": [f"Bearer {_SECRET}\n"]}}
    with pytest.raises(reshard.StorageError, match="the-server refuses") as raised:
        reshard.open("talkative://a", storage_options=options)
    _assert_discreet(_all_of(raised.value))
    assert "ValueError: bad options" in _all_of(raised.value)


def test_keys_in_an_s3_url(s3):
    with pytest.raises(reshard.StorageError) as raised:
        reshard.open(f"s3://me:{_SECRET}/more@bucket/a", storage_options=s3.options)
    _assert_discreet(_all_of(raised.value))


def _load_own(host):
    reshard.load(f"http://{host}/by-query?rank={dist.get_rank()}", state := {"w": torch.zeros(9)})
    return state["w"].tolist()


def test_ranks_tell_apart_urls_that_are_shown_alike(ranks, host, tmp_path, monkeypatch):
    def by_query(path, environ, **options):
        return send(tmp_path / environ["QUERY_STRING"], environ, **options)

    send = stores.send_file
    monkeypatch.setattr(stores, "send_file", by_query)
    (tmp_path / "by-query").touch()
    for rank in range(2):
        save_file({"w": torch.full((9,), rank + 1.0)}, tmp_path / f"rank={rank}")
    assert ranks(2).run(_load_own, host) == [[1] * 9, [2] * 9]


@pytest.mark.parametrize("key", ["transport_token", "cache_password", "url_signing_key"])
def test_an_option_whose_name_only_mentions_a_location_is_secret(key):
    options = {key: _SECRET, "client_kwargs": {"region_name": "eu-west-1"}}
    secrets = secrecy.secrets_of("s3://bucket/a", options)
    assert secrecy.redacted(f"{_SECRET} in eu-west-1", secrets) == "*** in eu-west-1"
