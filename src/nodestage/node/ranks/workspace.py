"""An attempt's folders on one node."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tarfile
from pathlib import Path

from nodestage.node.archives.streams import chunks_of
from nodestage.node.cache.scratch import OUTBOX
from nodestage.node.transfer.tree import inside_path
from nodestage.protocol.codec import Json
from nodestage.protocol.launch import SAVE_FLAG_VARIABLE
from nodestage.system.files import remove_tree, unlock_folders

_LARGEST_SOURCE_BYTES = 1 << 20
_PROSE = (".md", ".rst", ".txt")


def outbox_of(run: Path, job_key: str) -> Path:
    return run / OUTBOX / job_key


class Workspace:
    def __init__(
        self,
        run: Path,
        job_key: str,
        attempt: int,
        job_folder: Path | None = None,
        cache: Path | None = None,
    ) -> None:
        self.root = run
        self.temporary = run / "tmp"
        self.code = run / "code"
        self.checkpoints = (job_folder or run) / "checkpoints"
        self.data = (job_folder or run) / "data"  # the writable datasets
        self.reports = run / "reports"  # the ranks' progress, metrics and summary, if any
        self.cache = cache or self.temporary
        self.outbox = outbox_of(run, job_key)
        self.logs = self.outbox / f".logs-{attempt:04d}"  # there, they outlive a killed agent
        self.stacks = run / "python" / "stacks"
        self.save_flag = run / "save-now"
        self.recipe = run / "recipe.json"
        self.shipped: dict[Path, tuple[int, int]] = {}  # the code's files, with size and time
        self.code_names_save_flag = False
        remove_tree(self.checkpoints)  # an earlier attempt's
        for folder in (self.code, self.checkpoints, self.logs, self.reports, self.temporary):
            folder.mkdir(parents=True, exist_ok=True)

    def unpack_code(self, archive: Path) -> None:
        """Unpack the user's code. The flow packs plain files only."""
        with tarfile.open(archive) as tar:
            for member in tar:
                target = self.code / inside_path(member.name)
                target.parent.mkdir(parents=True, exist_ok=True)
                if content := tar.extractfile(member):
                    with target.open("wb") as file:
                        file.writelines(chunks_of(content))
                    target.chmod(member.mode & 0o755)
                    self.shipped[target] = member.size, target.stat().st_mtime_ns
                    if member.size < _LARGEST_SOURCE_BYTES and target.suffix not in _PROSE:
                        self.code_names_save_flag |= (
                            SAVE_FLAG_VARIABLE.encode() in target.read_bytes()
                        )

    def link_dataset(self, name: str, cached: str) -> str:
        """Give a dataset folders of its own, with hard links to the cached files. Return them."""
        remove_tree(own := self.data / name)  # a killed attempt's
        shutil.copytree(cached, own, symlinks=True, copy_function=os.link)
        unlock_folders(own)
        return str(own)

    def read_json(self, name: str) -> Json | None:
        """Return what the ranks have written under this name in `reports`, if anything."""
        with contextlib.suppress(FileNotFoundError):
            record: Json = json.loads((self.reports / f"{name}.json").read_text())
            return record
        return None

    def drop_logs(self) -> None:
        """Remove the logs, so that a later run or sweep does not deliver them."""
        remove_tree(self.logs)
