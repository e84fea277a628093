"""What must hold after any fault. Each check yields what is wrong."""

import contextlib
import io
import os
import re
import zipfile
import zlib

from chaos import ranks
from chaos.sites import marked_processes
from nodestage.node.checkpoints.undelivered import note_of
from support import read_tree


def step_of(commit):
    return int(commit["name"].rpartition("-")[2])


def has_every_shard(trial, commit):
    return trial.scenario.trainer or len(commit["files"]) == sum(trial.scenario.ranks)


def data(trial, whole):
    """Whatever is published is exact, even after a failure. With `whole`, all of it is."""
    shares = []
    for node in trial.nodes:
        copies = [*map(read_tree, trial.site.seen(trial, node).glob("*/datasets/*/data"))]
        if whole and not copies and trial.scenario.stream != "window":
            yield f"{node} has no copy"
        for copy in copies:
            if not (copy.items() <= trial.files.items()) or not (
                trial.scenario.partition or len(copy) == len(trial.files)
            ):
                yield f"{node} has published other data than the source's"
            shares += copy
    if whole and trial.scenario.partition and sorted(shares) != sorted(trial.files):
        yield "the shares do not add up to the dataset"


def checkpoints(trial):
    stored = trial.stored("checkpoints")
    for commit in trial.commits():
        for file in commit["files"]:
            content = stored.get(f"{commit['id']}/{file['path']}")
            if content is None or zlib.crc32(content) != file["crc32"]:
                yield f"checkpoint {commit['id']} is committed without a sound {file['path']}"
        if commit["trust"] == "whole" and not has_every_shard(trial, commit):
            yield f"checkpoint {commit['id']} passes for whole without some rank's shard"


def final_weights(trial):
    newest = max(trial.commits(), key=step_of)
    stored = trial.stored(f"checkpoints/{newest['id']}/{newest['name']}")
    if not trial.scenario.trainer:
        return {content[:32] for content in stored.values()}
    model = zipfile.ZipFile(io.BytesIO(stored["model.pt"]))
    return {name: model.read(name) for name in model.namelist() if "/data/" in name}


def weights(trial):
    if trial.scenario.trainer:
        unbroken = trial.campaign.trainer_weights
    else:
        world, streams = sum(trial.scenario.ranks), bool(trial.scenario.stream)
        unbroken = {ranks.unbroken_weights(trial.files, world, streams)}
    if not trial.commits() or final_weights(trial) != unbroken:
        yield "the final weights are not the unbroken run's"


def _is_the_worker_s(name):
    """A killed worker leaves Prefect's private folder for the run, with its environment in it."""
    return name.startswith("prefect-workspace-") or name.endswith("prefect")


def leftovers(trial, finished):
    """Until the job finishes, these are kept on purpose: a half-filled cache entry, an upload,
    and the shares of a checkpoint that a node was lost in, before it knew what the others hold.
    """
    for argv, _ in marked_processes(trial).values():
        yield f"a process is left: {' '.join(argv)[:200]}"
    for line in trial.site.listed(trial).splitlines():
        yield f"the scheduler still has {line[:100]}"
    paths = [path for path in trial.folder.glob("tmp/*") if not _is_the_worker_s(path.name)]
    paths += trial.site.mailboxes(trial)
    patterns = ["*/runs/*", "*/trash/*", "*/undelivered/*/*", "*/datasets/*/*.new"]
    is_filled = finished and trial.scenario.stream != "window"  # a window is kept for the next run
    patterns += ["*/datasets/*/.*"] + ["*/datasets/*/partial*"] * is_filled
    for node in trial.nodes:
        for pattern in patterns:
            paths += trial.site.seen(trial, node).glob(pattern)
    if not finished:
        shares = [p for p in paths if p.parent.parent.name == "undelivered" and p.name[0] != "."]
        unsure = {share.name for share in shares if not note_of(share).exists()}
        kept = {p for share in shares if share.name in unsure for p in (share, note_of(share))}
        paths = [path for path in paths if path not in kept]
    committed = {commit["id"] for commit in trial.commits()}
    for path in trial.stored():
        upload = re.match(r"checkpoints/([^/]+)/", path)
        if path.endswith(".tmp") or (finished and upload and upload[1] not in committed):
            paths.append(f"output/{path}")
    yield from (f"{path} is left" for path in paths)


def secrets_in(marker, texts):
    for where, text in texts.items():
        if marker.encode() in text:
            yield f"a secret is in {where}"


def files_under(*roots):
    """But for the one file in which an agent is handed its secrets, and which it removes."""
    found = {}
    for root in roots:
        for folder, subfolders, names in os.walk(root):
            subfolders[:] = [name for name in subfolders if name not in ("bundles", "data")]
            subfolders[:] = [name for name in subfolders if not _is_the_worker_s(name)]
            for name in (name for name in names if not name.startswith(("secrets.", "someone"))):
                with contextlib.suppress(OSError), open(f"{folder}/{name}", "rb") as file:
                    found[file.name] = file.read()
    return found


def secrets(trial):
    """In the commands' output, the plan, the mailboxes, the disks, `output` and the scheduler."""
    disks = [trial.site.seen(trial, node) for node in trial.nodes]
    texts = files_under(trial.folder, *disks, *trial.site.mailboxes(trial)) | trial.stored()
    texts["the scheduler"] = trial.site.listed(trial).encode()
    return secrets_in(trial.campaign.secret, texts)
