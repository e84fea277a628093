"""What is done to an image before the model sees it, and how fast."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nodestage.trainer.data.index import Ints
from nodestage.trainer.order import uniforms

# Up to this side, an image has too few pixels to spare for ImageNet's harsh crops.
_SMALL_SIDE = 64
LEAST_AREA = 0.08  # of those crops
# Each of the GPU decoder's threads sets aside 16 MiB on the device and as much pinned memory.
_MOST_GPU_THREADS = 16


@dataclass(frozen=True)
class Tuning:
    """What changes the loader's speed, and not what it yields."""

    threads: int
    gpu: int | None = None
    prefetch: int = 2
    decode_on_cpu: bool = False

    @classmethod
    def of(
        cls, threads: int | None, cpus: int, gpu: int | None, prefetch: int, decode: str
    ) -> Tuning:
        """`cpus` is the rank's share, which decides the threads unless they are given."""
        on_gpu = gpu is not None and decode != "cpu"
        usual = min(cpus, _MOST_GPU_THREADS) if on_gpu else cpus
        return cls(threads or usual, gpu, prefetch, not on_gpu)

    @property
    def decodes_on_gpu(self) -> bool:
        return self.gpu is not None and not self.decode_on_cpu


@dataclass(frozen=True)
class Preprocessing:
    size: int
    flip: bool = True
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    # For validation: the centre's share of the side, and how the image is scaled before that.
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"
    squash: bool = False

    @property
    def small(self) -> bool:
        return self.size <= _SMALL_SIDE

    @property
    def scaled_side(self) -> int:
        side = int(self.size / self.crop_fraction + 1e-6)  # rounded down, as timm does
        return self.size if self.small else max(side, self.size)

    def draw(self, seed: int, epoch: int, samples: Ints) -> NDArray[np.float32]:
        """Per sample: the crop's share of the area, its aspect ratio, its place, and a mirror."""
        area, aspect, x, y, mirror = uniforms(seed, epoch, samples, 5)
        least_area, widest = (0.85, 1.1) if self.small else (LEAST_AREA, 4 / 3)
        columns = (
            least_area + (1 - least_area) * area,
            widest ** (2 * aspect - 1),
            x,
            y,
            (mirror < 0.5) & self.flip,
        )
        return np.stack(columns, axis=1).astype(np.float32)
