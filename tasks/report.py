"""Writing the run's HTML report to `output`."""

from __future__ import annotations

from nodestage.errors import NodeLost
from nodestage.report.page import render
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say


@io_task("report")
def write_report(run: Run) -> None:
    """It never fails, and is not retried: the run's outcome does not hang on its report."""
    story = run.story
    try:
        node = next(iter(run.allocation.reachable), None)
        if node is None:
            raise NodeLost("no node is left to write it.")
        story.stored = run.allocation.call(node, "read_history", attempt=story.attempt)
        url = story.stored["report"]  # a finished job keeps the one that it has
        if not url or any(leg.trained for leg in story.legs):
            url = run.allocation.call(
                node, "write_report", attempt=story.attempt, html=render(story)
            )
        run.report.page = story.report_url = url
        say(f"report: {url}")
    except Exception as error:
        say(f"no report was written: {story.scrub(str(error) or repr(error))}", warning=True)
