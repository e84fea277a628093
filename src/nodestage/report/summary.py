"""A run in Markdown, for Prefect's UI. Users' text goes in code blocks, so it is never markup."""

from __future__ import annotations

import re

from nodestage.report import figures
from nodestage.report.advice import advise
from nodestage.report.record import RunRecord

_MOST_CHECKPOINTS = 20


def code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def failure(record: RunRecord, error: str) -> str:
    earlier = [allocation.error for allocation in record.allocations[:-1] if allocation.error]
    parts = ["## Why the run failed", code_block(record.scrub(error))]
    if earlier:
        parts += ["## Earlier attempts", *(code_block(record.scrub(each)) for each in earlier)]
    return "\n\n".join(parts)


def results(record: RunRecord) -> str:
    found = figures.headlines(record)
    rows = [list(found), ["---"] * len(found), list(found.values())]
    parts = ["\n".join(f"| {' | '.join(row)} |" for row in rows)]
    if record.report_url:
        parts += ["## The report", code_block(record.scrub(record.report_url))]
    if checkpoints := figures.checkpoint_rows(record)[:_MOST_CHECKPOINTS]:
        width = max(len(row["Name"]) for row in checkpoints)
        lines = (f"{r['Name']:{width}}  {r['Size']:>9}  {r['Location']}" for r in checkpoints)
        parts += ["## Checkpoints, newest first", code_block(record.scrub("\n".join(lines)))]
    if advice := advise(record):  # the only names in it are nodes' and datasets', which are plain
        parts += ["## To go faster", "\n".join(f"1. {text}" for text in advice)]
    return "\n\n".join(parts)
