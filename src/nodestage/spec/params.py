"""`train.params`: named values, for `{params.NAME}` in `name`, `output` and `train`."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator
from typing import Any

from nodestage.spec.document import Document, KeyPath
from nodestage.spec.problems import Problem, nearest, refusal
from nodestage.spec.recipe import RecipeKeys
from nodestage.spec.values import expand_variables

_PLACEHOLDER = re.compile(r"\{params\.([^{}]*)\}")
_AT = ("train", "params")
_WITH_VARIABLES = (("output",), ("train", "env"))  # where `${VAR}` would be filled in next
# A terminal's 1e-4 comes from the run form as 0.0001, and must name the same trial.
_SMALL_NUMBER = re.compile(r"\d+(\.\d+)?[eE]-\d+|0\.0000\d+")
_NAMING = ("name", "output")


def params_of(document: Document) -> dict[str, Any] | None:
    train = document.value.get("train")
    params = train.get("params") if isinstance(train, dict) else None
    return params if isinstance(params, dict) else None


def stands_for(document: Document, key: str) -> bool:
    """Whether the job has a parameter in the place of the key `train.KEY`, such as `lr`."""
    placeholder = f"{{params.{key}}}"
    is_param = key in (params_of(document) or ())
    return is_param and document.value["train"].get(key, placeholder) == placeholder


def names_in_output(document: Document) -> list[str]:
    """Return the parameters that tell one trial's `output` from another's."""
    return _PLACEHOLDER.findall(str(document.value.get("output"))) if params_of(document) else []


def as_glob(text: str, params: dict[str, str]) -> str:
    """Return a glob for what `output` may be with any parameters like these."""
    parts = _PLACEHOLDER.split(text)
    parts[::2] = [glob.escape(expand_variables(part)) for part in parts[::2]]
    parts[1::2] = ["*" + "/*" * params[name].count("/") for name in parts[1::2]]
    return "".join(parts)


def fill_in_params(document: Document, *, only_to_find: bool = False) -> None:
    """Put the values in. The nodes fill in `command`, in one pass with its other placeholders.

    In a job without `params`, such braces are plain text. With `only_to_find`, a mistake is
    refused only if it could lead to the wrong trial.
    """
    if (params := params_of(document)) is None:
        return
    problems = list(_problems(document, params))
    if only_to_find:
        naming = {(*_AT, name) for name in names_in_output(document)}
        problems = [
            (at, text)
            for at, text in problems
            if at[0] in _NAMING or at in naming or document.origin_of(at).where.startswith("--set")
        ]
    if problems:
        raise refusal(document, problems)
    for path, holder, text in _texts(document):
        if path[0] in _NAMING or not (only_to_find or path[:2] == ("train", "command")):
            parts = _PLACEHOLDER.split(text)
            parts[1::2] = [_as_written_in(path, str(params[name])) for name in parts[1::2]]
            holder[path[-1]] = "".join(parts) if parts[1:] else text


def _as_written_in(path: KeyPath, value: str) -> str:
    if path[0] in _NAMING and _SMALL_NUMBER.fullmatch(value):
        return repr(float(value))
    return value.replace("${", "$${") if path[:2] in _WITH_VARIABLES else value


def _texts(document: Document) -> Iterator[tuple[KeyPath, Any, str]]:
    """Yield each text that may name a parameter, with its path and the list or block it is in."""

    def below(path: KeyPath, holder: Any) -> Iterator[tuple[KeyPath, Any, str]]:
        value = holder[path[-1]]
        if isinstance(value, str):
            yield path, holder, value
        elif isinstance(value, dict | list) and path != _AT:
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                yield from below((*path, key), value)

    for key in document.value:
        yield from below((key,), document.value)


def _problems(document: Document, params: dict[str, Any]) -> Iterator[Problem]:
    used, train = set(), document.value["train"]
    for path, _, text in _texts(document):
        for name in _PLACEHOLDER.findall(text):
            used.add(name)
            if path[0] not in (*_NAMING, "train"):
                yield path, "parameters work only in `name`, `output` and `train`; write it out"
            elif f"${{params.{name}}}" in text:
                yield path, f"a parameter is written {{params.{name}}}; remove the $"
            elif name not in params:
                guess = nearest(name, params)
                hint = f". Did you mean {guess}?" if guess else '; add it, with "" for no value'
                yield path, f"`train.params` has no {name}{hint}"
            elif path == ("output",) and {"", ".", ".."} & set(str(params[name]).split("/")):
                yield (*_AT, name), "`output` holds this, so it must be fit for a folder's name"
    for name, value in params.items():
        if not isinstance(value, str):
            yield (*_AT, name), "a parameter is one number or text; put quotes around it"
        elif name in RecipeKeys.model_fields and not {name, "command"} & set(train):
            yield (*_AT, name), f"the trainer would not get this; add `{name}: {{params.{name}}}`"
        elif name not in used:
            guess = nearest(name, used)
            hint = (
                f". Did you mean {guess}?" if guess else f"; write {{params.{name}}} where it goes"
            )
            yield (*_AT, name), f"nothing in the job uses this{hint}"
