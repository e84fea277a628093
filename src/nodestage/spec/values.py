"""The kinds of value that a job file holds, each read from the text that people write."""

from __future__ import annotations

import os
import re
import shlex
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from nodestage.spec.document import Unquoted
from nodestage.units import parse_seconds, parse_size

MOST_NODES = 4096
_NODE_NAME = re.compile(r"\w[\w.@-]{0,200}")
_SHELL_SYNTAX = ("&&", "||", "|", ";", ">", ">>", "<", "2>&1")


def expand_variables(text: str) -> str:
    """Replace `${VAR}` from the environment. `$${VAR}` stands for the text `${VAR}`."""

    def lookup(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if match[2] not in os.environ:
            raise ValueError(f"the variable {match[2]} is not set where the flow runs; set it")
        return os.environ[match[2]]

    return re.sub(r"(\$?)\$\{(\w+)\}", lookup, text)


def _typed(value: Any) -> Any:
    """For options that no model describes: unquoted truth values and numbers are just that."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, Unquoted):
        if value.lower() in ("true", "false", "yes", "no"):
            return value.lower() in ("true", "yes")
        if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", value):
            return float(value) if "." in value else int(value)
    return expand_variables(value) if isinstance(value, str) else value


def parse_nodes(value: Any) -> int | dict[str, int | None]:
    """A count, or names with their ranks: `a:2,b:1`, `{a: 2, b: 1}`, `[a:2, b]`."""
    if isinstance(value, str | int) and re.fullmatch(r"\s*\d+\s*", str(value)):
        if not 1 <= int(value) <= MOST_NODES:
            raise ValueError(f"the count must be from 1 to {MOST_NODES}")
        return int(value)
    if isinstance(value, dict):
        value = [value]
    if isinstance(value, list):
        value = ",".join(
            ",".join(f"{k}:{v}" for k, v in item.items()) if isinstance(item, dict) else str(item)
            for item in value
        )
    nodes: dict[str, int | None] = {}
    for item in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*:\s*", ":", str(value)))):
        name, colon, ranks = item.partition(":")
        if not _NODE_NAME.fullmatch(name) or (colon and not re.fullmatch(r"0*[1-9]\d{0,3}", ranks)):
            raise ValueError(f"{item!r} is not NAME:RANKS; write the nodes like a:2,b:1")
        if name in nodes:
            raise ValueError(f"{name} is named twice; name it once, with all its ranks")
        nodes[name] = int(ranks) if colon else None
    if not nodes:
        raise ValueError("there must be at least one; write the nodes like a:2,b:1")
    return nodes


def _command(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    words = shlex.split(value.replace("\\\n", " "))
    if any(word in _SHELL_SYNTAX for word in words):
        raise ValueError('no shell runs this; for shell syntax write [bash, -c, "..."]')
    return words


def _listed(value: Any) -> Any:
    return (
        [word for word in re.split(r"[,\s]+", value) if word] if isinstance(value, str) else value
    )


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character; remove that")
    return str(text)


Text = Annotated[str, AfterValidator(_no_nul)]
Name = Annotated[Text, Field(min_length=1)]
Expanded = Annotated[Text, AfterValidator(expand_variables)]
Options = Annotated[dict[str, Any], BeforeValidator(_typed)]
Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value))), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(lambda value: parse_seconds(str(value)))]
Nodes = Annotated[int | dict[str, int | None], BeforeValidator(parse_nodes)]
Command = Annotated[list[Text], BeforeValidator(_command), Field(min_length=1)]
Words = Annotated[list[Text], BeforeValidator(_listed)]
