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

from prefect import get_client, get_run_logger
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.runtime import flow_run

from nodestage.report import charts, figures, summary
from nodestage.report.record import RunRecord

_EVERY_S = 2.0


class Publisher:
    def __init__(self, record: RunRecord, run_name: str | None) -> None:
        self._record = record
        self._run_name = run_name
        self._sent: dict[str, tuple[UUID, str, Any]] = {}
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
                self._attempt(lambda: self._client.update_flow_run(flow_run.id, name=name))
            while not self._ended.wait(_EVERY_S):
                with contextlib.suppress(Exception):  # the next round makes up for it
                    self._progress()
                    self._staging()
            for publish in (self._failure, self._results, self._curves, self._staging):
                self._attempt(publish)
            if any(topic.endswith(" progress") for topic in self._sent):
                self._attempt(self._progress)

    def _attempt(self, publish: Callable[[], Any]) -> None:
        try:
            publish()
        except Exception as error:
            get_run_logger().warning("an artifact is missing: %s", self._record.scrub(repr(error)))

    def _put(self, kind: str, topic: str, description: str, data: Any) -> None:
        """Create or update an artifact. Its key lets the UI list it with other runs' ones."""
        if topic not in self._sent:
            name = self._record.scrub(self._record.job.name).lower()
            key = re.sub(r"[^a-z0-9]+", "-", f"{name[:80]}-{topic.lower()}").strip("-")
            fields = {"type": kind, "key": key, "description": description, "data": data}
            id_ = self._client.create_artifact(ArtifactCreate(flow_run_id=flow_run.id, **fields)).id
        elif (id_ := self._sent[topic][0], description, data) != self._sent[topic]:
            self._client.update_artifact(id_, ArtifactUpdate(data=data, description=description))
        self._sent[topic] = id_, description, data

    def _of_attempt(self, description: str) -> str:
        """Add the attempt's number, since a run that is retried has each artifact again."""
        attempt = self._record.attempt
        return f"{description} (attempt {attempt})" if attempt else description

    def _progress(self) -> None:
        for topic, (share, detail) in figures.progress(self._record).items():
            self._put("progress", f"{topic} progress", detail, round(100.0 * share, 1))

    def _failure(self) -> None:
        if self._error:
            text = summary.failure(self._record, self._error)
            self._put("markdown", "failure", self._of_attempt("Why the run failed"), text)

    def _results(self) -> None:
        if self._record.attempt:
            text = summary.results(self._record)
            self._put("markdown", "results", self._of_attempt("Results and checkpoints"), text)

    def _curves(self) -> None:
        if svg := charts.curves(self._record):
            url = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
            self._put("image", "curves", self._of_attempt("Metrics by epoch"), url)

    def _staging(self) -> None:
        if rows := figures.staging_rows(self._record):
            description = self._of_attempt("What each node staged")
            self._put("table", "staging", description, json.dumps(rows))
