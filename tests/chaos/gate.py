"""A TCP relay in front of a shared server, so that one trial can lose it and no other does."""

import contextlib
import select
import socket
import struct
import threading
import time
from urllib.parse import urlsplit

from support import HOST


class Gate:
    def __init__(self, url, bytes_per_s=None, both_ways=False):
        parts = urlsplit(url)
        self.state = "open"  # or "frozen", which answers nothing; or "down", which resets
        self.sent_bytes = self.received_bytes = 0
        self._target = parts.hostname, parts.port
        self.bytes_per_s = bytes_per_s
        self._both_ways = both_ways
        self._free_at = {True: 0.0, False: 0.0}  # for each direction
        self._pace = threading.Lock()
        self._listener = socket.create_server((HOST, 0), backlog=128)
        self.address = f"{HOST}:{self._listener.getsockname()[1]}"
        self.url = f"http://{self.address}{parts.path}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.state = "down"
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            ends, poll = {client.fileno(): (client, server)}, select.poll()
            ends[server.fileno()] = server, client
            for fd, (end, _) in ends.items():
                poll.register(fd, select.POLLIN)
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self.state != "down":
                for fd, _ in poll.poll(500):
                    if not self._pass_on(*ends[fd], counted=ends[fd][0] is server):
                        return
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def _pass_on(self, source, target, counted):
        data = source.recv(1 << 15)
        if (counted or self._both_ways) and (bytes_per_s := self.bytes_per_s):
            with self._pace:
                began = max(self._free_at[counted], time.monotonic() - 0.01)
                until = self._free_at[counted] = began + len(data) / bytes_per_s
            time.sleep(max(until - time.monotonic(), 0))
        while self.state == "frozen":
            time.sleep(0.2)
        if self.state == "open":
            target.sendall(data)
            with self._pace:
                self.sent_bytes += len(data) * counted
                self.received_bytes += len(data) * (not counted)
        return bool(data)
