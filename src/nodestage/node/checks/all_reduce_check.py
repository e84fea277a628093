"""This node's part in `nodestage doctor`'s all-reduce: the job's launch, with another command."""

from __future__ import annotations

import copy
from dataclasses import replace

from nodestage.errors import NodestageError
from nodestage.node.context import Context
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.starter import BUNDLE, Starter
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol.attempt import Rendezvous
from nodestage.protocol.codec import Json
from nodestage.protocol.command import Command
from nodestage.protocol.job import Launcher, Program
from nodestage.system.deadline import Deadline


def run_all_reduce(context: Context, master_port: int) -> Json | None:
    """Run it, and return the figures on the first node. Under mpirun, others wait to be stopped."""
    launcher = Launcher.MPI if context.training.launcher is Launcher.MPI else Launcher.TORCHRUN
    workspace = Workspace(context.run_folder(), "doctor", 0)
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
    context = copy.copy(context)  # the agent's own keeps the job as it is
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
