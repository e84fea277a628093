"""What one node sees of its ranks: their files, their progress and their stacks."""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import replace

from nodestage.node.checkpoints.folder import CheckpointFolder
from nodestage.node.journal import Journal
from nodestage.node.ranks import stacks
from nodestage.node.ranks.census import census, rank_leaders
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol.codec import decode
from nodestage.protocol.events import TrainingProgress
from nodestage.protocol.job import Launcher, Training
from nodestage.protocol.stack_report import StackRecord
from nodestage.system import processes
from nodestage.system.deadline import Deadline, Interval

_SCAN_EVERY_S = 0.25
_CENSUS_EVERY_S = 3.0
_PAUSE_PER_SCAN_CPU = 20  # so that scanning takes a twentieth of a core
_LONGEST_PAUSE_S = 2.0  # after the one costly scan that finds a great many new files
# A script's own launcher may take this long to pass on that a rank has crashed. torchrun takes
# 30 s whatever the job's time scale, which is why this is not in `Timing`.
_LAUNCHER_DELAY_S = 35.0


class RankMonitor:
    def __init__(
        self,
        training: Training,
        workspace: Workspace,
        folder: CheckpointFolder,
        ranks: Ranks,
        journal: Journal,
    ) -> None:
        self.frozen = False
        self._folder = folder
        self._reported_ns = 0
        self._appear_whole = training.program.checkpoints_appear_whole
        self._sees_exit_codes = training.launcher is Launcher.TORCHRUN
        self._workspace = workspace
        self._ranks = ranks
        self._journal = journal
        self._progress: TrainingProgress | None = None
        self._leaders: set[int] = set()
        self._scan_pause = Deadline(0)
        self._census = Interval(_CENSUS_EVERY_S)
        self._possible_crash = Deadline(0)  # no scan is trusted until it expires
        self._asking = threading.Lock()

    @property
    def is_due(self) -> bool:
        return self._scan_pause.expired

    @property
    def progress_marker(self) -> str:
        """A value that changes whenever a rank prints, saves or reports progress."""
        return f"{self._ranks.printed_bytes} {self._folder.changes} {self._reported_ns}"

    def scan(self) -> None:
        """Look at the ranks and their files, and journal any new progress."""
        began_cpu_s, workspace = time.thread_time(), self._workspace
        # Finding open files in /proc is the costly part.
        watch = not (self._appear_whole or self._folder.is_empty)
        pids = self._take_census() if self._census.due() or watch else []
        open_files = processes.files_being_written(pids) if watch else ()
        self._folder.scan(open_files, trusted=self._possible_crash.expired)
        written = workspace.read_json("progress")
        if written and (progress := decode(TrainingProgress, written)) != self._progress:
            self._progress = progress
            self._journal.emit(progress)
        self._reported_ns = workspace.reports.stat().st_mtime_ns  # each file is renamed into place
        pause_s = min(_PAUSE_PER_SCAN_CPU * (time.thread_time() - began_cpu_s), _LONGEST_PAUSE_S)
        self._scan_pause = Deadline(max(_SCAN_EVERY_S, pause_s))

    def _take_census(self) -> list[int]:
        everyone = census()
        self.frozen = any(each.frozen for each in everyone)
        if not self._sees_exit_codes:
            before, self._leaders = self._leaders, rank_leaders(everyone)
            if before - self._leaders:
                self._possible_crash = Deadline(_LAUNCHER_DELAY_S)
        return [each.pid for each in everyone]

    def stacks(self, node: str, *, ending: bool) -> list[StackRecord]:
        """Return where each rank is. With `ending`, also keep all threads' stacks with the logs."""
        exited = self._ranks.exited() if self._sees_exit_codes else []
        with self._asking:
            records, dump = stacks.collect(self._workspace, self._ranks.log_of, ending=ending)
        scrub = self._journal.scrubber.text
        if ending:
            with contextlib.suppress(OSError):
                (self._workspace.logs / f"stacks-{node}.txt").write_text(scrub(dump), "utf-8")
        masked = [
            replace(
                record, frames=[replace(f, source=scrub(f.source)[:200]) for f in record.frames]
            )
            for record in records
        ]
        return masked + [StackRecord(rank, exited=True) for rank in exited]
