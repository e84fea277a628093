"""The job file's keys, with their types, defaults and meanings. `cluster` and the trainer's
keys have modules of their own.
"""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PrivateAttr

from nodestage.spec import requirements
from nodestage.spec.cluster import Cluster
from nodestage.spec.recipe import Count, RecipeKeys
from nodestage.spec.values import (
    Block,
    CheckpointMarker,
    CheckpointPattern,
    Checksum,
    Command,
    Expanded,
    Line,
    Name,
    Options,
    Patterns,
    Positive,
    Rate,
    Seconds,
    Text,
    Words,
)
from nodestage.stores.hub_names import HubName

Url = Annotated[Expanded, Field(min_length=1)]
RequirementLine = Annotated[Line, AfterValidator(requirements.checked)]


class Dataset(Block):
    source: Url | Annotated[list[Url], Field(min_length=1)]
    """A folder, a file or an archive, at a path, on the Hub or at any fsspec URL. Or several, as a
    list, a glob or a brace range."""
    storage_options: Options = {}
    """Passed to the store, with fsspec's names."""
    unpack: Literal["auto", "nested", "always", "never"] = "auto"
    """`auto` unpacks a source that is named like an archive, and `nested` also the archives inside
    it. `always` goes by content, and joins numbered parts."""
    checksum: Checksum | None = None
    """`sha256:…` or `md5:…`, of a source that is one file."""
    placement: Literal["replicate", "partition", "stream"] = "replicate"
    """Every node gets a whole copy, or a share that follows its ranks. With `stream`, training
    starts while the data arrives, and the data need not fit."""
    everywhere: Patterns = ["*.txt", "*.csv", "*.tsv", "*.json", "*.yaml", "*.mat"]
    """Under `partition` or `stream`, the files that every node has from the start. Default:
    `*.txt`, `*.csv`, `*.tsv`, `*.json`, `*.yaml` and `*.mat`."""
    include: Patterns = []
    """Stage only the files that match one of these patterns."""
    exclude: Patterns = []
    """Leave out the files and folders that match one of these."""
    keep: bool = True
    """Keep the cached copy after a training run."""
    pin: bool | None = None
    """`true` keeps the copy from being evicted for room, by any job; `false` lifts that."""
    immutable: bool = False
    """Trust a cached copy without listing the source again."""
    writable: bool = False
    """Let a script add files beside the data. They last for one attempt."""

    @property
    def urls(self) -> list[str]:
        return [self.source] if isinstance(self.source, str) else self.source


class Origin(Block):
    bandwidth: Rate | None = None
    """The most that all nodes together read from a source, such as `500MB/s` or `4Gbit/s`."""
    requests: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The most reads at once, over all nodes. Default: as many as the link can use, up to 1,024."""


class Train(RecipeKeys):
    command: Command | None = None
    """Your own script, in the built-in trainer's place. A list within it is left out when a
    placeholder in that list is empty."""
    code: Name | None = None
    """A folder that is shipped to every node, and is the working directory there."""
    code_exclude: Words = []
    """Patterns for files and folders in `code` to leave behind."""
    params: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Text] = {}
    """Named values, for `{params.NAME}` in `output`, `name` and the other keys of `train`."""
    requirements: list[RequirementLine] = []
    """Python packages to add to what the nodes have: a list, or the path of a requirements file."""
    launcher: Literal["torchrun", "mpi", "none", "head"] = "torchrun"
    """Run `command` once per rank (`torchrun`, `mpi`), once per node (`none`) or once (`head`)."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Expanded] = {}
    """Variables for the ranks."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is `cuda` when `cluster.gpus` is true."""
    numa_binding: bool = True
    """Bind each rank to [the CPUs near its GPU](scripts.md#cpus), where that costs it none."""
    restarts: Count = 0
    """How often a failed attempt is started again from its newest checkpoint."""
    keep_checkpoints: Positive | None = None
    """Prune all but the newest N of each series of names. Default: keep all."""
    checkpoint_pattern: CheckpointPattern | None = None
    """Which paths under `{checkpoints}` are a script's checkpoints: `run/*/epoch-*.pt`. `*` stays
    within a folder, and `**` is any number of folders. Default: all that lies directly there."""
    checkpoint_marker: CheckpointMarker | None = None
    """The name, or a glob, of the file that a script writes last. It alone then decides that a
    checkpoint is whole."""
    checkpoint_replicas: Annotated[int, Field(ge=1, le=8)] = 1
    """How many nodes hold each file of a checkpoint on their own disks."""
    upload_every: Seconds = 0.0
    """The least time between uploads. The saves between them stay on the nodes, and an attempt's
    last is always uploaded."""
    checkpoint_restore: Literal["all", "own"] = "all"
    """Restore every file on every node, or only what its ranks wrote and the small files."""
    checkpoint_settle: Annotated[Seconds, Field(gt=0)] = 2.0
    """How long a script's checkpoint must stand closed and unchanged to count as complete."""
    stop_grace: Seconds | None = None
    """On cancel, time to begin saving. Default 10 s for scripts and 120 s for the trainer."""
    hang_timeout: Seconds | None = None
    """Stop an attempt whose ranks have printed and saved nothing for this long; 0 for never.
    Default: 15 min for the trainer. A script is stopped only if a process of it is frozen."""


class Job(Block):
    name: Name
    """Shown in run names. Default: the job file's name."""
    cluster: Cluster = Cluster()
    """Inline, or the path of a file that holds this block."""
    datasets: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")], Dataset] = {}
    """What to stage, by name."""
    origin: Origin = Origin()
    """Limits that spare the sources."""
    train: Train | None = None
    """The built-in trainer, or your own script."""
    output: Url | None = None
    """The durable folder for checkpoints, logs and metrics. It identifies the job."""
    output_options: Options = {}
    """`storage_options` for `output`."""
    io_retries: Annotated[int, Field(ge=0, le=20)] = 4
    """How often a task is tried again after a transient error."""

    _trial: str = PrivateAttr("")
    _trial_outputs: str | None = PrivateAttr(None)

    @property
    def title(self) -> str:
        """The name, and the parameters that tell this trial from the job's others."""
        return f"{self.name} {self._trial}".rstrip()

    @property
    def trial_outputs(self) -> str | None:
        """A glob for `output` with any parameters, if it holds one."""
        return self._trial_outputs

    def as_trial(self, names: list[str], outputs: str) -> Job:
        """Return the job as one trial of several, whose outputs differ in these parameters."""
        assert self.train
        trial, params = self.model_copy(), self.train.params
        trial._trial = " ".join(f"{name}={params[name]}" for name in dict.fromkeys(names))
        trial._trial_outputs = outputs
        return trial

    @property
    def training_data(self) -> list[str]:
        """The datasets that the built-in trainer may read: all but weights from the Hub."""
        hubs = {name: HubName.of(dataset.urls[0]) for name, dataset in self.datasets.items()}
        named = (self.train.dataset, self.train.val_dataset) if self.train else ()
        data = [name for name, hub in hubs.items() if name in named or not (hub and hub.is_model)]
        return data or list(hubs)

    def on_nodes(self, hosts: list[str]) -> Job:
        cluster = self.cluster.model_copy(update={"nodes": dict.fromkeys(hosts)})
        return self.model_copy(update={"cluster": cluster})
