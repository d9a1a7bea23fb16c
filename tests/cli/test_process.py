"""The command as a real process, in which torch cannot be imported."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from command import argv, files, process
from corpus import Case

import reshard

FSDP2 = Case("dcp-fsdp2-torch2.13-w3")


def _zeros(path, nbytes):
    """A safetensors file that takes no room on disk."""
    entry = {"dtype": "U8", "shape": [nbytes], "data_offsets": [0, nbytes]}
    header = json.dumps({"w": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + nbytes)
    return path


def test_version_by_either_name():
    script = Path(sys.executable).with_name("reshard")
    printed = subprocess.run([script, "--version"], capture_output=True, text=True).stdout
    assert printed == process("--version").out == f"reshard {reshard.__version__}\n"


def test_a_pipe_gets_no_progress_bar_and_a_terminal_does(tmp_path):
    assert process("convert", FSDP2.path, tmp_path / "a.pt").err == ""
    mine, theirs = pty.openpty()
    line = argv("convert", _zeros(tmp_path / "zeros", 30_000_000), tmp_path / "b.pt")
    child = subprocess.Popen(
        line, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "99"}
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # how a terminal says that the other end has closed
        while data := os.read(mine, 4096):
            shown += data
    os.close(mine)
    assert child.wait() == 0
    assert re.search(rb"converting.*30\.0/30\.0 MB.*B/s.*\d:\d\d:\d\d", shown)


def _wait_for_data(folder, child):
    while child.poll() is None:
        with suppress(FileNotFoundError):
            if any(path.is_file() and path.stat().st_size for path in folder.rglob("*")):
                return
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("to", "number"),
    [("torch", signal.SIGINT), ("dcp", signal.SIGINT), ("hf", signal.SIGTERM)],
)
def test_an_interrupt_leaves_nothing(tmp_path, to, number):
    line = argv("convert", _zeros(tmp_path / "zeros", 1 << 33), tmp_path / "out/a", "--to", to)
    heed = partial(signal.signal, number, signal.SIG_DFL)  # a shell's background jobs ignore SIGINT
    child = subprocess.Popen(line, stderr=subprocess.PIPE, text=True, preexec_fn=heed)
    _wait_for_data(tmp_path / "out", child)
    child.send_signal(number)
    assert (child.communicate()[1], child.returncode) == ("reshard: stopped.\n", 128 + number)
    assert files(tmp_path / "out") == {}


@pytest.mark.parametrize("to", ["safetensors", "hf"])
def test_a_kill_leaves_no_output_and_the_next_run_clears_its_draft(tmp_path, to):
    out = tmp_path / "out/a"
    child = subprocess.Popen(argv("convert", _zeros(tmp_path / "zeros", 1 << 33), out, "--to", to))
    _wait_for_data(out.parent, child)
    child.kill()
    assert child.wait() == -signal.SIGKILL and not out.exists()
    reshard.convert({"w": np.ones(1)}, out, to)
    assert os.listdir(out.parent) == ["a"]


@pytest.mark.parametrize("to", ["torch", "safetensors", "hf", "dcp"])
def test_running_out_of_room_keeps_the_old_output(tmp_path, to):
    reshard.convert({"w": np.ones(1)}, tmp_path / "a", to)
    before = files(tmp_path)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))\n"
    line = "convert", FSDP2.path, tmp_path / "a", "--to", to, "--force"
    assert "cannot write it" in process(*line, prelude=limit, status=2).err
    assert files(tmp_path) == before


def test_a_closed_pipe_is_no_error():
    child = subprocess.Popen(
        argv("inspect", FSDP2.path, "--json"), stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    child.stdout.close()
    assert (child.stderr.read(), child.wait()) == (b"", 0)


def test_any_name_prints_in_an_ascii_terminal(tmp_path):
    reshard.convert({"重み": np.ones(1)}, tmp_path / "a.pt")
    shown = process("inspect", tmp_path / "a.pt", environment={"PYTHONIOENCODING": "ascii"}).out
    assert r"\u91cd\u307f" in shown


def test_inspect_starts_without_the_heavy_modules():
    heavy = "import sys; sys.modules.update(dict.fromkeys(['rich', 'fsspec', 'zstandard']))\n"
    assert "world size 3" in process("inspect", FSDP2.path, prelude=heavy).out


def test_a_command_that_a_rank_starts_acts_alone(tmp_path):
    inherited = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "8", "RANK": "0"}
    process("convert", FSDP2.path, tmp_path / "a", environment=inherited)
    assert reshard.diff(tmp_path / "a", FSDP2.weights(), only="model").equal


def test_closed_streams_leave_the_exit_status(tmp_path):
    reshard.convert({"weight": np.ones(2)}, file := tmp_path / "a.pt")
    assert (
        subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *argv("verify", file)]).returncode == 0
    )
