"""What one node sees of its ranks: their candidate checkpoints, their progress and their stacks."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from dataclasses import replace

from nodestage.node.checkpoints.scanner import CheckpointScanner
from nodestage.node.journal import Journal
from nodestage.node.ranks import stacks
from nodestage.node.ranks.census import census, rank_leaders
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol.checkpoints import Candidate
from nodestage.protocol.codec import decode, digest
from nodestage.protocol.events import TrainingProgress
from nodestage.protocol.job import Launcher, Training
from nodestage.protocol.stack_report import StackRecord
from nodestage.system import processes
from nodestage.system.deadline import Deadline, Interval
from nodestage.system.files import disk_bytes

_SCAN_EVERY_S = 0.25
_CENSUS_EVERY_S = 3.0
_PAUSE_PER_SCAN_CPU = 20  # so that scanning takes at most a twentieth of a core
# A script's own launcher may take this long to pass on that a rank has crashed. torchrun takes
# 30 s whatever the job's time scale, which is why this is not in `Timing`.
_LAUNCHER_DELAY_S = 35.0


class RankMonitor:
    def __init__(
        self, training: Training, workspace: Workspace, ranks: Ranks, journal: Journal
    ) -> None:
        self.scanner = CheckpointScanner(workspace.checkpoints)
        self.candidates: dict[str, Candidate] = {}
        self.progress_marker = ""  # changes whenever a rank prints, saves or writes its progress
        self.frozen = False
        self.largest_save_bytes = 0
        self._measured: set[str] = set()  # the candidates' signatures
        self.scans = 0  # those that can be trusted
        self._appear_whole = training.program.checkpoints_appear_whole
        self._sees_exit_codes = training.launcher is Launcher.TORCHRUN
        self._workspace = workspace
        self._ranks = ranks
        self._journal = journal
        self._progress: TrainingProgress | None = None
        self._interrupted: set[str] = set()  # candidates that were open when SIGTERM was sent
        self._leaders: set[int] = set()
        self._scan_pause = Deadline(0)
        self._census = Interval(_CENSUS_EVERY_S)
        self._possible_crash = Deadline(0)  # no scan is trusted until it expires
        self._asking = threading.Lock()

    @property
    def is_due(self) -> bool:
        return self._scan_pause.expired

    @property
    def is_writing(self) -> bool:
        return bool(self._open_candidates() - self._interrupted)

    def _open_candidates(self) -> set[str]:
        return {name for name, each in self.candidates.items() if each.still_s is None}

    def distrust_open_candidates(self) -> None:
        """Never count what is open now as complete. A signal is about to interrupt its writer."""
        self.scan()
        self._interrupted = self._open_candidates()

    def scan(self) -> None:
        """Look at the ranks and their files, and journal any new progress."""
        began_cpu_s, workspace = time.thread_time(), self._workspace
        # Finding open files in /proc is the costly part.
        watch = not self._appear_whole and any(workspace.checkpoints.glob("*"))
        pids = self._take_census() if self._census.due() or watch else []
        trusted = self._possible_crash.expired
        found = self.scanner.scan(processes.files_being_written(pids) if watch else ())
        for name in self._interrupted & found.keys():
            found[name] = replace(found[name], still_s=None, unchanged_s=math.inf)
        self.candidates = found
        self._measure_saves()
        self.scans += trusted
        written = workspace.read_json("progress")
        if written and (progress := decode(TrainingProgress, written)) != self._progress:
            self._progress = progress
            self._journal.emit(progress)
        saved = sorted(candidate.signature for candidate in found.values())
        reported = workspace.reports.stat().st_mtime_ns  # each file there is renamed into place
        self.progress_marker = digest([self._ranks.printed_bytes, saved, reported])
        pause_s = _PAUSE_PER_SCAN_CPU * (time.thread_time() - began_cpu_s)
        self._scan_pause = Deadline(max(_SCAN_EVERY_S, pause_s))

    def _measure_saves(self) -> None:
        closed = {c.signature: name for name, c in self.candidates.items() if c.still_s is not None}
        for signature in closed.keys() - self._measured:
            size_bytes = disk_bytes(self._workspace.checkpoints / closed[signature])
            self.largest_save_bytes = max(self.largest_save_bytes, size_bytes)
        self._measured = set(closed)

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
            replace(record, frames=[replace(f, source=scrub(f.source)) for f in record.frames])
            for record in records
        ]
        return masked + [StackRecord(rank, exited=True) for rank in exited]
