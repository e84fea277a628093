"""The agent and the trainer, packed so that a node needs no install.

__main__.py, nodestage/   ours
pure/                     fsspec and other pure Python; the node's own copies come first
first/                    urllib3, which comes before the node's own
native/                   the S3 driver and a fast CRC-32, used where `built-for.json` fits the node
"""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import platform
import re
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

_OURS = ("errors", "system", "protocol", "stores", "output", "node", "streaming", "trainer")
_PURE = ("fsspec", "certifi", "typing_extensions")
_FIRST = "urllib3"
_DRIVER = "obstore"
# Scripts have the bundle on their path. It must not hide the rest of an installed nodestage.
_OPEN_TO_THE_REST = b'__path__ = __import__("pkgutil").extend_path(__path__, __name__)\n'


@dataclass(frozen=True)
class Bundle:
    files: dict[str, bytes]
    digest: str

    @functools.cached_property
    def packed(self) -> bytes:
        """The bundle as a zip archive."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for path, content in self.files.items():
                archive.writestr(path, content)
        return buffer.getvalue()

    def write_to(self, folder: Path) -> None:
        for path, content in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)


@functools.cache
def build_bundle() -> Bundle:
    package = Path(__file__).parents[1]
    files = {
        "__main__.py": (package / "node/boot.py").read_bytes(),
        "nodestage/__init__.py": (package / "__init__.py").read_bytes() + _OPEN_TO_THE_REST,
        "native/built-for.json": json.dumps(_built_for()).encode(),
    }
    for module in _OURS:
        files |= _files_of(f"nodestage.{module}", "")
    for module in _PURE:
        files |= _files_of(module, "pure/")
    files |= _files_of(_FIRST, "first/")
    for module in (_DRIVER, "zlib_ng"):
        files |= _files_of(module, "native/")
    state = hashlib.sha256()
    for path, content in sorted(files.items()):
        state.update(f"{path}\0{len(content)}\0".encode())
        state.update(content)
    return Bundle(files, state.hexdigest()[:16])


def _files_of(module: str, prefix: str) -> dict[str, bytes]:
    """A module's code, found without importing it."""
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin, f"{module} is not installed"
    target = prefix + module.replace(".", "/")
    if spec.submodule_search_locations is None:
        return {f"{target}.py": Path(spec.origin).read_bytes()}
    root = Path(spec.origin).parent
    return {
        f"{target}/{path.relative_to(root)}": path.read_bytes()
        for path in root.rglob("*")
        if path.suffix in (".py", ".so", ".pem") and "tests" not in path.relative_to(root).parts
    }


def _built_for() -> dict[str, object]:
    wheel = importlib.metadata.distribution(_DRIVER).read_text("WHEEL") or ""
    stable = re.search(r"Tag: cp3(\d+)-abi3", wheel)
    here = list(sys.version_info[:2])
    return {
        "machine": platform.machine() if sys.platform == "linux" else sys.platform,
        "oldest": [3, int(stable[1])] if stable else here,
        "newest": [3, 999] if stable else here,
    }
