"""The folder through which ranks see a stream. It shows only whole files, and never moves."""

from __future__ import annotations

import contextlib
import os

from nodestage.errors import NodestageError
from nodestage.node.cache.entry import Entry
from nodestage.node.context import Context
from nodestage.node.streaming.files import FileTable
from nodestage.protocol.streaming import FILES, NOTES
from nodestage.stores.base import CHUNK_BYTES
from nodestage.system.files import remove_tree


class View:
    def __init__(self, context: Context, entry: Entry, table: FileTable) -> None:
        self.folder, self._lock = context.cache.scratch.open_run([f"stream-{os.urandom(8).hex()}"])
        self.files = self.folder / FILES
        self._table = table
        self._shown = bytearray(len(table))
        # It stays valid when the tree is published.
        self._tree = os.open(entry.data if entry.published else entry.partial, os.O_RDONLY)
        for name in FILES, NOTES:
            (self.folder / name).mkdir()
        table.write_listing(self.folder)

    def mode_of(self, file: int) -> int:
        return os.stat(self._table.path(file), dir_fd=self._tree).st_mode

    def show(self, file: int) -> None:
        """Link in a file that is here, and held."""
        if self._shown[file]:
            return
        path = self._table.path(file)
        target = f"{self.files}/{path}"
        try:
            if self._table.sizes[file] > CHUNK_BYTES:  # and so was written in spans
                os.chmod(path, self.mode_of(file) & 0o555, dir_fd=self._tree)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with contextlib.suppress(FileExistsError):
                os.link(path, target, src_dir_fd=self._tree)
        except OSError as error:
            raise NodestageError(
                f"{path} cannot be linked from the cache: {error.strerror}. Check that nothing "
                "else removes files from `cluster.scratch`, and run again."
            ) from None
        self._shown[file] = True

    def evict(self, file: int) -> None:
        path = self._table.path(file)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path, dir_fd=self._tree)
        if self._shown[file]:
            self._shown[file] = False
            for each in f"{self.files}/{path}", f"{self.folder}/{NOTES}/{file}":
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(each)

    def close(self) -> None:
        os.close(self._tree)
        remove_tree(self.folder)
        self._lock.close()
