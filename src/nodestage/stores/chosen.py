"""A source that is a list of files, a glob or a brace range."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator
from typing import Any
from urllib.parse import unquote

from nodestage.errors import NodestageError, NotFound, TransientError
from nodestage.protocol.peers import ListingDetails
from nodestage.stores import patterns
from nodestage.stores.base import EVERYTHING, FileInfo, Listing, Search, Source, Store
from nodestage.stores.retries import retrying
from nodestage.system.parallel import in_parallel
from nodestage.system.redaction import public_url

Open = Callable[[str], Store]

_LISTED_AT_ONCE = 64


def describe_list(urls: list[str]) -> str:
    return public_url(urls[0]) + (f" and {len(urls) - 1} more" if urls[1:] else "")


def _shared_start(folders: list[list[str]]) -> list[str]:
    levels = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))
    return [names[0] for names in levels]


def _merged(listings: list[tuple[str, Listing]], **known: Any) -> ListingDetails:
    """Return the details of several listings as one, given where each lies."""
    lacks_ranges = any(listing.details.lacks_ranges for _, listing in listings)
    details = ListingDetails(lacks_ranges=lacks_ranges, **known)
    for folder, listing in listings:
        details.take_in(listing.details, folder)
    return details


def _scan_literally(store: Store, search: Search) -> Listing | None:
    """List a name that looks like a pattern. A web server has many ways to say that it is none."""
    try:
        return store.scan(search)
    except NodestageError as error:
        if isinstance(error, NotFound) or (store.is_web and not isinstance(error, TransientError)):
            return None
        raise


class Pattern(Source):
    """A URL that looks like a pattern. It is one unless something has that very name."""

    def __init__(self, url: str, open_url: Open) -> None:
        self._literal, self._chosen = open_url(url), ChosenFiles([url], open_url)
        self.url, self.is_local = self._literal.url, self._literal.is_local

    @property
    def identity(self) -> str:
        return self._literal.identity

    @property
    def basename(self) -> str:
        return self._literal.basename

    def scan(self, search: Search = EVERYTHING) -> Listing:
        if listing := _scan_literally(self._literal, search):
            return listing
        listing = self._chosen.scan(search)
        listing.details = dataclasses.replace(listing.details, is_pattern=True)
        return listing

    def store_for(self, details: ListingDetails) -> Store:
        return (self._chosen if details.is_pattern else self._literal).store_for(details)


class ChosenFiles(Source):
    """Files and folders of one store. They keep their paths from the folder that has them all."""

    def __init__(self, urls: list[str], open_url: Open) -> None:
        place, _, query = patterns.split_url(urls[0])
        paths = [patterns.split_url(url)[1].rstrip("/") for url in urls]
        shared = _shared_start([patterns.fixed_folders(path) for path in paths])
        self._root = open_url(f"{place}{'/'.join(shared)}/{query}")
        members = ["/".join(path.split("/")[len(shared) :]) for path in paths]
        self._members = list(map(unquote, members)) if self._root.is_web else members
        self.url, self.is_local = describe_list(urls), self._root.is_local

    @property
    def identity(self) -> str:
        return f"{sorted(self._members)} in {self._root.identity}"

    def store_for(self, details: ListingDetails) -> Store:
        return self._root.store_for(details)

    def scan(self, search: Search = EVERYTHING) -> Listing:
        at_once = min(self._root.concurrency.most, _LISTED_AT_ONCE)
        members = [each for member in self._members for each in self._written_out(member)]
        scan = functools.partial(self._scan_member, search)
        found = [scan(members[0]), *in_parallel(scan, members[1:], at_once)]
        files = {
            (path := f"{folder}/{file.path}".strip("/")): file._replace(path=path)
            for folder, listing in found
            for file in listing.files
        }
        whole = Listing(files.values(), [])
        whole.details = _merged(found, commit=found[0][1].details.commit)
        return whole

    def _written_out(self, member: str) -> list[str]:
        expanded = patterns.expand_braces(member)
        is_name = expanded == [member] or _scan_literally(self._root.at(member), EVERYTHING)
        return [member] if is_name else expanded

    def _scan_member(self, search: Search, member: str) -> tuple[str, Listing]:
        """Return the path that was listed for a member, and what of it belongs to the member."""

        def below(folder: str, glob: str = "") -> Search:
            return Search(
                lambda path: (
                    (not glob or patterns.matches(glob, path))
                    and search.wants(f"{folder}/{path}".lstrip("/"))
                )
            )

        if not patterns.has_glob(member):
            return member, retrying(lambda: self._root.at(member).scan(below(member)))
        if literal := _scan_literally(self._root.at(member), below(member)):
            return member, literal
        folder = "/".join(patterns.fixed_folders(member))
        glob = member[len(folder) :].lstrip("/")
        listing = retrying(lambda: self._root.at(folder).scan(below(folder, glob)))
        listing.files.keep(functools.partial(patterns.matches, glob))
        if not listing.files:
            raise NotFound(f"No file matches {self._root.url_of(member)}. Check the pattern.")
        return folder, listing


class WebFiles(Store):
    """A list of web addresses, on any hosts. Each file gets the name that a browser would give."""

    is_web = True

    def __init__(self, urls: list[str], open_url: Open) -> None:
        self.url = describe_list(urls)
        self._stores = [
            open_url(place + each + query)
            for place, path, query in map(patterns.split_url, urls)
            for each in patterns.expand_braces(path)
        ]
        self.concurrency = self._stores[0].concurrency
        self.shortest_span_bytes = self._stores[0].shortest_span_bytes
        self._members: dict[str, int] = {}

    @property
    def identity(self) -> str:
        return str([store.identity for store in self._stores])

    def at(self, path: str) -> Store:
        return self._stores[self._members[path]]

    def url_of(self, path: str) -> str:
        return self.at(path).url if path in self._members else self.url

    def store_for(self, details: ListingDetails) -> Store:
        self._members |= details.members
        for name, date in details.dates.items():
            self.at(name).store_for(ListingDetails(dates={"": date}))
        return super().store_for(details)

    def scan(self, search: Search = EVERYTHING) -> Listing:
        listings = in_parallel(lambda s: retrying(s.scan), self._stores, self.concurrency.most)
        names = self._names(listings)
        whole = Listing([], [])
        for store, name, listing in zip(self._stores, names, listings, strict=True):
            path, size, version = next(iter(listing.files), FileInfo("/", 0, ""))
            if path:
                raise NodestageError(f"{store.url} is a folder. Make it a dataset of its own.")
            whole.files.add(name, size, version)
        members = {name: index for index, name in enumerate(names)}
        whole.details = _merged(list(zip(names, listings, strict=True)), members=members)
        return whole

    def _names(self, listings: list[Listing]) -> list[str]:
        """Name the files. If two would be alike, all keep the folders that tell them apart."""
        pairs = zip(self._stores, listings, strict=True)
        names = [listing.details.file_name or store.basename for store, listing in pairs]
        if len(set(names)) < len(names):
            folders = [unquote(patterns.split_url(s.url)[1]).split("/")[:-1] for s in self._stores]
            shared = len(_shared_start(folders))
            names = ["/".join([*f[shared:], name]) for f, name in zip(folders, names, strict=True)]
        name, count = collections.Counter(names).most_common(1)[0]
        if count > 1:
            raise NodestageError(
                f"{count} files of {self.url} would be named {name}. Make them separate datasets."
            )
        return names

    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        return self.at(file.path).read(file._replace(path=""), start, end)
