"""Keeping secrets out of everything that is shown or stored."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from nodestage.system.terminal import inert

MASK = "***"
_SECRET_NAME = re.compile(
    r"secret|token|passw|passphrase|credential|auth|signature|cookie|sas_|connection_string"
    r"|(^|[_-])key(_id)?$|apikey|customerkey",
    re.IGNORECASE,
)
# Narrower, as a whole environment also has GIT_AUTHOR_NAME and TOKENIZERS_PARALLELISM.
_SECRET_VARIABLE = re.compile(
    r"(SECRET|TOKEN|PASSWORD|PASSWD|PASSPHRASE|(API|ACCESS|SECRET|PRIVATE)_?KEY)$", re.IGNORECASE
)
# In other schemes, a name with no password is only a user's or a container's.
_WEB_TOKEN = re.compile(r"^(https?://)([^/@:?#]+)@")
_USERINFO = re.compile(r"(?<=://)([^/@:]*):([^/]*)@")
_SIGNING_FIELD = re.compile(
    r"x-amz-.*|x-goog-.*|awsaccesskeyid|signature|expires|policy|key-pair-id|(access_)?token"
    r"|api_?key|sig|s[etpvr]|spr|sk[a-z]+",
    re.IGNORECASE,
)
# Masking a value this short would mangle ordinary text and hide nothing.
_SHORTEST_SECRET = 6
_SHORTEST_LINE = 16


def _split_query(url: str) -> tuple[str, list[str]]:
    if not url.startswith(("http://", "https://")):
        return url, []
    base, _, query = url.partition("?")
    return base, query.split("&") if query else []


def _signs(field: str) -> bool:
    return bool(_SIGNING_FIELD.fullmatch(field.partition("=")[0]))


def public_url(url: str) -> str:
    """The URL without its password and signature. It stays the same when those are renewed."""
    base, fields = _split_query(_WEB_TOKEN.sub(r"\1", _USERINFO.sub("", url, count=1)))
    query = "&".join(field for field in fields if not _signs(field))
    return f"{base}?{query}" if query else base


def url_secrets(url: str) -> list[str]:
    """List the URL's password or token, and the fields of its query that sign it."""
    found = [field for field in _split_query(url)[1] if _signs(field)]
    if match := _USERINFO.search(url):
        password = match[2] or match[1]
        found += [password, unquote(password)]
    elif match := _WEB_TOKEN.match(url):
        found += [match[2], unquote(match[2])]
    return found


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def named_secrets(options: Any, secret: bool = False) -> Iterator[str]:
    """The values in nested options that sit under a key such as `secret` or `token`."""
    if isinstance(options, dict):
        for name, value in options.items():
            yield from named_secrets(value, secret or is_secret_name(str(name)))
    elif isinstance(options, str):
        yield from [options] if secret else url_secrets(options)


def secrets_among(variables: Mapping[str, str]) -> list[str]:
    """List the values of the variables that are named like secrets, unless they are paths here."""
    named = (value for name, value in variables.items() if _SECRET_VARIABLE.search(name))
    return [value for value in named if not (value[:1] == "/" and os.path.exists(value))]


class Scrubber:
    """Masks known secrets in text, and the longer lines of a key, which may be printed apart."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets: list[str] = []
        self.add(secrets)

    def add(self, secrets: Iterable[str]) -> None:
        trimmed = (secret.strip("\r\n") for secret in secrets)  # as one read from a file needs
        long_enough = {secret for secret in trimmed if len(secret) >= _SHORTEST_SECRET}
        # A log is searched once its control characters are gone.
        long_enough |= {s for s in map(inert, long_enough) if len(s) >= _SHORTEST_SECRET}
        lines = (line.strip() for secret in long_enough for line in secret.splitlines())
        long_enough |= {line for line in lines if len(line) >= _SHORTEST_LINE}
        self._secrets = sorted({*self._secrets, *long_enough}, key=len, reverse=True)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def split(self, text: str) -> tuple[str, str]:
        """Cut text that has yet to end, where no secret is cut whatever follows."""
        if not self._secrets:
            return text, ""
        return self._split_near(text, max(len(text) - len(self._secrets[0]), 0))

    def split_lines(self, lines: str) -> tuple[str, str]:
        """Cut whole lines before any at their end that may be the start of a longer secret."""
        begun = [
            len(lines) - end
            for secret in self._secrets
            for end in _line_ends(secret)
            if lines.endswith(secret[:end])
        ]
        if not begun:
            return lines, ""
        return self._split_near(lines, lines.rfind("\n", 0, min(begun)) + 1)

    def _split_near(self, text: str, cut: int) -> tuple[str, str]:
        """Cut there, or at the end of the secret that lies across that place."""
        for found in re.finditer("|".join(map(re.escape, self._secrets)), text):
            if found.start() < cut < found.end():
                cut = found.end()
                break
        return text[:cut], text[cut:]


def _line_ends(text: str) -> Iterator[int]:
    return (found.end() for found in re.finditer("\n", text))
