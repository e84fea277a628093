"""`nodestage doctor`: checking, on the job's own nodes, all that a run would need."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor, as_completed

from nodestage.control.allocation import Allocation
from nodestage.control.network import connect_nodes
from nodestage.errors import NodeLost, NodestageError
from nodestage.protocol import steps
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.checks import AllReduceFigures, Check
from nodestage.system.deadline import Deadline
from nodestage.system.parallel import in_parallel
from nodestage.system.units import format_size

_ALL_REDUCE_NEEDS = ("agent", "python", "scratch", "gpus", "torch", "network")
_ALL_REDUCE_REMEDY = (
    "Mend any warning of the other checks, and check that the nodes are open to each other; or "
    "name another network in `cluster.interface`."
)


def examine_nodes(allocation: Allocation, quick: bool = False) -> dict[str, list[Check]]:
    """Return each node's checks. Unless `quick`, they end with an all-reduce by the job's ranks."""
    found = _Examination(allocation)
    found.checks[allocation.nodes[0]] += [
        Check.caution("credentials", text) for text in allocation.lender.warnings()
    ] + [Check.caution("rights", text) for text in allocation.plan.cluster.missing_rights()]
    if found.passed("agent"):
        found.test_network()
    trains = allocation.plan.request.job.training is not None
    if trains and len(allocation.nodes) > 1 and found.passed("agent", "output"):
        found.test_shared_output()
    if trains and not quick and found.passed(*_ALL_REDUCE_NEEDS):
        found.test_all_reduce()
    return found.checks


class _Examination:
    """The checks so far. It begins with those that each node makes by itself."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation = allocation
        self._nodes = nodes = allocation.nodes
        self.checks = dict(zip(nodes, in_parallel(self._examine, nodes), strict=True))

    def _examine(self, node: str) -> list[Check]:
        try:
            return self._allocation.ask(node, steps.Examine())
        except NodeLost as error:
            return [Check("agent", False, error.detail)]

    def passed(self, *names: str) -> bool:
        return all(c.ok for each in self.checks.values() for c in each if c.check in names)

    def test_network(self) -> None:
        try:
            peers = connect_nodes(self._allocation)
        except NodestageError as error:
            self.checks[self._nodes[0]].append(Check("network", False, str(error)))
            return
        for node, peer in zip(self._nodes, peers, strict=True) if len(peers) > 1 else ():
            self.checks[node].append(Check("network", True, f"{peer.address} on {peer.interface}"))

    def test_shared_output(self) -> None:
        """Check that the other nodes see a file that the first writes to `output`.

        A path may name each node's own disk, and then no checkpoint would be whole.
        """
        allocation, (first, *others) = self._allocation, self._nodes

        def sees_marker(node: str) -> bool | None:
            limit = Deadline(allocation.timing.file_shown_s)
            return limit.wait_for(lambda: allocation.ask(node, steps.FindMarker()), 0.5)

        allocation.ask(first, steps.WriteMarker())
        try:
            seen = in_parallel(sees_marker, others)
        finally:
            allocation.ask(first, steps.RemoveMarker())
        failed = Check(
            "output",
            False,
            f"it does not show what {first} writes there, so checkpoints would be split. "
            "Put `output` on a shared file system, or in a bucket.",
        )
        for node in (node for node, saw in zip(others, seen, strict=True) if not saw):
            self.checks[node] = [failed if c.check == "output" else c for c in self.checks[node]]

    def test_all_reduce(self) -> None:
        try:
            figures, transports = self._all_reduce()
        except NodestageError as error:
            failed = Check("all-reduce", False, f"{error.detail}\n{_ALL_REDUCE_REMEDY}")
            self.checks[error.node or self._nodes[0]].append(failed)
            return
        ranks = sum(node.ranks for node in self._allocation.plan.request.job.nodes)
        detail = f"{ranks} rank(s) agree, over {figures.backend}"
        if figures.bytes:
            detail += f"; {format_size(figures.bytes)} in {1000 * figures.seconds:.0f} ms"
        for checks, transport in zip(self.checks.values(), transports, strict=True):
            checks += filter(None, [transport, Check("all-reduce", True, detail)])

    def _all_reduce(self) -> tuple[AllReduceFigures, list[Check | None]]:
        """Start it on all nodes, and stop them all at rank 0's figures or the first failure.

        Return the figures, and what each node says of NCCL's transport.
        """
        allocation = self._allocation
        step = steps.AllReduce(allocation.ask(self._nodes[0], steps.FindFreePort()))
        with ThreadPoolExecutor(len(self._nodes)) as pool:
            replies = [pool.submit(allocation.ask, node, step) for node in self._nodes]
            try:
                figures = next(filter(None, map(Future.result, as_completed(replies))), None)
            finally:
                allocation.stop(StopKind.ABORT)
        if figures:  # a node takes one step at a time, so this comes after the stop
            return figures, allocation.ask_all(lambda _: steps.CheckTransport())
        raise NodestageError("its ranks ended without a result.")
