"""Submitting pods, and reaching their agents through exec."""

from __future__ import annotations

import builtins
import contextlib
import functools
import json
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
from nodestage.clusters.kubernetes.api import RIGHTS, Api, Conflict, Forbidden
from nodestage.clusters.kubernetes.exec_pipe import ExecPipe
from nodestage.clusters.kubernetes.listing import Listing, shared_listing
from nodestage.clusters.kubernetes.objects import KUEUE_GROUPS, as_yaml, make_objects
from nodestage.clusters.kubernetes.placement import Placement
from nodestage.clusters.kubernetes.removal import CALLS_AT_ONCE, may_end_workloads, remove
from nodestage.clusters.kubernetes.watch import KubernetesWatch
from nodestage.clusters.remote import RemoteCluster
from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.channel import BOOTSTRAP, Channel, Pipe
from nodestage.errors import NodestageError, NotFound, TransientError
from nodestage.protocol.codec import Json
from nodestage.protocol.job import Node
from nodestage.protocol.mailbox import CODE_FILE
from nodestage.spec import Job
from nodestage.system.parallel import in_parallel

_BEST_EFFORT = """\
# These pods ask for no CPU or memory. Unless the namespace has defaults, they get the least CPU on
# a busy node and are evicted first. Set `cluster.cpus_per_rank` and `cluster.memory_per_rank`.
"""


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
    def _listing(self) -> Listing:
        return shared_listing(self._api, self._spec.admission)

    def _is_openshift(self, patient: bool = True) -> bool:
        try:
            return bool(self._api.get("/apis/security.openshift.io", patient=patient))
        except (NotFound, Forbidden):
            return False

    def _objects(
        self,
        request: AllocationRequest,
        handle: Handle,
        places: Sequence[pods.PodPlacement],
        openshift: bool | None,
    ) -> builtins.list[Json]:
        """`openshift` is None if the cluster cannot be asked."""
        online, openshift = openshift is not None, bool(openshift)
        made = [pods.make_pod(self._spec, request, handle, place, openshift) for place in places]
        namespace = self._api.namespace if online else self._spec.namespace
        return make_objects(self._spec, handle, namespace, made)

    def render(self, request: AllocationRequest) -> str:
        note, openshift = "", None
        try:
            openshift = self._is_openshift(patient=False)
        except NodestageError as error:
            note = f"# Made without asking the cluster. {' '.join(str(error).split())}\n"
        places = self._placement.place_pods(request, ask=not note)
        if request.runs_ranks and pods.is_best_effort(self._spec):
            note += _BEST_EFFORT
        return note + as_yaml(self._objects(request, request.handle(PLANNED), places, openshift))

    def submit(self, request: AllocationRequest) -> Handle:
        if holder := self._holder_of(request.name):
            return holder
        handle = request.handle()
        places = self._placement.place_pods(request, ask=True, avoided=self._avoided)
        self._placement.check(places)
        self._check_queue()
        first, *others = self._objects(request, handle, places, self._is_openshift())
        try:
            self._create(first)
            in_parallel(self._create, others, CALLS_AT_ONCE)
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
        for group in KUEUE_GROUPS if queue else ():
            with contextlib.suppress(NotFound, Forbidden):
                names = [each["metadata"]["name"] for each in self._api.find("LocalQueue", group)]
                if queue in names:
                    return
                raise NodestageError(
                    f"The namespace {self._api.namespace} has no LocalQueue {queue}; it has "
                    f"{', '.join(names) or 'none'}. Correct `cluster.queue`."
                )

    def missing_rights(self) -> builtins.list[str]:
        try:
            if self._spec.admission != "kueue" or may_end_workloads(self._api):
                return []
        except NodestageError as error:
            return [f"this account's rights under Kueue could not be checked: {error}"]
        return [
            "this account may neither delete Kueue's Workloads nor patch pods, so a job cannot go "
            f"on after a node dies. {RIGHTS}"
        ]

    def _create(self, item: Json) -> None:
        try:
            self._api.create(item)
        except NotFound as error:
            raise NodestageError(f"{error}. Check `cluster.namespace`.") from None

    def _holder_of(self, name: str) -> Handle | None:
        return next(iter(self._handles(f"{pods.NAME_LABEL}={name}")), None)

    def _handles(self, selector: str) -> builtins.list[Handle]:
        notes = (item["metadata"].get("annotations", {}) for item in self._listing.find(selector))
        records = {note[pods.HANDLE_NOTE] for note in notes if pods.HANDLE_NOTE in note}
        return known_handles(map(json.loads, sorted(records)))

    def list(self) -> builtins.list[Handle]:
        return self._handles(pods.NAME_LABEL)

    def candidates(self) -> builtins.list[str]:
        self._placement = Placement(self._spec, self._api)  # nodes come and go between attempts
        return self._placement.candidates() if self.layout.has_choice else []

    def _watch(self, handle: Handle) -> KubernetesWatch:
        made = KubernetesWatch(self._listing, handle, self._timing, self._placement.may_fit)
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
        self._watches.pop(handle.run, None)
        remove(self._listing, handle, self._lost.pop(handle.run, set()), self._timing)


def _overlays_scratch(pod: Json) -> bool:
    volumes = pod.get("spec", {}).get("volumes", [])
    return any(isinstance(each, dict) and each.get("name") == "scratch" for each in volumes)
