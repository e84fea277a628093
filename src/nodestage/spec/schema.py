"""The job file's JSON Schema, for editors. It describes values as people write them."""

from __future__ import annotations

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from nodestage.spec.models import Job

_TEXT = {"type": "string"}


class _AsWritten(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> dict[str, Any]:
        """Allow text for each value that has a parser of its own, such as `500GiB`."""
        return {"anyOf": [super().function_before_schema(schema), _TEXT]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def job_schema() -> dict[str, Any]:
    schema = Job.model_json_schema(schema_generator=_AsWritten)
    keys, cluster = schema["properties"], schema["$defs"]["Cluster"]["properties"]
    del schema["required"]  # `name` comes from the file's
    keys["cluster"] = _or_text(keys["cluster"])
    for pattern, dataset in keys["datasets"]["patternProperties"].items():
        keys["datasets"]["patternProperties"][pattern] = either = _or_text(dataset)
        either["anyOf"].append({"type": "array", "items": _TEXT})
    cluster["nodes"]["anyOf"].append({"type": "array"})
    # YAML's numbers and truth values, as in `[train.py, --epochs, 3]`, are taken for their text.
    scalar = {"type": ["string", "number", "boolean"]}
    train = schema["$defs"]["Train"]["properties"]
    argument = {"anyOf": [scalar, {"type": "array", "items": scalar, "minItems": 1}]}
    train["command"]["anyOf"].append({"type": "array", "items": argument})
    for block in (train["env"], train["params"]):
        block["patternProperties"] = dict.fromkeys(block["patternProperties"], scalar)
    train["requirements"] = {"anyOf": [train["requirements"], _TEXT]}
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "A nodestage job"}


def _or_text(schema: dict[str, Any]) -> dict[str, Any]:
    about = {key: schema[key] for key in ("description",) if key in schema}
    return {"anyOf": [{"$ref": schema["$ref"]}, _TEXT], **about}
