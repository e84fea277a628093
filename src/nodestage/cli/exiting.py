"""Exiting without flushing Prefect's queues, which takes minutes if its server is dead."""

from __future__ import annotations

import os
import sys
import threading

server_lost = threading.Event()


def exit_now_if_the_server_is_lost(code: int) -> None:
    if server_lost.is_set():
        sys.stderr.flush()
        os._exit(code)
