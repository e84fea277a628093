"""Telling the flow of the curves and the GPUs while a node's ranks run."""

from __future__ import annotations

import contextlib
import threading

from nodestage.node.checkpoints.folder import CheckpointFolder
from nodestage.node.context import Context
from nodestage.node.metrics.curves import CurveReader
from nodestage.node.metrics.formats import reader_for
from nodestage.node.metrics.gpus import gpu_use
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol.codec import encode
from nodestage.protocol.curves import CURVES_FILE, CURVES_FORMAT, Curves
from nodestage.protocol.job import Device
from nodestage.system.deadline import Deadline
from nodestage.system.files import write_json

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 30.0
_PAUSE_PER_AGE = 0.02  # a long run's curves change little from one second to the next
_READING_PER_PAUSE = 0.05
_LAST_READING_S = 2.0


class MetricsReporter:
    def __init__(self, context: Context, workspace: Workspace, folder: CheckpointFolder) -> None:
        self._context = context
        self._workspace = workspace
        self._folder = folder
        self._reader = CurveReader()
        self._reported = Curves()
        self._reading = threading.Lock()

    def watch(self, until: threading.Event) -> None:
        context, age, pause_s = self._context, Deadline(), _SHORTEST_PAUSE_S
        has_gpus = context.training.device is Device.CUDA
        while not until.wait(pause_s):
            self.report_curves(pause_s * _READING_PER_PAUSE)
            if has_gpus and (use := gpu_use(context.node.ranks, context.job.timing.quick_call_s)):
                context.journal.emit(use)
            pause_s = min(max(age.elapsed_s * _PAUSE_PER_AGE, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)

    def report_curves(self, limit_s: float = _LAST_READING_S) -> None:
        """On the first node, journal the curves if they have changed, and keep them as a log."""
        if self._context.index:
            return
        logs, scrub = self._workspace.logs, self._context.journal.scrubber.text
        with self._reading, contextlib.suppress(OSError):
            own = map(str, logs.glob("*tfevents*"))  # the built-in trainer's
            self._reader.read([*self._folder.logs(reader_for), *own], Deadline(limit_s))
            found = self._reader.curves()
            series = {scrub(name): points for name, points in found.series.items()}
            curves = Curves(series, list(map(scrub, found.diverged)))
            if curves != self._reported:
                self._reported = curves
                self._context.journal.emit(curves)
                aside = self._workspace.root / CURVES_FILE  # the logs are uploaded at any moment
                write_json(aside, {"version": CURVES_FORMAT, **encode(curves)})
                aside.replace(logs / CURVES_FILE)
