"""`train.command`: its placeholders, and its groups of arguments that may be left out."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

# A list within it is a group.
Command = list[str | list[str]]

RESERVED_NAMES = ("checkpoints", "resume", "hosts")
# A dataset may have one of these names, and then the placeholder means the dataset.
COUNT_NAMES = ("cluster.nodes", "cluster.ranks", "node.ranks", "node.index")
CACHE_NAME = "node.cache"

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_LIKE_A_COUNT = re.compile(r"(cluster|node)\.\w+")


def words_of(command: Command) -> list[str]:
    """Return every argument, with those of the groups in their places."""
    return [word for item in command for word in ([item] if isinstance(item, str) else item)]


def names_in(words: Iterable[str]) -> list[str]:
    """Return what stands in braces in these arguments, whether it is a placeholder or not."""
    return [name for word in words for name in _PLACEHOLDER.findall(word)]


def fill_in(command: Command, values: Mapping[str, str]) -> list[str]:
    """Replace known `{names}` in one pass, and leave out each group in which one is empty.

    Other braces, and the values, stay as they are.
    """
    kept: Command = [
        item
        for item in command
        if isinstance(item, str) or "" not in map(values.get, names_in(item))
    ]
    return [
        _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word)
        for word in words_of(kept)
    ]


def misspelt_counts(command: Command, datasets: Collection[str]) -> str:
    """Return a warning of braces that look like a count and are none, or nothing.

    It is no error, because they may belong to the program, as in `python -c`.
    """
    names = set(names_in(words_of(command))) - {*COUNT_NAMES, CACHE_NAME, *datasets}
    if not (misspelt := sorted(filter(_LIKE_A_COUNT.fullmatch, names))):
        return ""
    return (
        f"`train.command` has {in_braces(misspelt)}, which is no placeholder and is passed as "
        f"typed. The counts are {in_braces(COUNT_NAMES)}."
    )


def in_braces(names: Iterable[str]) -> str:
    return ", ".join(f"{{{name}}}" for name in names)
