"""Servers, jobs and waits that the tests share."""

import fcntl
import itertools
import os
import socket
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Where the tests' servers listen. bin/test-lab sets an address on the lab's private network.
HOST = os.environ.get("LAB_HOST", "127.0.0.1")
# Below the ports that the kernel picks for other sockets, and below Kubernetes's node ports.
_PORTS = range(21_000, 30_000)


def wait_for(condition, timeout_s=60, what="the condition"):
    """A condition that is dear to check, such as a call to a server, is checked less often."""
    deadline = (began := time.monotonic()) + timeout_s
    while not (found := condition()):
        assert time.monotonic() < deadline, (
            f"waited {timeout_s} s: {what() if callable(what) else what}"
        )
        time.sleep(min(0.05 + 15 * (time.monotonic() - began), 0.5))
        began = time.monotonic()
    return found


def free_ports(count):
    """Ports that stay free until a test's server takes them, whatever other tests do meanwhile."""
    return list(itertools.islice(filter(_reserve, _PORTS), count))


def _reserve(port):
    """Lock a file named for the port until this process ends, which other test runs respect.

    Those in a lab's network must too, as SeaweedFS names its sockets in /tmp for its ports.
    """
    holder = os.open(f"/tmp/.nodestage-tests-port-{port}", os.O_RDONLY | os.O_CREAT, 0o444)
    try:
        fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        os.close(holder)
        return False
    return True


def write_tree(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def read_tree(root):
    root = Path(root)
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def processes_under(state):
    """Live processes of the runs that use this state folder: pid to arguments."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            env = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            argv = Path(f"/proc/{pid}/cmdline").read_bytes().decode().split("\0")
        except OSError:
            continue
        ours = f"NODESTAGE_STATE_DIR={state}".encode() in env
        if ours and any(variable.startswith(b"NODESTAGE_RUN=") for variable in env):
            found[int(pid)] = argv
    return found
