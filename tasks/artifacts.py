"""A run's progress bars, tables and curves in Prefect's UI.

They are sent from a thread of their own, so a slow or failing server holds up nothing.
"""

from __future__ import annotations

import base64
import contextlib
import contextvars
import json
import re
import threading
from collections.abc import Callable
from typing import Any
from uuid import UUID

from prefect import get_client
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate

from nodestage.report import charts, curves, figures, summary
from nodestage.report.record import RunRecord

_EVERY_S = 2.0


Sent = dict[str, tuple[UUID, str, Any]]  # by topic: the artifact's id, description and data


def _key(name: str, topic: str) -> str:
    """Make the key by which the UI lists an artifact with other runs' ones."""
    return re.sub(r"[^a-z0-9]+", "-", f"{name[:80]}-{topic}".lower()).strip("-")


def publish_refusal(name: str, error: str) -> None:
    text = summary.failure(error.encode(errors="backslashreplace").decode())
    with contextlib.suppress(Exception):
        create_markdown_artifact(text, _key(name, "failure"), "Why the job was refused")


class Publisher:
    def __init__(
        self,
        record: RunRecord,
        flow_run_id: UUID,
        warn: Callable[[str], None],
        run_name: str | None = None,
        sent: Sent | None = None,
    ) -> None:
        self.sent = sent or {}
        self._record = record
        self._flow_run_id = flow_run_id
        self._warn = warn
        self._run_name = run_name and record.scrub(run_name)
        self._error: str | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._work,), daemon=True, name="artifacts"
        )
        self._thread.start()

    def finish(self, error: str | None) -> None:
        self._error = error
        self._ended.set()
        self._thread.join(self._record.job.cluster.timing.artifacts_s)

    def _work(self) -> None:
        with contextlib.suppress(Exception), get_client(sync_client=True) as self._client:
            if name := self._run_name:
                self._attempt(lambda: self._client.update_flow_run(self._flow_run_id, name=name))
            while not self._ended.wait(_EVERY_S):
                with contextlib.suppress(Exception):  # the next round makes up for it
                    self._progress()
                    self._staging()
                    self._curves()
            for each in (self._failure, self._results, self._curves, self._staging, self._timeline):
                self._attempt(each)
            if any(topic.endswith(" progress") for topic in self.sent):
                self._attempt(self._progress)

    def _attempt(self, publish: Callable[[], Any]) -> None:
        try:
            publish()
        except Exception as error:
            self._warn(f"an artifact is missing: {self._record.scrub(repr(error))}")

    def _put(self, kind: str, topic: str, description: str, data: Any) -> None:
        """Create or update an artifact."""
        if topic not in self.sent:
            key = _key(self._record.scrub(self._record.job.name), topic)
            fields = {"type": kind, "key": key, "description": description, "data": data}
            id_ = self._client.create_artifact(
                ArtifactCreate(flow_run_id=self._flow_run_id, **fields)
            ).id
        elif (id_ := self.sent[topic][0], description, data) != self.sent[topic]:
            self._client.update_artifact(id_, ArtifactUpdate(data=data, description=description))
        self.sent[topic] = id_, description, data

    def _of_attempt(self, description: str) -> str:
        """Add the attempt's number, since a run that is retried has each artifact again."""
        attempt = self._record.attempt
        return f"{description} (attempt {attempt})" if attempt else description

    def _progress(self) -> None:
        for topic, (share, detail) in figures.progress(self._record).items():
            self._put("progress", f"{topic} progress", detail, round(100.0 * share, 1))

    def _failure(self) -> None:
        if self._error:
            scrub, earlier = self._record.scrub, self._record.allocations[:-1]
            text = summary.failure(scrub(self._error), [scrub(a.error) for a in earlier if a.error])
            self._put("markdown", "failure", self._of_attempt("Why the run failed"), text)

    def _results(self) -> None:
        if self._record.attempt:
            text = summary.results(self._record)
            what = "Nothing ran: the earlier results" if self._record.earlier else "The results"
            self._put("markdown", "results", self._of_attempt(what), text)

    def _curves(self) -> None:
        if svg := curves.chart(self._record):
            self._put_image("curves", "Curves", svg)

    def _timeline(self) -> None:
        if any(allocation.trained for allocation in self._record.allocations):
            self._put_image("timeline", "Each node's phases", charts.timeline(self._record))

    def _put_image(self, topic: str, description: str, svg: str) -> None:
        encoded = base64.b64encode(svg.encode(errors="backslashreplace")).decode()
        url = f"data:image/svg+xml;base64,{encoded}"
        self._put("image", topic, self._of_attempt(description), url)

    def _staging(self) -> None:
        if rows := figures.staging_rows(self._record):
            description = self._of_attempt("What each node staged")
            self._put("table", "staging", description, json.dumps(rows))
