"""A web server that can misbehave, and that counts what it sends."""

import hashlib
import http.server
import re
import threading
import time
from urllib.parse import quote, unquote

from support import HOST


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


class Web:
    def __init__(self):
        self.files = {}
        self.requests = []
        self.sent_bytes = 0
        self.at_once = self.most_at_once = 0
        self.lock = threading.Lock()
        self.delay_s = 0  # before each 64 KiB
        self.ranges = True
        self.etags = True
        self.lengths = True
        self.faults = []  # one per GET, in turn: a status, "close", "stall" or "short length"
        self.status = None  # answered to every request
        self.hold_after_bytes = None  # then sends nothing more until this is None again
        self.held = lambda path, at: False  # the bytes from there on, for as long as it is true
        self.authorization = None
        self.headers = {}  # more of them, by path
        self.answer = lambda request: None  # or a status, headers and a body, in a file's place
        self.connections = 0
        self._server = _Server((HOST, 0), _Handler)
        self._server.web = self
        self._server.handle_error = lambda *_: None
        self.url = f"http://{HOST}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def release(self):
        self.hold_after_bytes, self.held = None, lambda path, at: False

    def close(self):
        self.release()
        self._server.shutdown()
        self._server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.web.connections += 1
        super().handle()

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        self.do_GET()

    def do_GET(self):
        web = self.server.web
        path = unquote(self.path.partition("?")[0]).lstrip("/")
        web.requests.append((self.command, path))
        fault = web.faults.pop(0) if web.faults and self.command == "GET" else None
        if own := web.answer(self):
            self._send(*own)
        elif web.authorization and self.headers["Authorization"] != web.authorization:
            self.send_error(401)
        elif web.status or isinstance(fault, int):
            self.send_error(web.status or fault)
        elif path in web.files:
            self._file(web, path, fault)
        else:
            self._folder(web, path)

    def _folder(self, web, path):
        prefix = path.rstrip("/") + "/"
        names = {
            re.match("[^/]*/?", p[len(prefix) :])[0] for p in web.files if p.startswith(prefix)
        }
        if not names:
            return self.send_error(404)
        links = ["../", "?C=N;O=D", "/elsewhere", *map(quote, names)]
        page = "".join(f'<a href="{link}">x</a>' for link in links).encode()
        headers = {"Location": "/" + quote(prefix), "Content-Type": "text/html"}
        self._send(200 if path == prefix else 301, headers, page)

    def _send(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def _file(self, web, path, fault):
        content, more = web.files[path], web.headers.get(path, {})
        start, end = 0, len(content)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and web.ranges:
            start, end = int(asked[1]), int(asked[2] or end - 1) + 1
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(content)}")
        else:
            self.send_response(200)
        if web.ranges:
            self.send_header("Accept-Ranges", "bytes")
        etag = {"ETag": f'"{hashlib.md5(content).hexdigest()}"'} if web.etags else {}
        for name, value in (etag | more).items():
            self.send_header(name, value() if callable(value) else value)
        self.close_connection |= bool(fault) or not web.lengths
        if web.lengths:
            self.send_header(
                "Content-Length", str((end - start) // (1 + (fault == "short length")))
            )
        self.end_headers()
        if self.command == "HEAD":
            return
        if fault in ("close", "stall"):
            end = start + (end - start) * 6 // 10
        for at in range(start, end, 1 << 16):
            while web.held(path, at) or (
                web.hold_after_bytes is not None and web.sent_bytes >= web.hold_after_bytes
            ):
                time.sleep(0.02)
            chunk = content[at : min(at + (1 << 16), end)]
            with web.lock:
                web.at_once += 1
                web.most_at_once = max(web.most_at_once, web.at_once)
            time.sleep(web.delay_s)
            with web.lock:
                web.at_once -= 1
                web.sent_bytes += len(chunk)
            self.wfile.write(chunk)
        if fault == "stall":
            time.sleep(5)
