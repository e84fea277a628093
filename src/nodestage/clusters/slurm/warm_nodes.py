"""Remembering which nodes have a dataset cached. Asking them would take a Slurm job for each.

Each dataset has a file, `warm/DIGEST.json`, in the user's shared folder. It is only a hint: a node
that has lost the data since stages it again.
"""

from __future__ import annotations

import collections
import contextlib
import json
from collections.abc import Sequence

from nodestage.clusters.transport import remote_helper
from nodestage.clusters.transport.host_state import HostState
from nodestage.protocol.codec import digest
from nodestage.protocol.job import ResolvedJob
from nodestage.spec.hostlists import MOST_NODES

_FORMAT = 1


class WarmNodes:
    def __init__(self, state: HostState) -> None:
        self._state = state

    def remember(self, job: ResolvedJob, hosts: Sequence[str]) -> None:
        for path in self._paths(job):
            newest_first = list(dict.fromkeys([*hosts, *self._read(path)]))[:MOST_NODES]
            record = json.dumps({"version": _FORMAT, "hosts": newest_first})
            self._state.channel.call(remote_helper.is_first, path.rpartition("/")[0])
            self._state.channel.call(remote_helper.put, path, record.encode())

    def recall(self, job: ResolvedJob) -> list[str]:
        """List the hosts: first those with the most of the job's datasets, then the latest."""
        held = collections.Counter(host for path in self._paths(job) for host in self._read(path))
        return [host for host, _ in held.most_common()]

    def _paths(self, job: ResolvedJob) -> list[str]:
        scratch = job.nodes[0].scratch
        keys = ([scratch, d.source, d.include, d.exclude] for d in job.datasets.values() if d.keep)
        return [f"{self._state.root}/warm/{digest(key)}.json" for key in keys]

    def _read(self, path: str) -> list[str]:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            record = json.loads(self._state.channel.call(remote_helper.get, path) or "")
            if record["version"] == _FORMAT:
                return list(map(str, record["hosts"]))
        return []
