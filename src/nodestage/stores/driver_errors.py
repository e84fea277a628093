"""Giving obstore's errors a type.

The driver has one exception class for most failures, with no status and no cause but in its text.
This is the only code that reads that text.
"""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass


class DriverFault(enum.Enum):
    """A failure for which the server sent no error status."""

    NO_CERTIFICATES = enum.auto()  # the node has no CA certificates, as in a minimal image
    BAD_CERTIFICATE = enum.auto()
    REDIRECT = enum.auto()
    NO_CREDENTIALS = enum.auto()  # the driver's last resort, the instance's own, failed too


@dataclass(frozen=True)
class DriverError:
    message: str
    status: int | None  # of HTTP
    code: str | None  # the store's own, such as `NoSuchBucket`
    fault: DriverFault | None

    @classmethod
    def of(cls, error: Exception) -> DriverError:
        whole = str(error)
        message = whole.partition("\n\nDebug source")[0]
        status = re.search(r"non-2xx status code: (\d{3})", whole)
        code = re.search(r"<Code>(\w+)</Code>", message)
        matches = {
            DriverFault.NO_CERTIFICATES: "No CA certificates" in whole,
            DriverFault.BAD_CERTIFICATE: "InvalidCertificate" in whole,
            DriverFault.REDIRECT: "redirect" in message.lower(),
            DriverFault.NO_CREDENTIALS: "/latest/api/token" in message,
        }
        fault = next((fault for fault, found in matches.items() if found), None)
        return cls(message, int(status[1]) if status else None, code[1] if code else None, fault)
