import pytest

from nodestage import NodestageError
from nodestage.trainer.index import ClassFolders
from support import write_tree


def index(root, *paths):
    return ClassFolders(write_tree(root, dict.fromkeys(paths, b"x"))).splits()


def test_litter_and_a_wrapper_folder_are_looked_past(tmp_path):
    litter = [".DS_Store", "cat/._1.jpg", "cat/Thumbs.db", ".ipynb_checkpoints/1.jpg"]
    splits = index(
        tmp_path,
        *("set/train/dog/images/1.JPEG", "set/train/cat/1.jfif", "set/valid/dog/2.png"),
        *(f"set/train/{path}" for path in litter),
        "__MACOSX/set/train/cat/._1.jpg",
    )
    assert splits.classes == ["cat", "dog"]
    assert (splits.train.files, list(splits.train.label)) == (
        ["cat/1.jfif", "dog/images/1.JPEG"],
        [0, 1],
    )
    assert (list(splits.val.label), splits.val.read(0)) == ([1], b"x")


@pytest.mark.parametrize(
    ("paths", "chosen"),
    [
        (["val/a/1.png", "test/a/1.png"], "val"),
        (["Validation/a/1.png"], "Validation"),
        (["test/a/1.png"], "test"),
        (["test/images/1.png"], None),
        (["test/1.png"], None),
    ],
)
def test_the_validation_split(tmp_path, paths, chosen):
    val = index(tmp_path, "train/a/1.png", *paths).val
    assert (val and val.root.name) == chosen


@pytest.mark.parametrize(
    ("paths", "said"),
    [
        (["a/1.png", "b/1.png"], "no train/ folder; it holds a, b"),
        (["train/a/notes.txt"], "no images in class folders"),
        (["train/a/1.png", "val/b/1.png"], "val/ has b, unlike train/"),
        (["train/a/1.png", "val/1.png"], "val/ has no class folders"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, paths, said):
    with pytest.raises(NodestageError, match=said):
        index(tmp_path, *paths)
