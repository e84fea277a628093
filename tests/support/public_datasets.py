"""Small datasets with the folders, file names and label files of public ones.

Each image says what is true of it: its bytes hold `SPLIT CLASS`. The split is train, val, test, or
none for an image that is no sample, such as a mask.
"""

SPLITS = ["train", "train", "train", "val", "test"]


def image(split, name):
    return b"\xff\xd8\xff" + f"{split} {name}".encode() + b"\xff\xd9"


def rows(names, splits=SPLITS):
    """Each image's serial number, class number, class name and split."""
    every = [(c, name, split) for c, name in enumerate(names) for split in splits]
    return [(n, *row) for n, row in enumerate(every, 1)]


def lines(each, header=None):
    return "".join(f"{line}\n" for line in [*([header] if header else []), *each])


def dtd():
    found = rows(["banded", "blotchy", "bubbly"])
    path = {n: f"{name}/{name}_{n:04}.jpg" for n, _, name, _ in found}
    files = {f"dtd/images/{path[n]}": image(split, name) for n, _, name, split in found}
    for fold in (1, 2, 10):
        for split in ("train", "val", "test"):
            chosen = (path[n] for n, *_ in found if SPLITS[(n + fold - 2) % 5] == split)
            files[f"dtd/labels/{split}{fold}.txt"] = lines(chosen)
    joint = (f"{path[n]} {name} {'striped ' * (n % 4 == 0)}" for n, _, name, _ in found)
    return files | {"dtd/labels/labels_joint_anno.txt": lines(joint), "dtd/imdb/imdb.mat": b"x"}


def oxford_pets():
    found = rows(["Abyssinian", "Bengal", "boxer", "pug"], ["train"] * 3 + ["test"] * 2)
    files, listed = {"images/Abyssinian_1.mat": b"x", "annotations/README": "x"}, {}
    for n, c, name, split in found:
        files[f"images/{name}_{n}.jpg"] = image(split, name)
        files[f"annotations/trimaps/{name}_{n}.png"] = image("none", name)
        files[f"annotations/xmls/{name}_{n}.xml"] = "<annotation/>"
        listed.setdefault(split, []).append(f"{name}_{n} {c + 1} {c // 2 + 1} {c % 2 + 1}")
    header = "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37 Class ids"
    return files | {
        "annotations/list.txt": lines(listed["train"] + listed["test"], header),
        "annotations/trainval.txt": lines(listed["train"]),
        "annotations/test.txt": lines(listed["test"]),
    }


def gtsrb_on_kaggle():
    header = "Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path"
    files, listed = {}, {"train": [], "test": []}
    for n, _, c, split in rows(range(12), ["train", "train", "test"]):
        path = f"Train/{c}/{c:05}_00000_{n:05}.png" if split == "train" else f"Test/{n:05}.png"
        files |= {path: image(split, c), f"Meta/{c}.png": image("none", c)}
        listed[split].append(f"{27 + n},27,5,5,22,{22 + n},{c},{path}")
    meta = (f"Meta/{c}.png,{c},1,0,3.29" for c in range(12))
    return files | {
        "Train.csv": lines(listed["train"], header),
        "Test.csv": lines(listed["test"], header),
        "Meta.csv": lines(meta, "Path,ClassId,ShapeId,ColorId,SignId"),
    }


def mit_indoor():
    found = rows(["bakery", "bar", "trainstation"], ["train"] * 3 + ["test", "none"])
    files = {f"Images/{name}/p{n}.jpg": image(split, name) for n, _, name, split in found}
    for split in ("train", "test"):
        chosen = (f"{name}/p{n}.jpg" for n, _, name, own in found if own == split)
        files[f"{split.title()}Images.txt"] = lines(chosen)
    return files


def waterbirds():
    files, listed = {}, []
    for n, c, name, split in rows(["001.Albatross", "004.Ani", "005.Auklet", "009.Blackbird"]):
        files[f"waterbird/{name}/bird_{n}.jpg"] = image(split, c % 2)
        number = ["train", "val", "test"].index(split)
        listed.append(f"{n},{name}/bird_{n}.jpg,{c % 2},{number},{n % 2},/o/ocean/{n:08}.jpg")
    header = "img_id,img_filename,y,split,place,place_filename"
    return files | {"waterbird/metadata.csv": lines(listed, header)}


