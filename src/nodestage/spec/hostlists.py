"""Host names in Slurm's bracket notation, and MPI host files."""

from __future__ import annotations

import itertools
import re

MOST_NODES = 4096
MOST_RANKS = 16 * MOST_NODES
_MOST_TEXT = 1 << 27
_RANGE = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")


def split_list(text: str) -> list[str]:
    """Split at commas, semicolons and white space, except within brackets."""
    items = re.findall(r"(?:\[[^\[\]]*\]|[^,;\s])+", text)
    return [re.sub(r"\s", "", item) for item in items]


def expand(pattern: str) -> list[str]:
    """List the hosts in a pattern like `r[1-2]n[08,10]`, as `scontrol show hostnames` does."""
    pieces = re.split(r"\[([^\[\]]*)\]", pattern)
    choices, count = [], 1
    for n, piece in enumerate(pieces):
        choices.append(_numbers(piece) if n % 2 else [piece])
        count *= len(choices[-1])
        if count > MOST_NODES or count * len(pattern) > _MOST_TEXT:
            raise ValueError(f"{pattern[:80]} names more than {MOST_NODES} nodes, or too long ones")
    return ["".join(parts) for parts in itertools.product(*choices)]


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = _RANGE.fullmatch(item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not match or not 0 < len(span) <= MOST_NODES - len(numbers):
            raise ValueError(f"[{ranges}] is not a range of nodes; write it like gpu[08-11,20]")
        numbers += [str(number).zfill(len(match[1])) for number in span]
    return numbers


def read_hostfile(text: str) -> str:
    """Turn a host file into a list of nodes like `a:5,b`.

    It takes Open MPI's `a slots=5`, MPICH's `a:5`, `a 5`, or a line per rank.
    A host that stands once with no number is left to `ranks_per_node`.
    """
    slots: dict[str, list[int | None]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        line = " ".join(re.sub("[,;]", " ", line.partition("#")[0]).split())
        words = [word.strip("\"'") for word in re.sub(" ?([:=]) ?", r"\1", line).split()]
        words = list(filter(None, words))
        if not words:
            continue
        host, colon, given = words[0].partition(":")
        counts = [given] if colon else []
        for word in words[1:]:
            key, _, value = word.lower().rpartition("=")
            if key not in ("max_slots", "max-slots"):
                counts.append(value if key in ("", "slots", "cpu") else word)
        if len(counts) > 1 or not all(re.fullmatch(r"0*[1-9]\d{0,3}", c) for c in counts):
            raise ValueError(f"line {number} is not a host; write it like `gpu01 slots=4`")
        slots.setdefault(host, []).append(int(counts[0]) if counts else None)
    return ",".join(
        host if found == [None] else f"{host}:{sum(count or 1 for count in found)}"
        for host, found in slots.items()
    )
