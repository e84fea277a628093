"""The requests to S3 that the driver has no call for."""

from __future__ import annotations

import hashlib
import hmac
import time
from collections.abc import Iterator
from urllib.parse import quote, unquote_plus, urlsplit
from xml.etree import ElementTree

from nodestage.errors import NodestageError
from nodestage.stores.base import FileInfo
from nodestage.stores.driver_settings import DriverSettings
from nodestage.stores.retries import retrying
from nodestage.stores.web import explain_web_error, request

_EMPTY_SHA256 = hashlib.sha256().hexdigest()


class S3Requests:
    def __init__(self, url: str, region: str, settings: DriverSettings, silence_s: float) -> None:
        """`url` is the bucket's."""
        self._url = url
        self._region = region
        self._settings = settings
        self._silence_s = silence_s

    def region(self) -> str | None:
        """Ask where the bucket is. S3 tells anyone, even as it refuses."""
        with request("HEAD", self._url, {}, self._silence_s, self._settings.verify) as answer:
            if answer.status == 429 or answer.status >= 500:
                answer.require_success(f"Cannot find the region of {self._url}")
            return answer.headers.get("x-amz-bucket-region")

    def objects(self, prefix: str) -> Iterator[FileInfo]:
        """List keys as they are. The driver refuses a whole page for one that is no plain path."""
        query = {"list-type": "2", "encoding-type": "url", "prefix": prefix}
        while True:
            page = retrying(lambda: self._get(query))
            decode = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
            for item in page.iterfind("{*}Contents"):
                key, size, etag = (item.findtext(f"{{*}}{n}", "") for n in ("Key", "Size", "ETag"))
                yield FileInfo(decode(key), int(size), etag)
            if not (token := page.findtext("{*}NextContinuationToken")):
                return
            query["continuation-token"] = token

    def _get(self, query: dict[str, str]) -> ElementTree.Element:
        text = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(query.items()))
        headers, doing = self._signed(text), f"Cannot list {self._url}"
        try:
            url = f"{self._url}?{text}"
            with request("GET", url, headers, self._silence_s, self._settings.verify) as answer:
                answer.require_success(doing)
                return ElementTree.fromstring(answer.body.read())
        except NodestageError:
            raise
        except Exception as error:
            raise explain_web_error(error, doing) from error

    def _signed(self, query: str) -> dict[str, str]:
        """Return the headers of AWS's Signature Version 4, for a GET of the bucket."""
        if not self._settings.credential:
            return {}
        keys, parts = self._settings.credential().values, urlsplit(self._url)
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        headers = {"host": parts.netloc, "x-amz-content-sha256": _EMPTY_SHA256, "x-amz-date": now}
        if self._settings.config.get("request_payer"):
            headers["x-amz-request-payer"] = "requester"
        if "token" in keys:
            headers["x-amz-security-token"] = keys["token"]
        names, lines = ";".join(headers), "".join(f"{k}:{v}\n" for k, v in headers.items())
        canonical = "\n".join(["GET", parts.path or "/", query, lines, names, _EMPTY_SHA256])
        scope = f"{now[:8]}/{self._region}/s3/aws4_request"
        digest = hashlib.sha256(canonical.encode()).hexdigest()
        signature = f"AWS4{keys['secret_access_key']}".encode()
        for text in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"):
            signature = hmac.digest(signature, text.encode(), "sha256")
        return headers | {
            "authorization": f"AWS4-HMAC-SHA256 Credential={keys['access_key_id']}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        }
