"""Redaction of URLs for logs, errors and metrics.

Cameras accept passwords in the path and the query under arbitrary names, so both are masked completely.
"""

import os
import re

from streamconceal.errors import InputError

# pathlib collapses the two slashes of a URL to one.
_URL_START = r"://|\b(?:rtsps?|rtmps?|https?|srt|rist|udp|rtp|tcp|ftp):/(?!/)"
_URL = re.compile(rf"({_URL_START})(\S+)", re.IGNORECASE)
_URL_PREFIX = re.compile(rf"[a-z0-9+]*?(?:{_URL_START})", re.IGNORECASE)
# An @ after the first slash may end a password that contains a slash, so such a URL does not match.
_UNAMBIGUOUS_URL = re.compile(
    r"(?:(?P<user>[^:/?#]{0,256})(?P<password>:[^/?#]{0,256})?@)?"
    r"(?P<host>(?:\[[\w:.%]+\]|[\w.*-]*)(?::(?:\d{1,5}|PORT))?)"
    r"(?:(?P<path>[/?#][^@]*)|(?P<punctuation>[.,:;'\")]*))"
)


def redact(text: str) -> str:
    """Return `text` with the password, the path and the query of each URL replaced by ***."""
    return _URL.sub(lambda match: match[1] + _redact_url(match[2]), text)


def redact_argument(argument: str) -> str:
    """Redact a complete argument that may be a URL, even if it contains spaces or lacks its scheme."""
    scheme, separator, remainder = argument.partition("://")
    if separator and scheme.isalnum():
        return scheme + separator + _redact_url(remainder)
    return _redact_url(argument) if re.search("[:@=]", argument) else argument


def _redact_url(url_without_scheme: str) -> str:
    if not (url := _UNAMBIGUOUS_URL.fullmatch(url_without_scheme)):
        return "***"
    userinfo = "" if url["user"] is None else f"{url['user']}{':***' if url['password'] else ''}@"
    return f"{userinfo}{url['host']}{'/***' if url['path'] else url['punctuation']}"


def reject_urls(*paths: str | os.PathLike[str]) -> None:
    """Raise InputError if one of `paths` is a URL, before an error message or a report can repeat it."""
    for path in paths:
        if prefix := _URL_PREFIX.match(os.fspath(path)):
            raise InputError(
                f"expected a file path, got a URL with the scheme {prefix[0].partition(':')[0]};"
                " use `streamconceal sidecar` for a live stream"
            )
