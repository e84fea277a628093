"""Datasets as they are downloaded: which samples are found, with which labels."""

import gzip
import io
import json
import random
import tarfile
import zlib
from pathlib import Path

import pytest
import scipy.io
from hypothesis import given, settings
from hypothesis import strategies as st

from nodestage import NodestageError
from nodestage.node.archives.tar_index import index_tar
from nodestage.trainer.data.devkit import read_matlab
from support import write_tree
from support.data import tar_bytes
from support.layouts import Listener, contents, devkit, marked, opened, tfrecord, under

A, B, C, V = map(marked, "abcv")
TRAIN = [("a", "cat"), ("b", "cat"), ("c", "dog")]
VAL = [("v", "dog")]
CLASSES = {"cat/1.jpg": A, "cat/2.jpg": B, "dog/1.jpg": C}
FLAT = {"1.jpg": A, "2.jpg": B, "3.jpg": C}
PAIRS = {**FLAT, "1.cls": b"cat", "2.cls": b"cat\n", "3.cls": b"dog"}
VAL_PAIR = {"9.jpg": V, "9.cls": b"dog"}
RECORDS = [(A, b"cat"), (B, b"cat"), (C, b"dog")]
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


LITTER = dict.fromkeys(
    [".DS_Store", "cat/._1.jpg", "cat/Thumbs.db", ".ipynb_checkpoints/1.jpg", "__MACOSX/a/1.jpg"],
    b"x",
)
FOLDERS = {**under("train", CLASSES), "val/dog/9.png": V}
ALIKE = {
    "class folders in a wrapper, with litter": {
        **under("set", FOLDERS),
        **under("set/train", LITTER),
        "__MACOSX/set/train/cat/._1.jpg": b"x",
        "set/leftover.tar": b"broken",
        "preview.png": A,
    },
    "a wrapper named like a split": under("my-test-data", FOLDERS),
    "validation before test": {**FOLDERS, "test/cat/1.jpg": A},
    "a labelled test split": {**under("Train", CLASSES), "test/dog/9.jfif": V},
    "Kaggle's doubled folders": {
        **under("seg_train/seg_train", CLASSES),
        "seg_test/seg_test/dog/9.jpg": V,
        "seg_pred/seg_pred/5.jpg": A,
    },
    "tiny-imagenet": under(
        "tiny-imagenet-200",
        {
            **{f"train/{p.replace('/', '/images/')}": image for p, image in CLASSES.items()},
            "train/cat/cat_boxes.txt": b"1.jpg\t0\t0\t9\t9\n",
            "val/images/val_0.JPEG": V,
            "val/val_annotations.txt": b"val_0.JPEG\tdog\t0\t32\t44\t62\r\n",
            "test/images/test_0.JPEG": A,
            "wnids.txt": b"dog\ncat\n",
            "words.txt": b"dog\ta dog\n",
        },
    ),
    "lists beside one folder": {
        **under("images", {**FLAT, "9.jpg": V, "unlisted.jpg": A}),
        "train.txt": b"3.jpg dog\n1.jpg cat\n2.jpg cat\n",
        "val.txt": b"9.jpg dog\n",
    },
    "a CSV of ids for each folder": {
        **under("train", FLAT),
        "val/1.jpg": V,
        "test/1.jpg": A,
        "trainLabels.csv": b"id,label\n1,cat\n2,cat\n3,dog\n",
        "val_labels.csv": b"id,label\n1,dog\n",
        "sample_submission.csv": b"id,label\n1,cat\n",
    },
    "one CSV with a column for the split": {
        **under("img", {**FLAT, "9.jpg": V}),
        "data.csv": b",split,path,size,label\n0,train,img/1.jpg,5,cat\n1,train,img/2.jpg,5,cat\n"
        b"2,train,img/3.jpg,5,dog\n3,valid,img/9.jpg,5,dog\n",
    },
    "fastai's CSV": {
        **under("img", {**FLAT, "9.jpg": V}),
        "labels.csv": b"fname,kind,is_valid\n1.jpg,cat,False\n2.jpg,cat,0\n3.jpg,dog,FALSE\n"
        b"9.jpg,dog,True\n",
    },
    "class folders, of which a list holds some out": {
        **under("images", {**CLASSES, "dog/2.jpg": V}),
        "val.txt": b"dog/2.jpg\n",
    },
    "ImageNet's validation images in folders of other names": {
        **under("train", CLASSES),
        "val/dog/ILSVRC2012_val_00000001.JPEG": V,
    },
    "class folders with the tar and the records that they came from": {
        **FOLDERS,
        "train/cat/cat.tar": tar_bytes({"1.jpg": A}),
        "train/all.record": tfrecord([(A, 7)]),
    },
    "one CSV for both folders": {
        **under("train", FLAT),
        "val/1.jpg": V,
        "labels.csv": b"train/1.jpg,cat\ntrain/2.jpg,cat\ntrain/3.jpg,dog\nval/1.jpg,dog\n",
    },
    "Food-101's lists without labels or suffixes": {
        **under("food/images", {**CLASSES, "dog/2.jpg": V}),
        "food/meta/train.txt": b"cat/1\ncat/2\ndog/1\n",
        "food/meta/test.txt": b"dog/2\n",
        "food/meta/labels.txt": b"Cat\nDog\n",
    },
    "lists with another machine's paths": {
        **under("images", {**CLASSES, "dog/2.jpg": V}),
        "train.txt": b"".join(
            rb"C:\me\pets\%s %s" % (p.replace("/", "\\").encode(), p[:3].encode()) + b"\n"
            for p in CLASSES
        ),
        "val.txt": b"/home/me/pets/dog/2.jpg dog\n",
    },
    "Caffe's numbers for a flat validation folder": {
        **under("train", CLASSES),
        "val/9.jpg": V,
        "val.txt": b"9.jpg 1\n",
    },
    "TFRecords in DALI's layout, with wrong indexes": {
        "train/train-00000-of-00002": tfrecord(RECORDS[:2]),
        "train/train-00001-of-00002": gzip.compress(tfrecord(RECORDS[2:])),
        "validation/validation-00000-of-00001": zlib.compress(tfrecord([(V, b"dog")])),
        "idx_files/train/train-00000-of-00002": b"",
        "idx_files/train/train-00001-of-00002.idx": b"0 999\n",
    },
    "TFRecords side by side, numbered 10 and 2": {
        "pets_train_10.tfrecord": tfrecord(RECORDS[:2], "image", "label"),
        "pets_train_10.idx": b"0 5\n",
        "pets_train_2.tfrecord": tfrecord(RECORDS[2:], "image", "label"),
        "pets_train_2.idx": b"0 5\n5 5\n",
        "pets_train_3.tfrecord": b"",
        "pets_validation_0.tfrecord": tfrecord([(V, b"dog")], "image", "label"),
    },
    "WebDataset, labels before images": {
        "pets-train-000.tar": tar_bytes(dict(sorted(PAIRS.items(), key=lambda i: i[0][2:]))),
        "pets-val-000.tgz": tar_bytes(under(".", VAL_PAIR), "gz"),
    },
    "WebDataset, gzip named .tar": {
        "train/0.tar": tar_bytes(under("x/y", PAIRS), "gz"),
        "val/0.tar.xz": tar_bytes({**VAL_PAIR, "9.seg.png": A, "._9.jpg": b"x"}, "xz"),
    },
    "WebDataset, unpacked": {**under("train/shard-0", PAIRS), **under("val", VAL_PAIR)},
    "shards of class folders": {
        "train/part-00.tar": tar_bytes({"cat/1.jpg": A, "dog/1.jpg": C}),
        "train/part-01.tar": tar_bytes({"cat/2.jpg": B}),
        "val.tar": tar_bytes({"val/dog/9.jpg": V}),
    },
}


