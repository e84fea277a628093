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

from nodestage.story import charts, figures, summary
from nodestage.story.record import Story

_EVERY_S = 2.0
_PATIENCE_S = 5.0


class Publisher:
    def __init__(self, story: Story, run_name: str | None) -> None:
        self._story = story
        self._run_name = run_name
        self._bars: dict[str, tuple[UUID, float, str]] = {}
        self._error: str | None = None
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._work,), daemon=True, name="artifacts"
        )
        self._thread.start()

    def finish(self, error: str | None) -> None:
        self._error = error
        self._ended.set()
        self._thread.join(_PATIENCE_S)

    def _work(self) -> None:
        with contextlib.suppress(Exception), get_client(sync_client=True) as self._client:
            if name := self._run_name:
                self._attempt(lambda: self._client.update_flow_run(flow_run.id, name=name))
            while not self._ended.wait(_EVERY_S):
                with contextlib.suppress(Exception):  # the next round makes up for it
                    self._progress()
            for publish in (self._failure, self._results, self._curves, self._staging):
                self._attempt(publish)
            if self._bars:
                self._attempt(self._progress)

    def _attempt(self, publish: Callable[[], Any]) -> None:
        try:
            publish()
        except Exception as error:
            get_run_logger().warning("an artifact is missing: %s", self._story.scrub(repr(error)))

    def _create(self, kind: str, topic: str, description: str, data: Any) -> UUID:
        """Keys let the UI list a job's artifacts over all of its runs."""
        name = self._story.scrub(self._story.job.name).lower()
        key = re.sub(r"[^a-z0-9]+", "-", f"{name[:80]}-{topic.lower()}").strip("-")
        fields = {"type": kind, "key": key, "description": description, "data": data}
        return self._client.create_artifact(ArtifactCreate(flow_run_id=flow_run.id, **fields)).id

    def _progress(self) -> None:
        for topic, (share, detail) in figures.progress(self._story).items():
            percent = round(100.0 * share, 1)
            if topic not in self._bars:
                id_ = self._create("progress", f"{topic} progress", detail, percent)
            elif (id_ := self._bars[topic][0], percent, detail) != self._bars[topic]:
                self._client.update_artifact(id_, ArtifactUpdate(data=percent, description=detail))
            self._bars[topic] = id_, percent, detail

    def _failure(self) -> None:
        if self._error:
            text = summary.failure(self._story, self._error)
            self._create("markdown", "failure", "Why the run failed", text)

    def _results(self) -> None:
        if self._story.attempt:
            text = summary.results(self._story)
            self._create("markdown", "results", "Results, checkpoints and the report", text)

    def _curves(self) -> None:
        if svg := charts.curves(self._story):
            url = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
            self._create("image", "curves", "Metrics by epoch", url)

    def _staging(self) -> None:
        if rows := figures.staging_rows(self._story):
            self._create("table", "staging", "What each node staged", json.dumps(rows))
