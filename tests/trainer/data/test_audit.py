"""Every file is accounted for, and one that could change the result stops a new job."""

import io
import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodestage import NodestageError
from support.data import tar_bytes
from support.layouts import Listener, contents, marked, opened, parquet, under

A, B, C, V = map(marked, "abcv")
CLASSES = {"cat/1.jpg": A, "cat/2.jpg": B, "dog/3.jpg": C}
TRAIN = [("a", "cat"), ("b", "cat"), ("c", "dog")]
FOLDERS = under("train", CLASSES)
NUMBERED_VAL = {"val/9.jpg": V, "val.txt": "9.jpg 0"}
DEEP = {"x/cat/1.jpg": A, "x/dog/3.jpg": C, "y/cat/2.jpg": B}


def zipped(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def ignore(*patterns):
    return {"ignore": patterns}


def shard(*images):
    return parquet({"image": [*images], "label": ["cat", "cat", "dog"][-len(images) :]})


# The files, what the refusal says, and the keys that it advises, which must then give TRAIN.
DOUBTS = {
    "a class in AVIF": (
        FOLDERS | {"train/elk/1.avif": b"x"},
        "elk/1.avif are in",
        ignore("*.avif"),
    ),
    "a GIF": (FOLDERS | {"train/cat/7.gif": b"x"}, r'ignore: \["\*.gif"\]', ignore("*.gif")),
    "a HEIC": (CLASSES | {"cat/7.HEIC": b"x"}, "are in HEIC", ignore("*.HEIC")),
    "no suffix": (FOLDERS | {"train/cat/7": V}, "lack an image's suffix", ignore("train/cat/7")),
    "a class in a tar": (
        FOLDERS | {"train/elk.tar": tar_bytes({"7.jpg": V})},
        "such as train/elk.tar/7.jpg, are not read",
        ignore("elk.tar"),
    ),
    "a class in a zip": (
        FOLDERS | {"train/elk.zip": zipped({"elk/1.jpg": V})},
        "such as train/elk.zip/elk/1.jpg, are not read",
        ignore("*.zip"),
    ),
    "folders below the classes": (
        DEEP,
        r"x/ has folders below.*last \(cat\)",
        {"class_from": "last"},
    ),
    "a list of deep folders": (
        DEEP | {"train.txt": "\n".join(DEEP)},
        "x/cat/ and y/cat/ would be one class",
        {"class_from": "last"},
    ),
    "masks below the classes": (
        {p.replace("/", f"/{k}/"): i for p, i in CLASSES.items() for k in ("images", "masks")},
        "no samples in `train.ignore`",
        ignore("masks"),
    ),
    "masks beside the classes": (CLASSES | {"masks/1.png": V}, "not named like", ignore("masks")),
    "a test folder among many classes": (
        CLASSES | {"test/7.jpg": V, "elk/8.jpg": V},
        "test is named like a held-out split",
        ignore("test", "elk"),
    ),
    "test shards beside training shards": (
        {
            "a/train-0.parquet": shard(A, B, C),
            "a/test-0.parquet": shard(V),
            "b/x.parquet": shard(V),
        },
        "a/test-0.parquet is named like a held-out split",
        {"train_path": "a/train-*"},
    ),
    "mostly loose images": (
        CLASSES | {f"loose{n}.jpg": V for n in range(4)},
        "Most images, such as loose0.jpg",
        ignore("./loose*"),
    ),
    "a table with other labels": (
        under("train", {"a/1.jpg": A, "b/2.jpg": B, "b/3.jpg": C})
        | {"truth.csv": "f,kind\n1.jpg,cat\n2.jpg,cat\n3.jpg,dog"},
        "truth.csv labels images otherwise than class folders: line 3 has 'cat' for train/b/2.jpg",
        {"train_labels": "truth.csv"},
    ),
    "JSON that swaps the classes": (
        FOLDERS | {"a/b/c/fixes.json": json.dumps({"1.jpg": "dog", "3.jpg": "cat"})},
        "a/b/c/fixes.json labels images otherwise",
        ignore("fixes.json"),
    ),
    "labels in each image's JSON": (
        {"a/1.jpg": A, "b/2.jpg": B, "b/3.jpg": C}
        | {
            f"{p}.json": f'{{"label": "{c}"}}'
            for p, c in zip(["a/1", "b/2", "b/3"], ["cat", "cat", "dog"], strict=True)
        },
        "json:label",
        {"label_key": "json:label"},
    ),
    "a list that holds out training images": (
        FOLDERS | {"train/dog/9.jpg": V, "val.txt": "train/dog/9.jpg"},
        "val.txt holds out images that would be trained on",
        {"val_labels": "val.txt"},
    ),
    "a table with splits": (
        FOLDERS
        | {"train/dog/9.jpg": V}
        | {"a.csv": "f,set\n" + "".join(f"{p},train\n" for p in CLASSES) + "dog/9.jpg,test"},
        "`train.train_labels: a.csv`",
        {"train_labels": "a.csv"},
    ),
    "splits by number": (
        {"1.jpg": A, "2.jpg": B, "3.jpg": C, "9.jpg": V}
        | {"a.csv": "id,label,split\n1,cat,0\n2,cat,0\n3,dog,0\n9,dog,1"},
        "val_rows: split=VALUE",
        {"val_rows": "split=1"},
    ),
    **{
        f"a list named {name}": (
            CLASSES | {"dog/9.jpg": V, name: "dog/9.jpg"},
            f"{name} holds out images",
            {"val_labels": name},
        )
        for name in ("dev.txt", "testset.txt", "holdout.csv")
    },
    "a list whose name ends like a checksum's": (
        FOLDERS | {"train/dog/9.jpg": V, "test_possum.txt": "train/dog/9.jpg"},
        "test_possum.txt holds out images",
        {"val_labels": "test_possum.txt"},
    ),
    "trainset/ and testset/": (
        under("trainset", CLASSES) | {"testset/dog/9.jpg": V},
        "testset is named like a held-out split",
        {"train_path": "trainset", "val_path": "testset"},
    ),
    "shards named eval": (
        {"data-0.parquet": shard(A, B, C), "eval-0.parquet": shard(V)},
        "eval-0.parquet is named like a held-out split",
        {"train_path": "data-*", "val_path": "eval-*"},
    ),
    "a short list beside class folders": (
        CLASSES | {"fixes.csv": "file,label\ncat/1.jpg,dog"},
        "fixes.csv leaves out most of the images",
        ignore("fixes.csv"),
    ),
    "captions beside class folders": (
        CLASSES | {"metadata.csv": "file_name,text\n" + "".join(f"{p},a {p}\n" for p in CLASSES)},
        "the column text of metadata.csv",
        ignore("metadata.csv"),
    ),
    "labels among the annotations of single images": (
        FOLDERS | {f"ann/x{n}.txt": "" for n in range(101)} | {"ann/labels.csv": "1.jpg,dog"},
        "ann/labels.csv labels images otherwise",
        ignore("labels.csv"),
    ),
    "validation numbers in the order of a list of classes": (
        FOLDERS | NUMBERED_VAL | {"classes.txt": "dog\ncat\n"},
        "classes.txt has the classes in another order",
        ignore("classes.txt"),
    ),
    "splits in a MATLAB file": (CLASSES | {"test_list.mat": b"x"}, "may hold", ignore("*.mat")),
    "a spreadsheet": (FOLDERS | {"pets.xlsx": b"x"}, "pets.xlsx may hold", ignore("pets.xlsx")),
}


@pytest.mark.parametrize("case", DOUBTS)
def test_what_could_change_the_result_is_refused_and_the_advice_settles_it(tmp_path, case):
    files, said, keys = DOUBTS[case]
    with pytest.raises(NodestageError, match=said):
        opened(tmp_path, files)
    assert sorted(contents(opened(tmp_path, **keys), "train")) == TRAIN


@pytest.mark.parametrize(
    ("class_from", "classes"), [("top", ["x", "y"]), ("path", ["x/cat", "x/dog", "y/cat"])]
)
def test_the_job_says_which_folder_is_the_class(tmp_path, class_from, classes):
    assert opened(tmp_path, DEEP, class_from=class_from).classes == classes


def test_validation_numbers_must_count_as_the_unused_list_for_training_does(tmp_path):
    files = FOLDERS | NUMBERED_VAL | {"train.txt": "cat/1.jpg 1\ncat/2.jpg 1\ndog/3.jpg 0"}
    with pytest.raises(NodestageError, match=r"`train\.train_labels: train\.txt`"):
        opened(tmp_path, files)
    data = opened(tmp_path, train_labels="train.txt")
    assert (contents(data, "train")[2], contents(data, "val")) == (("c", "0"), [("v", "0")])
    in_order = {"train.txt": "cat/1.jpg 0\ndog/3.jpg 1", "classes.txt": "cat\ndog"}
    assert contents(opened(tmp_path, in_order), "val") == [("v", "cat")]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (CLASSES | {"a.csv": "f,source\n1.jpg,x\n2.jpg,y\n3.jpg,x"}, "the column source of a.csv"),
        ({"train/pics/1.jpg": A, "train/pics/2.jpg": B}, "all images are of one class, 'pics'"),
    ],
)
def test_classes_that_may_be_none_are_remarked_on(tmp_path, files, said):
    opened(tmp_path, files, company=(heard := Listener()))
    assert len(heard.said) == 1 and said in heard.said[0]


