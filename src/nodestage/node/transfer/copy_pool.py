"""A few `copier` processes. Threads would spend more on the GIL than on small files."""

from __future__ import annotations

import contextlib
import marshal
import queue
import subprocess
import sys
import threading
from typing import Any

from nodestage.errors import TransientError
from nodestage.node.transfer import copier

# A source this slow for each file is waiting on a network, and wants many readers instead.
_SLOW_FILE_S = 0.001


class CopyPool:
    def __init__(self, count: int) -> None:
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._slow = threading.Event()
        self._copies_done = 0  # a progress marker
        self._processes: list[Any] = []
        for _ in range(count):
            self._idle.put(None)
        if not count:
            self._slow.set()

    def copy(self, source: str, target: str, files: list[Any]) -> list[int]:
        """Run `copier.copy_files` in a process, or in this thread once the source proves slow."""
        patience_s = max(len(files) * _SLOW_FILE_S, 0.25)
        while not self._slow.is_set():
            copies_done = self._copies_done
            try:
                process = self._idle.get(timeout=patience_s)
            except queue.Empty:
                if copies_done == self._copies_done:
                    self._slow.set()
                continue
            process = process or self._start()
            try:
                return self._ask(process, marshal.dumps((source, target, files)))
            finally:
                self._copies_done += 1
                self._idle.put(process)
        return copier.copy_files(source, target, files)

    def _start(self) -> Any:
        command = [sys.executable, "-I", "-S", copier.__file__]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._processes.append(process)
        return process

    @staticmethod
    def _ask(process: Any, request: bytes) -> list[int]:
        process.stdin.write(len(request).to_bytes(8, "big") + request)
        process.stdin.flush()
        if not (size := int.from_bytes(process.stdout.read(8), "big")):
            raise TransientError("A copying process was killed.")
        answer = marshal.loads(process.stdout.read(size))
        if isinstance(answer, tuple):
            raise OSError(*answer)
        return list(answer)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass
