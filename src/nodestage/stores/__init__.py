"""Reading sources and writing `output`, wherever they are."""

from __future__ import annotations

from nodestage.stores.base import FileInfo, Listing, Store, WritableStore
from nodestage.wire import Location

__all__ = ["FileInfo", "Listing", "Store", "WritableStore", "open_store", "scheme_of"]


def scheme_of(url: str) -> str:
    """`s3` for `s3://b/k`, `zip` for `zip://f::s3://b/k`, and nothing for a path."""
    head, separator, _ = url.partition("://")
    return head.lower() if separator and "/" not in head else ""


def open_store(location: Location) -> Store:
    """Paths, HTTP and S3 have drivers that travel to the nodes. All else goes through fsspec."""
    scheme = scheme_of(location.url)
    if not scheme:
        from nodestage.stores.local import LocalStore

        return LocalStore(location.url)
    if scheme in ("http", "https"):
        from nodestage.stores.http import HttpStore

        return HttpStore(location)
    if scheme in ("s3", "s3a"):
        try:
            from nodestage.stores.s3 import S3Store
        except ImportError:
            pass  # The shipped driver does not fit this node, which may have s3fs instead.
        else:
            return S3Store(location)
    from nodestage.stores.generic import FsspecStore

    return FsspecStore(location)
