"""What the installed torch and DALI were built for, read from their files.

Importing torch would take seconds, and much of the agent's memory.
"""

from __future__ import annotations

import contextlib
import importlib.util
import mmap
import re
from dataclasses import dataclass, field
from pathlib import Path

from nodestage.system.gpus import Version

# What `torch.cuda.get_arch_list` splits: one C string in libtorch_python.so.
_ARCHITECTURES = re.compile(rb"\0(sm_\d+[a-z]?(?: (?:sm|compute)_\d+[a-z]?)*)\0")


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: Version | None = None
    rocm: str = ""
    architectures: list[str] = field(default_factory=list)  # such as sm_90; empty if unknown


@dataclass(frozen=True)
class DaliBuild:
    version: str
    cuda: Version | None  # None if unknown


def numbers_of(version: str) -> Version:
    """Return the numbers with which a version begins: (2, 9, 0) of 2.9.0a0+git."""
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


def find_torch(python_path: str, with_architectures: bool) -> TorchBuild | None:
    """Describe the torch that a process with this PYTHONPATH imports, if its files tell."""
    if not (folder := _find_package("torch", python_path)):
        return None
    values = _assignments(folder / "version.py")
    if not values.keys() >= {"__version__", "cuda"}:
        return None
    cuda = numbers_of(values["cuda"]) or None
    library = folder / "lib/libtorch_python.so"
    architectures = _architectures(library) if cuda and with_architectures else []
    return TorchBuild(values["__version__"], cuda, values.get("hip", ""), architectures)


def find_dali(python_path: str) -> DaliBuild | None:
    folder = _find_package("nvidia.dali", python_path)
    if not folder or not (version := _assignments(folder / "__init__.py").get("__version__")):
        return None
    records = folder.parents[1].glob(f"nvidia_dali*_cuda*-{version}*-info")
    majors = {found[1] for each in records if (found := re.search(r"_cuda(\d+)\d-", each.name))}
    return DaliBuild(version, (int(majors.pop()),) if len(majors) == 1 else None)


def _find_package(name: str, python_path: str) -> Path | None:
    for entry in filter(None, python_path.split(":")):
        if (folder := Path(entry, *name.split("."))).joinpath("__init__.py").is_file():
            return folder
    with contextlib.suppress(ImportError):
        if (spec := importlib.util.find_spec(name)) and spec.submodule_search_locations:
            return Path(next(iter(spec.submodule_search_locations)))
    return None


def _assignments(module: Path) -> dict[str, str]:
    """Return a module's names that are set to plain text, or to None, which comes as no text."""
    try:
        source = module.read_text(errors="replace")
    except OSError:
        return {}
    return dict(re.findall(r"""(?m)^(\w+)(?::[^=\n]*)? *= *(?:None|['"]([^'"\n]*)['"])$""", source))


def _architectures(library: Path) -> list[str]:
    with (
        contextlib.suppress(OSError, ValueError),
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content,
    ):
        if len(found := set(_ARCHITECTURES.findall(content))) == 1:
            return str(found.pop().decode()).split()
    return []
