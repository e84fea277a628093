"""Writing the run's HTML report to `output`."""

from __future__ import annotations

from nodestage.report.page import store_report
from nodestage.tasks.gang import Gang, GangNode
from nodestage.tasks.log import say
from nodestage.tasks.policy import io_task


@io_task("report")
def write_report(gang: Gang, nodes: list[GangNode]) -> None:
    """Have one of the nodes store the page. It never fails: a run's outcome does not hang on it.

    `nodes` puts it after their tasks in the graph.
    """
    record = gang.run
    try:
        say(f"report: {store_report(record, gang.allocation)}")
    except Exception as error:
        say(f"no report was written: {record.scrub(str(error) or repr(error))}", warning=True)
