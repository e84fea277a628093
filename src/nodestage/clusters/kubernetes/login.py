"""Reading the kubeconfig, running its login plugin, and doing so again when the login lapses."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubernetes import client, config, dynamic
from kubernetes.config.kube_config import KubeConfigMerger

from nodestage.errors import NodestageError, TransientError
from nodestage.protocol.timing import Timing
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import within

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_LONGEST_PAUSE_S = 60.0

_logins: weakref.WeakValueDictionary[object, Login] = weakref.WeakValueDictionary()
_logins_lock = threading.Lock()


@dataclass(frozen=True)
class Session:
    """What one reading of the kubeconfig gave."""

    settings: Any
    client: Any
    namespace: str
    complaint: str  # the login plugin's, if it failed


def shared_login(context: str | None, timing: Timing) -> Login:
    """Return this process's login. A plugin may take seconds, or ask for a second factor."""
    files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    changed = [os.stat(f).st_mtime_ns for f in files.split(os.pathsep) if os.path.isfile(f)]
    with _logins_lock:
        return _logins.setdefault((files, context, *changed), Login(files, context, timing))


class Login:
    """Holds the current session. It reads the kubeconfig late, so a dry run needs none."""

    def __init__(self, files: str, context: str | None, timing: Timing) -> None:
        self.has_worked = False
        self._files = files
        self._context = context
        self._timing = timing
        self._lock = threading.Lock()
        self._session: Session | None = None
        self._pause: Deadline | None = None  # since a renewal that has yet to prove good

    @property
    def session(self) -> Session:
        if session := self._session:
            return session
        with self._lock:
            self._session = self._session or self._load()
            return self._session

    def note_accepted(self) -> None:
        self.has_worked, self._pause = True, None

    def renew(self, refused: Session) -> bool:
        """Log in again, ever more rarely while that fails. Return whether the session is new."""
        with self._lock:
            if self._session is refused and (not self._pause or self._pause.expired):
                pause_s = 2 * self._pause.limit_s if self._pause else self._timing.heartbeat_s
                with contextlib.suppress(NodestageError):  # as while the file is being rewritten
                    self._session = self._load()
                self._pause = Deadline(min(pause_s, _LONGEST_PAUSE_S))
            return self._session is not refused

    def _load(self) -> Session:
        try:
            return within(self._timing.command_s, self._read, "The kubeconfig's login plugin")
        except TransientError as error:
            raise NodestageError(f"{error} Log in with kubectl first.") from None
        except Exception as error:  # the client checks little, so a bad file raises anything
            raise NodestageError(
                f"There is no usable Kubernetes configuration in {self._files} ({error}). "
                "Set KUBECONFIG, or check `cluster.context`."
            ) from None

    def _read(self) -> Session:
        settings, complaints = client.Configuration(), list[str]()
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not self._context
        if in_pod and not any(map(os.path.isfile, self._files.split(os.pathsep))):
            config.load_incluster_config(client_configuration=settings)
            namespace = _OWN_NAMESPACE.read_text().strip()
        else:
            with _logged_errors(complaints):
                config.load_kube_config(self._files, self._context, settings)
            merged = KubeConfigMerger(self._files).config
            # Kept, or `kubectl config use-context` would move a running job to another cluster.
            self._context = self._context or merged["current-context"]
            chosen = merged["contexts"].get_with_name(self._context)["context"]
            namespace = chosen.safe_get("namespace") or "default"
            # With it, every request of every thread runs a plugin that fails, with no time limit.
            settings.refresh_api_key_hook = None
        settings.retries = 0
        settings.connection_pool_maxsize = 32
        # With no discovery, which would take seconds and write a cache file.
        made = dynamic.DynamicClient(client.ApiClient(settings), discoverer=lambda *_: None)
        return Session(settings, made, namespace, " ".join(" ".join(complaints).split())[-500:])


@contextlib.contextmanager
def _logged_errors(found: list[str]) -> Generator[None]:
    """Collect this thread's errors. The client only logs a plugin's failure, and goes on."""
    thread = threading.get_ident()

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                found.append(record.getMessage())

    logging.root.addHandler(handler := Collector(logging.ERROR))
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
