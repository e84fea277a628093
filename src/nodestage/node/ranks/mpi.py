"""Running Open MPI's or Hydra's `mpirun` over the job's nodes.

It starts its daemons through our `ssh`, so it needs no sshd and no help from a scheduler.
"""

from __future__ import annotations

import os
import shlex
import subprocess
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.node.context import Context
from nodestage.node.net.network import Network
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol import launch
from nodestage.protocol.job import ResolvedJob

_SCRIPT_VARIABLE = "NODESTAGE_RANK_SCRIPT"
# A socket's path has at most 107 bytes, and multiprocessing, as in a DataLoader, adds to TMPDIR.
_LONGEST_TMPDIR_BYTES = 107 - len("/pymp-12345678/listener-12345678")
_FOLDER_SETTINGS = (
    *("OMPI_MCA_btl_vader_backing_directory", "OMPI_MCA_btl_sm_backing_directory"),
    *("OMPI_MCA_orte_tmpdir_base", "PRTE_MCA_prte_tmpdir_base"),
)


def default_env(context: Context, temporary: Path) -> dict[str, str]:
    """Return Open MPI's settings. Version 4 reads OMPI_MCA_*, and 5's launcher PRTE_MCA_*."""
    # The head's settings are sent to all nodes, so they name every node's interface.
    interfaces = ",".join(sorted({peer.interface for peer in context.network.peers}))
    env = {
        "OMPI_MCA_plm": "rsh",
        "PRTE_MCA_plm": "ssh",
        **dict.fromkeys(("OMPI_MCA_ras", "PRTE_MCA_ras"), "^slurm"),
        **dict.fromkeys(("OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"), interfaces),
        "PRTE_MCA_prte_if_include": interfaces,
        **dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1"),
    }
    if len(os.fsencode(temporary)) <= _LONGEST_TMPDIR_BYTES:
        env["TMPDIR"] = str(temporary)
    # Shared memory and session folders are named by the host, so nodes on one machine would
    # overwrite each other's. The head keeps the usual places, as its own would be sent to all.
    if context.index and context.node.machine_ranks > context.node.ranks:
        env |= dict.fromkeys(_FOLDER_SETTINGS, str(temporary))
    return env


def write_rank_script(workspace: Workspace, argv: list[str]) -> dict[str, str]:
    """Write this node's command to a script, and return the variable that names it.

    mpirun gives all nodes one command, but each node has paths of its own.
    """
    script = workspace.root / "rank.sh"
    lines = [
        'export RANK="${OMPI_COMM_WORLD_RANK:-$PMI_RANK}"',
        'export WORLD_SIZE="${OMPI_COMM_WORLD_SIZE:-$PMI_SIZE}"',
        'export LOCAL_RANK="${OMPI_COMM_WORLD_LOCAL_RANK:-$MPI_LOCALRANKID}"',
        'export LOCAL_WORLD_SIZE="${OMPI_COMM_WORLD_LOCAL_SIZE:-$MPI_LOCALNRANKS}"',
        "[ ! -t 1 ] || unset PYTHONUNBUFFERED",  # or mpirun tags every piece of a line
    ]
    lines.append(f"cd {shlex.quote(str(workspace.code))} && exec {shlex.join(argv)}")
    script.write_text("\n".join(lines) + "\n", errors="surrogateescape")
    return {_SCRIPT_VARIABLE: str(script)}


def mpirun(job: ResolvedJob, network: Network, env: dict[str, str]) -> list[str]:
    """Return the command line for whichever mpirun is on the PATH in `env`."""
    asked = subprocess.run(
        ["mpirun", "--version"], env=env, capture_output=True, timeout=job.timing.short_program_s
    )
    version = (asked.stdout + asked.stderr).decode(errors="replace")
    hosts = launch.hosts_of(job)
    if "Open MPI" in version or "OpenRTE" in version:
        options = ["-H", hosts, "--map-by", "slot", "--bind-to", "none", "--tag-output"]
    elif "HYDRA" in version:
        options = ["-hosts", hosts, "-launcher", "ssh", "-localhost", network.address]
        options += ["-rmk", "user", "-genvnone", "-wdir", "/", "-prepend-rank"]
    else:
        raise NodestageError(
            f"`launcher: mpi` drives Open MPI and MPICH, and this mpirun says {version[:200]!r}. "
            "Use `launcher: head`, with your own mpirun line and {hosts}."
        )
    world = str(sum(node.ranks for node in job.nodes))
    return ["mpirun", "-np", world, *options, "sh", "-c", f'exec sh "${_SCRIPT_VARIABLE}"']
