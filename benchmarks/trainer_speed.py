"""The trainer beside its peers: `python benchmarks/trainer_speed.py [--photos FOLDER] [NAME...]`.

It needs no pytest, and `checkpoint` and `steps` need only torch and torchvision. It uses a GPU if
there is one. Figures are printed, and go into results.json, or the copy of it that RESULTS names.
"""

import argparse
import importlib.util
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from pathlib import Path

import feed_speed
import numpy as np
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from nodestage.protocol.timing import Timing
from nodestage.trainer import state
from nodestage.trainer.data.dataset import Collective, DataRequest, open_data
from nodestage.trainer.data.local import DatasetFolder
from nodestage.trainer.group import RankGroup
from nodestage.trainer.learner import Learner
from nodestage.trainer.order import Batch, SampleOrder
from nodestage.trainer.preprocessing import Preprocessing
from nodestage.trainer.reader import Reader
from nodestage.trainer.recipe import Position
from nodestage.trainer.saver import Saver
from nodestage.trainer.signature import DataSignature

RESULTS = Path(os.environ.get("RESULTS") or Path(__file__).with_name("results.json"))
REPEATS = int(os.environ.get("REPEATS", "5"))
CORES = len(os.sched_getaffinity(0))
CUDA = torch.cuda.is_available()
BATCH = 64
CAP_BYTES_PER_S = 200e6 / 8


def race(runners):
    """In turn, so that a noisy minute hurts all alike."""
    found = {name: [] for name in runners}
    for _, (name, run) in itertools.product(range(REPEATS), runners.items()):
        found[name].append(run())
    return found


def per_second(take, batches):
    def run():
        for _ in range(2 * CORES + 2):  # what was prepared while the others ran does not count
            take()
        began = time.perf_counter()
        for _ in range(batches):
            take()
        CUDA and torch.cuda.synchronize()
        rate = batches * BATCH / (time.perf_counter() - began)
        time.sleep(1)  # until it has stopped working ahead
        return rate

    return run


def endless(iterable):
    return itertools.chain.from_iterable(itertools.repeat(iterable)).__next__


