"""A node's part in `train.requirements`, up to where the packages are staged like a dataset."""

from __future__ import annotations

import base64
import contextlib
import platform
import re
import sys
from pathlib import Path

from nodestage.node.context import Context
from nodestage.protocol.packages import FOLDER, NodePython
from nodestage.protocol.steps import StorePackages
from nodestage.stores.retries import retrying
from nodestage.system.files import Lock
from nodestage.system.parallel import within


def describe_python(with_extras: bool) -> NodePython:
    import importlib.metadata  # it is slow to import, and most agents never need it

    packages: dict[str, str] = {}
    extras = {}
    for found in importlib.metadata.distributions():
        with contextlib.suppress(Exception):  # a damaged one, which Python cannot use either
            metadata = found.metadata
            name = re.sub(r"[-_.]+", "-", metadata["Name"]).lower()
            if name not in packages and metadata["Version"]:  # the first on the path is imported
                packages[name] = metadata["Version"]
                required = metadata.get_all("Requires-Dist", []) if with_extras else []
                if of_extras := [line for line in required if "extra" in line.partition(";")[2]]:
                    extras[name] = of_extras
    library, version = platform.libc_ver()
    major, _, minor = version.partition(".")
    return NodePython(
        version="{}.{}".format(*sys.version_info),
        machine=platform.machine(),
        glibc=(int(major), int(minor.partition(".")[0])) if library == "glibc" else None,
        packages=packages,
        extras=extras,
    )


class PackageUploader:
    """Finds and stores archives in `output`, which the flow may be unable to reach."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._held: tuple[Path, Lock] | None = None

    def find(self, key: str) -> str | None:
        names = sorted(self._context.open_output().names(FOLDER))
        return next((f"{FOLDER}/{name}" for name in names if name.startswith(f"{key}-")), None)

    def store(self, step: StorePackages) -> None:
        context = self._context
        self._held = self._held or context.cache.scratch.open_run([f"packages-{context.run}"])
        archive, content = self._held[0] / "archive", base64.b64decode(step.base64)
        with archive.open("r+b" if step.offset else "wb") as file:
            file.seek(step.offset)
            file.write(content)
        if step.offset + len(content) == step.size_bytes:
            output = context.open_output()
            within(
                output.transfer_limit_s(step.size_bytes),
                lambda: retrying(lambda: output.store.put(step.path, archive)),
                output.store.url,
            )
            self.close()

    def close(self) -> None:
        """Leave the folder to be removed as a dead run's."""
        if self._held:
            self._held[1].close()
            self._held = None
