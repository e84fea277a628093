"""Every key of the job file, with its type, default and meaning."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from nodestage.spec.values import Command, Expanded, Name, Nodes, Options, Seconds, Size, Words

Positive = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Url = Annotated[Expanded, Field(min_length=1)]


class Block(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True
    )


class Cluster(Block):
    kind: Literal["local"] = "local"
    """Where the nodes are. `local` runs each as its own agent on this machine."""
    nodes: Nodes = 1
    """`name:ranks` pairs, as text (`a:2,b:1`) or a mapping; or a count."""
    ranks_per_node: Positive | None = None
    """For nodes given without ranks. Default: this machine's GPUs shared out, or 1."""
    scratch: Name | None = None
    """The node's own disk. Local nodes use `scratch/NAME`. Default `/var/tmp/nodestage-UID`."""
    python: Name | None = None
    """The nodes' interpreter, 3.10 or later. Default: the one that runs the flow."""
    gpus: bool | None = None
    """Ask for one GPU per rank. Default: whether this machine has any."""
    cache_limit: Size | None = None
    """Most space that the cache may take on a node, such as `500GiB`."""
    require_nvme: bool = False
    """Refuse a node whose `scratch` is not on a local NVMe disk."""
    allow_filesystems: Words = []
    """File systems to accept for `scratch` that would be refused, such as `overlay`; or `any`."""
    forward_credentials: bool = True
    """Send the stores' standard variables (`AWS_*` and the like) to the nodes."""

    def ranks_by_node(self, default_ranks: int) -> dict[str, int]:
        ranks = self.ranks_per_node or default_ranks
        if isinstance(self.nodes, int):
            return {f"node{number}": ranks for number in range(1, self.nodes + 1)}
        return {name: given or ranks for name, given in self.nodes.items()}


class Dataset(Block):
    source: Url
    """A folder, a file or an archive, at a path or any fsspec URL."""
    storage_options: Options = {}
    """Passed to the store, with fsspec's names."""
    unpack: Literal["auto", "nested", "never"] = "auto"
    """`auto` unpacks a source that is one archive; `nested` also the archives inside it."""
    placement: Literal["replicate"] = "replicate"
    """Every node gets a whole copy."""
    keep: bool = True
    """Keep the cached copy after a training run."""
    immutable: bool = False
    """Trust a cached copy without listing the source again."""


class Recipe(Block):
    """The keys of `train` that only the built-in trainer reads."""

    dataset: Name | None = None
    """The dataset to train on. Needed only when the job has several."""
    model: Name = "resnet50"
    """A torchvision name, `timm:NAME`, or `module:factory`."""
    pretrained: bool = False
    """Start from the model's published weights, with a new head if the classes differ."""
    image_size: Positive = 224
    """The side of the square that the model sees, in pixels."""
    epochs: Count = 1
    """Passes over the data. 0 only evaluates."""
    batch_size: Positive = 256
    """Samples in one step, over all ranks."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """SGD with momentum, or AdamW."""
    lr: Amount | None = None
    """The peak learning rate, as given. Default 0.1 for SGD and 0.001 for AdamW."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """For SGD."""
    weight_decay: Amount | None = None
    """Not applied to biases and norms. Default 0.0001 for SGD and 0.05 for AdamW."""
    warmup_epochs: Amount | None = None
    """A linear rise to `lr`. Default: a twentieth of the epochs, and at most 5."""
    schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    """After the warm-up. `step` divides by 10 at one and two thirds of the way."""
    flip: bool = True
    """Mirror half of the training images. Turn it off for digits or text."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the first weights, the order of samples and the augmentation."""
    checkpoint_every: Positive | None = None
    """Steps between checkpoints. Each epoch ends with one in any case."""


class Train(Recipe):
    command: Command | None = None
    """Your own script, in the built-in trainer's place."""
    code: Name | None = None
    """A folder that is shipped to every node, and is the working directory there."""
    code_exclude: Words = []
    """Patterns for files and folders in `code` to leave behind."""
    launcher: Literal["torchrun", "none", "head"] = "torchrun"
    """Run `command` once per rank, once per node, or once on the first node."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Expanded] = {}
    """Variables for the ranks."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is `cuda` when `cluster.gpus` is true."""
    restarts: Count = 0
    """How often a failed attempt is started again from its newest checkpoint."""
    keep_checkpoints: Positive | None = None
    """Prune all but the newest N of each series of names. Default: keep all."""
    checkpoint_settle: Annotated[Seconds, Field(gt=0)] = 2.0
    """How long a script's checkpoint must stand closed and unchanged to count as complete."""
    stop_grace: Seconds | None = None
    """On cancel, time to begin saving. Default 10 s for scripts and 120 s for the trainer."""


class Job(Block):
    name: Name
    """Shown in run names. Default: the job file's name."""
    cluster: Cluster = Cluster()
    """Inline, or the path of a file that holds this block."""
    datasets: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$")], Dataset] = {}
    """What to stage, by name."""
    train: Train | None = None
    """The built-in trainer, or your own script."""
    output: Url | None = None
    """The durable folder for checkpoints, logs and metrics. It identifies the job."""
    output_options: Options = {}
    """`storage_options` for `output`."""
    io_retries: Annotated[int, Field(ge=0, le=20)] = 4
    """How often a task is tried again after a transient error."""
