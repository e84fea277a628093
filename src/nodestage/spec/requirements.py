"""`train.requirements`, in the syntax of pip's requirements files."""

from __future__ import annotations

import re
from collections.abc import Iterable

from packaging.requirements import InvalidRequirement, Requirement

from nodestage.system.redaction import public_url

_OPTION = re.compile(
    r"(-[if]|--(extra-)?index-url|--find-links|--(no|only)-binary)[ =].+|--no-index"
)
_RELATIVE = re.compile(r"^([^@:]*@|-f|--find-links)[ =]*(?![ =/]|[\w+]+:)")
_HASHES = re.compile(r"\s+--hash[= ]\S+")


def lines_of(text: str) -> list[str]:
    """Return the entries of a requirements file, without comments."""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines())
    joined = "\n".join(filter(None, lines)).replace("\\\n", " ")
    return [" ".join(line.split()) for line in joined.splitlines()]


def checked(line: str) -> str:
    if _RELATIVE.search(line):
        raise ValueError("a path here must be absolute. Put a package of your own in `train.code`")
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
    """Return the packages with their extras and versions, and their URLs without a login."""
    found = (Requirement(_HASHES.sub("", line)) for line in lines if not _OPTION.fullmatch(line))
    return [
        each.name
        + f"[{','.join(sorted(each.extras))}]" * bool(each.extras)
        + (f" @ {public_url(each.url.removeprefix('git+'))}" if each.url else str(each.specifier))
        for each in found
    ]
