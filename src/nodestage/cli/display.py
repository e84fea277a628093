"""Progress bars on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Generator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from nodestage import wire
from nodestage.report import Observer, Report
from nodestage.units import format_size

_PLAIN_EVERY_S = 10.0


class Display(Observer):
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.percentage:>3.0f}%"),
            TextColumn("{task.fields[detail]}", markup=False),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._ids: dict[str, TaskID] = {}
        self._printed_at: dict[str, float] = {}
        self._lock = threading.Lock()
        self._report: Report | None = None

    def __enter__(self) -> Display:
        return self

    def __exit__(self, *_: object) -> None:
        if self._ids:
            self._bars.stop()

    @contextlib.contextmanager
    def waiting(self, what: str) -> Generator[None]:
        with self._console.status(what):
            yield

    def began(self, report: Report) -> None:
        self._report = report

    def result(self, status: str) -> wire.Json:
        nothing: wire.Json = {"status": status, "nodes": [], "training": None, "checkpoint": None}
        return self._report.to_json(status) if self._report else nothing

    def line(self, text: str, warning: bool = False) -> None:
        text = text.encode(errors="backslashreplace").decode()
        self._console.print(text, style="yellow" if warning else None, soft_wrap=True)

    def progress(self, node: str, event: wire.Json) -> None:
        label = "training" if event["phase"] == "train" else f"{node}: {event['dataset']}"
        with self._lock:
            if event["phase"] == "staged":
                if label in self._ids:
                    self._bars.update(self._ids[label], visible=False)
            elif self._console.is_terminal:
                self._draw(label, event)
            elif time.monotonic() - self._printed_at.setdefault(label, time.monotonic()) > (
                _PLAIN_EVERY_S
            ):
                self._printed_at[label] = time.monotonic()
                self.line(f"{label}: {_detail(event, None)}")

    def _draw(self, label: str, event: wire.Json) -> None:
        if label not in self._ids:
            self._bars.start()
            self._ids[label] = self._bars.add_task(label, completed=event["done"], detail="")
        speed = next(task.speed for task in self._bars.tasks if task.id == self._ids[label])
        self._bars.update(
            self._ids[label],
            completed=event["done"],
            total=event["total"] or None,
            detail=_detail(event, speed),
            visible=True,
        )


def _detail(event: wire.Json, speed: float | None) -> str:
    if event["phase"] == "train":
        return (
            f"step {event['done']}/{event['total']}, epoch {event['epoch']}, "
            f"loss {event['loss']:.3f}, {event['images_per_s']:,.0f} images/s"
        )
    total = f" of {format_size(event['total'])}" if event["total"] else ""
    return format_size(event["done"]) + total + (f", {format_size(speed)}/s" if speed else "")
