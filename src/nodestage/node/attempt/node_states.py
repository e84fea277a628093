"""The latest state of each node of an attempt, and what follows from all of them together."""

from __future__ import annotations

from dataclasses import dataclass, field

from nodestage.protocol.checkpoints import Snapshot
from nodestage.protocol.coordination import Failure, NodePhase, NodeState
from nodestage.protocol.stack_report import Stacks


@dataclass
class NodeStates:
    names: list[str]  # the first is the coordinator's own
    latest: dict[str, NodeState] = field(default_factory=dict)
    lost: set[str] = field(default_factory=set)

    @property
    def joined(self) -> list[NodeState]:
        """The state of each node that has sent one, in the job's order. Lost nodes count too."""
        return [self.latest[name] for name in self.names if name in self.latest]

    def all_in(self, *phases: NodePhase) -> bool:
        """Return whether each node that is not lost is in one of these phases."""
        states = (self.latest.get(name) for name in self.names if name not in self.lost)
        return all(state and state.phase in phases for state in states)

    @property
    def ranks_ended(self) -> bool:
        return self.all_in(NodePhase.ENDED, NodePhase.CLOSED)

    @property
    def all_closed(self) -> bool:
        return self.all_in(NodePhase.CLOSED)

    @property
    def all_succeeded(self) -> bool:
        """Whether every rank of every node has exited 0."""
        faulty = any(state.failures or state.killed for state in self.joined)
        return self.ranks_ended and not self.lost and not faulty

    @property
    def first_failure(self) -> tuple[str, Failure] | None:
        """The failure that most likely caused the others, with its node."""
        found = ((state.node, failure) for state in self.joined for failure in state.failures)
        return min(found, key=lambda pair: pair[1].cause_order, default=None)

    @property
    def stacks(self) -> Stacks:
        return {state.node: state.stacks for state in self.joined}

    @property
    def snapshots(self) -> dict[str, dict[str, Snapshot]]:
        return {state.node: state.folder.snapshots for state in self.joined}
