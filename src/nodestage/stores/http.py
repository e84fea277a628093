"""A file on a web server, or a folder behind its index pages."""

from __future__ import annotations

import base64
import contextlib
import copy
import functools
from collections.abc import Generator, Iterator
from html.parser import HTMLParser
from urllib.parse import quote, unquote, urljoin, urlsplit, urlunsplit

from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.job import Location
from nodestage.protocol.peers import ListingDetails
from nodestage.protocol.timing import Timing
from nodestage.stores import web_headers
from nodestage.stores.base import EVERYTHING, FileInfo, Listing, Search, Store, between
from nodestage.stores.concurrency import concurrency_of
from nodestage.stores.retries import retrying
from nodestage.stores.web import Answer, WebClient, explain_web_error
from nodestage.system.parallel import in_parallel
from nodestage.system.redaction import public_url

_DEEPEST_FOLDER = 64
_CHUNK_BYTES = 256 << 10  # a slow server still shows progress
_MIRROR_TRIES = 8
_NO_HEAD = (400, 401, 403, 404, 405, 501)  # such as from a URL that is signed for GET alone


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found += [value for name, value in attrs if name == "href" and value]


class HttpStore(Store):
    is_web = True
    shortest_span_bytes = 8 << 20

    def __init__(self, location: Location, timing: Timing, most_requests: int = 16) -> None:
        parts = urlsplit(location.url)
        options = {**location.options.get("client_kwargs", {}), **location.options}
        headers = {str(k): str(v) for k, v in options.get("headers", {}).items()}
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
        host, path = parts.netloc.rpartition("@")[2], quote(parts.path, safe="/%:@!$&'()*+,;=~")
        self._root = urlunsplit((parts.scheme, host, path, "", ""))
        self._query = f"?{parts.query}" if parts.query else ""
        self.url = public_url(self._root.rstrip("/") + self._query)
        self.concurrency = concurrency_of(host, most_requests)
        silence_s = float(options.get("timeout", timing.http_silence_s))
        self.client = WebClient(self._root, headers, self.concurrency, silence_s, timing.throttle_s)
        self._targets: dict[str, str] = {}  # where large files' URLs have led
        self._dates: dict[str, str] = {}  # as listed, by URL

    @property
    def basename(self) -> str:
        name = unquote(urlsplit(self._root).path.rstrip("/").rpartition("/")[2])
        return name.replace("/", "_") if name not in ("", ".", "..") else "download"

    def at(self, path: str) -> HttpStore:
        inner = copy.copy(self)
        inner._root = self._address(path)
        inner.url = public_url(inner._root.rstrip("/") + self._query)
        return inner

    def _address(self, path: str) -> str:
        quoted = quote(path, errors="surrogateescape")
        return f"{self._root.rstrip('/')}/{quoted}" if path else self._root

    @contextlib.contextmanager
    def _open(self, method: str, path: str, byte_range: str = "") -> Generator[Answer]:
        """Ask for a file. A large one's redirect is followed once, and again when it lapses."""
        url = self._address(path) + self._query
        if target := self._targets.get(url):
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(KeyError):
                    del self._targets[url]  # until it has answered
                if (
                    answer := stack.enter_context(self.client.open(method, target, byte_range))
                ).status < 300:
                    self._targets[url] = target
                    yield answer
                    return
        with self.client.open(method, url, byte_range) as answer:
            if answer.status == 206 and answer.url != url:
                self._targets[url] = answer.url
            yield answer

    def _head(self, path: str) -> Answer:
        def ask() -> Answer:
            with self._errors("read", path):
                for method, byte_range in (("HEAD", ""), ("GET", "0-0"), ("GET", "")):
                    with self.client.open(
                        method, self._address(path) + self._query, byte_range
                    ) as answer:
                        if answer.status not in (_NO_HEAD if method == "HEAD" else [416]):
                            break
                answer.require_success(f"Cannot read {self.url_of(path)}")
                return answer

        return retrying(ask) if path else ask()  # a whole listing is tried again by its caller

    def scan(self, search: Search = EVERYTHING) -> Listing:
        answers = {"": (first := self._head(""))}
        if web_headers.is_page(first) and urlsplit(first.url).path[-1:] in ("/", ""):
            paths = list(self._walk("", search))
            answers = dict(
                zip(paths, in_parallel(self._head, paths, self.concurrency.most), strict=True)
            )
        listing, lacks_ranges = Listing([], []), False
        for path, answer in answers.items():
            encoded = web_headers.is_encoded(answer, path or self.basename)
            lacks_ranges |= encoded or not web_headers.has_ranges(answer)
            size = None if encoded else web_headers.total_size(answer)
            listing.files.add(path, size, web_headers.version(answer))
        name = web_headers.file_name(first) if "" in answers and "." not in self.basename else ""
        listing.details = ListingDetails(
            file_name="" if name == self.basename else name,
            checksums={p: sum_ for p, a in answers.items() if (sum_ := web_headers.checksum(a))},
            dates={p: date for p, a in answers.items() if (date := a.headers.get("Last-Modified"))},
            lacks_ranges=lacks_ranges,
        )
        return listing

    def store_for(self, details: ListingDetails) -> Store:
        self._dates |= {self._address(path): date for path, date in details.dates.items()}
        return super().store_for(details)

    def _walk(self, folder: str, search: Search) -> Iterator[str]:
        if folder.count("/") > _DEEPEST_FOLDER:
            raise NodestageError(f"The index pages under {self.url} loop. Use an archive instead.")
        for name in retrying(functools.partial(self._names_on_page, folder)):
            if search.wants(path := folder + name):
                yield from self._walk(path, search) if name.endswith("/") else [path]

    def _names_on_page(self, folder: str) -> list[str]:
        links = _Links()
        with self._errors("list", folder), self._open("GET", folder) as answer:
            answer.require_success(f"Cannot list {self.url_of(folder)}")
            links.feed(answer.body.read(decode_content=True).decode(errors="replace"))
            here = answer.url.partition("?")[0].rstrip("/") + "/"
        prefix = unquote(here, errors="surrogateescape")
        names = set()
        for link in links.found:
            target = urljoin(here, link).partition("#")[0].partition("?")[0]
            target = unquote(target, errors="surrogateescape")
            name = target.removeprefix(prefix)
            if name != target and "/" not in name[:-1] and name.rstrip("/") not in ("", ".", ".."):
                names.add(name)
        return sorted(names)

    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        whole = file.size is None or (start == 0 and end in (None, file.size))
        byte_range = "" if whole else f"{start}-{'' if end is None else end - 1}"
        with self._errors("read", file.path):
            for _ in range(_MIRROR_TRIES):
                with self._open("GET", file.path, byte_range) as answer:
                    answer.require_success(f"Cannot read {self.url_of(file.path)}")
                    encoded = web_headers.is_encoded(answer, file.path or self.basename)
                    size = None if encoded else web_headers.total_size(answer)
                    if None not in (size, file.size) and size != file.size:
                        break
                    if encoded and answer.status == 206:
                        byte_range = ""  # a part of a compressed stream is of no use
                    elif self._is_as_listed(file, answer):
                        yield from self._content(file, answer, start, end, encoded)
                        return
                    # The next request may reach the mirror that was listed.
                    self._targets.pop(self._address(file.path) + self._query, None)
                    answer.body.close()
        raise self.changed(file.path)

    def _is_as_listed(self, file: FileInfo, answer: Answer) -> bool:
        """Compare versions. Mirrors give one file different ETags, but keep its date."""
        version, date = web_headers.version(answer), answer.headers.get("Last-Modified")
        if file.version and version and version != file.version:
            return date is not None and date == self._dates.get(self._address(file.path))
        return True

    def _content(
        self, file: FileInfo, answer: Answer, start: int, end: int | None, encoded: bool
    ) -> Iterator[bytes]:
        at = web_headers.range_start(answer)
        if at > start:
            raise TransientError(f"{self.url_of(file.path)} sent a range nobody asked for.")
        chunks = answer.body.stream(_CHUNK_BYTES, decode_content=encoded)
        # A server that ignores ranges sends it all.
        return between(chunks, start - at, None if end is None else end - at)

    def _explain(self, error: Exception, doing: str) -> NodestageError:
        return explain_web_error(error, doing)
