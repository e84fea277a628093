"""The batch script. Pure.

It runs one `srun` per node: a single one would show an uneven node too few of its GPUs.
"""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass

from nodestage.clusters import shell
from nodestage.clusters.base import AllocationRequest, Handle
from nodestage.clusters.slurm.queue import Grant
from nodestage.protocol.job import Node
from nodestage.spec.cluster import Cluster

# The keys of the `cluster` block that are options of sbatch by the same name.
SBATCH_KEYS = ("partition", "account", "qos", "constraint")
# Shaped for the whole allocation, these would be taken for each one-task step's own.
_INHERITED = (
    "SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE SLURM_NTASKS_PER_GPU "
    "SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_CPU_BIND "
    "SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK"
)


@dataclass(frozen=True)
class _Part:
    """Nodes that ask for the same. Several parts make a heterogeneous job."""

    nodes: list[Node]
    options: tuple[str, ...]


def job_name(handle: Handle) -> str:
    return f"nodestage-{handle.run}"


def batch_script(spec: Cluster, request: AllocationRequest, handle: Handle) -> str:
    """The script for `sbatch`: it asks for the nodes, and starts an agent on each."""
    parts = _parts(spec, request)
    lines = ["#!/bin/bash"]
    for number, part in enumerate(parts):
        lines += ["#SBATCH hetjob"] if number else []
        lines += [f"#SBATCH {option}" for option in _options(spec, handle, part, first=not number)]
    lines += ["", *_functions(spec, request)]
    if isinstance(spec.nodes, int):
        lines.append('hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))')
    for number, part in enumerate(parts):
        for index, node in enumerate(part.nodes):
            host = f'"${{hosts[{index}]}}"' if isinstance(spec.nodes, int) else node.name
            group = number if len(parts) > 1 else None
            lines.append(_start(handle, node, host, group, _gres(spec, request, node)))
    return "\n".join([*lines, "wait", ""])


def steps_script(
    spec: Cluster, request: AllocationRequest, handle: Handle, grants: list[Grant]
) -> str:
    """The script that starts the agents within an allocation that the user already holds."""
    lines = ["#!/bin/bash", *_functions(spec, request)]
    granted = {grant.node: grant for grant in grants}
    for node in request.job.nodes:
        grant = granted[node.name]
        gres = _gres(spec, request, node) if grant.gpus else None
        lines.append(_start(handle, node, node.name, grant.group, gres))
    return "\n".join([*lines, "wait", ""])


def _gres(spec: Cluster, request: AllocationRequest, node: Node) -> str | None:
    wanted = request.wants_gpus and spec.gres != "none"
    return f"--gres={spec.gres}:{node.ranks}" if wanted else None


def _parts(spec: Cluster, request: AllocationRequest) -> list[_Part]:
    parts: dict[tuple[str, ...], _Part] = {}
    for node in request.job.nodes:
        ranks = node.ranks if request.runs_ranks else 1
        wanted = (
            _gres(spec, request, node),
            spec.cpus_per_rank and f"--cpus-per-task={spec.cpus_per_rank * ranks}",
            spec.memory_per_rank and f"--mem={math.ceil(spec.memory_per_rank * ranks / 2**20)}M",
        )
        options = tuple(option for option in wanted if isinstance(option, str))
        parts.setdefault(options, _Part([], options)).nodes.append(node)
    if request.wants_gpus and spec.gres == "none":
        return [_Part(part.nodes, (*part.options, "--exclusive")) for part in parts.values()]
    if request.runs_ranks and not spec.cpus_per_rank:
        # A floor only, which leaves a cluster's DefCpuPerGPU in force.
        return [
            _Part(part.nodes, (*part.options, f"--mincpus={max(n.ranks for n in part.nodes)}"))
            for part in parts.values()
        ]
    return list(parts.values())


def _options(spec: Cluster, handle: Handle, part: _Part, first: bool) -> list[str]:
    options = [f"--job-name={job_name(handle)}", f"--nodes={len(part.nodes)}"]
    if not isinstance(spec.nodes, int):
        options.append(f"--nodelist={','.join(node.name for node in part.nodes)}")
    options += ["--ntasks-per-node=1", *part.options]
    options += [f"--{key}={getattr(spec, key)}" for key in SBATCH_KEYS if getattr(spec, key)]
    if spec.time:
        hours, minutes = divmod(math.ceil(spec.time / 60), 60)
        options.append(f"--time={hours}:{minutes:02d}:00")
    # The flow starts the next attempt itself; and the nodes that are left must still upload.
    options += ["--no-requeue", "--no-kill"]
    if first:
        options += ["--output=launch.log", "--export=ALL"]
    lines = list(map(_directive_word, options))
    for argument in map(_directive_word, spec.sbatch_args):
        if argument.startswith("-"):
            lines.append(argument)
        else:
            lines[-1] += f" {argument}"
    return lines


def _directive_word(text: str) -> str:
    """Quote a word for an `#SBATCH` line, where nothing is expanded and `#` ends the line."""
    if shlex.quote(text) == text:
        return text
    name, equals, value = text.partition("=") if text.startswith("--") else ("", "", text)
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'{name}{equals}"{escaped}"'


def _functions(spec: Cluster, request: AllocationRequest) -> list[str]:
    step = 'srun --nodes=1 --ntasks=1 --overlap --mpi=none --export=ALL --chdir="$run" "$@"'
    on_node = 'bash -c "$(declare -f on_node); on_node"'
    if spec.image and spec.container_runtime == "pyxis":
        body = [*shell.prepare_mounts(spec, request), 'echo "$mounts" >"$run/nodes/$node/mounts"']
        container = [
            f"--container-image={shell.word(spec.image)}",
            '--container-mounts="$(cat "$run/nodes/$node/mounts")"',
            '--container-workdir="$run"',
            *(["--container-env=CUDA_VISIBLE_DEVICES"] if request.wants_gpus else []),
            *map(shlex.quote, spec.container_args),
        ]
        start = [
            f"{step} {on_node} &&",
            f"{step} \\",
            *(f"  {option} \\" for option in container),
            f"  {shell.agent_command(spec)}",
        ]
    else:
        body, start = shell.start_agent(spec, request), [f"{step} {on_node}"]
    return [
        *shell.preamble(spec, request),
        f"unset {_INHERITED}",
        "on_node() {",
        *(f"  {line}" for line in body),
        "}",
        "start() {",
        "  export run bundle node=$1 id=$2; shift 2",
        "  {",
        *(f"    {line}" for line in start),
        '  } >"$run/nodes/$node/agent.log" 2>&1',
        '  echo $? >"$run/nodes/$node/exit"',
        "}",
    ]


def _start(handle: Handle, node: Node, host: str, group: int | None, gres: str | None) -> str:
    # A step's --gres is refused within an allocation that was made with --gpus.
    gres = (gres or "--gres=none").replace("--gres=gpu:", "--gpus=")
    options = [shlex.quote(gres), *([] if group is None else [f"--het-group={group}"])]
    return f"start {node.name} {handle.run_on(node.name)} --nodelist={host} {' '.join(options)} &"
