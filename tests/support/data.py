"""Small datasets and archives, built on the spot."""

import ctypes
import io
import random
import tarfile
import zipfile

from PIL import Image

from support import write_tree

FILES = {
    "a.txt": b"alpha",
    "empty": b"",
    "deep/er/b.bin": random.Random(0).randbytes(300_000),
    "odd names/世界 #1 100%+[x]?.txt": b"odd",
}


def random_files(count, size, seed=0):
    rng = random.Random(seed)
    return {f"d{n % 7}/f{n:05d}": rng.randbytes(size) for n in range(count)}


def tar_bytes(files, compression=""):
    """A value may be bytes, or a TarInfo's fields for anything but a plain file."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=f"w:{compression}") as tar:
        for name, content in files.items() if isinstance(files, dict) else files:
            member = tarfile.TarInfo(name)
            if isinstance(content, dict):
                for field, value in content.items():
                    setattr(member, field, value)
                content = b""
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zip_bytes(files):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def zstd_bytes(data):
    """Real compression by libzstd, in two frames as parallel compressors write them."""
    library = ctypes.CDLL("libzstd.so.1")
    frames = b""
    for half in (data[: len(data) // 2], data[len(data) // 2 :]):
        room = ctypes.create_string_buffer(len(half) * 2 + 1024)
        sizes = ctypes.c_size_t(len(room)), ctypes.c_size_t(len(half))
        length = library.ZSTD_compress(room, sizes[0], half, sizes[1], 3)
        frames += room.raw[:length]
    return frames


def archive_bytes(files, suffix):
    if suffix == ".zip":
        return zip_bytes(files)
    if suffix == ".tar.zst":
        return zstd_bytes(tar_bytes(files))
    return tar_bytes(files, {".tar": "", ".tgz": "gz"}.get(suffix, suffix[5:]))


def picture(colour, size=(24, 20), kind="PNG", seed=0):
    """Noise around a colour, so that a class is easy to learn and no two images are alike."""
    noise = Image.frombytes("RGB", size, random.Random(seed).randbytes(size[0] * size[1] * 3))
    encoded = io.BytesIO()
    Image.blend(Image.new("RGB", size, colour), noise, 0.4).save(encoded, kind)
    return encoded.getvalue()


def write_pictures(root, train=101, val=11, val_name="val"):
    colours = ("red", "green", "blue")
    files = {
        f"{split}/{colours[n % 3]}/{n}.png": picture(colours[n % 3], seed=n + len(split) * 1000)
        for split, count in (("train", train), (val_name, val))
        for n in range(count)
    }
    return write_tree(root, files)
