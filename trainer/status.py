"""Writes the files through which the trainer tells the agent its progress, metrics and summary."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import threading
import time
from collections.abc import Generator, Sequence
from pathlib import Path

from nodestage.protocol.codec import encode
from nodestage.protocol.events import TrainingProgress
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline, Interval
from nodestage.system.files import write_json
from nodestage.trainer.metrics import Epoch, Summary
from nodestage.trainer.tensorboard import EventFile

_PROGRESS_EVERY_S = 0.5
_SCALARS_EVERY_S = 10.0
_TENSORBOARD_TAGS = {
    "loss": "train/loss",
    "lr": "train/lr",
    **{f"val_{name}": f"val/{name}" for name in ("loss", "top1", "top5")},
    **{name: f"speed/{name}" for name in ("images_per_s", "step_ms", "data_wait")},
}


class StatusWriter:
    """Writes the status files on rank 0. Other ranks only touch a file, to show progress."""

    def __init__(self, folder: str, logs: str, rank: int, timing: Timing) -> None:
        self._folder, self._is_first, self._timing = Path(folder), rank == 0, timing
        self._tensorboard = EventFile(Path(logs)) if self._is_first and logs else None
        self._epochs_charted = 0
        self._progress = TrainingProgress(activity="")
        self._next_write, self._next_rate = Deadline(_PROGRESS_EVERY_S), Deadline(_PROGRESS_EVERY_S)
        self._scalars = Interval(_SCALARS_EVERY_S)
        self._images = 0  # since `_next_rate` was restarted

    def say(self, text: str) -> None:
        """Print a line for the run's log, once for all ranks."""
        if self._is_first:
            print(text, flush=True)

    def advanced(self, activity: str) -> None:
        """Show that this activity has advanced. It is cheap enough to call for every file."""
        if activity != self._progress.activity or self._next_write.expired:
            self._write_progress(activity)

    @contextlib.contextmanager
    def advancing(self, activity: str) -> Generator[None]:
        """Show progress on behalf of work that cannot, for at most `Timing.silent_work_s`."""
        done = threading.Event()

        def keep_writing() -> None:
            for _ in Deadline(self._timing.silent_work_s).polls(_PROGRESS_EVERY_S, done):
                self.advanced(activity)

        self._write_progress(activity)
        thread = threading.Thread(target=keep_writing, daemon=True, name="status")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def begin_epoch(self, *, done: int, total: int, epoch: int) -> None:
        self._progress = dataclasses.replace(self._progress, done=done, total=total, epoch=epoch)
        self._restart_rate()

    def count_images(self, images: int) -> bool:
        """Count a step's images, and return whether it is time to call `progress`."""
        self._images += images
        return self._is_first and self._next_rate.expired

    def progress(self, *, done: int, epoch: int, loss: float, lr: float) -> None:
        self._progress = dataclasses.replace(
            self._progress,
            done=done,
            epoch=epoch,
            loss=loss if math.isfinite(loss) else None,
            images_per_s=self._images / self._next_rate.elapsed_s,
        )
        self._restart_rate()
        if self._tensorboard and self._scalars.due():
            self._tensorboard.scalars(done, {"step/loss": loss, "step/lr": lr})

    def metrics(self, history: Sequence[Epoch]) -> None:
        """Rewrite `metrics.jsonl`, and chart the epochs that are new."""
        if not (self._is_first and history):
            return
        aside = self._folder / ".metrics.tmp"
        aside.write_text("".join(json.dumps(encode(epoch)) + "\n" for epoch in history))
        aside.replace(self._folder / "metrics.jsonl")
        if self._tensorboard:
            for epoch in history[self._epochs_charted :]:
                values = {tag: getattr(epoch, key, None) for key, tag in _TENSORBOARD_TAGS.items()}
                self._tensorboard.scalars(epoch.step, values)
        self._epochs_charted = len(history)

    def summary(self, summary: Summary) -> None:
        if self._is_first:
            write_json(self._folder / "summary.json", encode(summary))

    def _restart_rate(self) -> None:
        self._next_rate.restart()
        self._images = 0
        self._write_progress("training")

    def _write_progress(self, activity: str) -> None:
        self._progress = dataclasses.replace(self._progress, activity=activity, at=time.time())
        self._next_write.restart()
        if self._is_first:
            record = encode(self._progress)
            del record["kind"], record["phase"]  # they matter only in the agent's journal
            write_json(self._folder / "progress.json", record)
        else:
            (self._folder / "advanced").touch()
