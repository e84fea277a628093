"""`nodestage data`, with real agents."""

import subprocess

import pytest

from support import write_tree
from support.layouts import marked
from support.project import NODESTAGE

FILES = {f"train/{name}/{n}.jpg": marked(name) for name in ("cat", "dog") for n in range(4)}
FILES |= {"val/dog/9.jpg": marked("v"), "README.md": "x"}


def job(project, files, placement="replicate", **train):
    project.dataset(write_tree(project.folder / "source", files), placement=placement)
    return project.set(train={"model": "resnet18", **train}, output="out")


def test_it_prints_the_splits_the_classes_and_what_is_left_out(project):
    job(project, FILES)
    said = subprocess.check_output([*NODESTAGE, "data", project.file], text=True)
    assert [" ".join(line.split()) for line in said.splitlines() if line] == [
        "SPLIT SAMPLES WHERE READ AS",
        "train 8 train/ class folders",
        "val 1 val/ class folders",
        "CLASS (2) TRAIN VAL",
        "cat 4 0",
        "dog 4 1",
        "LEFT OUT WHY SUCH AS",
        "1 documentation, checksums or a sample submission README.md",
    ]
    assert not project.output.exists() and project.leftovers() == []


@pytest.mark.parametrize("placement", ["replicate", "partition"])
def test_it_counts_over_the_nodes_and_fails_where_a_run_would(project, placement):
    files = {f"{n}.jpg": marked("a") for n in range(8)}
    files["train.txt"] = "".join(f"{n}.jpg {'ab'[n % 2]}\n" for n in range(9))
    files["val.txt"] = "0.jpg a\n"
    job(project, files, placement, val_path="none").set(cluster={"nodes": "a:1,b:1"})
    code, result = project.cli("data", "job.yaml")
    assert (code, result["classes"], result["train"]["per_class"]) == (1, ["a", "b"], [4, 4])
    assert result["unusable"]["count"] == 1 and "is not in the dataset" in result["error"]


def test_it_gives_a_reader_s_refusal(project):
    code, result = job(project, {"train.rec": b"x"}).cli("data", "job.yaml")
    assert code == 1 and "train.rec is MXNet's RecordIO" in result["error"]


def test_it_is_not_for_a_script(project):
    code, result = project.dataset("source").script("").cli("data", "job.yaml")
    assert code == 2 and "built-in trainer" in result["error"]
