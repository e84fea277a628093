"""What the trainer tells the agent, through files: progress, metrics and the summary."""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from collections.abc import Generator
from pathlib import Path

from nodestage.protocol.codec import Json
from nodestage.system.files import write_json
from nodestage.trainer.tensorboard import Events

_PROGRESS_EVERY_S = 0.5
_SCALARS_EVERY_S = 10.0
_LONGEST_SILENT_WORK_S = 3600.0
_TAGS = {
    "loss": "train/loss",
    "lr": "train/lr",
    **{f"val_{name}": f"val/{name}" for name in ("loss", "top1", "top5")},
    **{name: f"speed/{name}" for name in ("images_per_s", "step_ms", "data_wait")},
}


class Reports:
    """Rank 0 speaks for all. The others only show that they advance, which the agents watch."""

    def __init__(self, folder: str, logs: str, rank: int) -> None:
        self._folder = Path(folder)
        self._active = rank == 0
        self._events = Events(Path(logs)) if self._active and logs else None
        self._charted = 0
        self._fields: Json = {"done": 0, "total": 0, "epoch": 0, "loss": None, "images_per_s": 0.0}
        self._activity = ""
        self._shown_at = self._scalars_at = -math.inf
        self._counted_from = time.monotonic()
        self._images = 0

    def say(self, text: str) -> None:
        if self._active:
            print(text, flush=True)

    def advanced(self, activity: str) -> None:
        """Cheap enough to call for every file."""
        if activity != self._activity or time.monotonic() - self._shown_at > _PROGRESS_EVERY_S:
            self._show(activity)

    @contextlib.contextmanager
    def silently(self, activity: str) -> Generator[None]:
        """For work that gives no sign of advancing. It passes for advancing, but not for ever."""
        done, deadline = threading.Event(), time.monotonic() + _LONGEST_SILENT_WORK_S

        def vouch() -> None:
            while not done.wait(_PROGRESS_EVERY_S) and time.monotonic() < deadline:
                self._show(activity)

        self._show(activity)
        thread = threading.Thread(target=vouch, daemon=True, name="reports")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def training_from(self, **fields: int) -> None:
        self._fields |= fields
        self._counted_from, self._images = time.monotonic(), 0
        self._show("training")

    def progress_is_due(self, images: int) -> bool:
        self._images += images
        return self._active and time.monotonic() - self._counted_from > _PROGRESS_EVERY_S

    def progress(self, *, done: int, epoch: int, loss: float, lr: float) -> None:
        now = time.monotonic()
        rate = self._images / (now - self._counted_from)
        self._fields |= {"loss": loss if math.isfinite(loss) else None, "images_per_s": rate}
        self.training_from(done=done, epoch=epoch)
        if self._events and now - self._scalars_at > _SCALARS_EVERY_S:
            self._scalars_at = now
            self._events.scalars(done, {"step/loss": loss, "step/lr": lr})

    def metrics(self, history: list[Json]) -> None:
        if not (self._active and history):
            return
        aside = self._folder / ".metrics.tmp"
        aside.write_text("".join(json.dumps(epoch) + "\n" for epoch in history))
        aside.replace(self._folder / "metrics.jsonl")
        for epoch in history[self._charted :]:
            if self._events:
                self._events.scalars(epoch["step"], {_TAGS[key]: epoch.get(key) for key in _TAGS})
        self._charted = len(history)

    def summary(self, summary: Json) -> None:
        if self._active:
            write_json(self._folder / "summary.json", summary)

    def _show(self, activity: str) -> None:
        self._activity, self._shown_at = activity, time.monotonic()
        if self._active:
            progress = {**self._fields, "activity": activity, "at": time.time()}
            write_json(self._folder / "progress.json", progress)
        else:
            (self._folder / "advanced").touch()
