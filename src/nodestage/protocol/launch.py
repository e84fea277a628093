"""The commands and variables of a node's ranks. It does no IO, so `plan` can show them."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from nodestage.protocol.codec import encode
from nodestage.protocol.command import CACHE_NAME, fill_in
from nodestage.protocol.job import Launcher, Node, ResolvedJob
from nodestage.protocol.streaming import Placement

SAVE_FLAG_VARIABLE = "NODESTAGE_SAVE_FLAG"


@dataclass(frozen=True)
class Setting:
    """What only the node knows, once the data is staged and the attempt begun."""

    python: str
    bundle: str
    recipe: str  # the file
    datasets: dict[str, str]
    checkpoints: str
    resume: str
    save_flag: str
    master_address: str
    master_port: int
    attempt: int
    cpus: int
    interface: str = ""
    cache: str = "{node.cache}"
    shares: dict[str, float] = field(default_factory=dict)  # of each partitioned dataset
    placements: dict[str, Placement] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    rank: int
    argv: list[str]
    env: dict[str, str]
    cpus: frozenset[int] | None = None  # to bind it to


def data_variable(dataset: str) -> str:
    return "NODESTAGE_DATA_" + re.sub(r"\W", "_", dataset).upper()


def share_variable(dataset: str) -> str:
    return data_variable(dataset).replace("_DATA_", "_SHARE_", 1)


def placement_variable(dataset: str) -> str:
    return data_variable(dataset).replace("_DATA_", "_PLACEMENT_", 1)


def launches(job: ResolvedJob, node: Node, setting: Setting) -> list[Launch]:
    """Return what this node starts. The default sets torchrun's variables, and needs no torch."""
    assert job.training is not None
    index = _index_of(job, node)
    first_rank = sum(other.ranks for other in job.nodes[:index])
    argv, env = command_of(job, node, setting), shared_env(job, node, setting)
    if job.training.launcher is Launcher.MPI:
        argv = ["mpirun", "-np", str(sum(n.ranks for n in job.nodes)), "-H", hosts_of(job), *argv]
    if job.training.launcher is not Launcher.TORCHRUN:
        runs_here = job.training.launcher is Launcher.NONE or index == 0
        return [Launch(first_rank, argv, env)] if runs_here else []
    world = str(sum(other.ranks for other in job.nodes))
    env |= {
        "WORLD_SIZE": world,
        "LOCAL_WORLD_SIZE": str(node.ranks),
        "GROUP_RANK": str(index),
        "GROUP_WORLD_SIZE": str(len(job.nodes)),
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": world,
        "TORCHELASTIC_RUN_ID": job.name,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    return [
        Launch(rank, argv, env | {"RANK": f"{rank}", "ROLE_RANK": f"{rank}", "LOCAL_RANK": f"{i}"})
        for i, rank in enumerate(range(first_rank, first_rank + node.ranks))
    ]


def default_env(node: Node, setting: Setting) -> dict[str, str]:
    """Return the variables that the node's own environment and the job's `env` may override."""
    threads = max(1, setting.cpus // node.machine_ranks)
    env = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
    env["TRITON_CACHE_DIR"] = f"{setting.cache}/triton"
    env["TORCHINDUCTOR_CACHE_DIR"] = f"{setting.cache}/inductor"
    # Gloo otherwise takes the host name's address, which may be 127.0.1.1 or none at all.
    return env | {"GLOO_SOCKET_IFNAME": setting.interface}


def _index_of(job: ResolvedJob, node: Node) -> int:
    return [each.name for each in job.nodes].index(node.name)


def hosts_of(job: ResolvedJob) -> str:
    return ",".join(f"{node.name}:{node.ranks}" for node in job.nodes)


def command_of(job: ResolvedJob, node: Node, setting: Setting) -> list[str]:
    assert job.training is not None
    if entry := job.training.program.bundle_entry:
        return [setting.python, setting.bundle, entry, setting.recipe]
    assert job.training.command
    values = {
        "cluster.nodes": str(len(job.nodes)),
        "cluster.ranks": str(sum(each.ranks for each in job.nodes)),
        "node.ranks": str(node.ranks),
        "node.index": str(_index_of(job, node)),
        CACHE_NAME: setting.cache,
        **{f"params.{name}": value for name, value in job.training.params.items()},
        **setting.datasets,
        "checkpoints": setting.checkpoints,
        "resume": setting.resume,
        "hosts": hosts_of(job),
    }
    program, *arguments = fill_in(job.training.command, values)
    return [setting.python if program == "python" else program, *arguments]


def shared_env(job: ResolvedJob, node: Node, setting: Setting) -> dict[str, str]:
    assert job.training is not None
    return {
        "MASTER_ADDR": setting.master_address,
        "MASTER_PORT": str(setting.master_port),
        "NODE_RANK": str(_index_of(job, node)),
        "NODESTAGE_NODE": node.name,
        "NODESTAGE_HOSTS": hosts_of(job),
        "NODESTAGE_ATTEMPT": str(setting.attempt),
        "NODESTAGE_DEVICE": job.training.device.value,
        "NODESTAGE_CHECKPOINTS": setting.checkpoints,
        "NODESTAGE_CACHE": setting.cache,
        "NODESTAGE_RESUME": setting.resume,
        SAVE_FLAG_VARIABLE: setting.save_flag,
        **{data_variable(name): path for name, path in setting.datasets.items()},
        **{share_variable(name): f"{share:.6g}" for name, share in setting.shares.items()},
        **{placement_variable(n): json.dumps(encode(p)) for n, p in setting.placements.items()},
    }
