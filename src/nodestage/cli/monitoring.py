"""`status`, `logs` and `cancel`: the commands for a job that some other process started."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from argparse import Namespace
from collections.abc import Generator, Iterable

from nodestage.cli.text import Outcome, describe_progress, table, tell
from nodestage.clusters import open_cluster
from nodestage.control import release
from nodestage.control.monitor import Absence, JobMonitor, LogLine, NodeView, find_live
from nodestage.control.plan import training_name
from nodestage.control.records import open_output
from nodestage.errors import JobError, NodestageError
from nodestage.output.folder import logs_path, rank_log_name
from nodestage.protocol.codec import Json, decode, encode
from nodestage.protocol.events import Progress, TrainingProgress
from nodestage.protocol.replies import AgentState, AgentStatus
from nodestage.protocol.stack_report import describe_stacks
from nodestage.spec import Job, load_job
from nodestage.stores import segments

# The job's state is the first of these that any node is in.
_TELLING_STATES = (
    Absence.WAITING,
    AgentState.TRAINING,
    AgentState.RESTORING,
    AgentState.SAVING,
    AgentState.STAGING,
)
# An attempt whose heartbeat in `output` is newer than this is taken to live somewhere.
_ALIVE_S = 60.0
_WORTH_SAYING_S = 30.0


def _load(args: Namespace, *more_keys: str) -> Job:
    """It reads only what finds the job, so that an unset secret cannot keep one from stopping."""
    keys = ("name", "cluster", "output", *more_keys)
    job = load_job(args.job, args.set, training=False, overrides_folder=os.getcwd(), only=keys)
    if not job.output:
        raise JobError(f"{args.job}: output: this is what names a running job. Add it.")
    return job


@contextlib.contextmanager
def _live(job: Job) -> Generator[JobMonitor | None]:
    with contextlib.closing(open_cluster(job)) as cluster:
        yield find_live(cluster, training_name(str(job.output)), job.cluster.timing)


def cancel(args: Namespace) -> Outcome:
    job = _load(args)
    was_running = release.cancel(
        open_cluster(job), training_name(str(job.output)), job.cluster.timing
    )
    said = "The job has stopped." if was_running else "The job is not running."
    return {"status": "completed", "was_running": was_running}, said


def status(args: Namespace) -> Outcome:
    """`status` is the command's own. The job's is `state`."""
    job = _load(args)
    with _live(job) as live:
        found = _from_agents(live, args.stacks) if live else _from_output(args)
    usual: Json = {"attempt": None, "checkpoint": None, "nodes": []}
    result = {"status": "completed", "name": job.name, "running": bool(live), **usual, **found}
    return result, _status_text(result)


def _from_agents(live: JobMonitor, with_stacks: bool) -> Json:
    views = live.nodes()
    nodes = [_node_json(view) for view in views]
    statuses = [view.status for view in views if isinstance(view.status, AgentStatus)]
    states = {node["state"] for node in nodes}
    state = next((state.value for state in _TELLING_STATES if state.value in states), "running")
    followed = any(each.watched for each in statuses)
    found: Json = {"followed": followed, "state": state, "running": True, "nodes": nodes}
    for each in statuses:
        if coordinator := each.activity and each.activity.coordinator:
            found |= {
                "attempt": coordinator.attempt,
                "checkpoint": coordinator.checkpoint,
                "undrained": coordinator.not_uploaded,
                "quiet_s": coordinator.quiet_s,
                "trouble": coordinator.upload_error,
            }
            if coordinator.result:
                found |= {"state": coordinator.result.value, "running": False}
    if with_stacks and found["state"] == AgentState.TRAINING:
        found["stacks"] = "\n".join(describe_stacks(live.stacks()))
    return found


def _node_json(view: NodeView) -> Json:
    status, found = view.status, {"name": view.name, "detail": view.detail}
    if isinstance(status, Absence):
        return {**found, "state": status.value}
    if status.activity is None:  # an agent of the first release
        return {**found, "state": "running" if status.training else AgentState.IDLE.value}
    activity = status.activity
    return {**found, "state": activity.state.value, "progress": encode(activity.progress)}


def _from_output(args: Namespace) -> Json:
    try:
        output = open_output(_load(args, "output_options"))
        attempt = max(output.attempts(), default=None)
    except NodestageError as error:
        return {"state": "not running", "reason": f"How it ended is not known. {error}"}
    if attempt is None:
        return {"state": "not started"}
    if result := output.result(attempt):
        return {
            "attempt": result.attempt,
            "checkpoint": result.checkpoint,
            "training": result.training,
            "ended_at": result.ended_at,
            "state": result.status.value,
            "reason": result.error and result.error.message,
        }
    if not (claim := output.claim(attempt)):  # removed since it was listed
        return {"state": "not started"}
    heartbeat = output.heartbeat(attempt)
    silent_s = time.time() - (heartbeat.at if heartbeat else claim.started_at)
    reason = "It ended without recording a result. Run the job again to resume it."
    if silent_s < _ALIVE_S:
        reason = (
            f"It has no agents that can be seen from here, and {claim.host} wrote its "
            f"heartbeat {silent_s:.0f} s ago: it has just died, or was started from elsewhere."
        )
    state = "unknown" if silent_s < _ALIVE_S else "lost"
    found = {"attempt": attempt, "checkpoint": output.resume_url(claim.first_attempt)}
    return {**found, "state": state, "reason": reason}


def _status_text(found: Json) -> str:
    attempt = f" (attempt {found['attempt']})" if found["attempt"] else ""
    lines = [f"{found['name']}: {found['state']}{attempt}", found.get("reason")]
    if rows := [[n["name"], n["state"], n["detail"] or _progress(n)] for n in found["nodes"]]:
        lines.append(table(["NODE", "STATE", "DETAIL"], rows))
    if found["checkpoint"]:
        lines.append(f"checkpoint: {found['checkpoint']}")
    if found.get("undrained"):
        lines += [f"not yet in output: {', '.join(found['undrained'])}", found["trouble"]]
    if found["state"] == "training" and found.get("quiet_s", 0) > _WORTH_SAYING_S:
        lines.append(f"No rank has printed or saved anything for {found['quiet_s']:.0f} s.")
    if found["running"] and found["state"] != "waiting" and not found["followed"]:
        lines.append("No flow follows it, so it would not be restarted. `nodestage run` adopts it.")
    return "\n".join(filter(None, [*lines, found.get("stacks")]))


def _progress(node: Json) -> str:
    if not (event := decode(Progress | None, node.get("progress"))):
        return ""
    said = describe_progress(event)
    return said if isinstance(event, TrainingProgress) else f"{event.dataset}: {said}"


def logs(args: Namespace) -> Outcome:
    """A live job's come from its agents, as Prefect gets them; any other's whole, from `output`."""
    if args.follow and (args.json or args.attempt):
        raise JobError("--follow goes with neither --json nor --attempt. Leave one out.")
    if (args.tail or 0) < 0:
        raise JobError("--tail takes a count of lines. Give 0 or more.")
    with contextlib.nullcontext() if args.attempt else _live(_load(args)) as live:
        lines = _chosen(live.new_lines() if live else _stored_lines(args), args)
        if live and args.follow:
            with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
                for batch in (lines, live.follow()):
                    for line in (e for e in batch if not args.rank or e.rank in args.rank):
                        print(_labelled(line), flush=True)
            lines = []
        elif not lines and args.tail != 0:
            tell("There are no such lines. `nodestage status JOB` says where the job is.")
    return {"status": "completed", "lines": encode(lines)}, "\n".join(map(_labelled, lines))


def _stored_lines(args: Namespace) -> Iterable[LogLine]:
    output = open_output(_load(args, "output_options"))
    attempts = output.attempts()
    if args.attempt and args.attempt not in attempts:
        known = f"The last is {attempts[-1]}." if attempts else "It has not run."
        raise NodestageError(f"The job has no attempt {args.attempt}. {known}")
    attempt = args.attempt or max(attempts, default=0)
    for rank in output.ranks_with_logs(attempt):
        if not args.rank or rank in args.rank:
            content = segments.read(output.store, f"{logs_path(attempt)}/{rank_log_name(rank)}")
            lines = content.decode(errors="replace").split("\n")[:-1]
            yield from (LogLine(None, rank, line) for line in lines)


def _chosen(lines: Iterable[LogLine], args: Namespace) -> list[LogLine]:
    by_rank: dict[int, collections.deque[LogLine]] = {}
    for line in lines:
        if not args.rank or line.rank in args.rank:
            by_rank.setdefault(line.rank, collections.deque(maxlen=args.tail)).append(line)
    return [line for rank in sorted(by_rank) for line in by_rank[rank]]


def _labelled(line: LogLine) -> str:
    node = f"{line.node} " if line.node else ""
    return f"[{node}rank {line.rank}] {line.text}"
