"""Starting a node's ranks: their environment, and the launcher that the job chose."""

from __future__ import annotations

import dataclasses
import os
import pwd
import sys
from pathlib import Path

import nodestage
from nodestage.node.context import Context
from nodestage.node.ranks import mpi, remote_shell, stacks
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol import launch
from nodestage.protocol.codec import Json
from nodestage.system.cgroups import usable_cpus
from nodestage.system.files import write_json
from nodestage.system.gpus import visible_gpus
from nodestage.system.processes import RUN_VARIABLE, search_path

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
    def __init__(
        self,
        context: Context,
        files: Workspace,
        ranks: Ranks,
        rendezvous: Json,
        datasets: dict[str, Json],
    ) -> None:
        assert context.job.training
        self._context = context
        self._training = context.job.training
        self._files = files
        self._ranks = ranks
        self._rendezvous = rendezvous
        self._datasets = datasets

    def start(self, master_port: int) -> None:
        context, files, launcher = self._context, self._files, self._training.launcher
        job, node = context.job, context.node
        if self._training.recipe is not None:
            folders = {"reports": str(files.reports), "logs": str(files.logs)}
            write_json(files.recipe, {**self._training.recipe, **folders})
        setting = self._setting(master_port)
        base = self._base_env(setting)
        launches = launch.launches(job, node, setting)
        if launcher in ("mpi", "head"):
            base = mpi.default_env(context.network, files.temporary) | base
            base |= launch.shared_env(job, node, setting)
            base["PATH"] = f"{remote_shell.install(context, files.root, BUNDLE)}:{base['PATH']}"
            if "SLURM_JOB_ID" in base:  # for a site's own launcher, such as ibrun
                ranks = [each.ranks for each in job.nodes]
                base |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(sum(ranks)))
                base["SLURM_NNODES"] = str(len(ranks))
                base["SLURM_TASKS_PER_NODE"] = ",".join(map(str, ranks))
            if launcher == "mpi":
                base |= mpi.write_rank_script(files, launch.command_of(job, setting))
                argv = mpi.mpirun(job, context.network, base) if launches else []
                launches = [dataclasses.replace(each, argv=argv) for each in launches]
            server = remote_shell.Server(self._ranks, files.code, base)
            context.network.services["shell"] = server.answer
        for each in launches:
            env = base | each.env
            if "SLURM_JOB_ID" in env and launcher == "torchrun":
                env |= {name: env[ours] for ours, name in _SLURM_NAME_OF.items()}
            each = dataclasses.replace(each, env=env)
            self._ranks.start(each, files.code, files.logs, context.journal, job)

    def _setting(self, master_port: int) -> launch.Setting:
        files, resume = self._files, self._rendezvous["resume"]
        return launch.Setting(
            python=sys.executable,
            trainer=[BUNDLE, "trainer", str(files.recipe)],
            datasets={name: staged["path"] for name, staged in self._datasets.items()},
            checkpoints=str(files.checkpoints),
            resume=str(files.checkpoints / resume["name"]) if resume else "",
            save_flag=str(files.save_flag),
            master_address=self._context.job.network.address or self._rendezvous["address"],
            master_port=master_port,
            attempt=self._rendezvous["attempt"],
            cpus=usable_cpus(),
            shares={n: d["share"] for n, d in self._datasets.items() if d["share"]},
            interface=self._context.network.interface,
        )

    def _base_env(self, setting: launch.Setting) -> dict[str, str]:
        context, files = self._context, self._files
        env = {**launch.default_env(context.node, setting), **os.environ}
        if "SLURM_JOB_ID" in env:
            env = {name: value for name, value in env.items() if not name.startswith(_SLURM_STEP)}
            env["SLURM_OVERLAP"] = "1"  # or a script's own srun would wait for the agents to end
        env |= {"PWD": str(files.code), "PATH": search_path(), RUN_VARIABLE: files.root.name}
        # A container's random UID has no name and no home, and libraries expect both.
        try:
            pwd.getpwuid(os.getuid())
        except KeyError:
            env.setdefault("USER", f"user{os.getuid()}")
        if not os.access(env.get("HOME", ""), os.W_OK):
            env["HOME"] = str(files.temporary)
        if self._training.hide_gpus and visible_gpus():
            env["CUDA_VISIBLE_DEVICES"] = ""
        env |= context.secrets.train_env
        env |= stacks.prepare(files, env)
        return env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{BUNDLE}"}  # for `nodestage.trainer`
