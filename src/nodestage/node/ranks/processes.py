"""A node's training processes: starting them, keeping their output, and ending them all."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.node.journal import Journal
from nodestage.node.ranks.census import census, offspring
from nodestage.node.ranks.log_feed import LogFeed
from nodestage.node.ranks.tracebacks import output_tail
from nodestage.protocol.codec import Json
from nodestage.protocol.job import ResolvedJob
from nodestage.protocol.launch import Launch
from nodestage.system import processes
from nodestage.system.cgroups import oom_kills

_TERM_GRACE_S = 5.0
_TAIL_LINES = 300
_LONGEST_LINE = 1 << 16
# What a rank says when it fails only because another did.
_ECHO = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exit|ncclRemoteError"
    r"|Failed to recv, got 0 bytes"
)


class Rank:
    def __init__(
        self, launch: Launch, cwd: Path, log: Path, journal: Journal, job: ResolvedJob
    ) -> None:
        self.number = launch.rank
        self.log = log
        self.printed_bytes = 0
        self._hosts = [node.name for node in job.nodes for _ in range(node.ranks)]
        assert job.training
        self._built_in = job.training.recipe is not None  # its exit code says if a restart may help
        alone = job.training.launcher in ("mpi", "head")
        self._feed = LogFeed(journal, launch.rank, 1 if alone else len(self._hosts))
        self._name = "mpirun" if launch.argv[0] == "mpirun" else f"rank {launch.rank}"
        self._journal = journal
        self._tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
        self._ended_at: float | None = None
        self._oom_kills_before = oom_kills()
        try:
            self._process = subprocess.Popen(
                launch.argv,
                cwd=cwd,
                env=launch.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=processes.die_with_parent,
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
            self.reader.join(0.5)  # bounded, as a child may hold the pipe open
        return code

    def failure(self) -> Json | None:
        code = self.poll()
        if not code:
            return None
        how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
        if code == -signal.SIGKILL:
            how += (
                " for lack of memory (OOM). Raise `cluster.memory_per_rank`, or use less"
                if oom_kills() > self._oom_kills_before
                else ", perhaps for lack of memory"
            )
        first, tail = output_tail(list(self._tail.copy()), tagged=self._name == "mpirun")
        if first is not None and first < len(self._hosts):
            how += f", after rank {first} failed on {self._hosts[first]}"
        return {
            "message": f"{self._name} {how}" + (f". Its last output:\n{tail}" if tail else "."),
            "at": self._ended_at,
            "echo": bool(_ECHO.search(tail)),
            "restartable": not (self._built_in and code == os.EX_CONFIG),
        }

    def _read(self) -> None:
        assert self._process.stdout is not None
        pending = b""
        with self._process.stdout as pipe, self.log.open("ab", buffering=0) as file:
            while (data := os.read(pipe.fileno(), _LONGEST_LINE)) or pending:
                self.printed_bytes += len(data)
                # Progress bars end their lines with a carriage return.
                *whole, pending = re.split(rb"\r\n|\r|\n", pending + data)
                if not data or len(pending) > _LONGEST_LINE:
                    whole, pending = [*whole, pending], b""
                lines = [self._journal.scrubber.text(w.decode(errors="replace")) for w in whole]
                self._tail.extend(line[:2000] for line in lines if line)
                with contextlib.suppress(OSError):  # a full disk must not block the rank's pipe
                    file.write("".join(f"{line}\n" for line in lines).encode())
                self._feed.add(lines)
        self._feed.close()


class Ranks:
    """Call `start` and `start_guest` from threads that outlive the processes."""

    def __init__(self) -> None:
        self._ranks: list[Rank] = []
        self._guests: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._ended = False
        processes.adopt_orphans()

    def start(
        self, launch: Launch, cwd: Path, logs: Path, journal: Journal, job: ResolvedJob
    ) -> None:
        self._ranks.append(Rank(launch, cwd, logs / f"rank-{launch.rank}.log", journal, job))

    @property
    def printed_bytes(self) -> int:
        return sum(rank.printed_bytes for rank in self._ranks)

    def exited(self) -> list[int]:
        return [rank.number for rank in self._ranks if rank.poll() is not None]

    def log_of(self, pid: int) -> Path | None:
        """Where a process's output is kept, if that is on this node."""
        found = (r.log for r in self._ranks if pid in (r.pid, *processes.descendants(r.pid)))
        return next(found, None)

    def ask_to_end(self) -> None:
        """SIGTERM for the ranks and not their launcher, which would kill them as they save."""
        everyone = census()
        ranks = [each for each in everyone if each.rank is not None] or everyone
        processes.send_signal([each.pid for each in ranks], signal.SIGTERM)

    def start_guest(self, command: str, cwd: Path, env: dict[str, str]) -> subprocess.Popen[bytes]:
        """A shell command from a launcher on another node. The caller waits for it."""
        with self._lock:
            if self._ended:
                raise ProcessLookupError("the attempt has ended")
            guest = subprocess.Popen(
                [shutil.which("bash") or "sh", "-c", command],
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=processes.die_with_parent,
            )
            self._guests.append(guest)
            return guest

    def failures(self) -> list[Json]:
        self._reap_orphans()
        return [failure for rank in self._ranks if (failure := rank.failure())]

    def all_succeeded(self) -> bool:
        return all(rank.poll() == 0 for rank in self._ranks)

    def end(self, gently: bool) -> None:
        with self._lock:
            self._ended = True
        processes.end_all(offspring, _TERM_GRACE_S if gently else 0)
        for rank in self._ranks:
            rank.poll()
            rank.reader.join(2)
        self._reap_orphans()

    def _reap_orphans(self) -> None:
        with self._lock, contextlib.suppress(ChildProcessError):
            own = {rank.pid for rank in self._ranks} | {guest.pid for guest in self._guests}
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid not in own:
                os.waitpid(ended.si_pid, 0)
