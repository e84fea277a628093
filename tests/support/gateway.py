"""A proxy that makes a real S3 server distant, slow or unkind. Signed requests pass unchanged.

As a program, it takes its settings as JSON, prints its URL, and serves until it is ended.
"""

import contextlib
import itertools
import json
import socket
import socketserver
import sys
import threading
import time
from typing import NamedTuple

_STEP_BYTES = 1 << 18


class Request(NamedTuple):
    method: str
    target: str
    headers: dict


def refusal(status, code, **headers):
    body = f"<Error><Code>{code}</Code><Message>as the test wants</Message></Error>".encode()
    return status, {name.replace("_", "-"): value for name, value in headers.items()}, body


class Gateway:
    def __init__(self, upstream, delay_s=0, bytes_per_s=0, refuse_every=0):
        self.upstream = upstream.removeprefix("http://").rpartition(":")[::2]
        self.delay_s = delay_s  # before each request is passed on
        self.bytes_per_s = bytes_per_s  # of each connection, either way
        self.refuse_every = refuse_every
        self.answer = lambda request: None  # or a `refusal`, in the server's place
        self.rewrite = None  # a function of a listing's body
        self.requests = []
        self.at_once, self.most_at_once = set(), 0
        self.count = itertools.count(1)
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.gateway = self
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 2048


def _read_head(stream):
    lines = list(iter(lambda: stream.readline().rstrip(b"\r\n"), b""))
    if not lines:
        raise ConnectionError
    fields = (line.decode("latin-1").partition(":") for line in lines[1:])
    return lines, {name.lower(): value.strip() for name, _, value in fields}


def _body(stream, headers):
    """Yield a message's body, chunked or not."""

    def exactly(left):
        while left:
            if not (data := stream.read(min(left, _STEP_BYTES))):
                raise ConnectionError
            left -= len(data)
            yield data

    if "transfer-encoding" not in headers:
        yield from exactly(int(headers.get("content-length", 0)))
        return
    while size := int(stream.readline(), 16):
        yield from exactly(size)
        stream.readline()
    stream.readline()


def _head(lines, *without, more=()):
    kept = [line for line in lines if not line.lower().startswith(without)]
    return b"\r\n".join([*kept, *more]) + b"\r\n\r\n"


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        gateway = self.gateway = self.server.gateway
        with contextlib.suppress(OSError), socket.create_connection(gateway.upstream) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = upstream.makefile("rb")
            while True:
                lines, headers = _read_head(self.rfile)
                gateway.at_once.add(self)
                gateway.most_at_once = max(gateway.most_at_once, len(gateway.at_once))
                try:
                    self._exchange(lines, headers, upstream, answers)
                finally:
                    gateway.at_once.discard(self)

    def _exchange(self, lines, headers, upstream, answers):
        gateway, request = self.gateway, Request(*lines[0].decode().split()[:2], headers)
        gateway.requests.append(request)
        if "expect" in headers:
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        time.sleep(gateway.delay_s)
        unlucky = gateway.refuse_every and not next(gateway.count) % gateway.refuse_every
        if own := refusal(503, "SlowDown") if unlucky else gateway.answer(request):
            for _ in _body(self.rfile, headers):
                pass
            status, fields, body = own
            fields = [
                f"{k}: {v}".encode() for k, v in {**fields, "Content-Length": len(body)}.items()
            ]
            self.wfile.write(_head([b"HTTP/1.1 %d Refused" % status], more=fields))
            self.wfile.write(b"" if request.method == "HEAD" else body)
            return
        upstream.sendall(_head(lines, b"expect:"))
        self._paced(_body(self.rfile, headers), upstream.sendall)
        lines, headers = _read_head(answers)
        if request.method == "HEAD":
            self.wfile.write(_head(lines))
        elif "transfer-encoding" in headers or "list-type" in request.target:
            body = b"".join(_body(answers, headers))
            body = gateway.rewrite(body) if gateway.rewrite else body
            length = b"Content-Length: %d" % len(body)
            self.wfile.write(_head(lines, b"transfer-", b"content-length", more=[length]) + body)
        else:
            self.wfile.write(_head(lines))
            self._paced(_body(answers, headers), self.wfile.write)

    def _paced(self, chunks, send):
        due = time.monotonic()
        for chunk in chunks:
            if rate := self.gateway.bytes_per_s:
                due += len(chunk) / rate
                time.sleep(max(due - time.monotonic(), 0))
            send(chunk)


if __name__ == "__main__":
    print(Gateway(**json.loads(sys.argv[1])).url, flush=True)
    threading.Event().wait()
