"""A job keeps the version of its dataset while the source moves on."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodestage import NodestageError
from nodestage.node.staging.job_version import changed_files
from nodestage.stores import FileInfo
from nodestage.system.files import remove_tree
from support import write_tree

FILES = {f"{number}.bin": str(number) for number in range(4)}
# The first attempt adds a file to the source after its checkpoint, and crashes.
CRASHES = """
    data = Path(env["NODESTAGE_DATA_DATA"])
    (notes / node).write_text(json.dumps({p.name: p.read_text() for p in data.iterdir()}))
    if env["NODESTAGE_ATTEMPT"] == "1":
        rank or (checkpoints / "one").write_text("1")
        committed(1)
        (output.parent / "source/0-new.bin").write_text("new")
    if not (notes / "finish").exists() and "finish" + env["NODESTAGE_ATTEMPT"] not in sys.argv:
        until(lambda: (notes / "a").exists() and (notes / "b").exists())
        os.kill(os.getppid(), 9) if sys.argv[1:] else sys.exit(1)  # a lost node is staged again
"""


@pytest.fixture
def project(project, api):
    write_tree(project.folder / "source", FILES)
    return project.set(cluster={"nodes": "a:1,b:1"}).dataset("source").script(CRASHES)


def seen(project):
    """What the nodes' scripts have found since this was last asked."""
    found = [json.loads((project.notes / node).read_text()) for node in "ab"]
    for node in "ab":
        (project.notes / node).unlink()
    return found


def crash(project):
    with pytest.raises(NodestageError, match="exited with code 1"):
        project.train()
    return seen(project)


def test_a_restart_keeps_the_copy_and_the_finished_job_is_then_refused(project):
    run = project.script(CRASHES, "finish2", restarts=1).start("run", "job.yaml")
    code, result = project.finish(run)
    assert (code, seen(project)) == (0, [FILES, FILES])
    assert [node["datasets"]["data"]["origin_bytes"] for node in result["nodes"]] == [0, 0]
    assert "The job keeps the version" in " ".join(run.log.read_text().split())
    with pytest.raises(NodestageError, match="another dataset"):
        project.train()
    assert len(project.cache_entries()) == 2  # the new version has taken its place on each node


def test_a_replacement_for_the_first_node_gets_it_from_a_peer(project):
    crash(project)
    write_tree(project.folder / "source", {"1.bin": "changed"})
    assert [copy.files for copy in project.stage_together()] == [5, 5]
    remove_tree(project.scratch / "a")
    (project.notes / "finish").touch()
    copy = project.train()["nodes"][0]["datasets"]["data"]
    assert (seen(project), copy["origin_bytes"], copy["peer_bytes"]) == ([FILES, FILES], 0, 4)


def test_an_immutable_dataset_is_not_swapped_for_a_newer_copy_that_another_job_staged(project):
    crash(project.dataset("source", immutable=True))
    assert [copy.files for copy in project.dataset("source").stage_together()] == [5, 5]
    (project.notes / "finish").touch()
    project.dataset("source", immutable=True).train()
    assert seen(project) == [FILES, FILES]


def test_new_nodes_get_it_from_the_source_until_a_file_of_it_is_gone(project):
    crash(project)
    remove_tree(project.scratch)
    assert crash(project) == [FILES, FILES]
    remove_tree(project.scratch)
    (project.folder / "source/2.bin").unlink()
    said = r"cannot be had: .*source/2.bin is gone.*--accept-changes.*--fresh"
    with pytest.raises(NodestageError, match=said):
        project.train()
    assert project.cache_entries() == []
    (project.notes / "finish").touch()
    project.train(fresh=True)
    assert sorted(seen(project)[0]) == ["0-new.bin", "0.bin", "1.bin", "3.bin"]


def test_a_lost_share_is_read_again_though_a_file_of_another_share_has_changed(project):
    shares = crash(project.dataset("source", placement="partition"))
    write_tree(project.folder / "source", {min(shares[0]): "changed"})
    remove_tree(project.scratch / "b")
    (project.notes / "finish").touch()
    project.train()
    assert seen(project) == shares


listings = st.dictionaries(
    st.text("a/-é", min_size=1, max_size=3),
    st.tuples(st.integers(0, 1), st.sampled_from(["", "v"])),
)


@given(listings, listings)
def test_every_file_that_may_have_changed_is_found(before, now):
    before, now = ({p: FileInfo(p, *each[p]) for p in sorted(each)} for each in (before, now))
    expected = [(f, now.get(p)) for p, f in before.items() if now.get(p) != f or not f.version]
    assert list(changed_files(before.values(), now.values())) == expected
