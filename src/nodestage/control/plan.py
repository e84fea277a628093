"""From a checked job to exactly what will be submitted. Nothing is started or written here."""

from __future__ import annotations

import dataclasses
import os
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from nodestage.clusters import AllocationRequest, Backend, ClusterLayout, open_cluster
from nodestage.clusters.bundle import build_bundle
from nodestage.clusters.usercode import Code, choose_code
from nodestage.control.certificate import new_token
from nodestage.control.programs import script_program, trainer_program
from nodestage.protocol.codec import Json, digest
from nodestage.protocol.job import (
    Continuation,
    Device,
    Launcher,
    Location,
    NetworkChoice,
    ResolvedDataset,
    ResolvedJob,
    Secrets,
    Training,
)
from nodestage.spec import Job
from nodestage.spec.blocks import block_values_in
from nodestage.spec.models import Dataset, Train
from nodestage.spec.recipe import resolve_recipe
from nodestage.stores import scheme_of
from nodestage.stores.chosen import describe_list
from nodestage.stores.hub_names import HubName, saved_token
from nodestage.stores.variables import is_store_variable
from nodestage.system.redaction import public_url, url_secrets


@dataclass(frozen=True)
class Plan:
    job: Job
    cluster: Backend
    request: AllocationRequest

    def preferring(self, hosts: Sequence[str], warm: Sequence[str]) -> Plan:
        request = dataclasses.replace(self.request, prefer=tuple(hosts), warm=tuple(warm))
        return dataclasses.replace(self, request=request)

    def is_allocated(self) -> bool:
        return any(handle.name == self.request.name for handle in self.cluster.list())


def plan_training(
    job: Job, fresh_token: str | None = None, continuation: Continuation | None = None
) -> Plan:
    """Plan a training allocation. It is named for `output`, so a second run finds the first."""
    assert job.train and job.output
    name = training_name(job.output)
    endpoint = job.output_options.get("endpoint_url") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and scheme_of(job.output):
        name += digest(endpoint, 4)
    return _plan(job, name, job.train, fresh_token, continuation)


def training_name(output: str) -> str:
    """Return how the names of a job's allocations begin, whatever the environment."""
    output = public_url(output).rstrip("/")
    return f"train-{digest(output if scheme_of(output) else os.path.realpath(output), 12)}"


def plan_upkeep(job: Job, purpose: str) -> Plan:
    """Plan agents with no training and no GPUs: to stage, to sweep, or to look at the caches."""
    return _plan(job, f"{purpose}-{uuid.uuid4().hex[:12]}", None, None)


def plan_cache_upkeep(job: Job, purpose: str) -> list[Plan]:
    """Plan upkeep of every cache. Candidate hosts get a plan each, so a bad one stops no other."""
    plan = plan_upkeep(job, purpose)
    return [plan_upkeep(job.on_nodes([h]), purpose) for h in plan.cluster.candidates()] or [plan]


def plan_doctor(job: Job) -> Plan:
    """Plan the nodes just as training would have them, under a name of their own."""
    return _plan(job, f"doctor-{uuid.uuid4().hex[:12]}", job.train, None)


def plan_staging_apart(plan: Plan, *, dry: bool = False) -> Plan | None:
    """Plan the same nodes with no GPUs, if training's allocation would find their data again."""
    request, job = plan.request, plan.request.job
    staged = {n: dataclasses.replace(d, keep=True) for n, d in job.datasets.items() if not d.stream}
    has_work = staged or (job.training and job.training.requirements)
    if not (plan.cluster.layout.stage_apart and request.wants_gpus and has_work):
        return None
    if not dry and plan.is_allocated():
        return None
    assert job.training
    job = dataclasses.replace(
        job,
        training=dataclasses.replace(job.training, device=Device.CPU, stages_apart=True),
        datasets=staged,
        code_digest=None,
        network=_network(plan.job, runs_ranks=False),
    )
    name = f"{request.name}-stage"
    request = dataclasses.replace(request, name=name, job=job, code=None)
    request = dataclasses.replace(request, runs_ranks=False, wants_gpus=False)
    return dataclasses.replace(plan, request=request)


def _network(job: Job, runs_ranks: bool) -> NetworkChoice:
    spec = job.cluster
    choice = NetworkChoice(spec.interface, spec.address, spec.port, spec.encrypt_data)
    if spec.training_pod and not runs_ranks:  # the network that it names may come with that overlay
        return dataclasses.replace(choice, interfaces=[], address=None)
    return choice


