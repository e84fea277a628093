"""`nodestage status`: where a job is, by the word of its agents or else of its `output`."""

from __future__ import annotations

import contextlib
import enum
import time
from argparse import Namespace
from dataclasses import dataclass

from nodestage.cli.monitoring import live_job, locate_job
from nodestage.cli.text import Outcome, describe_progress, table
from nodestage.control.monitor import Absence, JobMonitor, NodeView
from nodestage.control.records import open_output
from nodestage.errors import NodestageError
from nodestage.output import catalog
from nodestage.output.folder import Output, checkpoint_path
from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.codec import Json, encode
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.events import TrainingProgress
from nodestage.protocol.replies import Activity, AgentState, AgentStatus, CoordinatorStatus
from nodestage.protocol.stack_report import describe_stacks
from nodestage.protocol.timing import Timing
from nodestage.system.units import format_duration

# The job's state is the first of these that any node is in.
_TELLING_STATES = (
    Absence.WAITING,
    AgentState.TRAINING,
    AgentState.RESTORING,
    AgentState.SAVING,
    AgentState.STAGING,
)
_QUIET_WORTH_SAYING_S = 30.0


class InferredState(str, enum.Enum):
    """The states that neither a node nor a recorded result gives."""

    RUNNING = "running"
    NOT_STARTED = "not started"
    NOT_RUNNING = "not running"  # and `output` cannot be read
    UNKNOWN = "unknown"  # its heartbeat is recent, but its agents are not here
    LOST = "lost"


State = InferredState | AgentState | Absence | AttemptStatus


def _head(name: str, state: State, attempt: int | None) -> str:
    return f"{name}: {state.value}" + (f" (attempt {attempt})" if attempt else "")


def _age_s(written_at: float) -> float:
    return max(time.time() - written_at, 0.0)  # a node's clock may be ahead


def _age_json(written_at: float | None) -> Json:
    if written_at is None:
        return {}
    return {"checkpoint_at": written_at, "checkpoint_age_s": _age_s(written_at)}


def _checkpoint_line(url: str | None, written_at: float | None) -> str | None:
    age = "" if written_at is None else f" (saved {format_duration(_age_s(written_at))} ago)"
    return url and f"checkpoint: {url}{age}"


@dataclass(frozen=True)
class LiveJob:
    """A job that has agents, or is waiting for them."""

    nodes: list[NodeView]
    stacks: str | None = None

    @property
    def coordinator(self) -> CoordinatorStatus | None:
        activities = filter(None, map(_activity, self.nodes))
        return next((each.coordinator for each in activities if each.coordinator), None)

    @property
    def state(self) -> State:
        if self.coordinator and self.coordinator.result:
            return self.coordinator.result
        states = set(map(_node_state, self.nodes))
        return next((state for state in _TELLING_STATES if state in states), InferredState.RUNNING)

    @property
    def running(self) -> bool:
        return not isinstance(self.state, AttemptStatus)

    @property
    def followed(self) -> bool:
        return any(isinstance(n.status, AgentStatus) and n.status.watched for n in self.nodes)

    def to_json(self) -> Json:
        found = {"running": self.running, "nodes": list(map(_node_json, self.nodes))}
        found |= {"followed": self.followed, "state": self.state.value}
        if coordinator := self.coordinator:
            found |= {
                "attempt": coordinator.attempt,
                "checkpoint": coordinator.checkpoint,
                "undrained": coordinator.not_uploaded,
                "quiet_s": coordinator.quiet_s,
                "trouble": coordinator.upload_error,
                "not_whole": coordinator.not_whole,
                "on_nodes": encode(coordinator.on_nodes),
                **_age_json(coordinator.checkpoint_at),
            }
        return found if self.stacks is None else {**found, "stacks": self.stacks}

    def lines(self, name: str) -> list[str | None]:
        coordinator, state = self.coordinator, self.state
        rows = [[n.name, _node_state(n).value, n.detail or _progress(n)] for n in self.nodes]
        lines: list[str | None] = [_head(name, state, coordinator.attempt if coordinator else None)]
        lines.append(table(["NODE", "STATE", "DETAIL"], rows))
        if coordinator:
            lines.append(_checkpoint_line(coordinator.checkpoint, coordinator.checkpoint_at))
            lines += [f"held back: {each}" for each in coordinator.not_whole]
            if waiting := coordinator.not_uploaded:
                lines += [f"not yet in output: {', '.join(waiting)}", coordinator.upload_error]
            for each in coordinator.on_nodes[-1:]:
                saved = f"{each.name} (saved {format_duration(_age_s(each.written_at))} ago)"
                lines.append(f"on the nodes: {saved}, which survives {each.survives}")
            quiet_s = coordinator.quiet_s
            if state is AgentState.TRAINING and quiet_s > _QUIET_WORTH_SAYING_S:
                lines.append(f"No rank has printed or saved anything for {quiet_s:.0f} s.")
        if self.running and state is not Absence.WAITING and not self.followed:
            in_place = coordinator and coordinator.restarts_left
            lack = "a lost node would not be replaced" if in_place else "it would not be restarted"
            lines.append(f"No flow follows it, so {lack}. `nodestage run` adopts it.")
        return [*lines, self.stacks]


