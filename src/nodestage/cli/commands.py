"""One function per command. Each returns its result, and the same as text for people."""

from __future__ import annotations

import json
import tempfile
from argparse import Namespace
from pathlib import Path

from nodestage.cli import bench as bench_command
from nodestage.cli import text
from nodestage.cli.arguments import build_parser
from nodestage.cli.cache import cache as cache
from nodestage.cli.checkpoints import checkpoints as checkpoints
from nodestage.cli.checkpoints import fetch as fetch
from nodestage.cli.data import data as data
from nodestage.cli.init import init as init
from nodestage.cli.jobs import allocated, read_job
from nodestage.cli.monitoring import cancel as cancel
from nodestage.cli.monitoring import logs as logs
from nodestage.cli.serve import serve as serve
from nodestage.cli.status import status as status
from nodestage.cli.text import Outcome, tell
from nodestage.control.bench.measure import Bench, plan_bench
from nodestage.control.doctor import examine_nodes
from nodestage.control.dry_run import as_text, describe
from nodestage.control.plan import plan_doctor, plan_training, plan_upkeep
from nodestage.errors import JobError
from nodestage.protocol.codec import Json, encode
from nodestage.spec import Job
from nodestage.spec.schema import job_schema
from nodestage.system.files import remove_tree


def _in_flow(name: str, args: Namespace, job: Job, **parameters: object) -> Json:
    from nodestage.cli.prefect_run import run_flow  # Prefect takes seconds to import

    return run_flow(name, args.job, job, parameters)


def run(args: Namespace) -> Outcome:
    return _train(args, resume_from=args.resume_from, accept_changes=args.accept_changes)


def _train(args: Namespace, **parameters: object) -> Outcome:
    job = read_job(args, training=True)
    plan_training(job)  # finds what is wrong with `train.code` before Prefect starts
    result = _in_flow("train", args, job, fresh=args.fresh, **parameters)
    return result, text.run_summary(result)


def demo(args: Namespace) -> Outcome:
    from nodestage.demo import write_demo

    folder = Path(args.dir or tempfile.mkdtemp(prefix="nodestage-demo-")).absolute()
    try:
        args.job = str(write_demo(folder))
        outcome = _train(args)
    except JobError:
        if not args.dir:
            remove_tree(folder)
        raise
    tell(f"The demo's job file and results are in {folder}")
    return outcome


def stage(args: Namespace) -> Outcome:
    job = read_job(args, training=False)
    if not job.datasets:
        raise JobError(f"{args.job}: datasets: there is nothing to stage. Add a dataset.")
    result = _in_flow("prestage", args, job)
    return result, text.run_summary(result)


def sweep(args: Namespace) -> Outcome:
    result = _in_flow("sweep", args, read_job(args, training=False))
    return result, text.sweep_summary(result)


def plan(args: Namespace) -> Outcome:
    job = read_job(args, training=False)
    if job.train:
        description = describe(plan_training(read_job(args, training=True)))
    else:
        description = describe(plan_upkeep(job, "stage"))
    return {"status": "completed", **description}, as_text(description)


def doctor(args: Namespace) -> Outcome:
    job = read_job(args, training=False)
    with allocated(plan_doctor(read_job(args, training=True) if job.train else job)) as allocation:
        checks = examine_nodes(allocation, args.quick)
    shown = ("check", "ok", "warning", "detail")
    nodes = [
        {"name": node, "checks": [{key: getattr(c, key) for key in shown} for c in each]}
        for node, each in checks.items()
    ]
    failed = [f"{node}: {c.detail}" for node, each in checks.items() for c in each if not c.ok]
    return text.completed_unless(failed, nodes=nodes), text.doctor_table(checks)


def bench(args: Namespace) -> Outcome:
    with allocated(plan_bench(read_job(args, training=False))) as allocation:
        result = Bench(allocation, bench_command.settings_from(args), tell).measure()
    return {"status": "completed", **encode(result)}, bench_command.summary(result)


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
