"""Writing the run's HTML report to `output`."""

from __future__ import annotations

from nodestage.errors import NodeLost
from nodestage.protocol import steps
from nodestage.report.page import render
from nodestage.tasks.policy import io_task
from nodestage.tasks.run import Run, say


@io_task("report")
def write_report(run: Run) -> None:
    """It never fails, and is not retried: the run's outcome does not hang on its report."""
    record = run.record
    try:
        node = next(iter(run.allocation.reachable), None)
        if node is None:
            raise NodeLost("no node is left to write it.")
        assert record.attempt
        record.history = run.allocation.ask(node, steps.ReadHistory(record.attempt))
        url = record.history.report  # a finished job keeps the one that it has
        if not url or any(allocation.trained for allocation in record.allocations):
            url = run.allocation.ask(node, steps.WriteReport(record.attempt, render(record)))
        run.result.report_url = record.report_url = url
        say(f"report: {url}")
    except Exception as error:
        say(f"no report was written: {record.scrub(str(error) or repr(error))}", warning=True)