@dataclass(frozen=True)
class StoredJob:
    """A job without agents, as far as its `output` tells."""

    state: State
    reason: str | None = None
    attempt: int | None = None
    checkpoint: str | None = None
    result: AttemptResult | None = None
    checkpoint_at: float | None = None

    def to_json(self) -> Json:
        found: Json = {"attempt": self.attempt, "checkpoint": self.checkpoint}
        found |= _age_json(self.checkpoint_at)
        if self.result:
            found |= {"training": self.result.training, "ended_at": self.result.ended_at}
        found["state"] = self.state.value
        return (
            found if self.state is InferredState.NOT_STARTED else {**found, "reason": self.reason}
        )

    def lines(self, name: str) -> list[str | None]:
        checkpoint = _checkpoint_line(self.checkpoint, self.checkpoint_at)
        return [_head(name, self.state, self.attempt), self.reason, checkpoint]


def status(args: Namespace) -> Outcome:
    """Say where the job is. In the JSON, `status` is the command's own and `state` the job's."""
    job = locate_job(args)
    with live_job(job) as live:
        found = _from_agents(live, args.stacks) if live else _from_output(args, job.cluster.timing)
    usual: Json = {"running": False, "attempt": None, "checkpoint": None, "nodes": []}
    usual |= {"checkpoint_at": None, "checkpoint_age_s": None, "not_whole": [], "on_nodes": []}
    result = {"status": "completed", "name": job.name, **usual, **found.to_json()}
    return result, "\n".join(filter(None, found.lines(job.name)))


def _from_agents(live: JobMonitor, with_stacks: bool) -> LiveJob:
    found = LiveJob(live.nodes())
    if with_stacks and found.state is AgentState.TRAINING:
        return LiveJob(found.nodes, "\n".join(describe_stacks(live.stacks())))
    return found


def _from_output(args: Namespace, timing: Timing) -> StoredJob:
    try:
        output = open_output(locate_job(args, "output_options"))
        attempt = max(output.attempts(), default=None)
    except NodestageError as error:
        return StoredJob(InferredState.NOT_RUNNING, f"How it ended is not known. {error}")
    if attempt is None:
        return StoredJob(InferredState.NOT_STARTED)
    if result := output.result(attempt):
        reason = result.error.message if result.error else None
        at = _time_of_checkpoint(output, result)
        return StoredJob(result.status, reason, result.attempt, result.checkpoint, result, at)
    if not (claim := output.claim(attempt)):  # removed since it was listed
        return StoredJob(InferredState.NOT_STARTED)
    heartbeat = output.heartbeat(attempt)
    silent_s = time.time() - (heartbeat.at if heartbeat else claim.started_at)
    state = InferredState.LOST
    reason = "It ended without recording a result. Run the job again to resume it."
    if silent_s < timing.elsewhere_s:
        state = InferredState.UNKNOWN
        reason = (
            f"It has no agents that can be seen from here, and {claim.host} wrote its "
            f"heartbeat {silent_s:.0f} s ago: it has just died, or was started from elsewhere."
        )
    if not (newest := catalog.resume_point(output.current_commits())):
        return StoredJob(state, reason, attempt)
    return StoredJob(state, reason, attempt, output.url_of(newest), None, newest.written_ns / 1e9)


def _time_of_checkpoint(output: Output, result: AttemptResult) -> float | None:
    """Return when the result's checkpoint was saved. `output` may have been moved since."""
    with contextlib.suppress(NodestageError):
        for commit in output.current_commits() if result.checkpoint else ():
            if str(result.checkpoint).endswith(checkpoint_path(commit.id, commit.name)):
                return commit.written_ns / 1e9
    return None


def _activity(node: NodeView) -> Activity | None:
    return node.status.activity if isinstance(node.status, AgentStatus) else None


def _node_state(node: NodeView) -> State:
    if isinstance(node.status, Absence):
        return node.status
    if node.status.activity is None:  # an agent of the first release
        return InferredState.RUNNING if node.status.training else AgentState.IDLE
    return node.status.activity.state


def _node_json(node: NodeView) -> Json:
    found = {"name": node.name, "detail": node.detail, "state": _node_state(node).value}
    activity = _activity(node)
    return {**found, "progress": encode(activity.progress)} if activity else found


def _progress(node: NodeView) -> str:
    if not (activity := _activity(node)) or not (event := activity.progress):
        return ""
    said = describe_progress(event)
    return said if isinstance(event, TrainingProgress) else f"{event.dataset}: {said}"
