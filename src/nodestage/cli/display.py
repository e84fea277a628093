"""Progress bars on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Generator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from nodestage.cli.text import describe_progress
from nodestage.protocol.codec import Json
from nodestage.report.observer import Observer
from nodestage.report.result import RunResult

_PLAIN_EVERY_S = 10.0
_PACE_OVER_S = 30.0


class Pace:
    """The recent rate of one piece of work."""

    def __init__(self) -> None:
        self._marks: collections.deque[tuple[float, float]] = collections.deque()

    def after(self, done: float, now: float) -> float | None:
        marks = self._marks
        if marks and (done < marks[-1][1] or not marks[-1][1]):  # it restarted, or only now began
            marks.clear()
        marks.append((now, done))
        while len(marks) > 2 and now - marks[1][0] > _PACE_OVER_S:
            marks.popleft()
        then, before = marks[0]
        return (done - before) / (now - then) if done > before and now > then else None


class Display(Observer):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._ids: dict[str, TaskID] = {}
        self._paces: dict[str, Pace] = collections.defaultdict(Pace)
        self._printed_at: dict[str, float] = {}
        self._lock = threading.Lock()
        self._report: RunResult | None = None

    def __enter__(self) -> Display:
        return self

    def __exit__(self, *_: object) -> None:
        if self._ids:
            self._bars.stop()

    @contextlib.contextmanager
    def waiting(self, what: str) -> Generator[None]:
        with self._console.status(what):
            yield

    def began(self, report: RunResult) -> None:
        self._report = report

    def result(self, status: str) -> Json:
        if self._report:
            return self._report.to_json(status)
        return {"status": status, "nodes": [], "training": None, "checkpoint": None, "report": None}

    def line(self, text: str, warning: bool = False) -> None:
        text = text.encode(errors="backslashreplace").decode()
        self._console.print(text, style="yellow" if warning else None, soft_wrap=True)

    def progress(self, node: str, event: Json) -> None:
        label = "training" if event["phase"] == "train" else f"{node}: {event['dataset']}"
        with self._lock:
            if event["phase"] == "staged":
                if label in self._ids:
                    self._bars.update(self._ids[label], visible=False)
                return
            now = time.monotonic()
            detail = describe_progress(event, self._paces[label].after(event["done"], now))
            if self._console.is_terminal:
                self._draw(label, event, detail)
            elif now - self._printed_at.setdefault(label, now) > _PLAIN_EVERY_S:
                self._printed_at[label] = now
                self.line(f"{label}: {detail}")

    def _draw(self, label: str, event: Json, detail: str) -> None:
        if label not in self._ids:
            self._bars.start()
            self._ids[label] = self._bars.add_task(label, total=None, detail=detail)
        figures = {"completed": event["done"], "total": event["total"] or None}
        self._bars.update(self._ids[label], detail=detail, visible=True, **figures)
