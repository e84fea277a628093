"""A run in Markdown, for Prefect's UI. Users' text goes in code blocks, so it is never markup."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence

from nodestage.report import figures
from nodestage.report.advice import advise
from nodestage.report.page import resolved_job
from nodestage.report.plain import table
from nodestage.report.record import RunRecord

_MOST_ROWS = 50


def code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def failure(error: str, earlier: Sequence[str] = ()) -> str:
    parts = ["## Why the run failed", code_block(error)]
    if earlier := [each for each in dict.fromkeys(earlier) if each != error]:
        parts += ["## Earlier attempts", *map(code_block, earlier)]
    return "\n\n".join(parts)


def results(record: RunRecord) -> str:
    """Give what the report says, for those who cannot reach `output`."""
    found = figures.headlines(record)
    rows = [list(found), ["---"] * len(found), list(found.values())]
    parts = ["\n".join(f"| {' | '.join(row)} |" for row in rows)]
    if record.earlier:
        message = textwrap.fill(record.scrub(record.earlier.message), 90)
        parts[:0] = ["## Nothing ran", code_block(message), "## The earlier result"]
    attempts = figures.attempt_rows(record)
    tables = {
        "Metrics": figures.metric_rows(record),
        "Checkpoints, newest first": figures.checkpoint_rows(record),
        figures.time_title(record): [] if record.earlier else [*figures.time_rows(record).values()],
        "Ranks, in the last epoch": figures.rank_rows(record),
        "Attempts": [row | {"Cause": row["Cause"].partition("\n")[0]} for row in attempts],
    }
    for title, listed in tables.items():
        if listed:
            text = table(list(listed[0]), [list(row.values()) for row in listed[:_MOST_ROWS]])
            parts += [f"## {title}", code_block(record.scrub(text))]
    if sheet := record.history.sheet:
        parts += ["## Data", code_block(record.scrub("\n".join(sheet.found)))]
    if advice := advise(record):  # the only names in it are nodes' and datasets', which are plain
        parts += ["## To go faster", "\n".join(f"1. {text}" for text in advice)]
    if record.report_url:
        parts += ["## The report", code_block(record.scrub(record.report_url))]
    if not record.earlier:
        parts += ["## The job", code_block(record.scrub(resolved_job(record.job)).strip())]
    return "\n\n".join(parts)
