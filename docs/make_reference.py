"""Rewrite the tables in job-file.md from the models. A test checks that they are current."""

import re
from pathlib import Path

from nodestage.spec import cluster, models

PAGE = Path(__file__).with_name("job-file.md")


def table(name: str) -> str:
    block = getattr(models, name, None) or getattr(cluster, name)
    inherited = getattr(block.__base__, "model_fields", {})
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in block.model_fields.items():
        if key in inherited:
            continue
        default = field.default
        plain = isinstance(default, str | int | float) and "Default" not in field.description
        shown = f"`{str(default).lower()}`" if isinstance(default, bool) else f"`{default}`"
        meaning = " ".join(field.description.split())
        rows.append(f"| `{key}` | {shown if plain else ''} | {meaning} |")
    return "\n".join(rows)


def rewritten() -> str:
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda m: f"{m[1]}{table(m[2])}\n{m[3]}", PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(rewritten())
