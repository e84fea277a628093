"""Plays many nodes' reports to a coordinator: `replayed_nodes.py PORT COUNT`.

It reads the token from stdin. It prints a line once they train, one when they save, and one a
minute after the first.
"""

import sys
import time
from dataclasses import replace

from nodestage.node.net import rpc
from nodestage.protocol.checkpoints import (
    CommitFile,
    FileChange,
    FolderState,
    Scan,
    Snapshot,
    SnapshotStatus,
)
from nodestage.protocol.codec import decode, encode
from nodestage.protocol.coordination import NodePhase, NodeState, Order
from nodestage.protocol.pace import exchange_pause_s

RANKS, SHARD_BYTES = 8, 1 << 30


class ReplayedNode:
    def __init__(self, index, port, token):
        self._client = rpc.Client("127.0.0.1", port, token, 30)
        self._state = NodeState(f"n{index}", NodePhase.READY, attempt=1)
        self._paths = [f"step-1/rank-{index * RANKS + n}" for n in range(RANKS)]
        self._scans, self._count, self._look = [], 0, 0

    def save(self):
        self._scan([FileChange(path, (SHARD_BYTES, 1, 1), anew=True) for path in self._paths])

    def _scan(self, changes):
        self._count += 1
        self._scans.append(Scan(self._count, changes, look=self._look))

    def exchange(self):
        folder = replace(self._state.folder, scans=self._scans)
        state = replace(self._state, folder=folder, progress_marker=str(time.time()))
        answer = self._client._exchange([state.name, encode(state)])
        # One process could not decode 512 copies of the commit record in time.
        noted = {each["key"] for each in answer["folder"]["checkpoints"] if each.pop("note")}
        order = decode(Order, answer)
        self._scans = [scan for scan in self._scans if scan.number > order.folder.heard_scan]
        if order.folder.look != self._look:
            self._look = order.folder.look
            self._scan([])
        snapshots = {}
        for each in order.folder.checkpoints:
            if each.plan:
                files = [CommitFile(path, SHARD_BYTES, 0) for path in self._paths]
                snapshots[each.key] = Snapshot(SnapshotStatus.TAKEN, files)
            elif each.key in noted:
                snapshots[each.key] = Snapshot(SnapshotStatus.NOTED)
            else:
                uploaded = Snapshot(SnapshotStatus.UPLOADED)
                snapshots[each.key] = uploaded if each.upload else folder.snapshots[each.key]
        phase = NodePhase.RUNNING if order.master_port else NodePhase.READY
        self._state = replace(state, phase=phase, folder=FolderState(snapshots=snapshots))


def play(nodes, seconds):
    pause_s, until = exchange_pause_s(len(nodes), hurried=False), time.monotonic() + seconds
    while (began := time.monotonic()) < until:
        for number, node in enumerate(nodes):
            time.sleep(max(began + pause_s * number / len(nodes) - time.monotonic(), 0))
            node.exchange()
    print(flush=True)


if __name__ == "__main__":
    token = input()
    nodes = [ReplayedNode(index, int(sys.argv[1]), token) for index in range(int(sys.argv[2]))]
    play(nodes, 4)
    play(nodes, 20)
    for node in nodes:
        node.save()
    play(nodes, 40)
