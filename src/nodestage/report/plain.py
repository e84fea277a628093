"""Figures as plain text, for the terminal and for the artifacts' code blocks."""

from __future__ import annotations

import re
from collections.abc import Iterable

_IMPORTANT = ("loss", "acc|top1|f1|score|reward|perplexity|ppl", "top5|^lr$|learning_rate|/lr")
_NO_METRIC = re.compile(r"(.*/)?(epoch|_?step|global_step|_?time(stamp)?|_?runtime|hp_metric)")


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
    return "\n".join(lines)


def by_importance(names: Iterable[str]) -> list[str]:
    """Order the names of metrics with losses first, and leave out those that only count time."""

    def rank(name: str) -> list[bool]:
        return [not re.search(words, name.lower()) for words in _IMPORTANT]

    return sorted((name for name in names if not _NO_METRIC.fullmatch(name)), key=rank)
