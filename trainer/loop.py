"""A run from its start or its checkpoint to its end: steps, epochs, validation and saving."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable

import torch
from torch import nn

from nodestage.errors import NodestageError
from nodestage.protocol.codec import Json
from nodestage.system.files import remove_tree
from nodestage.trainer import models, state, stopwatch
from nodestage.trainer.data.dataset import Collective, Data
from nodestage.trainer.feed import Feed
from nodestage.trainer.group import Group
from nodestage.trainer.learner import NO_VALIDATION, Learner, Taken
from nodestage.trainer.optimizer import build_optimizer, learning_rate
from nodestage.trainer.preprocessing import Preprocessing, Tuning
from nodestage.trainer.recipe import RankEnv, Recipe, thread_share
from nodestage.trainer.reports import Reports
from nodestage.trainer.saver import Saver

_SPEED = ("images_per_s", "step_ms", "data_wait", "straggler")
# A longer validation must not keep its epoch from being saved before the nodes are taken away.
_SHORT_VALIDATION_S = 5.0


class Trainer:
    def __init__(
        self,
        recipe: Recipe,
        seat: RankEnv,
        data: Data,
        group: Group,
        company: Collective,
        reports: Reports,
    ) -> None:
        self._recipe, self._seat, self._data = recipe, seat, data
        self._group, self._reports = group, reports
        self._notes: list[str] = []
        reports.advanced("loading the model")
        saved = state.read_progress(seat.resume) if seat.resume else None
        preprocessing = _preprocessing(recipe, saved)
        self._model = self._build_model(preprocessing.size, company)
        self._optimizer = build_optimizer(self._model, recipe)
        self._feed = self._build_feed(preprocessing)
        self._progress = state.Progress(
            self._feed.terms,
            recipe.optimizer,
            ranks=[seat.position.world, recipe.accumulate],
            val_samples_digest=data.val.digest if data.val else "",
            preprocessing=dataclasses.asdict(preprocessing),
        )
        self._resumed_from = saved.step if saved else None
        if saved:
            self._resume(saved)
        self._learner = Learner(
            self._model,
            self._optimizer,
            group,
            parts=recipe.accumulate,
            label_smoothing=recipe.label_smoothing,
            compiled=recipe.compile,
        )
        self._saver = Saver(seat.checkpoints) if seat.position.rank == 0 else None
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=group.device)
        self._samples = 0
        self._paused_s = 0.0
        self._stopping = False  # alike on all ranks

    def _build_model(self, image_size: int, company: Collective) -> nn.Module:
        recipe, seat = self._recipe, self._seat
        shape = (recipe.model, len(self._data.classes), image_size)
        self._group.seed(recipe.seed)
        model = models.build_model(*shape)

        def fetch() -> None:
            with self._reports.silently("loading the model"):
                if new := models.load_pretrained(model, *shape):
                    self._note(f"the pretrained weights do not fit {', '.join(new[:5])}, now new")

        if recipe.pretrained and not seat.resume:
            company.work(fetch if seat.position.rank == 0 else lambda: None)
        model.to(self._group.device)
        return model.to(memory_format=torch.channels_last) if seat.cuda else model

    def _build_feed(self, preprocessing: Preprocessing) -> Feed:
        recipe, position = self._recipe, self._seat.position
        if recipe.decode == "gpu" and not self._seat.cuda:
            raise NodestageError("`train.decode` is gpu, and this job has no GPUs. Remove it.")
        cpus, gpu = thread_share(position), self._group.device.index
        return Feed(
            self._data,
            position,
            preprocessing,
            Tuning.of(recipe.loader_threads, cpus, gpu, recipe.prefetch, recipe.decode),
            batch_size=recipe.batch_size,
            seed=recipe.seed,
            least=2 if models.has_batch_norm(self._model) else 1,  # it cannot train on one
            parts=recipe.accumulate,
        )

    def _note(self, text: str) -> None:
        self._notes.append(text)
        self._reports.say(text)

    def _resume(self, saved: state.Progress) -> None:
        checkpoint = self._seat.resume
        assert checkpoint
        self._reports.say(f"resumed from step {saved.step}")
        if self._recipe.epochs:
            parts = (self._model, self._optimizer, self._group.scaler)
            for note in state.resume(checkpoint, saved, self._progress, *parts):
                self._note(note)
        else:
            self._progress.terms.require_same_classes(saved.terms)
            state.load_weights(checkpoint, self._model)
            self._progress = saved
        self._group.sum(0)  # all ranks have read it, so its name and its room can be used again
        if self._seat.position.local_rank == 0:
            remove_tree(checkpoint)

    def run(self) -> None:
        progress, data = self._progress, self._data
        for verb, split in (("training", data.train), ("validating", data.val)):
            found = f"{split.samples:,} images in {split.description}" if split else "nothing"
            self._reports.say(f"{verb} on {found}")
        self._reports.say(
            f"{self._recipe.model}: {len(data.classes)} classes; "
            f"{self._seat.position.world} rank(s) on {self._group.device.type}"
        )
        made_up = self._make_up_validation()
        self._reports.metrics(progress.history)
        evaluated: Json = {}
        if progress.step < self._total_steps and not self._stopping:
            self._train()
        elif not made_up:
            evaluated = self._validate()
        if self._saver:
            with self._reports.silently("saving"):
                self._saver.wait()
        if self._stopping:
            self._reports.say(f"stopped on request at step {progress.step}")
        self._sum_up({**(progress.history[-1] if progress.history else {}), **evaluated})

    def _make_up_validation(self) -> bool:
        """Whether the checkpoint ends an epoch that was not validated, which this then does."""
        progress = self._progress
        last = progress.history[-1] if progress.history else {}
        at_its_end = last.get("step") == progress.step == self._resumed_from
        if not (at_its_end and self._recipe.epochs and self._data.val) or last["val_samples"]:
            return False
        self._reports.say(f"epoch {last['epoch']} was not validated, so that comes first")
        if progress.note_epoch(progress.history.pop() | self._validate()) and self._recipe.pruned:
            self._save(best=True)
        return True

    def _sum_up(self, latest: Json) -> None:
        progress, data = self._progress, self._data
        self._reports.summary(
            {
                "step": progress.step,
                "epochs": len(progress.history),
                "resumed_from": self._resumed_from,
                "loss": latest.get("loss"),
                **{key: latest.get(key, nothing) for key, nothing in NO_VALIDATION.items()},
                "classes": len(data.classes),
                "train_samples": data.train.samples if data.train else 0,
                "bad_images": data.left_out,
                **{
                    f"best_{k}": (progress.best or {}).get(k) for k in ("step", "epoch", "val_top1")
                },
                **{key: latest.get(key) for key in _SPEED},
                "ranks": latest.get("ranks", []),
                "notes": self._notes,
            }
        )

    @property
    def _total_steps(self) -> int:
        return self._recipe.epochs * self._progress.terms.steps_per_epoch

    def _train(self) -> None:
        progress, recipe = self._progress, self._recipe
        per_epoch, first_step = progress.terms.steps_per_epoch, progress.step
        take = self._warm_up()
        began, images = self._begin_epoch(), 0
        while progress.step < self._total_steps and not self._stopping:
            asked_to_stop = self._group.vote(self._seat.save_flag.exists())
            images += self._step(take)
            self._stopping = asked_to_stop.carried()
            epoch_ended = progress.step % per_epoch == 0
            due = recipe.checkpoint_every and progress.step % recipe.checkpoint_every == 0
            if epoch_ended or due or self._stopping:
                self._gather_loss()
                best = epoch_ended and self._end_epoch(images, time.monotonic() - began)
                self._save(best)
                if epoch_ended:
                    began, images = self._begin_epoch(), 0
            elif self._saver and progress.step == first_step + 1:  # the optimizer now has a state
                scaler = self._group.scaler
                self._saver.make_room(state.tensors_of(self._model, self._optimizer, scaler))
            elif self._saver:
                self._saver.raise_if_failed()

    def _warm_up(self) -> Callable[[], Taken]:
        """Start DALI and compile, outside the steps' times. Returns what gives the batches."""
        loader = self._feed.training(self._progress.step)
        waiting = [loader.take()]
        if self._recipe.compile:
            with self._reports.silently("compiling"):
                self._learner.rehearse(waiting[0])
        elif self._seat.position.world > 2:
            self._learner.rehearse(waiting[0])
        return lambda: waiting.pop() if waiting else loader.take()

    def _begin_epoch(self) -> float:
        step, total = self._progress.step, self._total_steps
        epoch = min(step // self._progress.terms.steps_per_epoch + 1, self._recipe.epochs)
        self._reports.training_from(done=step, total=total, epoch=epoch)
        return time.monotonic()

    def _step(self, take: Callable[[], Taken]) -> int:
        progress, recipe = self._progress, self._recipe
        per_epoch, rank = progress.terms.steps_per_epoch, self._seat.position.rank
        lr = learning_rate(recipe, progress.step, per_epoch)
        # So that dropout does not depend on where an attempt happened to start.
        self._group.seed((recipe.seed + 1_000_003 * progress.step + rank) % 2**63)
        loss_sum, counted, global_size = self._learner.step(take, lr)
        self._loss_sum += loss_sum
        self._samples += counted
        progress.step += 1
        if self._reports.progress_is_due(global_size):
            loss, epoch = loss_sum.item() / max(counted, 1), (progress.step - 1) // per_epoch + 1
            self._reports.progress(done=progress.step, epoch=epoch, loss=loss, lr=lr)
        return global_size

    def _gather_loss(self) -> None:
        loss_sum, samples = self._group.sum(self._loss_sum.item(), self._samples)
        if not math.isfinite(loss_sum):
            if self._saver:
                self._saver.wait()  # the one before is sound
            self._group.sum(0)
            raise NodestageError(
                f"The loss is {loss_sum} by step {self._progress.step}, so nothing more is saved. "
                "Lower `train.lr`, or lengthen `train.warmup_epochs`."
            )
        self._progress.epoch_loss_sum += loss_sum
        self._progress.epoch_samples += int(samples)
        self._loss_sum.zero_()
        self._samples = 0

    def _save(self, best: bool) -> None:
        if not self._saver:
            return
        began, step = time.monotonic(), self._progress.step
        # Pruning goes by series of names, so under a name of its own the best outlasts the rest.
        names = [f"best-{step:08d}"] * (best and self._recipe.pruned) + [f"step-{step:08d}"]
        parts = (self._model, self._optimizer, self._group.scaler)
        self._saver.save(names, state.files_of(self._progress, *parts))
        self._paused_s += time.monotonic() - began

    def _end_epoch(self, images: int, seconds: float) -> bool:
        """Whether it is the best so far."""
        progress, seat = self._progress, self._seat
        own = {"rank": seat.position.rank, "node": seat.node_name}
        speed = stopwatch.over_ranks(self._group.gather(own | self._learner.stopwatch.figures()))
        began = time.monotonic()
        metrics = {
            "epoch": progress.step // progress.terms.steps_per_epoch,
            "step": progress.step,
            "loss": progress.epoch_loss_sum / progress.epoch_samples,
            "samples": progress.epoch_samples,
            "lr": self._optimizer.param_groups[0]["lr"],
            "images_per_s": round(images / seconds, 1),
            **self._validate(),
            "seconds": round(seconds, 3),
            "val_seconds": round(time.monotonic() - began, 3),
            "checkpoint_pause_s": round(self._paused_s, 4),
            **speed,
        }
        progress.epoch_loss_sum, progress.epoch_samples, self._paused_s = 0.0, 0, 0.0
        best = progress.note_epoch(metrics)
        self._reports.metrics(progress.history)
        self._reports.say(_epoch_line(metrics, self._recipe.epochs))
        return best

    def _validate(self) -> Json:
        if self._data.val is None:
            return NO_VALIDATION
        short_until = time.monotonic() + _SHORT_VALIDATION_S

        def give_up() -> bool:
            self._reports.advanced("validating")
            return time.monotonic() > short_until and self._seat.save_flag.exists()

        found = self._learner.validate(self._feed.validation(), give_up)
        self._stopping |= found is None
        return found or NO_VALIDATION


def _preprocessing(recipe: Recipe, saved: state.Progress | None) -> Preprocessing:
    own = models.own_preprocessing(recipe.model, recipe.pretrained)
    # A job that began before a pretrained model's own size was the default stays at its size.
    usual = saved.terms.image_size if saved and recipe.pretrained else own.get("size")
    size = recipe.image_size or usual or models.DEFAULT_SIZE
    return Preprocessing(**{**own, "size": size, "flip": recipe.flip})


def _epoch_line(metrics: Json, epochs: int) -> str:
    line = f"epoch {metrics['epoch']}/{epochs}: loss {metrics['loss']:.4f}"
    if metrics["val_samples"]:
        line += f", top-1 {metrics['val_top1']:.2%}, top-5 {metrics['val_top5']:.2%}"
    line += f", {metrics['images_per_s']:,.0f} images/s, {metrics['step_ms']:,.0f} ms a step"
    line += f", {metrics['data_wait']:.0%} of it waiting for data"
    if slow := metrics["straggler"]:
        line += (
            f"; slowest is rank {slow['rank']} on {slow['node']}, "
            f"by {slow['slower_by']:.0%} ({slow['cause']})"
        )
    return line