@pytest.mark.parametrize("layout", ALIKE)
def test_each_layout_gives_the_same_samples(tmp_path, layout):
    data = opened(tmp_path, ALIKE[layout])
    assert (contents(data, "train"), contents(data, "val")) == (TRAIN, VAL)
    assert data.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ({**under("w/a", CLASSES), "w/b/dog/9.jpg": V}, {"train_path": "a", "val_path": "./w/b/"}),
        ({**CLASSES, "held/dog/9.jpg": V}, {"val_path": "held"}),
        (
            {
                **FLAT,
                "9.jpg": V,
                "a.csv": b"1.jpg;cat;7\n2.jpg;cat;7\n3.jpg;dog;7",
                "b.txt": b"9 dog",
            },
            {"train_path": "a.csv", "val_path": "b.txt", "label_key": "2"},
        ),
        (
            {**under("train/x", FLAT), "train/y/9.jpg": V}
            | {"a.csv": b"f,kind\n1,cat\n2,cat\n3,dog", "b.csv": b"f,kind\n9,dog"},
            {"train_labels": "a.csv", "val_labels": "b.csv", "label_key": "kind"},
        ),
        (
            {"s-00.tar": tar_bytes(PAIRS), "s-01.tar": tar_bytes(VAL_PAIR), "s-02.tar": b""},
            {"train_path": "s-{00..00}.tar", "val_path": "s-01"},
        ),
        (
            {"a.bin": tfrecord(RECORDS, "x", "y"), "b.bin": tfrecord([(V, b"dog")], "x", "y")},
            {"train_path": "a.*", "val_path": "b.bin", "image_key": "x", "label_key": "y"},
        ),
        (
            under("train", FLAT | {"1.png": V})
            | {f"train/{n}.json": json.dumps({"k": k}) for n, (_, k) in enumerate(TRAIN, 1)}
            | {"val/9.jpg": V, "val/9.json": '{"k": "dog"}'},
            {"image_key": "jpg", "label_key": "json:k"},
        ),
    ],
)
def test_the_job_can_say_where_things_are(tmp_path, files, keys):
    data = opened(tmp_path, files, **keys)
    assert (contents(data, "train"), contents(data, "val")) == (TRAIN, VAL)


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        (CLASSES, {}),
        (under("a/b", CLASSES), {}),
        ({"all.tar": tar_bytes(PAIRS)}, {}),
        ({**FLAT, "labels.csv": b"1.jpg,cat\n2.jpg,cat\n3.jpg,dog"}, {}),
        (FOLDERS, {"val_path": "none"}),
        ({**under("train", CLASSES), "test/9.jpg": V, "sample_submission.csv": b"9.jpg,cat"}, {}),
        ({**under("train", FLAT), "test/1.jpg": V, "labels.csv": b"1,cat\n2,cat\n3,dog"}, {}),
        ({**under("train", CLASSES), "test/images/1.png": A, "test/2.png": A}, {}),
        ({**under("train", CLASSES), "test/unknown/1.png": A, "val_images/1.png": A}, {}),
        ({**under("train", CLASSES), "val.txt": b"train/cat/1.jpg cat"}, {"ignore": ["val.txt"]}),
        (
            {"train.tfrec": tfrecord(RECORDS), "test.tfrec": tfrecord([(V, b"7")], label_key="id")},
            {},
        ),
    ],
)
def test_there_need_be_no_validation_split(tmp_path, files, keys):
    data = opened(tmp_path, files, **keys)
    assert (contents(data, "train"), data.val) == (TRAIN, None)


