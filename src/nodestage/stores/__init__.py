"""Reading sources and writing `output`, wherever they are."""

from __future__ import annotations

from nodestage.protocol.job import Location
from nodestage.protocol.timing import Timing
from nodestage.stores.base import FileInfo, Listing, Store, WritableStore
from nodestage.stores.cloud_options import AZURE_SCHEMES, GCS_SCHEMES

__all__ = ["FileInfo", "Listing", "Store", "WritableStore", "open_store", "scheme_of"]

_DEFAULT_TIMING = Timing()


def scheme_of(url: str) -> str:
    """Return `s3` for `s3://b/k`, `zip` for `zip://f::s3://b/k`, and nothing for a path."""
    head, separator, _ = url.partition("://")
    return head.lower() if separator and "/" not in head else ""


def open_store(location: Location, timing: Timing = _DEFAULT_TIMING) -> Store:
    """Open a path or a URL.

    HTTP, S3, GCS and Azure have drivers that travel to the nodes. fsspec has the rest.
    """
    scheme = scheme_of(location.url)
    if not scheme:
        from nodestage.stores.local import LocalStore

        return LocalStore(location.url)
    if scheme in ("http", "https"):
        from nodestage.stores.http import HttpStore

        return HttpStore(location, timing.http_silence_s)
    if scheme in ("s3", "s3a", *GCS_SCHEMES, *AZURE_SCHEMES):
        try:
            from nodestage.stores.objects import open_objects
        except ImportError:
            pass  # The shipped driver does not fit this node, which may have fsspec's instead.
        else:
            if store := open_objects(scheme, location, timing.object_silence_s):
                return store
    from nodestage.stores.generic import FsspecStore

    return FsspecStore(location)
