"""Training and validation."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator

import torch
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from nodestage.errors import NodestageError
from nodestage.files import remove_tree
from nodestage.trainer import models, state
from nodestage.trainer.group import Group
from nodestage.trainer.index import SampleIndex, Splits
from nodestage.trainer.loader import Loader
from nodestage.trainer.optimizer import build_optimizer, learning_rate
from nodestage.trainer.order import Batch, Order, validation_batches
from nodestage.trainer.pipeline import Preprocessing
from nodestage.trainer.recipe import Recipe, Seat
from nodestage.trainer.reports import Reports
from nodestage.wire import Json

_NO_VALIDATION: Json = {"val_loss": None, "val_top1": None, "val_top5": None, "val_samples": 0}


class Trainer:
    def __init__(
        self, recipe: Recipe, seat: Seat, splits: Splits, shares: tuple[int, ...], group: Group
    ) -> None:
        """`shares` is each node's count of training samples, if the data is partitioned."""
        self._recipe, self._seat, self._splits, self._group = recipe, seat, splits, group
        self._reports = Reports(recipe.reports, seat.rank)
        self._order = Order(
            sum(shares) or len(splits.train),
            recipe.batch_size,
            recipe.seed,
            shares,
            seat.node if shares else 0,
        )
        torch.manual_seed(recipe.seed)
        pretrained = recipe.pretrained and seat.rank == 0 and not seat.resume
        model = models.build_model(recipe.model, len(splits.classes), recipe.image_size, pretrained)
        self._model = model.to(group.device)
        if seat.cuda:
            self._model.to(memory_format=torch.channels_last)
        self._optimizer = build_optimizer(self._model, recipe)
        self._progress = state.Progress(
            splits.classes,
            self._order.steps_per_epoch,
            recipe.batch_size,
            recipe.optimizer,
            list(shares),
        )
        self._resumed_from: int | None = None
        if seat.resume:
            self._resume()
        self._ddp = DistributedDataParallel(
            self._model,
            device_ids=[seat.local_rank] if seat.cuda else None,
            gradient_as_bucket_view=True,
        )
        self._preprocessing = Preprocessing(
            recipe.image_size, recipe.flip, **models.normalisation(self._model)
        )
        # Batch normalisation cannot train on one sample.
        self._least = 2 if models.has_batch_norm(self._model) else 1
        self._most = max(self._order.most_for_a_rank(seat.among_readers[1]), self._least)
        self._val_loader: Loader | None = None
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=group.device)
        self._samples = 0

    def _resume(self) -> None:
        assert self._seat.resume
        self._progress, self._resumed_from, notes = state.load(
            self._seat.resume, self._progress, self._model, self._optimizer, self._group.scaler
        )
        self._reports.say("; ".join([f"resumed from step {self._resumed_from}", *notes]))
        self._group.sum(0)  # all ranks have read it, so its name and its room can be used again
        if self._seat.local_rank == 0:
            remove_tree(self._seat.resume)

    def run(self) -> None:
        progress, splits = self._progress, self._splits
        held_out = 0 if splits.val is None else len(splits.val)
        if self._seat.partitioned:
            held_out = sum(self._group.gather_nodes(held_out))
        validating = f"{held_out:,} validation images" if held_out else "no validation"
        self._reports.say(
            f"{self._recipe.model}: {len(splits.classes)} classes, {self._order.samples:,} "
            f"training images, {validating}; "
            f"{self._seat.world} rank(s) on {self._group.device.type}"
        )
        self._reports.metrics(progress.history)
        if progress.step < self._recipe.epochs * progress.steps_per_epoch:
            self._train()
            latest = progress.history[-1] if progress.history else {}
        else:
            latest = {**(progress.history[-1] if progress.history else {}), **self._validate()}
        self._reports.summary(
            {
                "step": progress.step,
                "epochs": len(progress.history),
                "resumed_from": self._resumed_from,
                "loss": latest.get("loss"),
                **{key: latest.get(key, nothing) for key, nothing in _NO_VALIDATION.items()},
            }
        )

    def _loader(self, index: SampleIndex, batches: Iterator[Batch], seed: int | None) -> Loader:
        return Loader(
            index,
            batches,
            self._preprocessing,
            seed=seed,
            most_samples=self._most,
            threads=self._seat.threads,
            device=self._group.device,
        )

    def _train(self) -> None:
        progress, recipe, seat = self._progress, self._recipe, self._seat
        batches = self._order.training(progress.step, *seat.among_readers, self._least)
        loader = self._loader(self._splits.train, batches, recipe.seed)
        total, stop = recipe.epochs * progress.steps_per_epoch, False
        began, images = time.monotonic(), 0
        while progress.step < total and not stop:
            asked_to_stop = self._group.vote(seat.save_flag.exists())
            images += self._step(loader, total)
            stop = asked_to_stop.carried()
            epoch_ended = progress.step % progress.steps_per_epoch == 0
            due = recipe.checkpoint_every and progress.step % recipe.checkpoint_every == 0
            if epoch_ended or due or stop:
                self._gather_loss()
                if epoch_ended:
                    self._end_epoch(images / (time.monotonic() - began))
                    began, images = time.monotonic(), 0
                if seat.rank == 0:
                    scaler = self._group.scaler
                    state.save(seat.checkpoints, progress, self._model, self._optimizer, scaler)
        if progress.step < total:
            self._reports.say(f"stopped on request at step {progress.step}")

    def _step(self, loader: Loader, total: int) -> int:
        progress, scaler, seat = self._progress, self._group.scaler, self._seat
        images, labels, batch = loader.take()
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate(self._recipe, progress.step, progress.steps_per_epoch)
        # So that dropout does not depend on where an attempt happened to start.
        torch.manual_seed((self._recipe.seed + 1_000_003 * progress.step + seat.rank) % 2**63)
        with self._group.autocast():
            losses = functional.cross_entropy(self._ddp(images), labels, reduction="none")
        loss_sum = losses[: batch.counted].sum()
        # DDP averages over ranks. This makes it the mean over samples, however they are shared.
        scaler.scale(loss_sum * (seat.world / max(batch.global_size, 1))).backward()
        scaler.step(self._optimizer)
        scaler.update()
        self._optimizer.zero_grad()
        self._loss_sum += loss_sum.detach()
        self._samples += batch.counted
        progress.step += 1
        if self._reports.progress_is_due(batch.global_size):
            loss = loss_sum.item() / max(batch.counted, 1)
            self._reports.progress(
                done=progress.step, total=total, epoch=batch.epoch + 1, loss=loss
            )
        return batch.global_size

    def _gather_loss(self) -> None:
        loss_sum, samples = self._group.sum(self._loss_sum.item(), self._samples)
        if not math.isfinite(loss_sum):
            raise NodestageError(
                f"The loss is {loss_sum} by step {self._progress.step}, so nothing more is saved. "
                "Lower `train.lr`, or lengthen `train.warmup_epochs`."
            )
        self._progress.epoch_loss_sum += loss_sum
        self._progress.epoch_samples += int(samples)
        self._loss_sum.zero_()
        self._samples = 0

    def _end_epoch(self, images_per_s: float) -> None:
        progress = self._progress
        metrics = {
            "epoch": progress.step // progress.steps_per_epoch,
            "step": progress.step,
            "loss": progress.epoch_loss_sum / progress.epoch_samples,
            "samples": progress.epoch_samples,
            "lr": self._optimizer.param_groups[0]["lr"],
            "images_per_s": round(images_per_s, 1),
            **self._validate(),
        }
        progress.epoch_loss_sum, progress.epoch_samples = 0.0, 0
        progress.history.append(metrics)
        self._reports.metrics(progress.history)
        line = f"epoch {metrics['epoch']}/{self._recipe.epochs}: loss {metrics['loss']:.4f}"
        if metrics["val_samples"]:
            line += f", top-1 {metrics['val_top1']:.2%}, top-5 {metrics['val_top5']:.2%}"
        self._reports.say(f"{line}, {images_per_s:,.0f} images/s")

    @torch.no_grad()
    def _validate(self) -> Json:
        """On the bare model, with no collective inside, so ranks may take different steps."""
        index, seat = self._splits.val, self._seat
        if index is None:
            return _NO_VALIDATION
        self._group.share_buffers(self._model)
        self._model.eval()
        batches = validation_batches(len(index), self._most, *seat.among_readers)
        sums = torch.zeros(3, dtype=torch.float64, device=self._group.device)
        seen = 0
        for _ in batches:
            self._val_loader = self._val_loader or self._loader(
                index, itertools.cycle(batches), None
            )
            images, labels, _ = self._val_loader.take()
            with self._group.autocast():
                logits = self._model(images).float()
            hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
            loss = functional.cross_entropy(logits, labels, reduction="sum")
            sums += torch.stack([loss, hits[:, 0].sum().float(), hits.sum().float()])
            seen += len(labels)
        self._model.train()
        loss_sum, top1, top5, count = self._group.sum(*sums.tolist(), seen)
        return {
            "val_loss": loss_sum / count if math.isfinite(loss_sum) else None,
            "val_top1": top1 / count,
            "val_top5": top5 / count,
            "val_samples": int(count),
        }
