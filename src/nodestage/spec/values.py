"""The kinds of value that a job file holds, each read from the text that people write."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from nodestage.spec import blocks
from nodestage.spec.document import Unquoted
from nodestage.spec.hostlists import MOST_NODES, expand, split_list
from nodestage.system.units import parse_rate, parse_seconds, parse_size, parse_slurm_time

_NODE_NAME = re.compile(r"\w[\w.@-]{0,200}")
_RANKS = re.compile(r"0*[1-9]\d{0,3}")
_SHELL_SYNTAX = ("&&", "||", "|", ";", ">", ">>", "<", "2>&1")


class Block(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True
    )


def expand_variables(text: str) -> str:
    """Fill in `${VAR}` and `${prefect.blocks...}`. `$${VAR}` stands for the text `${VAR}`."""

    def lookup(match: re.Match[str]) -> str:
        if match[1]:
            return match[0][1:]
        if match[2].startswith(blocks.PREFIX):
            return blocks.block_value(match[2])
        if match[2] not in os.environ:
            raise ValueError(f"the variable {match[2]} is not set where the flow runs; set it")
        return os.environ[match[2]]

    return re.sub(r"(\$?)\$\{(\w+|prefect\.blocks\.[\w.-]*)\}", lookup, text)


def _typed(value: Any, text: Callable[[str], str] = str) -> Any:
    """Turn unquoted truth values and numbers into such, in options that no model describes."""
    if isinstance(value, dict):
        return {str(key): _typed(item, text) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, text) for item in value]
    if isinstance(value, Unquoted):
        if value.lower() in ("true", "false", "yes", "no"):
            return value.lower() in ("true", "yes")
        if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", value):
            return float(value) if "." in value else int(value)
    return text(value) if isinstance(value, str) else value


def parse_nodes(value: Any) -> int | dict[str, int | None]:
    """Parse a count, or names with their ranks: `a:2,b:1`, `{a: 2, b: 1}`, `[a:2, b]`."""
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
    for item in split_list(":".join(map(str.strip, str(value).split(":")))):
        pattern, colon, ranks = item.partition(":")
        for name in expand(pattern):
            if not _NODE_NAME.fullmatch(name) or (colon and not _RANKS.fullmatch(ranks)):
                raise ValueError(f"{item!r} is not NAME:RANKS; write the nodes like a:2,b:1")
            if name in nodes:
                raise ValueError(f"{name} is named twice; name it once, with all its ranks")
            nodes[name] = int(ranks) if colon else None
        if len(nodes) > MOST_NODES:
            raise ValueError(f"there may be at most {MOST_NODES}")
    if not nodes:
        raise ValueError("there must be at least one; write the nodes like a:2,b:1")
    return nodes


def _command(value: Any) -> Any:
    if isinstance(value, list):
        _check_groups(value)
    if not isinstance(value, str):
        return value
    words = shlex.split(value.replace("\\\n", " "))
    if any(word in _SHELL_SYNTAX for word in words):
        raise ValueError('no shell runs this; for shell syntax write [bash, -c, "..."]')
    return words


def _check_groups(command: list[Any]) -> None:
    if command and isinstance(command[0], list):
        raise ValueError("the program cannot be left out; take it out of the inner list")
    for number, item in enumerate(command, 1):
        if item == []:
            raise ValueError(f"item {number} is an empty list; remove it, or write '[]' for text")
        for word in item if isinstance(item, list) else [item]:
            if isinstance(word, list):
                raise ValueError(f"item {number} has a list within a list; put them side by side")
            if not isinstance(word, str):
                raise ValueError(f"item {number} must be text; put quotes around it")
            _no_nul(word)


def _checkpoint_pattern(text: str) -> str:
    if text.startswith(("/", "~", "{checkpoints}")) or "://" in text or ".." in text.split("/"):
        raise ValueError("this is a path within {checkpoints}; write it from there, like run/*.pt")
    parts = [part for part in _no_braces(text).split("/") if part not in ("", ".")]
    if any("**" in part and part != "**" for part in parts):
        raise ValueError("** stands for whole folders; put slashes around it, like **/*.ckpt")
    if not parts or parts[-1] == "**":
        raise ValueError("this must end in a checkpoint's own name, like **/step-*")
    return "/".join(parts)


def _checkpoint_marker(text: str) -> str:
    if "/" in text or "**" in text or text in (".", ".."):
        raise ValueError("this is a file's name, without its folder, like done or *.index")
    return _no_braces(text)


def _checksum(text: str) -> str:
    algorithm, _, digits = text.strip().lower().partition(":")
    digits, length = digits.strip(), {"sha256": 64, "md5": 32}.get(algorithm)
    if not length:
        raise ValueError("write sha256: or md5: before its digits")
    if not re.fullmatch(f"[0-9a-f]{{{length}}}", digits):
        raise ValueError(f"{algorithm} has {length} hexadecimal digits; copy it again")
    return f"{algorithm}:{digits}"


def _no_braces(glob: str) -> str:
    if re.search(r"\{.*\}", glob):
        raise ValueError("braces have no meaning here; write * for the part that varies")
    return glob


def _listed(value: Any) -> Any:
    return (
        [word for word in re.split(r"[,\s]+", value) if word] if isinstance(value, str) else value
    )


def _arguments(value: Any) -> Any:
    """Split a string of arguments, or a list in which `-J bastion` may stand as one item."""
    if isinstance(value, str):
        return shlex.split(value)
    if not isinstance(value, list):
        return value
    pairs = ((item, re.fullmatch(r"(--?[\w-]+) +(.+)", str(item))) for item in value)
    return [word for item, pair in pairs for word in (pair.groups() if pair else [item])]


def _labels(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [re.fullmatch(r"\s*([\w./-]+)\s*==?\s*([\w.-]*)\s*", p) for p in value.split(",")]
    if not all(pairs):
        raise ValueError("write the labels like disk=nvme,zone=a, or as a block of keys")
    return {pair[1]: pair[2] for pair in pairs if pair}


def _user_id(value: Any) -> Any:
    if not re.fullmatch(r"auto|none|\d{1,10}", str(value)):
        raise ValueError("this must be a number, auto or none")
    return int(value) if str(value).isdigit() else str(value)


def _one_line(text: str) -> str:
    if re.search(r"[\r\n]", text := text.strip()):
        raise ValueError("this must be on one line")
    return text


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds a NUL character; remove that")
    return str(text)


Text = Annotated[str, AfterValidator(_no_nul)]
Name = Annotated[Text, Field(min_length=1)]
Expanded = Annotated[Text, AfterValidator(expand_variables)]
Line = Annotated[Name, AfterValidator(_one_line)]
Lines = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Arguments = Annotated[list[Line], BeforeValidator(_arguments)]
Labels = Annotated[dict[Text, Text], BeforeValidator(_labels)]
Options = Annotated[dict[str, Any], BeforeValidator(lambda v: _typed(v, expand_variables))]
Untyped = Annotated[dict[str, Any], BeforeValidator(lambda value: _typed(value))]
UntypedList = list[Untyped]
Patterns = Annotated[
    list[Name],
    BeforeValidator(lambda v: [p.strip() for p in v.split(",")] if isinstance(v, str) else v),
]
Rate = Annotated[float, BeforeValidator(lambda value: parse_rate(str(value))), Field(gt=0)]
Positive = Annotated[int, Field(ge=1)]
UserId = Annotated[int | Literal["auto", "none"], BeforeValidator(_user_id)]
TimeLimit = Annotated[float, BeforeValidator(lambda v: parse_slurm_time(str(v))), Field(gt=0)]
Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value))), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(lambda value: parse_seconds(str(value)))]
Nodes = Annotated[int | dict[str, int | None], BeforeValidator(parse_nodes)]
Command = Annotated[list[Text | list[Text]], BeforeValidator(_command), Field(min_length=1)]
CheckpointPattern = Annotated[Line, AfterValidator(_checkpoint_pattern)]
CheckpointMarker = Annotated[Line, AfterValidator(_checkpoint_marker)]
Checksum = Annotated[Line, AfterValidator(_checksum)]
Words = Annotated[list[Text], BeforeValidator(_listed)]
