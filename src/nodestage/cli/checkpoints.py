"""`nodestage checkpoints` and `nodestage fetch`. They need only the job's `output`."""

from __future__ import annotations

import re
import time
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path

from nodestage.cli.monitoring import live_job, locate_job
from nodestage.cli.status import LiveJob
from nodestage.cli.text import Outcome, table, tell
from nodestage.control.records import open_output
from nodestage.errors import NodestageError
from nodestage.output import catalog
from nodestage.output.fetching import fetch_checkpoint, fetch_folder
from nodestage.output.folder import Output
from nodestage.protocol.checkpoints import Priority, Trust
from nodestage.protocol.codec import encode
from nodestage.spec import Job
from nodestage.system.units import format_size

_WHOLE = {Trust.WHOLE: "yes", Trust.PROVISIONAL: "not known", Trust.REJECTED: "rejected", None: "-"}


@dataclass(frozen=True)
class ListedCheckpoint:
    """One row of the list. Less is known of a checkpoint that is not yet in `output`."""

    name: str
    id: str | None = None
    written_at: float | None = None
    bytes: int | None = None
    url: str | None = None
    trust: Trust | None = None
    names: list[str] = field(default_factory=list)  # all the files or folders that make it up
    resumes: bool = False
    abandoned: bool = False
    note: str = ""
    copies: int | None = None  # how many nodes hold each file, until it is in `output`

    def cells(self) -> list[str]:
        at, size = self.written_at, self.bytes
        return [
            *(self.name, self.id or "-"),
            "-" if at is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at)),
            "-" if size is None else format_size(size),
            *(_WHOLE[self.trust], self.url or "on the nodes", self.note),
        ]


def checkpoints(args: Namespace) -> Outcome:
    job = locate_job(args, "output_options")
    output, warnings = open_output(job), list[str]()
    last = max(output.attempts(), default=None)
    # The nodes are asked first, so that one which is committed meanwhile is not missed.
    pending = _on_the_nodes(job, warnings) if last and not output.result(last) else []
    listed = _in_output(output) + pending
    warnings += [f"passed over: {damage}" for damage in output.damaged]
    for warning in warnings:
        tell(f"warning: {warning}")
    resume = next((each.id for each in listed if each.resumes), None)
    result = {"status": "completed", "name": job.name, "checkpoints": encode(listed)}
    result |= {"resume": resume, "warnings": warnings}
    if not listed:
        return result, f"{output.store.url} holds no checkpoints."
    header = ["NAME", "ID", "SAVED", "SIZE", "WHOLE", "WHERE", "NOTE"]
    return result, table(header, [each.cells() for each in listed])


def _in_output(output: Output) -> list[ListedCheckpoint]:
    claim = output.last_claim()
    stored = output.commits(claim.first_attempt if claim else 1, every=True)
    current = {c.id: c for c in catalog.after_rewinds(stored, claim.rewinds if claim else [])}
    resume, listed = catalog.resume_point(current.values()), []
    for commit in stored:
        resumes, abandoned = bool(resume and resume.id == commit.id), commit.id not in current
        note = "a run resumes from it" if resumes else ""
        if abandoned:
            note = "abandoned by --resume-from"
        elif commit.priority is Priority.NEVER and not resumes:
            note = "kept, but not resumed from"
        listed.append(
            ListedCheckpoint(
                name=commit.label,
                id=commit.id,
                written_at=commit.written_ns / 1e9,
                bytes=commit.size_bytes,
                url=output.url_of(commit),
                trust=commit.trust,
                names=commit.names,
                resumes=resumes,
                abandoned=abandoned,
                note=note,
            )
        )
    return listed


def _on_the_nodes(job: Job, warnings: list[str]) -> list[ListedCheckpoint]:
    unknown = "checkpoints that are not yet in `output` cannot be listed"
    try:
        with live_job(job) as live:
            coordinator = LiveJob(live.nodes()).coordinator if live else None
    except NodestageError as error:
        warnings.append(f"{unknown}: {error}")
        return []
    if not coordinator:
        warnings.append(f"{unknown}: the last attempt has no result, and does not answer")
        return []
    whole = [
        ListedCheckpoint(
            each.name,
            written_at=each.written_at,
            bytes=each.bytes,
            note=f"not yet in `output`; survives {each.survives}",
            copies=each.copies,
        )
        for each in coordinator.on_nodes
    ]
    names = {each.name for each in whole}
    notes = [
        (name, "not yet in `output`") for name in coordinator.not_uploaded if name not in names
    ]
    for held in coordinator.not_whole:
        name, _, why = held.partition(": ")
        notes.append((name, f"held back, as {why}"))
    return whole + [ListedCheckpoint(name, note=note) for name, note in notes]


def fetch(args: Namespace) -> Outcome:
    job = locate_job(args, "output_options")
    dest = Path(args.dest or re.sub(r"[^\w-]+", "-", f"{job.name}-checkpoints")).absolute()
    output = open_output(job)
    if output.store.is_local and dest.resolve().is_relative_to(Path(output.store.url).resolve()):
        raise NodestageError(f"{dest} is within the job's `output`. Name a folder elsewhere.")
    if args.checkpoint:
        fetched = fetch_checkpoint(output, dest, args.checkpoint)
    else:
        fetched = fetch_folder(output, dest)
    for warning in fetched.warnings:
        tell(f"warning: {warning}")
    commit = fetched.commit
    result = {
        "status": "completed",
        "name": job.name,
        "path": str(dest),
        "checkpoint": str(dest / commit.label) if commit else None,
        "id": commit.id if commit else None,
        "files": fetched.files,
        "bytes": fetched.size_bytes,
        "warnings": fetched.warnings,
    }
    text = f"{dest}: {fetched.files:,} file(s), {format_size(fetched.size_bytes)}"
    return result, text + (f"\ncheckpoint: {dest / commit.label}" if commit else "")
