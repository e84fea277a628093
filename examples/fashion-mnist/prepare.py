"""Turn Fashion-MNIST's four IDX files into an archive of PNG images in class folders.

Fashion-MNIST is by Zalando Research, under the MIT licence. Debian's `dataset-fashion-mnist`
installs the IDX files. This script needs Pillow, which comes with torchvision.
"""

import argparse
import collections
import gzip
import io
import tarfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split()  # noqa: SIM905
SIDE = 28


def images(folder: Path, prefix: str, per_class: int) -> Iterator[tuple[str, bytes]]:
    pixels = gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
    taken: collections.Counter[int] = collections.Counter()
    for number, label in enumerate(labels):
        taken[label] += 1
        if taken[label] <= per_class:
            png = io.BytesIO()
            start = number * SIDE * SIDE
            Image.frombytes("L", (SIDE, SIDE), pixels[start : start + SIDE * SIDE]).save(png, "PNG")
            yield f"{CLASSES[label]}/{number:05d}.png", png.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path, help="ends in .tar.gz or .tar.xz")
    parser.add_argument("--idx", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--train-per-class", type=int, default=6000)
    parser.add_argument("--val-per-class", type=int, default=1000)
    args = parser.parse_args()
    splits = (("train", "train", args.train_per_class), ("val", "t10k", args.val_per_class))
    with tarfile.open(args.archive, f"w:{args.archive.suffix[1:]}") as tar:
        for split, prefix, per_class in splits:
            for name, png in images(args.idx, prefix, per_class):
                member = tarfile.TarInfo(f"{split}/{name}")
                member.size = len(png)
                tar.addfile(member, io.BytesIO(png))


if __name__ == "__main__":
    main()
