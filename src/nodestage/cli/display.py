"""Progress bars on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from collections.abc import Generator

import rich.progress
from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn

from nodestage.cli.text import describe_progress
from nodestage.protocol.codec import Json
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.events import Progress, TrainingProgress
from nodestage.report.observer import Observer
from nodestage.report.result import RunResult
from nodestage.system.deadline import Interval
from nodestage.system.terminal import inert

_PLAIN_EVERY_S = 10.0
_PACE_OVER_S = 30.0


class Pace:
    """Measures the recent rate of one piece of work."""

    def __init__(self) -> None:
        self._marks: collections.deque[tuple[float, float]] = collections.deque()

    def after(self, done: float, now: float) -> float | None:
        """Note how much is done, and return the rate per second if there is one yet."""
        marks = self._marks
        if marks and (done < marks[-1][1] or not marks[-1][1]):  # it restarted, or only now began
            marks.clear()
        marks.append((now, done))
        while len(marks) > 2 and now - marks[1][0] > _PACE_OVER_S:
            marks.popleft()
        then, before = marks[0]
        return (done - before) / (now - then) if done > before and now > then else None


class Display(Observer):
    """Shows a run on stderr, and keeps its result for when it fails or is cancelled."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bars = rich.progress.Progress(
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
        self._plain_lines: dict[str, Interval] = collections.defaultdict(
            lambda: Interval(_PLAIN_EVERY_S, at_once=False)
        )
        self._lock = threading.Lock()
        self._result: RunResult | None = None

    def __enter__(self) -> Display:
        return self

    def __exit__(self, *_: object) -> None:
        if self._ids:
            self._bars.stop()

    @contextlib.contextmanager
    def waiting(self, what: str) -> Generator[None]:
        with self._console.status(what):
            yield

    def began(self, result: RunResult) -> None:
        self._result = result

    def result(self, status: AttemptStatus) -> Json:
        if self._result:
            return self._result.to_json(status)
        empty: Json = {"nodes": [], "training": None, "checkpoint": None, "report": None}
        return {"status": status.value, **empty, "metrics": {}, "earlier": None}

    def line(self, text: str, warning: bool = False) -> None:
        text = inert(text).encode(errors="backslashreplace").decode()
        self._console.print(text, style="yellow" if warning else None, soft_wrap=True)

    def progress(self, node: str, event: Progress) -> None:
        label = "training" if isinstance(event, TrainingProgress) else f"{node}: {event.dataset}"
        with self._lock:
            rate = self._paces[label].after(event.done, time.monotonic())
            detail = describe_progress(event, rate)
            if self._console.is_terminal:
                self._draw(label, event, detail)
            elif self._plain_lines[label].due():
                self.line(f"{label}: {detail}")

    def staged(self, node: str, dataset: str) -> None:
        with self._lock:
            if (bar := self._ids.get(f"{node}: {dataset}")) is not None:
                self._bars.update(bar, visible=False)

    def _draw(self, label: str, event: Progress, detail: str) -> None:
        if label not in self._ids:
            self._bars.start()
            self._ids[label] = self._bars.add_task(label, total=None, detail=detail)
        bar, total = self._ids[label], event.total or None
        self._bars.update(bar, completed=event.done, total=total, detail=detail, visible=True)
