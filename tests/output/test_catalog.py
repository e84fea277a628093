"""Choosing among commits, also those that the first release made."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage import NodestageError
from nodestage.output import catalog
from nodestage.output.layout import series_of
from nodestage.output.records import Rewind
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
    assert catalog.plan_restore(commits[4:]) is None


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


@given(st.lists(st.tuples(NAMES, st.sampled_from(Trust)) | st.integers(0, 20), max_size=30))
def test_after_any_rewinds_a_job_has_just_the_commits_that_led_to_where_it_is(events):
    stored, rewinds, line, line_to = [], [], [], {}
    for number, event in enumerate(events):
        if isinstance(event, tuple):
            id_ = f"{len(rewinds) + 1:04d}-{number:06d}"
            stored.append(replace(commit_of(number, event[0]), id=id_, trust=event[1]))
            line = line_to[id_] = [*line, id_]
        elif stored:
            chosen = stored[event % len(stored)]
            attempt, line = len(rewinds) + 2, line_to[chosen.id]
            rewinds.append(Rewind("", attempt, chosen.id, chosen.age_order, chosen.priority))
            assert catalog.resume_point(catalog.after_rewinds(stored, rewinds)).id == chosen.id
        assert [commit.id for commit in catalog.after_rewinds(stored, rewinds)] == line


def test_a_checkpoint_is_found_by_its_id_or_by_a_name_that_only_it_has():
    commits = [commit_of(n, name) for n, name in enumerate(["last.pt", "step-1/a", "last.pt"])]
    commits.append(replace(commit_of(3, "run/e=1.ckpt"), names=["run/e=1.ckpt"]))
    found = [catalog.find(commits, name) for name in ("0001-000000", "step-1/", "e=1.ckpt")]
    assert found == [commits[0], commits[1], commits[3]]
    with pytest.raises(NodestageError, match=r"2 checkpoints named.*0001-000002.*0001-000000"):
        catalog.find(commits, "last.pt")
    with pytest.raises(NodestageError, match=r"no checkpoint 'step-2'.*step-1 \(0001-000001\)"):
        catalog.find(commits, "step-2")
