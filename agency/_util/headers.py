"""The HTTP headers and body fields that a user gives, which may hold secrets."""

import re
from collections.abc import Iterable, Iterator, Mapping

_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SET_BY_HTTP = ("content-length", "transfer-encoding")
_SCHEME = re.compile(r"^(bearer|basic|token) +", re.IGNORECASE)
_SECRET_FIELD = re.compile(
    r"authorization|api.?key|secret|password|credential|connection.?string|(^|access.?|auth.?)(key|token)$",
    re.IGNORECASE,
)


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """Return the headers with their names in lower case. An error never shows a value."""
    if not isinstance(headers, Mapping | None):
        raise TypeError(f"headers must be a dict of texts, not {type(headers).__name__}.")
    checked = {}
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or name.lower() in _SET_BY_HTTP:
            raise ValueError(f"headers cannot have one named {name!r}.")
        if not (isinstance(value, str) and value.strip().isascii() and value.strip().isprintable()):
            raise ValueError(f"The header {name!r} must be one line of ASCII text.")
        checked[name.lower()] = value.strip()
    return checked


def secrets_in(params: object, name: str = "", *, are_headers: bool = False) -> Iterator[str]:
    """Yield the keys in a request's `params`, such as the token of an MCP server that the vendor calls."""
    if isinstance(params, str) and (are_headers or _SECRET_FIELD.search(name)):
        yield params
    elif isinstance(params, Mapping):
        for key, value in params.items():
            yield from secrets_in(value, str(key), are_headers=name.lower().endswith("headers"))
    elif isinstance(params, list | tuple):
        for value in params:
            yield from secrets_in(value, name)


def masked(text: str, header_values: Iterable[str]) -> str:
    """Hide these values in a text. A very short value is left, as it could match any word."""
    for value in header_values:
        if len(secret := _SCHEME.sub("", value)) >= 6:
            text = text.replace(secret, "***")
    return text
