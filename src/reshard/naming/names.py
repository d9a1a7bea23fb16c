"""Tensor names: seeing through wrappers, and pairing stored names with live ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from reshard.core.errors import MismatchError, listing

WRAPPERS = frozenset(
    {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module"}
)
#: The count that torch's `AveragedModel` keeps beside the model.
AVERAGED = "n_averaged"
EXTRA_STATE = "_extra_state"


def join(*parts: str) -> str:
    return ".".join(filter(None, parts) if "" in parts else parts)


def plain(name: str) -> str:
    """`name` without wrapper segments. The last segment is a tensor's, never a wrapper's."""
    if "mod" not in name:
        return name
    *owners, last = name.split(".")
    return ".".join([*(part for part in owners if part not in WRAPPERS), last])


def owner(name: str) -> str:
    """The module that holds a tensor, or another module."""
    return name.rpartition(".")[0]


def is_within(name: str, holder: str) -> bool:
    return not holder or f"{name}.".startswith(f"{holder}.")


def inside(name: str, holder: str) -> str:
    """What a name is called within the module, or the dict, that holds it."""
    return "" if name == holder else name.removeprefix(f"{holder}.") if holder else name


def plain_names(names: Iterable[str], where: str, inner_are_real: bool = False) -> dict[str, str]:
    """Each name's plain name, when there is no model to say which segments are real.

    A wrapper holds nothing but what it wraps. So a `module` beside another submodule is real, and
    so is one that repeats the name of a tensor beside it. With `inner_are_real`, so is any within
    another submodule: nobody wraps a part of a transformers model in `DataParallel`.
    """
    split = {name: name.split(".") for name in names}
    wrapped = [parts for name, parts in split.items() if "mod" in name]
    holders = {(*parts[:at],) for parts in wrapped for at in _wrappers_in(parts, {"module"})}
    real = {
        (*parts[:at], "module")
        for parts in (split.values() if holders else ())
        for at, part in enumerate(parts)
        if (*parts[:at],) in holders and part not in WRAPPERS
        if at + 1 < len(parts) or join(*parts[:at], "module", part) in split
    }
    if inner_are_real:
        real |= {(*holder, "module") for holder in holders if not WRAPPERS.issuperset(holder)}
    found: dict[str, str] = {}
    for name, parts in split.items():
        hidden = [at for at in _wrappers_in(parts, WRAPPERS) if (*parts[: at + 1],) not in real]
        bare = ".".join(p for at, p in enumerate(parts) if at not in hidden) if hidden else name
        if found.setdefault(bare, name) != name:
            raise MismatchError(
                f"{listing([found[bare], name])} are the same name without their wrapper segments.",
                "Read the tree as stored (--as-is), or choose one of them with at=.",
                where,
            )
    return {name: bare for bare, name in found.items()}


def _wrappers_in(parts: list[str], kinds: Collection[str]) -> list[int]:
    return [at for at, part in enumerate(parts[:-1]) if part in kinds]


def heads(ends: Collection[str], names: Collection[str]) -> list[str]:
    """The prefixes that make each of `ends` one of `names`."""
    first = next(iter(ends), "")
    found = [name.removesuffix(first) for name in names if f".{name}".endswith(f".{first}")]
    return [head.rstrip(".") for head in found if all(head + end in names for end in ends)]


def pair(stored: Collection[str], live: Collection[str], where: str) -> dict[str, str]:
    """For each live name, the stored name that is it, exactly or but for wrapper segments."""
    if not all(name in stored for name in live):
        # A wrapper around a model that has a real `module` shifts every name, so that an exact
        # match can be the wrong one. If all names fit without that wrapper, that is what it was.
        firsts = {name.partition(".")[0] for name in stored if "." in name}
        if len(firsts) == 1 and firsts <= WRAPPERS and all("." in name for name in stored):
            inner = {name.partition(".")[2]: name for name in stored}
            if all(name in inner for name in live) or not any(name in stored for name in live):
                return {name: inner[one] for name, one in pair(inner, live, where).items()}
    pairs = {name: name for name in live if name in stored}
    waiting: dict[str, list[str]] = {}
    for name in live:
        if name not in pairs:
            waiting.setdefault(plain(name), []).append(name)
    # A conversion takes off a real `module` where it looks like a wrapper's.
    converted = plain_names(live, where) if waiting else {}
    for name in [name for name in stored if pairs.get(name) != name]:
        near = waiting.get(plain(name), ())
        fitting = [one for one in near if _drops_to(name, one)]
        fitting = fitting or [one for one in near if _drops_to(name, converted[one])]
        for one in fitting:
            if len(fitting) > 1 or pairs.setdefault(one, name) != name:
                rivals = [name, *fitting] if len(fitting) > 1 else [pairs[one], name]
                raise MismatchError(
                    f"these names collide once wrapper segments are dropped: {listing(rivals)}.",
                    "Say which is which with rename=.",
                    where,
                )
    return pairs


def _drops_to(stored: str, live: str) -> bool:
    """Whether dropping some segments of `stored` gives `live`. Their plain names are equal."""
    remaining = iter(stored.split("."))
    return all(part in remaining for part in live.split("."))
