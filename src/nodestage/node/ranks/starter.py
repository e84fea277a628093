"""Starting a node's ranks: their environment, and the launcher that the job chose."""

from __future__ import annotations

import dataclasses
import os
import pwd
import sys
from collections.abc import Mapping
from pathlib import Path

import nodestage
from nodestage.node.context import Context
from nodestage.node.ranks import hub_cache, mpi, nccl, numa, remote_shell, stacks
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.workspace import Workspace
from nodestage.output.layout import Layout
from nodestage.protocol import launch
from nodestage.protocol.attempt import Rendezvous
from nodestage.protocol.codec import encode
from nodestage.protocol.command import misspelt_counts
from nodestage.protocol.job import Launcher
from nodestage.protocol.packages import PYTHON_VARIABLE
from nodestage.protocol.remote_shell import RunCommand
from nodestage.protocol.replies import StagedDataset
from nodestage.system.cgroups import usable_cpus
from nodestage.system.files import write_json
from nodestage.system.gpus import visible_gpus
from nodestage.system.processes import RUN_VARIABLE, search_path
from nodestage.system.rdma import raise_memlock

BUNDLE = str(Path(nodestage.__file__).parent.parent)
# What srun told the agent's one-task step. It is not true of the ranks, or of a new step.
_SLURM_STEP = (
    *("SLURM_STEP", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"),
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES", "SLURM_TASKS_PER_NODE"),
    *("SLURM_CPU_BIND", "SLURM_DISTRIBUTION", "PMI_", "PMIX_"),
)
_SLURM_NAME_OF = {
    "RANK": "SLURM_PROCID",
    "LOCAL_RANK": "SLURM_LOCALID",
    "GROUP_RANK": "SLURM_NODEID",
    "WORLD_SIZE": "SLURM_NTASKS",
    "GROUP_WORLD_SIZE": "SLURM_NNODES",
}


class Starter:
    """Works out the commands and variables of this node's ranks, and starts them."""

    def __init__(
        self,
        context: Context,
        workspace: Workspace,
        ranks: Ranks,
        datasets: Mapping[str, StagedDataset],
        packages: str | None = None,
    ) -> None:
        self._context = context
        self._workspace = workspace
        self._ranks = ranks
        self._datasets = dict(datasets)
        self._packages = packages

    def link_writable_datasets(self) -> None:
        for name, staged in self._datasets.items():
            if self._context.job.datasets[name].writable:
                path = self._workspace.link_dataset(name, staged.path)
                self._datasets[name] = dataclasses.replace(staged, path=path)

    def start(self, rendezvous: Rendezvous, master_port: int) -> None:
        context, launcher = self._context, self._context.training.launcher
        if context.index == 0 and (
            warning := misspelt_counts(context.training.command or [], self._datasets)
        ):
            context.journal.notice(warning, warning=True)
        self._write_recipe()
        setting = self._setting(rendezvous, master_port)
        base = self._base_env(setting)
        launches = launch.launches(context.job, context.node, setting)
        if launcher.starts_from_head:
            base = self._launcher_env(setting, base)
            if launcher is Launcher.MPI:
                base |= mpi.write_rank_script(
                    self._workspace, launch.command_of(context.job, context.node, setting)
                )
                argv = mpi.mpirun(context.job, context.network, base) if launches else []
                launches = [dataclasses.replace(each, argv=argv) for each in launches]
            server = remote_shell.Server(
                self._ranks, base, setting.attempt, context.job.timing.heartbeat_s
            )
            context.network.serve(RunCommand, server.answer)
        raise_memlock()
        bound = numa.cpus_of_ranks(context)
        for n, each in enumerate(launches):
            env = base | each.env
            if "SLURM_JOB_ID" in env and launcher is Launcher.TORCHRUN:
                env |= {name: env[ours] for ours, name in _SLURM_NAME_OF.items()}
            self._ranks.start(dataclasses.replace(each, env=env, cpus=bound[n] if bound else None))

    def _write_recipe(self) -> None:
        """Write the job's recipe, if it has one, with what only the node knows."""
        workspace, timing = self._workspace, encode(self._context.job.timing)
        if recipe := self._context.training.recipe:
            folders = {"reports": str(workspace.reports), "logs": str(workspace.logs)}
            write_json(workspace.recipe, {**recipe, **folders, "timing": timing})

    def _setting(self, rendezvous: Rendezvous, master_port: int) -> launch.Setting:
        workspace, training = self._workspace, self._context.training
        layout = Layout(training.checkpoint_pattern)
        resume = layout.resume_path(rendezvous.resume.commit) if rendezvous.resume else None
        return launch.Setting(
            python=sys.executable,
            bundle=BUNDLE,
            recipe=str(workspace.recipe),
            datasets={name: staged.path for name, staged in self._datasets.items()},
            checkpoints=str(workspace.checkpoints),
            resume=str(workspace.checkpoints / resume) if resume else "",
            save_flag=str(workspace.save_flag),
            master_address=self._context.job.network.address or rendezvous.address,
            master_port=master_port,
            attempt=rendezvous.attempt,
            cpus=usable_cpus(),
            shares={name: each.share for name, each in self._datasets.items() if each.share},
            placements={n: d.placement for n, d in self._datasets.items() if d.placement},
            interface=self._context.network.interface,
            cache=str(workspace.cache),
        )

    def _launcher_env(self, setting: launch.Setting, base: dict[str, str]) -> dict[str, str]:
        """Add what a launcher on the first node needs to start processes on the others."""
        context, workspace = self._context, self._workspace
        env = mpi.default_env(context, workspace.temporary) | base
        env |= launch.shared_env(context.job, context.node, setting)
        shim = remote_shell.install(context, workspace.root, BUNDLE, setting.attempt)
        env["PATH"] = f"{shim}:{env['PATH']}"
        if "SLURM_JOB_ID" in env:  # for a site's own launcher, such as ibrun
            ranks = [node.ranks for node in context.job.nodes]
            env |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(sum(ranks)))
            env["SLURM_NNODES"] = str(len(ranks))
            env["SLURM_TASKS_PER_NODE"] = ",".join(map(str, ranks))
        return env

    def _base_env(self, setting: launch.Setting) -> dict[str, str]:
        context, workspace = self._context, self._workspace
        env = {**launch.default_env(context.node, setting), **os.environ}
        if "SLURM_JOB_ID" in env:
            env = {name: value for name, value in env.items() if not name.startswith(_SLURM_STEP)}
            env["SLURM_OVERLAP"] = "1"  # or a script's own srun would wait for the agents to end
        env |= {
            "PWD": str(workspace.code),
            "PATH": search_path(),
            RUN_VARIABLE: workspace.root.name,
        }
        # A container's random UID has no name and no home, and libraries expect both.
        try:
            pwd.getpwuid(os.getuid())
        except KeyError:
            env.setdefault("USER", f"user{os.getuid()}")
        if not os.access(env.get("HOME", ""), os.W_OK):
            env["HOME"] = str(workspace.temporary)
        if context.training.hide_gpus and visible_gpus():
            env["CUDA_VISIBLE_DEVICES"] = ""
        env |= context.secrets.train_env
        env |= nccl.interface_env(env, setting.interface, bool(context.job.network.interfaces))
        hub = hub_cache.prepare(workspace.root / "hub", self._datasets, env)
        if hub_cache.OFFLINE in hub and context.index == 0:
            context.journal.notice(
                "the ranks use the Hub offline, as a model is staged. To download or push others, "
                f"set `{hub_cache.OFFLINE}: 0` in `train.env`"
            )
        env |= hub
        if self._packages:
            for name, first in ("PYTHONPATH", self._packages), ("PATH", f"{self._packages}/bin"):
                env[name] = os.pathsep.join(filter(None, (first, env.get(name))))
            env[PYTHON_VARIABLE] = sys.executable
        env |= stacks.prepare(workspace, env)
        return env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{BUNDLE}"}  # for `nodestage.trainer`
