"""This node's part in `nodestage doctor`'s all-reduce: the job's launch, with another command."""

from __future__ import annotations

import dataclasses
import time

from nodestage.errors import NodestageError
from nodestage.node.context import Context
from nodestage.node.ranks.processes import Ranks
from nodestage.node.ranks.starter import BUNDLE, Starter
from nodestage.node.ranks.workspace import Workspace
from nodestage.protocol.codec import Json

# Importing torch from a busy shared disk takes its time, and then the ranks have a minute to meet.
_LIMIT_S = 180.0


def run_all_reduce(context: Context, master_port: int) -> Json | None:
    """The first node returns the figures. Under mpirun, the others take part until stopped."""
    training = context.job.training
    assert training
    launcher = "mpi" if training.launcher == "mpi" else "torchrun"
    files, ranks = Workspace(context.run_folder(), "doctor", 0), Ranks()
    command = ["python", BUNDLE, "all-reduce", launcher, str(files.reports / "sum.json")]
    training = dataclasses.replace(training, command=command, recipe=None, launcher=launcher)
    context.job = dataclasses.replace(context.job, training=training)
    rendezvous = {"resume": None, "attempt": 0, "address": context.network.address_of(0)}
    hosts_guests = launcher == "mpi" and context.index > 0
    deadline = time.monotonic() + _LIMIT_S
    try:
        Starter(context, files, ranks, rendezvous, {}).start(master_port)
        while (hosts_guests or not ranks.all_succeeded()) and not context.stop.wait(0.05):
            if failures := ranks.failures():
                raise NodestageError(min(failures, key=lambda f: (f["echo"], f["at"]))["message"])
            if time.monotonic() > deadline:
                raise NodestageError(f"its ranks had not finished after {_LIMIT_S:.0f} s.")
        return files.report("sum")
    finally:
        ranks.end(gently=False)
        files.drop_logs()
