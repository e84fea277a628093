"""From a checked job to exactly what will be submitted. Nothing is started or written here."""

from __future__ import annotations

import os
import secrets
import shlex
import uuid
from dataclasses import dataclass

import yaml

from nodestage import launch, wire
from nodestage.bundle import build_bundle
from nodestage.clusters import Cluster, Layout, Request, open_cluster
from nodestage.redact import Scrubber, public_url
from nodestage.spec import Job
from nodestage.spec.models import Recipe, Train
from nodestage.stores import scheme_of
from nodestage.stores.variables import is_store_variable
from nodestage.units import format_size
from nodestage.usercode import Code, choose_code


@dataclass(frozen=True)
class Plan:
    job: Job
    cluster: Cluster
    request: Request


def plan_training(job: Job, fresh_token: str | None = None) -> Plan:
    """The allocation is named for `output`, so that a second run finds the first."""
    assert job.train and job.output
    output = public_url(job.output).rstrip("/")
    place = output if scheme_of(output) else os.path.realpath(output)
    endpoint = job.output_options.get("endpoint_url") or os.environ.get("AWS_ENDPOINT_URL")
    name = f"train-{wire.digest([place, endpoint if scheme_of(output) else None], 12)}"
    return _plan(job, name, job.train, fresh_token)


def plan_upkeep(job: Job, purpose: str) -> Plan:
    """Agents with no training and no GPUs: to stage, to sweep, or to look at the caches."""
    return _plan(job, f"{purpose}-{uuid.uuid4().hex[:12]}", None, None)


def _plan(job: Job, name: str, train: Train | None, fresh_token: str | None) -> Plan:
    cluster = open_cluster(job.cluster)
    layout = cluster.layout
    output = job.output if train else None
    code = _code(job, train, layout) if train else None
    message = wire.Job(
        name=job.name,
        nodes=layout.nodes,
        datasets={
            name: wire.Dataset(public_url(d.source), d.unpack, d.keep, d.immutable)
            for name, d in job.datasets.items()
        },
        create_scratch=layout.create_scratch,
        allow_filesystems=job.cluster.allow_filesystems,
        require_nvme=job.cluster.require_nvme,
        cache_limit_bytes=job.cluster.cache_limit,
        training=_training(job, train, layout) if train else None,
        output=output and public_url(output),
        code_digest=code.digest if code else None,
        fresh_token=fresh_token,
    )
    forward = job.cluster.forward_credentials
    hidden = wire.Secrets(
        token=secrets.token_hex(32),
        sources={n: wire.Location(d.source, d.storage_options) for n, d in job.datasets.items()},
        output=wire.Location(output, job.output_options) if output else None,
        store_env={k: v for k, v in os.environ.items() if forward and is_store_variable(k)},
        train_env=train.env if train else {},
    )
    return Plan(job, cluster, Request(name, message, hidden, build_bundle(), code))


def _code(job: Job, train: Train, layout: Layout) -> Code | None:
    if not train.code:
        return None
    not_code = [str(job.output), *(dataset.source for dataset in job.datasets.values())]
    return choose_code(train.code, train.code_exclude, not_code + [n.scratch for n in layout.nodes])


def _training(job: Job, train: Train, layout: Layout) -> wire.Training:
    built_in = train.command is None
    cuda = train.device == "cuda" or (train.device == "auto" and layout.gpus)
    grace_s = (120.0 if built_in else 10.0) if train.stop_grace is None else train.stop_grace
    return wire.Training(
        command=train.command,
        recipe=_recipe(job, train) if built_in else None,
        launcher=train.launcher,
        device="cuda" if cuda else "cpu",
        hide_gpus=train.device == "cpu",
        keep_checkpoints=train.keep_checkpoints,
        # The trainer's checkpoints appear by a rename, whole.
        settle_s=0.0 if built_in else train.checkpoint_settle,
        stop_grace_s=grace_s,
    )


def _recipe(job: Job, train: Train) -> wire.Json:
    sgd = train.optimizer == "sgd"
    defaults = {
        "dataset": next(iter(job.datasets)),
        "lr": 0.1 if sgd else 1e-3,
        "weight_decay": 1e-4 if sgd else 0.05,
        "warmup_epochs": min(train.epochs / 20, 5.0),
    }
    given = {key: getattr(train, key) for key in Recipe.model_fields}
    return {key: defaults.get(key) if value is None else value for key, value in given.items()}


def describe(plan: Plan) -> wire.Json:
    """The dry run: what is submitted, what the agents are told, and what they then start."""
    request = plan.request
    scrubber = Scrubber(request.secrets.values())
    code = request.code
    return {
        "allocation": request.name,
        "submit": scrubber.text(plan.cluster.render(request)),
        "job": request.job.to_json(),
        "code": code and {"files": len(code.files), "bytes": code.size_bytes},
        "secrets": sorted({*request.secrets.store_env, *request.secrets.train_env}),
        "ranks": _ranks(plan) if request.job.training else [],
    }


def _ranks(plan: Plan) -> list[wire.Json]:
    """Names in braces stand for what only the nodes will know."""
    job = plan.request.job
    setting = launch.Setting(
        python=plan.cluster.layout.python,
        trainer=["{bundle}", "trainer", "{recipe}"],
        datasets={name: f"{{{name}}}" for name in job.datasets},
        checkpoints="{checkpoints}",
        resume="{resume}",
        save_flag="",
        master_address="",
        master_port=0,
        attempt=0,
        cpus=1,
    )
    return [
        {"node": node.name, "rank": each.rank, "command": each.argv}
        for node in job.nodes
        for each in launch.launches(job, node, setting)
    ]


def as_text(description: wire.Json) -> str:
    job = yaml.safe_dump(description["job"], sort_keys=False, allow_unicode=True)
    parts = [
        f"# Allocation {description['allocation']}: one agent per node\n{description['submit']}",
        f"# The job that each agent is given\n{job.rstrip()}",
    ]
    if code := description["code"]:
        parts.append(f"# Code shipped: {code['files']} files, {format_size(code['bytes'])}")
    if description["secrets"]:
        parts.append(f"# Variables sent as secrets: {', '.join(description['secrets'])}")
    if ranks := description["ranks"]:
        lines = (f"{shlex.join(r['command'])}  # {r['node']}, rank {r['rank']}" for r in ranks)
        parts.append("# Started once the data is staged\n" + "\n".join(lines))
    return "\n\n".join(parts)
