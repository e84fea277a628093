"""What one node sees of its ranks: their checkpoints, their signs of progress and their stacks."""

from __future__ import annotations

import contextlib
import threading
import time

from nodestage.node.checkpoints.scanner import OPEN, CheckpointScanner
from nodestage.node.journal import Journal
from nodestage.node.ranks import stacks
from nodestage.node.ranks.census import census, rank_leaders
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol.codec import Json, decode, digest
from nodestage.protocol.events import TrainingProgress
from nodestage.protocol.job import Training
from nodestage.system import processes

_SCAN_EVERY_S = 0.25
_CENSUS_EVERY_S = 3.0
# A launcher may take this long to pass on that one of its ranks has crashed; torchrun takes 30 s.
_DOUBT_S = 35.0


class RankMonitor:
    def __init__(
        self, training: Training, files: Workspace, ranks: Ranks, journal: Journal
    ) -> None:
        self.watcher = CheckpointScanner(files.checkpoints)
        self.entries: Json = {}
        self._progress: Json | None = None
        self.signs = ""  # changes whenever a rank prints, saves or reports
        self.frozen = False
        self.scans = 0  # those that can be trusted
        self._training = training
        self._files = files
        self._ranks = ranks
        self._journal = journal
        self._cut: set[str] = set()
        self._leaders: set[int] = set()
        self._next_scan = self._next_census = self._doubt_until = 0.0
        self._asking = threading.Lock()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_scan

    @property
    def is_writing(self) -> bool:
        return bool(self._open_entries() - self._cut)

    def _open_entries(self) -> set[str]:
        return {name for name, entry in self.entries.items() if entry["still_s"] == OPEN}

    def distrust_open_entries(self) -> None:
        """Before a signal: whatever it interrupts is never complete, however the ranks exit."""
        self.scan()
        self._cut = self._open_entries()

    def scan(self) -> None:
        began, began_cpu_s = time.monotonic(), time.thread_time()
        # Looking through /proc is the costly part, and the built-in trainer renames instead.
        watch = self._training.recipe is None and any(self._files.checkpoints.glob("*"))
        pids = self._take_census() if watch or began >= self._next_census else []
        entries = self.watcher.scan(processes.files_being_written(pids) if watch else ())
        for name in self._cut & entries.keys():
            entries[name] |= {"still_s": OPEN, "unchanged_s": float("inf")}
        self.entries = entries
        self.scans += began >= self._doubt_until
        if (progress := self._files.report("progress")) and progress != self._progress:
            self._progress = progress
            self._journal.emit(decode(TrainingProgress, progress))
        saved = sorted(entry["signature"] for entry in entries.values())
        reported = self._files.reports.stat().st_mtime_ns  # each report is renamed into place
        self.signs = digest([self._ranks.printed_bytes, saved, reported])
        cost_s = 20 * (time.thread_time() - began_cpu_s)
        self._next_scan = time.monotonic() + max(_SCAN_EVERY_S, cost_s)

    def _take_census(self) -> list[int]:
        everyone = census()
        self.frozen = any(each.frozen for each in everyone)
        self._next_census = time.monotonic() + _CENSUS_EVERY_S
        if self._training.launcher != "torchrun":  # or we would see the exit code ourselves
            before, self._leaders = self._leaders, rank_leaders(everyone)
            if before - self._leaders:
                self._doubt_until = time.monotonic() + _DOUBT_S
        return [each.pid for each in everyone]

    def stacks(self, node: str, *, ending: bool) -> list[Json]:
        """With `ending`, all threads' stacks are also kept with the logs."""
        exited = self._ranks.exited() if self._training.launcher == "torchrun" else []
        with self._asking:
            found = stacks.collect(self._files, self._ranks.log_of, ending=ending)
        scrub = self._journal.scrubber.text
        dumps = [f"rank {r['rank']}, pid {r['pid']}:\n{r.pop('threads')}\n" for r in found]
        if ending:
            with contextlib.suppress(OSError):
                (self._files.logs / f"stacks-{node}.txt").write_text(scrub("".join(dumps)), "utf-8")
        for frame in (frame for record in found for frame in record["frames"]):
            frame["source"] = scrub(frame["source"])
        return found + [{"rank": rank, "exited": True, "frames": []} for rank in exited]
