"""Requests to web servers: on kept connections, through redirects, and within rate limits."""

from __future__ import annotations

import contextlib
import email.utils
import functools
import re
import ssl
import time
import urllib.request
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3.exceptions import HTTPError, LocationValueError

from nodestage import __version__
from nodestage.errors import NodestageError, NotFound, Throttled, TransientError, explain
from nodestage.stores.base import status_error
from nodestage.stores.concurrency import Concurrency
from nodestage.system.deadline import Deadline
from nodestage.system.units import format_seconds

_MOST_REDIRECTS = 10
_MOST_CONNECTIONS = 256  # kept open, to each host
_MOST_DRAINED_BYTES = 64 << 10  # of a body that is not wanted, to keep its connection
_LONGEST_GUESSED_PAUSE_S = 60.0


@dataclass(frozen=True)
class Answer:
    url: str  # after redirects
    body: urllib3.BaseHTTPResponse

    @property
    def status(self) -> int:
        return self.body.status

    @property
    def headers(self) -> Mapping[str, str]:
        return self.body.headers

    def require_success(self, doing: str) -> None:
        if self.status >= 300:
            raise status_error(self.status, doing, self.body.reason or "")


@functools.cache
def _tls(verify: bool | str) -> ssl.SSLContext:
    """Make the settings once for all connections, as loading certificates is slow."""
    context = ssl.create_default_context()
    if isinstance(verify, str):
        context.load_verify_locations(verify)
    elif not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


@functools.cache
def _pool(scheme: str, host: str, verify: bool | str) -> urllib3.PoolManager:
    context = _tls(verify) if scheme == "https" else None
    proxy = urllib.request.getproxies().get(scheme)
    if not proxy or urllib.request.proxy_bypass(host):
        return urllib3.PoolManager(maxsize=_MOST_CONNECTIONS, ssl_context=context)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = unquote(urlsplit(proxy).netloc.rpartition("@")[0])
    headers = urllib3.make_headers(proxy_basic_auth=login) if login else None
    return urllib3.ProxyManager(
        proxy, proxy_headers=headers, maxsize=_MOST_CONNECTIONS, ssl_context=context
    )


@contextlib.contextmanager
def request(
    method: str, url: str, headers: Mapping[str, str], silence_s: float, verify: bool | str = True
) -> Generator[Answer]:
    """Make one request, and yield its answer with the body still to be read."""
    parts = urlsplit(url)
    body = _pool(parts.scheme, parts.netloc, verify).urlopen(
        method,
        url,
        headers={"User-Agent": f"nodestage/{__version__}", **headers},
        timeout=silence_s,
        retries=False,
        redirect=False,
        preload_content=False,
        decode_content=False,
    )
    try:
        yield Answer(url, body)
        if body.length_remaining is not None and body.length_remaining <= _MOST_DRAINED_BYTES:
            body.drain_conn()
    finally:
        body.close()  # only a connection with a body left on it
        body.release_conn()


class WebClient:
    """Makes one site's requests. The job's headers go to that site, and to no other."""

    def __init__(
        self,
        site: str,
        headers: dict[str, str],
        concurrency: Concurrency,
        silence_s: float,
        throttle_s: float,
    ) -> None:
        self._site = urlsplit(site)
        self._headers = headers
        self._concurrency = concurrency
        self._silence_s = silence_s
        self._throttle_s = throttle_s
        self._refused: Deadline | None = None  # since the last answer that was no rate limit

    @contextlib.contextmanager
    def open(self, method: str, url: str, byte_range: str = "") -> Generator[Answer]:
        """Follow redirects, and yield the last answer. Raises Throttled at a rate limit."""
        if left_s := self._concurrency.pause.remaining_s:
            raise self._throttled(left_s)
        for _ in range(_MOST_REDIRECTS):
            headers = {"Range": f"bytes={byte_range}"} if byte_range else {}
            headers |= self._headers if self._is_own(url) else {}
            began = time.monotonic()
            with request(method, url, headers, self._silence_s) as answer:
                self._obey_rate_limit(answer)
                if not (target := answer.body.get_redirect_location()):
                    self._refused = None
                    self._concurrency.answered_after(time.monotonic() - began)
                    yield answer
                    return
            url = urljoin(url, target)
        raise NodestageError(
            f"{self._site.hostname} redirects without end, as if it wanted a login or a cookie. "
            "Give one in the `headers` of `storage_options`."
        )

    def _is_own(self, url: str) -> bool:
        parts = urlsplit(url)
        return parts.netloc == self._site.netloc and parts.scheme in (self._site.scheme, "https")

    def _obey_rate_limit(self, answer: Answer) -> None:
        wait_s = _asked_pause_s(answer.headers)
        if not (answer.status == 429 or (answer.status == 503 and wait_s)):
            return
        refused = self._refused = self._refused or Deadline(self._throttle_s)
        wait_s = wait_s or min(max(refused.elapsed_s, 1.0), _LONGEST_GUESSED_PAUSE_S)
        if wait_s > refused.remaining_s:
            self._refused = None
            raise NodestageError(
                f"{self._site.hostname} limits its requests, and would hold these up for over "
                f"{format_seconds(self._throttle_s)}. Run again later, or with a login that has "
                "a higher limit. What was copied is kept."
            )
        self._concurrency.throttle(wait_s)
        raise self._throttled(wait_s)

    def _throttled(self, wait_s: float) -> Throttled:
        said = f"{self._site.hostname} wants no request for {format_seconds(wait_s)}."
        return Throttled(said, wait_s)


def _asked_pause_s(headers: Mapping[str, str]) -> float:
    """Read `Retry-After`, in seconds or as a date, or else the Hub's `RateLimit`."""
    text = headers.get("Retry-After", "").strip()
    if text.isdecimal():
        return float(text)
    if until := email.utils.parsedate_tz(text):
        now = email.utils.parsedate_tz(headers.get("Date", ""))
        since = email.utils.mktime_tz(now) if now else time.time()
        return max(email.utils.mktime_tz(until) - since, 0.0)
    reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return float(reset[1]) if reset else 0.0


def explain_web_error(error: Exception, doing: str) -> NodestageError:
    cause = next((each for each in reversed(error.args) if isinstance(each, Exception)), error)
    if isinstance(cause, ssl.SSLCertVerificationError):
        return NodestageError(f"{doing}: {cause}. Name your CA's file in SSL_CERT_FILE.")
    if isinstance(error, LocationValueError):
        return NotFound(f"{doing}: it is not a valid URL.")
    if isinstance(error, HTTPError | OSError):
        return TransientError(f"{doing}: {error.__cause__ or cause}")
    return explain(error, doing)
