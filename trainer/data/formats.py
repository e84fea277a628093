"""Formats that the trainer knows and does not read, with what to do about each."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from nodestage.node.archives.sniffing import describe_mistake
from nodestage.trainer.data.tree import Folder

_CONVERT = "Convert them to JPEG or PNG"
_EXPORT = "Write its images into a folder for each class, or train with a script of your own"
_IMAGES = {
    "gif": "GIF",
    "avif": "AVIF",
    "heic|heif|hif": "HEIC",
    "jxl": "JPEG XL",
    "j2k|jpx|jpf": "JPEG 2000 without the suffix .jp2",
    "dcm|dicom": "DICOM",
    "nii|nii.gz": "NIfTI",
    "fits?": "FITS",
    "exr|hdr": "HDR",
    "cr2|cr3|nef|arw|dng|orf|raf|rw2": "camera raw",
    "svg|psd|tga|pcx|svs|ndpi": "a format that DALI does not decode",
}
_IMAGE_NAMES = {re.compile(rf".*\.({end})", re.I | re.S): kind for end, kind in _IMAGES.items()}
_IMAGE_HEAD = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftyp(avif|hei|mif1)|.{128}DICM", re.S
)
_DATASETS = {
    r"data_batch_\d+(\.bin)?|cifar-100-(python|binary)": f"one of CIFAR's batches. {_EXPORT}",
    r".*idx\d-ubyte(\.gz)?": f"MNIST's IDX format. {_EXPORT}",
    r".*\.rec": f"MXNet's RecordIO. {_EXPORT}",
    r".*\.l?mdb": f"an LMDB database. {_EXPORT}",
    r".*\.(h5|hdf5?)": f"HDF5. {_EXPORT}",
    r".*\.np[yz]": f"a NumPy array. {_EXPORT}",
    r".*\.(pkl|pickle|p|pt)": f"a pickle. {_EXPORT}",
    r".*\.mat": f"a MATLAB file. {_EXPORT}",
    r".*\.beton": f"FFCV's format. {_EXPORT}",
    r".*\.mds(\.zstd)?": f"MosaicML's MDS format. {_EXPORT}",
    r".*\.array_record.*": f"ArrayRecord. {_EXPORT}",
    r".*\.arrow": "an Arrow file of Hugging Face's. Save the dataset with `to_parquet`",
    r".*\.parquet": "Parquet with no column of encoded images. If it has URLs, download them first",
    r".*\.(zip|tar|t?gz|7z)\.(\d{3}|(part.?)?a[a-z])|.*\.z01": (
        "a part of a split archive. Name the parts in `source`, with `unpack: always`"
    ),
    r".*\.(zip|tzst|zstd?)": "an archive. For archives inside the dataset, set `unpack: nested`",
    r".*\.(7z|rar)": "a 7z or RAR archive. Unpack it, or pack it again as a tar",
}
_LABEL_FILE = re.compile(
    r".*\.(xlsx?|ods)"
    r"|.*(label|anno|split|list|truth|setid|train|test|val).*\.(mat|np[yz]|pkl|pickle|h5|xml|(csv|tsv|txt|jsonl?)\.(gz|zip))",
    re.IGNORECASE,
)
_LOOKED_AT = 2000  # files, for an error's message


def skipped_image(name: str) -> str | None:
    """The format that a file's name shows, if it is one of images that the trainer skips."""
    return next((kind for pattern, kind in _IMAGE_NAMES.items() if pattern.fullmatch(name)), None)


def is_misnamed_image(folder: Folder, name: str) -> bool:
    """Whether a file that is not named like an image begins like one."""
    return bool(_IMAGE_HEAD.match(folder.read(name, 132)))


def describe_contents(folder: Folder) -> str:
    """For an error's message: what a folder holds, and what to do if that is a known format."""
    while not folder.files and len(folder.folders) == 1:
        (folder,) = folder.folders.values()
    names = sorted([*folder.folders, *itertools.islice(folder.files, 8)])[:8]
    more = len(folder.folders) + len(folder.files) - len(names)
    shown = ", ".join(names) + f" and {more:,} more" * bool(more)
    return f"{folder if folder.path else 'It'} holds {shown or 'nothing'}.{_known_format(folder)}"


def _known_format(top: Folder) -> str:
    every = ((f, name) for f in top.walk(open_tars=False) for name in f.other_names())
    files = list(itertools.islice(every, _LOOKED_AT))
    for pattern, what in _DATASETS.items():
        for folder, name in files:
            if re.fullmatch(pattern, name, re.I) or re.fullmatch(pattern, folder.name, re.I):
                head = folder.read(name, 64)
                return f" {folder.path}{name} is {(head and describe_mistake(head)) or what}."
    for folder, name in files[:100]:
        if kind := skipped_image(name):
            return f" Images such as {folder.path}{name} are in {kind}. {_CONVERT}."
        if is_misnamed_image(folder, name):
            return f" Images such as {folder.path}{name} lack an image's suffix. Rename them."
        if "." not in name and folder.read(name, 4) == b"PK\3\4":
            return f" {folder.path}{name} is a zip archive. Set `unpack: always` for the dataset."
    return ""


def unread_label_files(root: Folder) -> Iterator[str]:
    """The paths of files that look like labels or splits, in formats that are not read."""
    for folder in root.walk(open_tars=False):
        names = [*itertools.islice(folder.other_names(), 21)]
        if len(names) <= 20 and len(folder.parent.folders if folder.parent else ()) < 10:
            yield from (folder.path + name for name in names if _LABEL_FILE.fullmatch(name))
