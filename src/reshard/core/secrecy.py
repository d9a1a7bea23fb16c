"""How a location is shown, and what is kept out of the messages that clients raise.

A URL's login and query are secret. So is each of the `storage_options` that does not say where.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import unquote

_HIDDEN = "***"
# Each pattern has what stays, and then the secret. `Path` leaves one of a URL's two slashes.
_SECRET_PARTS = [
    re.compile(pattern, re.DOTALL | re.IGNORECASE)
    for pattern in (
        # A password may hold any character. What follows the colon is otherwise a port or a link.
        r"(\w://?)([^/?:\[]*:(?!:|\d*(?:[/?]|::|$)).*?(?:@[^/?]*)?)(?=@)",
        r"(https?://?)([^/?]*)(?=@)",  # a token alone
        r"(https?://?[^?]*\?)(.+)",
        r"(\w://[^?]*\?)([^/]*=.*)",  # elsewhere, a question mark alone is a glob's
    )
]
_URL = re.compile(r"\b\w+:/[^\s'\"<>]*[^\s'\"<>.,:;)]")
_AUTHORIZATION = re.compile(r"(Authorization\W+)\w[^'\"\n]*", re.IGNORECASE)
_SAYS_WHERE = re.compile(
    r"(host|url|endpoint|region|protocol)(_?name|_override)?$|^(port|fo|cache_(storage|type))$",
    re.IGNORECASE,
)
# A shorter text is no secret, and would match all over a message.
_SHORTEST = 4


class ClientError(Exception):
    """In a traceback, stands for an exception whose text held a secret."""


def shown(location: object) -> str:
    """A path or a URL without its secrets, as in `https://***@host/a.pt?***`."""
    text = str(location)
    for part in _SECRET_PARTS if ":/" in text else ():
        text = part.sub(rf"\1{_HIDDEN}", text)
    return text


def redacted(text: str, secrets: Collection[str] = ()) -> str:
    """A message with each URL as it is `shown`, and without `secrets`."""
    if ":/" in text:
        text = _URL.sub(lambda url: shown(url[0]), text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", _HIDDEN, text)
    return _AUTHORIZATION.sub(rf"\1{_HIDDEN}", text) if secrets else text


def secrets_of(url: str, options: object) -> frozenset[str]:
    """The texts that a client which was given these must not repeat."""
    found = {form for text in (*_in_url(url), *_in_options(options)) for form in _forms(text)}
    return frozenset(text for text in found if len(text) >= _SHORTEST)


def _forms(secret: str) -> set[str]:
    return {secret, unquote(secret), *secret.split()}


def _in_url(url: str) -> Iterator[str]:
    for match in (match for part in _SECRET_PARTS for match in part.finditer(url)):
        yield match[2]
        yield from re.split(r"[:/@]|(?:^|&)[^&=]*=", match[2])


def _in_options(value: object, says_where: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _in_options(inner, bool(_SAYS_WHERE.search(str(key))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _in_options(inner, says_where)
    elif isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode(errors="replace")
        yield from _in_url(text) if says_where else [text]


@contextmanager
def concealing(secrets: Collection[str]) -> Iterator[None]:
    """Behind what the block raises, a `ClientError` replaces each exception that shows a secret."""
    try:
        yield
    except Exception as error:
        _conceal_causes(error, secrets)
        raise


def _conceal_causes(error: BaseException, secrets: Collection[str]) -> None:
    safe: dict[int, tuple[BaseException, BaseException]] = {}

    def concealed(link: BaseException | None) -> BaseException | None:
        if link is not None and id(link) not in safe:
            made = link
            if any(redacted(text, secrets) != text for text in (str(link), repr(link))):
                made = ClientError(f"{type(link).__name__}: {redacted(str(link), secrets)}")
            safe[id(link)] = link, made.with_traceback(link.__traceback__)
            relink(made, link)
        return None if link is None else safe[id(link)][1]

    def relink(made: BaseException, link: BaseException) -> None:
        suppressed = link.__suppress_context__
        made.__cause__, made.__context__ = concealed(link.__cause__), concealed(link.__context__)
        made.__suppress_context__ = suppressed

    relink(error, error)
