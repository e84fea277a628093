"""Turning messages into JSON and back. It is the only code that does so.

A message is a dataclass. Its fields may be plain values, enums, lists, tuples, sets, dicts with
text keys, unions and other messages. The members of a union of messages are told apart by their
`Literal` fields. A field named `from_` has the key `from`. A key that is absent takes its field's
default and an unknown key is ignored, so a field with a default can be added to any message.

Nodes have only the standard library, which is why this is not pydantic.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import json
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args, get_origin, overload

from nodestage.errors import NodestageError

T = TypeVar("T")
# For JSON whose shape is not ours to fix, such as a Kubernetes object or a command's output.
Json = dict[str, Any]

_Decoder = Callable[[Any], Any]
_PLAIN = frozenset({str, int, float, bool, type(None)})


class Malformed(ValueError):
    """The JSON does not have the shape of the type that was asked for."""


def encode(value: Any) -> Any:
    """Return the value as what `json.dumps` takes."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(encode, value))
    return value.encoded if isinstance(value, EncodedOnce) else _encode_fields(value)


def _encode_fields(value: Any) -> Json:
    fields = dataclasses.fields(value)
    return {field.name.rstrip("_"): encode(getattr(value, field.name)) for field in fields}


class EncodedOnce:
    """A large message that goes to every node. Neither it nor its encoding may be changed."""

    @functools.cached_property
    def encoded(self) -> Json:
        return _encode_fields(self)


@overload
def decode(kind: type[T], value: Any) -> T: ...
@overload
def decode(kind: object, value: Any) -> Any: ...
def decode(kind: Any, value: Any) -> Any:
    """Make a `kind` from what `json.loads` gave. Raises Malformed if it is not one."""
    try:
        return _decoder(kind)(value)
    except (TypeError, ValueError) as error:
        raise Malformed(f"not a {getattr(kind, '__name__', kind)}: {error}") from None


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    origin, args = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return lambda value: value
    if origin in (types.UnionType, typing.Union):
        return _union_decoder(args)
    if origin is Literal:
        return lambda value: args[args.index(value)]
    if origin is dict:
        item = _decoder(args[1])
        return lambda value: {key: item(each) for key, each in _expect(dict, value).items()}
    if origin is tuple and Ellipsis not in args:
        return lambda value: tuple(
            _decoder(arg)(each) for arg, each in zip(args, _expect(list, value), strict=True)
        )
    if origin in (list, tuple, set, frozenset):
        item = _decoder(args[0])
        return lambda value: origin(map(item, _expect(list, value)))
    if dataclasses.is_dataclass(kind):
        return _message_decoder(kind)
    if kind is None or kind in _PLAIN:
        return functools.partial(_expect, (float, int) if kind is float else kind or type(None))
    assert issubclass(kind, enum.Enum), f"a message cannot hold a {kind}"
    return typing.cast(_Decoder, kind)


def _expect(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"found {type(value).__name__}")  # not the value, which may be a secret
    return value


def _field_types(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _message_decoder(kind: Any) -> _Decoder:
    fields = [(name, name.rstrip("_"), _decoder(of)) for name, of in _field_types(kind).items()]

    def decode_message(value: Any) -> Any:
        _expect(dict, value)
        return kind(**{name: make(value[key]) for name, key, make in fields if key in value})

    return decode_message


def _union_decoder(members: tuple[Any, ...]) -> _Decoder:
    choices = [(_tags(member), _decoder(member)) for member in members]

    def decode_union(value: Any) -> Any:
        if value is None and type(None) in members:
            return None
        errors: list[Exception] = []
        for tags, make in choices:
            if all(isinstance(value, dict) and value.get(key) in among for key, among in tags):
                try:
                    return make(value)
                except (TypeError, ValueError) as error:
                    errors.append(error)
        raise errors[0] if errors else TypeError("found none of the known kinds")

    return decode_union


def _tags(kind: Any) -> list[tuple[str, tuple[Any, ...]]]:
    """The keys that tell a message from the others in a union, with their allowed values."""
    fields = _field_types(kind) if dataclasses.is_dataclass(kind) else {}
    return [(name, get_args(of)) for name, of in fields.items() if get_origin(of) is Literal]


def digest(value: Any, length: int = 16) -> str:
    """A short name that depends only on a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def require_version(found: Any, known: int, what: str) -> None:
    if found != known:
        raise NodestageError(
            f"{what} has format version {found}, and this nodestage reads version {known}. "
            "Upgrade nodestage."
        )
