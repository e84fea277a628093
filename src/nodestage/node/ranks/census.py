"""The processes under this agent, and which of them are ranks, whoever launched them."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from nodestage.system import processes

_RANK_VARIABLES = (b"RANK", b"HOROVOD_RANK", b"OMPI_COMM_WORLD_RANK", b"PMI_RANK")


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    program: str
    rank: int | None  # a rank's children have its number too
    frozen: bool  # as by SIGSTOP. One that a debugger holds is not.
    in_kernel: bool  # in a call that no signal ends, as on a dead mount
    caught_signals: int
    name: str = ""  # as it calls itself
    command: bytes = b""

    @property
    def is_python(self) -> bool:
        return self.program.startswith("python")

    def catches(self, signal: int) -> bool:
        return bool(self.caught_signals >> (signal - 1) & 1)


def offspring() -> list[int]:
    return processes.descendants(os.getpid())


def census() -> list[Process]:
    """Return the processes under this agent, parents before their children."""
    found = []
    for pid in offspring():
        with contextlib.suppress(OSError):
            found.append(_look_at(pid))
    return found


def _look_at(pid: int) -> Process:
    folder = Path(f"/proc/{pid}")
    status = dict(re.findall(r"(?m)^(\w+):\s*(\S+)", (folder / "status").read_text("latin-1")))
    name = status.get("Name", "")
    program, env = name, {}
    with contextlib.suppress(PermissionError):  # a setuid program
        program = os.path.basename(os.readlink(folder / "exe"))
        env = dict(
            pair.partition(b"=")[::2] for pair in (folder / "environ").read_bytes().split(b"\0")
        )
    rank = next((int(env[name]) for name in _RANK_VARIABLES if env.get(name, b"").isdigit()), None)
    state, caught = status["State"], int(status.get("SigCgt", "0"), 16)
    parent, command = int(status["PPid"]), (folder / "cmdline").read_bytes()
    return Process(pid, parent, program, rank, state == "T", state == "D", caught, name, command)


def rank_leaders(everyone: list[Process]) -> set[int]:
    """Return the process that a launcher started for each rank."""
    ranked = {each.pid for each in everyone if each.rank is not None}
    return {each.pid for each in everyone if each.pid in ranked and each.parent not in ranked}
