"""A reader's connection to its node's agent, through which it holds a stream's files."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterable
from pathlib import Path

from nodestage.errors import TransientError
from nodestage.protocol.codec import decode, encode
from nodestage.protocol.streaming import SOCKET, Held, Hold
from nodestage.system.files import short_path


class Connection:
    """With no `folder` the dataset is whole, and nothing is asked. One thread may `hold`.

    Holds are counted, so a file that is held twice has to be released twice.
    """

    def __init__(self, folder: str | None, on_wait: Callable[[], None] = lambda: None) -> None:
        self.published: str | None = None  # the whole copy's folder, once the stream has one
        self._on_wait = on_wait
        self._holds = collections.Counter[int]()
        self._released = collections.deque[list[int]]()
        self._owner = os.getpid()
        self._socket = socket.socket(socket.AF_UNIX) if folder else None
        if folder and self._socket:
            self._replies = self._socket.makefile("rb")
            try:
                with short_path(Path(folder, SOCKET)) as path:
                    self._socket.connect(path)
            except OSError as error:
                self.close()
                raise _gone(error) from None

    @property
    def is_needed(self) -> bool:
        return self._socket is not None and not self.published

    def hold(
        self, files: Iterable[int], upcoming: Iterable[int] = (), *, by_all_nodes: bool = False
    ) -> None:
        """Wait until the files are on the disk. `upcoming` will be wanted after earlier such."""
        if self.is_needed:
            files = list(files)
            new = [file for file in dict.fromkeys(files) if file not in self._holds]
            self._holds.update(files)
            self._ask(new, list(upcoming), by_all_nodes=by_all_nodes)

    def release(self, files: Iterable[int]) -> None:
        """Let the files be evicted, from the next `hold` on. Any thread may call it."""
        if self.is_needed:
            self._released.append(list(files))

    def wait_until_published(self) -> None:
        if self.is_needed:
            self._ask([], [], whole=True)

    def _ask(self, files: list[int], upcoming: list[int], **how: bool) -> None:
        assert self._socket
        while (release := self._take_released()) or files or upcoming or how.get("whole"):
            request = json.dumps(encode(Hold(files, release, upcoming, **how))).encode()
            try:
                self._socket.sendall(request + b"\n")
                reply = decode(Held, json.loads(self._replies.readline()))
            except (OSError, ValueError) as error:
                raise _gone(error) from None
            if reply.error:
                raise reply.error.to_error()
            self.published, upcoming = reply.published, []
            if reply.ready:
                return
            self._on_wait()

    def _take_released(self) -> list[int]:
        free = []
        while self._released:
            for file in self._released.popleft():
                self._holds[file] -= 1
                if not self._holds[file]:
                    del self._holds[file]
                    free.append(file)
        return free

    def close(self) -> None:
        """Release all. In a forked process, such as a DataLoader's worker, the parent's stay."""
        if self._socket:
            if os.getpid() == self._owner:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                self._replies.close()
            self._socket.close()


def _gone(error: Exception) -> TransientError:
    return TransientError(
        f"The node's agent, which streams the data, does not answer ({error}). The run's log says "
        "why it has ended."
    )
