"""A file system whose `rmdir` takes a folder's contents too, as pyarrow's does."""

import shutil

import fsspec
import torch
from fsspec.implementations.local import LocalFileSystem

import reshard


class _Thorough(LocalFileSystem):
    protocol = "thorough"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("thorough://"))

    def unstrip_protocol(self, name):
        return f"thorough://{self._strip_protocol(name)}"

    def rmdir(self, path):
        shutil.rmtree(self._strip_protocol(path))


def test_only_an_empty_folder_is_removed(tmp_path):
    fsspec.register_implementation("thorough", _Thorough, clobber=True)
    with reshard.Checkpointer(f"thorough://{tmp_path}", keep_last=1) as run:
        for step in (1, 2, 3):
            run.save(step, {"model": torch.nn.Linear(2, 2)})
            run.wait()
            if step == 1:
                (notes := tmp_path / "step-1/notes.txt").write_text("mine")
    assert notes.read_text() == "mine"
    assert not (tmp_path / "step-2").exists()
