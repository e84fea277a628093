"""Fashion-MNIST as WebDataset shards, from Debian's `dataset-fashion-mnist`."""

import random
import runpy
from pathlib import Path

from support import ROOT
from support.data import tar_bytes

_IDX = Path("/usr/share/datasets/fashion-mnist")
_SHARDS = 720  # for training


def fashion_shards(train_per_class, val_per_class, by_class=False):
    prepare, files = runpy.run_path(str(ROOT / "examples/fashion-mnist/prepare.py")), {}
    per_shard = -(-10 * train_per_class // _SHARDS)
    for split, prefix, count in ("train", "train", train_per_class), ("val", "t10k", val_per_class):
        images = sorted(prepare["images"](_IDX, prefix, count))
        if not by_class:
            random.Random(0).shuffle(images)
        for start in range(0, len(images), per_shard):
            members = {}
            for path, png in images[start : start + per_shard]:
                label, name = prepare["CLASSES"].index(Path(path).parent.name), Path(path).stem
                members |= {f"{name}.png": png, f"{name}.cls": b"%d" % label}
            files[f"{split}/{start // per_shard:04d}.tar"] = tar_bytes(members)
    return files
