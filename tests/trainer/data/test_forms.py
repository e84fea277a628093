"""One-hot tables, JSON, Parquet and joined lists: each gives the same samples as class folders."""

import gzip
import json
import pickle

import pytest

from nodestage import NodestageError
from support.data import tar_bytes
from support.layouts import Listener, contents, marked, opened, parquet, tfrecord, under

A, B, C, V = map(marked, "abcv")
TRAIN, VAL = [("a", "cat"), ("b", "cat"), ("c", "dog")], [("v", "dog")]
FLAT = {"1.jpg": A, "2.jpg": B, "3.jpg": C}
ALL = FLAT | {"9.jpg": V}
CLASSES = {"cat/1.jpg": A, "cat/2.jpg": B, "dog/3.jpg": C}
LABELS = {"1.jpg": "cat", "2.jpg": "cat", "3.jpg": "dog"}
IS_VALID = (
    "fname,labels,is_valid\n1.jpg,cat,False\n2.jpg,cat,False\n3.jpg,dog,False\n9.jpg,dog,True"
)


def jsonl(labels):
    return "".join(json.dumps({"file_name": f, "label": c}) + "\n" for f, c in labels.items())


def coco(labels):
    return json.dumps(
        {
            "images": [{"id": 10 + n, "file_name": file} for n, file in enumerate(labels)],
            "annotations": [
                {"image_id": 10 + n, "category_id": {"cat": 7, "dog": 3}[name]}
                for n, names in enumerate(labels.values())
                for name in names.split()
            ],
            "categories": [{"id": 3, "name": "dog"}, {"id": 7, "name": "cat"}],
        }
    )


def shard(images, labels, names=("cat", "dog")):
    return parquet({"image": [{"bytes": i, "path": None} for i in images], "label": labels}, names)


