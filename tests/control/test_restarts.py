"""Which failures are followed by another attempt, and what that resumes from."""

from types import SimpleNamespace as Fake

import pytest

from nodestage.errors import NodestageError
from nodestage.node.checkpoints.claim import Claimed
from nodestage.node.checkpoints.committer import Committer
from nodestage.output.folder import Output
from nodestage.protocol.job import Location
from support import read_tree, wait_for
from support.records import claim_record, commit_of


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
    first = commit_of(1, "c-1")
    output.create_claim(1, claim_record())
    output.commit(first)
    committer = Committer(
        output, Claimed(1, commits=[first]), 1, Fake(notice=lambda *_, **__: None)
    )
    wait_for(lambda: output.heartbeat(1))
    output.create_claim(2, claim_record())
    committer.request("key", commit_of(2, "c-2"))
    assert "A newer attempt has taken over" in str(wait_for(lambda: committer.commits.superseded))
    assert output.commits(1) == [first]
