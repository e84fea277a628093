"""How the common frameworks show that a save is over. Each is a row of one table."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    """The patterns match a whole path, from the folder that holds the checkpoint."""

    name: str
    sign: str  # a file by which its checkpoints are known
    marker: str = ""  # a file in the checkpoint that is written last
    pointer: str = ""  # a file beside it that is made to name it last
    each_rank: str = ""  # a file that every rank writes, with no barrier after it
    confirms: bool = True  # once all of these are there, the checkpoint is whole
    # The last of these appears in one step, so it counts even if the ranks were killed just then.
    is_atomic: bool = False
    files_vary: bool = False  # so a checkpoint may be whole with fewer than the last one


FRAMEWORKS = (
    Framework(
        "Hugging Face's Trainer",
        sign=r"checkpoint-\d+/training_args\.bin",
        marker=r"[^/]+/trainer_state\.json",
    ),
    Framework(
        "the ranks of Hugging Face's Trainer",
        sign=r"checkpoint-\d+/rng_state_\d+\.pth",
        marker=r"[^/]+/trainer_state\.json",
        each_rank=r"[^/]+/rng_state_\d+\.pth",
    ),
    Framework(
        "Accelerate",  # the first rank writes registered objects later still
        sign=r"([^/]+/)?random_states_\d+\.pkl",
        each_rank=r"([^/]+/)?(random_states_\d+\.pkl|rng_state(_\d+)?\.pth)",
        confirms=False,
    ),
    Framework(
        "torch's distributed checkpoint",
        sign=r"([^/]+/)?__\d+_\d+\.distcp",
        marker=r"([^/]+/)?\.metadata",
        is_atomic=True,
    ),
    Framework(
        "DeepSpeed",
        sign=r"[^/]+/\w*mp_rank_\d+_(model|optim)_states\.pt",
        pointer="latest",
        is_atomic=True,
    ),
    Framework(
        "Megatron",
        sign=r"iter_\d{7}/(mp_rank_.+|__\d+_\d+\.distcp|common\.pt)",
        pointer="latest_checkpointed_iteration.txt",
        is_atomic=True,
    ),
    Framework(
        "Orbax",  # the folder is renamed last, and counts only from then on
        sign=r"[^/]+/_CHECKPOINT_METADATA",
        is_atomic=True,
        files_vary=True,
    ),
)
POINTERS = frozenset(each.pointer for each in FRAMEWORKS if each.pointer)


class Marking(enum.Enum):
    """What its framework's signs say of a save."""

    UNKNOWN = enum.auto()  # it is of no framework in the table
    WAITING = enum.auto()
    PLAUSIBLE = enum.auto()  # nothing is missing that the table knows of
    CONFIRMED = enum.auto()


@dataclass(frozen=True)
class Recognised:
    marking: Marking = Marking.UNKNOWN
    missing: str = ""  # in words
    is_atomic: bool = False
    files_vary: bool = False


def recognise(paths: Collection[str], pointers: Collection[str], ranks: int) -> Recognised:
    """Judge the paths that a save has written, given the names of the pointers that name it."""

    def count(pattern: str) -> int:
        return sum(1 for path in paths if re.fullmatch(pattern, path))

    found = [each for each in FRAMEWORKS if count(each.sign)]
    for each in found:
        missing = ""
        if each.marker and not count(each.marker):
            missing = f"the last file that {each.name} writes"
        elif each.pointer and each.pointer not in pointers:
            missing = f"{each.name}'s `{each.pointer}`"
        elif each.each_rank and count(each.each_rank) < ranks:
            missing = f"the random state of {ranks - count(each.each_rank)} of {ranks} ranks"
        if missing:
            return Recognised(Marking.WAITING, missing)
    if not found:
        return Recognised()
    return Recognised(
        Marking.CONFIRMED if any(each.confirms for each in found) else Marking.PLAUSIBLE,
        is_atomic=all(each.is_atomic for each in found),
        files_vary=any(each.files_vary for each in found),
    )
