"""The Slurm and SSH lab. The tests run on its login host's network, and log in as its user."""

import contextlib
import os
import re
import signal
from pathlib import Path

from support import ROOT
from support.lab import call, setting

SCRIPT = ROOT / "tests/labs/slurm-lab.sh"
# A stand-in that runs each node's task on this machine. It notes its words in the folder $CALLS.
SRUN = """#!/bin/bash
[ -z "$CALLS" ] || printf '%s\\0' "$@" >"$CALLS/srun-$$"
IFS=, read -ra hosts <<<"${1#--nodelist=}"
while [[ $1 == --* ]]; do shift; done
for host in "${hosts[@]}"; do SLURMD_NODENAME=$host "$@" & done
wait
"""


class SlurmLab:
    nodes = ("n1", "n2", "n3")
    interface = "ib0"

    def __init__(self, folder):
        self.dir = setting("LAB_DIR")
        self.shared = self.dir / "shared"  # /mnt/shared on the hosts
        key = folder / "key"
        key.write_bytes((self.dir / "home/.ssh/id_ed25519").read_bytes())
        key.chmod(0o600)
        # The names are aliases, and n3 is behind a jump host.
        self.config = folder / "ssh_config"
        self.config.write_text(
            "".join(f"Host n{n} alias{n}\n HostName 10.78.0.1{n}\n" for n in range(1, 10))
            + "Host n3\n ProxyJump login\nHost login\n HostName 10.78.0.10\n"
            + f"Host *\n User lab\n IdentityFile {key}\n IdentitiesOnly yes\n IdentityAgent none\n"
            + f" UserKnownHostsFile {self.dir}/home/.ssh/known_hosts\n UpdateHostKeys no\n"
        )
        self.ssh_options = ["-F", str(self.config)]

    def control(self, *arguments, **options):
        return call(SCRIPT, *arguments, **options)

    def user(self, *command, **options):
        return self.control("exec", "login", *command, **options)

    def _processes(self, host):
        listed = self.control(
            "root", host, "ps", "-u", "lab", "-o", "pid=,stat=,args=", check=False
        )
        rows = (line.split(None, 2) for line in listed.splitlines())
        return {pid: args for pid, state, args in rows if state[0] != "Z"}

    def kill(self, node, text):
        word = text.decode().replace("\0", " ")
        pids = [
            p for p, args in self._processes(node).items() if word in args and "/python " in args
        ]
        self.control("root", node, "kill", "-KILL", pids[-1])

    def break_connections(self):
        """Kill the ssh clients that this process started."""
        children = (
            int(pid)
            for task in Path("/proc/self/task").iterdir()
            for pid in _text(task / "children").split()
        )
        clients = [pid for pid in children if _text(f"/proc/{pid}/cmdline").startswith("ssh\0")]
        for pid in clients:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return clients

    def leftovers(self):
        """Jobs, processes, mailboxes and run folders. Remote helpers end with their connections."""
        found = self.user("squeue", "-h").splitlines()
        for node in self.nodes:
            found += [
                a for a in self._processes(node).values() if not re.search("sshd|stdin.buffer", a)
            ]
            runs = "ls -d /mnt/nvme/nodestage-*/runs/* 2>/dev/null"
            found += self.control("root", node, "sh", "-c", runs, check=False).split()
        for root in (self.shared, self.dir / "home/.local/state/nodestage"):
            found += root.glob("nodestage-runs-*/s*/*")
        return found

    def wipe(self):
        self.user("scancel", "-u", "lab")
        for node in self.nodes:
            if pids := self._processes(node):
                self.control("root", node, "kill", "-KILL", *pids, check=False)
            self.control("root", node, "sh", "-c", "rm -rf /mnt/nvme/*")
        self.user(
            "bash", "-c", "rm -rf /mnt/shared/*/{slurm,warm} ~/.local/state/nodestage/*/[sw]*"
        )


def _text(path):
    try:
        return Path(path).read_text()
    except OSError:
        return ""
