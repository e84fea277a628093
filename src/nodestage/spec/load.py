"""From a job file's location, and overrides, to a checked job with absolute paths."""

from __future__ import annotations

import glob
import json
import os
import posixpath
from collections.abc import Container, Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from pydantic import ValidationError

from nodestage.errors import JobError, NodestageError, TransientError
from nodestage.protocol.job import Location
from nodestage.spec import blocks, params, requirements
from nodestage.spec.cluster import Cluster
from nodestage.spec.document import LARGEST_FILE_BYTES, Document, KeyPath, SourceLine, Unquoted
from nodestage.spec.document import decode as decode_text
from nodestage.spec.document import parse as parse_yaml
from nodestage.spec.hostlists import read_hostfile
from nodestage.spec.models import Dataset, Job
from nodestage.spec.problems import from_validation, refusal
from nodestage.spec.rules import broken_rules
from nodestage.spec.values import parse_nodes
from nodestage.stores import FileInfo, open_store, scheme_of
from nodestage.stores.retries import retrying
from nodestage.system.redaction import public_url

_NEEDS = {"job": "`datasets` or `train`", "cluster": "keys such as `kind` and `nodes`"}


def load_job(
    location: str | Mapping[str, Any],
    overrides: Iterable[str] = (),
    *,
    training: bool,
    overrides_folder: str = "",
    only: Container[str] | None = None,
) -> Job:
    """Read a job from a file, a block or a mapping, apply the overrides, and check it.

    Overrides are `key.path=value`. Their relative paths start from `overrides_folder`, or else
    from the job file's. With `training`, the job must have all that it takes to be run.
    With `only`, other top-level keys are passed over. Raises JobError.
    """
    document = _read(location, "job", os.getcwd()) if isinstance(location, str) else _of(location)
    folder = document.origins[()].folder
    document.value.setdefault("name", _default_name(location) or "job")
    _include_cluster(document)
    for override in overrides:
        _apply(document, override, overrides_folder or folder)
        _include_cluster(document)
    _expand_shorthand(document)
    _find_nodes(document)
    trial, template = params.names_in_output(document), document.value.get("output")
    params.fill_in_params(document, only_to_find=only is not None)
    if only is not None:
        document.value = {key: value for key, value in document.value.items() if key in only}
    _include_requirements(document)
    try:
        job = _with_absolute_paths(Job.model_validate(document.value), document)
    except ValidationError as error:
        raise refusal(document, from_validation(error)) from None
    if problems := list(broken_rules(job, folder, training=training)):
        raise refusal(document, problems)
    if not (trial and job.train):
        return job
    folder = glob.escape(document.origin_of(("output",)).folder)
    return job.as_trial(trial, _absolute(params.as_glob(template, job.train.params), folder))


def _default_name(location: str | Mapping[str, Any]) -> str:
    if not isinstance(location, str):
        return ""
    if blocks.is_block(location):
        return location.rpartition(".")[2]
    return posixpath.splitext(posixpath.basename(public_url(location)))[0]


def public_location(location: str) -> str:
    """A job file's location as Prefect may store it: with no secret, and good from any folder."""
    is_path = not (scheme_of(location) or blocks.is_block(location))
    return os.path.abspath(location) if is_path else public_url(location)


def _read_text(url: str, name: str) -> str:
    if os.path.isdir(url):
        raise JobError(f"{name} is a folder. Name the file in it.")

    def fetch() -> bytes:
        data = b""
        for chunk in open_store(Location(url)).read(FileInfo("", None, ""), 0, None):
            data += chunk
            if len(data) > LARGEST_FILE_BYTES:
                raise JobError(f"{name} is over 1 MiB, too large for a job file. Check the path.")
        return data

    try:
        return decode_text(retrying(fetch))
    except TransientError:
        raise
    except NodestageError as error:
        raise JobError(str(error)) from None


def _read(location: str, what: str, folder: str) -> Document:
    """Read a job or a cluster, from a file or a block. A relative path starts from `folder`."""
    name = public_url(location)
    if blocks.is_block(location):
        try:
            text, own_folder = blocks.block_text(location, f"nodestage-{what}")
        except ValueError as error:
            raise JobError(f"{name}: {error}.") from None
        if what == "job" and not (os.path.isabs(own_folder) or scheme_of(own_folder)):
            raise JobError(f"{name}: its folder must be an absolute path or a URL. Correct it.")
        document = parse_yaml(decode_text(text.encode()), name, own_folder or folder)
    else:
        url = _absolute(location, folder)
        name = name if what == "job" else public_url(url)
        text = _read_text(url, name)
        document = parse_yaml(text, name, posixpath.dirname(url.partition("?")[0]))
    if not isinstance(document.value, dict):
        found = "is empty" if document.value is None else "holds no `key: value` lines"
        raise JobError(f"{name}, line 1: the file {found}. It needs {_NEEDS[what]}.")
    return document


