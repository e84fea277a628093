"""Downloading a job's folder from records that are sound, damaged or hostile."""

import os

import pytest

from nodestage import NodestageError
from nodestage.output.fetching import fetch_checkpoint, fetch_folder
from nodestage.output.folder import Output
from nodestage.protocol.attempt import AttemptResult
from nodestage.protocol.checkpoints import CommitFile, Pointer
from nodestage.protocol.endings import AttemptStatus
from nodestage.protocol.job import Location
from support import read_tree, write_tree
from support.records import claim_record, store_commit


@pytest.fixture
def output(tmp_path):
    output = Output(Location(str(tmp_path / "out")))
    output.create_claim(1, claim_record())
    for step in (1, 2):
        store_commit(output, step, {f"step-{step}/w": str(step)})
    return output


def texts(folder):
    return {path: (folder / path).read_text() for path in read_tree(folder)}


def test_the_folder_has_the_newest_what_it_names_the_pointers_and_the_other_files(output, tmp_path):
    pointers = {"latest": Pointer("step-3"), "last": Pointer("/scratch/job/step-3/w", True)}
    tree = {"step-3/w": "3", "config.json": "old"}
    store_commit(output, 3, tree, needs=["step-1"], pointers=pointers)
    others = {"config.json": "new", "run1/train.log": "log", "model.bin": "final"}
    write_tree(tmp_path / "out/files", {**others, "step-2/train.log": "", "step-3/w": "torn"})
    output.write_result(1, AttemptResult(AttemptStatus.COMPLETED))
    fetched = fetch_folder(output, dest := tmp_path / "new/dest")
    assert os.readlink(dest / "last") == "step-3/w"
    (dest / "last").unlink()
    assert texts(dest) == {"step-1/w": "1", "step-3/w": "3", "latest": "step-3", **others}
    assert (fetched.commit.name, fetched.files) == ("step-3", 6)
    assert ["files/step-3/w is left out" in each for each in fetched.warnings] == [True]


def test_one_checkpoint_fills_an_empty_folder_and_no_other(output, tmp_path):
    (dest := tmp_path / "dest").mkdir()
    inode = dest.stat().st_ino
    fetch_checkpoint(output, dest, "step-1")
    for taken, said in ((dest, "not empty"), (dest / "step-1/w", "no folder")):
        with pytest.raises(NodestageError, match=said):
            fetch_checkpoint(output, taken, "step-2")
    assert (texts(dest), os.listdir(dest)) == ({"step-1/w": "1"}, ["step-1"])
    assert dest.stat().st_ino == inode


@pytest.mark.parametrize("damaged", ["0001-000001/step-1/w", "0001-000003/step-3/w"])
def test_damage_is_named_and_nothing_is_left(output, tmp_path, damaged):
    store_commit(output, 3, {"step-3/w": "3"}, needs=["step-1"])
    (tmp_path / "out/checkpoints" / damaged).write_text("x")
    with pytest.raises(NodestageError, match=f"damaged.*{damaged}"):
        fetch_folder(output, tmp_path / "dest")
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize(
    "fields",
    [
        {"files": [CommitFile("../theirs/file", 1, 0)]},
        {"pointers": {"../theirs/link": Pointer("x", True)}},
        {"pointers": {".": Pointer("theirs", True)}},
        {"pointers": {"./././a": Pointer("../theirs", True), "a/file": Pointer("x", True)}},
        {"names": ["../theirs"]},
    ],
)
def test_a_record_that_names_a_path_outside_is_refused(output, tmp_path, fields):
    write_tree(tmp_path / "theirs", {"file": "mine"})
    store_commit(output, 3, {"step-3/w": "3"}, **fields)
    with pytest.raises(NodestageError, match="outside the job's folder"):
        fetch_folder(output, tmp_path / "dest")
    assert sorted(os.listdir(tmp_path)) == ["out", "theirs"]
    assert texts(tmp_path / "theirs") == {"file": "mine"}


def test_a_link_that_leads_outside_is_neither_followed_nor_kept(output, tmp_path):
    theirs = write_tree(tmp_path / "theirs", {"file": "mine"})
    before = [path.stat().st_mtime_ns for path in (theirs, theirs / "file")]
    links = {"a": "../theirs", "a/file": "x", "b": str(theirs), "c": ".", "d": "c/.."}
    pointers = {path: Pointer(text, True) for path, text in links.items()}
    store_commit(output, 3, {"step-3/w": "3"}, names=["step-3", "a", "b/file"], pointers=pointers)
    fetched = fetch_folder(output, tmp_path / "dest")
    assert sorted(os.listdir(tmp_path / "dest")) == ["c", "step-3"] and len(fetched.warnings) == 3
    assert [path.stat().st_mtime_ns for path in (theirs, theirs / "file")] == before
