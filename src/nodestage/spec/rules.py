"""What a job must satisfy beyond each key's own type."""

from __future__ import annotations

import os
from collections.abc import Iterator

from nodestage.protocol.codec import Json
from nodestage.protocol.command import (
    CACHE_NAME,
    COUNT_NAMES,
    RESERVED_NAMES,
    Command,
    names_in,
    words_of,
)
from nodestage.protocol.launch import data_variable
from nodestage.spec.cluster_rules import broken_cluster_rules
from nodestage.spec.document import KeyPath
from nodestage.spec.models import Job, Train
from nodestage.spec.problems import Problem, nearest
from nodestage.spec.recipe import RecipeKeys
from nodestage.spec.recipe_rules import broken_recipe_rules
from nodestage.stores import S3_SCHEMES, patterns, scheme_of
from nodestage.stores.hub_names import HubName


def broken_rules(job: Job, folder: str, *, training: bool) -> Iterator[Problem]:
    yield from _datasets(job)
    yield from ((("cluster", key), text) for key, text in broken_cluster_rules(job.cluster))
    if job.train:
        yield from (
            _script(job, job.train, folder) if job.train.command else _trainer(job, job.train)
        )
        # Within the user's own Slurm allocation, the nodes may be known only later.
        is_known = job.cluster.kind != "slurm" or "nodes" in job.cluster.model_fields_set
        if is_known and job.train.checkpoint_replicas > (n := len(job.cluster.ranks_by_node())):
            yield ("train", "checkpoint_replicas"), f"the job has only {n} node(s); lower this"
    if job.output:
        yield from _store(job.output, ("output",), job.output_options, ("output_options",))
    if not training:
        return
    if not job.train:
        yield ("train",), "a job needs this block to be run; without it, use `nodestage stage`"
    elif (code := job.train.code) and not scheme_of(code) and not os.path.isdir(os.fsencode(code)):
        yield ("train", "code"), f"{code} is not a folder; correct it"
    if not job.output:
        yield ("output",), "a job needs a folder for its results to be run; add this key"
    elif patterns.is_web(job.output) or HubName.of(job.output):
        yield ("output",), "a web address cannot be written to; use a path or a bucket"


def _datasets(job: Job) -> Iterator[Problem]:
    variables: dict[str, str] = {}
    for name, dataset in job.datasets.items():
        at = ("datasets", name)
        if dataset.writable and dataset.placement == "stream":
            yield (*at, "writable"), "a stream's files come and go; remove this, or the placement"
        if name in RESERVED_NAMES:
            yield at, f"{{{name}}} has a meaning of its own in commands; choose another name"
        if (other := variables.setdefault(data_variable(name), name)) != name:
            yield at, f"this and {other} would share {data_variable(name)}; rename one"
        options_at = (*at, "storage_options")
        urls = dataset.urls
        yield from _store(urls[0], (*at, "source"), dataset.storage_options, options_at)
        if not all(map(patterns.is_web, urls)) and len(set(map(_place_of, urls))) > 1:
            text = "a list must be all paths, all web addresses, or in one bucket or repository"
            yield (*at, "source"), f"{text}; make two datasets of it"
        for key, path in ((("output",), job.output), (("cluster", "scratch"), job.cluster.scratch)):
            if path and f"{path.rstrip('/')}/".startswith(tuple(f"{u.rstrip('/')}/" for u in urls)):
                yield key, f"this lies inside the source of {name}, which is only read; move it"


def _place_of(url: str) -> object:
    hub = HubName.of(url)
    return (hub.kind, hub.name, hub.revision) if hub else patterns.split_url(url)[0]


def _store(url: str, at: KeyPath, options: Json, options_at: KeyPath) -> Iterator[Problem]:
    scheme = scheme_of(url)
    if scheme in S3_SCHEMES:
        from nodestage.stores.s3_options import ENCRYPTION_OPTIONS, S3_OPTIONS

        for key in options.keys() - set(S3_OPTIONS):
            guess = nearest(key, S3_OPTIONS)
            hint = f"Did you mean {guess}?" if guess else f"Choose from {', '.join(S3_OPTIONS)}"
            yield (*options_at, key), f"unknown S3 option. {hint}"
        extra = options.get("s3_additional_kwargs", {})
        if not isinstance(extra, dict) or extra.keys() - ENCRYPTION_OPTIONS.keys():
            text = f"this is a block with any of {', '.join(ENCRYPTION_OPTIONS)}; remove all else"
            yield (*options_at, "s3_additional_kwargs"), text
        if "@" in url.partition("://")[2].partition("/")[0]:
            yield at, "keys do not go in an S3 URL; give them in the storage options"
    elif scheme and scheme not in ("http", "https") and "::" not in scheme:
        import fsspec

        # A driver that only the nodes have is fine. Only a near miss is taken for a typo.
        known = fsspec.available_protocols()
        if scheme not in known and (guess := nearest(scheme, known)) and len(scheme) > 3:
            yield at, f"{scheme}:// is not a known kind of URL. Did you mean {guess}://?"


def _script(job: Job, train: Train, folder: str) -> Iterator[Problem]:
    assert train.command
    params = (f"params.{name}" for name in train.params)
    yield from _groups(
        train.command, [*job.datasets, *RESERVED_NAMES, *COUNT_NAMES, CACHE_NAME, *params]
    )
    for key in sorted(train.model_fields_set & RecipeKeys.model_fields.keys() - {"dataset"}):
        yield ("train", key), "only the built-in trainer reads this; pass it in `command` instead"
    if not train.code:
        for word in words_of(train.command)[:2]:
            if not os.path.isabs(word) and os.path.isfile(os.path.join(folder, word)):
                yield ("train", "command"), f"{word} would not reach the nodes; add `code: .`"


def _groups(command: Command, known: list[str]) -> Iterator[Problem]:
    """Refuse a group that could never be left out. Most likely its placeholder is misspelt."""
    for index, group in enumerate(command):
        if isinstance(group, list) and not set(names := names_in(group)) & set(known):
            guess = next(filter(None, (nearest(name, known) for name in names)), None)
            text = "a list here is left out when a placeholder in it is empty, and this has none"
            advice = (
                f". Did you mean {{{guess}}}?"
                if guess
                else "; remove its brackets, or put quotes around them if they are text"
            )
            yield ("train", "command", index), text + advice


def _trainer(job: Job, train: Train) -> Iterator[Problem]:
    ranks = sum(job.cluster.ranks_by_node().values())
    cuda = train.device == "cuda" or (train.device == "auto" and job.cluster.gpus is not False)
    yield from broken_recipe_rules(train, job.training_data, ranks, cuda)
    for key in ("launcher", "checkpoint_pattern", "checkpoint_marker", "checkpoint_restore"):
        if getattr(train, key) != Train.model_fields[key].default:
            yield ("train", key), "this is for your own `command`; remove it"
    for name, dataset in job.datasets.items():
        if dataset.writable:
            yield ("datasets", name, "writable"), "the built-in trainer only reads; remove this"
