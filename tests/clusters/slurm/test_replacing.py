"""A job that gives up its warm nodes at a site that forbids updates, while Slurm times out."""

import contextlib
import dataclasses
import json

import pytest

from nodestage.clusters import Handle
from nodestage.clusters.slurm import watch
from nodestage.clusters.slurm.commands import SlurmRefused
from nodestage.clusters.slurm.queue import read_squeue
from nodestage.clusters.slurm.submission import Submission
from nodestage.clusters.transport.answers import LaunchRecord, RunFolder
from nodestage.errors import TransientError
from nodestage.protocol.codec import decode, encode
from nodestage.spec.cluster import Cluster
from support import wait_for


class Site:
    """Plays Slurm's commands and the login host. One call takes effect, but gets no answer."""

    def __init__(self, folder, silent):
        self.channel, self._folder, self._silent = self, folder, silent
        self.jobs = {"7": "PENDING"}
        (folder / "launch.json").write_text(json.dumps(encode(LaunchRecord("7", preferred=["a"]))))

    def _answer(self, call):
        if call == self._silent:
            self._silent = None
            raise TransientError("Socket timed out")

    def call(self, function, *arguments):
        return function(*arguments)

    def folder(self, handle):
        return str(self._folder)

    def inspect(self, handle, nodes):
        launch = decode(LaunchRecord, json.loads((self._folder / "launch.json").read_text()))
        return RunFolder({}, launch, False, log=None, age_s=999)

    def clear_nodelist(self, *_):
        raise SlurmRefused("Access/permission denied")

    def squeue(self, job, *_):
        self._answer(f"squeue {self.jobs[job]}" if self.jobs[job] == "CANCELLED" else "")
        return read_squeue(f"{job}|x|p|1|9:00|{self.jobs[job]}|9:00||Resources", None)

    def scancel(self, job, *_, only_pending):
        self._answer("before scancel")
        self.jobs[job] = "CANCELLED"
        self._answer("after scancel")

    def sbatch(self, *_):
        self.jobs[job := str(7 + len(self.jobs))] = "PENDING"
        self._answer("sbatch")
        return job, None


@pytest.mark.parametrize(
    "silent", ["before scancel", "after scancel", "squeue CANCELLED", "sbatch"]
)
def test_it_is_submitted_once_more_and_never_passes_for_cancelled(tmp_path, monkeypatch, silent):
    monkeypatch.setattr(watch, "_SQUEUE_MOST_S", 0)
    spec, site = Cluster(kind="slurm", nodes=1), Site(tmp_path, silent)
    handle = Handle("train-x", "train-x-1", ("a",), "digest")
    timing = dataclasses.replace(spec.timing, pending_s=0.5 if silent == "sbatch" else 99)
    watching = watch.SlurmWatch(spec, timing, handle, site, Submission(spec, site, site, handle))

    def settled():
        with contextlib.suppress(TransientError):
            status = watching.status(fresh=True)
            assert status.ending is None
            return status.gone.get("a") or "job 8 is pending" in status.waiting["a"]

    outcome = wait_for(settled)
    assert site.jobs == {"7": "CANCELLED", "8": "PENDING"}
    assert "Run it again" in outcome if silent == "sbatch" else outcome is True
