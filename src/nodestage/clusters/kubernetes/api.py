"""Calling the API server through the official client, with plain JSON and bounded waits."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import ssl
import threading
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from kubernetes import client, config, dynamic, stream
from kubernetes.client.exceptions import ApiException

from nodestage.errors import NodestageError, NotFound, TransientError
from nodestage.protocol.codec import Json, digest
from nodestage.protocol.timing import Timing

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_GROUPS = {"Job": "batch/v1", "Pod": "v1", "Event": "v1", "PersistentVolumeClaim": "v1"}
_STDIN, _STDOUT, _STDERR, _STATUS = range(4)


class Forbidden(NodestageError):
    """This account lacks a right, or a policy refuses the object."""


class Conflict(NodestageError):
    """The name is taken, or the object is no longer the one that was meant."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those that led to it. The client wraps them, and drops their codes."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


class Api:
    """Makes requests in one namespace. It loads the kubeconfig late, so a dry run needs none."""

    def __init__(self, context: str | None, namespace: str | None, timing: Timing) -> None:
        self._timeouts_s = (timing.api_call_s / 4, timing.api_call_s)  # to connect, and to read
        self._context = context
        self._namespace = namespace
        self._clock_offset_s = 0.0

    @functools.cached_property
    def _loaded(self) -> tuple[Any, str]:
        settings = client.Configuration()
        files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not self._context
        try:
            if in_pod and not any(map(os.path.isfile, files.split(os.pathsep))):
                config.load_incluster_config(client_configuration=settings)
                namespace = _OWN_NAMESPACE.read_text().strip()
            else:
                config.load_kube_config(files, self._context, settings)
                contexts, current = config.list_kube_config_contexts(files)
                chosen = next((c for c in contexts if c["name"] == self._context), current)
                namespace = chosen["context"].get("namespace", "default")
        except (config.ConfigException, OSError, TypeError) as error:
            raise NodestageError(
                f"There is no usable Kubernetes configuration in {files} ({error}). "
                "Set KUBECONFIG, or check `cluster.context`."
            ) from None
        settings.retries = 0
        settings.connection_pool_maxsize = 32
        return settings, namespace

    @property
    def server(self) -> str:
        return str(self._loaded[0].host)

    @property
    def identity(self) -> str:
        authority = self._loaded[0].ssl_ca_cert
        return digest(Path(authority).read_text().split()) if authority else self.server

    @property
    def namespace(self) -> str:
        return self._namespace or self._loaded[1]

    @functools.cached_property
    def _client(self) -> Any:
        # With no discovery, which would take seconds and write a cache file.
        return dynamic.DynamicClient(client.ApiClient(self._loaded[0]), discoverer=lambda *_: None)

    def now(self) -> float:
        """The time by the server's clock, which its timestamps follow."""
        return time.time() + self._clock_offset_s

    def request(self, method: str, path: str, body: Json | None = None, **query: str) -> Json:
        asked = {"query_params": list(query.items()), "_request_timeout": self._timeouts_s}
        try:
            response = self._send(method, path, body, asked)
            answer: Json = json.loads(response.data)
        except NodestageError:
            raise
        except Exception as error:
            raise self._explain(error) from None
        if date := response.headers.get("Date"):
            self._clock_offset_s = parsedate_to_datetime(date).timestamp() - time.time()
        return answer

    def _send(self, method: str, path: str, body: Json | None, asked: Json) -> Any:
        """Send a request. If the login has lapsed, read the kubeconfig again and try once more."""
        try:
            return self._client.request(method, path, body, serialize=False, **copy.deepcopy(asked))
        except Exception as error:
            if getattr(error, "status", None) != 401:
                raise
        for name in ("_loaded", "_client"):
            self.__dict__.pop(name, None)
        return self._client.request(method, path, body, serialize=False, **asked)

    def _explain(self, error: Exception) -> NodestageError:
        """Turn the client's exception into the one of our errors that fits it."""
        status, said = getattr(error, "status", None), str(error)
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            said = json.loads(error.body)["message"]  # type: ignore[attr-defined]
        untrusted = any(isinstance(each, ssl.SSLCertVerificationError) for each in _causes(error))
        if untrusted or status == 401:
            return NodestageError(f"{self.server} refuses this kubeconfig ({said}). Log in again.")
        if not status or status in (408, 429) or status >= 500:
            return TransientError(f"The API server at {self.server} fails: {said}")
        # RBAC, quotas and admission all answer 403. The words only choose the remedy.
        if status == 403 and " cannot " in said:
            return Forbidden(f"{said}. deployments/kubernetes/rbac.yaml has the rights needed.")
        kind = {403: Forbidden, 404: NotFound, 409: Conflict}.get(status, NodestageError)
        return kind(f"Kubernetes refused: {said}")

    def path(self, kind: str, group: str | None = None) -> str:
        group = group or _GROUPS[kind]
        return f"/api{'s' * ('/' in group)}/{group}/namespaces/{self.namespace}/{kind.lower()}s"

    def find(self, kind: str, group: str | None = None, **query: str) -> list[Json]:
        listed = self.request("get", self.path(kind, group), None, **query)
        return [
            {**item, "kind": kind, "apiVersion": listed["apiVersion"]} for item in listed["items"]
        ]

    def create(self, item: Json) -> None:
        """Create an object. A misspelt field, as in an overlay, is refused and not dropped."""
        path = self.path(item["kind"], item["apiVersion"])
        self.request("post", path, item, fieldValidation="Strict")

    def delete(self, item: Json, force: bool = False) -> None:
        """Delete this very object, and never a later one of its name."""
        options: Json = {"preconditions": {"uid": item["metadata"]["uid"]}}
        options |= {
            "propagationPolicy": "Background",
            **({"gracePeriodSeconds": 0} if force else {}),
        }
        path = f"{self.path(item['kind'], item['apiVersion'])}/{item['metadata']['name']}"
        with contextlib.suppress(NotFound, Conflict):
            self.request("delete", path, options)

    def execute(self, pod: str, container: str, command: list[str]) -> Any:
        """Start a process in a pod, and return the websocket to it."""
        # `stream` patches its client, so each call gets its own.
        connect = client.CoreV1Api(
            client.ApiClient(self._loaded[0])
        ).connect_get_namespaced_pod_exec
        streams = {"stdin": True, "stdout": True, "stderr": True, "_preload_content": False}
        return stream.stream(
            connect, pod, self.namespace, container=container, command=command, **streams
        )


