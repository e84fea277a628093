"""The base class of what one agent asks of another over the network."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, TypeVar, get_args

R = TypeVar("R")


class Request(Generic[R]):
    """A dataclass that is answered with an `R`: `class Echo(Request[str], name="echo")`."""

    name: ClassVar[str]
    reply_type: ClassVar[Any]

    def __init_subclass__(cls, name: str) -> None:
        cls.name = name
        (cls.reply_type,) = get_args(cls.__dict__["__orig_bases__"][0])
