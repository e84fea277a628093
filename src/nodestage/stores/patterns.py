"""Globs and brace ranges in a source's URL. Pure."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from nodestage.errors import NodestageError

MOST_MEMBERS = 100_000

_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_GLOB = re.compile(r"[*?]|\[[^/]+\]")


def split_url(url: str) -> tuple[str, str, str]:
    """Return a URL's scheme and host, its path, and a web address's query."""
    place = found[0] if (found := re.match(r"[^/]*://[^/?]*", url)) else ""
    path, mark, query = url[len(place) :].partition("?")
    return (place, path, mark + query) if is_web(url) else (place, url[len(place) :], "")


def is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def has_glob(path: str) -> bool:
    return bool(_GLOB.search(path))


def has_pattern(url: str) -> bool:
    """Whether it may stand for several files. fsspec's chained URLs never do."""
    path = split_url(url)[1]
    return "::" not in path and bool(_GLOB.search(path) or _BRACES.search(path))


def fixed_folders(path: str) -> list[str]:
    """Return the folders of a path that come before any pattern."""
    starts = [found.start() for found in (_GLOB.search(path), _BRACES.search(path)) if found]
    return path.rstrip("/")[: min(starts, default=None)].split("/")[:-1]


def expand_braces(text: str) -> list[str]:
    """Write out `{000..002}` and `{a,b}`."""
    if len(found := list(islice(_expanded(text), MOST_MEMBERS + 1))) > MOST_MEMBERS:
        raise NodestageError(f"A range may name {MOST_MEMBERS:,} files at most. Use a glob.")
    return found


def _expanded(text: str) -> Iterator[str]:
    if not (found := _BRACES.search(text)):
        yield text
        return
    first, last, listed = found.groups()
    if listed is None:
        low, high = sorted((int(first), int(last)))
        width = max(len(n) if n.startswith("0") else 0 for n in (first, last))
        words = (f"{number:0{width}d}" for number in range(low, high + 1))
    else:
        words = (word for word in listed.split(","))
    for word in words:
        yield from (text[: found.start()] + word + rest for rest in _expanded(text[found.end() :]))


def matches(glob: str, path: str) -> bool:
    """Whether a file, or a folder above it, matches. A folder ends in `/`: may a file in it?"""
    return _matches(glob.strip("/").split("/"), path.rstrip("/").split("/"), path.endswith("/"))


def _matches(glob: Sequence[str], names: Sequence[str], more_follow: bool) -> bool:
    if not glob or not names:
        return not glob or more_follow
    hidden = names[0].startswith(".") and not glob[0].startswith(".")
    if glob[0] == "**":
        return _matches(glob[1:], names, more_follow) or (
            not hidden and _matches(glob, names[1:], more_follow)
        )
    fits = not hidden and fnmatch.fnmatchcase(names[0], glob[0])
    return fits and _matches(glob[1:], names[1:], more_follow)
