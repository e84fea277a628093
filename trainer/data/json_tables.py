"""Turns JSON Lines, COCO and the other usual shapes of JSON into the rows of a table."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from nodestage.errors import NodestageError
from nodestage.trainer.data.splits import spelled_role

Record = tuple[int, dict[str, Any]]  # its number from 1, and its fields
Records = Callable[[], Iterator[Record]]


def as_cells(records: Records) -> tuple[list[str], Callable[[], Iterator[tuple[int, list[str]]]]]:
    """The header, and a function that gives each record's number and cells."""
    header = list(dict.fromkeys(key for _, fields in records() for key in fields))
    return header, lambda: ((n, [_text(fields.get(k)) for k in header]) for n, fields in records())


def line_records(lines: Callable[[], Iterator[str]], path: str) -> Records:
    return lambda: (
        (number, _fields(_parse(line, f"{path}, line {number},")))
        for number, line in enumerate(lines(), 1)
        if line.strip()
    )


def document_records(text: str, path: str) -> Records:
    if re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        return line_records(lambda: iter(text.split("\n")), path)  # JSON Lines, named .json
    document = _parse(text, path)
    return lambda: enumerate(_rows(document, path), 1)


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise NodestageError(f"{where} is not valid JSON: {error}. Mend it.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and (key := next((k for k, v in pairs if fields[k] != v), None)):
        raise ValueError(f"it gives {key!r} two values")
    return fields


def _rows(document: Any, path: str) -> Iterator[dict[str, Any]]:
    if isinstance(document, list):
        yield from map(_fields, document)
    elif not isinstance(document, dict):
        return
    elif isinstance(document.get("images"), list) and "annotations" in document:
        yield from _coco(document, path)
    elif any(isinstance(value, list) and len(value) > 1 for value in document.values()):
        # {"train": [ROW, ...]}, {"cat": [FILE, ...]}, or {"labels": [ROW, ...]}
        lists = {key: value for key, value in document.items() if isinstance(value, list)}
        title = "split" if any(map(spelled_role, lists)) else "label"
        for key, items in lists.items():
            for item in items:
                alone = isinstance(item, str) and len(lists) > 1
                yield _fields(item) | ({title: key} if alone or title == "split" else {})
    else:  # {FILE: LABEL}, or {FILE: {FIELD: VALUE}}
        for key, value in document.items():
            yield {"key": key, **(value if isinstance(value, dict) else {"label": value})}


def _coco(document: dict[str, Any], path: str) -> Iterator[dict[str, Any]]:
    """One row for each annotated image. The label is its category's name, or else the id."""
    try:
        categories = {each["id"]: each.get("name") for each in document.get("categories", [])}
        named = len(set(categories.values()) - {None}) == len(categories) > 0
        labels: dict[Any, dict[Any, None]] = {}
        for each in document["annotations"]:
            if (category := each.get("category_id")) is not None:
                label = categories[category] if named else category
                labels.setdefault(each["image_id"], {})[label] = None
        for image in document["images"]:
            if image["id"] in labels or not labels:
                row = {"file_name": image["file_name"], "label": list(labels.get(image["id"], ()))}
                yield row | {key: image[key] for key in ("split",) if key in image}
    except (KeyError, TypeError, AttributeError) as error:
        raise NodestageError(
            f"{path} is not whole as a COCO file ({error!r}). Images need `id` and `file_name`, "
            "and annotations an `image_id` and the `category_id` of one of the categories."
        ) from None


def _fields(item: Any) -> dict[str, Any]:
    if isinstance(item, dict):
        return item
    return {str(n): value for n, value in enumerate(item if isinstance(item, list) else [item], 1)}


def _text(value: Any) -> str:
    if isinstance(value, list) and len(value) < 2:
        return _text(value[0]) if value else ""
    if isinstance(value, dict) and isinstance(value.get("path"), str):  # Hugging Face's image
        return _text(value["path"])
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, default=str)