@pytest.mark.parametrize(
    "names", [["ant", "bullet_train", "cat", "dog", "test_tube"], ["bus", "car", "train", "van"]]
)
def test_classes_named_like_splits_are_classes(tmp_path, names):
    assert opened(tmp_path, {f"{name}/1.jpg": A for name in names}).classes == names


WNIDS = ["n00000001", "n00000002", "n00000003"]
CLASS_TARS = {f"{w}.tar": tar_bytes({f"{w}_1.JPEG": marked(w)}) for w in reversed(WNIDS)}
ILSVRC_VAL = {f"ILSVRC2012_val_0000000{n}.JPEG": marked(f"v{n}") for n in (2, 1)}


@pytest.mark.parametrize("form", ["packed", "unpacked", "apart", "evaluated"])
def test_ilsvrc2012_is_labelled_by_its_devkit_in_sorted_wnid_order(tmp_path, form):
    kit = devkit([WNIDS[2], WNIDS[0], WNIDS[1], "n00000099"], truth=[1, 3])
    val = {
        "ILSVRC2012_img_val.tar": tar_bytes(ILSVRC_VAL),
        "ILSVRC2012_devkit_t12.tar.gz": tar_bytes(kit, "gz"),
    }
    if form == "evaluated":
        data = opened(tmp_path, val, evaluate_only=True)
    elif form == "packed":
        data = opened(tmp_path, {"ILSVRC2012_img_train.tar": tar_bytes(CLASS_TARS), **val})
    elif form == "unpacked":
        files = {f"ILSVRC2012_img_train/{w}/{w}_1.JPEG": marked(w) for w in WNIDS}
        files |= under("ILSVRC2012_img_val", ILSVRC_VAL) | under("ILSVRC2012_devkit_t12", kit)
        data = opened(tmp_path, files)
    else:
        others = [write_tree(tmp_path / "kit", kit)]
        apart = write_tree(tmp_path / "v", ILSVRC_VAL)
        data = opened(tmp_path / "t", CLASS_TARS, val=apart, others=others)
    assert contents(data, "val") == [("v1", WNIDS[2]), ("v2", WNIDS[1])]
    assert contents(data, "train") == (None if form == "evaluated" else [(w, w) for w in WNIDS])


