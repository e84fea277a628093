"""Compares the training feed with the released one: `python benchmarks/feed_speed.py`.

Each version runs in a process of its own, through the public `ImageLoader`, and they take turns.
"""

import argparse
import contextlib
import inspect
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "17b4179"
REPEATS = int(os.environ.get("REPEATS", "5"))
BATCH, SAMPLES, TURN_S = 256, 5120, 1.0
# For each case: the dataset, the image size, and whether the images are decoded.
CASES = {
    "files": ("files", 224, False),
    "shards": ("shards", 224, False),
    "thumbnails": ("thumbnails", 32, False),
    "files, decoded": ("files", 224, True),
    "thumbnails, decoded": ("thumbnails", 32, True),
}


def leave_out_pixel_work():
    """Replace decoding, resizing and normalising, which a GPU would do, in DALI's own module.

    The graph still receives every encoded image, crop and mirror, and yields each crop's corner.
    """
    from nvidia.dali import fn

    def keep(*nodes):
        for node in nodes:  # DALI prunes whatever nothing uses
            fn._shape(node, preserve=True)

    def image_slice(encoded, anchor, extent, **_):
        keep(encoded, extent)
        return anchor

    def normalise(crops, mirror, **_):
        keep(mirror)
        return crops

    fn.decoders.image_slice, fn.crop_mirror_normalize = image_slice, normalise
    fn.resize = lambda crops, **_: crops


def serve():
    """Answer each line of input: a case with checksums of its first epoch, else a timed turn."""
    from nvidia.dali import fn

    from nodestage.trainer import ImageLoader

    assert inspect.getfile(ImageLoader).startswith(os.environ["PYTHONPATH"])
    answers, sys.stdout = sys.stdout, sys.stderr
    real = fn.decoders.image_slice, fn.resize, fn.crop_mirror_normalize
    for line in sys.stdin:
        if line.strip():
            folder, size, decoded = json.loads(line)
            fn.decoders.image_slice, fn.resize, fn.crop_mirror_normalize = real
            decoded or leave_out_pixel_work()
            loader = ImageLoader(folder, batch_size=BATCH, image_size=size, device="cpu")
            answer = [zlib.crc32(tensor.numpy()) for batch in loader for tensor in batch]
            batches = itertools.chain.from_iterable(itertools.repeat(loader))
        else:
            answer = one_turn(batches, decoded)
        wait_until_idle()
        print(json.dumps(answer), file=answers, flush=True)


def cpu_seconds():
    """The CPU time of this process and of its living children, which have one thread each."""
    children = [
        pid
        for tasks in Path("/proc/self/task").glob("*/children")
        for pid in tasks.read_text().split()
    ]
    nanoseconds = (int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in children)
    return time.process_time() + sum(nanoseconds) / 1e9


def wait_until_idle():
    """Wait until the loader has stopped working ahead, which would slow the other version."""
    before = 0
    while (now := cpu_seconds()) - before > 0.005:
        before = now
        time.sleep(0.1)


def one_turn(batches, decoded):
    """Images a second, and microseconds of CPU for each."""
    # What was prepared while the other version ran does not count.
    for _ in range(3 if decoded else 8):
        next(batches)
    began, cpu_began, images = time.perf_counter(), cpu_seconds(), 0
    while (seconds := time.perf_counter() - began) < TURN_S:
        images += len(next(batches).labels)
    return images / seconds, 1e6 * (cpu_seconds() - cpu_began) / images


@contextlib.contextmanager
def version(checkout, tree):
    """Start `serve` on the code of a checkout, and yield a function that asks it."""
    (package := tree / "nodestage").mkdir(parents=True)
    for part in (*(checkout / "src/nodestage").iterdir(), checkout / "trainer"):
        (package / part.name).symlink_to(part)
    env, pipe = {**os.environ, "PYTHONPATH": str(tree)}, subprocess.PIPE
    command = [sys.executable, __file__, "--serve"]
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as process:

        def ask(line=""):
            print(line, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def jpeg(width, height, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def write_datasets(photos, work):
    """Write the same photos as files and as tar shards, and 32 px images as files."""
    if photos:
        found = sorted(p for p in photos.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
        large = [path.read_bytes() for path in found[:SAMPLES]]
    else:  # noise of the size of ImageNet's photos, in pixels and in bytes
        large = [jpeg(500 - n, 375, n) for n in range(50)]
    small = [jpeg(32, 32, n) for n in range(50)]
    for name, images in (("files", large), ("thumbnails", small)):
        for n in range(SAMPLES):
            (folder := work / name / f"{n % 10}").mkdir(parents=True, exist_ok=True)
            (folder / f"{n}.jpg").write_bytes(images[n % len(images)])
    (work / "shards").mkdir()
    for folder in (work / "files").iterdir():
        with tarfile.open(work / f"shards/train-0{folder.name}.tar", "w") as tar:
            for photo in folder.iterdir():
                tar.add(photo, photo.name)
                label = tarfile.TarInfo(f"{photo.stem}.cls")
                label.size = 1
                tar.addfile(label, io.BytesIO(folder.name.encode()))
    os.sync()


def compare(photos, work):
    """For each case and version, the images/s and the CPU microseconds an image of each turn.

    The target, without decoding, is three times the released images/s.
    """
    write_datasets(photos, work)
    (released := work / "released").mkdir()
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "src", "trainer"])
    subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
    found = {}
    with version(released, work / "old") as old, version(ROOT, work / "new") as new:
        versions = {"released": old, "nodestage": new}
        for case, (dataset, *options) in CASES.items():
            line = json.dumps([str(work / dataset), *options])
            assert old(line) == new(line), f"{case}: the versions' first epochs differ"
            for _, (name, ask) in itertools.product(range(REPEATS), versions.items()):
                rate, cpu_us = ask()
                found.setdefault(f"{case}: {name}", []).append(rate)
                found.setdefault(f"{case}: {name}, CPU us", []).append(cpu_us)
            rates, cpu = (
                [statistics.median(found[f"{case}: {name}{unit}"]) for name in versions]
                for unit in ("", ", CPU us")
            )
            print(
                f"{case}: {rates[0]:,.0f} -> {rates[1]:,.0f} images/s, {rates[1] / rates[0]:.2f}x; "
                f"{cpu[0]:.0f} -> {cpu[1]:.0f} us of CPU an image, {cpu[0] / cpu[1]:.2f}x",
                flush=True,
            )
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of real JPEGs, such as ImageNet's")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve()
    else:
        with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as work:
            compare(arguments.photos, Path(work))
