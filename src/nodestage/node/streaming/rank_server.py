"""Answering this node's ranks over a Unix socket. What a connection holds goes when it closes."""

from __future__ import annotations

import contextlib
import json
import socket
import socketserver
import threading

from nodestage.errors import NodestageError, TransientError
from nodestage.node.context import Context
from nodestage.node.streaming.schedule import Reader
from nodestage.node.streaming.stream import Stream
from nodestage.protocol.codec import decode, encode
from nodestage.protocol.endings import ErrorRecord
from nodestage.protocol.streaming import SOCKET, Held, Hold
from nodestage.system.deadline import AwakeClock, Deadline
from nodestage.system.files import short_path
from nodestage.system.units import format_seconds, format_size

_WAIT_S = 0.2  # after which a reader may first release something
_WATCH_EVERY_S = 0.1
_LONGEST_QUIET_S = 1800.0


class RankServer:
    def __init__(self, context: Context, name: str, stream: Stream) -> None:
        self.waited_s = 0.0  # in which any rank waited for a file
        self._context, self._name, self._stream = context, name, stream
        self._short_of_room = False
        self._closed = threading.Event()
        serve = self._serve

        class Handler(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                with contextlib.suppress(OSError, ValueError, LookupError):
                    serve(self.request)

        class Server(socketserver.ThreadingUnixStreamServer):
            daemon_threads = True
            request_queue_size = 1024

        with short_path(stream.view.folder / SOCKET) as path:
            self._server = Server(path, Handler)
        for work in self._server.serve_forever, self._watch:
            threading.Thread(target=work, daemon=True, name="stream").start()

    def close(self) -> None:
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    def wait_for(self, reader: Reader, request: Hold) -> None:
        """Do for the agent itself what a rank would ask."""
        standstill = self._standstill()
        while not self._hold(reader, request, standstill):
            self._context.refuse_if_stopping()

    def _standstill(self) -> Deadline:
        return Deadline(self._context.job.timing.stall_s, AwakeClock())

    def _serve(self, connection: socket.socket) -> None:
        stream, standstill = self._stream, self._standstill()
        reader = stream.join()
        try:
            with connection.makefile("rb") as lines:
                for line in lines:
                    try:
                        ready = self._hold(reader, decode(Hold, json.loads(line)), standstill)
                        reply = Held(ready, stream.published)
                    except NodestageError as error:
                        reply = Held(False, error=ErrorRecord.of(error))
                    connection.sendall(json.dumps(encode(reply)).encode() + b"\n")
        finally:
            stream.leave(reader)

    def _hold(self, reader: Reader, request: Hold, standstill: Deadline) -> bool:
        stream, url = self._stream, self._stream.origin.store.url
        if stream.hold(reader, request, _WAIT_S):
            for file in request.files:
                stream.view.show(file)
            standstill.restart_on_progress(None)
            return True
        self._short_of_room = stream.lacks_room_for(request.files)
        own_bytes = sum(stream.table.costs[file] for file in request.files)
        standstill.restart_on_progress(stream.origin.meter.progress_marker)
        if own_bytes > stream.layout.room_bytes or (self._short_of_room and standstill.expired):
            raise NodestageError(f"The ranks cannot go on: {self._no_room()}")
        if standstill.expired:
            raise TransientError(
                f"Nothing has come from {url} for {format_seconds(standstill.limit_s)}. "
                + (stream.outage or "Check that it and `cluster.scratch` answer on this node.")
            )
        return False

    def _no_room(self) -> str:
        return (
            f"the files of {self._name} that they use at once need more than the "
            f"{format_size(self._stream.layout.room_bytes)} that this node has for them. Raise "
            "`cluster.cache_limit`, or use smaller shards or fewer DataLoader workers."
        )

    def _watch(self) -> None:
        """Say so when the ranks mostly wait, at first soon and then ever more rarely."""
        stream, meter, context = self._stream, self._stream.origin.meter, self._context
        period, tick = Deadline(context.job.timing.quick_call_s), Deadline()
        waited_before_s, bytes_before = 0.0, 0
        while not self._closed.wait(_WATCH_EVERY_S) and not stream.published:
            self.waited_s += tick.elapsed_s * bool(stream.waiting)
            tick.restart()
            if not period.expired:
                continue
            size_bytes, seconds = meter.received_bytes, period.elapsed_s
            if (waited_s := self.waited_s - waited_before_s) > seconds / 2:
                rate = f"it comes at {format_size((size_bytes - bytes_before) / seconds)}/s"
                why = self._no_room() if self._short_of_room else stream.outage or rate
                context.journal.notice(
                    f"the ranks waited for {self._name} for {format_seconds(waited_s)} of the "
                    f"last {format_seconds(seconds)}: {why}",
                    warning=why != rate or size_bytes == bytes_before,
                )
                period.limit_s = min(4 * period.limit_s, _LONGEST_QUIET_S)
            waited_before_s, bytes_before = self.waited_s, size_bytes
            period.restart()
