"""A run in Markdown, for Prefect's UI. Whatever a user wrote stands in code, and so stays text."""

from __future__ import annotations

import re

from nodestage.report import figures
from nodestage.report.advice import advise
from nodestage.report.record import RunRecord

_MOST_CHECKPOINTS = 20


def code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def failure(story: RunRecord, error: str) -> str:
    earlier = [leg.error for leg in story.legs[:-1] if leg.error]
    parts = ["## Why the run failed", code_block(story.scrub(error))]
    if earlier:
        parts += ["## Earlier attempts", *(code_block(story.scrub(each)) for each in earlier)]
    return "\n\n".join(parts)


def results(story: RunRecord) -> str:
    found = figures.headlines(story)
    rows = [list(found), ["---"] * len(found), list(found.values())]
    parts = ["\n".join(f"| {' | '.join(row)} |" for row in rows)]
    if story.report_url:
        parts += ["## The report", code_block(story.scrub(story.report_url))]
    if checkpoints := figures.checkpoint_rows(story)[:_MOST_CHECKPOINTS]:
        width = max(len(row["Name"]) for row in checkpoints)
        lines = (f"{r['Name']:{width}}  {r['Size']:>9}  {r['Location']}" for r in checkpoints)
        parts += ["## Checkpoints, newest first", code_block(story.scrub("\n".join(lines)))]
    if advice := advise(story):  # the only names in it are nodes' and datasets', which are plain
        parts += ["## To go faster", "\n".join(f"1. {text}" for text in advice)]
    return "\n\n".join(parts)
