"""One function per command. Each returns its result, and the same as text for people."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from argparse import Namespace
from collections.abc import Generator
from pathlib import Path

from nodestage.cli import bench as bench_command
from nodestage.cli import text
from nodestage.cli.arguments import build_parser
from nodestage.cli.init import init as init
from nodestage.cli.monitoring import cancel as cancel
from nodestage.cli.monitoring import logs as logs
from nodestage.cli.monitoring import status as status
from nodestage.cli.repair import repair
from nodestage.cli.serve import serve as serve
from nodestage.cli.text import Outcome, tell
from nodestage.control import allocation
from nodestage.control.bench.measure import Bench, plan_bench
from nodestage.control.doctor import examine_nodes
from nodestage.control.dry_run import as_text, describe
from nodestage.control.plan import Plan, plan_cache_upkeep, plan_doctor, plan_training, plan_upkeep
from nodestage.errors import JobError, NodestageError
from nodestage.protocol.codec import Json
from nodestage.report.observer import WaitingNews
from nodestage.spec import Job, load_job
from nodestage.spec.schema import job_schema
from nodestage.system.files import remove_tree
from nodestage.system.parallel import in_parallel


def _load(args: Namespace, *, training: bool) -> Job:
    return load_job(args.job, args.set, training=training, overrides_folder=os.getcwd())


def _in_flow(name: str, args: Namespace, job: Job, **parameters: object) -> Json:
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
    tell(f"The demo's job file and results are in {folder}")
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


def cache(args: Namespace) -> Outcome:
    job = _load(args, training=False)
    step_args: Json = {}
    if args.action == "evict":
        if unknown := sorted(set(args.datasets) - set(job.datasets)):
            raise JobError(
                f"The job has no dataset {unknown[0]}. It has {', '.join(job.datasets)}."
            )
        step_args["datasets"] = None if args.all else args.datasets or list(job.datasets)
    nodes = _on_each_node(job, f"cache_{args.action}", step_args)
    result: Json = {"status": "completed", "nodes": nodes}
    if problem := text.cache_problem(nodes):
        result |= {"status": "failed", "error": problem}
    return result, text.cache_table(nodes)


def doctor(args: Namespace) -> Outcome:
    job = _load(args, training=False)
    with _agents(plan_doctor(_load(args, training=True) if job.train else job)) as agents:
        nodes = examine_nodes(agents, args.quick)
    result: Json = {"status": "completed", "nodes": nodes}
    if failed := [f"{n['name']}: {c['detail']}" for n in nodes for c in n["checks"] if not c["ok"]]:
        result |= {"status": "failed", "error": "\n".join(failed)}
    return result, text.doctor_table(nodes)


def bench(args: Namespace) -> Outcome:
    with _agents(plan_bench(_load(args, training=False))) as agents:
        result = Bench(agents, bench_command.settings_from(args), tell).measure()
    return result, bench_command.summary(result)


def volumes(args: Namespace) -> Outcome:
    from nodestage.clusters.kubernetes.objects import as_yaml
    from nodestage.clusters.kubernetes.volumes import local_volumes

    objects = local_volumes(args.nodes, args.path, args.size, args.namespace, args.name)
    return {"status": "completed", "objects": objects}, as_yaml(objects).rstrip()


def schema(args: Namespace) -> Outcome:
    found = job_schema()
    return {"status": "completed", "schema": found}, json.dumps(found, indent=1)


def completion(args: Namespace) -> Outcome:
    import shtab

    script = shtab.complete(build_parser(paths=shtab.FILE), args.shell)
    return {"status": "completed", "script": script}, script


def _on_each_node(job: Job, step: str, args: Json) -> list[Json]:
    plans, failures = plan_cache_upkeep(job, "cache"), []

    def ask(agents: allocation.Allocation, node: str) -> Json:
        agents.call(node, "probe")
        return {"name": node, **agents.call(node, step, **args)}

    def visit(planned: Plan) -> list[Json]:
        try:
            with _agents(planned) as agents:
                nodes = in_parallel(lambda node: ask(agents, node), agents.nodes)
                if step == "cache_verify":
                    repair(agents, nodes)
                return nodes
        except NodestageError as error:
            failures.append(error)
            return []

    found = [visit(plans[0])] if len(plans) == 1 else in_parallel(visit, plans, 16)
    if len(failures) == len(plans):
        raise failures[0]
    for failure in failures:
        tell(f"passed over: {failure}")
    return [node for nodes in found for node in nodes]


@contextlib.contextmanager
def _agents(planned: Plan) -> Generator[allocation.Allocation]:
    """Asked directly: a look at the nodes needs no flow run."""
    agents = allocation.Allocation(planned)
    try:
        agents.open(WaitingNews(tell))
        yield agents
    finally:
        agents.detach()
        with contextlib.suppress(NodestageError):
            agents.release()
