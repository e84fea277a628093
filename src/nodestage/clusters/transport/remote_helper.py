"""The program that answers a channel's calls, on a login host, an SSH host or in a pod.

This file's text is sent down the pipe and run there, so it imports nothing of ours, and keeps to
Python 3.6, which is all that some login hosts have. The names of a mailbox's files are those of
`protocol/mailbox.py`. `answers.py` has the types of what it returns.

Its public functions are its methods. A request is a JSON line `{"id", "method", "args", "size",
"idle_s"}` followed by `size` bytes, which become the argument `data`. The answer is a line
`{"id", "value"}` or `{"id", "error"}`. With no further request for `idle_s`, the program exits,
because a connection that is cut may never close the pipe.
"""

import contextlib
import glob
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
import zipfile
from typing import Any, Dict, List, Optional, Tuple

Json = Dict[str, Any]

GREETING = b"nodestage remote helper 1\n"
RECORD = "allocation.json"
# A folder in a mailbox whose agent has been sent its secrets. Running jobs have it by this name.
PROVISIONED = "equipped"
_MOST_READ_BYTES = 4 << 20
_BUNDLE_KEPT_S = 30 * 24 * 3600
_CLOCK_SKEW_S = 60  # how far this host's clock may be from a file server's
_idle_s = 120.0  # until the first request gives its own
_heard_at = time.monotonic()
_sizes: Dict[str, Tuple[int, float]] = {}


def _aside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.tmp")


