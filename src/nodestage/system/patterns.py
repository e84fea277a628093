"""The patterns of `include`, `exclude` and `everywhere`."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence


def matcher(patterns: Sequence[str]) -> re.Pattern[str]:
    """Compile patterns. Each matches a path or a folder above it; with no slash, at any depth."""

    def translated(pattern: str) -> str:
        first, *others = pattern.removeprefix("./").strip("/").split("**/")
        forms = [first]
        for segment in others[:4]:  # `**/` is any number of whole folders, or none
            forms = [form + gap + segment for form in forms for gap in ("", "*/")]
        rest = "".join(f"*/{segment}" for segment in others[4:])
        either = (fnmatch.translate(form + rest + end) for form in forms for end in ("", "/*"))
        anywhere = "" if "/" in pattern.rstrip("/") else "(?s:.*/)?"
        return f"{anywhere}(?:{'|'.join(either)})"

    return re.compile("|".join(map(translated, patterns)) or "(?!)")
