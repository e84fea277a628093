"""The batch script. Pure.

It runs one `srun` for each group of like nodes. A single one would show an uneven node too few of
its GPUs, and one for each node would load the controller.
"""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass

from nodestage.clusters import shell
from nodestage.clusters.base import AllocationRequest, Handle
from nodestage.clusters.slurm.queue import Grant
from nodestage.clusters.slurm.settings import SBATCH_KEYS, is_upkeep, settings_for
from nodestage.protocol.job import Node
from nodestage.spec.cluster import SLOT_PREFIX, Cluster

# Shaped for the whole allocation, these would be taken for the agents' step's own.
_INHERITED = (
    "SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE SLURM_NTASKS_PER_GPU "
    "SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_CPU_BIND "
    "SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_EXACT SLURM_DISTRIBUTION"
)
# An agent must outlive the others of its step, to save what its node holds. Even with --no-kill,
# srun ends the step when its connection to one node breaks, unless SLURM_PTY_PORT is set: see
# step_launch_notify_io_failure in Slurm's src/api/step_launch.c.
_APART = {"SLURM_PTY_PORT": 0, "SLURM_OOM_KILL_STEP": 0}
_STEP_OPTIONS = (
    "--ntasks-per-node=1 --overlap --mpi=none --export=ALL",
    # A site's binding would put the one task, and so all the node's ranks, on one CPU.
    "--cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0",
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
    spec = settings_for(spec, is_upkeep(request))
    parts = _parts(spec, request)
    lines = ["#!/bin/bash"]
    for number, part in enumerate(parts):
        lines += ["#SBATCH hetjob"] if number else []
        lines += [f"#SBATCH {option}" for option in _options(spec, handle, part, first=not number)]
    lines += ["", *_functions(spec, request, handle)]
    lines += _hosts(handle, counted=isinstance(spec.nodes, int))
    for number, part in enumerate(parts):
        gres = _gres(spec, request, part.nodes[0]) if request.wants_gpus else None
        lines.append(_start(handle, part.nodes, gres, number if parts[1:] else None))
    return "\n".join([*lines, "wait", ""])


def steps_script(
    spec: Cluster, request: AllocationRequest, handle: Handle, grants: list[Grant]
) -> str:
    """The script that starts the agents within an allocation that the user already holds."""
    lines = ["#!/bin/bash", *_functions(spec, request, handle), *_hosts(handle, counted=False)]
    granted = {grant.node: grant for grant in grants}
    alike: dict[tuple[int, int | None], list[Node]] = {}
    for node in request.job.nodes:
        grant = granted[node.name]
        alike.setdefault((grant.gpus if request.wants_gpus else 0, grant.group), []).append(node)
    for (gpus, group), nodes in alike.items():
        # A step's --gres is refused within an allocation that was made with --gpus. Only by
        # asking for all of their GPUs does --gpus give each node its own number.
        lines.append(_start(handle, nodes, f"--gpus={gpus * len(nodes)}" if gpus else None, group))
    return "\n".join([*lines, "wait", ""])


def _gres(spec: Cluster, request: AllocationRequest, node: Node) -> str | None:
    count = spec.upkeep.gpus if is_upkeep(request) else node.ranks * request.wants_gpus
    return f"--gres={spec.gres}:{count}" if count and spec.gres != "none" else None


def _parts(spec: Cluster, request: AllocationRequest) -> list[_Part]:
    parts: dict[tuple[str, ...], _Part] = {}
    for node in request.job.nodes:
        if request.runs_ranks:
            cpus = spec.cpus_per_rank and spec.cpus_per_rank * node.ranks
            memory = spec.memory_per_rank and spec.memory_per_rank * node.ranks
        else:
            cpus = spec.upkeep.cpus or spec.cpus_per_rank
            memory = spec.upkeep.memory or spec.memory_per_rank
        wanted = (
            _gres(spec, request, node),
            cpus and f"--cpus-per-task={cpus}",
            memory and f"--mem={math.ceil(memory / 2**20)}M",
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
    # One task a node is the default. If told so, Slurm 24.11 finds no node for --mincpus over 1.
    floors = {option for option in part.options if option.startswith("--mincpus")}
    options += [] if floors - {"--mincpus=1"} else ["--ntasks-per-node=1"]
    options += part.options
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


def _function(name: str, *body: str) -> list[str]:
    return [f"{name}() {{", *(f"  {line}" for line in body), "}"]


def _functions(spec: Cluster, request: AllocationRequest, handle: Handle) -> list[str]:
    """The lines that define `start`, which runs the agents of the nodes numbered in `group`."""
    with_pyxis = spec.image and spec.container_runtime == "pyxis"
    in_image = [f"exec {shell.agent_command(spec)}"]
    agent = in_image if with_pyxis else shell.start_agent(spec, request)
    plain = ['step "$@" bash -c "$(declare -f find_node on_node); on_node"', "ended $?"]
    return [
        *shell.preamble(spec, request),
        f"unset {_INHERITED}",
        "export run bundle",
        *_node_functions(handle, agent),
        *_step_functions(),
        *(_start_with_pyxis(spec, request) if with_pyxis else _function("start", *plain)),
    ]


def _node_functions(handle: Handle, agent: list[str]) -> list[str]:
    """What each task runs. It is POSIX sh, as with pyxis it runs in the image."""
    return [
        *_function(
            "find_node",
            "index=0 own=$(uname -n)",
            "while read -r node host; do",
            f'  case $host in "$SLURMD_NODENAME" | "$own") id={handle.run}-$index; return ;; esac',
            "  index=$((index + 1))",
            'done <"$run/hosts"',
            'echo "$SLURMD_NODENAME is not in cluster.nodes by that name." >&2; exit 1',
        ),
        *_function(
            "on_node",
            f"unset {' '.join(_APART)}; find_node",
            "(",
            *(f"  {line}" for line in agent),
            ') >"$run/nodes/$node/agent.log" 2>&1 &',
            # Where Slurm tracks processes by cgroup, it warns the task and not its children.
            "trap 'kill $!' TERM INT",
            "while wait $!; code=$?; kill -0 $! 2>/dev/null; do :; done",
            'echo $code >"$run/nodes/$node/exit"; : >"$run/ended"',
        ),
    ]


def _step_functions() -> list[str]:
    apart = " ".join(f"{name}={value}" for name, value in _APART.items())
    return [
        *_function(
            "step",
            'list=; for i in "${group[@]}"; do list+=,${hosts[i]}; done',
            f"{apart} \\",
            'srun --nodelist="${list#,}" --nodes=${#group[@]} --ntasks=${#group[@]} \\',
            *(f"  {options} \\" for options in _STEP_OPTIONS),
            '  --chdir="$run" "$@" >>"$run/srun-$group.log" 2>&1',
        ),
        # For the nodes whose task never ran, or was killed with its agent.
        *_function(
            "ended",
            'for i in "${group[@]}"; do',
            "  box=$run/nodes/${nodes[i]}",
            '  [ ! -e "$box/exit" ] || continue',
            '  tail -n 8 "$run/srun-$group.log" >>"$box/agent.log"; echo "$1" >"$box/exit"',
            "done",
            ': >"$run/ended"',
        ),
    ]


def _start_with_pyxis(spec: Cluster, request: AllocationRequest) -> list[str]:
    """A first step finds each node's mounts. Nodes with the same mounts then share a step."""
    assert spec.image
    container = [
        f"--container-image={shell.word(spec.image)}",
        '--container-mounts="$mounts"',
        '--container-workdir="$run"',
        *(["--container-env=CUDA_VISIBLE_DEVICES"] if request.wants_gpus else []),
        *map(shlex.quote, spec.container_args),
    ]
    return [
        *_function(
            "find_mounts",
            "find_node",
            *shell.prepare_mounts(spec, request),
            'echo "$mounts" >"$run/nodes/$node/mounts"',
        ),
        *_function(
            "start",
            'step "$@" bash -c "$(declare -f find_node find_mounts); find_mounts" ||',
            "  { ended $?; return; }",
            "declare -A alike",
            'for i in "${group[@]}"; do',
            '  mounts=$(cat "$run/nodes/${nodes[i]}/mounts") || { ended 1; return; }',
            '  alike[$mounts]+=" $i"',
            "done",
            'for mounts in "${!alike[@]}"; do',
            '  read -ra group <<<"${alike[$mounts]}"',
            "  {",
            '    step "$@" \\',
            *(f"      {option} \\" for option in container),
            '      sh -c "$(declare -f find_node on_node); on_node"',
            "    ended $?",
            "  } &",
            "done",
            "wait",
        ),
    ]


def _hosts(handle: Handle, counted: bool) -> list[str]:
    """The lines that list each node with its host, for the tasks and for the flow."""
    nodes = f"{SLOT_PREFIX}{{1..{len(handle.nodes)}}}" if counted else shlex.join(handle.nodes)
    hosts = '$(scontrol show hostnames "$SLURM_JOB_NODELIST")' if counted else '"${nodes[@]}"'
    return [
        f"nodes=({nodes})",
        f"hosts=({hosts})",
        'for i in "${!nodes[@]}"; do echo "${nodes[i]} ${hosts[i]:-?}"; done >"$run/hosts"',
    ]


def _start(handle: Handle, nodes: list[Node], gpus: str | None, het_group: int | None) -> str:
    names = {node.name for node in nodes}
    numbers = [str(number) for number, name in enumerate(handle.nodes) if name in names]
    group = '"${!nodes[@]}"' if len(numbers) == len(handle.nodes) else " ".join(numbers)
    options = [gpus or "--gres=none", *([] if het_group is None else [f"--het-group={het_group}"])]
    return f"group=({group}); start {shlex.join(options)} &"
