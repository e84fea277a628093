"""A handful of trials, and proof that a trial's checks can fail. bin/chaos runs any number."""

import subprocess

import pytest

from chaos import checks, ranks
from chaos.campaign import Campaign
from chaos.scenarios import FAULTS, draw
from chaos.sites import MARK, SITES
from chaos.trial import Trial
from support import write_tree

# The seeds are ones whose faults are short.
HANDFUL = {"kill rank": 2, "kill node": 1, "kill flow": 3, "cut output": 8, "fill scratch": 9}
STREAMED = {"kill rank": "window"}


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    with Campaign("local", tmp_path_factory.mktemp("chaos")) as campaign:
        yield campaign


@pytest.mark.services
def test_a_handful_of_trials(campaign):
    scenarios = [
        draw("local", s, fault, stream=STREAMED.get(fault)) for fault, s in HANDFUL.items()
    ]
    records = campaign.run(scenarios, 5)
    assert [record for record in records if record["problems"]] == []
    assert sum(record["outcome"] != "missed" for record in records) >= len(HANDFUL) - 1
    assert list(campaign.leaks()) == []


@pytest.mark.services
def test_the_checks_find_what_is_planted(campaign):
    with Trial(campaign, draw("local", 1, "kill rank")) as trial:
        trial.prepare()
        trial.files["d 0/é0"] = b"not what the source holds"
        trial.problems = []
        trial.succeed("run")
        write_tree(trial.site.seen(trial, "a"), {"nodestage-0/runs/dead/log": trial.secret})
        with subprocess.Popen(["sleep", "60"], env={MARK: trial.id}) as stray:
            found = [*checks.leftovers(trial, True), *checks.secrets(trial)]
            stray.kill()
        found += [*trial.problems, *checks.data(trial, True), *checks.weights(trial)]
        commits = trial.commits()
        trial.commits = lambda: [{**each, "files": each["files"][1:]} for each in commits]
        found = "\n".join([*found, *checks.checkpoints(trial)])
    assert "passes for whole without some rank's shard" in found
    for sign in ("left: sleep", "runs/dead is left", "secret is in", "other data", "final weights"):
        assert sign in found
    assert "did not complete" not in found


def test_the_weights_depend_on_every_file_and_on_the_ranks():
    files = {str(number): b"x" for number in range(30)}
    changed = [ranks.unbroken_weights(files | {path: b"y"}, 2) for path in files]
    assert len({*changed, ranks.unbroken_weights(files, 2), ranks.unbroken_weights(files, 3)}) == 32


def test_seeds_are_repeatable_and_reach_every_fault():
    drawn = [draw(kind, seed) for kind in SITES for seed in range(1, 101)]
    assert drawn == [draw(each.kind, each.seed) for each in drawn]
    assert {each.fault for each in drawn} == set(FAULTS)
