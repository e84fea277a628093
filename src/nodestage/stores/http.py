"""A file on a web server, or a folder behind its index pages. Needs only the standard library."""

from __future__ import annotations

import base64
import http.client
import ssl
import urllib.error
import urllib.request
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit, urlunsplit

from nodestage.errors import NodestageError, NotFound, TransientError, explain
from nodestage.protocol.job import Location
from nodestage.stores.base import CHUNK_BYTES, FileInfo, Listing, Store, retrying, status_error
from nodestage.system.redaction import public_url

_DEEPEST_FOLDER = 64


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found += [value for name, value in attrs if name == "href" and value]


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Keeps a HEAD a HEAD, and keeps the job's headers from reaching another host."""

    def redirect_request(self, req: urllib.request.Request, *args: Any, **kwargs: Any) -> Any:
        follow = super().redirect_request(req, *args, **kwargs)
        if follow is not None:
            follow.method = req.get_method()
            if follow.host == req.host:
                follow.unredirected_hdrs.update(req.unredirected_hdrs)
        return follow


class HttpStore(Store):
    def __init__(self, location: Location, silence_s: float) -> None:
        parts = urlsplit(location.url)
        options = {**location.options.get("client_kwargs", {}), **location.options}
        self._headers = {str(k): str(v) for k, v in options.get("headers", {}).items()}
        self._timeout_s = float(options.get("timeout", silence_s))
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        path = quote(parts.path, safe="/%:@!$&'()*+,;=~")
        self._root = urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], path, "", ""))
        self._query = f"?{parts.query}" if parts.query else ""
        self._opener = urllib.request.build_opener(_Redirects)
        self.url = public_url(self._root.rstrip("/") + self._query)

    @property
    def basename(self) -> str:
        name = unquote(urlsplit(self._root).path.rstrip("/").rpartition("/")[2])
        return name.replace("/", "_") if name not in ("", ".", "..") else "download"

    def _open(self, method: str, path: str, byte_range: str = "") -> http.client.HTTPResponse:
        url = self._root
        if path:
            url = f"{url.rstrip('/')}/{quote(path, errors='surrogateescape')}"
        request = urllib.request.Request(url + self._query, method=method)
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)
        if byte_range:
            request.add_header("Range", f"bytes={byte_range}")
        response: http.client.HTTPResponse = self._opener.open(request, timeout=self._timeout_s)
        return response

    def _head(self, path: str) -> http.client.HTTPResponse:
        with self._errors("read", path):
            try:
                response = self._open("HEAD", path)
            except urllib.error.HTTPError as error:
                # A pre-signed URL is signed for GET alone, and some servers lack HEAD.
                if error.code not in (405, 501) and not (error.code == 403 and self._query):
                    raise
                response = self._open("GET", path, "0-0")
            response.close()
            return response

    def _info(self, path: str, response: http.client.HTTPResponse) -> FileInfo:
        if response.status != 206 and response.headers.get("Accept-Ranges") != "bytes":
            self.ranges = False
        return FileInfo(path, _total_size(response), _version(response))

    def scan(self) -> Listing:
        response = self._head("")
        is_page = response.headers.get_content_type() == "text/html"
        if not (is_page and urlsplit(response.url).path[-1:] in ("/", "")):
            return Listing([self._info("", response)], [])
        paths = self._walk("")
        with ThreadPoolExecutor(self.readers) as pool:
            files = pool.map(lambda p: self._info(p, retrying(lambda: self._head(p))), paths)
            return Listing(list(files), [])

    def _walk(self, folder: str) -> list[str]:
        if folder.count("/") > _DEEPEST_FOLDER:
            raise NodestageError(f"The index pages under {self.url} loop. Use an archive instead.")
        links = _Links()
        with self._errors("list", folder), self._open("GET", folder) as response:
            links.feed(response.read().decode(errors="replace"))
            here = response.url.partition("?")[0].rstrip("/") + "/"
        prefix = unquote(here, errors="surrogateescape")
        paths: list[str] = []
        names = set()
        for link in links.found:
            target = urljoin(here, link).partition("#")[0].partition("?")[0]
            target = unquote(target, errors="surrogateescape")
            name = target.removeprefix(prefix)
            if name != target and "/" not in name[:-1] and name.rstrip("/") not in ("", ".", ".."):
                names.add(name)
        for name in sorted(names):
            paths += self._walk(folder + name) if name.endswith("/") else [folder + name]
        return paths

    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        whole = start == 0 and end in (None, file.size)
        byte_range = "" if whole else f"{start}-{'' if end is None else end - 1}"
        with self._errors("read", file.path), self._open("GET", file.path, byte_range) as response:
            size, version = _total_size(response), _version(response)
            if (file.version and version and version != file.version) or (
                None not in (size, file.size) and size != file.size
            ):
                raise self.changed(file.path)
            at = _range_start(response)
            if at > start:
                raise TransientError(f"{self.url_of(file.path)} sent a range nobody asked for.")
            while (end is None or at < end) and (chunk := response.read1(CHUNK_BYTES)):
                # A server that ignores ranges sends it all; keep only what was asked for.
                wanted = chunk[max(start - at, 0) : None if end is None else end - at]
                at += len(chunk)
                if wanted:
                    yield wanted
            if end is None and response.length:
                raise TransientError(f"{self.url_of(file.path)} closed before its end.")

    def _explain(self, error: Exception, doing: str) -> NodestageError:
        if isinstance(error, urllib.error.HTTPError):
            return status_error(error.code, doing, str(error.reason))
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, ssl.SSLCertVerificationError):
            return NodestageError(f"{doing}: {cause}. Name your CA's file in SSL_CERT_FILE.")
        if isinstance(cause, http.client.InvalidURL | str):
            return NotFound(f"{doing}: it is not a valid URL.")
        if isinstance(cause, OSError | http.client.HTTPException):
            return TransientError(f"{doing}: {str(cause) or type(cause).__name__}")
        return explain(error, doing)


def _version(response: http.client.HTTPResponse) -> str:
    return response.headers.get("ETag") or response.headers.get("Last-Modified") or ""


def _total_size(response: http.client.HTTPResponse) -> int | None:
    if response.status == 206:
        text = response.headers.get("Content-Range", "").rpartition("/")[2]
    else:
        text = response.headers.get("Content-Length", "")
    return int(text) if text.isdigit() else None


def _range_start(response: http.client.HTTPResponse) -> int:
    if response.status != 206:
        return 0
    return int(response.headers["Content-Range"].removeprefix("bytes ").partition("-")[0])
