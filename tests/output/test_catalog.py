"""Choosing among commits, also those that the first release made."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from nodestage.output import catalog
from nodestage.output.layout import series_of
from nodestage.protocol.checkpoints import Trust
from support.records import commit_of

NAMES = st.sampled_from(["best.pt", "last.pt", "step-1", "step-20", "epoch=1-loss=0.5.ckpt"])
HISTORIES = st.lists(st.tuples(NAMES, st.sampled_from(Trust))).map(
    lambda found: [replace(commit_of(n, name), trust=t) for n, (name, t) in enumerate(found)]
)


def test_a_released_job_resumes_from_its_checkpoint_and_gets_its_pointer_and_logs_back():
    written = ["step-1/a", "step-2/a", "latest", "config.json", "summary.csv", "tb/e.tfevents.1"]
    commits = [commit_of(number, path) for number, path in enumerate(written)]
    restore = catalog.plan_restore(commits)
    assert [restore.commit, *restore.beside] == commits[1:]
    assert catalog.last_checkpoint(commits) == commits[1]
    assert catalog.plan_restore(commits[3:]) is None


@given(HISTORIES, st.integers(1, 3))
def test_pruning_leaves_the_newest_whole_ones_of_each_series_and_all_after_them(commits, keep):
    pruned = catalog.surplus(commits, keep)
    for commit in commits:
        later = commits[commits.index(commit) + 1 :]
        newer = [c for c in later if series_of(c.name) == series_of(commit.name)]
        outdated = sum(each.trust is Trust.WHOLE for each in newer) >= keep
        assert (commit in pruned) == (outdated and commit.trust is not Trust.REJECTED)
    assert catalog.surplus(commits, None) == []


@given(HISTORIES)
def test_the_related_commits_give_the_same_answers_as_all(commits):
    related = catalog.related(commits)
    assert catalog.plan_restore(related) == catalog.plan_restore(commits)
    assert catalog.last_checkpoint(related) == catalog.last_checkpoint(commits)
