"""What `--resume-from` and `--accept-changes` do to a job, in their own run and in later ones."""

import json
from types import SimpleNamespace as Fake

import pytest

from nodestage import NodestageError
from nodestage.node.checkpoints import claim
from nodestage.node.checkpoints.commits import Commits
from nodestage.output import catalog
from nodestage.output.folder import Output
from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.checkpoints import Trust
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.job import Continuation, Location
from nodestage.system.files import remove_tree
from support.records import store_commit, training

OLD = {"command": ["old"], "dataset": {"data": "1", "labels": "1"}}
NEW = {"command": ["new"], "dataset": {"data": "2", "labels": "1"}}


class Job:
    """A job's attempts as `output` sees them, with no nodes."""

    def __init__(self, folder):
        self.output, self.notices = Output(Location(str(folder))), []

    def start(self, continuation=None, identity=OLD, fresh=None):
        """Claim an attempt, and return the name that it resumes from."""
        history = claim.read_history(self.output, fresh, continuation)
        self.kept_data = claim.dataset_digests(history, training())
        if claim.check_history(self.output, history, claim.JobBasis(identity, None)):
            return "finished"
        journal = Fake(notice=lambda text, warning=False: self.notices.append(text))
        self.identity = identity
        self.claimed = claim.claim_attempt(self.output, history, identity, "here", "run", journal)
        self.commits = Commits(self.output, self.claimed, self.keep)
        self.restore = catalog.plan_restore(self.claimed.commits)
        return self.restore and self.restore.commit.name

    keep = None
    saves = 0

    def save(self, *names):
        for name in names:
            self.saves += 1
            tree, attempt = {name: "x"}, self.claimed.attempt
            commit = store_commit(self.output, self.saves, tree, attempt, identity=self.identity)
            self.commits.commit(commit)
            self.commits.prune()

    def complete(self):
        result = AttemptResult(AttemptStatus.COMPLETED, identity=self.identity)
        self.output.write_result(self.claimed.attempt, result)

    def stored(self):
        return [commit.name for commit in self.output.commits(1, every=True)]


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    job.start()
    return job


def test_a_finished_job_goes_back_once_and_never_returns_to_the_abandoned_by_itself(job):
    job.save("best.pt", *(f"step-{n}" for n in range(1, 20)), "best.pt", "export.pt")
    job.complete()
    back = Continuation("run", "step-2")
    assert [job.start(), job.start(back)] == ["finished", "step-2"]
    assert job.kept_data == OLD["dataset"]
    assert [job.start(back), job.start()] == ["step-2", "step-2"]
    assert [commit.id for commit in job.restore.beside] == ["0001-000001"]
    job.save("step-3")  # which makes that name ambiguous
    assert [job.start(back), job.start()] == ["step-3", "step-3"]
    assert [commit.id for commit in job.restore.beside] == ["0001-000001"]
    job.complete()
    assert job.start(back) == "finished"
    assert job.start(Continuation("another", "step-19")) == "step-19"
    assert job.start(fresh="fresh") is None and job.claimed.rewinds == []


def test_the_abandoned_are_not_pruned_and_outdate_nothing(job):
    job.save("step-1", "step-2", "step-8", "step-9")
    job.keep = 2
    job.start(Continuation("run", "step-2"))
    job.save("step-3")
    assert job.stored() == ["step-2", "step-8", "step-9", "step-3"]
    job.save("step-4")
    assert (job.stored(), job.start()) == (["step-8", "step-9", "step-3", "step-4"], "step-4")


def test_an_older_checkpoint_does_not_outrank_the_chosen_one_or_its_successors(job):
    job.save("step-1", "model.pt")
    assert job.start(Continuation("run", "model.pt")) == "model.pt"
    job.save("model.pt")
    assert job.start() == "model.pt" and job.restore.commit.attempt == 2


def test_accepted_changes_are_said_recorded_and_hold_for_later_runs(job, tmp_path):
    job.save("step-1")
    with pytest.raises(
        NodestageError, match=r"another command.*another dataset \(data\).*--accept"
    ):
        job.start(identity=NEW)
    accept = Continuation("run", accept_changes=True)
    assert (job.start(accept, NEW), job.kept_data) == ("step-1", {})
    record = json.loads((tmp_path / "records/0002.claim.json").read_text())
    changes = ["another command (['old'], now ['new'])", "another dataset (data)"]
    assert (record["version"], record["acceptance"]["changes"]) == (1, changes)
    for continuation in (accept, None):  # a restart, and a later run
        assert (job.start(continuation, NEW), job.kept_data) == ("step-1", NEW["dataset"])
    assert len(job.notices) == 1 and " and ".join(changes) in job.notices[0]
    job.save("step-2")
    for continuation, identity in ((None, OLD), (Continuation("back", "step-1"), NEW)):
        with pytest.raises(NodestageError, match="another command"):
            job.start(continuation, identity)
    assert job.start(Continuation("back", "step-1", accept_changes=True), NEW) == "step-1"


def test_the_job_does_not_fall_back_from_a_chosen_checkpoint(project):
    project.script('(notes / "resume").write_text(Path(resume).name), sys.exit("no good")')
    output = Output(Location(str(project.output)))
    identity = {"model": None, "command": ["python", "run.py"], "dataset": {}}
    for number, trust in enumerate([Trust.WHOLE, Trust.REJECTED, Trust.WHOLE]):
        store_commit(output, number, {f"step-{number}": "x"}, identity=identity, trust=trust)
    before = project.commits()
    result = project.attempt(continuation=Continuation("run", "0001-000001"))
    assert (project.notes / "resume").read_text() == "step-1" and "no good" in result.error.message
    assert result.checkpoint.endswith("step-1") and project.commits() == before
    (project.output / "checkpoints/0001-000001/step-1").write_text("y")
    remove_tree(project.scratch)
    assert "damaged, and --resume-from chose" in project.attempt().error.message
