"""A public dataset is read rightly, or refused with advice that leads to the right reading."""

import pytest

from nodestage import NodestageError
from support import public_datasets as public
from support.layouts import contents, opened

# For each, the refusals in turn, with the keys that each one advises.
ADVICE = {
    public.gtsrb_on_kaggle: [],
    public.mit_indoor: [],
    public.places365: [],
    public.trashnet: [],
    public.dtd: [
        ("Both dtd/labels/train1.txt and", {"train_labels": "labels/train1.txt"}),
        ("Both dtd/labels/val1.txt and", {"val_labels": "labels/val1.txt"}),
    ],
    public.deep_weeds: [
        ("Both labels/train_subset0.csv and", {"train_labels": "labels/train_subset0.csv"}),
        ("Both labels/val_subset0.csv and", {"val_labels": "labels/val_subset0.csv"}),
    ],
    public.oxford_pets: [("which column of annotations/list.txt", {"label_key": "2"})],
    public.ham10000: [("one of lesion_id, image_id, dx,", {"label_key": "dx"})],
    public.elpv: [("which column of labels.csv", {"label_key": "2"})],
    public.omniglot: [(r"path \(Arcadian/character01\)", {"class_from": "path"})],
    public.waterbirds: [
        ("a column split with 0, 1, 2", {"val_rows": "split=1"}),
        ("whose split is 0 or 2 would all be trained on", {"train_rows": "split=0"}),
    ],
    public.covid_ct: [
        ("names files, but no labels.*class_from: last", {"class_from": "last"}),
        ("a pattern there names them all", {"train_labels": "Data-split/*/train*.txt"}),
        ("Both Data-split/COVID/valCT_COVID.txt", {"val_labels": "Data-split/*/val*.txt"}),
    ],
}


@pytest.mark.parametrize("dataset", ADVICE, ids=lambda dataset: dataset.__name__)
def test_following_the_advice_gives_the_right_classes_and_splits(tmp_path, dataset):
    files, keys = dataset(), {}
    for said, advised in ADVICE[dataset]:
        with pytest.raises(NodestageError, match=said):
            opened(tmp_path, files, **keys)
        keys |= advised
    data = opened(tmp_path, files, **keys)
    assert public.mistakes(contents(data, "train"), contents(data, "val"), files) == []


def test_class_from_does_not_make_one_class_of_images_in_no_folder(tmp_path):
    files = {f"images/{n}.jpg": public.image("train", n) for n in (1, 2)}
    with pytest.raises(NodestageError, match=r"images/1\.jpg lies in no class folder"):
        opened(tmp_path, files | {"train.txt": "1.jpg\n2.jpg\n"}, class_from="last")


# What 17b4179 recorded in a checkpoint for each split: a digest of its labels and sizes in order.
RELEASED_DIGESTS = {
    public.gtsrb_on_kaggle: ("f1bdce4ce3639cd6", "391a64b4432fdf71"),
    public.mit_indoor: ("d7a7010db0bbe696", "7ad84bf85b0331ca"),
    public.places365: ("842c0af0dac1b778", "a7855c5ddfe590a4"),
    public.trashnet: ("f27fe97762640559", "088e389870a3ffcd"),
}


@pytest.mark.parametrize("dataset", RELEASED_DIGESTS, ids=lambda dataset: dataset.__name__)
def test_the_samples_are_those_that_the_release_s_checkpoints_expect(tmp_path, dataset):
    data = opened(tmp_path, dataset())
    assert (data.train.digest, data.val.digest) == RELEASED_DIGESTS[dataset]
