"""Writing a prepared tree to a `Destination`, in each format, on one rank or several."""

from __future__ import annotations

from functools import partial

from reshard.core import tree
from reshard.core.lazy import LazyTensor
from reshard.core.progress import Meter, Progress, phase
from reshard.core.team import Team
from reshard.formats.codecs.plain_records import Replaced
from reshard.formats.dcp import commit, writer
from reshard.formats.hugging_face import writer as hugging_face_writer
from reshard.formats.hugging_face.writer import Folder
from reshard.formats.safetensors import writer as safetensors_writer
from reshard.formats.torch_save import writer as torch_save_writer
from reshard.naming import lookup
from reshard.offline.destination import Destination
from reshard.storage import folders
from reshard.storage.file_sets import FileSet
from reshard.storage.places import announce
from reshard.storage.tally import Tally


def write(
    to: Destination,
    root: tree.Node,
    team: Team,
    memory: int,
    progress: Progress | None,
    world_size: int | None,
) -> tuple[int, Replaced]:
    """Returns the bytes written, and the objects that became plain data.

    `world_size` is the source's. A value that all its ranks had loads into a `PerRank` by it.
    """
    if to.format == "dcp":
        return _dcp(to, root, team, memory, progress, world_size or 1)
    with phase(f"write {to.place}", progress) as meter:
        replaced: Replaced = []
        if to.format == "hf":
            _hugging_face(to, root, team, meter, memory)
        else:
            # One writer, because two machines that write into one file can spoil a shared page.
            file = partial(_file, to, root, meter, memory, world_size)
            replaced = team.share(lambda: [] if team.rank else file())[0]
    return sum(team.share(lambda: meter.done)), replaced


def _file(
    to: Destination, root: tree.Node, meter: Meter, memory: int, world_size: int | None
) -> Replaced:
    with to.file() as write:
        announce(write, sum(tensor.nbytes for _, tensor in tree.tensors(root)))
        if to.format == "safetensors":
            meter.expect(sum(tensor.nbytes for tensor in root.values()))
            safetensors_writer.write(write, root, meter.tick, memory, safetensors_writer.text(root))
            return []
        replaced = torch_save_writer.write(
            write, root, meter=meter, where=str(to.place), memory=memory, world_size=world_size
        )
    return [(tuple(map(str, path)), name) for path, name in replaced]


def _dcp(
    to: Destination, root: dict, team: Team, memory: int, progress: Progress | None, world_size: int
) -> tuple[int, Replaced]:
    is_new = team.rank == 0 and to.place.kind() is None
    bare = all(isinstance(lookup.read(value), LazyTensor) for value in root.values())
    try:
        written = writer.write(
            to.place,
            root,
            team,
            bare=bare,
            spread=True,
            plain=True,
            progress=progress,
            memory=memory,
            begin=to.begin_dcp,
            facts={"world_size": world_size},
        )
    except BaseException:
        if is_new:
            to.place.remove_folder()
        raise
    team.share(lambda: None if team.rank else to.finish_dcp())
    return sum(team.share(lambda: written.nbytes)), written.replaced


def _hugging_face(to: Destination, folder: Folder, team: Team, meter: Meter, memory: int) -> None:
    """Each rank writes its share of the shards into the draft, and the first publishes it."""
    led: list[FileSet] = []

    def begin(_: list[None]) -> list[tuple]:
        led.append(first := to.begin_export(folder))
        return [(first.where, first.name, first.access, first.is_new)] * team.size

    def write_mine() -> dict[str, int]:
        mine = list(folder.shards)[team.rank :: team.size]
        meter.expect(sum(t.nbytes for name in mine for t in folder.shards[name].values()))
        for name in [*folder.side, *mine] if team.rank == 0 else mine:
            write(name)
        return {name: (draft.folder / name).size() for name in draft.created}

    def write(name: str) -> None:
        with draft.create(name) as out:
            hugging_face_writer.write(out, folder, name, meter.tick, memory, tally)

    def finish(_: list[None]) -> list[None]:
        files = {name: size for sizes in written for name, size in sizes.items()}
        commit.require_seen(draft.folder, files, folders.sizes(draft.folder, files))
        for name in folder.index:
            write(name)
        to.finish_export(draft, folder)
        return [None] * team.size

    described = team.decide(lambda: None, begin)
    draft = led[0] if led else FileSet(to.place, *described)
    # A record may feed several shards. A lone shard is checked before its file is complete.
    tally = Tally() if len(folder.shards) > 1 else None
    with draft.giving_up(team.size == 1):
        written = team.share(write_mine)
        if tally:
            tally.settle(team)
        team.decide(lambda: None, finish)
    team.share(lambda: None if team.rank else to.remove_dcp())
