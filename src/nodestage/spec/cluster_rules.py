"""What a `cluster` block must satisfy beyond each key's own type."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator

from nodestage.spec.cluster import KINDS_READING, Cluster
from nodestage.spec.hostlists import MOST_RANKS

_Problems = Iterator[tuple[str, str]]  # a key, and what is wrong with it

_DNS_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_MOST_POD_SETS = 8
_NOT_FOR_SBATCH = re.compile(
    r"--(job-name|chdir|output|error|wrap|array|wait|test-only)(=|$)|-[JDoeaW]"
)
_POD_LISTS = ("containers", "volumes")
_STORAGE = (
    ("claims",),
    ("claim_class", "claim_selector"),
    ("host_path",),
    ("volume_size", "volume_class"),
)


def broken_cluster_rules(spec: Cluster) -> _Problems:
    for group, kinds in KINDS_READING.items():
        if spec.kind not in kinds:
            for key in sorted(spec.model_fields_set & group.model_fields.keys()):
                yield key, f"this is for kind {' or '.join(kinds)}; remove it, or set `kind`"
    if (ranks := sum(spec.ranks_by_node().values())) > MOST_RANKS:
        yield "nodes", f"that is {ranks:,} ranks, and a job may have {MOST_RANKS:,}; use fewer"
    checks = {"local": _local, "ssh": _ssh, "slurm": _slurm, "kubernetes": _kubernetes}
    if check := checks.get(spec.kind):
        yield from check(spec)


def _local(spec: Cluster) -> _Problems:
    if spec.python and not shutil.which(spec.python):
        yield "python", f"{spec.python} is not a program here; correct it"


def _containers(spec: Cluster) -> _Problems:
    for key in ("container_runtime", "mounts", "container_args"):
        if key in spec.model_fields_set and not spec.image:
            yield key, "this needs `image`; add that"
    if spec.image:
        for key in ("scratch", "shared"):
            if re.search("[,:]", getattr(spec, key) or ""):
                yield key, "a container cannot mount a path with a comma or a colon; move it"


def _ssh(spec: Cluster) -> _Problems:
    yield from _containers(spec)
    if isinstance(spec.nodes, int):
        yield "nodes", "ssh needs the hosts' names; write them like a:5,b:4, or give `hostfile`"
    if spec.container_runtime == "pyxis":
        yield "container_runtime", "pyxis is a part of Slurm; choose apptainer or singularity"


def _slurm(spec: Cluster) -> _Problems:
    yield from _containers(spec)
    if spec.login and not re.fullmatch(r"\w[\w.@:/-]*", spec.login):
        yield "login", "this must be a host, or user@host; options go in `ssh_options`"
    if spec.ssh_options and not spec.login:
        yield "ssh_options", "this needs `login`; add that"
    if re.search(r":\d+$", spec.gres):
        yield "gres", "the count comes from each node's ranks; write it like gpu or gpu:a100"
    if spec.time and spec.save_before and spec.save_before >= spec.time:
        yield "save_before", "this leaves no time to train; make it shorter than `time`"
    if spec.upkeep.gpus and spec.gres == "none":
        yield "upkeep", "with `gres: none` Slurm has no GPUs to hand out; remove `gpus`"
    for key, words in (("sbatch_args", spec.sbatch_args), ("upkeep", spec.upkeep.sbatch_args)):
        for word in filter(_NOT_FOR_SBATCH.match, words or []):
            yield key, f"with {word}, nodestage could not follow its job; remove it"


def _kubernetes(spec: Cluster) -> _Problems:
    if not spec.image:
        yield "image", "the pods need an image with Python 3.10 or later; add this key"
    ways = [given for keys in _STORAGE if (given := [k for k in keys if getattr(spec, k)])]
    if len(ways) > 1:
        yield ways[1][0], f"scratch already comes from `{ways[0][0]}`; keep one of the two"
    if spec.volume_class and not spec.volume_size:
        yield "volume_size", "a volume of a storage class needs a size; add this key"
    for key in ("host_path", "scratch"):
        path = getattr(spec, key) or "/scratch"
        if not path.startswith("/") or path == "/" or re.match("/dev/(?!shm)", path):
            yield key, "this must be the absolute path of a folder, and not a device"
    if spec.namespace and not _DNS_NAME.fullmatch(spec.namespace):
        yield "namespace", "this may hold only lower-case letters, digits and -"
    for key in sorted(spec.upkeep.model_fields_set - {"cpus", "memory"}):
        yield "upkeep", f"`{key}` is for Slurm; put what only training needs in `training_pod`"
    yield from _overlay(spec, "pod")
    yield from _overlay(spec, "training_pod")
    yield from _claims(spec)
    yield from _admission(spec)


def _overlay(spec: Cluster, key: str) -> _Problems:
    pod = getattr(spec, key)
    if unknown := sorted(pod.keys() - {"metadata", "spec"}):
        yield key, f"this holds `metadata` and `spec`; put {unknown[0]} under one of them"
    for part, block in pod.items():
        lists = [block.get(name, []) for name in _POD_LISTS] if isinstance(block, dict) else [None]
        if not all(isinstance(v, list) and all(isinstance(i, dict) for i in v) for v in lists):
            yield key, f"`{part}` must be a block of keys, with containers and volumes as lists"
        elif key != "pod" and any(v.get("name") == "scratch" for v in block.get("volumes", [])):
            yield key, "staging and training must have the same scratch; move that volume to `pod`"


def _claims(spec: Cluster) -> _Problems:
    if not spec.claims:
        return
    if isinstance(spec.nodes, int) and spec.nodes > len(spec.claims):
        yield "claims", f"{spec.nodes} nodes need as many claims; add more"
    for node in () if isinstance(spec.nodes, int) else spec.nodes:
        if node not in spec.claims:
            yield "claims", f"{node} has no claim; add one"
    if len(set(spec.claims.values())) < len(spec.claims):
        yield "claims", "a local volume serves one node; give each node its own claim"
    for claim in spec.claims.values():
        if not _DNS_NAME.fullmatch(claim):
            yield "claims", f"{claim!r} is not a claim's name; correct it"


def _admission(spec: Cluster) -> _Problems:
    ranks = spec.ranks_by_node()
    if spec.admission == "kueue" and not spec.queue:
        yield "queue", "Kueue needs a LocalQueue's name; add this key"
    if spec.queue and spec.admission not in ("kueue", "appwrapper"):
        yield "queue", "this needs `admission: kueue` or `admission: appwrapper`; add one"
    if spec.admission == "kueue" and len(set(ranks.values())) > _MOST_POD_SETS:
        yield "nodes", f"Kueue admits {_MOST_POD_SETS} pod sets, one per count of ranks; use fewer"
    if spec.admission == "appwrapper" and len(ranks) > _MOST_POD_SETS:
        problem = f"an AppWrapper holds {_MOST_POD_SETS} pod sets, and each node is one"
        yield "nodes", f"{problem}; use `admission: kueue`"
