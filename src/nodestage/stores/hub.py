"""A repository on the Hugging Face Hub, at one commit. It needs none of the Hub's packages."""

from __future__ import annotations

import copy
import functools
import json
import os
import re
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from nodestage.errors import NodestageError, NotFound, Refused
from nodestage.protocol.job import Location
from nodestage.protocol.peers import ListingDetails
from nodestage.protocol.timing import Timing
from nodestage.stores.base import EVERYTHING, FileInfo, Listing, Search, Store
from nodestage.stores.http import HttpStore
from nodestage.stores.hub_names import HubName, saved_token
from nodestage.stores.retries import retrying
from nodestage.stores.web import Answer, explain_web_error

_MOST_REQUESTS = 64
_NEXT_PAGE = re.compile(r'<([^>]+)>\s*;\s*rel="next"')


class _Entry(NamedTuple):
    size: int
    blob: str  # Git's name for the file, or for a large one's pointer
    checksum: str | None


def _entry(listed: dict[str, Any]) -> _Entry:
    """Read a file's entry. A gated repository may hide a large file's checksum."""
    checksum: str | None = f"git:{listed['oid']}"
    if large := listed.get("lfs"):
        checksum = f"sha256:{large['oid']}" if re.fullmatch(r"[0-9a-f]{64}", large["oid"]) else None
    return _Entry(listed["size"], listed["oid"], checksum)


class HubStore(Store):
    """It lists once, so one run sees one commit."""

    shortest_span_bytes = HttpStore.shortest_span_bytes

    def __init__(self, location: Location, name: HubName, timing: Timing) -> None:
        options = location.options
        self.url = location.url.rstrip("/")
        self._name, self._path, self._commit = name, name.path, ""
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT")
        self._endpoint = (endpoint or "https://huggingface.co").rstrip("/")
        token = options.get("token", True)
        self._token = saved_token() if token is True or token is None else token
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        site = Location(self._endpoint, {"headers": headers})
        self._site = HttpStore(site, timing, _MOST_REQUESTS)
        self.concurrency = self._site.concurrency
        self._tree = functools.cache(self._list)

    @property
    def identity(self) -> str:
        return f"{self.url} at [None, None, None]"  # as caches that fsspec's driver filled have it

    @property
    def basename(self) -> str:
        return self._path.rpartition("/")[2] or self._name.name.rpartition("/")[2]

    def at(self, path: str) -> HubStore:
        inner = copy.copy(self)
        inner.url, inner._path = self.url_of(path), f"{self._path}/{path}".strip("/")
        return inner

    def store_for(self, details: ListingDetails) -> HubStore:
        pinned = copy.copy(self)
        pinned._commit = details.commit
        return pinned

    def scan(self, search: Search = EVERYTHING) -> Listing:
        commit, entries = self._tree()
        prefix = f"{self._path}/".lstrip("/")
        inside = {path[len(prefix) :]: e for path, e in entries.items() if path.startswith(prefix)}
        found = {"": entries[self._path]} if self._path in entries else inside
        if not found:
            raise NotFound(f"There is nothing at {self.url}, in commit {commit}. Check the path.")
        wanted = {path: entry for path, entry in found.items() if search.wants(path)}
        listing = Listing((FileInfo(path, e.size, e.blob) for path, e in wanted.items()), [])
        checksums = {path: entry.checksum for path, entry in wanted.items() if entry.checksum}
        listing.details = ListingDetails(commit=commit, checksums=checksums)
        return listing

    def _list(self) -> tuple[str, dict[str, _Entry]]:
        name = self._name
        api = f"{self._endpoint}/api/{name.kind}/{name.name}"
        (about,) = self._pages(f"{api}/revision/{quote(name.revision, safe='')}")
        if not re.fullmatch(r"[0-9a-f]{40}", commit := str(about.get("sha"))):
            raise NodestageError(f"{self._endpoint} names no commit for {self.url}. Is it the Hub?")

        def files_in(folder: str, query: str) -> dict[str, _Entry]:
            pages = self._pages(f"{api}/tree/{commit}/{quote(folder)}".rstrip("/") + query)
            return {e["path"]: _entry(e) for page in pages for e in page if e["type"] == "file"}

        try:
            return commit, files_in(name.path, "?recursive=true")
        except NotFound:  # it may be a file
            return commit, files_in(name.path.rpartition("/")[0], "")

    def _pages(self, url: str) -> Iterator[Any]:
        def get() -> tuple[Any, str]:
            with self._errors("list"), self._site.client.open("GET", url) as answer:
                self._require_success(answer)
                following = _NEXT_PAGE.search(answer.headers.get("Link", ""))
                page = json.loads(answer.body.read(decode_content=True))
                return page, following[1] if following else ""

        while url:
            page, url = retrying(get)
            yield page

    def _require_success(self, answer: Answer) -> None:
        code, name = answer.headers.get("X-Error-Code"), self._name
        if code == "RevisionNotFound":
            raise NotFound(f"{name.name} has no branch, tag or commit {name.revision}. Check it.")
        if code == "RepoNotFound" or answer.status in (401, 403):
            hint = " A dataset's URL begins with hf://datasets/." * name.is_model
            raise NodestageError(
                f"{urlsplit(self._endpoint).hostname} has no {name.name} among its {name.kind}, or "
                f"does not show it {self._with_this_token}.{hint}"
            )
        answer.require_success(f"Cannot list {self.url}")

    @property
    def _with_this_token(self) -> str:
        if self._token:
            return "to this token. Check the name and the token's rights, and accept any terms"
        return "without a token. Check the name, accept any terms on its page, and set HF_TOKEN"

    def read(self, file: FileInfo, start: int, end: int | None) -> Generator[bytes]:
        name = self._name
        repository = name.name if name.is_model else f"{name.kind}/{name.name}"
        parts = (repository, "resolve", self._commit or name.revision, self._path, file.path)
        remote = FileInfo("/".join(filter(None, parts)), file.size, "")
        try:
            yield from self._site.read(remote, start, end)
        except Refused as error:
            raise NodestageError(
                f"{name.name} is gated, and does not give its files {self._with_this_token}."
            ) from error

    def _explain(self, error: Exception, doing: str) -> NodestageError:
        return explain_web_error(error, doing)
