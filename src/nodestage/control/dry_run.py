"""`nodestage plan`: showing a plan without carrying it out."""

from __future__ import annotations

import shlex

import yaml

from nodestage.control.plan import Plan, plan_staging_apart
from nodestage.protocol import launch
from nodestage.protocol.codec import Json
from nodestage.protocol.command import misspelt_counts
from nodestage.protocol.job import ResolvedJob
from nodestage.system.redaction import Scrubber
from nodestage.system.units import format_size


def describe(plan: Plan) -> Json:
    """Return the command's JSON: what is submitted, and what the agents are told and start."""
    request = plan.request
    scrubber = Scrubber(request.secrets.values())
    code = request.code
    staging = plan_staging_apart(plan, dry=True)
    return {
        "allocation": request.name,
        "submit_first": staging and scrubber.text(plan.cluster.render(staging.request)),
        "submit": scrubber.text(plan.cluster.render(request)),
        "job": _settings(request.job),
        "code": code and {"files": len(code.files), "bytes": code.size_bytes},
        "secrets": sorted({*request.secrets.store_env, *request.secrets.train_env}),
        "ranks": _ranks(plan) if request.job.training else [],
    }


def _settings(job: ResolvedJob) -> Json:
    """Return what the agents are told, less what only follows from the job file."""
    record = job.to_json()
    del record["timing"]
    if job.training:
        del record["training"]["program"]
    return record


def _ranks(plan: Plan) -> list[Json]:
    """List each rank's command. Names in braces stand for what only the nodes will know."""
    job = plan.request.job
    setting = launch.Setting(
        python=plan.cluster.layout.python,
        bundle="{bundle}",
        recipe="{recipe}",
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


def as_text(description: Json) -> str:
    """Show what is submitted, with the rest as comments, so that kubectl or sbatch takes it."""
    job = yaml.safe_dump(description["job"], sort_keys=False, allow_unicode=True)
    notes = [f"Allocation {description['allocation']}. Each node's agent is given:\n{job.rstrip()}"]
    if description["submit_first"]:
        notes.append("The objects named for staging come first; GPUs are asked for after them.")
    if code := description["code"]:
        notes.append(f"Code shipped: {code['files']} files, {format_size(code['bytes'])}")
    if description["secrets"]:
        notes.append(f"Variables sent as secrets: {', '.join(description['secrets'])}")
    if ranks := description["ranks"]:
        command = description["job"]["training"]["command"] or []
        lines = (f"{r['node']}, rank {r['rank']}: {shlex.join(r['command'])}" for r in ranks)
        notes.append("Started once the data is staged:\n" + "\n".join(lines))
        if groups := [shlex.join(item) for item in command if isinstance(item, list)]:
            notes.append("Left out while a placeholder in it is empty:\n" + "\n".join(groups))
        notes += filter(None, [misspelt_counts(command, description["job"]["datasets"])])
    comments = (f"# {line}".rstrip() for line in "\n\n".join(notes).splitlines())
    submitted = filter(None, (description["submit_first"], description["submit"]))
    return "\n".join([*(text.rstrip() for text in submitted), "", *comments])
