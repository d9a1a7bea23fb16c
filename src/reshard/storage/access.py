"""Who may use a file, so that what replaces it is open to the same users and no others."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from operator import and_
from typing import NamedTuple

_ACL = "system.posix_acl_access"
_READ_AND_WRITE = 0o666


class Access(NamedTuple):
    mode: int
    owner: int
    group: int
    #: With an ACL, the mode's group bits are a mask, and say nothing of the group.
    acl: bytes | None

    def for_a_file(self) -> Access:
        return self._replace(mode=self.mode & _READ_AND_WRITE)


def of(path: str) -> Access | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    acl = None
    with suppress(OSError, AttributeError):  # only Linux has the call
        acl = os.getxattr(path, _ACL)
    return Access(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, acl)


def narrowest(found: Iterable[Access | None]) -> Access | None:
    """The first, less whatever one of the others withholds."""
    if not (known := [one for one in found if one]):
        return None
    mode = reduce(and_, (one.mode for one in known))
    if len({(one.group, one.acl) for one in known}) > 1:
        mode &= ~stat.S_IRWXG
    return known[0]._replace(mode=mode)


def grant(file: int | str, access: Access) -> None:
    """As far as this user and the file system allow. Another group gets none of the old one's."""
    mode = access.mode
    try:
        os.chown(file, -1, access.group)
        if access.acl:
            os.setxattr(file, _ACL, access.acl)
    except OSError:
        mode &= ~stat.S_IRWXG
    if not access.acl:
        with suppress(OSError, AttributeError):  # one that the folder has handed down
            os.removexattr(file, _ACL)
    with suppress(OSError):
        os.chmod(file, mode)
    with suppress(OSError):
        os.chown(file, access.owner, -1)
