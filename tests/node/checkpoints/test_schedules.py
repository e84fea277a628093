"""Seeded schedules of late ranks, pauses, crashes and prunes, against the real decision code.

Each file holds the step that wrote it, so whether a folder is whole can be told from outside.
"""

import random

import pytest

from nodestage.node.checkpoints import assessor, evidence
from nodestage.node.checkpoints.evidence import Finding, RanksState
from nodestage.output import catalog
from nodestage.protocol.checkpoints import Trust
from support.simulated import TICK_S, SimulatedJob

LAYOUTS = {
    "shards": ["step-{step}/shard-{rank}.pt"],
    "two files a rank": ["step-{step}/model-rank{rank}.pt", "step-{step}/optim-rank{rank}.pt"],
    "in place": ["last/model-rank{rank}.pt", "last/optim-rank{rank}.pt"],
    "loose": ["model-rank{rank}.pt", "optim-rank{rank}.pt"],
    "nested": ["run/epoch-{step}-rank{rank}.pt"],
}
PAUSES_S = [0] * 8 + [0.25, 0.5, 1, 2.5, 4, 7]


class Schedule:
    def __init__(self, seed, in_place=False):
        self.in_place, tiers = in_place, {}
        self.random = rng = random.Random(seed)
        self.nodes = rng.choice(["a:1", "a:2", "a:1,b:1", "a:2,b:1", "a:1,b:1,c:1"])
        if in_place:
            tiers = {"upload_every_s": rng.choice([0, 6, 1000]), "extra_copies": rng.randrange(2)}
        self.job = job = SimulatedJob(self.nodes, keep=rng.choice([1, 1, 2, None]), **tiers)
        self.files = LAYOUTS[rng.choice(list(LAYOUTS))]
        self.hosts = [node.name for node in job.gang for _ in range(node.ranks)]
        self.script_keeps = rng.choice([None, 1, 2]) if "step-" in self.files[0] else None
        self.best_durable = self.best_on_nodes = self.step = 0
        job.after_commit = self.check

    def step_of(self, folder):
        """Return the step that a folder holds whole, or None if it is torn or mixed."""
        steps = set(folder.values())
        whole = len(steps) == 1 and len(folder) == len(self.files) * len(self.hosts)
        return int(steps.pop()) if whole else None

    def check(self):
        output = self.job.output
        commits = self.job.commits.known
        steps = {commit.id: self.step_of(output.files_of(commit)) for commit in commits}
        for commit in commits:
            assert steps[commit.id] or commit.trust is not Trust.WHOLE, "a torn one is trusted"
        best = max(filter(None, steps.values()), default=0)
        assert best >= self.best_durable, "the last whole checkpoint is gone"
        self.best_durable = best
        if best:
            assert steps[catalog.resume_point(commits).id] == best, "another is preferred to it"

    def save(self):
        """Play one save. Return False if the ranks were ended in it."""
        job, rng, events = self.job, self.random, []
        for rank, node in enumerate(self.hosts):
            at = 0
            for file in self.files:
                path, at = file.format(step=self.step + 1, rank=rank), at + rng.choice(PAUSES_S)
                if rng.random() < 0.3:
                    events.append((at, node, path, True))
                    at += rng.choice(PAUSES_S) + TICK_S
                events.append((at, node, path, False))
        crash_at = rng.randrange(len(events)) if rng.random() < 0.25 else None
        now = 0
        for count, (at, node, path, is_open) in enumerate(sorted(events)):
            job.run(at - now)
            now = at
            if count == crash_at:
                job.run(rng.choice(PAUSES_S))
                return False
            content = "cut short" if is_open else self.step + 1
            job.write(
                node,
                path,
                content,
                size=rng.randrange(9000) if is_open else 10_000,
                is_open=is_open,
            )
        self.step += 1
        if self.script_keeps:
            job.delete("a", f"step-{self.step - self.script_keeps}")
        return True

    def restart(self):
        job, rng = self.job, self.random
        others = [node for node in job.nodes if node != "a"]
        lost = rng.sample(others, 1) if others and rng.random() < 0.3 else ()
        carried = job.end(RanksState.CRASHED, lost, in_place=self.in_place and not lost)
        whole = (self.step_of(held) or 0 for held in job.whole_on_nodes)
        self.best_on_nodes = 0 if lost else max([self.best_on_nodes, *whole])
        folder = job.start(carried=carried)
        while folder and not self.step_of(folder):
            assert not self.best_durable, "it resumes from a torn checkpoint"
            assert job.restore.commit.trust is Trust.PROVISIONAL
            folder = job.raise_at_once(f"failure {job.attempt}")
        self.step = self.step_of(folder) or 0
        assert self.step == max(self.best_durable, self.best_on_nodes)

    def play(self):
        job, rng = self.job, self.random
        for _ in range(5):
            if rng.random() < 0.1:
                job.output_down_until = job.now + rng.choice([3, 10])
            if self.save():
                if rng.random() < 0.1:  # it has saved, and its agent is slow to say so
                    rng.choice(list(job.nodes.values())).frozen_until = job.now + 0.5
                job.run(rng.choice([1, 1.5, 4]))
            else:
                self.restart()
        while not self.save():
            self.restart()
        job.finish()
        assert self.best_durable == self.step, "the last save is not durable"


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 2000), marks=pytest.mark.slow)], ids=str
)
def test_the_last_whole_checkpoint_is_never_gone_and_no_torn_one_is_preferred(seeds):
    for seed in seeds:
        try:
            Schedule(seed).play()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error


def test_the_same_holds_through_restarts_in_place_and_rare_uploads():
    for seed in range(200):
        try:
            Schedule(seed, in_place=True).play()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error


def test_the_schedules_catch_a_judge_that_trusts_silence(monkeypatch):
    def trusting(found):
        if found.settled and not found.is_open and found.ranks is RanksState.RUNNING:
            return Finding(Trust.WHOLE)
        return evidence.judge_save(found)

    monkeypatch.setattr(assessor, "judge_save", trusting)
    with pytest.raises(AssertionError, match="a torn one is trusted"):
        for seed in range(50):
            Schedule(seed).play()
