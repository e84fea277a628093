"""The trainer's feed, for a loop of your own."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from nodestage.errors import NodestageError
from nodestage.protocol.codec import encode, require_version
from nodestage.protocol.launch import share_variable
from nodestage.streaming.files import job_datasets
from nodestage.trainer.collective import GlooCollective
from nodestage.trainer.data.dataset import Collective, DataRequest, open_data
from nodestage.trainer.data.local import DatasetFolder
from nodestage.trainer.data.samples import DataKeys
from nodestage.trainer.feed import Feed
from nodestage.trainer.loader import Loader
from nodestage.trainer.preprocessing import Preprocessing, Tuning
from nodestage.trainer.recipe import Position, threads_for_rank
from nodestage.trainer.signature import DataSignature

FORMAT = 1
_CHOICES = {
    "check_images": ("quick", "decode", "none"),
    "bad_images": ("fail", "skip"),
    "class_from": (None, "top", "last", "path"),
    "decode": ("auto", "gpu", "cpu"),
}


class TrainingBatch(NamedTuple):
    images: torch.Tensor
    labels: torch.Tensor
    # `(losses * weights).sum()` under DDP is the mean over the step's samples on all ranks.
    weights: torch.Tensor


class ImageLoader:
    """Batches of any dataset that the built-in trainer reads, resumable on any number of ranks.

    Each `for` goes on to the end of the epoch under way, and all ranks take the same steps.
    `batch_size` is over all ranks. Arguments named like the job file's keys mean the same.
    Create it on every rank, after `init_process_group` if there is one.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        *,
        batch_size: int,
        image_size: int = 224,
        seed: int = 0,
        flip: bool = True,
        mean: Sequence[float] = Preprocessing.mean,
        std: Sequence[float] = Preprocessing.std,
        device: str | torch.device | None = None,
        val_dataset: str | os.PathLike[str] | None = None,
        train_path: str | None = None,
        val_path: str | None = None,
        train_labels: str | None = None,
        val_labels: str | None = None,
        image_key: str | None = None,
        label_key: str | None = None,
        val_rows: str | None = None,
        train_rows: str | None = None,
        class_from: Literal["top", "last", "path"] | None = None,
        ignore: str | Sequence[str] = (),
        label_offset: int = 0,
        num_classes: int | None = None,
        check_images: Literal["quick", "decode", "none"] = "quick",
        bad_images: Literal["fail", "skip"] = "fail",
        shrink: int | None = None,
        loader_threads: int | None = None,
        prefetch: int = 2,
        decode: Literal["auto", "gpu", "cpu"] = "auto",
    ) -> None:
        _check_arguments(locals())
        self._position, collective = _join_ranks()
        gpu = _gpu_of(device, self._position)
        if decode == "gpu" and gpu is None:
            raise ValueError("decode='gpu' needs a CUDA device")
        threads = threads_for_rank(self._position)
        sources = [_source(path) for path in (dataset, val_dataset) if path is not None]
        shared = any(source.partitioned for source in sources) and self._position.world > 1
        if shared and not isinstance(collective, GlooCollective):
            raise NodestageError(
                "The dataset is partitioned, so the ranks must compare their shares. Call "
                "torch.distributed.init_process_group before creating the ImageLoader."
            )
        request = DataRequest(
            train=sources[0],
            val=sources[1] if val_dataset is not None else None,
            others=[path for path in _staged() if all(path != s.path for s in sources)],
            choices=DataKeys(
                *(train_path, train_labels, val_path, val_labels, image_key, label_key),
                *(
                    val_rows,
                    train_rows,
                    class_from,
                    [ignore] if isinstance(ignore, str) else [*ignore],
                ),
            ),
            label_offset=label_offset,
            num_classes=num_classes,
            check_images=check_images,
            bad_images=bad_images,
            shrink=shrink,
            threads=threads * self._position.local_world,
            resuming=bool(os.environ.get("NODESTAGE_RESUME")),
        )
        data = open_data(request, collective)
        for files in data.summary.left_out:
            collective.say(f"not used: {files}")
        self._feed = Feed(
            data,
            self._position,
            Preprocessing(image_size, flip, tuple(mean), tuple(std)),
            Tuning.of(loader_threads, threads, gpu, prefetch, decode),
            batch_size=batch_size,
            seed=seed,
            say=collective.say,
            least=2,  # batch normalisation cannot train on one sample
        )
        self._step = 0
        self._loader: Loader | None = None

    @property
    def classes(self) -> list[str]:
        return list(self._feed.signature.classes)

    @property
    def step(self) -> int:
        """How many batches have been handed out, in all epochs."""
        return self._step

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self._step // len(self)

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return self._feed.signature.steps_per_epoch

    def __iter__(self) -> Iterator[TrainingBatch]:
        epoch = self.epoch
        while self.epoch == epoch:
            self._loader = self._loader or self._feed.training(self._step)
            images, labels, batch = self._loader.take()
            weights = torch.zeros(len(labels), device=labels.device)
            weights[: batch.counted] = self._position.world / max(batch.global_size, 1)
            self._step += 1
            yield TrainingBatch(images, labels, weights)

    def validation(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yield this rank's validation images and labels. Each image goes to one rank.

        Ranks may get different numbers of batches, so use the model without DDP around it.
        """
        return ((images, labels) for images, labels, _ in self._feed.validation())

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's position, in plain values that are the same on every rank.

        Call it after the optimizer's step for the last batch that was handed out.
        """
        return {"version": FORMAT, "step": self._step, **encode(self._feed.signature)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position. It refuses other classes, and warns of whatever is not exact."""
        fields = dict(state)
        require_version(fields.pop("version", None), FORMAT, "The loader's state")
        step = fields.pop("step")
        self._step, notes = self._feed.signature.resumed(DataSignature(**fields), step)
        self._loader = None
        for note in notes:
            warnings.warn(f"The resume is not exact: {note}.", stacklevel=2)


class _Ungrouped(Collective):
    """Opens the data without a process group. Each rank does it alone, with the same outcome."""

    def __init__(self, position: Position) -> None:
        self._is_first, self.can_gather = position.rank == 0, position.world == 1

    def say(self, text: str) -> None:
        if self._is_first:
            super().say(text)


def _join_ranks() -> tuple[Position, Collective]:
    """Find this rank's position, and the means of opening the data with the other ranks."""
    position = Position.from_environment()
    if not dist.is_initialized():
        return position, _Ungrouped(position)
    # Launchers differ in what they tell a rank of its node, so the ranks work that out.
    group: Any = dist.new_group(backend="gloo")
    rank = dist.get_rank()
    nodes: list[Any] = [None] * dist.get_world_size()
    node = os.environ.get("NODESTAGE_NODE") or os.uname().nodename
    dist.all_gather_object(nodes, node, group=group)
    position = Position(
        rank=rank,
        world=len(nodes),
        node=list(dict.fromkeys(nodes)).index(node),
        local_rank=nodes[:rank].count(node),
        local_world=nodes.count(node),
    )
    return position, GlooCollective(position, group)


def _gpu_of(device: str | torch.device | None, position: Position) -> int | None:
    usual = os.environ.get("NODESTAGE_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    chosen = torch.device(usual if device is None else device)
    if chosen.type != "cuda":
        return None
    if not torch.cuda.device_count():
        raise ValueError(f"device is {chosen}, and torch sees no GPU. Pass device='cpu'.")
    return position.local_rank % torch.cuda.device_count() if chosen.index is None else chosen.index


def _staged() -> dict[Path, bool]:
    """The job's datasets, and whether each is partitioned."""
    return {path: share_variable(name) in os.environ for name, path in job_datasets().items()}


def _source(dataset: str | os.PathLike[str]) -> DatasetFolder:
    path = Path(dataset).resolve()
    return DatasetFolder(
        path, any(on and path.is_relative_to(root) for root, on in _staged().items())
    )


def _check_arguments(given: dict[str, Any]) -> None:
    for name, allowed in _CHOICES.items():
        if given[name] not in allowed:
            raise ValueError(
                f"{name} must be one of {', '.join(filter(None, allowed))}, not {given[name]!r}"
            )
    for name in ("batch_size", "image_size", "shrink", "loader_threads", "prefetch", "num_classes"):
        if given[name] is not None and (type(given[name]) is not int or given[name] < 1):
            raise ValueError(f"{name} must be a whole number from 1, not {given[name]!r}")