def ham10000():
    files, listed = {"hmnist_8_8_L.csv": "pixel0000,pixel0001,label\n172,182,2\n98,149,2\n"}, []
    for n, _, name, split in rows(["bkl", "mel", "nv"], ["train"] * 4):
        files[f"HAM10000_images_part_{n % 2 + 1}/ISIC_{n:07}.jpg"] = image(split, name)
        listed.append(f"HAM_{n // 2:07},ISIC_{n:07},{name},histo,{40 + n}.0,male,scalp")
    header = "lesion_id,image_id,dx,dx_type,age,sex,localization"
    return files | {"HAM10000_metadata.csv": lines(listed, header)}


def places365():
    names = ["a/airfield", "a/arena/hockey", "a/arena/rodeo", "b/bar"]
    files, listed = {}, {"train": [], "val": []}
    for n, c, name, split in rows(names, ["train", "train", "val"]):
        path = f"/{name}/{n % 3:08}.jpg" if split == "train" else f"Places365_val_{n:08}.jpg"
        files[f"data_256{path}" if split == "train" else f"val_256/{path}"] = image(split, name)
        listed[split].append(f"{path} {c}")
    return files | {
        "places365_train_standard.txt": lines(listed["train"]),
        "places365_val.txt": lines(listed["val"]),
        "places365_test.txt": "Places365_test_00000001.jpg\n",
        "categories_places365.txt": lines(f"/{name} {c}" for c, name in enumerate(names)),
    }


def omniglot():
    names = [f"{script}/character0{n}" for script in ("Arcadian", "Greek") for n in (1, 2)]
    found = rows(names, ["train"] * 2)
    return {f"images_background/{name}/{n:04}.png": image(s, name) for n, _, name, s in found}


def deep_weeds():
    found = rows(["Chinee apple", "Lantana", "Negative"])
    file = {n: f"20160928-1403{n:02}-0.jpg" for n, *_ in found}
    files = {f"images/{file[n]}": image(split, name) for n, _, name, split in found}
    for fold in range(3):
        for split in ("train", "val", "test"):
            chosen = (f"{file[n]},{c}" for n, c, *_ in found if SPLITS[(n + fold - 1) % 5] == split)
            files[f"labels/{split}_subset{fold}.csv"] = lines(chosen, "Filename,Label")
    every = (f"{file[n]},{c},{name}" for n, c, name, _ in found)
    return files | {"labels/labels.csv": lines(every, "Filename,Label,Species")}


def trashnet():
    found = rows(["glass", "paper", "cardboard"]) + rows(["trash"], ["none"] * 3)
    files = {f"dataset-resized/{name}/{name}{n}.jpg": image(s, name) for n, _, name, s in found}
    for split in ("train", "val", "test"):
        chosen = (f"{name}{n}.jpg {c + 1}" for n, c, name, own in found if own == split)
        files[f"one-indexed-files-notrash_{split}.txt"] = lines(chosen)
    for file, first in (("one-indexed-files.txt", 1), ("zero-indexed-files.txt", 0)):
        every = (f"{name}{n}.jpg {first + c + 3 * (s == 'none')}" for n, c, name, s in found)
        files[file] = lines(every)
    return files


def covid_ct():
    files, listed = {}, {}
    for n, _, name, split in rows(["COVID", "NonCOVID"]):
        files[f"Images-processed/CT_{name}/{n}%0.png"] = image(split, name)
        listed.setdefault(f"Data-split/{name}/{split}CT_{name}.txt", []).append(f"{n}%0.png")
    return files | {path: lines(each) for path, each in listed.items()}


def elpv():
    found = rows(["0.0", "0.3333333333333333", "1.0"], ["train"] * 4)
    files = {f"images/cell{n:04}.png": image(split, name) for n, _, name, split in found}
    every = (f"images/cell{n:04}.png  {name}  {['mono', 'poly'][n % 2]}" for n, _, name, _ in found)
    return files | {"labels.csv": lines(every)}


def mistakes(train, val, files):
    """What is wrong with a reading. Each split is a list of (an image's truth, its class)."""
    truths = [v[3:-2].decode() for v in files.values() if isinstance(v, bytes) and len(v) > 5]
    held_out = "val" if any(each.startswith("val") for each in truths) else "test"
    found = []
    for split, samples in (("train", train), (held_out, val or [])):
        if sorted(truth for truth, _ in samples) != sorted(
            t for t in truths if t.startswith(split)
        ):
            found.append(f"not the {split} images")
    pairs = {(truth.partition(" ")[2], label) for truth, label in train + (val or [])}
    if not len(pairs) == len(dict(pairs)) == len({label for _, label in pairs}):
        found.append("not the classes")
    return found
