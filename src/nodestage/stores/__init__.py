"""Reading sources and writing `output`, wherever they are."""

from __future__ import annotations

import dataclasses

from nodestage.protocol.job import Location
from nodestage.protocol.timing import Timing
from nodestage.stores import patterns
from nodestage.stores.base import FileInfo, Listing, Source, Store, WritableStore
from nodestage.stores.chosen import ChosenFiles, Pattern, WebFiles
from nodestage.stores.cloud_options import AZURE_SCHEMES, GCS_SCHEMES
from nodestage.stores.hub_names import HubName

__all__ = [
    "FileInfo",
    "Listing",
    "Source",
    "Store",
    "WritableStore",
    "open_source",
    "open_store",
    "scheme_of",
]

S3_SCHEMES = ("s3", "s3a")
_DEFAULT_TIMING = Timing()


def scheme_of(url: str) -> str:
    """Return `s3` for `s3://b/k`, `zip` for `zip://f::s3://b/k`, and nothing for a path."""
    head, separator, _ = url.partition("://")
    return head.lower() if separator and "/" not in head else ""


def open_source(location: Location, timing: Timing = _DEFAULT_TIMING) -> Source:
    """Open a dataset's source, which may also be a list, a glob or a brace range."""

    def open_url(url: str) -> Store:
        return open_store(dataclasses.replace(location, url=url, more=[]), timing)

    if location.more:
        return (WebFiles if patterns.is_web(location.url) else ChosenFiles)(location.urls, open_url)
    if patterns.has_pattern(location.url):
        return Pattern(location.url, open_url)
    return open_url(location.url)


def open_store(location: Location, timing: Timing = _DEFAULT_TIMING) -> Store:
    """Open a path or a URL.

    HTTP, the Hub, S3, GCS and Azure have drivers that travel to the nodes. fsspec has the rest.
    """
    scheme = scheme_of(location.url)
    if not scheme:
        from nodestage.stores.local import LocalStore

        return LocalStore(location.url)
    if patterns.is_web(location.url):
        from nodestage.stores.http import HttpStore

        return HttpStore(location, timing)
    if name := HubName.of(location.url):
        from nodestage.stores.hub import HubStore

        return HubStore(location, name, timing)
    if scheme in (*S3_SCHEMES, *GCS_SCHEMES, *AZURE_SCHEMES):
        try:
            from nodestage.stores.objects import open_objects
        except ImportError:
            pass  # The shipped driver does not fit this node, which may have fsspec's instead.
        else:
            if store := open_objects(scheme, location, timing.object_silence_s):
                return store
    from nodestage.stores.generic import FsspecStore

    return FsspecStore(location)
