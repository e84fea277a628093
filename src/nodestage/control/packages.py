"""Installing `train.requirements` on this machine, for the nodes' Python, into one archive.

uv does it, because it can resolve for another Python and platform than its own. It installs into
a folder that already holds a record of each package that the nodes have, and so adds only the rest.
"""

from __future__ import annotations

import compileall
import hashlib
import os
import py_compile
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import uv
from packaging.version import InvalidVersion, Version

from nodestage.clusters.local import state_folder
from nodestage.errors import NodestageError, TransientError, explain
from nodestage.protocol.codec import digest, encode
from nodestage.protocol.packages import PYTHON_VARIABLE, NodePython
from nodestage.system.deadline import Deadline
from nodestage.system.files import Lock, private_folder, remove_tree
from nodestage.system.units import format_seconds, format_size

_FORMAT = 1  # of the archive; it is part of the key
LARGEST_BYTES = 2 << 30
_KEPT_S = 30 * 24 * 3600
# These are built for each other and for the nodes' driver, so they are never replaced.
_GPU_STACK = re.compile(
    r"torch(vision|audio)?|(pytorch-)?triton|nvidia-(.+-cu(da)?\d+|(cu|nv|nccl).*)"
)
_GLIBC_MINORS = (17, 28, *range(31, 41))  # that uv has a platform for
_STAND_IN = "nodestage-stand-in"
_SHEBANG = re.compile(rb"\A#!(?:/bin/sh\n'''exec'.*\n' '''|.*python.*)\n")
_NODE_S_PYTHON = f"""#!/bin/sh\n'''exec' "${PYTHON_VARIABLE}" "$0" "$@"\n' '''\n""".encode()


def common_python(nodes: Mapping[str, NodePython]) -> NodePython:
    """Return what all nodes have: the oldest C library, and each package at its oldest."""
    (first_name, first), pythons = next(iter(nodes.items())), list(nodes.values())
    for name, each in nodes.items():
        if (theirs := _kind(each)) != _kind(first):
            raise NodestageError(
                f"`train.requirements` needs one kind of Python on all nodes, and {first_name} has "
                f"{_kind(first)} while {name} has {theirs}. Point `cluster.python` at the same."
            )
    packages = {}
    for name in set(first.packages).intersection(*(each.packages for each in pythons)):
        try:
            packages[name] = min((each.packages[name] for each in pythons), key=Version)
        except InvalidVersion:
            continue  # such as Debian's `2.22.0+dfsg1-1ubuntu`; it counts as absent
    glibc = min(each.glibc for each in pythons if each.glibc) if first.glibc else None
    return replace(first, glibc=glibc, packages=packages)


def _kind(python: NodePython) -> str:
    torch = "with" if "torch" in python.packages else "without"
    return (
        f"{python.version} for {python.machine}{'' if python.glibc else ' and musl'} {torch} torch"
    )


def key_of(requirements: list[str], python: NodePython) -> str:
    return digest([_FORMAT, requirements, encode(replace(python, extras={}))])


def archive_for(requirements: list[str], python: NodePython, limit_s: float) -> tuple[Path, str]:
    """Return the archive, and what was installed for it, which is nothing if it is made already.

    It is kept, so that a job's trials get the same files, which the nodes then have cached.
    """
    key = key_of(requirements, python)
    try:
        state_folder().parent.mkdir(parents=True, exist_ok=True)
        folder = private_folder(private_folder(state_folder()) / "packages")
        with Lock(folder / "lock") as lock:
            if not Deadline(limit_s).wait_for(lock.acquire):
                raise TransientError(f"Another run is installing packages in {folder}. End it.")
            for each in folder.glob("*-*"):
                if each.name.startswith(f"{key}-"):
                    each.touch()
                    return each, ""
                if each.is_dir() or time.time() - each.stat().st_mtime > _KEPT_S:
                    remove_tree(each)
            with tempfile.TemporaryDirectory(prefix="new-", dir=folder) as work:
                added = _install(requirements, python, Path(work), limit_s)
                packed, checksum = _pack(Path(work), python)
                return packed.rename(folder / f"{key}-{checksum}.tar.gz"), added
    except OSError as error:
        doing = f"Cannot install packages in {state_folder()} (NODESTAGE_STATE_DIR moves it)"
        raise explain(error, doing) from error


