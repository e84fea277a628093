"""Asking a node's training processes for their Python stacks, with no change to the script."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import resource
import signal
import time
from collections.abc import Callable
from pathlib import Path

from nodestage.node.ranks.census import Process, census
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol.stack_report import Frame, StackRecord
from nodestage.system import processes
from nodestage.system.deadline import Deadline

_MOST_ASKED = 64
# A signal handler writes at once or never, so these two do not follow the job's time scale.
_ANSWER_S = 1.0
# Waking or ending a process lets its peers move on, so every node first has this long to look.
_HEAD_START_S = 1.5
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_THREAD = re.compile(r"(?:Current thread|Thread) 0x\w+")
_ABORTED = "Fatal Python error: Aborted"


def prepare(workspace: Workspace, env: dict[str, str]) -> dict[str, str]:
    """Install the hook, and return the variables that make every Python of the ranks load it."""
    workspace.stacks.parent.mkdir(exist_ok=True)
    workspace.stacks.touch()
    hook = Path(__file__).with_name("stack_hook.py")
    workspace.stacks.with_name("sitecustomize.py").write_bytes(hook.read_bytes())
    path = os.pathsep.join(filter(None, (str(workspace.stacks.parent), env.get("PYTHONPATH"))))
    return {"PYTHONPATH": path, "PYTHONFAULTHANDLER": env.get("PYTHONFAULTHANDLER", "1")}


def collect(
    workspace: Workspace, log_of: Callable[[int], Path | None], *, ending: bool
) -> tuple[list[StackRecord], str]:
    """Return a record for each rank, or else for each process, and all threads' stacks as text.

    With `ending`, frozen processes are woken to answer, and a Python that lacks our hook (as
    after `export PYTHONPATH=.`) is aborted, which makes it print its stack to its `log_of`.
    """
    head_start, found = Deadline(_HEAD_START_S), _worth_asking(census())
    hooked = [each for each in found if _holds(each.pid, workspace.stacks)]
    hookless = [each for each in found if each not in hooked and _can_abort(each) and ending]
    processes.send_signal([each.pid for each in hookless], signal.SIGSTOP)
    dumps = {each.pid: _ask(each.pid, workspace.stacks) for each in hooked if not each.frozen}
    frozen = [each for each in hooked if each.frozen and ending]
    if frozen or hookless:
        time.sleep(head_start.remaining_s)
    for each in frozen:
        dumps[each.pid] = _ask(each.pid, workspace.stacks, wake=True)
        processes.send_signal([each.pid], signal.SIGSTOP)
    dumps |= {each.pid: _abort(each.pid, log_of(each.pid)) for each in hookless}
    records = [
        StackRecord(
            rank=each.rank,
            frames=read_frames(dumps.get(each.pid, ""), workspace),
            pid=each.pid,
            program=each.program,
            frozen=each.frozen,
            in_kernel=each.in_kernel,
        )
        for each in found
    ]
    texts = (f"rank {each.rank}, pid {each.pid}:\n{dumps.get(each.pid, '')}\n" for each in found)
    return records, "".join(texts)


def _worth_asking(everyone: list[Process]) -> list[Process]:
    """Return each rank's first Python, and not its wrapper script or its loader's workers."""
    chosen: dict[int, Process] = {}
    for each in sorted(everyone, key=lambda each: not each.is_python):
        if each.rank is not None:
            chosen.setdefault(each.rank, each)
    found = list(chosen.values()) or [e for e in everyone if e.is_python] or everyone
    return [*found, *(each for each in everyone if each.frozen and each not in found)][:_MOST_ASKED]


def _holds(pid: int, stacks: Path) -> bool:
    """Return whether the file is still open there. If not, the hook would write to another."""
    return str(stacks) in processes.files_being_written([pid])


def _can_abort(process: Process) -> bool:
    return process.is_python and process.catches(signal.SIGABRT)


def _ask(pid: int, stacks: Path, wake: bool = False) -> str:
    return _answer(stacks, pid, [signal.SIGURG, *([signal.SIGCONT] if wake else [])])


def _abort(pid: int, log: Path | None) -> str:
    with contextlib.suppress(OSError):
        resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
    said = _answer(log or Path(os.devnull), pid, [signal.SIGABRT, signal.SIGCONT])
    return said.partition(_ABORTED)[2].partition("Extension modules")[0].strip()


def _answer(path: Path, pid: int, signals: list[signal.Signals]) -> str:
    """Send the signals, and return what is then added to the file. Ask one process at a time."""
    text = b""
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(0, os.SEEK_END)
        for number in signals:
            processes.send_signal([pid], number)
        limit = Deadline(_ANSWER_S)
        while not limit.expired:
            time.sleep(0.05)
            text += (more := file.read())
            if b"File " in text and not more:
                break
    return text.decode(errors="replace")


def read_frames(dump: str, workspace: Workspace) -> list[Frame]:
    """Return the main thread's frames, which faulthandler prints last, with the innermost first."""
    frames = []
    for path, line, function in _FRAME.findall(_THREAD.split(dump)[-1]):
        # It escapes all that is not ASCII.
        path = re.sub(r"\\(x\w\w|u\w{4}|U\w{8})", lambda found: chr(int(found[1][1:], 16)), path)
        source = linecache.getline(str(workspace.code / path), int(line)).strip()
        shown = path.removeprefix(f"{workspace.code}/").rpartition("-packages/")[2]
        frames.append(Frame(shown, int(line), function, source))
    return frames