@pytest.mark.parametrize(
    ("files", "keys", "classes"),
    [
        (CLASSES | {"docs/demo.gif": b"x", "assets/logo.svg": b"x"}, {}, ["cat", "dog"]),
        ({"train/masks/1.jpg": A, "train/no_masks/1.jpg": B}, {}, ["masks", "no_masks"]),
        (
            {"1.jpg": A, "2.jpg": B, "a.csv": "id,phase,w\n1,solid,5\n2,gas,6"},
            {"label_key": "phase"},
            ["gas", "solid"],
        ),
        (
            {"1.jpg": A, "2.jpg": B, "3.jpg": C, "train.csv": "id,label\n1,0\n2,0\n3,1"}
            | {"label_map.json": json.dumps(dict(enumerate("vwxyz")))},
            {},
            ["0", "1"],
        ),
    ],
)
def test_what_the_release_read_rightly_is_not_doubted(tmp_path, files, keys, classes):
    assert opened(tmp_path, files, **keys).classes == classes


def test_a_job_with_a_checkpoint_goes_on_with_a_warning(tmp_path):
    data = opened(tmp_path, DEEP, resuming=True, company=(heard := Listener()))
    assert data.classes == ["x", "y"] and "has folders below the class" in heard.said[0]


def test_a_column_of_identifiers_is_not_taken_for_classes(tmp_path):
    files = {f"{n}.jpg": A for n in range(60)}
    files["a.csv"] = "file,text\n" + "".join(f"{n}.jpg,view {n}\n" for n in range(60))
    with pytest.raises(NodestageError, match="60 images 60 different labels"):
        opened(tmp_path, files)
    assert len(opened(tmp_path, num_classes=60).classes) == 60


