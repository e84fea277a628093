"""Which of a node's processes get SIGTERM in a stop. It does no IO."""

from __future__ import annotations

import signal
from collections.abc import Iterator

from nodestage.node.ranks.census import Process

_TORCH_WORKER = "pt_data_worker"


class RankProcesses:
    """The ranks' processes, without their launcher, which would kill them as they save."""

    def __init__(self, everyone: list[Process]) -> None:
        ranked = [each for each in everyone if each.rank is not None]
        self._by_pid = {each.pid: each for each in ranked or everyone}
        self._handlers = [
            each
            for each in self._by_pid.values()
            if each.catches(signal.SIGTERM) and not self._is_worker(each)
        ]

    @property
    def all_catch_sigterm(self) -> bool:
        return {each.rank for each in self._handlers} == {e.rank for e in self._by_pid.values()}

    def sigterm_targets(self) -> list[int]:
        """Return all but those whose death would end a rank before its handler has saved.

        These are its data loader's workers, and a shell script that started it.
        """
        wrappers = {
            above.pid
            for handler in self._handlers
            for above in self._ancestors(handler)
            if not (above.is_python or above.catches(signal.SIGTERM))
        }
        return [
            each.pid
            for each in self._by_pid.values()
            if each.pid not in wrappers and not self._works_for_a_handler(each)
        ]

    def _ancestors(self, process: Process) -> Iterator[Process]:
        if parent := self._by_pid.get(process.parent):
            yield parent
            yield from self._ancestors(parent)

    def _is_worker(self, process: Process) -> bool:
        """Whether its parent forked or spawned it to help. With no rank's number, it may be one."""
        if not (parent := self._by_pid.get(process.parent)) or not parent.is_python:
            return False
        is_copy = process.command == parent.command or b"multiprocessing" in process.command
        return (is_copy and process.rank is not None) or process.name == _TORCH_WORKER

    def _works_for_a_handler(self, process: Process) -> bool:
        owner = next((each for each in self._ancestors(process) if not self._is_worker(each)), None)
        return self._is_worker(process) and owner in self._handlers
