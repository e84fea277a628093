"""The keys of the `cluster` block, grouped by the kinds of cluster that read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from nodestage.protocol.timing import Timing
from nodestage.spec.values import (
    Arguments,
    Block,
    Labels,
    Line,
    Lines,
    Name,
    Nodes,
    Positive,
    Seconds,
    Size,
    TimeLimit,
    Untyped,
    UntypedList,
    UserId,
    Words,
)

Kind = Literal["local", "ssh", "slurm", "kubernetes"]
# With a count of nodes, each is named this and a number until a scheduler has chosen its host.
SLOT_PREFIX = "slot-"


@dataclass(frozen=True)
class KindTraits:
    """What a back end declares that must be known without opening it."""

    on_this_machine: bool = False  # the nodes have the flow's own files, home and variables
    host_paths: bool = True  # the block's paths are on hosts, and not inside a pod
    node_prefix: str = SLOT_PREFIX  # for the names of a count of nodes


_TRAITS: dict[Kind, KindTraits] = {
    "local": KindTraits(on_this_machine=True, node_prefix="node"),
    "ssh": KindTraits(),
    "slurm": KindTraits(),
    "kubernetes": KindTraits(host_paths=False),
}


class EveryKind(Block):
    kind: Kind = "local"
    """`local` (agents on this machine), `ssh`, `slurm` or `kubernetes`."""
    nodes: Nodes = 1
    """`name:ranks` pairs, as text (`a:2,b:1`, `gpu[01-04]:8`) or a mapping; or a count."""
    ranks_per_node: Annotated[int, Field(ge=1, le=9999)] | None = None
    """For nodes given without ranks. Default 1; for `local`, its GPUs shared out."""
    scratch: Line | None = None
    """The node's own disk. Default `/tmp`; `/scratch` in pods; for `local`,
    `/var/tmp/nodestage-UID`, under which each node has `NAME`."""
    python: Line | None = None
    """The nodes' interpreter, 3.10 or later. Default `python3`; for `local`, the flow's own."""
    gpus: bool | None = None
    """Ask for one GPU per rank. Default true; for `local`, whether this machine has any."""
    cache_limit: Size | None = None
    """Most space that the cache may take on a node, such as `500GiB`."""
    require_nvme: bool = False
    """Refuse a node whose `scratch` is not on a local NVMe disk."""
    allow_filesystems: Words = []
    """File systems to accept for `scratch` that would be refused, such as `overlay`; or `any`."""
    time_scale: Annotated[float, Field(ge=0.05, le=100)] = 1
    """Multiplies nodestage's own [time limits](faults.md#time-limits). Raise it for slow disks."""
    forward_credentials: bool = True
    """Send the stores' standard variables (`AWS_*` and the like) to the nodes."""
    interface: Words = []
    """The network for training, such as `ib0`; a prefix or a list will do. Default: tested."""
    address: Line | None = None
    """`MASTER_ADDR`. Default: the first node's address on that network."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """`MASTER_PORT`. Default: a free one."""
    encrypt_data: bool = False
    """Also use TLS for the data and checkpoints that nodes copy from each other."""


class Remote(Block):
    image: Line | None = None
    """The container image. Required for Kubernetes; elsewhere the default is no container."""
    start_timeout: Annotated[Seconds, Field(gt=0)] = 300.0
    """How long a node may take to start. Time in a queue does not count."""


class Upkeep(Block):
    partition: Line | None = None
    """Default: training's. To be of use, it must hold training's nodes."""
    account: Line | None = None
    """Default: training's."""
    qos: Line | None = None
    """Default: training's."""
    constraint: Line | None = None
    """Default: training's."""
    time: TimeLimit | None = None
    """Default: training's."""
    gpus: Annotated[int, Field(ge=0)] = 0
    """GPUs to ask for on each node, where the site allows no job without any."""
    cpus: Positive | None = None
    """CPUs on each node. Default: one rank's."""
    memory: Size | None = None
    """Memory on each node. Default: one rank's."""
    sbatch_args: Arguments | None = None
    """In place of training's `sbatch_args`."""


class Scheduled(Block):
    cpus_per_rank: Positive | None = None
    """CPUs to ask for. Default: the site's."""
    memory_per_rank: Size | None = None
    """Memory to ask for, such as `32GiB`. Default: the site's."""
    upkeep: Upkeep = Upkeep()
    """What the jobs that do not train [ask for](#slurm-upkeep): `stage`, `sweep`, `cache`, `data`
    and `bench`. Kubernetes reads its `cpus` and `memory`."""


