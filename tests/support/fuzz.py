"""Seeded mutation of a good input. FUZZ_SCALE=100 runs a hundred times as many."""

import os
import random

_BYTES = (b"\0", b"\xff", b"\x80", b"-", b"7", b"9", b" ", b"\n", b"\xff\xff\xff\xff", b"77777777")


def mutations(good, count, pieces=_BYTES, in_place=False):
    """`good` is bytes or text, as `pieces` are. With `in_place`, its length is kept."""
    rng = random.Random(len(good))
    for _ in range(count * int(os.environ.get("FUZZ_SCALE", 1))):
        made = good
        for _ in range(rng.choice((1, 1, 2, 3, 6))):
            at, start = rng.randrange(len(made) + 1), rng.randrange(len(good))
            piece = rng.choice((rng.choice(pieces), good[start : start + rng.choice((1, 4, 30))]))
            cut = len(piece) if in_place else rng.choice((0, len(piece), rng.randrange(12)))
            made = made[:at] + piece + made[at + cut :]
        yield made[: len(good)] if in_place else made
