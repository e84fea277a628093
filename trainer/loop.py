"""The training loop, from the start or a checkpoint: steps, epochs, validation and saving."""

from __future__ import annotations

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from nodestage.errors import NodestageError
from nodestage.system.deadline import Deadline
from nodestage.system.files import remove_tree
from nodestage.trainer import models
from nodestage.trainer.data.dataset import Collective, Data
from nodestage.trainer.feed import Feed
from nodestage.trainer.group import RankGroup
from nodestage.trainer.learner import DeviceBatch, Learner
from nodestage.trainer.metrics import RankSpeed, Summary, TimedEpoch, Validation, describe_epoch
from nodestage.trainer.optimizer import build_optimizer, learning_rate
from nodestage.trainer.preprocessing import Preprocessing, Tuning
from nodestage.trainer.recipe import RankEnv, Recipe, threads_for_rank
from nodestage.trainer.saver import Saver
from nodestage.trainer.sheet import write_sheet
from nodestage.trainer.state import (
    TrainerState,
    files_of,
    load_weights,
    read_state,
    resume,
    tensors_of,
)
from nodestage.trainer.status import StatusWriter
from nodestage.trainer.stop_vote import StopVote
from nodestage.trainer.stopwatch import straggler


class Trainer:
    """One rank's part in training. Every rank makes the same calls in the same order."""

    def __init__(
        self,
        recipe: Recipe,
        env: RankEnv,
        data: Data,
        group: RankGroup,
        collective: Collective,
        status: StatusWriter,
    ) -> None:
        self._recipe, self._env, self._data = recipe, env, data
        self._group, self._status = group, status
        self._notes: list[str] = []
        status.advanced("loading the model")
        saved = read_state(env.resume) if env.resume else None
        self._preprocessing = preprocessing = _preprocessing(recipe, saved)
        self._model = self._build_model(preprocessing.size, collective)
        self._optimizer = build_optimizer(self._model, recipe)
        self._feed = self._build_feed(preprocessing)
        self._state = TrainerState(
            self._feed.signature,
            recipe.optimizer,
            ranks=[env.position.world, recipe.accumulate],
            val_samples_digest=data.val.digest if data.val else "",
            preprocessing=preprocessing,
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
        self._saver = Saver(env.checkpoints) if env.position.rank == 0 else None
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=group.device)
        self._samples = 0
        self._paused_s = 0.0
        self._stopping = False  # the same on all ranks

    def _build_model(self, image_size: int, collective: Collective) -> nn.Module:
        recipe, env = self._recipe, self._env
        shape = (recipe.model, len(self._data.classes), image_size)
        self._group.seed(recipe.seed)
        model = models.build_model(*shape)

        def fetch() -> None:
            with self._status.advancing("loading the model"):
                if new := models.load_pretrained(model, *shape):
                    self._note(f"the pretrained weights do not fit {', '.join(new[:5])}, now new")

        if recipe.pretrained and not env.resume:
            collective.work(fetch if env.position.rank == 0 else lambda: None)
        model.to(self._group.device)
        return model.to(memory_format=torch.channels_last) if env.cuda else model

    def _build_feed(self, preprocessing: Preprocessing) -> Feed:
        recipe, position = self._recipe, self._env.position
        if recipe.decode == "gpu" and not self._env.cuda:
            raise NodestageError("`train.decode` is gpu, and this job has no GPUs. Remove it.")
        cpus, gpu = threads_for_rank(position), self._group.device.index
        return Feed(
            self._data,
            position,
            preprocessing,
            Tuning.of(recipe.loader_threads, cpus, gpu, recipe.prefetch, recipe.decode),
            batch_size=recipe.batch_size,
            seed=recipe.seed,
            least=2 if models.has_batch_norm(self._model) else 1,  # batch norm needs two samples
            parts=recipe.accumulate,
            say=self._note,
        )

    def _note(self, text: str) -> None:
        self._notes.append(text)
        self._status.say(text)

    def _resume(self, saved: TrainerState) -> None:
        checkpoint = self._env.resume
        assert checkpoint
        self._status.say(f"resumed from step {saved.step}")
        if self._recipe.epochs:
            parts = (self._model, self._optimizer, self._group.scaler)
            for note in resume(checkpoint, saved, self._state, *parts):
                self._note(note)
        else:
            self._state.signature.require_same_classes(saved.signature)
            load_weights(checkpoint, self._model)
            self._state = saved
        self._group.sum(0)  # all ranks have read it, so its name and disk space can be used again
        if self._env.position.local_rank == 0:
            remove_tree(checkpoint)

    def run(self) -> None:
        """Train until the last epoch or a request to stop. With nothing to train, validate."""
        state, data = self._state, self._data
        for verb, split in (("training", data.train), ("validating", data.val)):
            found = f"{split.samples:,} images in {split.description}" if split else "nothing"
            self._status.say(f"{verb} on {found}")
        self._status.say(
            f"{self._recipe.model}: {len(data.classes)} classes; "
            f"{self._env.position.world} rank(s) on {self._group.device.type}"
        )
        validated = self._validate_skipped_epoch()
        self._status.metrics(state.history)
        evaluation = None
        if state.step < self._total_steps and not self._stopping:
            self._train()
        elif not validated:
            evaluation = self._validate()
        if self._saver:
            with self._status.advancing("saving"):
                self._saver.wait()
        if self._stopping:
            self._status.say(f"stopped on request at step {state.step}")
        self._status.summary(self._summary(evaluation))

    def _validate_skipped_epoch(self) -> bool:
        """Validate the checkpoint's epoch if a stop skipped that, and return whether it did."""
        state = self._state
        if not (state.history and self._recipe.epochs and self._data.val):
            return False
        last = state.history[-1]
        if last.val_samples or not last.step == state.step == self._resumed_from:
            return False
        self._status.say(f"epoch {last.epoch} was not validated, so that comes first")
        validated = dataclasses.replace(state.history.pop(), **vars(self._validate()))
        if state.record_epoch(validated) and self._recipe.pruned:
            self._save(best=True)
        return True

    def _summary(self, evaluation: Validation | None) -> Summary:
        """Sum up the run. An `evaluation` takes the place of the last epoch's validation."""
        state, data, best = self._state, self._data, self._state.best
        last = state.history[-1] if state.history else None
        timed = last if isinstance(last, TimedEpoch) else None
        return Summary(
            step=state.step,
            epochs=len(state.history),
            resumed_from=self._resumed_from,
            loss=last.loss if last else None,
            **vars(evaluation or (last.validation if last else Validation())),
            classes=len(data.classes),
            train_samples=data.train.samples if data.train else 0,
            bad_images=data.left_out,
            best_step=best.step if best else None,
            best_epoch=best.epoch if best else None,
            best_val_top1=best.val_top1 if best else None,
            images_per_s=last.images_per_s if last else None,
            step_ms=timed.step_ms if timed else None,
            data_wait=timed.data_wait if timed else None,
            straggler=timed.straggler if timed else None,
            ranks=timed.ranks if timed else [],
            notes=self._notes,
        )

    @property
    def _total_steps(self) -> int:
        return self._recipe.epochs * self._state.signature.steps_per_epoch

    def _train(self) -> None:
        state, recipe = self._state, self._recipe
        per_epoch, first_step = state.signature.steps_per_epoch, state.step
        take = self._warm_up()
        began, images = self._begin_epoch(), 0
        vote = StopVote(self._group.gloo, self._env.save_flag.exists)
        while state.step < self._total_steps and not self._stopping:
            vote.before_step()
            images += self._step(take)
            self._stopping = vote.after_step()
            epoch_ended = state.step % per_epoch == 0
            due = recipe.checkpoint_every and state.step % recipe.checkpoint_every == 0
            if epoch_ended or due or self._stopping:
                self._gather_loss()
                best = epoch_ended and self._end_epoch(images, time.monotonic() - began)
                self._save(best)
                if epoch_ended:
                    began, images = self._begin_epoch(), 0
            elif self._saver and state.step == first_step + 1:  # the optimizer now has a state
                scaler = self._group.scaler
                self._saver.preallocate(tensors_of(self._model, self._optimizer, scaler))
            elif self._saver:
                self._saver.raise_if_failed()
        vote.finish()

    def _warm_up(self) -> Callable[[], DeviceBatch]:
        """Start DALI and compile, outside the steps' times. Return the source of batches."""
        loader = self._feed.training(self._state.step, self._total_steps)
        waiting = [loader.take()]
        if self._env.position.rank == 0 and self._recipe.logs:
            write_sheet(Path(self._recipe.logs), waiting[0], self._data, self._preprocessing)
        if self._recipe.compile:
            with self._status.advancing("compiling"):
                self._learner.dry_run(waiting[0])
        elif self._env.position.world > 2:
            self._learner.dry_run(waiting[0])
        return lambda: waiting.pop() if waiting else loader.take()

    def _begin_epoch(self) -> float:
        step, total = self._state.step, self._total_steps
        epoch = min(step // self._state.signature.steps_per_epoch + 1, self._recipe.epochs)
        self._status.begin_epoch(done=step, total=total, epoch=epoch)
        return time.monotonic()

    def _step(self, take: Callable[[], DeviceBatch]) -> int:
        """Train for a step, and return its number of images over all ranks."""
        state, recipe = self._state, self._recipe
        per_epoch, rank = state.signature.steps_per_epoch, self._env.position.rank
        lr = learning_rate(recipe, state.step, per_epoch)
        # So that dropout does not depend on where an attempt happened to start.
        self._group.seed((recipe.seed + 1_000_003 * state.step + rank) % 2**63)
        loss_sum, counted, global_size = self._learner.step(take, lr)
        self._loss_sum += loss_sum
        self._samples += counted
        state.step += 1
        if self._status.count_images(global_size):
            loss, epoch = loss_sum.item() / max(counted, 1), (state.step - 1) // per_epoch + 1
            self._status.progress(done=state.step, epoch=epoch, loss=loss, lr=lr)
        return global_size

    def _gather_loss(self) -> None:
        """Add all ranks' losses to the epoch's. Raise if they are no longer finite."""
        loss_sum, samples = self._group.sum(self._loss_sum.item(), self._samples)
        if not math.isfinite(loss_sum):
            if self._saver:
                self._saver.wait()  # for the last checkpoint, whose loss was finite
            self._group.sum(0)
            raise NodestageError(
                f"The loss is {loss_sum} by step {self._state.step}, so nothing more is saved. "
                "Lower `train.lr`, or lengthen `train.warmup_epochs`."
            )
        self._state.epoch_loss_sum += loss_sum
        self._state.epoch_samples += int(samples)
        self._loss_sum.zero_()
        self._samples = 0

    def _save(self, best: bool) -> None:
        if not self._saver:
            return
        began, step = time.monotonic(), self._state.step
        # Pruning goes by series of names, so under a name of its own the best outlasts the rest.
        names = [f"best-{step:08d}"] * (best and self._recipe.pruned) + [f"step-{step:08d}"]
        parts = (self._model, self._optimizer, self._group.scaler)
        self._saver.save(names, files_of(self._state, *parts))
        self._paused_s += time.monotonic() - began

    def _end_epoch(self, images: int, seconds: float) -> bool:
        """Validate and record the epoch, and return whether it is the best so far."""
        state, env = self._state, self._env
        own = self._learner.stopwatch.speed(env.position.rank, env.node_name)
        ranks: list[RankSpeed] = self._group.gather(own)
        began = time.monotonic()
        validation = self._validate()
        metrics = TimedEpoch(
            epoch=state.step // state.signature.steps_per_epoch,
            step=state.step,
            loss=state.epoch_loss_sum / state.epoch_samples,
            samples=state.epoch_samples,
            lr=self._optimizer.param_groups[0]["lr"],
            images_per_s=round(images / seconds, 1),
            **vars(validation),
            seconds=round(seconds, 3),
            val_seconds=round(time.monotonic() - began, 3),
            checkpoint_pause_s=round(self._paused_s, 4),
            step_ms=round(statistics.mean(rank.step_ms for rank in ranks), 2),
            data_wait=round(statistics.mean(rank.data_wait for rank in ranks), 4),
            ranks=ranks,
            straggler=straggler(ranks),
        )
        state.epoch_loss_sum, state.epoch_samples, self._paused_s = 0.0, 0, 0.0
        best = state.record_epoch(metrics)
        self._status.metrics(state.history)
        self._status.say(describe_epoch(metrics, self._recipe.epochs))
        return best

    def _validate(self) -> Validation:
        """Validate. A request to stop ends a long pass, so that the epoch is saved in time."""
        if self._data.val is None:
            return Validation()
        deadline = Deadline(self._recipe.timing.last_validation_s)

        def give_up() -> bool:
            self._status.advanced("validating")
            return deadline.expired and self._env.save_flag.exists()

        validation = self._learner.validate(self._feed.validation(), give_up)
        self._stopping |= validation is None
        return validation or Validation()


def _preprocessing(recipe: Recipe, saved: TrainerState | None) -> Preprocessing:
    """The model's own preprocessing, with the job's size and flip."""
    own = models.model_preprocessing(recipe.model, recipe.pretrained)
    # A job keeps the size that it began with. Format 1 did not record it, and always used 224.
    size = (saved.signature.image_size or 224) if saved and recipe.pretrained else own.size
    return dataclasses.replace(own, size=recipe.image_size or size, flip=recipe.flip)
