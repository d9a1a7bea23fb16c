"""Numbers of bytes, as people write them."""

from __future__ import annotations

import re

from reshard.core.errors import UnsupportedError

_PREFIXES = " kMGTPE"
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?) *(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def parse(size: int | str, argument: str, least: int) -> int:
    """1 kB is 1,000 bytes and 1 KiB is 1,024, as in transformers."""
    if match := _SIZE.fullmatch(str(size).strip()):
        power = _PREFIXES.lower().index((match[2] or " ").lower())
        if (nbytes := int(float(match[1]) * (1024 if match[3] else 1000) ** power)) >= least:
            return nbytes
    raise UnsupportedError(
        f"{argument} (--{argument.replace('_', '-')}) cannot be {size!r}.",
        f"Give a size of at least {shown(least)}, in bytes or like 500MB or 2GiB.",
    )


def shown(nbytes: int) -> str:
    power = min((len(str(nbytes)) - 1) // 3, len(_PREFIXES) - 1)
    return f"{nbytes / 1000**power:.1f} {_PREFIXES[power]}B" if power else f"{nbytes} B"