def class_folders(photos, work):
    """Links to the photos, often enough that the turn of an epoch is as rare as in real work."""
    found = sorted(p.resolve() for p in photos.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
    for n, photo in enumerate(found[:5000] * -(-5000 // len(found))):
        (folder := work / f"photos/{n % 10}").mkdir(parents=True, exist_ok=True)
        (folder / f"{n}.jpg").symlink_to(photo)
    return work / "photos"


def dali(graph):
    from nvidia.dali import Pipeline

    pipeline = Pipeline(BATCH, CORES, 0 if CUDA else None, exec_dynamic=True)
    with pipeline:
        pipeline.set_outputs(*graph())
    return pipeline.run


def images(photos, work):
    """Images/s with training augmentation at 224 px."""
    from nvidia.dali import fn, types

    from nodestage.trainer import ImageLoader

    folder, usual = class_folders(photos, work), Preprocessing(224)

    def own_reader():
        encoded, labels = fn.readers.file(file_root=str(folder), random_shuffle=True)
        if CUDA:  # whole images, as the trainer decodes them there
            crops = fn.random_resized_crop(fn.decoders.image(encoded, device="mixed"), size=224)
        else:
            crops = fn.resize(fn.decoders.image_random_crop(encoded), size=[224, 224])
        return labels, fn.crop_mirror_normalize(
            crops,
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in usual.mean],
            std=[255 * value for value in usual.std],
            dtype=types.FLOAT,
        )

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(usual.mean, usual.std)]
    dataset = torchvision.datasets.ImageFolder(folder, transforms.Compose(steps))
    options = {"num_workers": CORES, "persistent_workers": True, "pin_memory": CUDA}
    takers = {"DataLoader": endless(torch.utils.data.DataLoader(dataset, BATCH, True, **options))}
    takers["DataLoader"]()  # its workers are forked before DALI has threads
    takers["DALI's reader"] = dali(own_reader)
    for name, side in (("nodestage", None), ("shrunk", 256)):
        began = time.perf_counter()
        loader = ImageLoader(folder, batch_size=BATCH, shrink=side, loader_threads=CORES)
        takers[name] = endless(loader)
    shrinking = len(dataset) / (time.perf_counter() - began)
    found = race({name: per_second(take, 10 * CORES) for name, take in takers.items()})
    return {**found, "shrinking once": [shrinking]}


def shards(photos, work):
    """Samples/s into DALI, which looks at each one's header and does not decode it."""
    from nvidia.dali import fn

    from nodestage.trainer.pipeline import as_batch

    folder = class_folders(photos, work)
    (work / "shards").mkdir()
    for part in folder.iterdir():
        with tarfile.open(work / f"shards/train-0{part.name}.tar", "w", dereference=True) as tar:
            for photo in part.iterdir():
                tar.add(photo, photo.name)
                label = tarfile.TarInfo(f"{photo.stem}.cls")
                label.size = 1
                tar.addfile(label, io.BytesIO(part.name.encode()))
    # Copies, so that the processor's cache serves the peer no better than it serves the shards.
    for photo in folder.glob("*/*"):
        content = photo.read_bytes()
        photo.unlink()
        photo.write_bytes(content)
    os.sync()

    def ours(dataset):
        index = open_data(DataRequest(DatasetFolder(dataset)), Collective()).train.index
        reader, fed = Reader(index, SampleOrder(len(index), BATCH, 0).training(0, 0, 1, 1)), []

        def feed():
            fed.append(reader.take())
            return as_batch(fed[-1].images)

        run = dali(lambda: [fn.peek_image_shape(fn.external_source(feed, no_copy=True))])
        return lambda: (run(), index.labels(fed[0].batch.samples), reader.recycle(fed.pop(0)))

    def own_reader():
        encoded, labels = fn.readers.file(file_root=str(folder), shuffle_after_epoch=True)
        return fn.peek_image_shape(encoded), labels

    takers = {"shards": ours(work / "shards"), "files": ours(folder)}
    takers["DALI's reader"] = dali(own_reader)
    return race({name: per_second(take, 300) for name, take in takers.items()})


class Resnet50:
    """Training on one synthetic batch."""

    layout = torch.channels_last if CUDA else torch.contiguous_format

    def __init__(self):
        if not torch.distributed.is_initialized():
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", RANK="0", WORLD_SIZE="1")
            Resnet50.group = RankGroup(Position(), CUDA, Timing())
        group, size = self.group, 256 if CUDA else 2
        model = torchvision.models.resnet50().to(group.device, memory_format=self.layout)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        self.parts = model, optimizer, group.scaler
        self.learner = Learner(model, optimizer, group)
        pixels = torch.rand(size, 3, 224, 224).to(group.device, memory_format=self.layout)
        labels = torch.zeros(size, dtype=torch.long, device=group.device)
        self.taken = pixels, labels, Batch(0, np.arange(size), size, size)

    def step(self):
        self.learner.step(lambda: self.taken, 0.01)
        CUDA and torch.cuda.synchronize()


class Capped(io.RawIOBase):
    """A file behind a link of 200 Mbit/s."""

    def __init__(self, path):
        self.file, self.began, self.written = path.open("wb"), time.perf_counter(), 0

    def write(self, data):
        self.written += (size := self.file.write(data))
        time.sleep(max(0, self.began + self.written / CAP_BYTES_PER_S - time.perf_counter()))
        return size


def checkpoint(photos, work):
    """Seconds for which training stands still, for ResNet-50 with its momentum."""
    training, saver, numbers = Resnet50(), Saver(work), itertools.count()
    progress = state.TrainerState(
        DataSignature([f"n{n:08d}" for n in range(1000)], 256, 5005, []), "sgd"
    )
    training.step()
    saver.preallocate(state.tensors_of(*training.parts))

    def pause(save):
        def run():
            training.step()
            began = time.perf_counter()
            save()
            seconds = time.perf_counter() - began
            saver.wait()
            return seconds

        return run

    def directly():
        torch.save(state.tensors_of(*training.parts), Capped(work / "capped.pt"))

    def ours():
        saver.save([f"step-{next(numbers)}"], state.files_of(progress, *training.parts))

    def locally():
        torch.save(state.tensors_of(*training.parts), work / f"local-{next(numbers)}.pt")

    found = {"to output directly": [pause(directly)()]}
    uploading = threading.Thread(target=directly)  # an earlier checkpoint is on its way meanwhile
    uploading.start()
    found |= race({"nodestage": pause(ours), "torch.save locally": pause(locally)})
    uploading.join()
    return found


def steps(photos, work):
    """Images/s of ResNet-50 on synthetic input: what the loader has to keep up with."""
    training = Resnet50()

    def run():
        for _ in range(20 if CUDA else 2):
            training.step()
        return training.learner.stopwatch.speed(0, "").images_per_s

    run()
    return race({"nodestage": run})


OPEN_INDEX = """
import itertools, json, re, sys, time
from pathlib import Path
from nodestage.trainer.data.dataset import Collective, DataRequest, open_data
from nodestage.trainer.data.local import DatasetFolder
from nodestage.trainer.order import SampleOrder

def memory_mb(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 976.6

before_mb, began = memory_mb("VmRSS"), time.perf_counter()
index = open_data(DataRequest(DatasetFolder(Path(sys.argv[1]))), Collective()).train.index
seconds = time.perf_counter() - began
order = SampleOrder(len(index), len(index) // 100, 0)
for batch in itertools.islice(order.training(0, 0, 32, 1), 101):
    index.locate(batch.samples), index.labels(batch.samples)
print(json.dumps([seconds, memory_mb("VmHWM") - before_mb]))
"""


def index(photos, work):
    """Seconds to open 1.28 million samples, and a rank's peak memory for them into epoch 2."""
    for name in ("entry.json", "lease"):  # as in a node's cache
        (work / name).touch()
    for wnid in (f"n{n:08d}" for n in range(1000)):
        (folder := work / "data/train" / wnid).mkdir(parents=True)
        Image.new("L", (8, 8)).save(first := f"{folder}/{wnid}_0.JPEG")
        for n in range(1, 1281):
            os.link(first, f"{folder}/{wnid}_{n}.JPEG")

    def opened():
        return json.loads(
            subprocess.check_output([sys.executable, "-c", OPEN_INDEX, work / "data"])
        )

    def scan():
        began = time.perf_counter()
        torchvision.datasets.ImageFolder(work / "data/train")
        return time.perf_counter() - began

    (building_s, building_mb), (_, megabytes) = opened(), opened()
    found = race({"nodestage": lambda: opened()[0], "ImageFolder": scan})
    return {**found, "MB": [megabytes], "building once": [building_s], "MB building": [building_mb]}


def feed(photos, work):
    """Images/s and CPU time of the training feed, beside the released feed."""
    return feed_speed.compare(photos, work)


def main():
    benchmarks = {each.__name__: each for each in (checkpoint, steps, index, images, shards, feed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="a folder of real JPEGs, such as ImageNet's")
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(benchmarks)}")
    arguments = parser.parse_args()
    has_dali = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")
    for name in arguments.names or benchmarks:
        if name in ("images", "shards", "feed") and not has_dali:
            print(f"{name}: not measured, as it needs DALI")
            continue
        if name in ("images", "shards") and not arguments.photos:
            print(f"{name}: not measured, as it needs --photos")
            continue
        with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as work:
            found = benchmarks[name](arguments.photos, Path(work))
        key = f"trainer_{name}" + (f"[{torch.cuda.get_device_name()}]" if CUDA else "")
        results = json.loads(RESULTS.read_text())
        results[key] = {what: [round(v, 4) for v in values] for what, values in found.items()}
        lines = (f" {json.dumps(key)}: {json.dumps(results[key])}" for key in sorted(results))
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        print(key, {what: statistics.median(values) for what, values in results[key].items()})


if __name__ == "__main__":
    main()
