import json
import shutil
from pathlib import Path

import pytest

from nodestage import NodestageError
from nodestage.protocol.steps import EvictCache, Sweep
from support import read_tree, write_tree

pytestmark = pytest.mark.usefixtures("api")

SAVE_ONE = "(checkpoints / 'one').write_text(env['NODESTAGE_ATTEMPT'])"


@pytest.fixture
def project(project):
    return project.dataset(write_tree(project.folder / "source", {"f": "1"}))


def test_shares_are_merged_and_a_half_written_checkpoint_is_passed_over(project):
    project.set(cluster={"nodes": "a:1,b:1"}).script(
        """
        def save(step, crash=False):
            (folder := checkpoints / f"step-{step}").mkdir(exist_ok=True)
            (folder / "same").write_text(str(step))
            with open(folder / f"shard-{node}", "w") as file:
                file.write(f"{node} at {step}"), file.flush()
                if crash:
                    time.sleep(1.5)
                    os._exit(1)
        if resume:
            found = {path.name: path.read_text() for path in Path(resume).iterdir()}
            (notes / node).write_text(json.dumps([Path(resume).name, found]))
            save(300)
        else:
            save(200)
            committed(1)
            save(300, crash=node == "b")
            time.sleep(600)
        """,
        restarts=1,
    )
    result = project.train()
    restored = ["step-200", {"same": "200", "shard-a": "a at 200", "shard-b": "b at 200"}]
    assert [json.loads((project.notes / node).read_text()) for node in "ab"] == [restored] * 2
    assert [(c["id"], c["name"]) for c in project.commits()] == [
        ("0001-000001", "step-200"),
        ("0002-000001", "step-300"),
    ]
    newest = {"same": b"300", "shard-a": b"a at 300", "shard-b": b"b at 300"}
    assert read_tree(result["checkpoint"]) == newest
    assert project.leftovers() == []


def test_a_name_written_again_beats_the_restored_copies_on_other_nodes(project):
    project.set(cluster={"nodes": "a:1,b:1"}).script(
        """
        (checkpoints / "last").mkdir(exist_ok=True)
        (checkpoints / "last" / node).write_text("second" if resume else "first")
        if not resume:
            committed(1)
            sys.exit(1)
        """,
        restarts=1,
    )
    assert read_tree(project.train()["checkpoint"]) == {"a": b"second", "b": b"second"}
    assert len(project.commits()) == 2


def test_pruning_keeps_the_newest_of_each_series(project):
    project.script(
        """
        (checkpoints / "best.pt").write_text("best")
        for step in range(3):
            time.sleep(0.02)
            (checkpoints / f"epoch-{step}.pt").write_text(str(step))
            until(lambda: list(output.glob(f"checkpoints/*/epoch-{step}.pt")))
        """,
        keep_checkpoints=1,
    )
    assert Path(project.train()["checkpoint"]).read_text() == "2"
    assert [commit["name"] for commit in project.commits()] == ["best.pt", "epoch-2.pt"]
    assert len(read_tree(project.output / "checkpoints")) == 4


def test_when_the_upload_fails_the_error_surfaces_and_the_local_copy_stays(project):
    project.script(
        """
        (checkpoints / "c-1").write_text("one")
        committed(1)
        (output / "checkpoints/0001-000002").write_text("in the way")
        (checkpoints / "c-2").write_text("two")
        """,
        keep_checkpoints=1,
    )
    with pytest.raises(NodestageError, match=r"could not be saved.*are kept in") as caught:
        project.train()
    assert [commit["name"] for commit in project.commits()] == ["c-1"]
    (kept,) = project.step(Sweep()).undelivered
    assert kept in str(caught.value)
    assert read_tree(kept) == {"c-2": b"two"}


def test_a_finished_job_is_not_trained_or_copied_again(project):
    first = project.script(SAVE_ONE).train()
    again = project.train()
    assert again["checkpoint"] == first["checkpoint"]
    assert again["nodes"][0]["datasets"]["data"]["origin_bytes"] == 0
    project.step(EvictCache(None))
    assert project.train()["status"] == "completed"
    assert (len(project.commits()), project.cache_entries()) == (1, [])


def test_a_changed_job_is_refused_and_fresh_keeps_the_old_results_aside(project):
    project.script(SAVE_ONE).train()
    shutil.copytree(project.folder / "source", project.folder / "moved")
    assert Path(project.dataset("moved").train()["checkpoint"]).read_text() == "1"
    write_tree(project.folder / "moved", {"f": "2"})
    with pytest.raises(NodestageError, match=r"another dataset.*--fresh"):
        project.train()
    with pytest.raises(NodestageError, match="another command"):
        project.script(SAVE_ONE, "--new").train()
    assert Path(project.train(fresh=True)["checkpoint"]).read_text() == "2"
    assert [commit["id"] for commit in project.commits()] == ["0002-000001"]
    assert read_tree(project.output)["earlier/before-0002/checkpoints/0001-000001/one"] == b"1"


def test_a_finished_job_goes_back_and_on_under_a_changed_command_and_dataset(project):
    body = """
        data = (Path(env["NODESTAGE_DATA_DATA"]) / "f").read_text()
        if env["NODESTAGE_ATTEMPT"] == "2":
            (output.parent / "source/f").write_text("moved on again")
            sys.exit("crashes before it saves")
        before = Path(resume).read_text() if resume else ""
        for count, step in enumerate(sys.argv[1:], 1):
            (checkpoints / f"step-{step}").write_text(f"{before}{step}:{data} ")
            committed(count)
        """
    source = write_tree(project.folder / "source", {"f": "old"})
    project.dataset(source).script(body, "1", "2").train()
    write_tree(source, {"f": "newer"})
    run = project.script(body, "3", restarts=1).start(
        "run", "job.yaml", "--resume-from", "step-1", "--accept-changes"
    )
    code, result = project.finish(run)
    assert (code, Path(result["checkpoint"]).read_text()) == (0, "1:old 3:newer ")
    assert "and another dataset (data)" in run.log.read_text()
    assert [commit["name"] for commit in project.commits()] == ["step-1", "step-2", "step-3"]
