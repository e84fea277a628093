"""What the built-in trainer's keys must satisfy beyond each one's own type."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nodestage.spec.problems import Problem, nearest
from nodestage.spec.recipe import RecipeKeys, only_dataset, validates_nothing


def broken_recipe_rules(
    recipe: RecipeKeys, datasets: list[str], ranks: int, cuda: bool
) -> Iterator[Problem]:
    if recipe.dataset is None and only_dataset(recipe, datasets) is None:
        advice = f"choose from {', '.join(datasets)}" if datasets else "add one under `datasets`"
        yield ("train", "dataset"), f"the trainer needs to know its dataset; {advice}"
    for key in ("dataset", "val_dataset"):
        if (name := getattr(recipe, key)) is not None and name not in datasets:
            guess = nearest(name, datasets) or next(iter(datasets), "one under `datasets`")
            yield ("train", key), f"there is no dataset {name}. Did you mean {guess}?"
    for key in ("train_path", "val_path", "train_labels", "val_labels"):
        path = getattr(recipe, key) or ""
        if path.startswith(("/", "~")) or "://" in path or ".." in path.split("/"):
            yield ("train", key), "this is a path within the dataset; write it from there"
    for pattern in recipe.ignore:
        if pattern.startswith(("/", "~")) or "://" in pattern or ".." in pattern.split("/"):
            yield ("train", "ignore"), f"{pattern} must be within the dataset; write it from there"
    if recipe.val_rows not in (None, "none"):
        if not re.fullmatch(r"[^=]+=.+", str(recipe.val_rows)):
            yield ("train", "val_rows"), "write a column and its value, as in fold=0; or none"
        elif recipe.val_dataset or recipe.val_labels:
            yield ("train", "val_rows"), "validation has its own labels; remove one of the two"
    if recipe.train_rows:
        column, _, values = recipe.train_rows.partition("=")
        if not values or not (recipe.val_rows or "").startswith(f"{column}="):
            yield (
                ("train", "train_rows"),
                "write the column of `val_rows` and a value, as in fold=1",
            )
    for key in ("val_dataset", "val_labels"):
        if getattr(recipe, key) and validates_nothing(recipe):
            yield ("train", key), "`val_path: none` turns validation off; remove one of the two"
    if recipe.pretrained and ":" in recipe.model and not recipe.model.startswith("timm:"):
        yield ("train", "pretrained"), "a factory loads its own weights; remove this"
    if recipe.batch_size < ranks:
        yield ("train", "batch_size"), f"this is shared by {ranks} ranks; give each at least one"
    elif recipe.batch_size < ranks * recipe.accumulate:
        most = recipe.batch_size // max(ranks, 1)
        advice = f"this divides `batch_size`, of which a rank has {most}; lower it, or raise that"
        yield ("train", "accumulate"), advice
    if recipe.decode == "gpu" and not cuda:
        yield ("train", "decode"), "this job does not train on GPUs; remove this"
