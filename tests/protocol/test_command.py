"""Groups and placeholders in `train.command`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage.control import dry_run
from nodestage.control.plan import plan_training
from nodestage.protocol.command import fill_in, words_of
from nodestage.protocol.job import ResolvedJob
from nodestage.spec import load_job
from support import read_tree, write_tree

COUNTS = "{node.index}/{cluster.nodes} {node.ranks}/{cluster.ranks}"
words = st.lists(st.sampled_from(["{a}", "{b}", "{", "}", "x", " "])).map("".join)
commands = st.lists(words | st.lists(words, min_size=1))


@given(commands)
def test_a_group_goes_whole_and_only_for_an_empty_placeholder(command):
    kept = [item for item in command if isinstance(item, str) or "{a}" not in "\0".join(item)]
    expected = [word.replace("{b}", "B").replace("{a}", "") for word in words_of(kept)]
    assert fill_in(command, {"a": "", "b": "B"}) == expected


def plan_of(project):
    return plan_training(load_job(str(project.file), training=True))


@pytest.mark.usefixtures("api")
def test_a_group_comes_with_the_resume_and_each_node_gets_its_counts(project):
    project.set(cluster={"nodes": "a:2,b:1"}).script(
        """
        (notes / f"{env['NODESTAGE_ATTEMPT']}-{rank}").write_text(json.dumps(sys.argv[1:]))
        if not resume:
            rank or (checkpoints / "one").write_text("1")
            committed(1)
            until(lambda: len(list(notes.iterdir())) == 3)
            sys.exit(1)
        """,
        *(COUNTS, ["--from", "at={resume}"], "{resume}", ["-n", "{node.index}"], "{node.rank}"),
        restarts=1,
    )
    assert project.train()["status"] == "completed"
    seen = {name: json.loads(text) for name, text in read_tree(project.notes).items()}
    assert seen["1-1"] == ["0/2 2/3", "", "-n", "0", "{node.rank}"]
    resume = seen["2-2"][3]
    assert resume.endswith("/one")
    assert seen["2-2"] == ["1/2 1/3", "--from", f"at={resume}", resume, "-n", "1", "{node.rank}"]


def test_the_plan_shows_counts_groups_and_what_looks_misspelt(project):
    project.set(cluster={"nodes": "a:2,b:1"}).script("", COUNTS, ["-r", "{resume}"], "{node.rank}")
    text = dry_run.as_text(dry_run.describe(plan_of(project)))
    assert "run.py '1/2 1/3' -r '{resume}'" in text
    assert "placeholder in it is empty:\n# -r '{resume}'" in text
    assert "has {node.rank}, which is no placeholder" in text


def test_a_dataset_that_has_a_count_s_name_keeps_its_placeholder(project):
    project.dataset(write_tree(project.folder / "s", {"f": "1"}), "node.index")
    (rank,) = dry_run.describe(plan_of(project.script("", "{node.index}")))["ranks"]
    assert rank["command"][-1] == "{node.index}"  # as `plan` writes a dataset's folder


def test_the_checkpoint_keys_reach_the_nodes_and_tell_jobs_apart(project):
    plain = plan_of(project.script("", ["-r", "{resume}"])).request.job
    project.set(train={"checkpoint_pattern": "./runs//**/step-*/", "checkpoint_marker": "*.done"})
    job = ResolvedJob.from_json(json.loads(json.dumps(plan_of(project).request.job.to_json())))
    training = job.training
    assert (training.checkpoint_pattern, training.checkpoint_marker) == ("runs/**/step-*", "*.done")
    assert job.digest != plain.digest
    assert training.program.identity == plain.training.program.identity
