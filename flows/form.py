"""The run form's optional fields, and what they change in the job file."""

import json
from typing import Annotated, Any

from pydantic import WithJsonSchema

from nodestage.errors import JobError


def _optional(kind: str, unset: str = "As in the job file", set_: str = "Change") -> WithJsonSchema:
    """Label the two choices in the run form, which would otherwise be `int` and `None`."""
    choices = [{"type": "null", "title": unset}, {"type": kind, "title": set_}]
    return WithJsonSchema({"anyOf": choices})


MaybeInt = Annotated[int | None, _optional("integer")]
MaybeFloat = Annotated[float | None, _optional("number")]
MaybeText = Annotated[str | None, _optional("string")]
MaybeCheckpoint = Annotated[str | None, _optional("string", "The newest", "Choose")]
# As one of two choices, the form would show no editor for it.
Params = Annotated[dict[str, Any] | None, WithJsonSchema({"type": "object"})]

# From Python a job may also be a mapping. The form has no use for that.
_TEXT = {"type": "string"}
OneJob = Annotated[str | dict[str, Any], WithJsonSchema(_TEXT)]
Jobs = Annotated[
    str | list[str] | dict[str, Any],
    WithJsonSchema({"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]}),
]

_KEYS = {
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
    "lr": "train.lr",
    "nodes": "cluster.nodes",
    "output": "output",
}


def overrides(params: dict[str, Any] | None, **fields: float | str | None) -> list[str]:
    """Return the fields as `--set` takes them. One that is left empty changes nothing."""
    changes = {_KEYS[name]: value for name, value in fields.items() if value not in (None, "")}
    for name, value in (params or {}).items():
        if not name.isidentifier():
            raise JobError(f"params: {name!r} is no name. Use letters, digits and _.")
        changes[f"train.params.{name}"] = "" if value is None else value
    return [
        f"{key}={json.dumps(value, ensure_ascii=False, default=str)}"
        for key, value in changes.items()
    ]