def _install(requirements: list[str], python: NodePython, work: Path, limit_s: float) -> str:
    """Fill `site` in the folder, and return the packages that it holds."""
    site = work / "site"
    site.mkdir()
    for name, version in python.packages.items():
        _stand_in(site, name, version, python.extras.get(name, []))
    fixed = [f"{n}=={v}" for n, v in python.packages.items() if _GPU_STACK.fullmatch(n)]
    (work / "requirements.txt").write_text("\n".join(requirements), "utf-8")
    (work / "constraints.txt").write_text("\n".join(fixed))
    command = [
        *(uv.find_uv_bin(), "pip", "install", "--quiet", "--color=never", "--link-mode=copy"),
        *("-r", "requirements.txt", "-c", "constraints.txt", "--target", "site"),
        *("--python", sys.executable, "--python-version", python.version),
        *("--python-platform", _platform(python)),
    ]
    try:
        done = subprocess.run(
            command, cwd=work, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit_s
        )
    except subprocess.TimeoutExpired:
        raise NodestageError(
            f"`train.requirements` took over {format_seconds(limit_s)} to install. "
            "Put the packages that have to be compiled in the nodes' own Python or image."
        ) from None
    if done.returncode:
        torch = python.packages.get("torch")
        # Whole lines, since a secret that is cut would not be masked.
        said = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-40:])
        raise NodestageError(
            f"`train.requirements` cannot be installed for the nodes' Python {python.version}:\n"
            f"{said}\n"
            + (f"The nodes' torch {torch} is never replaced. " if torch else "")
            + "Check the names and versions, and that this machine reaches the package index."
        )
    added = []
    for record in sorted(site.glob("*.dist-info")):
        if (record / _STAND_IN).exists():
            remove_tree(record)
        else:
            added.append(record.stem.replace("-", " "))
            (record / "direct_url.json").unlink(missing_ok=True)  # it may hold a token
    if again := [each for each in added if _is_fixed(each.partition(" ")[0], python)]:
        raise NodestageError(
            f"`train.requirements` would bring {again[0]}, beside the nodes' own. Leave it out."
        )
    return ", ".join(added) or "nothing, as the nodes have it all"


def _is_fixed(name: str, python: NodePython) -> bool:
    name = name.lower().replace("_", "-")
    return name in python.packages and bool(_GPU_STACK.fullmatch(name))


def _stand_in(site: Path, name: str, version: str, of_extras: list[str]) -> None:
    """Record a package as installed. Its plain requirements are left out: the nodes meet those."""
    record = site / f"{name.replace('-', '_')}-{Version(version)}.dist-info"
    record.mkdir()
    extras = sorted(set(re.findall(r"extra *== *['\"]([\w.-]+)", " ".join(of_extras))))
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Provides-Extra: {extra}" for extra in extras]
    lines += [f"Requires-Dist: {line}" for line in of_extras]
    (record / "METADATA").write_text("\n".join(lines) + "\n", "utf-8")
    (record / _STAND_IN).touch()
    files = ("METADATA", "RECORD", _STAND_IN)
    (record / "RECORD").write_text("".join(f"{record.name}/{file},,\n" for file in files))


def _platform(python: NodePython) -> str:
    if not python.glibc:
        return f"{python.machine}-unknown-linux-musl"
    minor = max((each for each in _GLIBC_MINORS if (2, each) <= python.glibc), default=17)
    return f"{python.machine}-manylinux_2_{minor}"


def _pack(work: Path, python: NodePython) -> tuple[Path, str]:
    site, packed = work / "site", work / "packed"
    size_bytes = sum(file.lstat().st_size for file in site.rglob("*"))
    if size_bytes > LARGEST_BYTES:
        raise NodestageError(
            f"`train.requirements` comes to {format_size(size_bytes)}, over the limit of "
            f"{format_size(LARGEST_BYTES)}. Put torch and other large packages in the nodes' own "
            "Python or image."
        )
    for program in filter(Path.is_file, site.glob("bin/*")):
        program.write_bytes(_SHEBANG.sub(lambda _: _NODE_S_PYTHON, program.read_bytes()))
    if python.version == "{}.{}".format(*sys.version_info):  # the ranks cannot write there
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        compileall.compile_dir(site, ddir="", force=True, quiet=2, invalidation_mode=unchecked)
    (site / ".lock").touch()  # uv's own; with it, the archive is never empty
    with tarfile.open(packed, "w:gz", compresslevel=1) as tar:
        for name in sorted(os.listdir(site)):
            tar.add(site / name, name)
    state = hashlib.sha256()
    with packed.open("rb") as file:
        while chunk := file.read(1 << 20):
            state.update(chunk)
    return packed, state.hexdigest()[:16]
