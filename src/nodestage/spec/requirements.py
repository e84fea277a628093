"""`train.requirements`, in the syntax of pip's requirements files."""

from __future__ import annotations

import re
from collections.abc import Iterable

from packaging.requirements import InvalidRequirement, Requirement

_OPTION = re.compile(
    r"(-[if]|--(extra-)?index-url|--find-links|--(no|only)-binary)[ =].+|--no-index"
)
_HASHES = re.compile(r"\s+--hash[= ]\S+")


def lines_of(text: str) -> list[str]:
    """Return the entries of a requirements file, without comments."""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines())
    joined = "\n".join(filter(None, lines)).replace("\\\n", " ")
    return [" ".join(line.split()) for line in joined.splitlines()]


def checked(line: str) -> str:
    if not _OPTION.fullmatch(line):
        try:
            Requirement(_HASHES.sub("", line))
        except InvalidRequirement:
            raise ValueError(
                "this is no package, such as peft>=0.11 or `NAME @ URL`, and no index option. "
                "Write out what another file lists, and put a local package in `train.code`"
            ) from None
    return line


def packages_in(lines: Iterable[str]) -> list[str]:
    """Return the packages with their versions, and no URL, which may hold a login."""
    found = (Requirement(_HASHES.sub("", line)) for line in lines if not _OPTION.fullmatch(line))
    return [f"{each.name}{each.specifier}" for each in found]
