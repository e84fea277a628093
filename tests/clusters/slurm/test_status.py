"""With no accounting, and a queue that has forgotten the job, the run's own folder decides."""

from types import SimpleNamespace as Fake

from nodestage.clusters import Handle
from nodestage.clusters.slurm.queue import read_squeue
from nodestage.clusters.slurm.status import status_of


def test_a_job_that_slurm_has_forgotten_or_whose_id_is_another_s():
    def node(still_s, code=None):
        return {
            "exit": code,
            "exit_record": None,
            "journal_bytes": 9,
            "still_s": still_s,
            "log": "",
        }

    nodes = {"beats": node(1), "silent": node(99), "killed": node(99, "137")}
    seen = {"nodes": nodes, "launch": {"job": "7"}, "log": "", "age_s": 999}
    handle = Handle("train-x", "train-x-1", tuple(nodes), "digest")
    for rows in ("", "7|another job|CANCELLED|9:00|n1|None"):
        job = read_squeue(rows, "nodestage-train-x-1")
        status = status_of(Fake(start_timeout=60), handle, seen, job, 999)
        assert status.gone == {
            "silent": "its Slurm job has ended.",
            "killed": "its agent was killed",
        }
        assert (status.waiting, status.ending) == ({}, None)
