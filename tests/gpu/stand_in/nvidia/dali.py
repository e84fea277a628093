"""A stand-in for the parts of DALI that the trainer calls, made of Pillow and torch.

With it, all of the trainer's own code runs on a machine that has no DALI. It works on the CPU, one
batch at a time, and copies the result to the pipeline's GPU. It says nothing about DALI itself.
"""

import io
import itertools
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image, ImageOps

__version__ = "stand-in"


class Node:
    """An operator's output. `compute(inputs)` gives one value for each sample of the batch."""

    def __init__(self, compute):
        self.compute = compute

    def gpu(self):
        return self


class Pipeline:
    current = None

    def __init__(self, batch_size, num_threads, device_id, **_):
        self._most_samples, self._gpu, self.source = batch_size, device_id, list

    def __enter__(self):
        Pipeline.current = self
        return self

    def __exit__(self, *_):
        Pipeline.current = None

    def set_outputs(self, output):
        self._output = output

    def build(self):
        pass

    def run(self, **named):
        samples = self._output.compute({**dict(enumerate(self.source())), **named})
        assert 0 < len(samples) <= self._most_samples

        def as_tensor():
            batch = torch.from_numpy(np.stack(samples))
            return batch if self._gpu is None else batch.cuda(self._gpu)

        return [SimpleNamespace(as_tensor=as_tensor, as_array=lambda: np.stack(samples))]


def _external_source(source=None, *, num_outputs=None, name=None, **_):
    if name:
        return Node(lambda inputs: inputs[name])
    Pipeline.current.source = source
    return [Node(lambda inputs, n=n: inputs[n]) for n in range(num_outputs)]


def _operator(function):
    """Make an operator of a function of one sample. Any of its arguments may be a node."""

    def operator(*arguments, **options):
        def compute(inputs):
            def column(given):
                return given.compute(inputs) if isinstance(given, Node) else itertools.repeat(given)

            rows = zip(*map(column, [*arguments, *options.values()]), strict=False)
            n = len(arguments)
            return [function(*row[:n], **dict(zip(options, row[n:], strict=True))) for row in rows]

        return Node(compute)

    return operator


def _decode(encoded, **_):
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))).convert("RGB")
    except OSError as error:
        raise RuntimeError(error) from None


def _slice(image, anchor, extent, **_):
    return image.crop([*anchor.tolist(), *(anchor + extent).tolist()])


def _resize(image, *, size=None, resize_shorter=None, interp_type=Image.BILINEAR):
    wanted = size or [round(side * resize_shorter / min(image.size)) for side in image.size]
    return image.resize(wanted, interp_type)


def _crop_mirror_normalize(image, *, crop, mirror, mean, std, dtype, output_layout):
    (height, width), pixels = crop, np.asarray(image)
    top, left = (image.height - height + 1) // 2, (image.width - width + 1) // 2
    centre = pixels[top : top + height, left : left + width][:, :: -1 if mirror else 1]
    normalised = ((centre - mean) / std).astype(dtype)
    return np.ascontiguousarray(normalised.transpose(["HWC".index(a) for a in output_layout]))


fn = SimpleNamespace(
    external_source=_external_source,
    peek_image_shape=_operator(lambda encoded: (*_decode(encoded).size[::-1], 3)),
    decoders=SimpleNamespace(
        image=_operator(_decode),
        image_slice=_operator(lambda encoded, *crop, **_: _slice(_decode(encoded), *crop)),
    ),
    slice=_operator(_slice),
    resize=_operator(_resize),
    crop_mirror_normalize=_operator(_crop_mirror_normalize),
)
tensors = SimpleNamespace(TensorCPU=bytes, TensorListCPU=lambda samples, **_: samples)
types = SimpleNamespace(
    RGB="RGB",
    FLOAT=np.float32,
    INTERP_LINEAR=Image.BILINEAR,
    INTERP_CUBIC=Image.BICUBIC,
    INTERP_LANCZOS3=Image.LANCZOS,
    INTERP_NN=Image.NEAREST,
)
