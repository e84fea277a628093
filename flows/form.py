"""The run form's optional fields, and what they change in the job file."""

import json
from typing import Annotated

from pydantic import WithJsonSchema


def _optional(kind: str, unset: str = "As in the job file", set_: str = "Change") -> WithJsonSchema:
    """Label the two choices in the run form, which would otherwise be `int` and `None`."""
    choices = [{"type": "null", "title": unset}, {"type": kind, "title": set_}]
    return WithJsonSchema({"anyOf": choices})


MaybeInt = Annotated[int | None, _optional("integer")]
MaybeFloat = Annotated[float | None, _optional("number")]
MaybeText = Annotated[str | None, _optional("string")]
MaybeCheckpoint = Annotated[str | None, _optional("string", "The newest", "Choose")]

_KEYS = {
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
    "lr": "train.lr",
    "nodes": "cluster.nodes",
    "output": "output",
}


def overrides(**fields: float | str | None) -> list[str]:
    """Return the fields as `--set` takes them. One that is left empty changes nothing."""
    return [
        f"{_KEYS[name]}={json.dumps(value, ensure_ascii=False)}"
        for name, value in fields.items()
        if value not in (None, "")
    ]
