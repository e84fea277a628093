"""Giving obstore's errors a type.

The driver has one exception class for most failures, with no status and no cause but in its text.
This is the only code that reads that text.
"""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

from nodestage.errors import NodestageError, TransientError
from nodestage.stores.base import status_error

# Where AWS, Azure and Google give a machine its own credentials.
_OWN_ROLE_PATHS = ("/latest/api/token", "/metadata/identity/", "/computeMetadata/")
_FROM_OUR_PROVIDER = re.compile(
    r"External \w+ credential provider: (?P<kind>\w+): (?P<text>.*)", re.S
)
_ARCHIVED = ("InvalidObjectState", "BlobArchived")
_HOW_TO_LOG_IN = {
    "S3Store": "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or `anon: true` in "
    "`storage_options` for a public bucket.",
    "GCSStore": "Name a file of credentials in GOOGLE_APPLICATION_CREDENTIALS, or set "
    "`token: anon` in `storage_options` for a public bucket.",
    "AzureStore": "The nodes cannot use `az login`. Give `sas_token`, `account_key` or "
    "`connection_string` in `storage_options`, or give the nodes a managed identity.",
}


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
            DriverFault.NO_CREDENTIALS: any(path in message for path in _OWN_ROLE_PATHS),
        }
        fault = next((fault for fault, found in matches.items() if found), None)
        return cls(message, int(status[1]) if status else None, code[1] if code else None, fault)

    @property
    def may_be_the_region(self) -> bool:
        """Whether S3 might answer so for a bucket elsewhere. An answer to HEAD has no code."""
        codes = (None, "AuthorizationHeaderMalformed", "InvalidRegion")
        return self.fault is DriverFault.REDIRECT or (self.status == 400 and self.code in codes)

    def explained(self, driver: str, doing: str) -> NodestageError | None:
        """Return the error for the user, if the cause is known."""
        if ours := _FROM_OUR_PROVIDER.search(self.message):
            kind = TransientError if ours["kind"] == TransientError.__name__ else NodestageError
            return kind(f"{doing}: {ours['text']}")
        if self.fault is DriverFault.NO_CREDENTIALS:
            return NodestageError(f"{doing}: no credentials were found. {_HOW_TO_LOG_IN[driver]}")
        if self.code in _ARCHIVED:
            return NodestageError(
                f"{doing}: it is in an archive tier, such as Glacier. Restore it first, or name "
                "it in `exclude`."
            )
        if self.code in ("ExpiredToken", "TokenRefreshRequired"):
            return TransientError(
                f"{doing}: the temporary credentials have expired. Run the job with new ones. "
                "Those of an AWS profile are renewed for as long as the flow runs."
            )
        if self.code == "RequestTimeout":
            return TransientError(f"{doing}: the server timed out.")
        if self.status:
            return status_error(self.status, doing, f"({self.code})" if self.code else "")
        if driver == "S3Store" and self.fault is DriverFault.REDIRECT:
            return NodestageError(f"{doing}: the bucket is in another region. Set AWS_REGION.")
        if self.fault is DriverFault.BAD_CERTIFICATE:
            return NodestageError(f"{doing}: bad certificate. Name your CA in AWS_CA_BUNDLE.")
        return None
