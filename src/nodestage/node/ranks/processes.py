"""A node's training processes: starting them, keeping their output, and ending them all."""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.node.context import Context
from nodestage.node.ranks.census import census, offspring
from nodestage.node.ranks.failures import RankExit, describe_exit
from nodestage.node.ranks.log_feed import LogFeed
from nodestage.node.ranks.log_text import LogText
from nodestage.node.ranks.rank_log import RankLog
from nodestage.node.ranks.sigterm import RankProcesses
from nodestage.node.ranks.workspace import Workspace
from nodestage.output.folder import rank_log_name
from nodestage.protocol.coordination import Failure
from nodestage.protocol.launch import Launch
from nodestage.system import processes
from nodestage.system.cgroups import oom_kills

_TAIL_LINES = 300
_READ_BYTES = 1 << 16
# How long a rank's last output is awaited. A child of its may hold the pipe open for ever.
_PIPE_AFTER_EXIT_S, _PIPE_AFTER_KILL_S = 0.5, 2.0


def _prepare(launch: Launch) -> None:
    """Run in the new process, before its program, so that all its threads are bound."""
    processes.die_with_parent()
    if launch.cpus:
        with contextlib.suppress(OSError):  # the job's CPUs have just changed
            os.sched_setaffinity(0, launch.cpus)


class Rank:
    """One process that this node started, with a thread that logs its output."""

    def __init__(
        self, launch: Launch, context: Context, workspace: Workspace, log: RankLog
    ) -> None:
        self.number = launch.rank
        self.log = log
        self.printed_bytes = 0
        self._context = context
        self._hosts = [node.name for node in context.job.nodes for _ in range(node.ranks)]
        printers = 1 if context.training.launcher.starts_from_head else len(self._hosts)
        self._feed = LogFeed(context.journal, launch.rank, printers)
        self._is_mpirun = launch.argv[0] == "mpirun"
        self._tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self._ended_at: float | None = None
        self._oom_kills_before = oom_kills()
        try:
            self._process = subprocess.Popen(
                launch.argv,
                cwd=workspace.code,
                env=launch.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: _prepare(launch),
            )
        except OSError as error:
            raise NodestageError(
                f"cannot start {launch.argv[0]!r}: {error.strerror}. Check `train.command`, "
                "and that the program is on the node or in `train.code`."
            ) from error
        self.pid = self._process.pid
        self.reader = threading.Thread(target=self._read, daemon=True, name="log")
        self.reader.start()

    def poll(self) -> int | None:
        code = self._process.poll()
        if code is not None and self._ended_at is None:
            self._ended_at = time.time()
            self.log.expect_last_lines()
            self.reader.join(_PIPE_AFTER_EXIT_S)
        return code

    def failure(self) -> Failure | None:
        if not (code := self.poll()):
            return None
        assert self._ended_at is not None
        exit_ = RankExit(
            rank=None if self._is_mpirun else self.number,
            code=code,
            lines=list(self._tail.copy()),
            at=self._ended_at,
            out_of_memory=oom_kills() > self._oom_kills_before,
        )
        fatal_code = self._context.training.program.fatal_exit_code
        return describe_exit(exit_, self._hosts, self._context.node.scratch, fatal_code)

    def _read(self) -> None:
        assert self._process.stdout is not None
        text, data = LogText(self._context.journal.scrubber), None
        with self._process.stdout as pipe, contextlib.closing(self.log):
            while data != b"":
                data = os.read(pipe.fileno(), _READ_BYTES)
                self.printed_bytes += len(data)
                printed = text.take(data)
                self._tail.extend(line[:2000] for line in printed.lines if line)
                self.log.write(printed.text.encode())
                self._feed.add(printed.lines)
        self._feed.close()


class Ranks:
    """All of a node's training processes. Start them from threads that outlive them."""

    def __init__(
        self,
        context: Context,
        workspace: Workspace,
        disk_is_short: Callable[[], bool] = lambda: False,
    ) -> None:
        self.logs: list[RankLog] = []
        self._disk_is_short = disk_is_short
        self._context = context
        self._workspace = workspace
        self._ranks: list[Rank] = []
        self._shells: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._ended = False
        processes.adopt_orphans()

    def start(self, launch: Launch) -> None:
        path = self._workspace.logs / rank_log_name(launch.rank)
        job = self._context.job
        ranks = sum(node.ranks for node in job.nodes)
        self.logs.append(log := RankLog(path, self._disk_is_short, job.timing.quick_call_s, ranks))
        self._ranks.append(Rank(launch, self._context, self._workspace, log))

    @property
    def printed_bytes(self) -> int:
        return sum(rank.printed_bytes for rank in self._ranks)

    def exited(self) -> list[int]:
        return [rank.number for rank in self._ranks if rank.poll() is not None]

    def log_of(self, pid: int) -> Path | None:
        """Return where a process's output is kept, if that is on this node."""
        found = (r.log.path for r in self._ranks if pid in (r.pid, *processes.descendants(r.pid)))
        return next(found, None)

    def catch_sigterm(self) -> bool:
        return RankProcesses(census()).all_catch_sigterm

    def send_sigterm(self) -> None:
        processes.send_signal(RankProcesses(census()).sigterm_targets(), signal.SIGTERM)

    def start_shell(self, command: str, env: dict[str, str]) -> subprocess.Popen[bytes]:
        """Start a shell command for a launcher on another node. The caller waits for it."""
        with self._lock:
            if self._ended:
                raise ProcessLookupError("the attempt has ended")
            shell = subprocess.Popen(
                [shutil.which("bash") or "sh", "-c", command],
                cwd=self._workspace.code,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=processes.die_with_parent,
            )
            self._shells.append(shell)
            return shell

    def failures(self) -> list[Failure]:
        self._reap_orphans()
        return [failure for rank in self._ranks if (failure := rank.failure())]

    def all_exited_with(self, codes: tuple[int, ...]) -> bool:
        return all(rank.poll() in codes for rank in self._ranks)

    def end(self, gently: bool) -> None:
        """Kill every process under this agent, after a SIGTERM and a wait if `gently`."""
        with self._lock:
            self._ended = True
        processes.end_all(offspring, self._context.job.timing.term_s if gently else 0)
        for rank in self._ranks:
            rank.poll()
            rank.reader.join(_PIPE_AFTER_KILL_S)
        self._reap_orphans()

    def _reap_orphans(self) -> None:
        with self._lock, contextlib.suppress(ChildProcessError):
            own = {rank.pid for rank in self._ranks} | {shell.pid for shell in self._shells}
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid not in own:
                os.waitpid(ended.si_pid, 0)
