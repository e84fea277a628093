"""Saying what is wrong with a job: the line, the key, and what was probably meant."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import ValidationError

from nodestage.errors import JobError
from nodestage.spec.cluster import Cluster, Upkeep
from nodestage.spec.document import Document, KeyPath, dotted
from nodestage.spec.models import Dataset, Job, Origin, Train
from nodestage.spec.values import Block

Problem = tuple[KeyPath, str]

_MOST_SHOWN = 20
_BLOCKS: dict[str, type[Block]] = {
    "": Job,
    "cluster": Cluster,
    "datasets": Dataset,
    "origin": Origin,
    "train": Train,
}
_NAMES_ELSEWHERE = {"learning_rate": "lr", "path": "source", "url": "source", "script": "command"}
_PLAIN = {
    "missing": "this key is required; add it",
    "model_type": "this must be a block of keys",
    "dict_type": "this must be a block of keys",
    "list_type": "this must be a list",
    "string_type": "this must be text; put quotes around it",
    "string_too_short": "this is empty; give it a value",
    "too_short": "this is empty; give it a value",
    "string_pattern_mismatch": "this name may hold only letters, digits and _",
    **dict.fromkeys(("int_parsing", "int_type", "int_from_float"), "this must be a whole number"),
    **dict.fromkeys(("float_parsing", "float_type"), "this must be a number, such as 0.5"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "this must be true or false"),
}


def refusal(document: Document, problems: Iterable[Problem]) -> JobError:
    """Make one error that lists the problems, each with its file, line and key."""
    lines = [
        f"{document.origin_of(path).where}: {_cut(dotted(path))}: {_cut(text)}"
        for path, text in itertools.islice(problems, _MOST_SHOWN)
    ]
    return JobError("\n".join(line if line.endswith("?") else f"{line}." for line in lines))


def _cut(text: str) -> str:
    return text if len(text) < 1200 else f"{text[:200]} … {text[-200:]}"


def from_validation(error: ValidationError) -> Iterator[Problem]:
    for detail in error.errors():
        path = tuple(key for key in detail["loc"] if key != "[key]")
        yield path, _describe(path, detail)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is probably a misspelling of."""
    close = difflib.get_close_matches(word.lower().replace("-", "_"), list(choices), 1, 0.6)
    return close[0] if close else None


def _describe(path: KeyPath, detail: Any) -> str:
    kind = detail["type"]
    if kind == "extra_forbidden":
        return _unknown_key(path)
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", detail["ctx"]["expected"])
        guess = nearest(str(detail["input"]), choices)
        text = f"{detail['input']!r} is not available; choose from {', '.join(choices)}"
        return f"{text}. Did you mean {guess}?" if guess else text
    if kind == "value_error":
        return str(detail["ctx"]["error"])
    text = _PLAIN.get(kind) or detail["msg"].replace("Input should", "this must")
    return f"{text} (found {detail['input']!r})" if kind.endswith("_parsing") else text


def _unknown_key(path: KeyPath) -> str:
    key, here = str(path[-1]), "" if len(path) == 1 else str(path[0])
    block = Upkeep if path[:-1] == ("cluster", "upkeep") else _BLOCKS[here]
    valid = list(block.model_fields)
    alias = _NAMES_ELSEWHERE.get(key)
    guess = alias if alias in valid else nearest(key, valid)
    homes = [name for name, other in _BLOCKS.items() if key in other.model_fields]
    if homes and not (guess and abs(len(guess) - len(key)) <= 1):
        home = {"": key, "datasets": f"datasets.NAME.{key}"}.get(homes[0], f"{homes[0]}.{key}")
        return f"unknown key here; check its indentation. Did you mean {home}?"
    if guess:
        return f"unknown key. Did you mean {guess}?"
    return f"unknown key; the keys here are {', '.join(valid)}"