def _text(path: str, last_bytes: int = 1 << 20) -> Optional[str]:
    try:
        with open(path, "rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - last_bytes, 0))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return None


def own_folder(parent: Optional[str]) -> str:
    """Make a folder for this user alone, in `parent`, which others may share, or in the home."""
    home = os.path.expanduser("~")
    default = "~/.local/state/nodestage" if home != "/" and os.access(home, os.W_OK) else "/tmp"
    parent = os.path.expandvars(os.path.expanduser(parent or default))
    if "$" in parent:
        raise ValueError(f"a variable in {parent} is not set here")
    folder = os.path.join(os.path.abspath(parent), f"nodestage-runs-{os.geteuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    if os.lstat(folder).st_uid != os.geteuid():
        raise PermissionError(f"{folder} is another user's")
    return folder


def identity(folder: str) -> str:
    """Return the folder's random id, which the first call creates."""
    aside = _aside(f"{folder}/identity")
    os.makedirs(aside)
    put(f"{aside}/id", uuid.uuid4().hex.encode())
    _rename_unless_taken(aside, f"{folder}/identity")
    return _text(f"{folder}/identity/id") or ""


def exists(path: str) -> bool:
    return os.path.exists(path)


def put(path: str, data: bytes) -> None:
    """Write a private file in one step."""
    aside = _aside(path)
    with open(os.open(aside, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)
    os.rename(aside, path)


def get(path: str) -> Optional[str]:
    """Return a file's text, or None if there is no such file."""
    return _text(path)


def is_first(path: str) -> bool:
    """Whether this is the first call with this path, by any process."""
    try:
        os.mkdir(path)
    except FileExistsError:
        return False
    return True


def remove(path: str) -> None:
    """Remove a folder. It is renamed first, so that nobody finds half of it."""
    with contextlib.suppress(FileNotFoundError):
        aside = _aside(path)
        os.rename(path, aside)
        shutil.rmtree(aside, ignore_errors=True)


def _rename_unless_taken(aside: str, path: str) -> None:
    """Rename a folder into place, unless another process's is there already."""
    try:
        os.rename(aside, path)
    except OSError:
        shutil.rmtree(aside)
        if not os.path.isdir(path):
            raise


def has_bundle(path: str) -> bool:
    """Whether the bundle is there. Marks it as used, and removes those long unused beside it."""
    with contextlib.suppress(FileNotFoundError):
        os.utime(path)
    for other in glob.glob(glob.escape(os.path.dirname(path)) + "/*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - os.stat(other).st_mtime > _BUNDLE_KEPT_S:
                remove(other)
    return os.path.isdir(path)


def put_bundle(path: str, data: bytes) -> None:
    """Unpack a zipped bundle, so that it appears whole."""
    aside = _aside(path)
    zipfile.ZipFile(io.BytesIO(data)).extractall(aside)
    _rename_unless_taken(aside, path)


def take_name(parent: str, record: Json) -> Json:
    """Create `parent/NAME` with this record, unless it is held. Returns the holder's record."""
    path = os.path.join(parent, record["name"])
    aside = _aside(path)
    os.makedirs(os.path.join(aside, record["run"]))
    put(os.path.join(aside, RECORD), json.dumps(record).encode())
    _rename_unless_taken(aside, path)
    holder: Json = json.loads(_text(os.path.join(path, RECORD)) or "")
    return holder


def give_up_name(parent: str, name: str, run: str) -> None:
    """Remove `parent/NAME`, if this run still holds it."""
    if os.path.isdir(os.path.join(parent, name, run)):
        remove(os.path.join(parent, name))


def records(parent: str) -> List[Json]:
    """Return the record of each allocation in `parent`."""
    paths = sorted(glob.glob(f"{glob.escape(parent)}/*/{RECORD}"))
    return [json.loads(text) for text in map(_text, paths) if text]


def make_mailboxes(boxes: List[str], job: Json, code: Optional[str]) -> None:
    """Create mailboxes that hold the job, and a link to `code`, a tar that they share."""
    for box in boxes:
        os.makedirs(os.path.join(box, "inbox"), exist_ok=True)
        put(os.path.join(box, "job.json"), json.dumps(job).encode())
        if code:
            with contextlib.suppress(FileExistsError):
                os.symlink(os.path.relpath(code, box), os.path.join(box, "code.tar"))


def make_relay(box: str) -> None:
    """Create the relay's mailbox with an empty journal, since NFS would remember a failed open."""
    os.makedirs(os.path.join(box, "inbox"), exist_ok=True)
    put(os.path.join(box, "journal.jsonl"), b"")


def note_message(box: str, node: int) -> None:
    """Note in the relay's inbox that a node has a message, unless the relay is gone."""
    with contextlib.suppress(FileNotFoundError):
        put(os.path.join(box, "inbox", str(node)), b"")


def put_secrets(box: str, data: bytes) -> None:
    """Write the agent's secrets, only once: it removes the file as soon as it has read it."""
    with contextlib.suppress(FileExistsError, FileNotFoundError):
        os.mkdir(os.path.join(box, PROVISIONED))
        put(os.path.join(box, "secrets.json"), data)


def post(box: str, message: Json) -> None:
    """Put a message in the inbox, unless the mailbox is gone."""
    with contextlib.suppress(FileNotFoundError):
        name = f"{int(time.time() * 1e6):020d}-{message['id']}.json"
        put(os.path.join(box, "inbox", name), json.dumps(message).encode())


def _read_from(path: str, cursor: int) -> Tuple[int, List[bytes]]:
    """Return the cursor at which this file of the journal begins, and its complete lines."""
    # Opened anew each time, which is what makes NFS show another host's writes.
    with open(path, "rb") as journal:
        first = journal.readline(200)
        base = json.loads(first)["base"] if first.startswith(b'{"base"') else 0
        journal.seek(max(cursor - base, 0))
        return base, [line for line in journal.readlines(_MOST_READ_BYTES) if line.endswith(b"\n")]


def read(box: str, cursor: int, wait_s: float) -> Tuple[List[Json], int]:
    """Return the journal's events from `cursor` on, and the next cursor. Waits for one a while.

    The cursor counts bytes since the journal began. What is no longer kept is skipped.
    """
    began = time.monotonic()
    while True:
        lines: List[bytes] = []
        with contextlib.suppress(FileNotFoundError):
            base, lines = _read_from(f"{box}/journal.jsonl", cursor)
            if base > cursor:
                base, lines = _read_from(f"{box}/journal.jsonl.1", cursor)
                cursor = max(cursor, base)
        waited_s = time.monotonic() - began
        if lines or waited_s >= wait_s:
            return [json.loads(line) for line in lines], cursor + sum(map(len, lines))
        time.sleep(0.02 + waited_s / 4)


def _growth(path: str) -> Tuple[int, float]:
    """Return a file's size, and how long it has had that size."""
    with open(path, "rb") as file:
        found = os.fstat(file.fileno())
    now = time.monotonic()
    if _sizes.get(path, (None, 0))[0] != found.st_size:
        age_s = 0 if path in _sizes else time.time() - found.st_mtime
        still_s = max(age_s - _CLOCK_SKEW_S, _CLOCK_SKEW_S) if age_s > _CLOCK_SKEW_S else 0
        _sizes[path] = (found.st_size, now - still_s)
    return found.st_size, now - _sizes[path][1]


def _names_in(folder: str) -> Optional[List[str]]:
    """List a folder. NFS would remember a failed open, so files are looked for in this list."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return None


def _agent_files(box: Optional[str]) -> Json:
    names = (box and _names_in(box)) or []
    size, still_s = _growth(f"{box}/journal.jsonl") if "journal.jsonl" in names else (None, 0)
    code = (_text(f"{box}/exit") or "").strip() if "exit" in names else ""
    log = _text(f"{box}/agent.log", 2000) if "agent.log" in names and (size is None or code) else ""
    return {
        "journal_bytes": size,
        "still_s": still_s,
        "exit_code": int(code) if code.isdecimal() else None,
        "exit_file": _text(f"{box}/exit.json") if "exit.json" in names else None,
        "log": log or "",
        "has_image": "container" in names,
    }


def inspect_run(folder: str, nodes: List[str]) -> Optional[Json]:
    """Return the `RunFolder` for these nodes, or None if the folder is gone."""
    names = _names_in(folder)
    if names is None:
        return None
    began = "launch.log" in names  # until then, no mailbox has anything to show
    hosts = (_text(f"{folder}/hosts") or "") if nodes and "hosts" in names else ""
    launch = (
        json.loads(_text(f"{folder}/launch.json") or "null") if "launch.json" in names else None
    )
    # The launcher comes before the nodes: once it is seen dead, their exit codes are written.
    return {
        "launch": launch,
        "launcher_alive": launch is not None and _is_alive(launch),
        "log": _text(f"{folder}/launch.log", 2000) if began else None,
        "agents": {n: _agent_files(f"{folder}/nodes/{n}" if began else None) for n in nodes},
        "hosts": dict(line.split() for line in hosts.split("\n")[:-1]),
        "any_ended": "ended" in names,
        "age_s": time.time() - os.stat(folder).st_mtime,
    }


def _started_at(pid: int) -> Optional[str]:
    with contextlib.suppress(OSError):
        fields = (_text(f"/proc/{pid}/stat") or ")").rpartition(")")[2].split()
        boot = _text("/proc/sys/kernel/random/boot_id")
        return f"{fields[19]} {boot}" if fields and fields[0] not in "ZX" else None
    return None


def _is_alive(launch: Json) -> bool:
    return bool(launch.get("started_at")) and _started_at(launch["pid"]) == launch["started_at"]


def launch(folder: str, command: List[str], notes: Optional[Json] = None) -> None:
    """Start a command in `folder`, once, so that it outlives this connection."""
    try:
        log = open(os.path.join(folder, "launch.log"), "xb")  # noqa: SIM115
    except FileExistsError:
        return
    with log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    record = {**(notes or {}), "pid": process.pid, "started_at": _started_at(process.pid)}
    put(os.path.join(folder, "launch.json"), json.dumps(record).encode())


def end_launch(folder: str, runs: List[str]) -> None:
    """Kill what `launch` started there, and this user's processes under one of these run ids."""
    record = json.loads(_text(f"{folder}/launch.json") or "{}")
    with contextlib.suppress(ProcessLookupError):
        if _is_alive(record):
            os.killpg(record["pid"], signal.SIGKILL)
    markers = {f"NODESTAGE_RUN={run}".encode() for run in runs}
    for _ in range(100):
        found = False
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environ:
                if markers.intersection(environ.read().split(b"\0")):
                    os.kill(int(pid), signal.SIGKILL)
                    found = True
        if not found:
            return
        time.sleep(0.05)


def run(command: List[str], timeout_s: float, cwd: str = "/", env: Optional[Json] = None) -> Json:
    """Run a command with these variables added, and return its `CommandResult`."""
    done = subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        timeout=timeout_s,
    )
    out, err = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    return {"code": done.returncode, "out": out, "err": err}


def _answer(request: Json, lock: threading.Lock) -> None:
    answer = {"id": request["id"]}
    try:
        answer["value"] = globals()[request["method"]](**request["args"])
    except Exception as error:
        answer["error"] = {
            "message": str(error),
            "errno": getattr(error, "errno", None),
            "timed_out": isinstance(error, subprocess.TimeoutExpired),
        }
    with lock:
        sys.stdout.buffer.write(json.dumps(answer).encode() + b"\n")
        sys.stdout.buffer.flush()


def _exit_when_idle() -> None:
    while time.monotonic() - _heard_at < _idle_s:
        time.sleep(5)
    os._exit(0)


def _serve() -> None:
    global _heard_at, _idle_s
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.stdout.buffer.write(b"\n" + GREETING)  # a shell's start-up files may have printed anything
    sys.stdout.buffer.flush()
    lock = threading.Lock()
    threading.Thread(target=_exit_when_idle, daemon=True).start()
    for line in iter(sys.stdin.buffer.readline, b""):
        request, data = json.loads(line), bytearray()
        _idle_s = request["idle_s"]
        while len(data) < (request["size"] or 0):
            _heard_at = time.monotonic()
            chunk = sys.stdin.buffer.read(min(request["size"] - len(data), 1 << 20))
            if not chunk:
                return
            data += chunk
        _heard_at = time.monotonic()
        if request["size"] is not None:
            request["args"]["data"] = data
        threading.Thread(target=_answer, args=(request, lock)).start()


if __name__ == "__main__":
    _serve()
