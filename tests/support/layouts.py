"""Image datasets in the layouts that people download, and a look at what the trainer finds."""

import io
import json
import random
import struct

from nodestage.trainer.data.dataset import Collective, DataRequest, open_data
from nodestage.trainer.data.local import DatasetFolder
from nodestage.trainer.data.samples import DataKeys
from support import write_tree


def marked(text):
    """Passes the quick check for a JPEG, and says which image it is."""
    return b"\xff\xd8\xff" + text.encode() + b"\xff\xd9"


def noise(colour, seed, side=12):
    """A PPM, whose bytes depend on no library's version."""
    rng = random.Random(seed)
    pixels = (rng.randrange(100) + 150 * (n % 3 == colour) for n in range(3 * side * side))
    return b"P6 %d %d 255\n" % (side, side) + bytes(pixels)


def _varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number, content):
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def example(features):
    def feature(value):
        if isinstance(value, bytes):
            return _field(1, _field(1, value))
        if isinstance(value, float):
            return _field(2, _field(1, struct.pack("<f", value)))
        values = value if isinstance(value, list) else [value]
        return _field(3, _field(1, b"".join(map(_varint, values))))

    entries = (_field(1, k.encode()) + _field(2, feature(v)) for k, v in features.items())
    return _field(1, b"".join(_field(1, entry) for entry in entries))


def tfrecord(pairs, image_key="image/encoded", label_key="image/class/label"):
    """Framed by TensorBoard's writer, with TensorFlow's checksums."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    writer = RecordWriter(file := io.BytesIO())
    for image, label in pairs:
        writer.write(example({"image/height": 9, image_key: image, label_key: label, "w": 0.5}))
    return file.getvalue()


def devkit(wnids, truth):
    """The files of ILSVRC2012's devkit. `wnids` are in its own order; `truth` counts from 1."""
    import numpy as np
    import scipy.io

    fields = [(name, "O") for name in ("ILSVRC2012_ID", "WNID", "words", "children")]
    rows = [(n, wnid, "a, b", np.zeros((0, 0))) for n, wnid in enumerate(wnids, 1)]
    meta = io.BytesIO()
    scipy.io.savemat(meta, {"synsets": np.array(rows, fields)[:, None]}, do_compression=True)
    data = "ILSVRC2012_devkit_t12/data"
    return {
        f"{data}/meta.mat": meta.getvalue(),
        f"{data}/ILSVRC2012_validation_ground_truth.txt": b"".join(b"%d\n" % n for n in truth),
    }


def parquet(columns, names=None):
    """A Parquet file. With `names`, its `label` is a ClassLabel as Hugging Face writes it."""
    import pyarrow
    import pyarrow.parquet

    table = pyarrow.table(columns)
    if names:
        features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
        info = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": info})
    pyarrow.parquet.write_table(table, file := io.BytesIO(), compression="zstd")
    return file.getvalue()


def under(folder, files):
    return {f"{folder}/{path}": content for path, content in files.items()}


class Listener(Collective):
    def __init__(self):
        self.said = []

    def say(self, text):
        self.said.append(text)


def opened(root, files=None, *, val=None, company=None, partitioned=False, **keys):
    if files:
        write_tree(root, files)
    choices = DataKeys(**{key: keys.pop(key) for key in vars(DataKeys()) if key in keys})
    wanted = DataRequest(
        DatasetFolder(root, partitioned), val and DatasetFolder(val), choices=choices, **keys
    )
    return open_data(wanted, company or Listener())


def contents(data, split):
    """Each sample's mark and its class's name, in order."""
    import numpy as np

    index = getattr(data, split) and getattr(data, split).index
    if index is None:
        return None
    labels = index.labels(np.arange(len(index)))
    return [(index.read(n)[3:-2].decode(), data.classes[c]) for n, c in enumerate(labels)]
