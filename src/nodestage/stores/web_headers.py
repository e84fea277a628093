"""What a web server's headers say about a file."""

from __future__ import annotations

import base64
import binascii
import email.policy
import re
from urllib.parse import unquote

from nodestage.stores.web import Answer

_DIGEST = re.compile(r"\b(sha-256|md5)=:?([A-Za-z0-9+/]+=*)", re.IGNORECASE)
_DIGEST_BYTES = {"sha256": 32, "md5": 16}


def version(answer: Answer) -> str:
    return answer.headers.get("ETag") or answer.headers.get("Last-Modified") or ""


def total_size(answer: Answer) -> int | None:
    if answer.status == 206:
        text = answer.headers.get("Content-Range", "").rpartition("/")[2]
    else:
        text = answer.headers.get("Content-Length", "")
    return int(text) if text.isdecimal() else None


def range_start(answer: Answer) -> int:
    if answer.status != 206:
        return 0
    return int(answer.headers["Content-Range"].removeprefix("bytes ").partition("-")[0])


def has_ranges(answer: Answer) -> bool:
    return answer.status == 206 or answer.headers.get("Accept-Ranges") == "bytes"


def is_page(answer: Answer) -> bool:
    return answer.headers.get("Content-Type", "").lower().startswith("text/html")


def is_encoded(answer: Answer, name: str) -> bool:
    """Whether the body is the file compressed. Some servers say that of every `.gz` file."""
    encoding = answer.headers.get("Content-Encoding", "").lower()
    names = (name.lower(), file_name(answer).lower()) if encoding else ()
    is_own = any(each.endswith((".gz", ".tgz")) for each in names)
    return encoding in ("gzip", "x-gzip", "deflate") and not is_own


def file_name(answer: Answer) -> str:
    """Return the name under which a browser would save the file, without any folder."""
    header = answer.headers.get("Content-Disposition", "")
    parse = email.policy.default.header_factory
    if extended := re.search(r"filename\*=[^;]+", header):  # it beats the plain one
        name = str(
            parse("content-disposition", f"inline; {extended[0]}").params.get("filename", "")
        )
    else:
        name = unquote(parse("content-disposition", header).params.get("filename", ""))
    name = re.split(r"[/\\]", name)[-1].strip()
    return name if name.isprintable() and name not in (".", "..") else ""


def checksum(answer: Answer) -> str | None:
    """Return the whole file's checksum as `md5:HEX` or `sha256:HEX`, if one is published."""
    headers = answer.headers
    if "Content-Encoding" in headers or headers.get("X-Goog-Stored-Content-Encoding") == "gzip":
        return None  # it would be of the encoded bytes
    if found := re.fullmatch(r"(?i)md5:([0-9a-f]{1,32})", headers.get("OC-Checksum", "")):
        return f"md5:{found[1].lower().zfill(32)}"  # Zenodo's, which drops leading zeros
    texts = [headers.get(name, "") for name in ("Repr-Digest", "Digest", "X-Goog-Hash")]
    texts += [f"md5={headers.get('Content-MD5', '')}"] * (answer.status == 200)
    for algorithm, encoded in _DIGEST.findall(" ".join(texts)):
        algorithm = algorithm.lower().replace("-", "")
        try:
            if len(value := base64.b64decode(encoded)) == _DIGEST_BYTES[algorithm]:
                return f"{algorithm}:{value.hex()}"
        except binascii.Error:
            continue
    return None
