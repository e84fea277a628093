"""Finding and ending processes through /proc."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

# Every process of a run carries `RUN-INDEX` for its node, so that strays can be found after a kill.
RUN_VARIABLE = "NODESTAGE_RUN"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # a flow may run on a Mac


def search_path() -> str:
    """Tools installed beside `cluster.python`, such as torchrun, are found without activation."""
    return os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


def die_with_parent() -> None:
    """For `preexec_fn`. The parent is in fact the thread that starts the process."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """So that a descendant that daemonises is still this process's to find and end."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _stat(pid: int) -> list[str] | None:
    """The fields of /proc/PID/stat from the state on, or None unless the process lives."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return fields if fields and fields[0] not in "ZX" else None


def started_at(pid: int) -> int | None:
    """A live process's start time, which tells it from a later one with the same id."""
    fields = _stat(pid)
    return int(fields[19]) if fields else None


def descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in _all_pids():
        if fields := _stat(pid):
            children.setdefault(int(fields[1]), []).append(pid)
    found = list(children.get(root, []))
    for pid in found:
        found.extend(children.get(pid, []))
    return found


def of_runs(runs: Iterable[str]) -> list[int]:
    """This user's processes that were started under one of these run ids."""
    markers = {f"{RUN_VARIABLE}={run}".encode() for run in runs}
    found = []
    for pid in _all_pids():
        with contextlib.suppress(OSError):
            if markers.intersection(Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")):
                found.append(pid)
    return [pid for pid in found if pid != os.getpid()]


def files_being_written(pids: Iterable[int]) -> set[str]:
    """Paths that these processes hold open for writing."""
    paths = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                link = f"/proc/{pid}/fd/{fd}"
                with contextlib.suppress(OSError):
                    # The link's own mode shows how the file was opened.
                    if os.lstat(link).st_mode & 0o200:
                        paths.add(os.readlink(link))
    return paths


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def end_all(find: Callable[[], list[int]], grace_s: float = 0.0) -> None:
    """Ask what `find` returns to end, then kill until it returns nothing, or 10 s pass."""
    deadline = time.monotonic() + grace_s
    if grace_s:
        send_signal(find(), signal.SIGTERM)
    while (pids := find()) and time.monotonic() < deadline + 10:
        if time.monotonic() >= deadline:
            send_signal(pids, signal.SIGKILL)
        time.sleep(0.05)