def _plan(
    job: Job,
    name: str,
    train: Train | None,
    fresh_token: str | None,
    continuation: Continuation | None = None,
) -> Plan:
    cluster = open_cluster(job)
    layout = cluster.layout
    # A sweep delivers the checkpoints that were left on the nodes.
    output = job.output if train or name.startswith("sweep-") else None
    code = _code(job, train, layout) if train else None
    message = ResolvedJob(
        name=job.name,
        nodes=layout.nodes,
        datasets={name: _dataset(d, layout) for name, d in job.datasets.items()},
        create_scratch=layout.create_scratch,
        expand_scratch=layout.expand_scratch,
        network=_network(job, runs_ranks=train is not None),
        allow_filesystems=job.cluster.allow_filesystems,
        require_nvme=job.cluster.require_nvme,
        cache_limit_bytes=job.cluster.cache_limit,
        origin_bytes_per_s=job.origin.bandwidth,
        origin_requests=job.origin.requests,
        training=_training(job, train, layout) if train else None,
        output=output and public_url(output),
        code_digest=code.digest if code else None,
        fresh_token=fresh_token,
        continuation=continuation,
        scratch_lasts=layout.scratch_lasts,
        timing=layout.adjust(job.cluster.timing),
    )
    forward = job.cluster.forward_credentials
    hidden = Secrets(
        token=new_token(),
        sources={name: _location(d, forward) for name, d in job.datasets.items()},
        output=Location(output, job.output_options) if output else None,
        store_env={k: v for k, v in os.environ.items() if forward and is_store_variable(k)},
        masked=block_values_in(job.model_dump(warnings=False)) + _logins(train),
        train_env=train.env if train else {},
    )
    wants_gpus = train is not None and (layout.gpus or train.device == "cuda")
    request = AllocationRequest(
        name, message, hidden, build_bundle(), code, bool(train), wants_gpus
    )
    return Plan(job, cluster, request)


def _logins(train: Train | None) -> list[str]:
    """Return the passwords and tokens in the URLs of `train.requirements` and `train.params`."""
    texts = [*train.requirements, *train.params.values()] if train else []
    urls = re.findall(r"\w+://\S+", " ".join(texts))
    return [secret for url in urls for secret in url_secrets(url)]


def _location(dataset: Dataset, forward: bool) -> Location:
    (url, *more), options = dataset.urls, dataset.storage_options
    if forward and HubName.of(url) and "token" not in options and (token := saved_token()):
        options = options | {"token": token}
    return Location(url, options, more)


def _dataset(dataset: Dataset, layout: ClusterLayout) -> ResolvedDataset:
    return ResolvedDataset(
        source=describe_list(dataset.urls),
        unpack=dataset.unpack,
        keep=dataset.keep and layout.scratch_lasts,
        immutable=dataset.immutable,
        include=dataset.include,
        exclude=dataset.exclude,
        partition=dataset.placement == "partition",
        everywhere=dataset.everywhere,
        checksum=dataset.checksum,
        writable=dataset.writable,
        stream=dataset.placement == "stream",
    )


def _code(job: Job, train: Train, layout: ClusterLayout) -> Code | None:
    if not train.code:
        return None
    not_code = [str(job.output), *(url for each in job.datasets.values() for url in each.urls)]
    not_code += [node.scratch for node in layout.nodes]
    return choose_code(train.code, train.code_exclude, not_code, job.trial_outputs)


def _training(job: Job, train: Train, layout: ClusterLayout) -> Training:
    if train.command is None:
        recipe = recipe_of(job, train)
        program, grace_s = trainer_program(recipe, job.cluster.timing), 120.0
    else:
        recipe, program, grace_s = None, script_program(train.command), 10.0
    cuda = train.device == "cuda" or (train.device == "auto" and layout.gpus)
    return Training(
        command=train.command,
        recipe=recipe,
        launcher=Launcher(train.launcher),
        device=Device.CUDA if cuda else Device.CPU,
        hide_gpus=train.device == "cpu",
        keep_checkpoints=train.keep_checkpoints,
        settle_s=0.0 if program.checkpoints_appear_whole else train.checkpoint_settle,
        stop_grace_s=grace_s if train.stop_grace is None else train.stop_grace,
        hang_timeout_s=train.hang_timeout,
        program=program,
        checkpoint_pattern=train.checkpoint_pattern,
        checkpoint_marker=train.checkpoint_marker,
        params=train.params,
        requirements=digest(train.requirements) if train.requirements else None,
        extra_copies=train.checkpoint_replicas - 1,
        upload_every_s=train.upload_every,
        restores_own=train.checkpoint_restore == "own",
        unbound=not train.numa_binding,
        cpus_per_rank=job.cluster.cpus_per_rank,
    )


def recipe_of(job: Job, train: Train) -> Json:
    """Return what the built-in trainer is told of the job."""
    pruned = train.keep_checkpoints is not None
    return {
        **resolve_recipe(train, job.training_data),
        "pruned": pruned,
        "datasets": job.training_data,
    }
