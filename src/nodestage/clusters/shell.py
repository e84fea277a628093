"""The shell text that starts an agent on a host, in a container or not. Pure.

All quoting happens here. The text is POSIX sh, and expects `$run` to be the run's folder.
"""

from __future__ import annotations

import re
import shlex

from nodestage.clusters.base import AllocationRequest
from nodestage.clusters.transport.host_state import BUNDLES_FROM_RUN
from nodestage.errors import JobError
from nodestage.protocol.mailbox import ANY_ADDRESS, HOST_GPUS_FILE
from nodestage.spec.cluster import Cluster
from nodestage.stores import scheme_of
from nodestage.stores.patterns import fixed_folders, has_pattern
from nodestage.system.processes import RUN_VARIABLE

DEFAULT_SCRATCH = "/tmp"


def word(text: str) -> str:
    """Quote text as one word, in which only a leading `~`, `$NAME` and `${NAME}` are expanded."""
    parts = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.sub(r"^~(?=/|$)", "$HOME", text))
    quoted = (f'"{p}"' if n % 2 else shlex.quote(p) for n, p in enumerate(parts) if p)
    return "".join(quoted) or "''"


def preamble(spec: Cluster, request: AllocationRequest) -> list[str]:
    """The first lines of `start.sh`: they run `cluster.setup`, and set `$run` and `$bundle`.

    The script must be started in the run's folder, where it lies.
    """
    bundle = f'bundle=$(cd "$run/{BUNDLES_FROM_RUN}/{request.bundle.digest}" && pwd) || exit'
    if not spec.setup:
        return ["run=$PWD", bundle, "cd || cd /"]
    return [
        # `module` needs a login shell, whose start-up files may change the folder.
        '[ -n "$1" ] || exec bash -l "$PWD/start.sh" "$PWD"',
        "nodestage_run=$1; set --; cd || cd /",
        "setup_failed() {",
        '  for box in "$nodestage_run"/nodes/*; do',
        '    echo "cluster.setup failed at: $1" >"$box/agent.log"',
        '    tail -n 5 "$nodestage_run/launch.log" >>"$box/agent.log"',
        '    echo 1 >"$box/exit"',
        "  done",
        "}",
        """set -e; trap 'setup_failed "$BASH_COMMAND"' ERR""",
        *spec.setup,
        "set +eu; trap - ERR",
        "run=$nodestage_run",
        bundle,
    ]


def agent_command(spec: Cluster) -> str:
    """The command that runs an agent. It expects `$node` and `$id` too.

    Only the agent gets the id, so that clean-up does not end the shells that started it.
    """
    python = word(spec.python or "python3")
    return (
        f'env "{RUN_VARIABLE}=$id" {python} "$bundle" '
        f'agent "$run/nodes/$node" "$node" {ANY_ADDRESS}'
    )


def start_agent(spec: Cluster, request: AllocationRequest) -> list[str]:
    """The lines that start the agent on its node. The last one replaces the shell with it."""
    if not spec.image:
        return [f"exec {agent_command(spec)}"]
    runtime = spec.container_runtime
    options = ["--nv"] if request.wants_gpus else []
    options += map(shlex.quote, spec.container_args)
    # An image's own variables would override the host's.
    devices = f"{runtime.upper()}ENV_CUDA_VISIBLE_DEVICES"
    return [
        *prepare_mounts(spec, request),
        f'[ -z "${{CUDA_VISIBLE_DEVICES+set}}" ] || export {devices}="$CUDA_VISIBLE_DEVICES"',
        " ".join([f'exec {runtime} exec --bind "$mounts"', *options, word(spec.image), "\\"]),
        f"  {agent_command(spec)}",
    ]


def prepare_mounts(spec: Cluster, request: AllocationRequest) -> list[str]:
    """The lines that put the container's mounts in `$mounts`. They run on the node, outside it.

    A folder that is yet to be made is reached through the nearest one that exists.
    """
    paths = [url for at in request.secrets.locations for url in at.urls if not scheme_of(url)]
    paths = ["/".join(fixed_folders(path)) if has_pattern(path) else path for path in paths]
    if awkward := next((path for path in paths if re.search("[,:]", path)), None):
        raise JobError(f"A container cannot mount {awkward}, for its comma or colon. Rename it.")
    wanted = [word(spec.scratch or DEFAULT_SCRATCH), *map(shlex.quote, paths)]
    extra = [word(mount if ":" in mount else f"{mount}:{mount}") for mount in spec.mounts]
    own = '"$run:$run,$bundle:$bundle"'
    lines = [
        f"mounts={','.join([own, *extra])}",
        f"for path in {' '.join(dict.fromkeys(wanted))}; do",
        '  while [ ! -e "$path" ]; do path=$(dirname "$path"); done',
        '  case $path in / | .) ;; *) mounts="$mounts,$path:$path" ;; esac',
        "done",
        ': >"$run/nodes/$node/container"',  # what follows may take long: see `AgentFiles.is_late`
    ]
    if request.wants_gpus:
        lines.append(f'nvidia-smi -L >"$run/nodes/$node/{HOST_GPUS_FILE}" 2>&1')
    return lines