class ExecPipe:
    """A pipe to a process in a pod.

    It connects on the first read, because the channel's reads have a time limit and the client's
    handshake has none.
    """

    def __init__(self, api: Api, pod: str, container: str, command: list[str]) -> None:
        self._pod = pod
        self._open = lambda: api.execute(pod, container, command)
        self._socket: Any = None
        self._opened_or_closed = threading.Event()
        self._said = b""
        self._forbidden = False

    def write(self, data: bytes) -> None:
        self._opened_or_closed.wait()
        try:
            self._socket.send_binary(bytes([_STDIN]) + data)
        except Exception as error:
            raise BrokenPipeError from error

    def read(self) -> bytes:
        try:
            if not self._opened_or_closed.is_set():
                opened = self._open().sock
                if self._opened_or_closed.is_set():  # closed meanwhile
                    opened.shutdown()
                self._socket = opened
                self._opened_or_closed.set()
            while frame := self._socket.recv():
                if frame[0] == _STDOUT and frame[1:]:
                    return bytes(frame[1:])
                if frame[0] in (_STDERR, _STATUS):
                    self._said = (self._said + frame[1:])[-1000:]
        except Exception as error:
            self._forbidden = any(getattr(e, "status_code", None) == 403 for e in _causes(error))
            self._said += str(error.reason if isinstance(error, ApiException) else error).encode()
        return b""

    def close(self) -> None:
        self._opened_or_closed.set()
        if self._socket:
            with contextlib.suppress(Exception):
                self._socket.abort()
            self._socket.shutdown()

    def failure(self) -> NodestageError:
        said = self._said.decode(errors="replace").rpartition("-+-+-")[2].strip()
        if self._forbidden:
            return Forbidden(
                f"This account may not exec into pods ({said}). "
                "deployments/kubernetes/rbac.yaml has the rights needed."
            )
        return TransientError(f"The connection to the pod {self._pod} failed: {said or 'closed'}")
