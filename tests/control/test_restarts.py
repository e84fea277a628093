"""Which failures are followed by another attempt, and what that resumes from."""

from types import SimpleNamespace as Fake

import pytest

from nodestage.errors import AttemptFailed, NodestageError
from nodestage.node.checkpoints.committer import Committer
from nodestage.node.checkpoints.queue import PendingCheckpoint
from nodestage.output.folder import Commit, Output
from nodestage.protocol.job import Location
from nodestage.tasks.restarts import Restarts
from support import read_tree, wait_for


def attempts_made(errors, checkpoints=None):
    plan = Fake(job=Fake(train=Fake(restarts=5)), cluster=Fake(layout=Fake(renewable=True)))
    restarts = Restarts(plan)
    for number in range(1, 10):
        restarts.checkpoint = checkpoints(number) if checkpoints else None
        try:
            restarts.count(AttemptFailed(errors(number)))
        except AttemptFailed:
            return number


def test_a_failure_that_repeats_with_no_checkpoint_stops_early():
    def same(n):
        said = f"KeyError: at 0x{n}f in /runs/{n}abcdef0\nbye {'x' * n}"
        return f"n{n}: rank {n} exited with code 1. Its last output:\n{said}"

    assert attempts_made(same) == 3
    assert attempts_made(same, checkpoints=str) == 6
    assert attempts_made(same, checkpoints=lambda n: str(min(n, 3))) == 5
    assert attempts_made(lambda n: f"a: rank 0 exited with code 1.\nValueError: {'x' * n}") == 6
    assert attempts_made(lambda n: f"n{n}: the node was lost.") == 6
    assert attempts_made(lambda n: f"The job hung: it made no progress for {n} s.") == 3


@pytest.mark.usefixtures("api")
def test_damaged_checkpoints_give_way_to_the_last_sound_one_on_every_node(project):
    project.set(cluster={"nodes": "a:1,b:1"}).script(
        """
        if resume:
            (notes / node).write_text(str([(p.name, p.read_text()) for p in checkpoints.iterdir()]))
            sys.exit(1)
        for step in (1, 2, 3, 4) if node == "a" else ():
            time.sleep(0.02)
            (checkpoints / f"step-{step}").write_text(str(step))
        committed(4)
        (output / "checkpoints/0001-000004.json").write_text("{")
        (output / "checkpoints/0001-000003/step-3").unlink(missing_ok=True)
        (output / "checkpoints/0001-000002/step-2").write_text("x")
        sys.exit(1)
        """,
        restarts=1,
    )
    with pytest.raises(NodestageError, match="exited with code 1"):
        project.train()
    assert set(read_tree(project.notes).values()) == {b"[('step-1', '1')]"}
    (project.output / "checkpoints/0001-000001/step-1").write_text("y")
    with pytest.raises(
        NodestageError, match=r"step-1 is missing or damaged, and there is no sound"
    ):
        project.train()
    assert (project.output / "checkpoints/0001-000002/step-2").exists()


def test_an_attempt_that_comes_back_neither_commits_nor_prunes(tmp_path):
    output = Output(Location(str(tmp_path)))
    first = Commit("0001-000001", "c-1", [], ["a"], 1, {})
    output.create_claim(1, {})
    output.commit(first)
    scribe = Committer(output, 1, [first], {"identity": {}}, 1, Fake(notice=lambda *_, **__: None))
    wait_for(lambda: output.record(1, "alive"))
    output.create_claim(2, {})
    scribe.commit(PendingCheckpoint("0001-000002", "c-2", {}, ["a"], 2, 0, {"a": []}))
    assert "A newer attempt has taken over" in str(wait_for(lambda: scribe.superseded))
    assert output.commits(1) == [first]
