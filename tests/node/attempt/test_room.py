"""Room for checkpoints, on a real disk of 64 MiB. Needs root."""

import json
import subprocess

import pytest

from nodestage import NodestageError
from nodestage.node.attempt.room import Room
from nodestage.node.cache.cache import Cache
from nodestage.node.cache.scratch import Scratch
from nodestage.node.ranks.workspace import Workspace
from support import read_tree, wait_for, write_tree

pytestmark = pytest.mark.services
MIB = 1 << 20


@pytest.fixture
def project(project):
    project.scratch.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", project.scratch], check=True)
    yield project
    subprocess.run(["umount", "--lazy", project.scratch], check=True)


def stage_idle(project, name, mib):
    project.dataset(write_tree(project.folder / name, {"f": bytes(mib * MIB)})).stage()
    project.job["datasets"] = {}
    return project.set()


@pytest.mark.usefixtures("api")
def test_idle_data_goes_before_the_first_save_and_as_the_saves_pile_up(project):
    for name, mib in (("oldest", 30), ("older", 20), ("newest", 1)):
        stage_idle(project, name, mib)
    project.script(
        """
        def cached():
            return len(list(checkpoints.parents[2].glob("datasets/*")))
        assert cached() == 2
        (checkpoints / "step-1").write_bytes(bytes(14 << 20))
        committed(1)
        until(lambda: cached() < 2)
        (checkpoints / "step-2").write_bytes(bytes(14 << 20))
        """
    )
    assert project.train()["checkpoint"].endswith("step-2")
    sources = [
        json.loads((e / "entry.json").read_text())["source"] for e in project.cache_entries()
    ]
    assert set(sources) <= {str(project.folder / "newest")}


PRINTS = """
    for number in range(2000):
        print(f"{number:04d}" * 12_500)
    (checkpoints / "last").write_bytes(bytes(20 << 20))
"""


@pytest.mark.usefixtures("api")
def test_100_mb_of_printed_lines_leave_room_for_the_save_and_are_all_kept(project):
    assert project.script(PRINTS).train()["checkpoint"].endswith("last")
    lines = (f"{number:04d}" * 12_500 + "\n" for number in range(2000))
    logs = read_tree(project.output / "logs")
    assert [name for name in logs if "rank" in name] == ["0001/rank-0.log"]
    is_whole = logs["0001/rank-0.log"] == "".join(lines).encode()
    assert is_whole


@pytest.mark.usefixtures("api")
def test_a_disk_that_is_full_all_the_same_is_named_with_its_figures(project):
    project.dataset(write_tree(project.folder / "source", {"f": bytes(30 * MIB)})).script(
        """
        try:
            (checkpoints / "big").write_bytes(bytes(40 << 20))
        except OSError:
            sys.exit("unexpected pos 64 vs 0")
        """
    )
    said = (
        r"unexpected pos.*\nScratch ran out of room.*free of 64.0 MiB: datasets that are in use "
        r"or pinned 30.0 MiB, \{checkpoints\} 3\d.*`cluster.scratch` at a larger disk"
    )
    with pytest.raises(NodestageError, match=said):
        project.train()


@pytest.mark.usefixtures("api")
def test_another_run_does_not_stage_into_the_room_that_the_next_save_needs(project):
    project.script(
        """
        (checkpoints / "step-1").write_bytes(bytes(12 << 20))
        until((notes / "go").exists)
        """
    )
    run = project.start("run", "job.yaml")
    wait_for(lambda: project.commits(), 200, "the commit")
    with pytest.raises(NodestageError, match=r"keep 24.0 MiB more for their checkpoints"):
        stage_idle(project, "other", 35)
    (project.notes / "go").touch()
    assert project.finish(run)[0] == 0
    assert project.stage().bytes == 35 * MIB


def test_further_room_is_asked_for_only_while_a_save_would_not_fit(project):
    cache = Cache(Scratch(str(project.scratch)), None)
    workspace, asked = Workspace(cache.scratch.runs / "run", "job", 1), []
    write_tree(workspace.checkpoints, {"old": bytes(40 * MIB)})

    def remove(lacking_bytes):
        asked.append(round(lacking_bytes / MIB))
        (workspace.checkpoints / "old").unlink()

    for largest_mib in (10, 15):
        Room(cache, workspace, None, lambda n=largest_mib: n * MIB, [remove, asked.append]).make()
    assert asked == [6]
