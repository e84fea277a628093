"""The built-in trainer's keys in the job file: their meanings and their defaults."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from nodestage.protocol.codec import Json
from nodestage.spec.values import Block, Name, Patterns, Positive

Count = Annotated[int, Field(ge=0)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# The recipe is part of a job's digest, which must not change for a job that sets none of these.
_ONLY_IF_SET = ("val_rows", "train_rows", "class_from", "ignore")


class RecipeKeys(Block):
    """The keys of `train` that only the built-in trainer reads."""

    dataset: Name | None = None
    """The dataset to train on. Needed only when the job has several."""
    val_dataset: Name | None = None
    """The dataset to validate on. Default: the same one."""
    train_path: Name | None = None
    """The training split within its dataset: a folder, a label file, or a pattern for shards.
    Default: found by its name."""
    val_path: Name | None = None
    """The same for validation, or `none`."""
    train_labels: Name | None = None
    """The file that labels the training images, if it is not found by itself."""
    val_labels: Name | None = None
    """The same for validation."""
    image_key: Name | None = None
    """Where a sample has its image: a TFRecord feature, a WebDataset suffix or a column."""
    label_key: Name | None = None
    """The same for its label. `json:NAME` is a field of a WebDataset sample's JSON, and `2-` is
    all from a list's second column on."""
    val_rows: Name | None = None
    """`COLUMN=VALUE`: validate on those rows of the label file. Commas part several values.
    `none` reads no column as a split. Default: by a column that names the splits."""
    train_rows: Name | None = None
    """With `val_rows`, the rows to train on, by the same column. Default: all others."""
    class_from: Literal["top", "last", "path"] | None = None
    """Where class folders have folders below them, what names the class: the top folder, the last
    one, or the whole path."""
    ignore: Patterns = []
    """Files and folders in the datasets that the trainer must not see: names, paths or patterns."""
    label_offset: Count = 0
    """Taken off labels that are numbers: 1 if they count from 1."""
    num_classes: Positive | None = None
    """The model's outputs. Default: as many as the labels need."""
    check_images: Literal["quick", "decode", "none"] = "quick"
    """Once per cached copy, look at both ends of every image, or decode them all."""
    bad_images: Literal["fail", "skip"] = "fail"
    """What to do about those that are found bad, or are listed and absent."""
    shrink: Annotated[int, Field(ge=8)] | None = None
    """Scale training images down to this shorter side once, into the node's cache."""
    model: Name = "resnet50"
    """A torchvision name, `timm:NAME`, or `module:factory`."""
    pretrained: bool = False
    """Start from the model's published weights, with a new head if the classes differ."""
    image_size: Positive | None = None
    """The side of the square that the model sees, in pixels. Default: a pretrained model's own,
    or 224."""
    epochs: Count = 1
    """Passes over the data. 0 only evaluates."""
    batch_size: Positive = 256
    """Samples in one step, over all ranks."""
    accumulate: Positive = 1
    """Work through each step's batch in this many parts, to need less memory."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """SGD with momentum, or AdamW."""
    lr: Amount | None = None
    """The peak learning rate, as given. Default 0.1 for SGD and 0.001 for AdamW."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """For SGD."""
    weight_decay: Amount | None = None
    """Not applied to biases and norms. Default 0.0001 for SGD and 0.05 for AdamW."""
    warmup_epochs: Amount | None = None
    """A linear rise to `lr`. Default: a twentieth of the epochs, and at most 5."""
    schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    """After the warm-up. `step` divides by 10 at one and two thirds of the way."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each training label that is spread over all classes."""
    flip: bool = True
    """Mirror half of the training images. Turn it off for digits or text."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the first weights, the order of samples and the augmentation."""
    checkpoint_every: Positive | None = None
    """Steps between checkpoints. Each epoch ends with one in any case."""
    compile: bool = False
    """Train through `torch.compile`."""
    loader_threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """DALI's threads for each rank. Default: the rank's share of the CPUs, or `OMP_NUM_THREADS`
    where that is set; at most 16 when the GPU decodes."""
    prefetch: Annotated[int, Field(ge=1, le=64)] = 2
    """How many batches DALI prepares ahead."""
    decode: Literal["auto", "gpu", "cpu"] = "auto"
    """Where images are decoded. `auto` is where the model is."""


def resolve_recipe(recipe: RecipeKeys, datasets: list[str]) -> Json:
    """Fill in the defaults that depend on other keys. Those that depend on the node stay None."""
    sgd = recipe.optimizer == "sgd"
    defaults = {
        "dataset": only_dataset(recipe, datasets),
        "lr": 0.1 if sgd else 1e-3,
        "weight_decay": 1e-4 if sgd else 0.05,
        "warmup_epochs": min(recipe.epochs / 20, 5.0),
    }
    given = {key: getattr(recipe, key) for key in RecipeKeys.model_fields}
    given = {key: value for key, value in given.items() if value or key not in _ONLY_IF_SET}
    given |= {"val_path": "none"} if validates_nothing(recipe) else {}
    return {key: defaults.get(key) if value is None else value for key, value in given.items()}


def only_dataset(recipe: RecipeKeys, datasets: list[str]) -> str | None:
    names = [name for name in datasets if name != recipe.val_dataset] or datasets
    return names[0] if len(names) == 1 else None


def validates_nothing(recipe: RecipeKeys) -> bool:
    return (recipe.val_path or "").lower() in ("none", "false", "no", "off")
