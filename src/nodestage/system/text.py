"""Turning the bytes of a file that a user wrote into text. It is the only code that does so.

The standard library tells the encoding, by the byte order mark or by where the zero bytes are.
Statistical detectors, such as chardet and charset-normalizer, misread or refuse short files: a
label can be two bytes long.
"""

from __future__ import annotations

import json


def decode_unicode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a mark. Raises UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))


def decode_utf8(data: bytes) -> str:
    """Decode a value whose format fixes it as UTF-8. Bytes that are not become U+FFFD."""
    return data.decode(errors="replace")


def decode_text(data: bytes) -> str:
    """Decode any form of Unicode, or else Windows-1252, which Excel and Notepad save."""
    try:
        return decode_unicode(data)
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
