"""Calling the API server through the official client, with plain JSON and bounded waits."""

from __future__ import annotations

import contextlib
import json
import random
import ssl
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

from kubernetes.stream.ws_client import create_websocket

from nodestage.clusters.kubernetes.login import Session, shared_login
from nodestage.errors import NodestageError, NotFound, Throttled, TransientError
from nodestage.protocol.codec import Json, digest
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline

T = TypeVar("T")

RIGHTS = "deployments/kubernetes/rbac.yaml has the rights needed."
_GROUPS = {"Job": "batch/v1", "Pod": "v1", "Event": "v1", "PersistentVolumeClaim": "v1"}


class Forbidden(NodestageError):
    """This account lacks a right, or a policy refuses the object."""


class Conflict(NodestageError):
    """The name is taken, or the object is no longer the one that was meant."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that led to it. The client wraps them, and drops their codes."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _refusal(error: Exception) -> tuple[int, Json]:
    """Return the HTTP status, or 0, and the Status object of a failed request or handshake."""
    status, body = getattr(error, "status", 0), getattr(error, "body", None)
    for each in _causes(error):
        if handshake := getattr(each, "status_code", None):
            status, body = handshake, getattr(each, "resp_body", None)
    said = body.decode(errors="replace") if isinstance(body, bytes) else body
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(found := json.loads(said or ""), dict) and "message" in found:
            return status or 0, found
    return status or 0, {"message": (said or str(getattr(error, "reason", error))).strip()}


def _is_logged_out(error: Exception) -> bool:
    """After a plugin fails the client sends no credential, and most servers then answer 403."""
    status, answer = _refusal(error)
    return status == 401 or (status == 403 and '"system:anonymous"' in answer["message"])


class Api:
    """Makes requests in one namespace."""

    def __init__(self, context: str | None, namespace: str | None, timing: Timing) -> None:
        self.login = shared_login(context, timing)
        self._timing = timing
        self._namespace = namespace
        self._clock_offset_s = 0.0

    @property
    def server(self) -> str:
        return str(self.login.session.settings.host)

    @property
    def identity(self) -> str:
        authority = self.login.session.settings.ssl_ca_cert
        return digest(Path(authority).read_text().split()) if authority else self.server

    @property
    def namespace(self) -> str:
        return self._namespace or self.login.session.namespace

    def now(self) -> float:
        """The time by the server's clock, which its timestamps follow."""
        return time.time() + self._clock_offset_s

    def get(self, path: str, *, patient: bool = True, **query: str) -> Json:
        """Read a path. Unless `patient`, it is asked once: a caller that polls will be back."""

        def ask() -> Json:
            return self._request("get", path, None, query)

        return self._patiently(ask) if patient else ask()

    def path(self, kind: str, group: str | None = None) -> str:
        group = group or _GROUPS[kind]
        return f"/api{'s' * ('/' in group)}/{group}/namespaces/{self.namespace}/{kind.lower()}s"

    def find(
        self, kind: str, group: str | None = None, *, patient: bool = True, **query: Any
    ) -> list[Json]:
        return items_of(kind, self.get(self.path(kind, group), patient=patient, **query))

    def create(self, item: Json) -> None:
        """Create an object. A misspelt field, as in an overlay, is refused and not dropped."""
        kind, group, metadata = item["kind"], item["apiVersion"], item["metadata"]
        path, query = self.path(kind, group), {"fieldValidation": "Strict"}
        try:
            self._patiently(lambda: self._request("post", path, item, query))
        except Conflict:
            # It is ours if a try got through and only its answer was lost.
            found = self.find(kind, group, fieldSelector=f"metadata.name={metadata['name']}")
            labels = metadata["labels"].items()
            if not any(labels <= each["metadata"].get("labels", {}).items() for each in found):
                raise

    def delete(self, item: Json, force: bool = False) -> None:
        """Delete this very object and, if its uid is given, never a later one of its name."""
        options: Json = {"propagationPolicy": "Background"}
        if uid := item["metadata"].get("uid"):
            options["preconditions"] = {"uid": uid}
        if force:
            options["gracePeriodSeconds"] = 0
        with contextlib.suppress(NotFound, Conflict):
            self._patiently(lambda: self._request("delete", self._path_of(item), options, {}))

    def remove_finalizer(self, item: Json, name: str) -> None:
        change = {"uid": item["metadata"]["uid"], "$deleteFromPrimitiveList/finalizers": [name]}
        path, body = self._path_of(item), {"metadata": change}
        with contextlib.suppress(NotFound, Conflict):
            self._patiently(lambda: self._request("patch", path, body, {}))

    def may(self, verb: str, resource: str, group: str = "") -> bool:
        """Whether this account has the right in the namespace. Any account may ask that."""
        asked = {"verb": verb, "resource": resource, "group": group, "namespace": self.namespace}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = {"spec": {"resourceAttributes": asked}}
        answer = self._patiently(lambda: self._request("post", path, review, {}))
        return bool(answer["status"]["allowed"])

    def _path_of(self, item: Json) -> str:
        return f"{self.path(item['kind'], item['apiVersion'])}/{item['metadata']['name']}"

    def wait_for_change(self, path: str, selector: str, version: str, limit_s: float) -> None:
        """Return once a matching object differs from a list's `version`, or after the limit."""
        query = {"watch": "true", "labelSelector": selector, "resourceVersion": version}
        query["timeoutSeconds"] = f"{limit_s:.0f}"

        def watch(session: Session) -> None:
            response = self._send(session, "get", path, None, query, longer_s=limit_s)
            with contextlib.closing(response):
                response.read(1)

        self._logged_in(watch)

    def execute(self, pod: str, container: str, command: list[str]) -> Any:
        """Start a process in a pod, and return the websocket to it."""
        streams = [(name, "true") for name in ("stdin", "stdout", "stderr")]
        query = urlencode([("container", container), *(("command", w) for w in command), *streams])
        path = f"{self.path('Pod')}/{pod}/exec?{query}"

        def connect(session: Session) -> Any:
            # The client's own way needs its typed API, which takes a second of CPU to import.
            settings = session.settings
            headers = {each["key"]: each["value"] for each in settings.auth_settings().values()}
            headers["sec-websocket-protocol"] = "v4.channel.k8s.io"
            return create_websocket(
                settings, settings.host.replace("http", "ws", 1) + path, headers
            )

        return self._logged_in(connect)

    def _patiently(self, ask: Callable[[], T]) -> T:
        """Ask again after a failure that may pass, and for longer if the server is only busy."""
        waiting, failures = Deadline(), 0
        while True:
            try:
                return ask()
            except TransientError as error:
                wait_s, limit_s = 0.0, self._timing.api_call_s / 4
                if isinstance(error, Throttled):
                    wait_s, limit_s = error.wait_s, self._timing.api_call_s
                if failures and waiting.elapsed_s > limit_s:
                    raise
            time.sleep(max(wait_s, min(0.2 * 2**failures, 3)) * random.uniform(1, 1.5))
            failures += 1

    def _request(self, method: str, path: str, body: Json | None, query: dict[str, str]) -> Json:
        def ask(session: Session) -> Json:
            response = self._send(session, method, path, body, query)
            answer: Json = json.loads(response.data)
            if date := response.headers.get("Date"):
                self._clock_offset_s = parsedate_to_datetime(date).timestamp() - time.time()
            return answer

        try:
            return self._logged_in(ask)
        except Conflict as error:
            # A quota that two requests charge at once refuses one of them, with the same status.
            if method == "post" and "already exists" not in str(error):
                raise Throttled(str(error)) from None
            raise

    def _send(
        self,
        session: Session,
        method: str,
        path: str,
        body: Json | None,
        query: dict[str, str],
        longer_s: float = 0,
    ) -> Any:
        limit_s = self._timing.api_call_s
        return session.client.request(
            method,
            path,
            body,
            serialize=False,
            query_params=list(query.items()),
            content_type="application/strategic-merge-patch+json" if method == "patch" else None,
            _request_timeout=(limit_s / 4, limit_s + longer_s),  # to connect, and to read
        )

    def _logged_in(self, ask: Callable[[Session], T]) -> T:
        """Make a request. If the login has lapsed, log in again and try once more."""
        session = self.login.session
        try:
            try:
                answer = ask(session)
            except Exception as error:
                if not (_is_logged_out(error) and self.login.renew(session)):
                    raise
                answer = ask(self.login.session)
        except Exception as error:
            raise self._explain(error) from None
        self.login.note_accepted()
        return answer

    def _explain(self, error: Exception) -> NodestageError:
        """Turn the client's exception into the one of our errors that fits it."""
        status, answer = _refusal(error)
        said = answer["message"]
        if any(isinstance(each, ssl.SSLCertVerificationError) for each in _causes(error)):
            return NodestageError(f"{self.server} refuses this kubeconfig ({said}). Log in again.")
        if _is_logged_out(error):
            if complaint := self.login.session.complaint:
                said = f"its login plugin failed: {complaint}"
            # A job in a queue keeps its place while the user logs in again.
            lapse = TransientError if self.login.has_worked else NodestageError
            return lapse(f"{self.server} refuses this kubeconfig ({said}). Log in again.")
        if status == 429:
            after = str((getattr(error, "headers", None) or {}).get("Retry-After", ""))
            wait_s = min(int(after) if after.isdecimal() else 1, self._timing.api_call_s)
            return Throttled(f"The API server at {self.server} is too busy: {said}", wait_s)
        if not status or status == 408 or status >= 500:
            return TransientError(f"The API server at {self.server} fails: {said}")
        # RBAC, quotas and admission all answer 403. The words only choose the remedy.
        if status == 403 and " cannot " in said:
            return Forbidden(f"{said}. {RIGHTS}")
        kind = {403: Forbidden, 404: NotFound, 409: Conflict}.get(status, NodestageError)
        return kind(f"Kubernetes refused: {said}")


def items_of(kind: str, listed: Json) -> list[Json]:
    """Return a list's objects, each with its kind, which the server leaves out."""
    return [{**item, "kind": kind, "apiVersion": listed["apiVersion"]} for item in listed["items"]]