@pytest.mark.parametrize(
    "beside",
    [
        {"noisy.csv": "path,noisy_0,noisy_50\ncat/1.jpg,x,x\ncat/2.jpg,x,y\ndog/3.jpg,y,x"},
        {"train.json": json.dumps({"cat": ["cat/1", "cat/2"], "dog": ["dog/3"]})},
        {"sizes.csv": "file,width,height\n1.jpg,5,5\n2.jpg,6,5\n3.jpg,6,6"},
        {"LICENSE.txt": "cat/1.jpg CC-BY by A\ncat/2.jpg CC-BY by B\ndog/3.jpg CC-BY by A"},
        {"classes.txt": "1 cat\n2 dog", "demo.gif": b"x", "train/logo.svg": b"x"},
        {"yolo/1.txt": "0 0.5 0.5 1 1", "train/cat/1.json": "{}", "train/cat/Thumbs.db": b"x"},
        {"train/all.tar": tar_bytes(CLASSES), "train/cat.zip": zipped({"1.jpg": A})},
    ],
)
def test_what_changes_nothing_stops_nothing(tmp_path, beside):
    assert contents(opened(tmp_path, FOLDERS | beside), "train") == TRAIN


def test_the_summary_counts_each_class_and_gives_each_reason(tmp_path):
    files = FOLDERS | {"val/dog/9.jpg": V, "test/1.jpg": V, "test/2.jpg": V, "README.md": "x"}
    files |= {".git/a": "x", ".git/b": "x", "train/cat/old/1.jpg": V, "train/cover.png": V}
    summary = opened(tmp_path, files, ignore=["old", "typo"]).summary
    assert (summary.train.per_class, summary.val.per_class) == ([2, 1], [0, 1])
    assert {each.example: (each.count, each.reason) for each in summary.left_out} == {
        ".git": (2, "hidden"),
        "test/1.jpg": (2, "in a split that is not used, or has no labels"),
        "README.md": (1, "documentation, checksums or a sample submission"),
        "train/cat/old": (1, "matched by `train.ignore`"),
        "train/cover.png": (1, "images that lie in no class folder"),
    }
    assert summary.notes == ["typo in `train.ignore` matches nothing"]


FOLDER_NAMES = st.sampled_from(["", "train/", "train/cat/", "val/dog/", "test/", "x/y/", ".h/"])
FILES = st.sampled_from(["7.jpg", "8.png", "9.gif", "a.txt", "b.json", "c.bin", "d.tar", "e.zip"])


@settings(max_examples=40, derandomize=True)
@given(st.sets(st.builds(str.__add__, FOLDER_NAMES, FILES), max_size=8))
def test_each_file_is_counted_exactly_once(tmp_path_factory, extra):
    files = FOLDERS | {"val/dog/5.jpg": V} | dict.fromkeys(extra, V)
    try:
        summary = opened(tmp_path_factory.mktemp("set"), files, resuming=True).summary
    except NodestageError as error:
        assert "d.tar is not a whole tar" in str(error)
        return
    used = summary.train.samples + summary.val.samples + summary.label_files
    assert used + sum(each.count for each in summary.left_out) == len(files)
