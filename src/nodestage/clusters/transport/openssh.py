"""A pipe through the system's OpenSSH, with the user's own configuration."""

from __future__ import annotations

import re
import shlex
import shutil

from nodestage.clusters.shell import word
from nodestage.clusters.transport.channel import BOOTSTRAP, ProcessPipe
from nodestage.errors import NodestageError, TransientError

# After the job's options, because ssh keeps the first value that it is given.
_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=3"),
    *("RemoteCommand=none", "ClearAllForwardings=yes"),
)
_REMEDIES = {
    "Host key verification failed": "Check its key, and accept it by running `ssh {host}` once.",
    "Permission denied|Too many authentication": "Make `ssh {host}` work with no prompt.",
    "Could not resolve hostname(?!.*Temporary)": "Check the name, or add it to ~/.ssh/config.",
    "Bad configuration option|Bad owner|unknown option|Can't open user config": (
        "Check `cluster.ssh_options` and ~/.ssh/config."
    ),
}


def ssh_command(host: str, options: list[str]) -> list[str]:
    return ["ssh", *options, "-T", *(f"-o{option}" for option in _OPTIONS), "--", host]


def ssh_pipe(host: str, options: list[str], python: str | None) -> ProcessPipe:
    """The courier runs under `python`, or under the host's python3 if that needs set-up."""
    if not shutil.which("ssh"):
        raise NodestageError("There is no `ssh` here. Install OpenSSH's client.")
    pythons = " ".join(map(word, filter(None, (python, "python3"))))
    script = (
        f'for p in {pythons}; do "$p" -c "" </dev/null >/dev/null && '
        f'exec "$p" -I -c "{BOOTSTRAP}"; done; exit 127'
    )

    def diagnose(code: int, said: str) -> NodestageError:
        if code == 127:
            return NodestageError(
                f"No Python starts on {host}: {said} Give one in `cluster.python`."
            )
        for pattern, remedy in _REMEDIES.items():
            if re.search(pattern, said):
                return NodestageError(f"ssh to {host} failed: {said} {remedy.format(host=host)}")
        if code == 1:
            return NodestageError(f"Python 3.6 or later did not start on {host}: {said}")
        return TransientError(f"The ssh connection to {host} failed: {said or 'it was closed'}")

    # Through sh, since the login shell may be csh or fish.
    return ProcessPipe(
        [*ssh_command(host, options), f"sh -c {shlex.quote(script)}"], None, diagnose
    )
