"""Decides whether a run can resume exactly where a checkpoint left off."""

from __future__ import annotations

from dataclasses import dataclass

from nodestage.errors import NodestageError
from nodestage.trainer.preprocessing import Preprocessing


@dataclass(frozen=True)
class DataSignature:
    """The settings that decide which pixels a step sees. A checkpoint records them.

    None stands for what an older checkpoint did not record.
    """

    classes: list[str]
    batch_size: int
    steps_per_epoch: int
    shares: list[int]  # each node's training samples, if the data is partitioned
    samples: str | None = None  # a digest
    seed: int | None = None
    image_size: int | None = None
    flip: bool | None = None
    shrink: int | None = None  # 0 if the images are not shrunk

    def require_same_classes(self, saved: DataSignature) -> None:
        if saved.classes != self.classes:
            changed = sorted(set(saved.classes) ^ set(self.classes)) or ["their order"]
            raise NodestageError(
                f"The checkpoint has {len(saved.classes)} classes and the data {len(self.classes)};"
                f" they differ in {', '.join(changed[:5])}. Go back to its data and settings, "
                "choose another `output`, or start over with --fresh."
            )

    def resumed(self, saved: DataSignature, step: int) -> tuple[int, list[str]]:
        """Return the step to resume from, and a note for each way in which that is not exact."""
        self.require_same_classes(saved)
        notes = [
            f"{key} was {str(before).lower()}, so the images differ from an unbroken run's"
            for key in ("seed", "image_size", "flip", "shrink")
            if (before := getattr(saved, key)) not in (None, getattr(self, key))
        ]
        if (
            saved.image_size is None
            and self.image_size
            and not Preprocessing(self.image_size).small
        ):
            notes.append("the checkpoint's release drew larger crops, so the images differ")
        epoch, within = divmod(step, saved.steps_per_epoch)
        other_samples = saved.samples not in (None, self.samples)
        why = None
        if saved.batch_size != self.batch_size:
            why = f"batch_size was {saved.batch_size}"
        elif saved.steps_per_epoch != self.steps_per_epoch or (
            other_samples and not (saved.shares or self.shares)
        ):
            why = "the training samples are not the same"
        # Checkpoints with no digest date from when all shares were shuffled alike.
        elif saved.shares != self.shares or other_samples or (saved.shares and not saved.samples):
            effect = "this epoch repeats some samples and skips some"
            notes.append(f"the data is shared out anew, so {effect if within else 'steps differ'}")
        if why:
            notes.append(f"{why}, so epoch {epoch + 1} starts from its top")
        return (epoch * self.steps_per_epoch if why else step), notes
