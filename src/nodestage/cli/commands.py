"""One function per command. Each returns its result, and the same as text for people."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nodestage import allocation, wire
from nodestage.cli import text
from nodestage.errors import JobError, NodestageError
from nodestage.files import remove_tree
from nodestage.plan import as_text, describe, plan_training, plan_upkeep
from nodestage.spec import Job, load_job

Outcome = tuple[wire.Json, str]


def _load(args: Namespace, *, training: bool) -> Job:
    return load_job(args.job, args.set, training=training, overrides_folder=os.getcwd())


def _in_flow(name: str, args: Namespace, job: Job, **parameters: object) -> wire.Json:
    from nodestage.cli.prefect_run import run_flow  # Prefect takes seconds to import

    return run_flow(name, args.job, job, parameters)


def run(args: Namespace) -> Outcome:
    job = _load(args, training=True)
    plan_training(job)  # finds what is wrong with `train.code` before Prefect starts
    result = _in_flow("train", args, job, fresh=args.fresh)
    return result, text.run_summary(result)


def demo(args: Namespace) -> Outcome:
    from nodestage.demo import write_demo

    folder = Path(args.dir or tempfile.mkdtemp(prefix="nodestage-demo-")).absolute()
    try:
        args.job = str(write_demo(folder))
        outcome = run(args)
    except JobError:
        if not args.dir:
            remove_tree(folder)
        raise
    print(f"The demo's job file and results are in {folder}", file=sys.stderr)
    return outcome


def stage(args: Namespace) -> Outcome:
    job = _load(args, training=False)
    if not job.datasets:
        raise JobError(f"{args.job}: datasets: there is nothing to stage. Add a dataset.")
    result = _in_flow("prestage", args, job)
    return result, text.run_summary(result)


def sweep(args: Namespace) -> Outcome:
    result = _in_flow("sweep", args, _load(args, training=False))
    return result, text.sweep_summary(result)


def plan(args: Namespace) -> Outcome:
    job = _load(args, training=False)
    planned = plan_training(_load(args, training=True)) if job.train else plan_upkeep(job, "stage")
    description = describe(planned)
    return {"status": "completed", **description}, as_text(description)


def cancel(args: Namespace) -> Outcome:
    was_running = allocation.cancel(plan_training(_load(args, training=True)))
    said = "The job has stopped." if was_running else "The job is not running."
    return {"status": "completed", "was_running": was_running}, said


def cache(args: Namespace) -> Outcome:
    job = _load(args, training=False)
    step_args: wire.Json = {}
    if args.action == "evict":
        if unknown := sorted(set(args.datasets) - set(job.datasets)):
            raise JobError(
                f"The job has no dataset {unknown[0]}. It has {', '.join(job.datasets)}."
            )
        step_args["datasets"] = None if args.all else args.datasets or list(job.datasets)
    nodes = _on_each_node(job, f"cache_{args.action}", step_args)
    result: wire.Json = {"status": "completed", "nodes": nodes}
    if problem := text.cache_problem(nodes):
        result |= {"status": "failed", "error": problem}
    return result, text.cache_table(nodes)


def _on_each_node(job: Job, step: str, args: wire.Json) -> list[wire.Json]:
    """Asks the agents directly: a look at the caches needs no flow run."""
    agents = allocation.Allocation(plan_upkeep(job, "cache"))

    def ask(node: str) -> wire.Json:
        agents.call(node, "probe")
        return {"name": node, **agents.call(node, step, **args)}

    pool = ThreadPoolExecutor(len(agents.nodes))
    try:
        agents.open()
        return list(pool.map(ask, agents.nodes))
    finally:
        agents.detach()
        with contextlib.suppress(NodestageError):
            agents.release()
        pool.shutdown()
