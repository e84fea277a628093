"""A pipe through the system's OpenSSH, with the user's own configuration."""

from __future__ import annotations

import math
import re
import shlex
import shutil

from nodestage.clusters.shell import word
from nodestage.clusters.transport.answers import NO_SUCH_COMMAND
from nodestage.clusters.transport.channel import BOOTSTRAP, LoginRefused, ProcessPipe
from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.timing import Timing

_SERVER_ALIVE_COUNT = 3
_USUAL_PYTHONS = ("python3", "/usr/libexec/platform-python")  # the second is RHEL 8's own
# ssh exits with 255 for every failure of its own, so only its message shows a permanent one.
_REFUSED = re.compile("Permission denied|Too many authentication")
_REMEDIES = {
    "Host key verification failed": "Check its key, and accept it by running `ssh {host}` once.",
    "Could not resolve hostname(?!.*Temporary)": "Check the name, or add it to ~/.ssh/config.",
    "Bad configuration option|Bad owner|unknown option|Can't open user config": (
        "Check `cluster.ssh_options` and ~/.ssh/config."
    ),
}


def ssh_command(host: str, options: list[str], timing: Timing) -> list[str]:
    """The command that logs in to a host. The job's options come first, and so override ours."""
    ours = (
        "BatchMode=yes",
        f"ConnectTimeout={math.ceil(timing.connect_s / 2)}",  # the rest is for starting Python
        f"ServerAliveInterval={math.ceil(timing.answer_s / _SERVER_ALIVE_COUNT)}",
        f"ServerAliveCountMax={_SERVER_ALIVE_COUNT}",
        "RemoteCommand=none",
        "ClearAllForwardings=yes",
    )
    return ["ssh", *options, "-T", *(f"-o{option}" for option in ours), "--", host]


def ssh_pipe(host: str, options: list[str], python: str | None, timing: Timing) -> ProcessPipe:
    """Start the remote helper on a host, under `python`, or python3 if that one needs set-up."""
    if not shutil.which("ssh"):
        raise NodestageError("There is no `ssh` here. Install OpenSSH's client.")
    pythons = " ".join(map(word, filter(None, (python, *_USUAL_PYTHONS))))
    script = (
        f'for p in {pythons}; do "$p" -I -c "" </dev/null >/dev/null && '
        f'exec "$p" -I -c "{BOOTSTRAP}"; done; exit 127'
    )

    # Through sh, since the login shell may be csh or fish.
    command = [*ssh_command(host, options, timing), f"sh -c {shlex.quote(script)}"]
    return ProcessPipe(command, None, lambda code, said: explain_exit(host, code, said))


def explain_exit(host: str, code: int, said: str) -> NodestageError:
    """Turn ssh's exit code and stderr into a permanent or a transient error."""
    if code == NO_SUCH_COMMAND:
        return NodestageError(f"No Python starts on {host}: {said} Give one in `cluster.python`.")
    if _REFUSED.search(said) and code != 1:
        return LoginRefused(
            f"ssh to {host} failed: {said} Make `ssh {host}` work with no prompt. Where it asks "
            "for a second factor, log in once by hand with ControlMaster and ControlPersist set."
        )
    for pattern, remedy in _REMEDIES.items():
        if re.search(pattern, said):
            return NodestageError(f"ssh to {host} failed: {said} {remedy.format(host=host)}")
    if code == 1:
        return NodestageError(f"Python 3.6 or later did not start on {host}: {said}")
    return TransientError(f"The ssh connection to {host} failed: {said or 'it was closed'}")
