"""Finding and ending processes through /proc."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from nodestage.system.deadline import Deadline

# Every process of a run carries `RUN-INDEX` for its node, so that strays can be found after a kill.
RUN_VARIABLE = "NODESTAGE_RUN"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_WAIT_S = 10.0  # a process that outlasts SIGKILL for this long is stuck in the kernel
_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # a flow may run on a Mac


def search_path() -> str:
    """A PATH that starts with this Python's folder, so torchrun is found with no activation."""
    return os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


def die_with_parent() -> None:
    """Have this process killed when its parent ends. It is meant for `preexec_fn`.

    The parent is in fact the thread that starts the process.
    """
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of orphaned descendants, so that a daemon can still be found and ended."""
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
    """End the processes that `find` returns: by SIGTERM for `grace_s`, and then by SIGKILL."""
    if grace_s:
        send_signal(find(), signal.SIGTERM)
        Deadline(grace_s).wait_for(lambda: not find())
    for _ in Deadline(_KILL_WAIT_S).polls():
        if not (pids := find()):
            return
        send_signal(pids, signal.SIGKILL)
