"""This node's part in `nodestage doctor`'s all-reduce: the job's launch, with another command."""

from __future__ import annotations

import copy
import os
from dataclasses import replace
from pathlib import Path

from nodestage.errors import NodestageError
from nodestage.node.checks.fabric import judge_transport, wants_tcp, warnings_in
from nodestage.node.context import Context
from nodestage.node.ranks import nccl
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.starter import BUNDLE, Starter
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol.attempt import Rendezvous
from nodestage.protocol.checks import Check
from nodestage.protocol.codec import Json
from nodestage.protocol.command import Command
from nodestage.protocol.job import Launcher, Program
from nodestage.system.deadline import Deadline
from nodestage.system.rdma import find_rdma


class AllReduceCheck:
    """Runs it, and afterwards says what NCCL's logs show of it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._logs: Path | None = None

    def run(self, master_port: int) -> Json | None:
        """Return the figures on the first node. Under mpirun, the others wait to be stopped."""
        context = copy.copy(self._context)  # the agent's own keeps the job as it is
        workspace = Workspace(self._context.run_folder(), "doctor", 0)
        self._logs = workspace.reports
        logging = {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT,NET",
            "NCCL_DEBUG_FILE": str(self._logs).replace("%", "%%") + "/nccl-%p.log",
        }
        context.secrets = replace(context.secrets, train_env=context.secrets.train_env | logging)
        try:
            return _run_ranks(context, workspace, master_port)
        except NodestageError as error:
            raise NodestageError("\n".join([str(error), *warnings_in(self._log())])) from None

    def transport(self) -> Check | None:
        env = {**os.environ, **self._context.secrets.train_env}
        rdma = find_rdma(env.get("LD_LIBRARY_PATH", ""))
        if wants_tcp(self._context.secrets.train_env):
            rdma = replace(rdma, ports={})
        return judge_transport(self._log(), rdma, nccl.settings(env))

    def _log(self) -> str:
        files = sorted(self._logs.glob("nccl-*.log")) if self._logs else []
        return "\n".join(file.read_text(errors="replace") for file in files)


def _run_ranks(context: Context, workspace: Workspace, master_port: int) -> Json | None:
    launcher = Launcher.MPI if context.training.launcher is Launcher.MPI else Launcher.TORCHRUN
    command: Command = [
        "python",
        BUNDLE,
        "all-reduce",
        launcher.value,
        str(workspace.reports / "sum.json"),
        str(context.job.timing.meeting_s),
    ]
    training = replace(
        context.training, command=command, recipe=None, launcher=launcher, program=Program()
    )
    context.job = replace(context.job, training=training)
    ranks, limit = Ranks(context, workspace), Deadline(context.job.timing.all_reduce_s)
    runs_for_head = launcher.starts_from_head and context.index > 0
    try:
        rendezvous = Rendezvous(0, context.network.address_of(0), port=0)
        Starter(context, workspace, ranks, {}).start(rendezvous, master_port)
        for _ in limit.polls(stop=context.stop):
            if failures := ranks.failures():
                raise NodestageError(min(failures, key=lambda each: each.cause_order).message)
            if ranks.all_exited_with((0,)) and not runs_for_head:
                break
            if limit.expired:
                raise NodestageError(f"its ranks had not finished after {limit.limit_s:.0f} s.")
        return workspace.read_json("sum")
    finally:
        ranks.end(gently=False)
        workspace.drop_logs()