FORMS = {
    "metadata.jsonl over folders that are only parts": {
        **under("train", {"part0/1.jpg": A, "part1/2.jpg": B, "part1/3.jpg": C}),
        "train/metadata.jsonl": jsonl(
            {"part0/1.jpg": "cat", "part1/2.jpg": "cat", "part1/3.jpg": "dog"}
        ),
        **under("test", {"part0/9.jpg": V, "metadata.jsonl": jsonl({"part0/9.jpg": "dog"})}),
    },
    "metadata.jsonl with captions, in class folders": {
        **under("train", CLASSES),
        "train/metadata.jsonl": "\n".join(
            json.dumps({"file_name": file, "text": f"a {file}"}) for file in CLASSES
        ),
        "val/dog/9.jpg": V,
    },
    "a metadata.csv in each part": {
        **under("train/x", {"1.jpg": A, "metadata.csv": "file_name,label\n1.jpg,cat"}),
        **under("train/y", {"2.jpg": B, "3.jpg": C}),
        "train/y/metadata.csv": "file_name,label\n2.jpg,cat\n3.jpg,dog",
        "val/dog/9.jpg": V,
    },
    "metadata.parquet": {
        **under("train", FLAT),
        "train/metadata.parquet": parquet({"file_name": [*LABELS], "label": [*LABELS.values()]}),
        "val/dog/9.jpg": V,
    },
    "COCO, in each split's folder": {
        **under("train", FLAT | {"_annotations.coco.json": coco(LABELS | {"1.jpg": "cat cat"})}),
        **under("valid", {"9.jpg": V, "_annotations.coco.json": coco({"9.jpg": "dog"})}),
    },
    "COCO over deep folders, as iNaturalist": {
        **under("all", {"Birds/7/1.jpg": A, "Birds/7/2.jpg": B}),
        **under("all", {"Trees/3/3.jpg": C, "Trees/3/9.jpg": V}),
        "train2019.json": coco(
            {"all/Birds/7/1.jpg": "cat", "all/Birds/7/2.jpg": "cat", "all/Trees/3/3.jpg": "dog"}
        ),
        "val2019.json": coco({"all/Trees/3/9.jpg": "dog"}),
    },
    "JSON of files to labels, and of classes to files": {
        **under("img", ALL),
        "train.json": json.dumps(LABELS),
        "val.json": json.dumps([{"image": "9.jpg", "class": "dog"}]),
        "config.json": "{not JSON",
    },
    "JSON of splits": {
        **under("img", ALL),
        "data.json": json.dumps({"train": [*LABELS.items()], "val": [["9.jpg", "dog"]]}),
    },
    "Hugging Face's Parquet, with a picture for its README": {
        "data/train-00000-of-00002-9f.parquet": shard([A, B], [0, 0]),
        "data/train-00001-of-00002-3c.parquet": shard([C], [1]),
        "data/validation-00000-of-00001.parquet": shard([V], [1]),
        "data/test-00000-of-00001.parquet": shard([A], [-1]),
        "assets/banner.png": A,
    },
    "Parquet of plain bytes and names": {
        "train/0.parquet": parquet({"jpg": [A, B, C], "cls": ["cat", "cat", "dog"]}),
        "val/0.parquet": parquet({"jpg": [V], "cls": ["dog"]}),
    },
    "lists joined by an id, as CUB-200": {
        **under("images", CLASSES | {"dog/9.jpg": V}),
        "images.txt": "11 cat/1.jpg\n12 cat/2.jpg\n13 dog/3.jpg\n14 dog/9.jpg\n",
        "image_class_labels.txt": "11 1\n12 1\n13 2\n14 2\n",
        "classes.txt": "1 cat\n2 dog\n",
        "train_test_split.txt": "11 1\n12 1\n13 1\n14 0\n",
        "bounding_boxes.txt": "11 0 0 5 5\n12 0 0 5 5\n13 0 0 5 5\n14 0 0 5 5\n",
    },
    "one table of labels, and lists of names": {
        **under("images", ALL),
        "labels.csv": "1.jpg,cat\n2.jpg,cat\n3.jpg,dog\n9.jpg,dog\n",
        "train.txt": "images/1.jpg\nimages/2.jpg\nimages/3.jpg\n",
        "val.txt": "images/9.jpg\n",
    },
    "one table of labels, and a list to hold out": {
        **under("images", ALL),
        "list.txt": "1 cat\n2 cat\n3 dog\n9 dog\n",
        "test.txt": "9 dog\n",
    },
    "train.csv with is_valid": {**under("images", ALL), "train.csv": IS_VALID},
    "train.csv with is_valid, for train/": {**under("train", ALL), "train.csv": IS_VALID},
    "a split column without a title": {
        **ALL,
        "labels.txt": "1.jpg cat train\n2.jpg cat train\n3.jpg dog train\n9.jpg dog val\n",
    },
    "a split column of another title": {
        **ALL,
        "a.csv": "id,kind,Usage\n1,cat,Training\n2,cat,Training\n3,dog,Training\n9,dog,PublicTest",
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_samples(tmp_path, form):
    data = opened(tmp_path, FORMS[form])
    assert (contents(data, "train"), contents(data, "val")) == (TRAIN, VAL)


def one_hot(names, header=True):
    lines = [
        ", ".join([f"{n}.jpg", *(str(int(n == k)) for k in range(len(names)))])
        for n in range(len(names))
    ]
    table = "\n".join([", ".join(["filename", *names])] * header + lines)
    return {f"{n}.jpg": marked(name) for n, name in enumerate(names)} | {"_classes.csv": table}


@pytest.mark.parametrize("names", ["ab", "abcd", "abcde", "wxyz"])
def test_a_one_hot_table_has_a_class_for_each_column(tmp_path, names):
    assert contents(opened(tmp_path, one_hot(names)), "train") == [(n, n) for n in names]


def test_a_one_hot_table_may_spell_its_numbers_as_numpy_does(tmp_path):
    files = one_hot("abc")
    table = files["_classes.csv"].replace(", 1", ", 1.000e+00").replace(", 0", ", 0.000e+00")
    assert opened(tmp_path, files | {"_classes.csv": table}).classes == ["a", "b", "c"]


def test_a_one_hot_table_without_titles_counts_its_columns(tmp_path):
    data = opened(tmp_path, one_hot("01234", header=False))
    assert contents(data, "train") == [(n, n) for n in "01234"]


def test_choosing_one_of_the_one_hot_columns_is_remarked_on(tmp_path):
    data = opened(tmp_path, one_hot("abcd"), label_key="b", company=(heard := Listener()))
    assert data.classes == ["0", "1"] and "each of 4 classes" in heard.said[0]


@pytest.mark.parametrize("suffix", ["", ".jpg"])
@pytest.mark.parametrize("keys", [{}, {"label_key": "2"}, {"label_key": "2-"}])
def test_a_label_with_spaces_and_numbers_stays_whole(tmp_path, suffix, keys):
    names = ["Glider 20", "Glider 30", "Van Dorn Hopper 2"]
    lines = "".join(f"{n}{suffix} {name}\n" for n, name in enumerate(names, 1))
    assert opened(tmp_path, FLAT | {"train.txt": lines}, **keys).classes == names


@pytest.mark.parametrize("odd", ["cat\0", "c\tat", "cat\u200b"])
def test_labels_that_differ_by_what_does_not_print_are_remarked_on(tmp_path, odd):
    table = f'id,label\n1,cat\n2,"{odd}"\n3,dog\n'
    opened(tmp_path, FLAT | {"labels.csv": table}, company=(heard := Listener()))
    assert len(heard.said) == 1 and repr(odd) in heard.said[0] and "two classes" in heard.said[0]


def test_parquet_keeps_the_dataset_s_own_order_of_classes(tmp_path):
    data = opened(tmp_path, {"train.parquet": shard([A, B], [1, 0], ["zebra", "ant", "unseen"])})
    assert data.classes == ["zebra", "ant", "unseen"]
    assert contents(data, "train") == [("a", "ant"), ("b", "zebra")]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (
            {"train.parquet": shard([A, C], [0, 1]), "val.parquet": shard([V], [0], ["dog"])},
            "0 is dog in val.parquet, and cat in training",
        ),
        ({"train.parquet": shard([A, B, C], [0, -1, 1])}, "row 2, has no label"),
        (
            {"a.parquet": parquet({"img": [A, V], "label": [0, 1], "is_valid": [False, True]})},
            "by their column `is_valid`",
        ),
        (
            {
                f"{n}.parquet": parquet({"img": [A], "label": [n], "split": [split]})
                for n, split in enumerate(["train", "test"])
            },
            "by their column `split`",
        ),
    ],
)
def test_parquet_whose_classes_or_splits_would_be_mixed_up_is_refused(tmp_path, files, said):
    with pytest.raises(NodestageError, match=said):
        opened(tmp_path, files)


