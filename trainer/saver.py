"""Writes checkpoints in the background. Training pauses only for a copy into spare memory."""

from __future__ import annotations

import copy
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from nodestage.errors import TransientError
from nodestage.system.files import remove_tree


class Saver:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._buffers: dict[tuple[Any, ...], torch.Tensor] = {}
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._writing: Future[None] | None = None
        self._on_gpu = False

    def preallocate(self, files: dict[str, Any]) -> None:
        """Allocate the spare memory ahead of the first save, in the background."""
        tensors: list[tuple[tuple[Any, ...], torch.Tensor]] = []
        _map_tensors(files, (), lambda path, tensor: tensors.append((path, tensor)))

        def allocate() -> None:
            for path, tensor in tensors:
                with torch.cuda.device(tensor.device if tensor.is_cuda else -1):
                    self._buffer(path, tensor).zero_()

        self.wait()
        self._writing = self._pool.submit(allocate)

    def save(self, names: list[str], files: dict[str, Any]) -> None:
        """Copy the files' contents, and begin to write them to a folder of each name.

        Each folder appears whole, in that order. Text is written as it is, and the rest by torch.
        """
        self.wait()
        copied = _map_tensors(files, (), self._copy)
        if self._on_gpu:
            torch.cuda.synchronize()
        self._writing = self._pool.submit(self._write_or_explain, names, copied)

    def wait(self) -> None:
        """Wait until the last checkpoint is written, and raise its error if it failed."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def _buffer(self, path: tuple[Any, ...], like: torch.Tensor) -> torch.Tensor:
        buffer = self._buffers.get(path)
        if buffer is None or (buffer.shape, buffer.dtype) != (like.shape, like.dtype):
            buffer = torch.empty(like.shape, dtype=like.dtype, pin_memory=like.is_cuda)
            self._buffers[path] = buffer
        return buffer

    def _copy(self, path: tuple[Any, ...], tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_quantized:
            return tensor.detach().cpu().clone()
        self._on_gpu |= tensor.is_cuda
        return self._buffer(path, tensor).copy_(tensor.detach(), non_blocking=True)

    def _write_or_explain(self, names: list[str], files: dict[str, Any]) -> None:
        try:
            self._write(names, files)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter
            raise TransientError(
                f"The checkpoint {names[-1]} cannot be written to {self._folder}: {error}. "
                "Check that the disk has room for a few checkpoints beside the data."
            ) from None

    def _write(self, names: list[str], files: dict[str, Any]) -> None:
        first, *others = asides = [self._folder / f".{name}.tmp" for name in names]
        for aside in asides:
            remove_tree(aside)
            aside.mkdir()
        for name, content in files.items():
            if isinstance(content, str):
                (first / name).write_text(content)
            else:
                torch.save(content, first / name)
            for other in others:
                os.link(first / name, other / name)
        for aside, name in zip(asides, names, strict=True):
            aside.rename(self._folder / name)


def _map_tensors(value: Any, path: tuple[Any, ...], convert: Any) -> Any:
    """Copy a value deeply, replacing each tensor by `convert(path, tensor)`."""
    if isinstance(value, torch.Tensor):
        return convert(path, value)
    if isinstance(value, dict):
        # A state dict has its layers' versions in an attribute.
        mapped = copy.copy(value) if hasattr(value, "_metadata") else {}
        for key, item in value.items():
            mapped[key] = _map_tensors(item, (*path, key), convert)
        return mapped
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(item, (*path, n), convert) for n, item in enumerate(value))
    return value if isinstance(value, str | int | float) else copy.deepcopy(value)
