"""Writing the run's HTML report to `output`."""

from __future__ import annotations

from nodestage.errors import NodeLost
from nodestage.protocol import steps
from nodestage.report.page import render
from nodestage.tasks.gang import Gang, GangNode
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_task


@io_task("report")
def write_report(gang: Gang, nodes: list[GangNode]) -> None:
    """Have one of the nodes store the page. It never fails: a run's outcome does not hang on it."""
    record = gang.run
    try:
        if not nodes:
            raise NodeLost("no node is left to write it.")
        assert record.attempt
        record.history = gang.allocation.ask(nodes[0].name, steps.ReadHistory(record.attempt))
        url = record.history.report  # a finished job keeps the one that it has
        if not url or any(allocation.trained for allocation in record.allocations):
            url = gang.allocation.ask(
                nodes[0].name, steps.WriteReport(record.attempt, render(record))
            )
        gang.result.report_url = record.report_url = url
        say(f"report: {url}")
    except Exception as error:
        say(f"no report was written: {record.scrub(str(error) or repr(error))}", warning=True)