def test_the_job_can_choose_the_rows_to_validate_on(tmp_path):
    table = "id,label,fold\n1,cat,0\n2,cat,2\n3,dog,0\n9,dog,1.0\n"
    data = opened(tmp_path, under("train", ALL) | {"train.csv": table}, val_rows="fold=1")
    assert (contents(data, "train"), contents(data, "val")) == (TRAIN, VAL)


def test_splits_within_each_class_are_named_by_patterns(tmp_path):
    files = {"cat/train/1.jpg": A, "cat/train/2.jpg": B, "dog/train/3.jpg": C, "dog/val/9.jpg": V}
    data = opened(tmp_path, files | {"cat/val/8.jpg": A}, train_path="*/train", val_path="*/val")
    assert (contents(data, "train"), contents(data, "val")) == (TRAIN, [("a", "cat"), *VAL])


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"train.csv": "f,a,b,c\n1.jpg,1,1,0\n2.jpg,0,0,0\n3.jpg,0,1,1"}, "marks several classes"),
        ({"train.csv": "1.jpg,10,20,50,60,7\n2.jpg,5,5,70,80,3"}, "not clear which column"),
        ({"train.txt": "1 Glider 20\n2 Glider 30"}, "set it to `2-`"),
        ({"train.csv": 'id,label\n1,"cat\n2,cat\n3,dog"'}, "Close its quotes"),
        ({"train.json": coco({"1.jpg": "cat dog"})}, "gives 1.jpg several labels"),
        ({"train.json": coco(LABELS).replace('"id": 7', '"id": 8')}, "not whole as a COCO file"),
        ({"train.json": '{"1.jpg": "a", "1.jpg": "b"}'}, "gives '1.jpg' two values"),
        ({"metadata.jsonl": jsonl(LABELS) + "{"}, "metadata.jsonl, line 4, is not valid JSON"),
        ({"imagelabels.mat": b"x"}, "labels are in imagelabels.mat, save them as a CSV"),
    ],
)
def test_a_table_that_gives_no_one_class_is_refused(tmp_path, files, said):
    with pytest.raises(NodestageError, match=said):
        opened(tmp_path, FLAT | files)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"cifar-10-batches-py/data_batch_1": pickle.dumps({})}, "CIFAR's batches. Write"),
        ({"train-images-idx3-ubyte.gz": gzip.compress(b"x")}, "MNIST's IDX format"),
        ({"train.rec": b"x", "train.idx": b"0\t0\n"}, "train.rec is MXNet's RecordIO"),
        ({"train_lmdb/data.mdb": b"x"}, "data.mdb is an LMDB database"),
        ({"train/data-00000-of-00001.arrow": b"x"}, "`to_parquet`"),
        ({"train.zip.001": b"PK\3\4", "train.zip.002": b"x"}, "a part of a split archive"),
        ({"content": b"PK\3\4"}, "content is a zip archive"),
        ({"a/1.heic": b"x", "b/1.heic": b"x"}, "a/1.heic are in HEIC. Convert"),
        ({"a/1": A, "b/1": B}, "lack an image's suffix"),
        ({"train.parquet": parquet({"url": ["x"]})}, "no column of encoded images"),
        ({"train.parquet": b"version https://git-lfs"}, "Git LFS pointer"),
        ({"train.parquet": shard([A], [0])[:-9]}, "cannot be read as Parquet"),
        ({"train.parquet": parquet({"img": [A], "fine": [1]})}, "label_key` .* one of fine"),
        ({"train.parquet": parquet({"img": [A], "label": [[1, 2]]})}, "row 1, does not have one"),
    ],
)
def test_a_format_that_is_not_read_is_named_with_what_to_do(tmp_path, files, said):
    with pytest.raises(NodestageError, match=said):
        opened(tmp_path, files)


def test_an_absent_shard_is_named(tmp_path):
    shards = {f"train-00{n}.tar": tar_bytes({"1.jpg": A, "1.cls": b"0"}) for n in (0, 1, 3)}
    with pytest.raises(NodestageError, match=r"names train-002\.tar, which the dataset does not"):
        opened(tmp_path / "a", shards, train_path="train-{000..003}.tar")
    records = {f"train-0000{n}-of-00003": tfrecord([(A, n)]) for n in (0, 2)}
    opened(tmp_path / "b", records, company=(heard := Listener()))
    assert heard.said == [
        "going by the other shards' names, the dataset lacks train-00001-of-00003"
    ]
