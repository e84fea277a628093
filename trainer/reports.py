"""What rank 0 tells the agent, through files: progress, metrics and the summary."""

from __future__ import annotations

import json
import time
from pathlib import Path

from nodestage.files import write_json
from nodestage.wire import Json

_PROGRESS_EVERY_S = 0.5


class Reports:
    """Does nothing on the other ranks."""

    def __init__(self, folder: str, rank: int) -> None:
        self._folder = Path(folder)
        self._active = rank == 0
        self._progress_at = time.monotonic()
        self._images = 0

    def say(self, text: str) -> None:
        if self._active:
            print(text, flush=True)

    def progress_is_due(self, images: int) -> bool:
        self._images += images
        return self._active and time.monotonic() - self._progress_at > _PROGRESS_EVERY_S

    def progress(self, **fields: float) -> None:
        now = time.monotonic()
        rate = self._images / (now - self._progress_at)
        write_json(self._folder / "progress.json", {**fields, "images_per_s": rate})
        self._progress_at, self._images = now, 0

    def metrics(self, history: list[Json]) -> None:
        if self._active and history:
            aside = self._folder / ".metrics.tmp"
            aside.write_text("".join(json.dumps(epoch) + "\n" for epoch in history))
            aside.replace(self._folder / "metrics.jsonl")

    def summary(self, summary: Json) -> None:
        if self._active:
            write_json(self._folder / "summary.json", summary)