@pytest.mark.parametrize("version", ["6.5.1", "7.4"])
def test_structures_that_matlab_itself_wrote_are_read(version):
    samples = Path(scipy.io.__file__).parent / "matlab/tests/data"
    found = read_matlab((samples / f"teststructarr_{version}_GLNX86.mat").read_bytes())
    expected = [{"one": [1], "two": [2]}, {"one": "number 1", "two": "number 2"}]
    assert found == {"teststructarr": expected}


@pytest.mark.parametrize(
    ("train", "val", "keys", "classes", "numbers"),
    [
        ([0, 2, 10], [11], {}, 12, [0, 2, 10, 11]),
        ([1, 3], [2], {"label_offset": 1}, 3, [0, 2, 1]),
        ([1.0, 0.0], [1], {"num_classes": 5}, 5, [1, 0, 1]),
        ([b"1.200000e+01", b"3,0"], [b"03"], {}, 13, [12, 3, 3]),
        ([-1, 1], [1], {}, 2, [0, 1, 1]),
        ([1355868, 99999], [99999], {}, 2, [1, 0, 0]),
    ],
)
def test_labels_that_are_numbers(tmp_path, train, val, keys, classes, numbers):
    splits = {"train.tfrecord": train, "val.tfrecord": val}
    data = opened(tmp_path, {n: tfrecord((A, x) for x in s) for n, s in splits.items()}, **keys)
    found = [data.train.index.labels(range(len(train))), data.val.index.labels([0])]
    assert (len(data.classes), [n for labels in found for n in labels]) == (classes, numbers)


def test_what_may_be_a_mistake_is_remarked_on(tmp_path):
    heard = Listener()
    opened(tmp_path / "a", {"a.tfrecord": tfrecord([(A, 1), (B, 2)])}, company=heard)
    opened(tmp_path / "b", {**FOLDERS, "train.csv": b"cat/1.jpg,x"}, company=heard)
    opened(tmp_path / "c", {**FLAT, "a.csv": b"1.jpg,0\n2.jpg,1\n3.jpg,N/A"}, company=heard)
    assert "'N/A' is no whole number" in heard.said[2]
    assert "label_offset: 1" in heard.said[0] and "to use train.csv" in heard.said[1]