class Hosts(Block):
    hostfile: Line | None = None
    """An MPI host file, in place of `nodes`."""
    ssh_options: Arguments = []
    """More arguments for `ssh`, such as `-J bastion`."""
    setup: Lines = []
    """Bash lines to run first, such as `module load python`."""
    container_runtime: Literal["apptainer", "singularity", "pyxis"] = "apptainer"
    """What runs `image`. `pyxis` is for Slurm alone."""
    mounts: list[Line] = []
    """More folders for the container, as `PATH` or `OUTSIDE:INSIDE[:ro]`."""
    container_args: Arguments = []
    """More arguments for `apptainer exec`, or for `srun` with pyxis."""


class Slurm(Block):
    login: Line | None = None
    """Submit through ssh to this host. Default: from this machine."""
    shared: Line = "~/.local/state/nodestage"
    """A folder that the login host and all nodes see."""
    use_allocation: bool = True
    """Within `salloc` or `sbatch`, use that allocation rather than submit a job."""
    partition: Line | None = None
    """As for `sbatch`."""
    account: Line | None = None
    """As for `sbatch`."""
    qos: Line | None = None
    """As for `sbatch`."""
    constraint: Line | None = None
    """As for `sbatch`."""
    time: TimeLimit | None = None
    """One allocation's limit, as Slurm writes it (`1:30:00`, `2-00:00:00`) or with a unit."""
    save_before: Seconds | None = None
    """How long before the limit training is asked to save. Default: a quarter, at most 5 min."""
    gres: Line = "gpu"
    """The GPUs' resource, such as `gpu:a100`. `none` takes whole nodes, where there is no GRES."""
    sbatch_args: Arguments = []
    """More arguments for `sbatch`. They override ours."""
    warm_wait: Seconds = 300.0
    """With a count of nodes, how long to hold out for those that have the data. 0 takes any."""


class Kubernetes(Block):
    context: Line | None = None
    """The kubeconfig's context. Default: the current one, or the worker pod's own account."""
    namespace: Line | None = None
    """Default: the context's."""
    claims: dict[Line, Line] = {}
    """Each node's own PersistentVolumeClaim, mounted at `scratch`."""
    claim_class: Line | None = None
    """Find the claims by their storage class."""
    claim_selector: Labels = {}
    """Find the claims by their labels."""
    host_path: Line | None = None
    """Mount this folder of the node instead. Pod Security must allow it."""
    volume_size: Size | None = None
    """The size of a volume that lives with the pod, which is used when none of those is set."""
    volume_class: Line | None = None
    """That volume's storage class. Default: an `emptyDir`."""
    node_selector: Labels = {}
    """Labels that the nodes must have."""
    gpu_resource: Line = "nvidia.com/gpu"
    """The GPUs' resource name."""
    shm_per_rank: Size = 4 << 30
    """The most that the memory-backed `/dev/shm` may hold. Default `4GiB`."""
    tolerations: UntypedList = []
    """As in a pod. The taint named like `gpu_resource` is tolerated in any case."""
    priority_class: Line | None = None
    """The pods' PriorityClass."""
    pull_secrets: Words = []
    """Secrets for pulling `image`."""
    service_account: Name | None = None
    """The pods' account. Default: the namespace's default, with no token mounted."""
    run_as_user: UserId = "auto"
    """A UID; `none` to leave it to the image or the cluster; `auto` is `none` on OpenShift, and
    1000 elsewhere."""
    pod: Untyped = {}
    """An overlay with `metadata` and `spec`, merged into every pod."""
    training_pod: Untyped = {}
    """A second overlay, only for pods that run ranks: [RDMA devices](kubernetes.md#rdma), say."""
    admission: Literal["none", "kueue", "appwrapper", "mcad"] = "none"
    """What admits the pods all together."""
    queue: Line | None = None
    """Kueue's LocalQueue, for `kueue` and `appwrapper`."""


class Cluster(Kubernetes, Slurm, Hosts, Scheduled, Remote, EveryKind):
    @property
    def timing(self) -> Timing:
        return Timing().scaled(self.time_scale)

    @property
    def traits(self) -> KindTraits:
        return _TRAITS[self.kind]

    @property
    def unread_keys(self) -> set[str]:
        """The keys that only other kinds of cluster read."""
        unread = (block for block, kinds in KINDS_READING.items() if self.kind not in kinds)
        return {key for block in unread for key in block.model_fields}

    def ranks_by_node(self, default_ranks: int = 1) -> dict[str, int]:
        """Return each node's name and its number of ranks."""
        ranks = self.ranks_per_node or default_ranks
        if isinstance(self.nodes, int):
            stem = self.traits.node_prefix
            return {f"{stem}{number}": ranks for number in range(1, self.nodes + 1)}
        return {name: given or ranks for name, given in self.nodes.items()}


KINDS_READING: dict[type[Block], tuple[Kind, ...]] = {
    Remote: ("ssh", "slurm", "kubernetes"),
    Scheduled: ("slurm", "kubernetes"),
    Hosts: ("ssh", "slurm"),
    Slurm: ("slurm",),
    Kubernetes: ("kubernetes",),
}
