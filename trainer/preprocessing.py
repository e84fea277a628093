"""The settings of the loader: what it does to an image, and with which resources."""

from __future__ import annotations

from dataclasses import dataclass

# Up to this side, an image has too few pixels to spare for ImageNet's harsh crops.
_SMALL_SIDE = 64
# Each of the GPU decoder's threads sets aside 16 MiB on the device and as much pinned memory.
_MOST_GPU_THREADS = 16


@dataclass(frozen=True)
class Tuning:
    """The settings that change the loader's speed, but not what it yields."""

    threads: int
    gpu: int | None = None
    prefetch: int = 2
    decode_on_cpu: bool = False

    @classmethod
    def of(
        cls, threads: int | None, cpus: int, gpu: int | None, prefetch: int, decode: str
    ) -> Tuning:
        """Resolve the job's keys. The rank's `cpus` decide the threads, unless those are given."""
        on_gpu = gpu is not None and decode != "cpu"
        usual = min(cpus, _MOST_GPU_THREADS) if on_gpu else cpus
        return cls(threads or usual, gpu, prefetch, not on_gpu)

    @property
    def decodes_on_gpu(self) -> bool:
        return self.gpu is not None and not self.decode_on_cpu


@dataclass(frozen=True)
class Preprocessing:
    """How an image is scaled, cropped and normalised."""

    size: int
    flip: bool = True
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    # For validation: the centre's fraction of the side, and how the image is scaled before that.
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"
    squash: bool = False

    @property
    def small(self) -> bool:
        return self.size <= _SMALL_SIDE

    @property
    def scaled_side(self) -> int:
        """The side to which validation scales an image before it takes the centre."""
        side = int(self.size / self.crop_fraction + 1e-6)  # rounded down, as timm does
        return self.size if self.small else max(side, self.size)
