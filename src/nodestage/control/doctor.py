"""`nodestage doctor`: on the job's own nodes, find all that would go wrong."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor, as_completed

from nodestage.control.allocation import Allocation
from nodestage.control.network import connect_nodes
from nodestage.errors import NodeLost, NodestageError
from nodestage.protocol.attempt import StopKind
from nodestage.protocol.codec import Json
from nodestage.system.parallel import in_parallel
from nodestage.system.units import format_size

_ALL_REDUCE_NEEDS = ("agent", "python", "scratch", "gpus", "network")
_ALL_REDUCE_REMEDY = (
    "Check that the driver fits torch's CUDA, and that the nodes are open to each other; or name "
    "another network in `cluster.interface`. NCCL_DEBUG=INFO in `train.env` tells more."
)
# NFS may take a moment to show another host's file.
_SHOWN_S = 5.0


def examine_nodes(agents: Allocation, quick: bool = False) -> list[Json]:
    """Per node, its `name` and its `checks`. Unless `quick`, the job's ranks do an all-reduce."""
    found = _Findings(agents)
    if found.passed("agent"):
        found.test_network()
    trains = agents.plan.request.job.training is not None
    if trains and len(agents.nodes) > 1 and found.passed("agent", "output"):
        found.test_sharing()
    if trains and not quick and found.passed(*_ALL_REDUCE_NEEDS):
        found.test_all_reduce()
    return [{"name": name, "checks": checks} for name, checks in found.checks.items()]


class _Findings:
    def __init__(self, agents: Allocation) -> None:
        self._agents = agents
        self._first = agents.nodes[0]
        self.checks = dict(zip(agents.nodes, in_parallel(self._examine, agents.nodes), strict=True))

    def _examine(self, node: str) -> list[Json]:
        try:
            checks: list[Json] = self._agents.call(node, "examine")
        except NodeLost as error:
            return [{"check": "agent", "ok": False, "detail": str(error).removeprefix(f"{node}: ")}]
        return [{key: check[key] for key in ("check", "ok", "detail")} for check in checks]

    def _add(self, node: str, check: str, ok: bool, detail: str) -> None:
        self.checks[node].append({"check": check, "ok": ok, "detail": detail})

    def passed(self, *names: str) -> bool:
        return all(c["ok"] for each in self.checks.values() for c in each if c["check"] in names)

    def test_network(self) -> None:
        try:
            peers = connect_nodes(self._agents)
        except NodestageError as error:
            self._add(self._first, "network", False, str(error))
            return
        for node, peer in zip(self.checks, peers, strict=True) if len(peers) > 1 else ():
            self._add(node, "network", True, f"{peer.address} on {peer.interface}")

    def test_sharing(self) -> None:
        """A path may name each node's own disk, and then no checkpoint would be whole."""
        agents, others = self._agents, self._agents.nodes[1:]

        def sees(node: str) -> bool:
            deadline = time.monotonic() + _SHOWN_S
            while not agents.call(node, "meet_in_output", action="look"):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.5)
            return True

        agents.call(self._first, "meet_in_output", action="mark")
        try:
            seen = in_parallel(sees, others)
        finally:
            agents.call(self._first, "meet_in_output", action="clear")
        for node in (node for node, saw in zip(others, seen, strict=True) if not saw):
            (check,) = (each for each in self.checks[node] if each["check"] == "output")
            check["ok"] = False
            check["detail"] = (
                f"it does not show what {self._first} writes there, so checkpoints would be split. "
                "Put `output` on a shared file system, or in a bucket."
            )

    def test_all_reduce(self) -> None:
        agents, job = self._agents, self._agents.plan.request.job
        node = self._first
        try:
            port = agents.call(node, "free_port")
            with ThreadPoolExecutor(len(agents.nodes)) as pool:
                calls = {
                    pool.submit(agents.call, n, "all_reduce", port=port): n for n in agents.nodes
                }
                try:
                    for call in as_completed(calls):
                        node = calls[call]
                        if figures := call.result():
                            break
                finally:
                    agents.stop(StopKind.ABORT)
        except NodestageError as error:
            said = str(error).removeprefix(f"{node}: ")
            self._add(node, "all-reduce", False, f"{said}\n{_ALL_REDUCE_REMEDY}")
            return
        detail = f"{sum(n.ranks for n in job.nodes)} rank(s) agree, over {figures['backend']}"
        if figures["bytes"]:
            detail += f"; {format_size(figures['bytes'])} in {1000 * figures['seconds']:.0f} ms"
        for node in agents.nodes:
            self._add(node, "all-reduce", True, detail)
