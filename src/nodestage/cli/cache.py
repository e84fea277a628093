"""`nodestage cache`: listing, verifying and evicting what the job's nodes have cached."""

from __future__ import annotations

import functools
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field

from nodestage.cli.jobs import allocated, read_job
from nodestage.cli.repair import NotRepaired, Repair, repair
from nodestage.cli.text import Outcome, completed_unless, table, tell
from nodestage.control.allocation import Allocation
from nodestage.control.plan import Plan, plan_cache_upkeep
from nodestage.errors import JobError, NodestageError
from nodestage.protocol import steps
from nodestage.protocol.cache import CacheEntry, EntryState, VerifiedEntry
from nodestage.protocol.codec import Json, encode
from nodestage.spec import Job
from nodestage.system.parallel import in_parallel
from nodestage.system.units import format_size

_HEADER = ["NODE", "STATE", "FILES", "ON DISK", "LAST USED", "SOURCE"]
_HOSTS_AT_ONCE = 16
_MOST_NAMED = 5


@dataclass
class _NodeOutput:
    """One node's part of the command's JSON, of its table, and of its error."""

    name: str
    fields: Json
    rows: list[tuple[str, CacheEntry]] = field(default_factory=list)  # each with its STATE
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


_Action = Callable[[Allocation], list[_NodeOutput]]


def cache(args: Namespace) -> Outcome:
    job = read_job(args, training=False)
    action: _Action = _list if args.action == "ls" else _verify
    if args.action == "evict":
        action = functools.partial(_evict, _datasets_to_evict(job, args))
    nodes = _on_every_host(job, action)
    problems = [f"{node.name}: {problem}" for node in nodes for problem in node.problems]
    result = completed_unless(problems, nodes=[{"name": n.name, **n.fields} for n in nodes])
    return result, _as_text(nodes)


def _datasets_to_evict(job: Job, args: Namespace) -> list[str] | None:
    if unknown := sorted(set(args.datasets) - set(job.datasets)):
        raise JobError(f"The job has no dataset {unknown[0]}. It has {', '.join(job.datasets)}.")
    return None if args.all else args.datasets or list(job.datasets)


def _on_every_host(job: Job, action: _Action) -> list[_NodeOutput]:
    """Act on each host that may hold the job's data. Raises only if all allocations fail."""
    plans, failures = plan_cache_upkeep(job, "cache"), []

    def visit(plan: Plan) -> list[_NodeOutput]:
        try:
            with allocated(plan) as allocation:
                allocation.ask_all(lambda _: steps.Probe())
                return action(allocation)
        except NodestageError as error:
            failures.append(error)
            return []

    # A single allocation stays in the main thread, where Ctrl-C releases it.
    found = [visit(plans[0])] if len(plans) == 1 else in_parallel(visit, plans, _HOSTS_AT_ONCE)
    if len(failures) == len(plans):
        raise failures[0]
    for failure in failures:
        tell(f"passed over: {failure}")
    return [node for nodes in found for node in nodes]


def _list(allocation: Allocation) -> list[_NodeOutput]:
    listings = allocation.ask_all(lambda _: steps.ListCache())
    return [
        _NodeOutput(
            node,
            encode(listing),
            [(_state(entry, entry.pinned), entry) for entry in listing.entries]
            + [(_state(entry), entry) for entry in listing.kept],
            notes=[f"undelivered checkpoint in {path}" for path in listing.undelivered],
        )
        for node, listing in zip(allocation.nodes, listings, strict=True)
    ]


def _evict(datasets: list[str] | None, allocation: Allocation) -> list[_NodeOutput]:
    evictions = allocation.ask_all(lambda _: steps.EvictCache(datasets))
    return [
        _NodeOutput(
            node,
            encode(found),
            [*(("evicted", e) for e in found.evicted), *((_state(e), e) for e in found.in_use)],
            problems=[f"{e.source} is in use. Evict it after that run." for e in found.in_use],
        )
        for node, found in zip(allocation.nodes, evictions, strict=True)
    ]


def _verify(allocation: Allocation) -> list[_NodeOutput]:
    replies = allocation.ask_all(lambda _: steps.VerifyCache())
    entries = {node: each.entries for node, each in zip(allocation.nodes, replies, strict=True)}
    repairs = repair(allocation, entries)
    outputs = [_NodeOutput(node, {"entries": []}) for node in entries]
    for output in outputs:
        for entry in entries[output.name]:
            _add_verified(output, entry, repairs.get((output.name, entry.key)))
    return outputs


def _add_verified(output: _NodeOutput, entry: VerifiedEntry, outcome: Repair | None) -> None:
    fields = encode(entry)
    if outcome is None:
        state = "verified"
        del fields["dataset"], fields["share"]
    elif isinstance(outcome, NotRepaired):
        state = "damaged"
        fields |= {"repaired": False, "why_not": outcome.why}
        names = ", ".join(entry.damaged[:_MOST_NAMED])
        more = " and more" if len(entry.damaged) > _MOST_NAMED else ""
        output.problems.append(f"{entry.source} is damaged in {names}{more}. {outcome.why}")
    else:
        state = "repaired"
        fields |= {"repaired": True, "state": EntryState.READY.value, "path": outcome.path}
        fields |= {"origin_bytes": outcome.origin_bytes, "peer_bytes": outcome.peer_bytes}
    output.fields["entries"].append(fields)
    output.rows.append((state, entry))


def _state(entry: CacheEntry, pinned: bool = False) -> str:
    return entry.state.value + ", pinned" * pinned + ", in use" * entry.in_use


def _as_text(nodes: list[_NodeOutput]) -> str:
    rows = [
        [
            *(node.name, state, f"{entry.files:,}", format_size(entry.disk_bytes)),
            *(time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)), entry.source),
        ]
        for node in nodes
        for state, entry in node.rows
    ]
    notes = [f"{node.name}: {note}" for node in nodes for note in node.notes]
    return "\n".join([table(_HEADER, rows) if rows else "Nothing is cached.", *notes])