@pytest.mark.parametrize(
    ("lists", "said"),
    [
        ({"train.csv": b"1.jpg,a\n2.jpg,b", "val.csv": b"2.jpg,b"}, "2.jpg are both trained and"),
        ({"a.csv": b"id,y,split\n1,a,train\n2,b,train\n3,b,trian"}, "1 row(s) of a.csv are in no"),
        ({"a.csv": b"1.jpg,cat\n2.jpg,Cat"}, "'Cat' and 'cat' are two classes"),
    ],
)
def test_a_list_s_likely_mistakes_are_remarked_on(tmp_path, lists, said):
    opened(tmp_path, FLAT | lists, company=(heard := Listener()))
    assert len(heard.said) == 1 and said in heard.said[0]


def test_labels_that_happen_to_name_images_are_labels(tmp_path):
    data = opened(tmp_path, {**FLAT, "train.csv": b"label,id\n2,1\n2,2\n1,3"})
    assert contents(data, "train") == [("a", "2"), ("b", "2"), ("c", "1")]


def test_folders_named_by_numbers_keep_torchvision_s_order_in_every_split(tmp_path):
    files = {"train/10/1.jpg": A, "train/2/1.jpg": B, "val/9.jpg": V, "val.txt": b"9.jpg 2.0"}
    data = opened(tmp_path, files)
    assert (data.classes, contents(data, "val")) == (["10", "2"], [("v", "2")])


