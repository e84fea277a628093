"""An agent's mailbox, for back ends that can reach it as a folder."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path

from nodestage import wire
from nodestage.files import write_json

_MOST_READ_BYTES = 4 << 20


def create(folder: Path, job: wire.Job) -> None:
    (folder / wire.INBOX).mkdir(parents=True)
    write_json(folder / wire.JOB_FILE, job.to_json())


def post(folder: Path, message: wire.Json) -> None:
    with contextlib.suppress(FileNotFoundError):
        write_json(folder / wire.INBOX / f"{time.time_ns():020d}-{message['id']}.json", message)


def read(folder: Path, cursor: int) -> tuple[list[wire.Json], int]:
    """The cursor is an offset into the journal. A line still being written waits its turn."""
    try:
        with (folder / wire.JOURNAL).open("rb") as journal:
            journal.seek(cursor)
            lines = [line for line in journal.readlines(_MOST_READ_BYTES) if line.endswith(b"\n")]
    except FileNotFoundError:
        return [], cursor
    return [json.loads(line) for line in lines], cursor + sum(map(len, lines))
