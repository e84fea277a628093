"""Submitting pods, and reaching their agents through exec."""

from __future__ import annotations

import builtins
import contextlib
import functools
import json
import time
from collections.abc import Iterable, Sequence

from nodestage.clusters.base import (
    PLANNED,
    AllocationRequest,
    ClusterLayout,
    Handle,
    Status,
    known_handles,
)
from nodestage.clusters.kubernetes import pods
from nodestage.clusters.kubernetes.api import Api, Conflict, ExecPipe, Forbidden
from nodestage.clusters.kubernetes.diagnosis import diagnose_pod
from nodestage.clusters.kubernetes.objects import APPWRAPPER_GROUPS, as_yaml, make_objects
from nodestage.clusters.kubernetes.placement import Placement
from nodestage.clusters.kubernetes.watch import KubernetesWatch
from nodestage.clusters.remote import RemoteCluster
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.channel import BOOTSTRAP, Channel, Pipe
from nodestage.errors import NodestageError, NotFound, TransientError
from nodestage.protocol.codec import Json
from nodestage.protocol.job import Node
from nodestage.protocol.mailbox import CODE_FILE
from nodestage.spec import Job
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_parallel

_CALLS_AT_ONCE = 8
_KUEUE_GROUPS = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")


class KubernetesCluster(RemoteCluster):
    """Runs one agent in each pod, with its mailbox inside the pod."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.cluster.timing)
        self._spec = spec = job.cluster
        self._api = Api(spec.context, spec.namespace, self._timing)
        self._placement = Placement(spec, self._api)
        self._watches: dict[str, KubernetesWatch] = {}
        self._lost: dict[str, set[str]] = {}  # by run
        self._avoided: set[str] = set()  # Kubernetes takes a minute to notice a dead node
        scratch = spec.scratch or pods.DEFAULT_SCRATCH
        counted = isinstance(spec.nodes, int)
        lasts = (
            self._placement.has_volume_claims or bool(spec.host_path) or _overlays_scratch(spec.pod)
        )
        self.layout = ClusterLayout(
            [Node(name, n, scratch, n) for name, n in spec.ranks_by_node().items()],
            spec.python or "python3",
            gpus=spec.gpus is not False,
            scratch_lasts=lasts,
            stage_apart=lasts and (self._placement.has_volume_claims or not counted),
            has_choice=lasts and counted,
        )

    @property
    def place(self) -> str:
        """Name the cluster for its certificate: from within, all clusters have one address."""
        return f"kubernetes:{self._api.identity}:{self._api.namespace}"

    @functools.cached_property
    def _is_openshift(self) -> bool:
        try:
            return bool(self._api.request("get", "/apis/security.openshift.io"))
        except (NotFound, Forbidden):
            return False

    def _objects(
        self,
        request: AllocationRequest,
        handle: Handle,
        places: Sequence[pods.PodPlacement],
        online: bool,
    ) -> builtins.list[Json]:
        openshift = online and self._is_openshift
        made = [pods.make_pod(self._spec, request, handle, place, openshift) for place in places]
        namespace = self._api.namespace if online else self._spec.namespace
        return make_objects(self._spec, handle, namespace, made)

    def render(self, request: AllocationRequest) -> str:
        note = ""
        try:
            _ = self._is_openshift
        except NodestageError as error:
            note = f"# Made without asking the cluster. {' '.join(str(error).split())}\n"
        places = self._placement.place_pods(request, ask=not note)
        return note + as_yaml(self._objects(request, request.handle(PLANNED), places, not note))

    def submit(self, request: AllocationRequest) -> Handle:
        if holder := self._holder_of(request.name):
            return holder
        handle = request.handle()
        places = self._placement.place_pods(request, ask=True, avoided=self._avoided)
        self._placement.check(places)
        self._check_queue()
        first, *others = self._objects(request, handle, places, online=True)
        try:
            self._create(first)
            in_parallel(self._create, others, _CALLS_AT_ONCE)
        except BaseException as error:
            with contextlib.suppress(NodestageError):
                self.release(handle)
            if not isinstance(error, Conflict):
                raise
            if holder := self._holder_of(request.name):
                return holder
            raise TransientError(f"{error}. An earlier run's objects are still going.") from None
        return handle

    def _check_queue(self) -> None:
        """Refuse a queue that does not exist. Kueue would leave the job waiting for ever."""
        queue = self._spec.queue
        for group in _KUEUE_GROUPS if queue else ():
            with contextlib.suppress(NotFound, Forbidden):
                names = [each["metadata"]["name"] for each in self._api.find("LocalQueue", group)]
                if queue in names:
                    return
                raise NodestageError(
                    f"The namespace {self._api.namespace} has no LocalQueue {queue}; it has "
                    f"{', '.join(names) or 'none'}. Correct `cluster.queue`."
                )

    def _create(self, item: Json) -> None:
        try:
            self._api.create(item)
        except NotFound as error:
            raise NodestageError(f"{error}. Check `cluster.namespace`.") from None

    def _holder_of(self, name: str) -> Handle | None:
        return next(iter(self._handles(f"{pods.NAME_LABEL}={name}")), None)

    def _find(self, selector: str) -> builtins.list[Json]:
        """List our Jobs, AppWrappers and pods that match the selector."""
        # Owners come first, so that an owner that has ended is never seen without its pod.
        found = self._api.find("Job", labelSelector=selector)
        if group := APPWRAPPER_GROUPS.get(self._spec.admission):
            try:
                found += self._api.find("AppWrapper", group, labelSelector=selector)
            except NotFound:
                raise NodestageError(
                    f"This cluster has no AppWrapper of {group}. Correct `cluster.admission`."
                ) from None
        return found + self._api.find("Pod", labelSelector=selector)

    def _handles(self, selector: str) -> builtins.list[Handle]:
        notes = (item["metadata"].get("annotations", {}) for item in self._find(selector))
        records = {note[pods.HANDLE_NOTE] for note in notes if pods.HANDLE_NOTE in note}
        return known_handles(map(json.loads, sorted(records)))

    def list(self) -> builtins.list[Handle]:
        return self._handles(pods.NAME_LABEL)

    def candidates(self) -> builtins.list[str]:
        self._placement = Placement(self._spec, self._api)  # nodes come and go between attempts
        return self._placement.candidates() if self.layout.has_choice else []

    def _watch(self, handle: Handle) -> KubernetesWatch:
        def find() -> builtins.list[Json]:
            return self._find(f"{pods.RUN_LABEL}={handle.run}")

        made = KubernetesWatch(self._api, handle, self._timing, find, self._placement.may_fit)
        return self._watches.setdefault(handle.run, made)

    def status(self, handle: Handle, *, fresh: bool = False) -> Status:
        return self._watch(handle).status(fresh)

    def _connect(self, host: str) -> Pipe:
        command = [self.layout.python, "-I", "-c", BOOTSTRAP]
        return ExecPipe(self._api, host, pods.CONTAINER, command)

    def _mailbox(self, handle: Handle, node: str) -> tuple[Channel, str]:
        watch = self._watch(handle)
        if node not in watch.pods:
            watch.status(fresh=False)
        if (pod := watch.pods.get(node)) is None or node in watch.last.gone:
            raise TransientError("Its pod is not running.")
        return self._channel(pod["metadata"]["name"]), pods.MAILBOX

    def provision(self, handle: Handle, node: str, request: AllocationRequest) -> None:
        channel, box = self._mailbox(handle, node)
        if channel.call(remote_helper.exists, path=f"{box}/{remote_helper.PROVISIONED}"):
            return
        channel.call(
            remote_helper.make_mailboxes, boxes=[box], job=request.job.to_json(), code=None
        )
        if request.code:
            channel.call(remote_helper.put, f"{box}/{CODE_FILE}", request.code.packed)
        channel.call(remote_helper.put_bundle, pods.BUNDLE, request.bundle.packed)
        super().provision(handle, node, request)

    def mark_lost(self, handle: Handle, nodes: Iterable[str]) -> None:
        slots = set(nodes)
        self._lost.setdefault(handle.run, set()).update(slots)
        hosts = self._watch(handle).last.hosts if slots else {}
        self._avoided |= {hosts[slot] for slot in slots if slot in hosts}

    def release(self, handle: Handle) -> None:
        """Delete the run's objects, and wait while their agents save and clean up.

        A pod on a dead node would never go, so it is deleted by force.
        """
        self._watches.pop(handle.run, None)
        waiting, asked, teardown_s = Deadline(), set(), self._timing.teardown_s
        lost = self._lost.pop(handle.run, set())
        while found := self._find(f"{pods.RUN_LABEL}={handle.run}"):
            waited_s = waiting.elapsed_s
            grace_s = max(item["spec"].get("terminationGracePeriodSeconds", 0) for item in found)
            if waited_s > grace_s + teardown_s:
                names = ", ".join(item["metadata"]["name"] for item in found)
                raise TransientError(f"{names} cannot be removed. Look at their finalizers.")
            for item in found:
                force = item["kind"] == "Pod" and (
                    waited_s > grace_s + teardown_s / 12  # a live kubelet has killed it by now
                    or item["metadata"]["annotations"].get(pods.SLOT_NOTE) in lost
                    or not item["status"].get("startTime")
                    or diagnose_pod(item, []).node_dead
                )
                if (item["metadata"]["uid"], force) not in asked:
                    asked.add((item["metadata"]["uid"], force))
                    self._api.delete(item, force)
            time.sleep(min(0.2 + waited_s / 10, 2))


def _overlays_scratch(pod: Json) -> bool:
    volumes = pod.get("spec", {}).get("volumes", [])
    return any(isinstance(each, dict) and each.get("name") == "scratch" for each in volumes)