@pytest.mark.parametrize(
    ("files", "keys", "said"),
    [
        ({"train/a/notes.txt": b"x"}, {}, "no images or TFRecords in train/"),
        ({"set.zip": b"x"}, {}, "holds set.zip. .*`unpack: nested`"),
        (FLAT, {}, "no class folders, label file"),
        ({"s-00.tar": tar_bytes(FLAT), "s-01.tar": tar_bytes(FLAT)}, {}, "no class folders"),
        ({**FOLDERS, "val/bird/1.png": A}, {}, "val/ has bird, unlike the training split"),
        ({**under("train", CLASSES), "val/1.png": A}, {}, "val/ has no class folders.*val_path"),
        ({**under("a", FOLDERS), **under("b", FOLDERS)}, {}, "have a train/ folder. Choose"),
        (FOLDERS, {"val_path": "held"}, "`train.val_path` is held, .* holds train, val"),
        (FOLDERS, {"num_classes": 1}, "need 2 classes"),
        ({**under("train", CLASS_TARS), **under("val", ILSVRC_VAL)}, {}, "devkit_t12.tar.gz"),
        ({"train.tfrecord": LFS}, {}, "train.tfrecord is not a TFRecord file: it is a Git LFS"),
        ({"train.tar": LFS}, {}, "train.tar is not a tar: it is a Git LFS pointer"),
        ({"a.tar": b"<!DOCTYPE html>"}, {}, "a.tar is not a tar: it is a web page"),
        ({"a.tar": tar_bytes(PAIRS)[:1700]}, {}, "a.tar is not a whole tar: it is cut short"),
        ({"a.tgz": tar_bytes(PAIRS, "gz")[:-20]}, {}, "a.tgz is damaged or cut short"),
        ({"a.tfrecord": tfrecord(RECORDS)[:-9]}, {}, "cut short at record 3"),
        ({"a.tfrecord": tfrecord(RECORDS, "x")}, {}, "image_key` to one of its features: .*, x"),
        ({"a.tfrecord": tfrecord([(A, [1, 2])])}, {}, "record 1, has several labels"),
        ({"a.tfrecord": tfrecord([(A, 0)])}, {"label_offset": 1}, "labels start at 0"),
        ({"a.tar": tar_bytes({**PAIRS, "4.jpg": A})}, {}, "a.tar/4.jpg has no .cls file"),
        ({**PAIRS, "1.png": A}, {}, "several images.*jpg, png"),
        ({**FLAT, "train.csv": b"1.jpg,a\n2.jpg,b\n1.jpg,b"}, {}, "a on line 1 and as b on line 3"),
        ({**FLAT, "train.csv": b"1.jpg,a\n2.jpg,\n"}, {}, "line 2, has no label"),
        ({**FLAT, "train.csv": b"f,p,q\n1.jpg,a,b"}, {}, "label_key` to one of f, p, q"),
        ({**FLAT, "train.csv": b"1.jpg,a\n7.jpg,b"}, {}, r"7.jpg \(train.csv, line 2\) is not in"),
        (
            {**under("a", FLAT), **under("b", FLAT), "train.txt": b"1.jpg x\n2.jpg y"},
            {},
            "in both [ab]/ and [ab]/",
        ),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, files, keys, said):
    with pytest.raises(NodestageError, match=said):
        opened(tmp_path, files, **keys)


ROWS = [("my cat.jpg", "tabby cat"), ("b.jpg", "tabby cat"), ("é.jpg", "bête")]
SAVED = {
    "spaces": "".join(f"{f}  {c} \n" for f, c in ROWS),
    "quotes": "".join(f'"{f}" "{c}"\r' for f, c in ROWS),
    "header": "File Name , Label\r\n\r\n" + "".join(f'{f} , "{c}"\r\n' for f, c in ROWS),
    "excel": "sep=;\nMy pets;;\n;;\nBild;Art;\n" + "".join(f"{f};{c};\n" for f, c in ROWS) + ";;",
    "comments": '# 5" wide\n' + "".join(f"./{f}\t{c}\n# seen\n" for f, c in reversed(ROWS)),
    "columns": "label|w|image\n" + "".join(f"{c}|3|{f[:-4]}\n" for f, c in ROWS),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("form", SAVED)
def test_a_label_file_reads_alike_however_it_was_saved(tmp_path, form, encoding):
    files = {"my cat.jpg": A, "b.jpg": B, "e\u0301.jpg": C}
    data = opened(tmp_path, {**files, "train.csv": SAVED[form].encode(encoding)})
    assert contents(data, "train") == [("b", "tabby cat"), ("a", "tabby cat"), ("c", "bête")]


@settings(max_examples=40)
@given(
    st.dictionaries(st.text("aé /", min_size=1, max_size=130), st.binary(max_size=600), max_size=4),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_tar_members_are_where_tarfile_finds_them(tmp_path_factory, files, form):
    files = {"/".join(f"x{part}" for part in name.split("/")): c for name, c in files.items()}
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=form) as tar:
        for name, content in files.items():
            member, link = tarfile.TarInfo(name), tarfile.TarInfo(f"link/{name}")
            member.size, link.type, link.linkname = len(content), tarfile.LNKTYPE, name
            tar.addfile(member, io.BytesIO(content))
            tar.addfile(link)
    path = tmp_path_factory.getbasetemp() / "members.tar"
    path.write_bytes(whole := packed.getvalue() + tar_bytes({"second": b"2"}))
    found = dict(index_tar(str(path), 0, len(whole), "it", lambda: None))
    expected = {**files, **under("link", files), "second": b"2"}
    assert {name: whole[at : at + size] for name, (at, size) in found.items()} == expected


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tar", "a.tgz", "train.csv"])
def test_damage_anywhere_in_a_shard_or_list_never_ends_in_a_traceback(tmp_path, name):
    whole = {
        "a.tfrecord": tfrecord(RECORDS),
        "a.tar": tar_bytes(PAIRS)[:6144],
        "a.tgz": tar_bytes(PAIRS, "gz"),
        "train.csv": b'id,label\n"1.jpg",cat\n2.jpg,cat\n3.jpg,dog\n',
    }[name]
    rng, refused = random.Random(0), 0
    for _ in range(40):
        at = rng.randrange(len(whole))
        damaged = whole[:at] + rng.randbytes(2) + whole[at + 2 :] * rng.randrange(2)
        try:
            opened(
                tmp_path, {name: damaged, **(FLAT if "csv" in name else {})}, check_images="none"
            )
        except NodestageError:
            refused += 1
    assert refused