def _of(mapping: Mapping[str, Any]) -> Document:
    try:
        text = json.dumps(dict(mapping), default=os.fspath, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise JobError(
            f"A job holds only text, paths, numbers, lists and dicts: {error}."
        ) from None
    return parse_yaml(text, "the job", os.getcwd(), numbered=False)


def _include_requirements(document: Document) -> None:
    """If `train.requirements` is the path of a file, put that file's entries in its place."""
    train, at = document.value.get("train"), ("train", "requirements")
    if isinstance(train, dict) and isinstance(path := train.get("requirements"), str):
        origin = document.origin_of(at)
        try:
            text = _read_text(_absolute(path, origin.folder), public_url(path))
        except JobError as error:
            problem = f"{error} To name packages here, write a list: [peft, timm]"
            raise refusal(document, [(at, problem)]) from None
        train["requirements"] = lines = requirements.lines_of(text)
        for index in range(len(lines)):  # and not their text, which may hold a token
            where = f"{public_url(path)}, entry {index + 1}"
            document.origins[(*at, index)] = SourceLine(where, origin.folder)


def _include_cluster(document: Document) -> None:
    """If `cluster` names a file or a Prefect block, put the keys from there in its place."""
    path = document.value.get("cluster")
    if not isinstance(path, str):
        return
    origin = document.origins[("cluster",)]
    try:
        block = _read(path, "cluster", origin.folder)
    except JobError as error:
        raise JobError(f"{origin.where}: cluster: {error}") from None
    if list(block.value) == ["cluster"]:  # the file may repeat the heading
        origins = {p[1:]: o for p, o in block.origins.items() if p}
        block = Document(block.value["cluster"], origins)
    document.graft(("cluster",), block)


def _apply(document: Document, override: str, folder: str) -> None:
    key, equals, text = override.partition("=")
    path = tuple(key.strip().split("."))
    if not equals or not all(path):
        raise JobError(f"--set {key}: write it as key.path=value, such as train.epochs=5.")
    where = f"--set {key}"
    value = Document(
        None if text in ("", "null") else Unquoted(text), {(): SourceLine(where, folder)}
    )
    if text[:1] in ("[", "{", "'", '"'):
        value = parse_yaml(text, where, folder, numbered=False)
    _expand_shorthand(document)
    if len(path) == 2 and path[0] == "train" and params.stands_for(document, path[1]):
        path = ("train", "params", path[1])
    document.graft(path, value)
    if path == ("cluster", "nodes") and value.value:  # the run form has no way to unset that
        document.value["cluster"].pop("hostfile", None)


def _expand_shorthand(document: Document) -> None:
    """Rewrite `images: s3://...` as `images: {source: s3://...}`."""
    datasets = document.value.get("datasets")
    for name, dataset in datasets.items() if isinstance(datasets, dict) else ():
        if isinstance(dataset, str | list):
            datasets[name] = {"source": dataset}


def _find_nodes(document: Document) -> None:
    """Fill in `nodes` from the host file or, if nothing else names them, from `claims`."""
    block = document.value.get("cluster")
    if not isinstance(block, dict):
        return
    if isinstance(block.get("claims"), dict) and block["claims"]:
        block.setdefault("nodes", list(block["claims"]))
    if not isinstance(path := block.get("hostfile"), str):
        return
    at = ("cluster", "hostfile")
    try:
        if "nodes" in block:
            raise ValueError("`nodes` is given too; keep one of the two")
        url = _absolute(path, document.origin_of(at).folder)
        block["nodes"] = read_hostfile(_read_text(url, path))
        parse_nodes(block["nodes"])
    except (ValueError, JobError) as error:
        raise refusal(document, [(at, f"{path}: {str(error).rstrip('.')}")]) from None


def _cluster_paths(spec: Cluster) -> list[str]:
    """The keys that hold paths to resolve here. `~` and `$VAR` are for the nodes to expand."""
    keys = ["scratch", "shared"] if spec.traits.host_paths else []
    if keys and "/" in (spec.python or ""):  # a bare `python3` is looked up on PATH
        keys.append("python")
    if keys and spec.image and (spec.container_runtime != "pyxis" or spec.image[0] == "."):
        keys.append("image")
    for_nodes = () if spec.traits.on_this_machine else ("~", "$")
    given = (key for key in keys if key in spec.model_fields_set)
    return [key for key in given if not getattr(spec, key).startswith(for_nodes)]


def _absolute(path: str, folder: str) -> str:
    if scheme_of(path) == "file":
        path = unquote(path.partition("://")[2].removeprefix("localhost"))
    if scheme_of(path):
        return path
    path = os.path.expanduser(path)
    if os.path.isabs(path) or not scheme_of(folder):
        return os.path.normpath(os.path.join(folder, path))
    scheme, _, rest = folder.partition("://")
    return f"{scheme}://{posixpath.normpath(posixpath.join(rest, path))}"


def _with_absolute_paths(job: Job, document: Document) -> Job:
    def resolved(block: Any, at: KeyPath, *keys: str) -> Any:
        given = {key: value for key in keys if (value := getattr(block, key))}
        paths = {k: _absolute(v, document.origin_of((*at, k)).folder) for k, v in given.items()}
        return block.model_copy(update=paths)

    def dataset_resolved(name: str, dataset: Dataset) -> Dataset:
        folder = document.origin_of(("datasets", name, "source")).folder
        urls = list(dict.fromkeys(_absolute(url, folder) for url in dataset.urls))
        return dataset.model_copy(update={"source": urls if urls[1:] else urls[0]})

    parts = {
        "cluster": resolved(job.cluster, ("cluster",), *_cluster_paths(job.cluster)),
        "datasets": {n: dataset_resolved(n, d) for n, d in job.datasets.items()},
        "train": job.train and resolved(job.train, ("train",), "code"),
    }
    if scheme_of(parts["cluster"].scratch or ""):
        problem = "this must be a folder on the node's own disk; give an absolute path"
        raise refusal(document, [(("cluster", "scratch"), problem)])
    absolute: Job = resolved(job, (), "output").model_copy(update=parts)
    return absolute
